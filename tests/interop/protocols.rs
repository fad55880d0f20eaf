//! Protocols beyond plain requests, between real clients and real servers.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::site::{assert_nothing_refused, rule_for};

/// Runs a fixture as the server outside, then as the client inside, and gives what the client printed.
async fn python_peers(mut lab: Lab, source: &str) -> String {
    let (peer, (certificate, key)) = (lab.write("work/peer.py", source), lab.certificate(&["api.test"]));
    lab.owner = Owner::Root;
    let _server = lab.serve(lab.command("python3").args([peer, certificate, key]), 443).await;
    lab.owner = Owner::Nobody;

    let printed = lab.run(&rule_for("python3"), &["python3", "peer.py"]).ok();

    assert_nothing_refused(&lab);
    printed
}

async fn grpc_in_all_four_modes_with_trailers(lab: Lab) {
    let printed = python_peers(lab, include_str!("fixtures/grpc_peer.py")).await;

    assert_eq!(
        printed,
        "b'ONE' {'note': 'a trailer'}\n[b'a', b'b']\nb'a+b'\nb'YES'\nb'NO'\n[] OK\nNOT_FOUND\n"
    );
}

async fn a_websocket_that_offers_compression(lab: Lab) {
    let printed = python_peers(lab, include_str!("fixtures/websocket_peer.py")).await;

    assert_eq!(printed, format!("True Bearer {}\nTrue\n1000\n", "*".repeat(KEY.len())));
}

async fn ssh(lab: Lab) {
    let keys = "ssh-keygen -q -t ed25519 -N '' -f host_key && ssh-keygen -q -t ed25519 -N '' -f client_key && mv host_key* ../home";
    Finished::of(lab.command("sh").args(["-c", keys])).ok();
    // sshd without root lets only its own user in, and needs a shell for them.
    let passwd = lab.write("etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n");
    rustix::mount::mount_bind(passwd, "/etc/passwd").unwrap();
    let (host_key, allowed) = (lab.path("home/host_key"), lab.path("work/client_key.pub"));
    let config = lab.write(
        "etc/sshd_config",
        format!(
            "Port 2222\nHostKey {host_key:?}\nAuthorizedKeysFile {allowed:?}\nStrictModes no\nPidFile none\n"
        ),
    );
    let _sshd = lab.serve(lab.command("/usr/sbin/sshd").args(["-D", "-e", "-f"]).arg(config), 2222).await;

    let policy =
        allow("programs = ['ssh']\nhosts = ['shell.test']\nports = [2222]") + "[cell]\nshow = ['client_key']";
    let script =
        "echo hello | ssh -q -i client_key -o StrictHostKeyChecking=no -p 2222 nobody@shell.test tr a-z A-Z";
    assert_eq!(lab.run(&policy, &["sh", "-c", script]).ok(), "HELLO\n");

    assert_nothing_refused(&lab);
}

async fn postgresql_with_its_own_tls(lab: Lab) {
    let programs = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap().path().join("bin");
    let (certificate, key) = lab.certificate(&["db.test"]);
    let set_up = format!(
        "{programs:?}/initdb -N -A trust -U agent ~/db && cp {certificate:?} ~/db/server.crt && install -m 600 {key:?} ~/db/server.key"
    );
    Finished::of(lab.command("sh").args(["-c", &set_up])).ok();
    let start = format!("exec {programs:?}/postgres -D ~/db -k '' -l");
    let _server = lab.serve(lab.command("sh").args(["-c", &start]), 5432).await;
    Finished::of(
        lab.command("sh").args(["-c", "until pg_isready -qh 127.0.0.1 -U agent; do sleep 0.1; done"]),
    )
    .ok();

    let policy = allow("programs = ['psql']\nhosts = ['db.test']\nports = [5432]");
    let database =
        "host=db.test user=agent dbname=postgres sslmode=verify-full sslrootcert=/run/cellgate/ca.pem";
    let query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()";
    assert_eq!(lab.run(&policy, &["psql", "-Atc", query, database]).ok(), "t\n");

    assert_nothing_refused(&lab);
}

async fn smtp_whose_server_speaks_first(lab: Lab) {
    let listener = lab.listen(25).await;
    let mailbox = tokio::spawn(async move {
        let (mut stream, mut heard) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
        for (reply, until) in [
            ("220 ready", "\n"),
            ("250 hello", "\n"),
            ("250 from", "\n"),
            ("250 to", "\n"),
            ("354 go on", "\n.\r\n"),
            ("250 sent", "QUIT\r\n"),
        ] {
            stream.write_all(format!("{reply}\r\n").as_bytes()).await.unwrap();
            while stream.read_line(&mut heard).await.unwrap() > 0 && !heard.ends_with(until) {}
        }
        stream.write_all(b"221 bye\r\n").await.unwrap();
        heard
    });
    lab.write("work/mail", "Subject: hello\r\n");

    let policy = allow("programs = ['curl']\nhosts = ['mail.test']\nports = [25]");
    lab.run(&policy, &["curl", "-sS", "--mail-rcpt", "owner@example.test", "-T", "mail", "smtp://mail.test"])
        .ok();

    assert!(mailbox.await.unwrap().contains("DATA\r\nSubject: hello\r\n.\r\n"));
}

cellgate_lab::tests![
    grpc_in_all_four_modes_with_trailers,
    a_websocket_that_offers_compression,
    ssh,
    postgresql_with_its_own_tls,
    smtp_whose_server_speaks_first,
];
