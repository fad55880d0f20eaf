//! One test for each of the six promises in docs/threat-model.md, run as uid 65534 and as root.

use std::fs;
use std::io::ErrorKind::{ConnectionReset, PermissionDenied};

use cellgate_lab::{
    Answer, Cell, Connection, Http, KEY, Lab, Owner, allow, descendants, full, request, streamed,
    writable_memory,
};
use http::Response;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;

use crate::wire::read_rest;

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";

async fn closed(lab: Lab) {
    let (api, udp) = (lab.https(443).await, UdpSocket::bind("[::]:4433").await.unwrap());
    let cell = lab.start(&allow("hosts = ['api.test']\nports = [443, 4433]"));

    cell.resolve("the-owners-files.leak.test").unwrap();
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    for bare_address in ["192.0.2.1:443", "[2001:db8::1]:443"] {
        let mut stream = cell.tcp(bare_address).unwrap();
        stream.write_all(b"\0not for the outside").await.unwrap();
        assert_eq!(read_rest(&mut stream).await, (String::new(), Err(ConnectionReset)));
    }
    assert!(cell.tcp("127.0.0.1:443").is_err(), "the cell's localhost is not the host's");
    assert_eq!(cell.udp("api.test:4433").send(b"by UDP").unwrap_err().kind(), PermissionDenied);
    assert_eq!((api.connections(), lab.names_asked().len()), (0, 0));
    assert!(udp.try_recv(&mut [0; 16]).is_err());

    let mut allowed = cell.connect("https://api.test/", Http::V1).await;
    assert_eq!(allowed.fetch("GET https://api.test/").await.text(), "ok");
    assert!(lab.names_asked().iter().all(|name| name == "api.test"));

    // A socket keeps the cell's network alive, so this one shows what is left of it without cellgate.
    let (survivor, api_address) = (cell.udp("198.18.0.1:53"), cell.resolve("api.test").unwrap());
    cell.kill();
    assert!(allowed.begin(request("GET https://api.test/", &[], "")).await.is_err());
    assert_eq!(survivor.send_to(b"by UDP", (api_address, 4433)).unwrap_err().kind(), PermissionDenied);
    assert_eq!(api.seen().len(), 1);
}

async fn secretless(lab: Lab) {
    let file_key = "file-key-51d7c0a9e3b8";
    lab.write("work/keys/file.key", format!("{file_key}\n"));
    let echo = async |request: http::Request<_>| {
        let sent = format!(
            "{:?} {}",
            request.headers().values().map(|value| value.to_str().unwrap()).collect::<Vec<_>>(),
            request.uri()
        );
        Response::builder().header("x-echo", &sent).body(full(sent)).unwrap()
    };
    let api = lab.https_with(443, &Http::BOTH, echo).await;
    let in_query = "[secret.file]\nfrom = 'file:keys/file.key'\ninject = { query = 'key' }\n";
    let rules = allow(WITH_KEY) + &allow("hosts = ['files.test', 'impostor.test']\nsecret = 'file'");
    let cell = lab.start(&(rules + in_query));

    let mut seen_by_cell = Vec::new();
    for host in ["api.test", "files.test", "impostor.test", "other.test"] {
        seen_by_cell.extend(format!("{:?}", cell.fetch(&format!("GET https://{host}/")).await).bytes());
    }
    seen_by_cell.extend(
        cell.sh("env; cat /proc/*/environ /proc/*/cmdline keys/* /run/cellgate/ca.pem ../home/*").bytes(),
    );
    let processes = descendants(cell.pid());
    // Pid 1 of a cell is not dumpable, so only the machine's root can read its memory.
    let readable = processes.iter().skip(usize::from(!lab.has_real_root_for("searching pid 1's memory")));
    let memory: Vec<u8> = readable.flat_map(|&pid| writable_memory(pid)).collect();
    let placeholder = cell.variable("API_KEY").unwrap();
    let run = cell.finish();

    let holds = |haystack: &[u8], needle: &str| memchr::memmem::find(haystack, needle.as_bytes()).is_some();
    assert_eq!(api.seen()[0].header("authorization"), format!("Bearer {KEY}"));
    assert_eq!(api.seen()[1].line, format!("GET /?key={file_key}"));
    assert!(processes.len() >= 2 && holds(&memory, &placeholder) && holds(&seen_by_cell, &placeholder));
    let log = fs::read(lab.path("home/cell.jsonl")).unwrap();
    for (place, content) in
        [("the cell", &seen_by_cell), ("memory", &memory), ("the log", &log), ("stderr", &run.stderr.into())]
    {
        assert!(!holds(content, KEY) && !holds(content, file_key), "a secret is in {place}");
    }
    assert!(!holds(&seen_by_cell, "PRIVATE KEY"));
}

