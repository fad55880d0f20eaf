//! A command with no proxy setting and no key reaches its API, and nothing else.

use cellgate_lab::{Finished, Http, KEY, Lab, Owner, allow, request};
use serde_json::json;

async fn as_root(mut lab: Lab) {
    lab.owner = Owner::Root;
    the_key_is_added_and_all_else_is_refused(lab).await;
}

async fn as_uid_65534(lab: Lab) {
    the_key_is_added_and_all_else_is_refused(lab).await;
}

async fn the_key_is_added_and_all_else_is_refused(lab: Lab) {
    let (api, other_port) = (lab.https(443).await, lab.https(8443).await);
    let stranger = lab.copy_client("bin/stranger");
    let cell = lab.start(&allow("name = 'model'\nhosts = ['api.test']\nsecret = 'key'"));
    let placeholder = format!("Bearer {}", cell.variable("API_KEY").unwrap());
    let models = "GET https://api.test/v1/models?limit=1";

    assert_eq!(cell.fetch(models).await.text(), "ok");
    assert_eq!(cell.send(request(models, &[("authorization", &placeholder)], "")).await.text(), "ok");
    assert_eq!(cell.as_program(&stranger, cell.fetch(models)).await.verdict(), "403 program_not_allowed");
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    assert_eq!(cell.fetch("GET https://api.test:8443/").await.verdict(), "403 port_not_allowed");
    let run = cell.finish();

    let keys: Vec<String> = api.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, [format!("Bearer {KEY}"), format!("Bearer {KEY}")]);
    assert_eq!((api.lines()[0].as_str(), other_port.connections()), ("GET /v1/models?limit=1", 0));
    assert_eq!(
        lab.decisions(),
        [
            "allow api.test:443",
            "allow api.test:443",
            "deny api.test:443 program_not_allowed",
            "deny other.test:443 host_not_allowed",
            "deny api.test:8443 port_not_allowed",
        ]
    );
    let first = lab.log().into_iter().find(|record| record["event"] == "request").unwrap();
    let expected = json!({"v": 1, "cell": "lab", "event": "request", "program": lab.path("bin/client"),
        "method": "GET", "path": "/v1/models", "rule": "model", "secret": "key"});
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(field, value)| assert_eq!(&first[field], value, "{first}"));

    assert_eq!((run.code, run.stdout.as_str()), (Some(0), ""));
    assert!(
        run.stderr.contains(&format!("denied {stranger} -> api.test:443: program_not_allowed")),
        "{}",
        run.stderr
    );
    assert!(run.stderr.contains(lab.path("home/cell.jsonl").to_str().unwrap()), "{}", run.stderr);
}

async fn either_version_of_http_meets_either_on_the_far_side(lab: Lab) {
    let echo = async |request: http::Request<hyper::body::Incoming>| {
        let body = http_body_util::BodyExt::collect(request.into_body()).await.unwrap();
        http::Response::new(cellgate_lab::full(body.to_bytes()))
    };
    let origins = [(1001, Http::V1, http::Version::HTTP_11), (1002, Http::V2, http::Version::HTTP_2)];
    let cell = lab.start(&allow("hosts = ['api.test']\nports = ['1001-1002']\nsecret = 'key'"));
    let body = "0123456789".repeat(300_000);

    for (port, far_side, version) in origins {
        let origin = lab.https_with(port, &[far_side], echo).await;
        for near_side in Http::BOTH {
            let url = format!("https://api.test:{port}/echo");
            let mut connection = cell.connect(&url, near_side).await;
            let cookies: &[_] = if near_side == Http::V2 {
                &[("cookie", "a=1"), ("cookie", "b=2")]
            } else {
                &[("cookie", "a=1; b=2")]
            };

            let answer = connection.send(request(&format!("POST {url}"), cookies, body.clone())).await;

            let seen = origin.seen().pop().unwrap();
            assert!(answer.text() == body, "{near_side:?} to {far_side:?}");
            assert_eq!((seen.version, seen.host.as_str()), (version, format!("api.test:{port}").as_str()));
            assert_eq!(
                (seen.header("authorization"), seen.header("cookie")),
                (format!("Bearer {KEY}"), "a=1; b=2".into())
            );
        }
        assert_eq!(origin.connections(), 1, "the second client reuses the first one's connection");
    }
}

async fn the_demo_tells_the_whole_story_on_one_screen(mut lab: Lab) {
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;

        let screen = Finished::of(lab.cellgate(&["demo"]).env_clear()).ok();

        for part in [
            "[[allow]]",
            "placeholder",
            "Authorization: Bearer sk-real-",
            "host_not_allowed",
            "program_not_allowed",
            "The log",
        ] {
            assert!(screen.contains(part), "{part} is missing from:\n{screen}");
        }
        assert!(screen.lines().count() <= 24, "{screen}");
    }
    assert_eq!(lab.names_asked(), [""; 0]);
}

cellgate_lab::tests![
    as_root,
    as_uid_65534,
    either_version_of_http_meets_either_on_the_far_side,
    the_demo_tells_the_whole_story_on_one_screen,
];
