//! Connections to origins: reused within a rule, never across rules, and replaced at no cost to a request.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_lab::{Http, KEY, Lab, allow, full, request};
use http::Response;
use tokio::io::AsyncWriteExt;
use tokio::sync::Barrier;
use tokio::task::JoinSet;

use crate::wire::{accept_tls, read_head, read_rest, read_until};

const RULE: &str = "hosts = ['api.test']\nsecret = 'key'";

async fn a_secret_never_rides_with_another_rule_or_program(lab: Lab) {
    let api = lab.https(443).await;
    let stranger = lab.copy_client("bin/stranger");
    let keyed = allow("hosts = ['api.test']\npaths = ['/private']\nsecret = 'key'");
    let cell = lab.start(&(keyed + &allow("programs = ['*']\nhosts = ['api.test']\ninspect = true")));

    let mut connection = cell.connect("https://api.test/", Http::V2).await;
    for path in ["private", "public", "private"] {
        connection.fetch(&format!("GET https://api.test/{path}")).await;
    }
    cell.as_program(&stranger, cell.fetch("GET https://api.test/private")).await;

    let seen: Vec<_> =
        api.seen().iter().map(|seen| (seen.header("authorization").contains(KEY), seen.connection)).collect();
    assert_eq!(seen, [(true, 0), (false, 1), (true, 0), (false, 1)]);
}

async fn a_secret_does_not_follow_a_redirect(lab: Lab) {
    let redirects = async |_| {
        Response::builder().status(307).header("location", "https://cdn.test/").body(full("")).unwrap()
    };
    let origin = lab.https_with(443, &Http::BOTH, redirects).await;
    let cell = lab.start(&(allow(RULE) + &allow("hosts = ['cdn.test']\ninspect = true")));
    let placeholder = format!("Bearer {}", cell.variable("API_KEY").unwrap());

    let location = cell.fetch("GET https://api.test/").await.headers["location"].to_str().unwrap().to_owned();
    cell.send(request(&format!("GET {location}"), &[("authorization", &placeholder)], "")).await;

    let keys: Vec<String> = origin.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, [format!("Bearer {KEY}"), placeholder]);
}

async fn a_stale_connection_costs_no_request_and_none_is_sent_twice(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));
    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    let answer_one = async || {
        let mut origin = accept_tls(&listener, &tls).await;
        read_until(&mut origin, "charge").await;
        origin.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
        origin
    };
    let charge = || request("POST https://api.test/", &[], "charge");

    let (_, mut idle) = tokio::join!(connection.send(charge()), answer_one());
    idle.shutdown().await.unwrap();
    assert_eq!(read_rest(&mut idle).await.0, "");
    let (after_close, mut reused) = tokio::join!(connection.send(charge()), answer_one());
    assert_eq!(after_close.verdict(), "200");

    let dies_having_read = async move { read_until(&mut reused, "charge").await };
    assert!(tokio::join!(connection.begin(charge()), dies_having_read).0.is_err());
    let next = async { read_head(&mut accept_tls(&listener, &tls).await).await };
    assert!(tokio::join!(cell.fetch("GET https://api.test/next"), next).1.starts_with("GET /next"));
}

async fn a_stream_that_the_origin_declines_is_sent_again_whole(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["h2"]));
    let cell = lab.start(&allow(RULE));
    tokio::spawn(async move {
        for reset in [Some(h2::Reason::REFUSED_STREAM), None, Some(h2::Reason::INTERNAL_ERROR)] {
            let mut server = h2::server::handshake(accept_tls(&listener, &tls).await).await.unwrap();
            let (request, mut respond) = server.accept().await.unwrap().unwrap();
            server.graceful_shutdown();
            tokio::spawn(async move { while server.accept().await.is_some() {} });
            let body = request.into_body().data().await.unwrap().unwrap();
            match reset {
                Some(reason) => respond.send_reset(reason),
                None => {
                    respond.send_response(Response::new(()), false).unwrap().send_data(body, true).unwrap()
                }
            }
        }
    });

    assert_eq!(cell.send(request("POST https://api.test/", &[], "the prompt")).await.text(), "the prompt");
    let may_have_been_acted_on = cell.send(request("POST https://api.test/", &[], "again")).await;
    assert!(may_have_been_acted_on.text().contains("internal error"), "{may_have_been_acted_on:?}");
}

async fn a_server_that_takes_one_connection_at_a_time_is_not_blocked_by_the_pool(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));
    tokio::spawn(async move {
        for _ in 0..3 {
            let mut origin = accept_tls(&listener, &tls).await;
            read_head(&mut origin).await;
            origin.write_all(b"HTTP/1.1 204 No Content\r\nKeep-Alive: timeout=1\r\n\r\n").await.unwrap();
            assert_eq!(read_rest(&mut origin).await.0, "", "it was used past the origin's limit");
        }
    });

    for method in ["POST", "POST", "GET"] {
        assert_eq!(cell.fetch(&format!("{method} https://api.test/")).await.verdict(), "204");
    }
}

