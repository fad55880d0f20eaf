//! When something around the proxy fails, the cell stays closed, the rest goes on, and nothing is left over.

use std::fs;

use cellgate_lab::{Cell, Finished, Http, KEY, Lab, allow, request, until};
use rustix::process::{Resource, getrlimit};
use tokio::io::AsyncWriteExt;

use crate::wire::{accept_tls, client_hello, read_head, read_rest};

const WITH_KEY: &str = "hosts = ['api.test']\nports = [443, 1000]\nsecret = 'key'";

fn descriptors(cell: &Cell) -> usize {
    fs::read_dir(format!("/proc/{}/fd", cell.pid())).unwrap().count()
}

async fn a_killed_proxy_leaves_an_upload_broken_and_on_record(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(WITH_KEY));
    let mut client = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
    let start = "POST /upload HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n";
    client.write_all(start.as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    read_head(&mut origin).await;
    cell.kill();

    let _refused_or_not = client.write_all(b"4\r\nrest\r\n0\r\n\r\n").await;
    let (body, ending) = read_rest(&mut origin).await;
    assert!(ending.is_err() && !body.contains("rest") && !body.contains("0\r\n\r\n"), "{body}");
    assert_eq!(lab.decisions(), ["allow api.test:443"]);
}

async fn without_descriptors_nothing_passes_unrecorded_and_afterwards_all_does(lab: Lab) {
    let api = lab.http(80).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nports = [80]"));
    let (at_rest, most) = (descriptors(&cell), getrlimit(Resource::Nofile).maximum);
    let limit_to = |current| {
        let mut command = lab.command("prlimit");
        let limit = format!("--nofile={current}:");
        Finished::of(command.args(["--pid", &cell.pid().to_string(), &limit])).ok();
    };

    // Each step of a connection needs a descriptor, so each of these fails it at another one.
    for spare in 0..6 {
        limit_to(at_rest as u64 + spare - 1);
        let mut streams = Vec::new();
        for host in ["other.test", "api.test"].repeat(4) {
            let mut stream = cell.tcp(&format!("{host}:80")).unwrap();
            stream.write_all(format!("GET / HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
            streams.push(stream);
        }
        limit_to(most.unwrap());
        for mut stream in streams {
            read_rest(&mut stream).await.1.unwrap_or_default();
        }
    }
    assert_eq!(cell.fetch("GET http://api.test/after").await.verdict(), "200");
    until("the descriptors were given back", || descriptors(&cell) <= at_rest + 24).await;
    assert_eq!(cell.finish().code, Some(0));

    let log = lab.log();
    let allowed = log.iter().filter(|record| record["event"] == "request" && record["decision"] == "allow");
    assert!(api.seen().iter().all(|seen| seen.host == "api.test") && api.seen().len() <= allowed.count());
    assert!(log.iter().any(|record| record["reason"] == "program_unknown"), "no shortage was felt");
    assert_eq!(log.iter().filter(|it| it["decision"] == "deny" && it["host"] == "other.test").count(), 24);
}

async fn a_silent_resolver_holds_up_only_its_own_names(lab: Lab) {
    let origin = lab.https(443).await;
    let mut run = lab.run_command(&allow("hosts = ['**']\ninspect = true"));
    run.env("RES_OPTIONS", "timeout:3 attempts:1");
    let cell = Cell::start(run);

    let mut waiting = Vec::new();
    for number in 0..20 {
        let url = format!("https://n{number}.silent.test/");
        let mut connection = cell.connect(&url, Http::V1).await;
        waiting.push(tokio::spawn(async move { connection.fetch(&format!("GET {url}")).await.verdict() }));
    }
    until("the resolver was asked", || lab.names_asked().iter().any(|name| name == "n19.silent.test")).await;
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    for verdict in waiting {
        assert_eq!(verdict.await.unwrap(), "502 upstream_unreachable");
    }
    assert_eq!(origin.seen().len(), 1);
}

async fn a_store_that_hangs_holds_up_only_its_own_requests(lab: Lab) {
    let origin = lab.https(443).await;
    let (key, asked) = (lab.write("home/key", KEY), lab.path("home/asked"));
    let script =
        format!("#!/bin/sh\ncat {} && exit\necho $$ > {}\nexec sleep 600", key.display(), asked.display());
    lab.write("bin/store", script);
    let secret = "[secret.key]\nfrom = 'command:store'\ninject = 'bearer'\nttl = '0s'\n";
    let cell = lab.start(&(allow(WITH_KEY) + &allow("hosts = ['docs.test']") + secret));
    assert_eq!(cell.fetch("GET https://api.test/before").await.verdict(), "200");

    fs::remove_file(key).unwrap();
    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    let held =
        tokio::spawn(async move { connection.begin(request("GET https://api.test/held", &[], "")).await });
    until("the store was asked", || fs::read_to_string(&asked).is_ok_and(|pid| pid.ends_with('\n'))).await;
    assert_eq!(cell.fetch("GET https://docs.test/free").await.verdict(), "200");

    assert_eq!(cell.finish().code, Some(0));
    assert!(held.await.unwrap().is_err());
    assert_eq!(origin.lines(), ["GET /before", "GET /free"]);
    let status = format!("/proc/{}/status", fs::read_to_string(&asked).unwrap().trim());
    until("the store's command was ended", || {
        !fs::read_to_string(&status).is_ok_and(|it| it.contains("(sleeping)"))
    })
    .await;
}

async fn peers_that_stall_or_reset_leave_nothing_behind(lab: Lab) {
    let (api, faulty, tls) = (lab.https(443).await, lab.listen(1000).await, lab.tls(&[]));
    let relayed = lab.listen(2000).await;
    let cell = lab.start(&(allow(WITH_KEY) + &allow("hosts = ['db.test']\nports = [2000]")));
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    let (at_rest, hello) = (descriptors(&cell), client_hello(&cell, "api.test"));

    let (mut clients, mut origins) = (Vec::new(), Vec::new());
    for _ in 0..25 {
        // Clients that stop before, in and after their ClientHello, to an allowed host and to a refused one.
        for (address, sent) in [("api.test:443", 0), ("api.test:443", 20), ("no.test:443", hello.len())] {
            let mut client = cell.tcp(address).unwrap();
            client.write_all(&hello[..sent]).await.unwrap();
            clients.push(client);
        }
        // Origins that stop before their response and in it, and one that is only relayed.
        for response in ["", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"] {
            let mut client = cell.tls("api.test:1000", "api.test", &[]).await.unwrap();
            client.write_all(b"GET / HTTP/1.1\r\nHost: api.test:1000\r\n\r\n").await.unwrap();
            let mut origin = accept_tls(&faulty, &tls).await;
            read_head(&mut origin).await;
            origin.write_all(response.as_bytes()).await.unwrap();
            clients.push(client.into_inner().0);
            origins.push(origin.into_inner().0);
        }
        clients.push(cell.tcp("db.test:2000").unwrap());
        origins.push(relayed.accept().await.unwrap().0);
    }
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert!(descriptors(&cell) >= at_rest + clients.len());

    // Half of the origins reset first; the other half stay open, and must be hung up on.
    let staying = origins.split_off(origins.len() / 2);
    origins.into_iter().chain(clients).for_each(|stream| stream.set_zero_linger().unwrap());
    until("every descriptor was given back", || descriptors(&cell) <= at_rest).await;
    drop(staying);
    assert_eq!((cell.finish().code, api.seen().len()), (Some(0), 2));
    let count = |field: &str, value: &str| lab.log().iter().filter(|record| record[field] == value).count();
    assert_eq!(count("decision", "allow"), 77);
    assert!(count("event", "outcome") + count("decision", "error") >= 77);
}

cellgate_lab::tests![
    a_killed_proxy_leaves_an_upload_broken_and_on_record,
    without_descriptors_nothing_passes_unrecorded_and_afterwards_all_does,
    a_silent_resolver_holds_up_only_its_own_names,
    a_store_that_hangs_holds_up_only_its_own_requests,
    peers_that_stall_or_reset_leave_nothing_behind,
];
