//! Google's SDK.

use std::process::Command;

use cellgate_lab::{Http, KEY, Lab, full};
use http::{Request, Response};
use serde_json::json;

use super::{python, sh};
use crate::site::assert_nothing_refused;

fn scene(lab: &Lab, name: &str) -> String {
    format!("{:?} {:?} {name}", python(), lab.write("work/scene.py", include_str!("../fixtures/gemini.py")))
}

async fn jobs_are_started_polled_and_fetched_and_what_is_stored_stays_closed(lab: Lab) {
    let answer = async |request: Request<_>| {
        let reply = match request.uri().path() {
            path if path.contains("/veo") => {
                json!({"name": "models/veo/operations/1", "done": true})
            }
            path if path.contains("batch") => json!({"name": "batches/1"}),
            path if path.contains("/interactions") => json!({"id": "1", "status": "completed"}),
            _ => json!({"candidates": [{"content": {"parts": [{"text": "hello"}]}}]}),
        };
        Response::builder().header("content-type", "application/json").body(full(reply.to_string())).unwrap()
    };
    let api = lab.https_with(443, &Http::BOTH, answer).await;

    assert_eq!(sh(&lab, "gemini", &scene(&lab, "jobs")).ok(), "hello\nTrue completed\n403 403 403 403 ");

    assert_eq!(
        api.seen().iter().filter(|seen| seen.header("x-goog-api-key") == KEY).count(),
        9,
        "{:?}",
        api.lines()
    );
}

async fn a_live_session(lab: Lab) {
    let (script, (certificate, key)) =
        (scene(&lab, "live"), lab.certificate(&["generativelanguage.googleapis.com"]));
    let mut server = Command::new(python());
    let _server =
        lab.serve(server.args([lab.path("work/scene.py"), certificate, key]).env("LAB_KEY", KEY), 443).await;

    assert_eq!(sh(&lab, "gemini", &script).ok(), "True\n");

    assert_nothing_refused(&lab);
}

cellgate_lab::tests![jobs_are_started_polled_and_fetched_and_what_is_stored_stays_closed, a_live_session];