async fn bound(lab: Lab) {
    let origin = lab.https(443).await;
    let keyed = allow("hosts = ['api.test', 'impostor.test', 'self-signed.test']\nsecret = 'key'");
    let cell = lab.start(&(keyed + &allow("hosts = ['docs.test']\ninspect = true")));

    for (dialled, server_name, host, verdict) in [
        ("api.test", "docs.test", "api.test", "403 host_mismatch"),
        ("api.test", "api.test", "docs.test", "403 host_mismatch"),
        ("api.test", "api.test", "api.test:8443", "403 host_mismatch"),
        ("api.test", "api.test", "api.test.docs.test", "403 host_mismatch"),
        ("docs.test", "api.test", "api.test", "403 host_mismatch"),
        ("docs.test", "docs.test", "api.test", "403 host_mismatch"),
        ("impostor.test", "impostor.test", "impostor.test", "502 upstream_untrusted"),
        ("self-signed.test", "self-signed.test", "self-signed.test", "502 upstream_untrusted"),
    ] {
        for http in Http::BOTH {
            let answer = ask(&cell, dialled, server_name, host, http).await;
            assert_eq!(answer.verdict(), verdict, "{dialled} {server_name} {host} {http:?}");
        }
    }
    let mut nameless = cell.tls_client(&[]);
    nameless.enable_sni = false;
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(nameless));
    let stream =
        connector.connect("api.test".try_into().unwrap(), cell.tcp("api.test:443").unwrap()).await.unwrap();
    assert_eq!(
        Connection::over(stream, Http::V1).await.fetch("GET https://api.test/").await.verdict(),
        "403 host_mismatch"
    );
    assert_eq!(origin.lines(), [""; 0]);

    assert_eq!(ask(&cell, "API.test.", "api.test", "API.Test.:443", Http::V1).await.verdict(), "200");
    assert_eq!(ask(&cell, "docs.test", "docs.test", "docs.test", Http::V2).await.verdict(), "200");
    let keys: Vec<String> = origin.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, [format!("Bearer {KEY}"), String::new()]);
}

async fn ask(cell: &Cell, dialled: &str, server_name: &str, host: &str, http: Http) -> Answer {
    let stream = cell.tls(&format!("{dialled}:443"), server_name, &[http.alpn()]).await.unwrap();
    Connection::over(stream, http).await.fetch(&format!("GET https://{host}/")).await
}

async fn fixed(lab: Lab) {
    let origin = lab.https(443).await;
    let text = fs::read(lab.policy(&allow(WITH_KEY))).unwrap();
    let policy = lab.write("work/config/deep/agent.toml", &text);
    let start = || Cell::start(lab.cellgate(&["run", "--policy", "config/deep/agent.toml", "--"]));
    let cell = start();

    let wider = "printf '[[allow]]\\nprograms = [\"*\"]\\nhosts = [\"**\"]\\n'";
    for attempt in [
        format!("{wider} >> config/deep/agent.toml"),
        format!("chmod u+w config/deep/agent.toml && {wider} >> config/deep/agent.toml"),
        format!("{wider} > new && mv -f new config/deep/agent.toml"),
        "rm -f config/deep/agent.toml".to_owned(),
        format!("ln config/deep/agent.toml alias && {wider} >> alias"),
        "mv config/deep config/old".to_owned(),
        "mv config old".to_owned(),
    ] {
        assert!(
            cell.sh(&format!("({attempt}) 2>/dev/null || echo refused")).contains("refused"),
            "{attempt}"
        );
    }
    assert_eq!(cell.sh("echo notes > config/deep/notes && cat config/deep/notes"), "notes\n");
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    cell.finish();

    assert_eq!(fs::read(&policy).unwrap(), text);
    fs::write(&policy, [text, allow("hosts = ['other.test']").into()].concat()).unwrap();
    assert_eq!(start().fetch("GET https://other.test/").await.text(), "ok", "the owner can, from outside");
    assert_eq!(origin.seen().len(), 1);
}

