//! SeaweedFS and moto, both checking every signature, with boto3 and MinIO's client in the cell.

use std::process::{Command, Stdio};

use cellgate_lab::{Cell, Finished, Lab, Server, allow};
use serde_json::json;

use super::{granting, installed, token_sent};

cellgate_lab::tests![
    boto3_uses_s3_with_placeholder_keys,
    signed_chunks_are_signed_again,
    secrets_manager_is_a_source_and_a_signed_service,
];

const S3_KEYS: [&str; 2] = ["AKIDOWNER", "the/owners+real/secret/key"];

/// Lets any program reach `aws.test`, signed with the keys in the owner's environment.
fn signing(ports: &str) -> String {
    let rule = allow(&format!(
        "programs = ['*']\nhosts = ['aws.test']\nports = {ports}\nsecret = 'aws'\nplaintext = true"
    ));
    format!(
        "{rule}[secret.aws]\nfrom = 'env:AWS_SECRET_ACCESS_KEY'\nenv = ['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY']\n\
         sigv4 = {{ access_key_id = 'env:AWS_ACCESS_KEY_ID', session_token = 'env:AWS_SESSION_TOKEN' }}\n\
         [cell]\nread = ['{}']\n",
        installed("")
    )
}

fn with_keys(mut command: Command, [id, key]: [&str; 2]) -> Command {
    command.envs([("AWS_ACCESS_KEY_ID", id), ("AWS_SECRET_ACCESS_KEY", key)]);
    command
}

/// Listens on 8333, and with TLS on 8443.
async fn seaweedfs(lab: &Lab) -> Server {
    let credentials = [json!({ "accessKey": S3_KEYS[0], "secretKey": S3_KEYS[1] })];
    let owner = json!({ "name": "owner", "credentials": credentials, "actions": ["Admin"] });
    lab.write("home/s3.json", json!({ "identities": [owner] }).to_string());
    lab.certificate(&["aws.test"]);
    // It puts sockets with fixed names in /tmp, so it gets one of its own.
    let script = "cp ../etc/origin.* . && mount --bind . /tmp && cd /tmp && exec weed -logdir=. server -dir=. \
                  -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 -s3 -s3.config=s3.json \
                  -s3.port.https=8443 -s3.cert.file=origin.pem -s3.key.file=origin.key";
    let mut weed = lab.command("unshare");
    weed.args(["--map-root-user", "--mount", "sh", "-c", script]).current_dir(lab.path("home"));
    lab.serve(weed.stderr(Stdio::null()), 8333).await
}

async fn boto3_uses_s3_with_placeholder_keys(lab: Lab) {
    let _s3 = seaweedfs(&lab).await;
    lab.write("work/s3.py", include_str!("s3.py"));
    let run = |endpoint, keys| {
        let mut run = with_keys(lab.run_command(&signing("[8333, 8443]")), keys);
        Finished::of(run.args([&installed("moto/bin/python"), "s3.py", endpoint]))
    };

    // boto3 chooses how to sign a payload by the scheme.
    assert_eq!(
        run("https://aws.test:8443", S3_KEYS).ok(),
        "STREAMING-UNSIGNED-PAYLOAD-TRAILER UNSIGNED-PAYLOAD hash\n"
    );
    assert_eq!(run("http://aws.test:8333", S3_KEYS).ok(), "UNSIGNED-PAYLOAD hash\n");
    let wrong = run("https://aws.test:8443", [S3_KEYS[0], "not-the-owners-key"]);
    assert!(wrong.stderr.contains("SignatureDoesNotMatch"), "{wrong:?}");
}

async fn signed_chunks_are_signed_again(lab: Lab) {
    let _s3 = seaweedfs(&lab).await;
    let script = r#"export MC_HOST_s3="http://$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY@aws.test:8333"
        seq 200000 > sent
        mc mb s3/bucket
        mc --debug cp sent s3/bucket/object
        mc cat s3/bucket/object | cmp - sent"#;

    let run =
        Finished::of(with_keys(lab.run_command(&signing("[8333]")), S3_KEYS).args(["sh", "-ec", script]));

    assert!(run.code == Some(0) && run.stderr.contains("STREAMING-AWS4-HMAC-SHA256-PAYLOAD"), "{run:?}");
}

async fn secrets_manager_is_a_source_and_a_signed_service(lab: Lab) {
    let mut moto = lab.command("moto_server");
    // The calls that `secrets_manager.py` makes to set up. From then on moto checks signatures.
    moto.args(["--port", "5000"]).env("INITIAL_NO_AUTH_ACTION_COUNT", "3").stderr(Stdio::null());
    let (_moto, origin) = (lab.serve(&mut moto, 5000).await, lab.https(443).await);
    let (python, script) = (installed("moto/bin/python"), "secrets_manager.py");
    lab.write("work/secrets_manager.py", include_str!("secrets_manager.py"));
    let made = Finished::of(lab.command(&python).args([script, "make-user"])).ok();
    let keys: [&str; 2] = made.trim().split_once(' ').unwrap().into();
    Finished::of(with_keys(lab.run_command(&signing("[5000]")), keys).args([
        &python,
        script,
        "make-secrets",
    ]))
    .ok();

    let reading = |from, keys| {
        let mut run = with_keys(lab.run_command(&granting(from)), keys);
        run.envs([("AWS_ENDPOINT_URL", "http://aws.test:5000"), ("AWS_REGION", "eu-west-1")]);
        run
    };
    for (from, expected) in [("aws:agents/plain", "the-whole-value"), ("aws:agents/json#api", "one-field")] {
        let cell = Cell::start(reading(from, keys));
        assert_eq!(token_sent(&cell, &origin).await, expected);
        cell.finish().ok();
    }
    for (from, keys, cause) in [
        ("aws:agents/missing", keys, "no such secret"),
        ("aws:agents/plain#api", keys, "no such field"),
        ("aws:agents/plain", [keys[0], "not-the-users-key"], "the AWS keys are valid"),
    ] {
        let run = Finished::of(reading(from, keys).arg("true"));
        assert!(run.code == Some(125) && run.stderr.contains(cause), "{run:?}");
    }
}
