//! What is given at one gateway holds at another.

use std::fs;

use cellgate_lab::{Cell, Http, KEY, Lab, Origin, allow, request};
use serde_json::{Value, json};

use super::{
    Gateway, Postgres, assert_refused, finish, is_open, run_command, sh, start_cell, until, write_policy,
};

const SUPPLIED: &str = "[secret.own]\nfrom = 'supplied'\ninject = 'bearer'\nenv = 'API_KEY'\n";

fn allow_any(lines: &str) -> String {
    allow(&format!("programs = ['*']\n{lines}"))
}

fn last_key(origin: &Origin) -> String {
    origin.seen().last().unwrap().header("authorization").replace("Bearer ", "")
}

async fn verdict(cell: &Cell, host: &str) -> String {
    cell.fetch(&format!("GET https://{host}/")).await.verdict()
}

async fn machine_name(gateway: &Gateway<'_>) -> String {
    gateway.json("status").await["machines"][0]["name"].as_str().unwrap().to_owned()
}

async fn next_question(gateway: &Gateway<'_>, path: &str) -> String {
    let mut id = None;
    until("the question is listed", async || {
        let pending = gateway.json("pending").await;
        id = pending.as_array().unwrap().iter().find(|it| it["path"] == path).map(|it| it["id"].clone());
        id.is_some()
    })
    .await;
    id.unwrap().as_str().unwrap().to_owned()
}