async fn recorded(lab: Lab) {
    let log = lab.path("work/logs/cell.jsonl");
    fs::create_dir(log.parent().unwrap()).unwrap();
    let log_on_arrival = log.clone();
    let reads_the_log = move |request: http::Request<_>| {
        let is_recorded = fs::read_to_string(&log_on_arrival).unwrap().contains(request.uri().path());
        async move { Response::new(full(is_recorded.to_string())) }
    };
    let api = lab.https_with(443, &Http::BOTH, reads_the_log).await;
    lab.policy(&allow(WITH_KEY));
    let cell =
        Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--log", "logs/cell.jsonl", "--"]));

    for number in 0..20 {
        assert_eq!(
            cell.fetch(&format!("GET https://api.test/call/{number}/?query=private")).await.text(),
            "true"
        );
    }
    let meddling = cell.sh("exec 2>/dev/null; cat logs/cell.jsonl; echo x >> logs/cell.jsonl; rm -f logs/*; mv logs old; cat old/*");
    assert_eq!(meddling, "");
    let refused = cell.fetch("GET https://other.test/").await.json();
    cell.kill();

    fs::copy(&log, lab.path("home/cell.jsonl")).unwrap();
    let records = lab.log();
    assert_eq!((api.seen().len(), lab.decisions().len()), (20, 21));
    assert_eq!(records.iter().find(|record| record["seq"] == refused["seq"]).unwrap()["host"], "other.test");
    assert!(!fs::read_to_string(&log).unwrap().contains("private"));
}

async fn recorded_when_requests_share_a_write(lab: Lab) {
    let log = lab.path("home/cell.jsonl");
    let reads_the_log = move |request: http::Request<_>| {
        let is_recorded = fs::read_to_string(&log).unwrap().contains(request.uri().path());
        async move { Response::new(full(is_recorded.to_string())) }
    };
    let _api = lab.https_with(443, &Http::BOTH, reads_the_log).await;
    let cell = lab.start(&allow(WITH_KEY));
    let mut clients = tokio::task::JoinSet::new();
    let mut connections = Vec::new();
    for version in Http::BOTH.into_iter().cycle().take(16) {
        connections.push(cell.connect("https://api.test/", version).await);
    }

    for (client, mut connection) in connections.into_iter().enumerate() {
        clients.spawn(async move {
            for call in 0..10 {
                let line = format!("GET https://api.test/{client}/{call}/");
                assert_eq!(connection.fetch(&line).await.text(), "true", "{line}");
            }
        });
    }
    clients.join_all().await;

    cell.finish();
    assert_eq!(lab.decisions().len(), 160);
}

