//! Which requests are signed for AWS, and with what. The signatures themselves are checked beside their code.

use cellgate_vault_adapter::KeyIssue;
use serde_json::json;

use crate::fixture::{Cell, KEY, Owner, PLACEHOLDER, Sent, values};

async fn cell(more: &str) -> Cell {
    let owner = Owner::new();
    owner.write("id", "AKIDREAL");
    owner
        .open(&format!("from = 'file:key'\n[secret.api.sigv4]\naccess_key_id = 'file:id'\n{more}"))
        .await
        .unwrap()
}

fn signed_by(key_id: &str) -> String {
    format!(
        "AWS4-HMAC-SHA256 Credential={key_id}/20200101/eu-west-1/sqs/aws4_request, SignedHeaders=host, Signature=0"
    )
}

/// The key ID, region and service of a signature.
fn credential(sent: &Sent) -> [&str; 3] {
    let parts: Vec<_> = values(sent, "authorization")[0].split(['=', '/']).collect();
    [parts[1], parts[3], parts[4]]
}

#[tokio::test]
async fn the_scope_is_the_clients_unless_the_policy_fixes_it() {
    let signed = [("authorization", &*signed_by(PLACEHOLDER))];
    let (open, fixed) = (cell("").await, cell("region = 'us-east-2'\nservice = 'sns'").await);

    assert_eq!(credential(&open.get("/", &signed).await.unwrap()), ["AKIDREAL", "eu-west-1", "sqs"]);
    assert_eq!(credential(&fixed.get("/", &signed).await.unwrap()), ["AKIDREAL", "us-east-2", "sns"]);
    assert_eq!(credential(&fixed.get("/", &[]).await.unwrap()), ["AKIDREAL", "us-east-2", "sns"]);
    assert!(open.get("/", &[]).await.unwrap_err().contains("set `sigv4.region`"));
}

#[tokio::test]
async fn another_accounts_keys_are_foreign() {
    let cell = cell("").await;

    for (target, headers) in [
        ("/", &[("authorization", &*signed_by("AKIDTHEIRS"))][..]),
        ("/", &[("authorization", &signed_by(PLACEHOLDER)), ("x-amz-security-token", "theirs")]),
        ("/?X-Amz-Credential=AKIDTHEIRS%2F20200101%2Feu-west-1%2Fs3%2Faws4_request", &[]),
        ("/?AWSAccessKeyId=AKIDTHEIRS", &[]),
        ("/?X-Amz-Security-Token=theirs", &[("authorization", &signed_by(PLACEHOLDER))]),
        ("/", &[("authorization", &signed_by(PLACEHOLDER)), ("x-amz-s3session-token", "theirs")]),
        ("/", &[("authorization", "AWS AKIDTHEIRS:c2ln")]),
    ] {
        assert!(cell.get(target, headers).await.unwrap_err().contains("a credential of its own"), "{target}");
    }
}

#[tokio::test]
async fn a_url_presigned_with_the_placeholder_is_signed_in_its_headers_instead() {
    let scope = "%2F20200101%2Feu-west-1%2Fs3%2Faws4_request";
    let target =
        format!("/o?versionId=3&X-Amz-Credential={PLACEHOLDER}{scope}&X-Amz-Expires=60&X-Amz-Signature=0");
    let sent = cell("session_token = 'env:NOT_SET_ANYWHERE'").await.get(&target, &[]).await.unwrap();

    assert_eq!(sent.uri(), "/o?versionId=3");
    assert_eq!(credential(&sent), ["AKIDREAL", "eu-west-1", "s3"]);
    assert_eq!(values(&sent, "x-amz-content-sha256"), ["UNSIGNED-PAYLOAD"]);
}

#[tokio::test]
async fn a_credential_process_supplies_temporary_keys() {
    let owner = Owner::new();
    let keys = json!({ "Version": 1, "AccessKeyId": "ASIAREAL", "SecretAccessKey": KEY, "SessionToken": "the-session" });
    owner.write("key", format!("{keys:#}"));
    let cell = owner.open("from = 'file:key'\ninject = 'sigv4'").await.unwrap();
    let headers = [("authorization", &*signed_by(PLACEHOLDER)), ("x-amz-security-token", PLACEHOLDER)];
    let sent = cell.get("/", &headers).await.unwrap();

    assert_eq!(credential(&sent)[0], "ASIAREAL");
    assert_eq!(values(&sent, "x-amz-security-token"), ["the-session"]);
    assert!(
        values(&sent, "authorization")[0].contains("SignedHeaders=host;x-amz-date;x-amz-security-token,")
    );
    assert!(cell.masks(KEY) && cell.masks("the-session"));
}

#[tokio::test]
async fn a_url_presigned_with_version_2_keeps_its_headers_and_its_expiry() {
    let cell = cell("").await;
    let target = |expiry| {
        format!(
            "/o?versionId=3&AWSAccessKeyId={PLACEHOLDER}&Signature=a%3D&x-amz-acl=private&Expires={expiry}"
        )
    };

    let sent = cell.get(&target(9_000_000_000_u64), &[]).await.unwrap();
    assert_eq!(
        (sent.uri().to_string(), values(&sent, "x-amz-acl")),
        ("/o?versionId=3".into(), vec!["private"])
    );
    assert_eq!(credential(&sent), ["AKIDREAL", "us-east-1", "s3"]);

    let scope = "%2F20200101%2Feu-west-1%2Fs3%2Faws4_request";
    let version_4 =
        format!("/o?X-Amz-Credential={PLACEHOLDER}{scope}&X-Amz-Date=20200101T000000Z&X-Amz-Expires=60");
    for expired in [target(1_600_000_000), version_4] {
        assert!(values(&cell.get(&expired, &[]).await.unwrap(), "authorization").is_empty(), "{expired}");
    }
}

#[tokio::test]
async fn session_keys_are_kept_and_sign_for_their_stand_in() {
    let cell = cell("").await;
    let to_sts = signed_by(PLACEHOLDER).replace("sqs", "sts");
    let asking = cell.get("/", &[("authorization", &to_sts)]).await.unwrap();
    let issue = asking.extensions().get::<KeyIssue>().unwrap();

    let answer =
        br#"{"SessionToken" : "the\/session-token", "AccessKeyId":"ASIANEW", "SecretAccessKey":"new-key"}"#;
    let given: serde_json::Value = serde_json::from_str(&issue.keep_keys(answer).unwrap().unwrap()).unwrap();
    assert_eq!([&given["SecretAccessKey"], &given["SessionToken"]], [PLACEHOLDER; 2]);
    let id = given["AccessKeyId"].as_str().unwrap();
    let sent = cell
        .get("/", &[("authorization", &signed_by(id)), ("x-amz-security-token", PLACEHOLDER)])
        .await
        .unwrap();

    assert_eq!(
        (credential(&sent)[0], values(&sent, "x-amz-security-token")),
        ("ASIANEW", vec!["the/session-token"])
    );
    assert!(cell.masks("the/session-token") && sent.extensions().get::<KeyIssue>().is_none());
    let unknown = cell.get("/", &[("authorization", &signed_by(&format!("{id}0")))]).await;
    assert!(unknown.unwrap_err().contains("start a new one"));
    assert_eq!(issue.keep_keys(b"<Arn>someone</Arn>").unwrap(), None);
    assert!(issue.keep_keys(b"<SecretAccessKey>alone</SecretAccessKey>").is_err());
}
