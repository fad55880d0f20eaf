//! Where a secret goes, and what counts as someone else's credential.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Request;

use crate::fixture::{Cell, KEY, PLACEHOLDER, request, values};

const ENCODED_KEY: &str = "sk-real%2F0123%2Babcdef";

fn basic(pair: &str) -> String {
    format!("Basic {}", STANDARD.encode(pair))
}

#[tokio::test]
async fn each_kind_fills_its_empty_header_and_marks_it_sensitive() {
    for (inject, name, expected) in [
        ("'bearer'", "authorization", format!("Bearer {KEY}")),
        ("{ header = 'X-Api-Key' }", "x-api-key", KEY.to_owned()),
        ("{ header = 'x-own', prefix = 'Key ' }", "x-own", format!("Key {KEY}")),
        ("{ basic = 'git' }", "authorization", basic(&format!("git:{KEY}"))),
    ] {
        let sent = Cell::with(&format!("inject = {inject}")).await.get("/", &[]).await.unwrap();

        assert_eq!(values(&sent, name), [expected]);
        assert!(sent.headers()[name].is_sensitive());
    }
}

#[tokio::test]
async fn the_placeholder_is_recognised_under_any_scheme() {
    let cell = Cell::with("inject = 'bearer'").await;

    for presented in [
        PLACEHOLDER.to_owned(),
        format!("Bearer {PLACEHOLDER}"),
        format!("token  {PLACEHOLDER}"),
        format!("Basic {PLACEHOLDER}"),
        basic(&format!("x-access-token:{PLACEHOLDER}")),
        basic(&format!("{PLACEHOLDER}:x-oauth-basic")),
        "Bearer ".to_owned(),
        String::new(),
    ] {
        let sent = cell.get("/", &[("authorization", &presented), ("authorization", &presented)]).await;

        assert_eq!(values(&sent.unwrap(), "authorization"), [format!("Bearer {KEY}")], "{presented}");
    }
}

#[tokio::test]
async fn a_prefix_needs_no_space_before_the_placeholder() {
    let cell = Cell::with("inject = { header = 'authorization', prefix = 'Token token=' }").await;
    let sent = cell.get("/", &[("authorization", &format!("Token token={PLACEHOLDER}"))]).await.unwrap();

    assert_eq!(values(&sent, "authorization"), [format!("Token token={KEY}")]);
}

#[tokio::test]
async fn anything_else_in_a_credential_slot_is_foreign() {
    let cell = Cell::with("inject = { header = 'x-own' }").await;

    for (target, headers) in [
        ("/", &[("x-own", "theirs")][..]),
        ("/", &[("x_own", "theirs")]),
        ("/", &[("x-own", PLACEHOLDER), ("x-own", "theirs")]),
        ("/", &[("x-own", &format!("{PLACEHOLDER}, theirs"))]),
        ("/", &[("authorization", "Bearer theirs")]),
        ("/", &[("authorization", &basic("theirs:"))]),
        ("/", &[("x_api_key", "theirs")]),
        ("/?a=1&api_key=theirs", &[]),
        ("/?%4Bey=theirs", &[]),
        ("/?a=1;access_token=theirs", &[]),
    ] {
        let refusal = cell.get(target, headers).await.expect_err(target);

        assert!(refusal.contains("a credential of its own") && !refusal.contains("theirs"), "{refusal}");
    }
}

#[tokio::test]
async fn injection_refuses_a_foreign_credential_even_unscreened() {
    let cell = Cell::with("inject = 'bearer'").await;
    let request: Request<_> = request("GET", "/", &[("x-api-key", "theirs")], "");

    let error = cell.inject(&cell.permit(), request).await.unwrap_err();

    assert!(error.to_string().contains("the `x-api-key` header"), "{error}");
}

#[tokio::test]
async fn a_permit_of_another_policy_gets_no_secret() {
    let (cell, other) = (Cell::with("inject = 'bearer'").await, Cell::with("inject = 'bearer'").await);

    let error = cell.inject(&other.permit(), request("GET", "/", &[], "")).await.unwrap_err();

    assert!(error.to_string().contains("another policy"), "{error}");
}

