//! `upload_limit`, and the fixed limits on what a cell sends: each is named when it is passed.

use cellgate_lab::{Answer, Http, Lab, allow, full, request, streamed, until};
use http::{HeaderMap, Response};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{accept_tls, read_head, read_rest};

const READER: &str = "hosts = ['**']\nupload_limit = '2 KiB'";

fn limit_named(lab: &Lab, words: &str) -> bool {
    let names_it = |detail: &str| detail.contains(words);
    lab.log().iter().any(|it| it["reason"] == "limit_exceeded" && it["detail"].as_str().is_some_and(names_it))
}

async fn a_reader_takes_in_any_amount_and_sends_little_by_any_field(lab: Lab) {
    // An origin that closed with a body unread would reset its own response.
    let page = async |request: http::Request<hyper::body::Incoming>| {
        http_body_util::BodyExt::collect(request.into_body()).await.unwrap();
        Response::new(full(vec![b'.'; 1 << 20]))
    };
    let web = lab.https_with(443, &Http::BOTH, page).await;
    let piece = "abcdefghi.".repeat(20);

    for http in Http::BOTH {
        for (method, url, header, body) in [
            ("GET", format!("https://{piece}test/"), ("x", ""), ""),
            ("GET", format!("https://web.test/{piece}"), ("x", ""), ""),
            ("GET", format!("https://web.test/?{piece}"), ("x", ""), ""),
            ("GET", "https://web.test/".into(), ("cookie", piece.as_str()), ""),
            ("GET", "https://web.test/".into(), (piece.as_str(), ""), ""),
            (piece.as_str(), "https://web.test/".into(), ("x", ""), ""),
            ("GET", "https://web.test/".into(), ("x", ""), piece.as_str()),
        ] {
            let (cell, before) = (lab.start(&allow(READER)), web.seen().len());
            let mut verdicts = Vec::new();
            for _ in 0..11 {
                let request = request(&format!("{method} {url}"), &[header], body.to_owned());
                verdicts.push(cell.connect(&url, http).await.send(request).await.verdict());
            }
            cell.finish();
            let passed = verdicts.iter().filter(|verdict| *verdict == "200").count();
            assert!((8..=9).contains(&passed) && web.seen().len() - before == passed, "{url} {verdicts:?}");
            assert_eq!(verdicts[10], "403 limit_exceeded");
        }
    }
}

async fn a_name_past_the_limit_is_not_even_looked_up(lab: Lab) {
    let cell = lab.start(&allow(READER));
    let name = |number: usize| format!("n{number}.{}test", "abcdefghi.".repeat(20));
    for number in 0..12 {
        // Nothing listens, and a name that leads nowhere has left all the same.
        cell.fetch(&format!("GET https://{}/", name(number))).await;
        drop(cell.tls(&format!("{}:443", name(100 + number)), &name(100 + number), &[]).await.unwrap());
    }
    let mut asked = lab.names_asked();
    asked.dedup();
    assert_eq!(asked, (0..9).map(name).collect::<Vec<_>>());
}

async fn trailers_and_websocket_frames_count(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(READER));
    let frame = [&[0x82, 0xfe, 0x02, 0x00, 0, 0, 0, 0][..], &[b'x'; 512]].concat();

    let mut client = cell.tls("web.test:443", "web.test", &[]).await.unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    client.write_all(format!("GET / HTTP/1.1\r\nHost: web.test\r\n{upgrade}").as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    read_head(&mut origin).await;
    origin.write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}").as_bytes()).await.unwrap();
    read_head(&mut client).await;
    for _ in 0..3 {
        client.write_all(&frame).await.unwrap();
        origin.read_exact(&mut vec![0; frame.len()]).await.unwrap();
    }
    client.write_all(&frame).await.unwrap();
    assert_eq!(read_rest(&mut origin).await.0, "");
    until("the cut is on record", || limit_named(&lab, "upload_limit of 2048 bytes")).await;

    drop(listener);
    lab.https(443).await;
    for (length, verdict) in [(100, "200"), (400, "403 limit_exceeded")] {
        let (mut sender, body) = streamed();
        let trailer = ("x".parse().unwrap(), "y".repeat(length).parse().unwrap());
        sender.send_trailers(HeaderMap::from_iter([trailer])).await.unwrap();
        drop(sender);
        let upload = request("POST https://web.test/", &[], "").map(|_| body);
        assert_eq!(cell.connect("https://web.test/", Http::V2).await.send(upload).await.verdict(), verdict);
    }
}

async fn a_head_may_be_large_but_not_endless(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\ninspect = true"));
    for http in Http::BOTH {
        for (size, status) in [(15_000, 200), (300_000, 431)] {
            let request = request("GET https://api.test/", &[("cookie", &"x".repeat(size))], "");
            let answer = cell.connect("https://api.test/", http).await.begin(request).await;
            assert!(answer.map_or(status != 200, |answer| answer.status() == status), "{http:?} {size}");
        }
    }
    until("the limit was named", || limit_named(&lab, "262144 bytes")).await;
    assert_eq!(api.seen().len(), 2);
}

