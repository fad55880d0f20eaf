//! Credentials that change, are minted, or go somewhere unusual.

use cellgate_lab::{Cell, Finished, Http, KEY, Lab, Origin, allow, full, request, tests};
use http::Response;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

tests![
    a_token_that_the_service_issued_can_pass,
    a_saved_placeholder_works_after_a_new_run_with_a_new_secret,
    a_token_in_the_path_reaches_the_origin_and_not_the_log,
    a_request_body_is_never_rewritten,
    a_websocket_message_is_never_rewritten,
    one_token_serves_basic_and_the_token_scheme,
    a_rejected_key_is_read_again,
    a_store_that_is_down_stops_only_the_requests_that_need_it,
    a_minted_token_is_renewed_outside_the_cell,
    an_absent_optional_secret_is_neither_sent_nor_logged,
    a_very_short_secret_gets_a_warning,
    a_command_is_not_taken_from_where_the_cell_can_write,
    vault_is_asked_in_its_namespace_and_its_token_stays_outside,
];

/// Secret `key`, with these keys, granted to `api.test`.
fn granting(keys: &str) -> String {
    format!("[secret.key]\n{keys}\n{}", allow("hosts = ['api.test']\nsecret = 'key'"))
}

fn authorizations(origin: &Origin) -> Vec<String> {
    origin.seen().iter().map(|seen| seen.header("authorization")).collect()
}

async fn get_with(cell: &Cell, authorization: &str) -> String {
    cell.send(request("GET https://api.test/", &[("authorization", authorization)], "")).await.verdict()
}

async fn a_token_that_the_service_issued_can_pass(lab: Lab) {
    let origin = lab.https(443).await;

    for (foreign, verdict) in [("deny", "403 foreign_credential"), ("pass", "200")] {
        let cell =
            lab.start(&granting(&format!("from = 'env:LAB_KEY'\ninject = 'bearer'\nforeign = '{foreign}'")));
        assert_eq!(get_with(&cell, "Bearer short-lived").await, verdict);
        cell.finish().ok();
    }
    assert_eq!(authorizations(&origin), ["Bearer short-lived"]);
}

async fn a_saved_placeholder_works_after_a_new_run_with_a_new_secret(lab: Lab) {
    let origin = lab.https(443).await;
    let policy = granting(
        "from = 'file:~/key'\ninject = 'bearer'\nplaceholder = { prefix = 'ghp_', length = 40 }\n\
         file = { path = '.config/tool/auth', template = 'token {placeholder}' }",
    );
    lab.write("home/key", "the-first-key");
    let saved = lab.run(&policy, &["sh", "-c", "cat ~/.config/tool/auth"]).ok();
    lab.write("home/key", "the-second-key");

    assert!(saved.starts_with("token ghp_") && saved.len() == "token ".len() + 40, "{saved}");
    assert_eq!(get_with(&lab.start(&policy), &saved).await, "200");
    assert_eq!(authorizations(&origin), ["Bearer the-second-key"]);
}

async fn a_token_in_the_path_reaches_the_origin_and_not_the_log(lab: Lab) {
    let quote_the_path =
        |request: http::Request<_>| async move { Response::new(full(request.uri().path().to_owned())) };
    let origin = lab.https_with(443, &Http::BOTH, quote_the_path).await;
    lab.write("home/key", "1234:real-bot-token");
    let cell = lab.start(&granting("from = 'file:~/key'\ninject = { path = '/bot{secret}' }\nenv = 'TOKEN'"));

    let answer =
        cell.fetch(&format!("GET https://api.test/bot{}/getMe?a=1", cell.variable("TOKEN").unwrap())).await;
    let theirs = cell.fetch("GET https://api.test/bot9:theirs/getMe").await;
    cell.finish().ok();

    assert_eq!(origin.lines(), ["GET /bot1234:real-bot-token/getMe?a=1"]);
    assert_eq!(
        [answer.text(), &theirs.verdict()],
        ["/bot*******************/getMe", "403 foreign_credential"]
    );
    assert!(!json!(lab.log()).to_string().contains("real-bot-token"));
}