async fn a_burst_gets_through_an_origin_that_takes_one_stream_at_a_time(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["h2"]));
    let cell = lab.start(&allow(RULE));
    tokio::spawn(async move {
        for _ in 0..100 {
            let stream = accept_tls(&listener, &tls).await;
            tokio::spawn(async move {
                // The burst is under way before the origin says how many it takes.
                tokio::time::sleep(Duration::from_millis(200)).await;
                let mut server = h2::server::Builder::new()
                    .max_concurrent_streams(1)
                    .handshake::<_, Bytes>(stream)
                    .await?;
                while let Some((_, mut respond)) = server.accept().await.transpose()? {
                    tokio::spawn(async move { respond.send_response(Response::new(()), true) });
                }
                Ok::<_, h2::Error>(())
            });
        }
    });
    let connection = cell.connect("https://api.test/", Http::V2).await;

    let mut requests = JoinSet::new();
    for mut connection in std::iter::repeat_with(|| connection.share()).take(30) {
        requests.spawn(async move { connection.fetch("POST https://api.test/").await.status });
    }

    assert_eq!(requests.join_all().await, [200; 30]);
}

async fn a_timeout_that_crosses_a_get_is_not_its_answer(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));
    tokio::spawn(async move {
        for statuses in [["204", "408"], ["204", "204"]] {
            let mut origin = accept_tls(&listener, &tls).await;
            for status in statuses {
                read_head(&mut origin).await;
                origin
                    .write_all(format!("HTTP/1.1 {status} -\r\nContent-Length: 0\r\n\r\n").as_bytes())
                    .await
                    .unwrap();
            }
        }
    });

    for _ in 0..2 {
        assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "204");
    }
}

async fn cancelling_many_requests_at_once_spares_the_stream_beside_them(lab: Lab) {
    let _api = lab.https(443).await;
    let cell = lab.start(&allow(RULE));
    let mut client = cell.tls("api.test:443", "api.test", &["h2"]).await.unwrap();
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&[0, 0, u8::try_from(payload.len()).unwrap(), kind, flags][..], &stream.to_be_bytes(), payload]
            .concat()
    };
    // POST https://api.test/, in HPACK.
    let post = |stream| frame(1, 4, stream, b"\x83\x87\x84\x01\x08api.test");

    let mut burst = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(4, 0, 0, b""), post(1)].concat();
    for stream in (3..).step_by(2).take(200) {
        burst.extend([post(stream), frame(3, 0, stream, &8_u32.to_be_bytes())].concat());
    }
    client.write_all(&[burst, frame(0, 1, 1, b"still here")].concat()).await.unwrap();

    read_until(&mut client, "still here").await;
}

async fn a_burst_shares_a_connection_until_the_origin_allows_no_more_streams(lab: Lab) {
    // hyper's server takes 200 streams on a connection. None is answered until all have arrived.
    let everyone = Arc::new(Barrier::new(250));
    let waits = move |_| {
        let everyone = Arc::clone(&everyone);
        async move {
            everyone.wait().await;
            Response::new(full(Bytes::new()))
        }
    };
    let api = lab.https_with(443, &[Http::V2], waits).await;
    let cell = lab.start(&allow(RULE));
    let connection = cell.connect("https://api.test/", Http::V2).await;

    let mut requests = JoinSet::new();
    for mut connection in std::iter::repeat_with(|| connection.share()).take(250) {
        requests.spawn(async move { connection.fetch("GET https://api.test/").await.status });
    }

    assert_eq!(requests.join_all().await.into_iter().collect::<HashSet<_>>(), [200].into());
    // Each takes 97 until the origin's settings arrive, and wide and narrow transfers share none.
    assert!((2..=4).contains(&api.connections()), "{}", api.connections());
}

cellgate_lab::tests![
    a_secret_never_rides_with_another_rule_or_program,
    a_secret_does_not_follow_a_redirect,
    a_stale_connection_costs_no_request_and_none_is_sent_twice,
    a_stream_that_the_origin_declines_is_sent_again_whole,
    a_server_that_takes_one_connection_at_a_time_is_not_blocked_by_the_pool,
    a_burst_gets_through_an_origin_that_takes_one_stream_at_a_time,
    a_timeout_that_crosses_a_get_is_not_its_answer,
    cancelling_many_requests_at_once_spares_the_stream_beside_them,
    a_burst_shares_a_connection_until_the_origin_allows_no_more_streams,
];