async fn a_client_hello_may_be_large_but_not_endless(lab: Lab) {
    let listener = lab.listen(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\ninspect = false"));
    let protocols: Vec<String> = (0..100).map(|number| format!("{number:0200}")).collect();
    let config = cell.tls_client(&protocols.iter().map(String::as_str).collect::<Vec<_>>());
    let mut hello = Vec::new();
    let mut tls = rustls::ClientConnection::new(config.into(), "api.test".try_into().unwrap()).unwrap();
    tls.write_tls(&mut hello).unwrap();
    // The same handshake, a byte in each record.
    let records = hello[5..5 + (1 << 14)].iter().flat_map(|&byte| [0x16, 3, 1, 0, 1, byte]).collect();

    for (sent, arrives) in [(hello.clone(), hello.len()), (records, 0)] {
        let mut client = cell.tcp("api.test:443").unwrap();
        let mut origin = listener.accept().await.unwrap().0;
        let _cut_short_or_not = (client.write_all(&sent).await, client.shutdown().await);
        let mut arrived = Vec::new();
        origin.read_to_end(&mut arrived).await.unwrap_or_default();
        assert_eq!(arrived.len(), arrives);
    }
    until("the limit was named", || limit_named(&lab, "65536 bytes")).await;
}

async fn names_run_out_with_the_pool_and_those_given_stay(lab: Lab) {
    let api = lab.https(443).await;
    let cell =
        lab.start(&format!("[cell]\naddress_pool = '100.64.0.0/24'\n{}", allow("hosts = ['api.test']")));
    cell.resolve("api.test").unwrap();
    let given = (0..300).take_while(|number| cell.resolve(&format!("n{number}.test")).is_ok()).count();
    assert_eq!(given, 253);
    until("the limit was named", || limit_named(&lab, "254 names")).await;
    assert_eq!((cell.fetch("GET https://api.test/").await.verdict(), api.seen().len()), ("200".into(), 1));
}

async fn streams_past_the_limit_wait_their_turn(lab: Lab) {
    let cell = lab.start(&allow("hosts = ['api.test']\ninspect = true"));
    let (mut client, mut connection) =
        h2::client::handshake(cell.tls("api.test:443", "api.test", &["h2"]).await.unwrap()).await.unwrap();
    let api = lab.https(443).await;
    let request = http::Request::get("https://api.test/").body(()).unwrap();
    tokio::select! {
        response = client.send_request(request, true).unwrap().0 => assert_eq!(response.unwrap().status(), 200),
        ended = &mut connection => panic!("{ended:?}"),
    }
    assert_eq!((connection.max_concurrent_send_streams(), api.seen().len()), (256, 1));
}

async fn connections_past_the_limit_are_refused(lab: Lab) {
    const LIMIT: usize = 16_384;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let api = lab.http(80).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nports = [80]\ninspect = true"));

    // A lookup over TCP is a connection that no time limit ends.
    let mut held: Vec<_> = (1..LIMIT).map(|_| cell.tcp("198.18.0.2:53").unwrap()).collect();
    let mut last = cell.connect("http://api.test/", Http::V1).await;
    assert_eq!(last.fetch("GET http://api.test/").await.verdict(), "200");
    assert!(read_rest(&mut cell.tcp("api.test:80").unwrap()).await.1.is_err());
    until("the refusal is on record", || limit_named(&lab, &format!("{LIMIT} connections"))).await;
    assert_eq!(api.seen().len(), 1);
    held.drain(..).for_each(|stream| stream.set_zero_linger().unwrap());
}

async fn a_body_inflates_to_any_size_but_only_in_a_bounded_window(lab: Lab) {
    const BLOCKS: usize = 100;
    const BLOCK_BYTES: u32 = 128 << 10;
    // A zstd frame (RFC 8878) whose window is 2 to the power that the path gives. Each block repeats one byte.
    let compressed = async |request: http::Request<_>| {
        let window_log: u8 = request.uri().path().trim_start_matches('/').parse().unwrap();
        let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3];
        for number in 1..=BLOCKS {
            frame.extend(&(BLOCK_BYTES << 3 | 2 | u32::from(number == BLOCKS)).to_le_bytes()[..3]);
            frame.push(b'.');
        }
        Response::builder().header("content-encoding", "zstd").body(full(frame)).unwrap()
    };
    lab.https_with(443, &Http::BOTH, compressed).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));

    for (window_log, length) in [(23, Some(BLOCKS * BLOCK_BYTES as usize)), (24, None)] {
        let sent = request(&format!("GET https://api.test/{window_log}"), &[("accept-encoding", "zstd")], "");
        let response = cell.connect("https://api.test/", Http::V1).await.begin(sent).await.unwrap();
        assert_eq!(Answer::read(response).await.ok().map(|answer| answer.body.len()), length);
    }
    cell.finish();
    assert_eq!(lab.log().iter().filter(|record| record["broken"] == true).count(), 1);
}

cellgate_lab::tests![
    a_reader_takes_in_any_amount_and_sends_little_by_any_field,
    a_name_past_the_limit_is_not_even_looked_up,
    trailers_and_websocket_frames_count,
    a_head_may_be_large_but_not_endless,
    a_client_hello_may_be_large_but_not_endless,
    names_run_out_with_the_pool_and_those_given_stay,
    streams_past_the_limit_wait_their_turn,
    connections_past_the_limit_are_refused,
    a_body_inflates_to_any_size_but_only_in_a_bounded_window,
];