async fn a_machine_is_the_same_at_every_gateway_and_the_database_holds_no_secret(lab: Lab) {
    let (origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let (mut one, two) = tokio::join!(Gateway::start(&lab, 1, ""), Gateway::start(&lab, 2, ""));
    let policy = allow("hosts = ['api.test']\nsecret = 'own'") + SUPPLIED;
    lab.write("etc/own.key", "first-supplied-key");
    let invitation = one.invite(&policy, "--secret own=../etc/own.key --uses 2").await;
    let token = one.order("token create reader --role reader").await.ok();
    fs::remove_file(lab.path("etc/invited.toml")).unwrap();

    let cells =
        [start_cell(&lab, "runner", &[&one, &two], &invitation), start_cell(&lab, "runner", &[&two], "")];
    let (name, both) = (machine_name(&two).await, async |host: &str| {
        [verdict(&cells[0], host).await, verdict(&cells[1], host).await]
    });
    assert_eq!(
        (both("api.test").await, last_key(&origin)),
        (["200"; 2].map(String::from), "first-supplied-key".into())
    );
    one.call(&format!("PUT /v1/cells/{name}/secrets/own"), r#"{"value": "second-supplied-key"}"#).await;
    assert_eq!(
        (both("api.test").await, last_key(&origin)),
        (["200"; 2].map(String::from), "second-supplied-key".into())
    );

    assert_eq!(both("docs.test").await, ["403 host_not_allowed"; 2]);
    write_policy(&lab, "invited", &(policy + &allow("hosts = ['docs.test']")));
    two.order(&format!("reload {name}")).await.ok();
    assert_eq!(both("docs.test").await, ["200"; 2]);
    one.order(&format!("allow more.test --cell {name} --private")).await.ok();
    assert_eq!(both("more.test").await, ["200"; 2]);

    let dump = sh(&lab, "pg_dump -h127.0.0.1 -Uowner fleet").await;
    let as_hex = |text: &str| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert!(dump.contains(&name));
    for secret in [
        "supplied-key",
        "PRIVATE KEY",
        super::FLEET_KEY,
        invitation.split_at(20).1,
        token.trim().split_at(20).1,
    ] {
        assert!(!dump.contains(secret) && !dump.contains(&as_hex(secret)), "{secret}");
    }

    // The cell trusts only the authority that it started with.
    one.kill();
    until("the first cell has moved", async || is_open(&cells[0]).await).await;
    assert_eq!(both("more.test").await, ["200"; 2]);
    let three = Gateway::start(&lab, 3, "--api 127.0.0.1:7070").await;
    let by_token =
        format!("curl -s -H 'Authorization: Bearer {}' http://127.0.0.1:7070/v1/cells", token.trim());
    assert!(sh(&lab, &by_token).await.contains(&name));
    two.order("token revoke reader").await.ok();
    until("the token is refused", async || sh(&lab, &by_token).await.contains("unauthorized")).await;

    three.order(&format!("revoke {name}")).await.ok();
    until("the revocation holds", async || both("api.test").await == ["403 revoked"; 2]).await;
    let mut again = run_command(&lab, "runner", &[&three], &invitation);
    again.arg("true");
    assert_refused(&finish(again).await, "revoked");
    three.order(&format!("detach {name}")).await.ok();
    assert_eq!(two.json("status").await["machines"], json!([]));
}

async fn a_request_to_join_and_a_question_are_answered_at_any_gateway(lab: Lab) {
    let (origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let flags = "--ask-timeout 0s";
    let (one, two) =
        tokio::join!(Gateway::start(&lab, 1, "--ask-timeout 2m"), Gateway::start(&lab, 2, flags));
    let pair = async |gateway: &Gateway<'_>| {
        sh(&lab, &format!("CELLGATE_HOME=~/runner cellgate pair {} --name runner | head -n1", gateway.url()))
            .await
    };
    let (asked, limit) = (pair(&one).await, "[[limit]]\nhosts = ['api.test']\nrequests = 100\n");
    assert_eq!(pair(&two).await, asked);
    let policy = write_policy(
        &lab,
        "runner",
        &(allow("hosts = ['api.test']\npaths = ['/*']").replace("[[allow]]", "[[ask]]") + limit),
    );
    two.order(&format!("approve {} --policy {policy}", asked.split_whitespace().last().unwrap())).await.ok();
    let (at_one, at_two) = (start_cell(&lab, "runner", &[&one], ""), start_cell(&lab, "runner", &[&two], ""));

    let approve =
        async { two.order(&format!("approve {} --always", next_question(&two, "/always").await)).await.ok() };
    assert_eq!(tokio::join!(at_one.fetch("GET https://api.test/always"), approve).0.verdict(), "200");
    assert_eq!(at_two.fetch("GET https://api.test/always").await.verdict(), "200");

    // An answer for one attempt is used once, wherever that is made.
    assert_eq!(at_two.fetch("GET https://api.test/once").await.verdict(), "403 awaiting_approval");
    let id = next_question(&one, "/once").await;
    let legible = "select count(*) > 0, count(*) filter (where position('/once' in sealed) > 0) from cellgate.questions";
    assert_eq!(super::sql(&lab, legible), "t|0");
    one.order(&format!("approve {id}")).await.ok();
    assert_eq!(at_one.fetch("GET https://api.test/once").await.verdict(), "200");
    assert_eq!(at_two.fetch("GET https://api.test/once").await.verdict(), "403 awaiting_approval");
    assert_eq!(origin.lines(), ["GET /always", "GET /always", "GET /once"]);
}

async fn any_gateway_shows_and_orders_the_cells_of_all_and_gives_their_records_and_usage(lab: Lab) {
    let (origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let (mut one, two) = tokio::join!(Gateway::start(&lab, 1, ""), Gateway::start(&lab, 2, ""));
    let policy = allow_any("hosts = ['api.test']\nsecret = 'key'");
    let (far, near) = (
        one.attach("far", &policy, "--label team=red").await,
        two.attach("near", &policy, "--label team=red").await,
    );
    one.attach("other", &policy, "").await;
    assert!(
        sh(&lab, &format!("{far} https://api.test/[1-3]; {near} https://api.test/ https://no.test/"))
            .await
            .starts_with("okokokok")
    );
    assert_eq!(last_key(&origin), KEY);

    one.call("PUT /v1/cells/brief", r#"{"policy": "version = 1", "listen": "127.0.0.1:0"}"#).await;
    two.call("DELETE /v1/cells/brief", "").await;
    assert_eq!(one.get("/v1/cells/brief").await["code"], "not_found");

    let listed = async |query: &str| {
        let cells = two.get(&format!("/v1/cells{query}")).await["cells"].as_array().unwrap().clone();
        Value::from_iter(
            cells.iter().map(|it| json!([it["name"], it["gateway"], it["state"], it["allowed"]])),
        )
    };
    let expected = json!([["far", one.name(), "running", 3], ["near", two.name(), "running", 1]]);
    until("the counts are shown", async || listed("?label=team=red").await == expected).await;
    let totals = async || two.get("/v1/usage?by=label:team&since=1h").await["usage"][0].clone();
    until("the usage is whole", async || totals().await["bytes_in"] == 8 && totals().await["denied"] == 1)
        .await;
    assert_eq!((&totals().await["name"], &totals().await["requests"]), (&json!("red"), &json!(4)));

    // The console shows the other gateway's cell, and a review that was made there.
    let denials = async || one.get("/v1/overview").await["groups"].clone();
    until("the denial is shown", async || denials().await[0]["id"].is_string()).await;
    let group = format!("/v1/groups/{}", denials().await[0]["id"].as_str().unwrap());
    assert!(one.call(&format!("POST {group}/rule"), r#"{"cell": "near"}"#).await.contains("Now allowed"));
    one.call(&format!("PUT {group}/review"), r#"{"note": "Known"}"#).await;
    until("the review is shown", async || two.get(&group).await.to_string().contains("Known")).await;
    for (path, text) in
        [("stories/far", "api.test"), ("stories/far/chains", "elsewhere"), ("cells/far/policy", "api.test")]
    {
        assert!(two.call(&format!("GET /v1/{path}"), "").await.contains(text), "{path}");
    }

    assert_eq!(two.order("ca far").await.ok(), fs::read_to_string(lab.path("etc/far.pem")).unwrap());
    // A container runtime's tidying stays on its own node.
    assert!(two.call("DELETE /v1/owner/here/cells/other", "").await.contains("not_found"));
    two.order("detach other").await.ok();
    assert_eq!(one.get("/v1/owner/here/status").await["cells"].as_array().unwrap().len(), 1);

    // A revocation waits for a gateway that is away, and is in force before its cell opens.
    one.terminate();
    assert_eq!(two.get("/v1/cells/far").await["state"], "closed");
    assert_refused(&two.order("revoke far").await, "when it is back");
    one.serve(&format!("--database {}", super::LOCAL_URL)).await;
    assert!(sh(&lab, &format!("{far} https://api.test/")).await.contains("revoked"));
    one.order("revoke near").await.ok();
    assert!(sh(&lab, &format!("{near} https://api.test/")).await.contains("revoked"));
    assert_eq!(origin.seen().len(), 4);

    let sorted = |mut lines: Vec<String>| (lines.sort(), lines).1;
    until("each record is there once", async || {
        sorted(two.records().await) == sorted([one.logged(), two.logged()].concat())
    })
    .await;
    assert!(two.call("GET /v1/events?after=9999", "").await.contains("not_found"));
}

async fn shared_limits_and_a_machines_upload_limit_are_not_overshot(lab: Lab) {
    let (origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let (one, two) = tokio::join!(Gateway::start(&lab, 1, ""), Gateway::start(&lab, 2, ""));
    let policy = allow_any("hosts = ['api.test']")
        + "[[limit]]\nhosts = ['api.test']\nrequests = 70\nshared_by = 'team'\n";
    let mut script = String::new();
    for (gateway, name) in [(&one, "a"), (&one, "b"), (&two, "c"), (&two, "d")] {
        script += &format!(
            "{} -Z https://api.test/red/[1-50] &",
            gateway.attach(name, &policy, "--label team=red").await
        );
    }
    script += &format!("{} https://api.test/blue; wait", two.attach("e", &policy, "--label team=blue").await);
    assert_eq!(sh(&lab, &script).await.matches("limit_exceeded").count(), 130);
    assert_eq!((origin.seen().len(), origin.lines().contains(&"GET /blue".to_owned())), (71, true));

    let policy = allow("hosts = ['up.test']\nupload_limit = 64000\ninspect = true")
        + &allow("hosts = ['few.test']")
        + "[[limit]]\nhosts = ['few.test']\nrequests = 3\n";
    let invitation = one.invite(&policy, "").await;
    let cells = [start_cell(&lab, "runner", &[&one], &invitation), start_cell(&lab, "runner", &[&two], "")];
    let (mut uploads, mut requests) = (Vec::new(), Vec::new());
    for cell in cells.iter().cycle().take(6) {
        uploads.push(cell.send(request("POST https://up.test/", &[], "x".repeat(14_000))).await.status);
        requests.push(cell.fetch("GET https://few.test/").await.status);
    }
    assert_eq!((uploads, requests), (vec![200, 200, 200, 200, 403, 403], vec![200, 200, 200, 403, 403, 403]));

    let (invitation, mut racers) =
        (two.invite("", "--uses 3 --ephemeral").await, tokio::task::JoinSet::new());
    for (number, gateway) in [&one, &two].into_iter().cycle().take(10).enumerate() {
        let mut run = run_command(&lab, &format!("racer-{number}"), &[gateway], &invitation);
        run.arg("true");
        racers.spawn(finish(run));
    }
    assert_eq!(racers.join_all().await.iter().filter(|run| run.code == Some(0)).count(), 3);
    assert_eq!(one.json("status").await["machines"].as_array().unwrap().len(), 1);
}

async fn a_sign_that_revokes_a_machine_revokes_it_everywhere(lab: Lab) {
    let (_origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let (one, two) = tokio::join!(Gateway::start(&lab, 1, ""), Gateway::start(&lab, 2, ""));
    let invitation = one
        .invite(
            &(allow("hosts = ['api.test']\nsecret = 'key'")
                + "[[on]]\nsigns = ['foreign_credential']\ndo = ['revoke']\n"),
            "",
        )
        .await;
    let cells = [start_cell(&lab, "runner", &[&one], &invitation), start_cell(&lab, "runner", &[&two], "")];
    assert_eq!(verdict(&cells[1], "api.test").await, "200");

    let foreign = request("GET https://api.test/", &[("authorization", "Bearer sk-someone-elses-key")], "");
    // The revocation may cut the refusal off.
    drop(cells[0].connect("https://api.test", Http::V1).await.begin(foreign).await);
    until("the other gateway has revoked it", async || {
        two.get("/v1/owner/here/status").await["machines"][0]["state"] == "revoked"
    })
    .await;
    assert_eq!(verdict(&cells[1], "api.test").await, "403 revoked");
}

cellgate_lab::tests![
    a_machine_is_the_same_at_every_gateway_and_the_database_holds_no_secret,
    a_request_to_join_and_a_question_are_answered_at_any_gateway,
    any_gateway_shows_and_orders_the_cells_of_all_and_gives_their_records_and_usage,
    shared_limits_and_a_machines_upload_limit_are_not_overshot,
    a_sign_that_revokes_a_machine_revokes_it_everywhere,
];
