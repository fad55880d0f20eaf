//! What the checkpoint keeps for a cell: what it has spent, its memory, and its own turn at the disk.

use std::fs;
use std::time::Duration;

use bytes::Bytes;
use cellgate_lab::{Connection, Http, Lab, allow, full, request};
use http::Response;
use tokio::task::JoinSet;

use crate::gateway::{Gateway, Port, STATE, allow_any, order, tests_for_both_owners};

async fn post(cell: &Port, size: usize) -> String {
    cell.connect("api.test")
        .await
        .send(request("POST https://api.test/", &[], "x".repeat(size)))
        .await
        .verdict()
}

async fn a_spent_upload_limit_stays_spent(lab: Lab) {
    let origin = lab.https(443).await;
    let limited = allow_any("hosts = ['api.test']\nupload_limit = 10000");
    let gateway = Gateway::start(&lab, &[]);
    let cell = Port::attach(&lab, "one", &limited, "").await;
    assert_eq!(post(&cell, 8000).await, "200");
    let nearly_spent = async || [post(&cell, 3000).await, post(&cell, 100).await];

    let moved = format!("# a comment\n{}{limited}", allow_any("hosts = ['other.test']"));
    fs::rename(lab.policy(&moved), lab.path("work/one.toml")).unwrap();
    order(&lab, "reload one").await.ok();
    assert_eq!(nearly_spent().await, ["403 limit_exceeded", "200"], "after a reload");

    gateway.terminate();
    gateway.exit_code().await;
    let gateway = Gateway::start(&lab, &[]);
    assert_eq!(nearly_spent().await, ["403 limit_exceeded", "200"], "after a restart");

    assert_eq!(post(&cell, 1000).await, "200");
    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(
        [post(&cell, 1000).await, post(&cell, 100).await],
        ["403 limit_exceeded", "200"],
        "after a crash"
    );
    assert_eq!(origin.seen().len(), 5);

    order(&lab, "detach one").await.ok();
    assert!(!lab.path(&format!("{STATE}/cells/one.spent")).exists());
    assert_eq!(post(&Port::attach(&lab, "one", &limited, "").await, 8000).await, "200");
}

async fn past_its_memory_a_cell_waits_and_its_neighbour_does_not(lab: Lab) {
    const COUNT: usize = 160;
    let page = Bytes::from(vec![b'.'; 400_000]);
    let origin = lab.http_with(80, move |_| std::future::ready(Response::new(full(page.clone())))).await;
    let policy = allow_any("hosts = ['api.test']\nports = [80]") + "[cell]\nbuffer_memory = '16 MiB'\n";
    let _gateway = Gateway::start(&lab, &[]);
    let (greedy, neighbour) =
        (Port::attach(&lab, "greedy", &policy, "").await, Port::attach(&lab, "other", &policy, "").await);

    // With so small a window, nothing that is unread can leave the proxy.
    let stream = greedy.tunnel("api.test:80").await;
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(50_000).initial_connection_window_size(1 << 30);
    let (mut client, connection) = builder.handshake::<_, Bytes>(stream).await.unwrap();
    tokio::spawn(connection);
    let mut heads = JoinSet::new();
    for _ in 0..COUNT {
        client = client.ready().await.unwrap();
        heads.spawn(
            client.send_request(http::Request::get("http://api.test/").body(()).unwrap(), true).unwrap().0,
        );
    }
    let mut unread = Vec::new();
    while unread.len() < 100 {
        unread.push(heads.join_next().await.unwrap().unwrap().unwrap());
    }
    tokio::time::sleep(Duration::from_millis(500)).await;

    let mut beside = Connection::over(neighbour.tunnel("api.test:80").await, Http::V2).await;
    assert_eq!(beside.fetch("GET http://api.test/").await.body.len(), 400_000);
    assert!(origin.seen().len() < COUNT, "every request was let through at once");
    for _ in 0..COUNT {
        // The latest first, so none can count on an earlier one having been read.
        let response = match unread.pop() {
            Some(response) => response,
            None => heads.join_next().await.unwrap().unwrap().unwrap(),
        };
        let (mut body, mut length) = (response.into_body(), 0);
        while let Some(chunk) = body.data().await.transpose().unwrap() {
            length += chunk.len();
            body.flow_control().release_capacity(chunk.len()).unwrap();
        }
        assert_eq!(length, 400_000);
    }
}

async fn a_log_with_a_queue_has_each_decision_before_its_answer(lab: Lab) {
    let origin = lab.https(443).await;
    let rule = allow("hosts = ['api.test']\nmethods = ['GET']");
    let cell = lab.start(&(rule + "[log]\nsync = true\n"));
    let mut connection = cell.connect("https://api.test/", Http::V2).await;

    assert_eq!(connection.fetch("GET https://api.test/").await.verdict(), "200");
    let refused = connection.fetch("PUT https://api.test/").await;
    assert_eq!(lab.decisions(), ["allow api.test:443", "deny api.test:443 request_not_allowed"]);
    assert!(
        lab.log().iter().any(|record| record["seq"] == refused.json()["seq"] && record["method"] == "PUT")
    );
    drop(connection);
    cell.finish();

    let log = lab.log();
    let allowed = log.iter().find(|record| record["decision"] == "allow").unwrap();
    assert!(log.iter().any(|record| record["event"] == "outcome" && record["answers"] == allowed["seq"]));
    assert_eq!((log.last().unwrap()["event"].as_str(), origin.seen().len()), (Some("stop"), 1));
}

tests_for_both_owners![
    a_spent_upload_limit_stays_spent,
    past_its_memory_a_cell_waits_and_its_neighbour_does_not,
    a_log_with_a_queue_has_each_decision_before_its_answer,
];
