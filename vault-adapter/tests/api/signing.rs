//! Which requests are signed for AWS, and with what. The signatures themselves are checked beside their code.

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