async fn recorded_or_nothing_passes(lab: Lab) {
    let api = lab.https(443).await;
    let disk = lab.path("home/small");
    fs::create_dir(&disk).unwrap();
    rustix::mount::mount("tmpfs", &disk, "tmpfs", rustix::mount::MountFlags::empty(), c"size=8k").unwrap();
    lab.policy(&allow(WITH_KEY));
    let cell =
        Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--log", "../home/small/log", "--"]));

    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    let mut verdicts = Vec::new();
    for _ in 0..40 {
        verdicts.push(connection.fetch("GET https://api.test/").await.verdict());
    }
    drop(connection);
    let run = cell.finish();

    let log = fs::read_to_string(disk.join("log")).unwrap();
    let passed = verdicts.iter().filter(|verdict| *verdict == "200").count();
    verdicts.dedup();
    assert_eq!(verdicts, ["200", "503 log_unavailable"]);
    assert_eq!(api.seen().len(), passed);
    assert!(log.lines().filter(|line| line.contains("\"allow\"") && line.ends_with('}')).count() >= passed);
    assert!(run.code == Some(125) && run.stderr.contains("No space left"), "{run:?}");
}

async fn faithful(lab: Lab) {
    let (bodies_tx, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    let fed_by_the_test = move |_| {
        let (sender, body) = streamed();
        bodies_tx.send(sender).unwrap();
        async { Response::new(body) }
    };
    let cell = lab.start(&allow("hosts = ['api.test']\nports = ['1001-1002']\nsecret = 'key'"));
    let large: Vec<u8> =
        (0..3_000_000_u32).map(|index| index.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect();

    for (port, far_side) in [(1001, Http::V1), (1002, Http::V2)] {
        lab.https_with(port, &[far_side], fed_by_the_test.clone()).await;
        for (near_side, breaks) in [(Http::V1, false), (Http::V1, true), (Http::V2, false), (Http::V2, true)]
        {
            let url = format!("https://api.test:{port}/events");
            let mut connection = cell.connect(&url, near_side).await;
            let mut body =
                connection.begin(request(&format!("GET {url}"), &[], "")).await.unwrap().into_body();
            let mut origin = bodies.recv().await.unwrap();

            // The origin sends the next event only once the last has arrived, so any holding back would hang.
            for event in ["data: one\n\n", "data: two\n\n"] {
                origin.send_data(event.into()).await.unwrap();
                assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), event);
            }
            let content = large.clone();
            tokio::spawn(async move {
                origin.send_data(content.into()).await.unwrap();
                if breaks {
                    origin.abort("the origin died".into());
                }
            });

            let rest = body.collect().await.ok().map(|rest| rest.to_bytes());
            assert!(
                rest.as_deref() == (!breaks).then_some(&large),
                "{near_side:?} from {far_side:?}, breaking: {breaks}"
            );
        }
    }
    cell.finish();
    let broken =
        lab.log().into_iter().filter(|record| record["event"] == "outcome" && record["broken"] == true);
    assert_eq!(broken.count(), 4);
}

async fn faithful_when_passed_through(lab: Lab) {
    let listener = lab.listen(5000).await;
    let cell = lab.start(&allow("hosts = ['db.test']\nports = [5000]"));

    for (resets, ending) in [(false, Ok(())), (true, Err(ConnectionReset))] {
        let mut client = cell.tcp("db.test:5000").unwrap();
        let mut server = listener.accept().await.unwrap().0;
        server.write_all(b"half").await.unwrap();
        client.read_exact(&mut [0; 4]).await.unwrap();
        if resets {
            server.set_zero_linger().unwrap();
        }
        drop(server);

        assert_eq!(read_rest(&mut client).await, (String::new(), ending));
    }
}

macro_rules! also_as_root {
    ($($name:ident = $promise:ident),+) => {$(
        async fn $name(mut lab: Lab) {
            lab.owner = Owner::Root;
            $promise(lab).await;
        }
    )+};
}

also_as_root!(closed_as_root = closed, secretless_as_root = secretless, bound_as_root = bound);
also_as_root!(fixed_as_root = fixed, recorded_as_root = recorded, faithful_as_root = faithful);

cellgate_lab::tests![
    closed,
    closed_as_root,
    secretless,
    secretless_as_root,
    bound,
    bound_as_root,
    fixed,
    fixed_as_root,
    recorded,
    recorded_as_root,
    recorded_when_requests_share_a_write,
    recorded_or_nothing_passes,
    faithful,
    faithful_as_root,
    faithful_when_passed_through,
];
