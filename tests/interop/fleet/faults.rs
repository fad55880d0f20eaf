//! Gateways that die or are cut off, and a database that crashes.
//!
//! ```text
//!  the lab's namespace                              gateway-1, gateway-2, gateway-3
//!  100 × cellgate run ─▶ curl ───── veth ─────────▶ cellgate serve, at 10.9.N.2
//!  the origin, at 10.9.0.1, and PostgreSQL, at 10.9.0.2 ◀──┘
//! ```

use std::collections::{HashMap, HashSet};
use std::fs;
use std::process::{Command, Stdio};

use cellgate_lab::{Answer, Finished, Http, KEY, Lab, Origin, Owner, allow, request, streamed};
use serde_json::{Value, json};

use super::{Gateway, Postgres, assert_refused, finish, is_open, run_command, sh, start_cell, until};

const MACHINES: usize = 100;
const SERVE: &str =
    "--database postgres://cellgate@db.test/fleet?sslrootcert=../etc/lab-ca.pem --database-grace 12s";
const NETWORK: &str =
    "mount -t tmpfs none /run; ip address add 10.9.0.1/32 dev lo; ip address add 10.9.0.2/32 dev lo
    for n in 1 2 3; do
        ip netns add gateway-$n; ip link add to-$n type veth peer eth0 netns gateway-$n
        ip address add 10.9.$n.1/24 dev to-$n; ip link set to-$n up
        ip -n gateway-$n address add 10.9.$n.2/24 dev eth0; ip -n gateway-$n link set eth0 up
        ip -n gateway-$n route add default via 10.9.$n.1
    done";
/// Its packets for the database go to a neighbour that is not there. Machines and the origin stay in reach.
const PARTITION: &str = "ip -n gateway-2 neighbour add 10.9.2.9 lladdr 02:00:00:00:00:09 dev eth0
    ip -n gateway-2 route add 10.9.0.2 via 10.9.2.9";
const HEAL: &str = "ip -n gateway-2 route del 10.9.0.2";

