//! The connection, the schema, moving in, and what the database forgets.

use cellgate_lab::{Lab, allow};
use serde_json::json;

use super::{Gateway, LOCAL_URL, Postgres, assert_refused, finish, run_command, sh, sql, start_cell, until};

async fn it_takes_only_verified_tls_the_right_key_and_a_schema_that_it_knows(lab: Lab) {
    let (_postgres, mut gateway) = (Postgres::new(&lab), Gateway::stopped(&lab, 1));
    let (login, roots) =
        ("postgres://cellgate:hunter2%2Fof%2Bthe%40database", "sslrootcert=../etc/lab-ca.pem");
    gateway.serve(&format!("--database '{login}@db.test/fleet?{roots}&channel_binding=require'")).await;
    let secured =
        "select bool_and(ssl) from pg_stat_ssl join pg_stat_activity using (pid) where usename = 'cellgate'";
    assert_eq!(sql(&lab, secured), "t");
    assert!(!gateway.said().contains("hunter2"));
    gateway.kill();
    sql(&lab, "create database certified owner cellgate");
    let certified = format!("postgres://cellgate@db.test/certified?{roots}");
    for url in [
        format!("{certified}&sslcert=../etc/origin.pem&sslkey=../etc/origin.key"),
        format!("postgres://cellgate@/fleet?host={}", lab.path("etc/postgres").display()),
        "postgres://cellgate@127.0.0.1:1,127.0.0.1:5432/fleet".to_owned(),
    ] {
        gateway.serve(&format!("--database '{url}'")).await;
        gateway.kill();
    }

    let refusal = async |settings: &str, cause: &str| {
        let refused = finish(gateway.command(&format!("env {settings} cellgate serve"))).await;
        assert_refused(&refused, cause);
        assert!(!refused.stderr.contains("hunter2"), "{refused:?}");
    };
    let local = format!("CELLGATE_DATABASE={LOCAL_URL}");
    for (settings, cause) in [
        (format!("CELLGATE_DATABASE={login}@db.test/fleet"), "sslrootcert=FILE"),
        (format!("CELLGATE_DATABASE={login}@db.test/fleet?sslmode=require"), "sslrootcert=FILE"),
        (format!("CELLGATE_DATABASE={login}@other.test/fleet?{roots}"), "not valid for name"),
        (format!("CELLGATE_DATABASE={login}x@127.0.0.1/fleet"), "password authentication failed"),
        (format!("CELLGATE_DATABASE={login}@127.0.0.1:1/fleet"), "refused"),
        (format!("CELLGATE_DATABASE={login}@x@127.0.0.1/fleet"), "percent-encoded"),
        (format!("CELLGATE_DATABASE={certified}"), "client certificate"),
        (format!("{local} PGPASSWORD="), "PGPASSWORD"),
        (format!("{local} CELLGATE_FLEET_KEY=short"), "32 or more"),
        (format!("{local} CELLGATE_FLEET_KEY={}", "x".repeat(32)), "not the key of the fleet"),
    ] {
        refusal(&settings, cause).await;
    }
    sql(&lab, "alter system set ssl = off");
    sql(&lab, "select pg_reload_conf(); insert into cellgate.migrations values (999)");
    refusal(&local, "newer than this cellgate").await;
    refusal(&format!("CELLGATE_DATABASE=postgres://cellgate@db.test/fleet?{roots}"), "offers no TLS").await;
    refusal("CELLGATE_DATABASE=postgres://cellgate@db.test/fleet?sslmode=disable", "newer than").await;
}

