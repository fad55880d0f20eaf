//! SeaweedFS and moto, both checking every signature, with boto3 and MinIO's client in the cell.

use std::process::{Command, Stdio};

use cellgate_lab::{Cell, Finished, Http, Lab, Server, allow, full};
use serde_json::json;

use super::{granting, installed, token_sent};

cellgate_lab::tests![
    boto3_uses_s3_with_placeholder_keys,
    signed_chunks_are_signed_again,
    secrets_manager_is_a_source_and_a_signed_service,
    secrets_manager_is_found_where_boto3_finds_it,
    urls_that_boto3_presigns_by_default_work,
    an_assumed_role_works_and_its_keys_stay_out,
    a_directory_bucket_works_and_its_keys_stay_out,
];

const S3_KEYS: [&str; 2] = ["AKIDOWNER", "the/owners+real/secret/key"];

const DIRECTORY_BUCKET: &str = "b--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com";

/// Lets any program reach the lab's AWS, signed with the keys in the owner's environment.
fn signing(ports: &str) -> String {
    let rule = allow(&format!(
        "programs = ['*']\nhosts = ['aws.test', 's3.amazonaws.com', 'bucket.s3.eu-central-1.amazonaws.com', '{DIRECTORY_BUCKET}']\nports = {ports}\nsecret = 'aws'\nplaintext = true"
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
                  -s3.domainName=s3.eu-central-1.amazonaws.com \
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

async fn secrets_manager_is_found_where_boto3_finds_it(lab: Lab) {
    let answer = |_| async { http::Response::new(full(r#"{"SecretString": "\ufeffthe-whole-value\r\n"}"#)) };
    let service = lab.https_with(443, &[Http::V1], answer).await;
    lab.write("work/endpoints.py", include_str!("endpoints.py"));
    let table = Finished::of(lab.command(&installed("moto/bin/python")).arg("endpoints.py")).ok();

    assert!(table.lines().count() > 10);
    for row in table.lines() {
        let [region, fips, dual_stack, host] = row.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let mut run = with_keys(lab.run_command(&granting("aws:api")), S3_KEYS);
        run.envs([
            ("AWS_REGION", region),
            ("AWS_USE_FIPS_ENDPOINT", fips),
            ("AWS_USE_DUALSTACK_ENDPOINT", dual_stack),
        ]);
        Finished::of(run.arg("true")).ok();
        assert_eq!(service.seen().pop().unwrap().host, host);
    }
}

/// Runs one of this folder's scripts in a cell, and gives what it prints.
fn in_cell(lab: &Lab, ports: &str, keys: [&str; 2], script: &str) -> String {
    lab.write("work/script.py", script);
    let mut run = with_keys(lab.run_command(&signing(ports)), keys);
    Finished::of(run.args([&installed("moto/bin/python"), "script.py"])).ok()
}

async fn urls_that_boto3_presigns_by_default_work(lab: Lab) {
    let _s3 = seaweedfs(&lab).await;

    assert_eq!(in_cell(&lab, "[8333]", S3_KEYS, include_str!("presigned.py")), "2 2 4\n");
}

async fn an_assumed_role_works_and_its_keys_stay_out(lab: Lab) {
    let mut moto = lab.command("moto_server");
    moto.args(["--port", "5000"]).env("INITIAL_NO_AUTH_ACTION_COUNT", "3").stderr(Stdio::null());
    let _moto = lab.serve(&mut moto, 5000).await;
    lab.write("work/secrets_manager.py", include_str!("secrets_manager.py"));
    let made =
        Finished::of(lab.command(&installed("moto/bin/python")).args(["secrets_manager.py", "make-user"]))
            .ok();

    let caller =
        in_cell(&lab, "[5000]", made.trim().split_once(' ').unwrap().into(), include_str!("assume_role.py"));

    assert!(caller.contains("assumed-role/agent/task"), "{caller}");
}

async fn a_directory_bucket_works_and_its_keys_stay_out(lab: Lab) {
    let (certificate, key) = lab.certificate(&[DIRECTORY_BUCKET]);
    let mut server = lab.command(&installed("moto/bin/python"));
    server
        .arg(lab.write("etc/bucket.py", include_str!("directory_bucket.py")))
        .args([certificate, key])
        .args(S3_KEYS);
    // The owner may not listen on 443, so the test passes its connections on.
    let (_server, front) = (lab.serve(&mut server, 8443).await, lab.listen(443).await);
    tokio::spawn(async move {
        while let Ok((mut near, _)) = front.accept().await {
            #[expect(clippy::disallowed_methods, reason = "to the test's own server")]
            let mut far = tokio::net::TcpStream::connect("127.0.0.1:8443").await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });

    let printed = in_cell(&lab, "[443]", S3_KEYS, include_str!("directory_client.py"));

    assert!(printed.contains("SecretAccessKey") && !printed.to_lowercase().contains("real"), "{printed}");
}
