//! git-lfs, against a forge that echoes the login for the client to send again, as Gitea and GitLab do.

use cellgate_lab::{Http, Lab, allow, full};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

cellgate_lab::tests![git_lfs_sends_the_masked_login_back];

async fn git_lfs_sends_the_masked_login_back(lab: Lab) {
    let handler = |request: Request<Incoming>| async move {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let Ok(mut batch) = serde_json::from_slice::<Value>(&body) else { return Response::new(full("")) };
        let header = json!({ "Authorization": head.headers["authorization"].to_str().unwrap() });
        batch["objects"][0]["actions"] =
            json!({ "upload": { "href": "https://forge.test/object", "header": header } });
        let answer = full(json!({ "objects": batch["objects"] }).to_string());
        Response::builder().header("content-type", "application/vnd.git-lfs+json").body(answer).unwrap()
    };
    let forge = lab.https_with(443, &Http::BOTH, handler).await;
    let rule = allow(
        "programs = ['*']\nhosts = ['forge.test']\nsecret = 'key'\ninject = { basic = 'x-access-token' }",
    );
    let script = "git init -q . && git remote add origin https://forge.test/a/b.git
        oid=$(echo large | git lfs clean | sed -n 's/^oid sha256://p')
        git -c lfs.locksverify=false lfs push --object-id origin $oid";

    lab.run(&rule, &["sh", "-ec", script]).ok();

    let [batch, upload] = &forge.seen()[..] else { panic!("{:?}", forge.lines()) };
    assert_eq!(
        (upload.line.as_str(), upload.header("authorization")),
        ("PUT /object", batch.header("authorization"))
    );
    assert!(lab.log().iter().any(|record| record["scrubbed"].as_u64().is_some_and(|places| places > 0)));
}