#[tokio::test]
async fn a_placeholder_is_dropped_from_other_slots_and_never_replaced_elsewhere() {
    let cell = Cell::with("inject = 'bearer'").await;
    let target = format!("/{PLACEHOLDER}?key={PLACEHOLDER}&q={PLACEHOLDER}&token=");
    let sent = cell.get(&target, &[("x-api-key", PLACEHOLDER), ("x-note", PLACEHOLDER)]).await.unwrap();

    assert_eq!(sent.uri().to_string(), format!("/{PLACEHOLDER}?q={PLACEHOLDER}&token="));
    assert_eq!(values(&sent, "x-api-key"), [""; 0]);
    assert_eq!(values(&sent, "x-note"), [PLACEHOLDER]);
}

#[tokio::test]
async fn the_rest_of_the_query_keeps_its_bytes() {
    let cell = Cell::with("inject = { query = 'key' }").await;

    for (target, expected) in [
        ("/a%2fb", "/a%2fb?key=KEY"),
        ("/?", "/?key=KEY"),
        ("/?b=%2f+x&&a&c=;d", "/?b=%2f+x&&a&c=;d&key=KEY"),
        ("/?z=1&key=PLACEHOLDER&a=%7e", "/?z=1&key=KEY&a=%7e"),
        ("/?key=&z=1&KEY=PLACEHOLDER", "/?key=KEY&z=1"),
        ("/?note=x;key=PLACEHOLDER", "/?key=KEY"),
    ] {
        let sent = cell.get(&target.replace("PLACEHOLDER", PLACEHOLDER), &[]).await.unwrap();

        assert_eq!(sent.uri().to_string(), expected.replace("=KEY", &format!("={ENCODED_KEY}")));
    }
}

#[tokio::test]
async fn replace_leaves_no_foreign_credential_anywhere() {
    let cell = Cell::with("inject = 'bearer'\nforeign = 'replace'").await;
    let headers = [("authorization", "Bearer theirs"), ("x-api-key", "theirs")];
    let sent = cell.get("/?key=theirs&a=1&key=theirs", &headers).await.unwrap();

    assert_eq!(values(&sent, "authorization"), [format!("Bearer {KEY}")]);
    assert_eq!(values(&sent, "x-api-key"), [""; 0]);
    assert_eq!(sent.uri(), "/?a=1");
}

#[tokio::test]
async fn pass_lets_a_token_that_the_service_issued_through_unchanged() {
    let cell = Cell::with("inject = 'bearer'\nforeign = 'pass'").await;
    let issued = cell.get("/?token=short", &[("authorization", "Bearer short-lived")]).await.unwrap();

    assert_eq!(values(&issued, "authorization"), ["Bearer short-lived"]);
    assert_eq!(issued.uri(), "/?token=short");
    assert_eq!(cell.bearer().await.unwrap(), KEY);
}

#[tokio::test]
async fn a_secret_goes_only_in_its_own_place_in_the_path() {
    let cell = Cell::with("inject = { path = '/bot{secret}' }").await;

    for (target, expected) in [
        ("/botPLACEHOLDER/send?text=%2f", "/botKEY/send?text=%2f"),
        ("/bot/send", "/botKEY/send"),
        ("/botPLACEHOLDER", "/botKEY"),
        ("/botPLACEHOLDER/files/PLACEHOLDER", "/botKEY/files/PLACEHOLDER"),
    ] {
        let sent = cell.get(&target.replace("PLACEHOLDER", PLACEHOLDER), &[]).await.unwrap();
        let expected = expected.replace("KEY", "sk-real/0123%2Babcdef").replace("PLACEHOLDER", PLACEHOLDER);

        assert_eq!(sent.uri().to_string(), expected);
    }
}

#[tokio::test]
async fn a_path_that_could_hold_another_token_is_foreign() {
    let path = "inject = { path = '/bot{secret}' }";
    let (cell, replacing) =
        (Cell::with(path).await, Cell::with(&format!("{path}\nforeign = 'replace'")).await);

    for target in
        ["/%62ottheirs/send", "//bottheirs/send", "/bot/../bottheirs/send", "/bot/%2e%2e%2fbottheirs"]
    {
        assert!(
            cell.get(target, &[]).await.is_err() && replacing.get(target, &[]).await.is_err(),
            "{target}"
        );
    }
    assert!(cell.get("/bottheirs/send", &[]).await.is_err());
    assert_eq!(replacing.get("/bottheirs/send", &[]).await.unwrap().uri(), "/botsk-real/0123%2Babcdef/send");
}