async fn a_request_body_is_never_rewritten(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));
    let body = json!({ "token": cell.variable("API_KEY").unwrap() }).to_string();

    assert_eq!(cell.send(request("POST https://api.test/", &[], body.clone())).await.text(), body);
}

async fn a_websocket_message_is_never_rewritten(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["http/1.1"]));
    let cell = lab.start(&granting("from = 'env:LAB_KEY'\ninject = 'bearer'\nplaceholder = 'stand-in'"));
    // A text frame whose mask is zero.
    let frame = b"\x81\x88\0\0\0\0stand-in";

    let client = async {
        let headers = [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-version", "13")];
        let mut connection = cell.connect("https://api.test/", Http::V1).await;
        let response = connection.begin(request("GET https://api.test/", &headers, "")).await.unwrap();
        let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        socket.write_all(frame).await.unwrap();
        socket.shutdown().await.unwrap();
        socket
    };
    let origin = async {
        let mut stream = tls.accept(listener.accept().await.unwrap().0).await.unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
        stream
            .write_all(b"HTTP/1.1 101 \r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
            .await
            .unwrap();
        let mut received = [0; 14];
        stream.read_exact(&mut received).await.unwrap();
        (String::from_utf8(head).unwrap(), received)
    };
    let (_socket, (head, received)) = tokio::join!(client, origin);

    assert!(head.contains(KEY), "{head}");
    assert_eq!(&received, frame);
}

async fn one_token_serves_basic_and_the_token_scheme(lab: Lab) {
    let origin = lab.https(443).await;
    lab.write("home/key", "real-token");
    let git = allow("hosts = ['git.test']\nsecret = 'key'\ninject = { basic = 'git' }");
    let cell =
        lab.start(&(granting("from = 'file:~/key'\ninject = 'bearer'\nplaceholder = 'stand-in'") + &git));

    // `me:stand-in`, then `git:real-token`.
    cell.send(request("GET https://git.test/", &[("authorization", "Basic bWU6c3RhbmQtaW4=")], "")).await;
    get_with(&cell, "token stand-in").await;

    assert_eq!(authorizations(&origin), ["Basic Z2l0OnJlYWwtdG9rZW4=", "Bearer real-token"]);
}

async fn a_rejected_key_is_read_again(lab: Lab) {
    let accept_the_new_key = |request: http::Request<_>| async move {
        let status = if request.headers()["authorization"] == "Bearer the-new-key" { 200 } else { 401 };
        Response::builder().status(status).body(full("")).unwrap()
    };
    lab.https_with(443, &Http::BOTH, accept_the_new_key).await;
    lab.write("home/key", "the-old-key");
    let cell = lab.start(&granting("from = 'file:~/key'\ninject = 'bearer'\nttl = '1h'"));
    lab.write("home/key", "the-new-key");

    assert_eq!([get_with(&cell, "").await, get_with(&cell, "").await], ["401", "200"]);
}

async fn a_store_that_is_down_stops_only_the_requests_that_need_it(lab: Lab) {
    let origin = lab.https(443).await;
    let key = lab.write("home/key", KEY);
    let policy = granting(&format!("from = 'command:cat {}'\ninject = 'bearer'\nttl = '0s'", key.display()));
    let cell = lab.start(&(policy + &allow("hosts = ['docs.test']")));
    assert_eq!(cell.fetch("GET https://api.test/before").await.verdict(), "200");
    std::fs::remove_file(key).unwrap();

    assert_eq!(cell.fetch("GET https://api.test/after").await.verdict(), "503 secret_unavailable");
    assert_eq!(cell.fetch("GET https://docs.test/free").await.verdict(), "200");
    assert_eq!(origin.lines(), ["GET /before", "GET /free"]);
    assert!(cell.finish().stderr.contains("the command failed"));
}

async fn a_minted_token_is_renewed_outside_the_cell(lab: Lab) {
    // Each refresh token buys an access token named after it, and a successor one `x` longer.
    let issue = |request: http::Request<hyper::body::Incoming>| async move {
        let form = request.into_body().collect().await.unwrap().to_bytes();
        let spent = str::from_utf8(&form).unwrap().split(['=', '&']).nth(3).unwrap();
        let tokens = json!({ "access_token": format!("access{}token", spent.len()), "refresh_token": format!("{spent}x") });
        Response::new(full(tokens.to_string()))
    };
    lab.https_with(8443, &Http::BOTH, issue).await;
    let quote_the_token = |request: http::Request<_>| async move {
        Response::new(full(request.headers()["authorization"].as_bytes().to_owned()))
    };
    let origin = lab.https_with(443, &Http::BOTH, quote_the_token).await;
    lab.write("home/key", "refresh-10");
    let policy = granting(
        "from = 'file:~/key'\nttl = '0s'\n\
         oauth2 = { grant = 'refresh_token', token_url = 'https://login.test:8443/', client_id = 'agent' }",
    );

    for _run in 0..2 {
        let cell = lab.start(&policy);
        assert_eq!(cell.fetch("GET https://api.test/").await.text(), "Bearer *************");
        assert_eq!(cell.fetch("POST https://login.test:8443/").await.verdict(), "403 host_not_allowed");
        cell.finish().ok();
    }
    // Each run also mints once as it starts.
    assert_eq!(authorizations(&origin), ["Bearer access11token", "Bearer access13token"]);
}

async fn an_absent_optional_secret_is_neither_sent_nor_logged(lab: Lab) {
    let origin = lab.https(443).await;
    let cell =
        lab.start(&granting("from = 'env:UNSET'\noptional = true\ninject = 'bearer'\nenv = 'API_KEY'"));

    assert!(cell.variable("API_KEY").is_none());
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(authorizations(&origin), [""]);
    assert!(lab.log().iter().all(|record| record["secret"].is_null()));
}

async fn a_very_short_secret_gets_a_warning(lab: Lab) {
    for (value, is_short) in [("test", true), (KEY, false)] {
        lab.write("home/key", value);
        let run = lab.run(&granting("from = 'file:~/key'\ninject = 'bearer'"), &["true"]);

        assert_eq!(run.stderr.contains("warning: secret `key` is very short"), is_short, "{run:?}");
    }
}

async fn a_command_is_not_taken_from_where_the_cell_can_write(lab: Lab) {
    lab.write("work/tools/get-key", "#!/bin/sh\ntouch ~/ran; echo the-cells-choice");
    let path = format!("{}:tools:/usr/bin:/bin", lab.path("work/tools").display());

    for (command, cause) in [("get-key", "not on PATH"), ("tools/get-key", "the cell could change")] {
        let policy = granting(&format!("from = 'command:{command}'\ninject = 'bearer'"));
        let run = Finished::of(lab.run_command(&policy).arg("true").env("PATH", &path));

        assert!(run.code == Some(125) && run.stderr.contains(cause), "{run:?}");
        assert!(!lab.path("home/ran").exists());
    }
}

async fn vault_is_asked_in_its_namespace_and_its_token_stays_outside(lab: Lab) {
    let answer = |request: http::Request<_>| async move {
        let data = match request.uri().path() {
            "/v1/sys/internal/ui/mounts/kv/my%20app" => {
                json!({ "path": "kv/", "options": { "version": "2" } })
            }
            "/v1/kv/data/my%20app" => json!({ "data": { "key": "from-the-namespace" } }),
            _ => json!({ "ttl": 0 }),
        };
        Response::new(full(json!({ "data": data }).to_string()))
    };
    let (vault, origin) = (lab.https_with(8200, &Http::BOTH, answer).await, lab.https(443).await);
    let policy =
        granting("from = 'vault:kv/my app#key'\ninject = 'bearer'") + "[cell]\nenv = ['BAO_TOKEN']\n";
    let mut run = lab.run_command(&policy);
    run.envs([
        ("BAO_ADDR", "https://vault.test:8200"),
        ("BAO_TOKEN", "the-token"),
        ("VAULT_NAMESPACE", "team"),
    ]);
    let cell = Cell::start(run);
    get_with(&cell, "").await;

    assert_eq!(authorizations(&origin), ["Bearer from-the-namespace"]);
    assert!(cell.variable("BAO_TOKEN").is_none());
    for seen in vault.seen() {
        assert_eq!([seen.header("x-vault-namespace"), seen.header("x-vault-token")], ["team", "the-token"]);
    }
}