/// Each request has a connection and a path of its own, so curl never repeats one.
fn machine_command(lab: &Lab, number: usize, gateways: &[Gateway<'_>; 3], invitation: &str) -> Command {
    let in_turn = [0, 1, 2].map(|next| &gateways[(number + next) % 3]);
    let script = format!(
        "curl -s --http1.1 -H 'Connection: close' --cacert $NODE_EXTRA_CA_CERTS --rate 30/m -m 10 \
         https://api.test/{number}/[1-999] >/dev/null & read end; kill $!"
    );
    let mut run = run_command(lab, &format!("m{number}"), &in_turn, invitation);
    run.args(["sh", "-c", &script]).stdin(Stdio::piped());
    run
}

/// How many requests of each machine the origin has seen.
fn counts(origin: &Origin) -> [usize; MACHINES] {
    let mut counts = [0; MACHINES];
    origin
        .lines()
        .iter()
        .for_each(|line| counts[line.split('/').nth(1).unwrap().parse::<usize>().unwrap()] += 1);
    counts
}

/// How many requests of one machine the gateways have allowed.
fn allowed(gateways: &[Gateway<'_>], number: usize) -> usize {
    let path = format!(r#""path":"/{number}/"#);
    let is_allowed = |line: &String| line.contains(&path) && line.contains(r#""decision":"allow""#);
    gateways.iter().flat_map(Gateway::logged).filter(is_allowed).count()
}

async fn until_all_go_on(origin: &Origin, revoked: &[usize]) {
    let before = counts(origin);
    let goes_on =
        |now: [usize; MACHINES]| (0..MACHINES).all(|it| revoked.contains(&it) || now[it] > before[it] + 1);
    until("every machine has got out twice more", async || goes_on(counts(origin))).await;
}

/// The number and the name of a machine that `holder` serves.
async fn one_at(holder: &Gateway<'_>) -> (usize, String) {
    let status = holder.get("/v1/owner/here/status").await;
    let online = status["machines"].as_array().unwrap().iter().find(|it| it["state"] == "online");
    let name = online.unwrap()["name"].as_str().unwrap();
    (name.trim_start_matches('m').split('-').next().unwrap().parse().unwrap(), name.to_owned())
}

async fn a_hundred_machines_outlast_a_kill_a_partition_and_a_restart_of_the_database(mut lab: Lab) {
    let (origin, mut postgres) = (lab.https(443).await, Postgres::new(&lab));
    lab.owner = Owner::Root;
    let root = |script: &str| Finished::of(lab.command("sh").args(["-ec", script])).ok();
    root(NETWORK);
    fs::write(lab.path("etc/hosts"), "127.0.0.1 localhost\n10.9.0.1 api.test\n10.9.0.2 db.test\n").unwrap();
    let mut gateways = [1, 2, 3].map(|number| Gateway { lab: &lab, number, is_apart: true, process: None });
    for gateway in &mut gateways {
        gateway.serve(SERVE).await;
    }
    let policy =
        "[[allow]]\nprograms = ['curl']\nhosts = ['api.test']\naddresses = ['10.9.0.1/32']\nsecret = 'key'";
    let invitation = gateways[0].invite(policy, &format!("--uses {MACHINES} --ephemeral")).await;
    // Making a command gives the owner all of `home`, which a cell of root's must not meet as it starts.
    let mut commands =
        Vec::from_iter((0..MACHINES).map(|number| machine_command(&lab, number, &gateways, &invitation)));
    let mut machines = Vec::from_iter(commands.iter_mut().map(|run| run.spawn().unwrap()));
    until("every machine has enrolled", async || {
        assert!(machines.iter_mut().all(|machine| machine.try_wait().unwrap().is_none()));
        !counts(&origin).contains(&0)
    })
    .await;

    let (first, name) = one_at(&gateways[0]).await;
    gateways[2].order(&format!("revoke {name}")).await.ok();
    until("its gateway has revoked it", async || {
        gateways[0].logged().iter().any(|it| it.contains(r#""answer":"revoked""#))
    })
    .await;
    gateways[0].kill();
    // By the record, since the origin may have yet to read a request that was allowed just before.
    let of_first = allowed(&gateways, first);
    assert_ne!(of_first, 0);
    until_all_go_on(&origin, &[first]).await;

    let (second, name) = one_at(&gateways[1]).await;
    root(PARTITION);
    let revoked = gateways[2].order(&format!("revoke {name}")).await;
    assert!(revoked.code == Some(0) && revoked.stderr.contains(&gateways[1].name()), "{revoked:?}");
    gateways[0].serve(SERVE).await;
    until("the partitioned gateway has closed its cells", async || {
        gateways[1].said().contains("every cell here is closed")
    })
    .await;
    until_all_go_on(&origin, &[first, second]).await;
    let of_second = counts(&origin)[second];
    root(HEAL);
    until("it is back", async || gateways[1].get("/readyz").await["status"] == "ok").await;

    postgres.crash();
    let before = origin.seen().len();
    until("traffic has gone on without the database", async || origin.seen().len() > before + MACHINES).await;
    postgres.start();
    until_all_go_on(&origin, &[first, second]).await;

    machines.iter_mut().for_each(|machine| drop(machine.stdin.take()));
    tokio::task::block_in_place(|| machines.iter_mut().for_each(|machine| drop(machine.wait())));
    assert_eq!((allowed(&gateways, first), counts(&origin)[second]), (of_first, of_second));
    assert!(counts(&origin)[first] <= of_first);
    assert!(origin.seen().iter().all(|seen| seen.header("authorization") == format!("Bearer {KEY}")));
    gateways.iter_mut().for_each(Gateway::terminate);
    let logged: Vec<_> = gateways.iter().flat_map(Gateway::logged).collect();
    gateways[0].serve(SERVE).await;
    assert_on_record_once(&origin, &gateways[0].records().await, &logged);
    let usage = gateways[0].get("/v1/usage?by=label:none").await;
    assert_eq!(
        usage["usage"][0]["requests"],
        logged.iter().filter(|it| it.contains(r#""event":"request","decision":"allow""#)).count()
    );
    gateways[0].kill();
    for gateway in &gateways[1..] {
        gateway.order("log verify $CELLGATE_HOME/logs").await.ok();
    }
}

/// An event that a machine gave to two gateways is in both their logs, and is one record.
fn assert_on_record_once(origin: &Origin, shared: &[String], logged: &[String]) {
    let identity = |line: &String| match serde_json::from_str::<Value>(line).unwrap() {
        record if record["run_seq"].is_u64() => json!([record["run"], record["run_seq"]]).to_string(),
        _ => line.clone(),
    };
    let distinct: HashSet<_> = shared.iter().map(identity).collect();
    assert_eq!(distinct.len(), shared.len());
    assert_eq!(
        Vec::from_iter(distinct.symmetric_difference(&logged.iter().map(identity).collect())),
        Vec::<&String>::new()
    );

    let mut allowed = HashMap::<String, usize>::new();
    for record in shared.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        if record["event"] == "request" && record["decision"] == "allow" {
            *allowed.entry(format!("GET {}", record["path"].as_str().unwrap())).or_default() += 1;
        }
    }
    origin.lines().iter().for_each(|line| assert_eq!(allowed.remove(line), Some(1), "{line}"));
}

async fn endless(request: http::Request<hyper::body::Incoming>) -> http::Response<cellgate_lab::Body> {
    let (sender, body) = streamed();
    std::mem::forget((request.uri().path() == "/endless").then_some(sender));
    http::Response::new(body)
}

async fn without_the_database_cells_go_on_for_the_grace_and_then_close_and_nothing_enrols(lab: Lab) {
    let (origin, mut postgres) = (lab.https_with(443, &Http::BOTH, endless).await, Postgres::new(&lab));
    let gateway = Gateway::start(&lab, 1, "--database-grace 10s").await;
    let policy = allow("programs = ['*']\nhosts = ['api.test', 'paid.test']\ninspect = true")
        + "[[limit]]\nhosts = ['paid.test']\nrequests = 9\nshared_by = 'team'\n";
    let (curl, invitation) =
        (gateway.attach("local", &policy, "").await, gateway.invite(&policy, "--uses 3").await);
    let [cell, doomed] = ["runner", "doomed"].map(|name| start_cell(&lab, name, &[&gateway], &invitation));
    let name = gateway.json("status").await["machines"][0]["name"].as_str().unwrap().to_owned();
    let stream = cell
        .connect("https://api.test", Http::V1)
        .await
        .begin(request("GET https://api.test/endless", &[], ""))
        .await;
    let mut open = lab.command("sh");
    open.args(["-c", &format!("{curl} https://api.test/endless")]);
    let open = tokio::spawn(finish(open));
    until("both streams are open", async || origin.seen().len() == 2).await;

    postgres.crash();
    until("the gateway knows", async || gateway.said().contains("Unless it is back within 10s")).await;
    assert_eq!(cell.fetch("GET https://api.test/away").await.verdict(), "200");
    assert_eq!(cell.fetch("GET https://paid.test/").await.verdict(), "403 limit_exceeded");
    assert_refused(&gateway.order(&format!("revoke {name}")).await, "at this gateway only");
    assert_eq!(
        [&gateway.get("/readyz").await["code"], &gateway.get("/v1/cells").await["code"]],
        ["unavailable"; 2]
    );
    let mut late = run_command(&lab, "late", &[&gateway], &invitation);
    late.arg("true");
    assert_refused(&finish(late).await, "lost its database");

    assert!(Answer::read(stream.unwrap()).await.is_err() && open.await.unwrap().code != Some(0));
    assert!(sh(&lab, &format!("{curl} https://api.test/")).await.contains("lost its fleet's database"));
    until("the machine is let go", async || !is_open(&cell).await).await;
    assert_eq!(gateway.json("status").await["cells"][0]["state"], "closed");
    assert_eq!(origin.seen().len(), 3);

    postgres.start();
    until("the machine is back", async || is_open(&cell).await).await;
    assert_eq!(cell.fetch("GET https://paid.test/").await.verdict(), "200");
    assert_eq!(sh(&lab, &format!("{curl} -w '%{{http_code}}' https://api.test/")).await, "200");
    assert!(!is_open(&doomed).await);
    assert_eq!(gateway.json("status").await["machines"][0]["state"], "revoked");
    assert_eq!(gateway.json("invite list").await["invitations"][0]["uses_left"], 1);
    until("no record is lost", async || gateway.records().await.len() == gateway.logged().len()).await;
}

async fn a_machine_leaves_a_gateway_that_falls_silent(lab: Lab) {
    let (_origin, _postgres) = (lab.https(443).await, Postgres::new(&lab));
    let (one, two) = tokio::join!(Gateway::start(&lab, 1, ""), Gateway::start(&lab, 2, ""));
    let cell = start_cell(
        &lab,
        "runner",
        &[&one, &two],
        &one.invite(&allow("hosts = ['api.test']\ninspect = true"), "").await,
    );
    sh(&lab, &format!("kill -STOP {}", one.process.as_ref().unwrap().id())).await;
    cell.sh("mkdir unheard");

    until("the other serves it", async || is_open(&cell).await).await;
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    // The first then logs the events that the second has had since.
    sh(&lab, &format!("kill -CONT {}", one.process.as_ref().unwrap().id())).await;
    cell.finish().ok();
    let mut gateways = [one, two];
    gateways.iter_mut().for_each(Gateway::terminate);
    assert_eq!(
        super::sql(&lab, "select count(*) from cellgate.records where record->>'file' like '%/unheard'"),
        "1"
    );
}

async fn an_upgrade_keeps_a_cells_stream_open_and_within_the_fleets_reach(lab: Lab) {
    let (origin, _postgres) = (lab.https_with(443, &Http::BOTH, endless).await, Postgres::new(&lab));
    let (one, two) =
        tokio::join!(Gateway::start(&lab, 1, "--database-grace 5s"), Gateway::start(&lab, 2, ""));
    let policy = allow("programs = ['*']\nhosts = ['api.test']\ninspect = true");
    let (curl, cell) = (
        one.attach("local", &policy, "").await,
        start_cell(&lab, "runner", &[&one], &one.invite(&policy, "").await),
    );
    let mut open = lab.command("sh");
    open.args(["-c", &format!("{curl} https://api.test/endless")]);
    let open = tokio::spawn(finish(open));
    until("the stream is open", async || origin.seen().len() == 1).await;

    one.order("upgrade").await.ok();
    until("the machine is back", async || is_open(&cell).await).await;
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    // Past the old process's last check-in and its grace.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert_eq!(two.order("revoke local").await.ok(), "local is revoked; 1 connection cut\n");
    assert_ne!(open.await.unwrap().code, Some(0));
    until("each record is there", async || two.records().await.len() == one.logged().len()).await;
}

cellgate_lab::tests![
    an_upgrade_keeps_a_cells_stream_open_and_within_the_fleets_reach,
    a_hundred_machines_outlast_a_kill_a_partition_and_a_restart_of_the_database,
    without_the_database_cells_go_on_for_the_grace_and_then_close_and_nothing_enrols,
    a_machine_leaves_a_gateway_that_falls_silent,
];