async fn a_state_directory_moves_in_with_its_url_machines_tokens_and_counts(lab: Lab) {
    let (_origin, _postgres, mut alone) =
        (lab.https(443).await, Postgres::new(&lab), Gateway::stopped(&lab, 1));
    alone.serve("").await;
    let policy = allow("hosts = ['api.test']") + "[[limit]]\nhosts = ['api.test']\nrequests = 2\n";
    let (invitation, url) = (alone.invite(&policy, "--uses 3").await, alone.url());
    alone.order("token create alice --role reader").await.ok();
    let [kept, revoked] = ["kept", "revoked"].map(|name| start_cell(&lab, name, &[&alone], &invitation));
    assert_eq!(kept.fetch("GET https://api.test/").await.verdict(), "200");
    alone
        .order(&format!("revoke {}", alone.json("status").await["machines"][1]["name"].as_str().unwrap()))
        .await
        .ok();

    let import = format!("fleet import --database {LOCAL_URL}");
    assert_refused(&alone.order(&import).await, "already running");
    alone.terminate();
    assert_refused(&alone.order(&format!("serve --database {LOCAL_URL}")).await, "cellgate fleet import");
    assert_eq!(alone.order(&import).await.ok().matches("is now the fleet's").count(), 5);
    assert!(alone.order(&import).await.ok().starts_with("There is no"));

    // Another gateway, with nothing of its own, takes the port over.
    sh(&lab, "mv ~/gateway-1 ~/moved; rm -f ../etc/invited.toml").await;
    let other = Gateway::start(&lab, 1, "").await;
    assert_eq!(other.url(), url);
    until("the running cell is served again", async || super::is_open(&kept).await).await;
    assert_eq!(kept.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(kept.fetch("GET https://api.test/").await.verdict(), "403 limit_exceeded");
    assert!(!super::is_open(&revoked).await);
    assert_eq!(other.json("status").await["machines"][1]["state"], "revoked");
    assert_eq!(other.json("token list").await["tokens"][0]["name"], "alice");
    assert_eq!(other.json("invite list").await["invitations"][0]["uses_left"], 1);
}

async fn rows_of_the_first_schema_still_open(lab: Lab) {
    let (origin, _postgres) = (lab.http(80).await, Postgres::new(&lab));
    let schema = "set role cellgate; create schema cellgate; set search_path = cellgate;
        create table migrations (version integer primary key, applied timestamptz); insert into migrations values (1);";
    sql(
        &lab,
        &[schema, include_str!("../../../fleet/migrations/001.sql"), include_str!("schema-1.sql")].concat(),
    );
    let gateway = Gateway::start(&lab, 1, "").await;
    let key = format!("home/runner/gateways/{}/machine.json", gateway.url().rsplit('/').next().unwrap());
    lab.write(&key, include_str!("schema-1-machine.json"));

    assert_eq!(
        start_cell(&lab, "runner", &[&gateway], "").fetch("GET http://api.test/").await.verdict(),
        "200"
    );
    assert_eq!(origin.seen()[0].header("authorization"), "Bearer key-of-the-sample");
    assert_eq!(gateway.json("token list").await["tokens"][0]["name"], "alice");
    assert_eq!(gateway.json("invite list").await["invitations"][0]["oidc"]["issuer"], "https://ci.test");
}

/// One test, since it must wait for half a minute.
async fn an_ephemeral_machine_that_is_killed_and_old_records_are_forgotten(lab: Lab) {
    let _postgres = Postgres::new(&lab);
    let (fleet, mut alone) = (Gateway::start(&lab, 1, "--keep-records 1h").await, Gateway::stopped(&lab, 2));
    alone.serve("").await;
    let mut staying = Vec::new();
    for gateway in [&fleet, &alone] {
        let invitation = gateway.invite("", "--uses 2 --ephemeral").await;
        staying.push(start_cell(&lab, "staying", &[gateway], &invitation));
        start_cell(&lab, "killed", &[gateway], &invitation).kill();
        let mut lasting = run_command(&lab, "lasting", &[gateway], &gateway.invite("", "").await);
        lasting.arg("true");
        finish(lasting).await.ok();
    }
    until("there are records", async || fleet.records().await.len() > 2).await;
    sql(&lab, "update cellgate.batches set arrived = now() - interval '61 minutes'");
    until("they have gone", async || {
        fleet.call("GET /v1/events?after=1&follow=false", "").await.contains("cursor_expired")
    })
    .await;

    for gateway in [&fleet, &alone] {
        let left = async || {
            let machines = gateway.json("status").await["machines"].as_array().unwrap().clone();
            json!(Vec::from_iter(machines.iter().map(|it| it["name"].as_str().unwrap().split('-').next())))
        };
        until("the killed machine is forgotten", async || {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            left().await[0] != "killed"
        })
        .await;
        assert_eq!(left().await, json!(["lasting", "staying"]));
        assert!(gateway.logged().iter().any(|line| line.contains(r#""cell":"killed-"#)));
    }
    until("newer records are kept", async || {
        sql(&lab, "select count(*) from cellgate.records where record->>'event' = 'stop'") == "1"
    })
    .await;
}

cellgate_lab::tests![
    rows_of_the_first_schema_still_open,
    it_takes_only_verified_tls_the_right_key_and_a_schema_that_it_knows,
    a_state_directory_moves_in_with_its_url_machines_tokens_and_counts,
    an_ephemeral_machine_that_is_killed_and_old_records_are_forgotten,
];
