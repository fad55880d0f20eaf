//! HTTP through an intercepted connection, in all of its shapes.

use cellgate_lab::{Answer, Http, KEY, Lab, allow, full, request, streamed};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{accept_tls, read_head, read_rest, read_until};

const RULE: &str = "hosts = ['api.test']\nsecret = 'key'";

async fn targets_and_headers_arrive_byte_for_byte(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));
    let mut client = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
    let head = "GET /a//b/%7Euser%2f;v=1/{x}/é?q=a+b%20c&&empty=&[]=| HTTP/1.1\r\nHost: api.test\r\nX-MiXed: a\r\nX-MiXed: b\r\n";
    let response =
        "HTTP/1.1 200 Fine\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nETag: \"1\"\r\nContent-Length: 0\r\n\r\n";

    client.write_all(format!("{head}\r\n").as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    assert_eq!(read_head(&mut origin).await, format!("{head}authorization: Bearer {KEY}\r\n\r\n"));
    origin.write_all(response.as_bytes()).await.unwrap();

    assert_eq!(read_head(&mut client).await, response);
}

async fn responses_without_a_body_and_ranges_keep_their_meaning(lab: Lab) {
    let handler = async |request: Request<Incoming>| {
        let response = Response::builder().status(&request.uri().path().as_bytes()[1..]);
        match (request.method().as_str(), request.uri().path()) {
            ("HEAD", _) => {
                response.header("content-length", "5000000").header("content-encoding", "gzip").body(full(""))
            }
            (_, "/206") => response.header("content-range", "bytes 2-5/10").body(full("2345")),
            _ => response.header("etag", "\"1\"").body(full("")),
        }
        .unwrap()
    };
    let cell = lab.start(&allow("hosts = ['api.test']\nports = ['1001-1002']\nsecret = 'key'"));

    for (port, far_side) in [(1001, Http::V1), (1002, Http::V2)] {
        lab.https_with(port, &[far_side], handler).await;
        for near_side in Http::BOTH {
            let base = format!("https://api.test:{port}");
            let mut connection = cell.connect(&base, near_side).await;

            let head = connection.fetch(&format!("HEAD {base}/200")).await;
            assert_eq!(
                [&head.headers["content-length"], &head.headers["content-encoding"]],
                ["5000000", "gzip"]
            );
            for status in [204, 304] {
                let answer = connection.fetch(&format!("GET {base}/{status}")).await;
                assert_eq!(
                    (answer.status, answer.text(), answer.headers.contains_key("etag")),
                    (status, "", true)
                );
            }
            let range =
                connection.send(request(&format!("GET {base}/206"), &[("range", "bytes=2-5")], "")).await;
            assert_eq!((range.text(), range.headers["content-length"].as_bytes()), ("2345", b"4".as_slice()));
        }
    }
}

async fn it_is_the_origin_that_says_whether_to_continue(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));

    for first_answer in
        ["HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 413 Payload Too Large\r\nContent-Length: 0\r\n\r\n"]
    {
        let mut client = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
        client
            .write_all(
                b"PUT / HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n",
            )
            .await
            .unwrap();
        let mut origin = accept_tls(&listener, &tls).await;
        assert!(read_head(&mut origin).await.contains("Expect: 100-continue"));
        origin.write_all(first_answer.as_bytes()).await.unwrap();

        assert_eq!(read_until(&mut client, "\r\n").await, first_answer.split_inclusive('\n').next().unwrap());
        if first_answer.contains("100") {
            client.write_all(b"whole").await.unwrap();
            assert_eq!(read_until(&mut origin, "e").await, "whole");
        }
    }
}

async fn both_directions_stream_at_once_and_end_in_trailers(lab: Lab) {
    let echo = async |request: Request<Incoming>| {
        assert_eq!(request.headers()["te"], "trailers");
        let (mut sender, body) = streamed();
        tokio::spawn(async move {
            let mut incoming = request.into_body();
            while let Some(frame) = incoming.frame().await {
                sender.send(frame.unwrap()).await.unwrap();
            }
        });
        Response::builder().header("content-type", "application/grpc").body(body).unwrap()
    };
    lab.https_with(443, &[Http::V2], echo).await;
    lab.http_with(80, echo).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nports = [80, 443]\nsecret = 'key'\nplaintext = true"));

    for url in ["https://api.test/chat.Chat/Talk", "http://api.test/chat.Chat/Talk"] {
        let (mut sender, body) = streamed();
        let call = request(&format!("POST {url}"), &[("te", "trailers")], "").map(|_| body);
        let mut response = cell.connect(url, Http::V2).await.begin(call).await.unwrap();

        for message in ["\0\0\0\0\x03one", "\0\0\0\0\x03two"] {
            sender.send_data(message.into()).await.unwrap();
            assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), message);
        }
        sender
            .send_trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]))
            .await
            .unwrap();
        drop(sender);
        assert_eq!(Answer::read(response).await.unwrap().trailers["grpc-status"], "0");
    }
}

async fn a_body_cut_short_is_an_error_however_it_was_framed(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));

    for (response, says_goodbye, is_whole) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", true, false),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n", true, false),
        ("HTTP/1.0 200 OK\r\n\r\nhalf", false, false),
        ("HTTP/1.0 200 OK\r\n\r\nwhole", true, true),
    ] {
        let origin = async || {
            let mut origin = accept_tls(&listener, &tls).await;
            read_head(&mut origin).await;
            origin.write_all(response.as_bytes()).await.unwrap();
            if says_goodbye { origin.shutdown().await } else { origin.flush().await }.unwrap();
        };
        for http in Http::BOTH {
            let mut connection = cell.connect("https://api.test/", http).await;
            let client = async {
                Answer::read(connection.begin(request("GET https://api.test/", &[], "")).await?).await
            };
            // HTTP/2 has no close to pass on, and its clients all take a bare one for the end.
            let is_whole = is_whole || (http == Http::V2 && response.starts_with("HTTP/1.0"));
            assert_eq!(tokio::join!(client, origin()).0.is_ok(), is_whole, "{response} to {http:?}");
        }
        let mut oldest = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
        oldest.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        assert_eq!(
            tokio::join!(read_rest(&mut oldest), origin()).0.1.is_ok(),
            is_whole,
            "{response} to HTTP/1.0"
        );
    }
}

async fn an_upload_cut_short_is_an_error_at_the_origin(lab: Lab) {
    let (results_tx, mut results) = tokio::sync::mpsc::unbounded_channel();
    let reads = move |request: Request<Incoming>| {
        let results = results_tx.clone();
        let reading = tokio::spawn(async move {
            let mut body = request.into_body();
            results.send(body.frame().await.unwrap().is_ok()).unwrap();
            results.send(body.collect().await.is_ok()).unwrap();
        });
        async { reading.await.map(|()| Response::new(full(""))).unwrap() }
    };
    let cell = lab.start(&allow("hosts = ['api.test']\nports = ['1001-1002']\nsecret = 'key'"));

    for (port, far_side) in [(1001, Http::V1), (1002, Http::V2)] {
        lab.https_with(port, &[far_side], reads.clone()).await;
        for near_side in Http::BOTH {
            let (url, (mut sender, body)) = (format!("https://api.test:{port}/"), streamed());
            let mut connection = cell.connect(&url, near_side).await;
            tokio::spawn(async move {
                connection.begin(request(&format!("PUT {url}"), &[], "").map(|_| body)).await
            });

            sender.send_data("half".into()).await.unwrap();
            assert_eq!(results.recv().await, Some(true));
            sender.abort("the client died".into());
            assert_eq!(results.recv().await, Some(false), "{near_side:?} to {far_side:?}");
        }
    }
}

async fn an_upload_that_is_refused_midway_gets_the_status_of_a_broken_answer(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));

    for (rest, is_whole) in [("", false), ("slow", false), ("slow down", true)] {
        let origin = async {
            let mut origin = accept_tls(&listener, &tls).await;
            read_until(&mut origin, "half").await;
            let response = format!("HTTP/1.1 429 Wait\r\nContent-Length: 9\r\n\r\n{rest}");
            origin.write_all(response.as_bytes()).await.unwrap();
            origin.shutdown().await.unwrap();
        };
        let (mut connection, (mut sender, body)) =
            (cell.connect("https://api.test/", Http::V2).await, streamed());
        sender.send_data("half".into()).await.unwrap();
        let sent = request("PUT https://api.test/", &[("content-length", "8")], "").map(|_| body);

        let response = tokio::join!(connection.begin(sent), origin).0.unwrap();
        assert_eq!(response.status(), 429);
        assert_eq!(Answer::read(response).await.is_ok(), is_whole, "{rest}");
    }
}

async fn a_client_that_hangs_up_cancels_its_stream_at_the_origin(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));
    let mut client = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
    client.write_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    read_head(&mut origin).await;
    origin.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await.unwrap();
    read_head(&mut client).await;

    drop(client);

    assert_eq!(read_rest(&mut origin).await.0, "");
}

async fn plain_http_is_answered_after_a_half_close(lab: Lab) {
    lab.http(80).await;
    let cell = lab.start(&allow("hosts = ['web.test']\nports = [80]"));
    let mut client = cell.tcp("web.test:80").unwrap();

    client.write_all(b"GET / HTTP/1.1\r\nHost: web.test\r\n\r\n").await.unwrap();
    client.shutdown().await.unwrap();

    let (response, ended) = read_rest(&mut client).await;
    assert!(response.starts_with("HTTP/1.1 200") && response.ends_with("ok") && ended.is_ok(), "{response}");
}

/// An idle connection is taken out of its HTTP server, and put back when more comes.
async fn a_pause_before_a_request_amid_its_head_or_amid_its_response_loses_nothing(lab: Lab) {
    let (origin, cell) = (lab.https(443).await, lab.start(&allow("hosts = ['api.test']")));
    let mut client = cell.tls("api.test:443", "api.test", &["http/1.1"]).await.unwrap();
    let pause = || tokio::time::sleep(std::time::Duration::from_millis(300));
    for size in [1, 200_000, 3] {
        for piece in [
            "PO",
            "ST /a HTTP/1.1\r\nHost: api.test\r",
            &format!("\nContent-Length: {size}\r\n\r\n"),
            &"x".repeat(size),
        ] {
            pause().await;
            client.write_all(piece.as_bytes()).await.unwrap();
            client.flush().await.unwrap();
        }
        pause().await;
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));
        let mut body = vec![0; size];
        client.read_exact(&mut body).await.unwrap();
        assert_eq!(body, vec![b'x'; size]);
    }
    pause().await;
    client.shutdown().await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(origin.lines(), ["POST /a"; 3]);
}

async fn a_websocket_gets_the_secret_and_its_echo_is_masked_across_fragments(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["h2", "http/1.1"]));
    let cell = lab.start(&allow(RULE));
    let mut client = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
    let upgrade = format!(
        "GET /live HTTP/1.1\r\nHost: api.test\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Extensions: permessage-deflate\r\nAuthorization: Bearer {}\r\n\r\n",
        cell.variable("API_KEY").unwrap()
    );
    let frames = |key: &str| {
        let frame =
            |first: u8, payload: &[u8]| [&[first, u8::try_from(payload.len()).unwrap()], payload].concat();
        let (start, end) = key.as_bytes().split_at(9);
        [
            frame(0x81, b"welcome"),
            frame(0x01, start),
            frame(0x89, key.as_bytes()),
            frame(0x00, b""),
            frame(0x80, end),
            frame(0x82, b"sk"),
        ]
        .concat()
    };

    client.write_all(upgrade.as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    let seen = read_head(&mut origin).await;
    assert!(
        seen.contains(&format!("Bearer {KEY}\r\n"))
            && seen.contains("Upgrade: websocket")
            && !seen.contains("deflate"),
        "{seen}"
    );
    let switching = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    origin.write_all(&[switching.as_slice(), &frames(KEY)].concat()).await.unwrap();
    for byte in frames(KEY) {
        origin.write_all(&[byte]).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }

    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 101"));
    let expected = frames(&"*".repeat(KEY.len())).repeat(2);
    let mut received = vec![0; expected.len()];
    client.read_exact(&mut received).await.unwrap();
    assert_eq!(received.escape_ascii().to_string(), expected.escape_ascii().to_string());
    client.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
    assert!(read_until(&mut origin, "hi").await.ends_with("\0\0\0\0hi"));
}

cellgate_lab::tests![
    targets_and_headers_arrive_byte_for_byte,
    responses_without_a_body_and_ranges_keep_their_meaning,
    it_is_the_origin_that_says_whether_to_continue,
    both_directions_stream_at_once_and_end_in_trailers,
    a_body_cut_short_is_an_error_however_it_was_framed,
    an_upload_cut_short_is_an_error_at_the_origin,
    an_upload_that_is_refused_midway_gets_the_status_of_a_broken_answer,
    a_client_that_hangs_up_cancels_its_stream_at_the_origin,
    plain_http_is_answered_after_a_half_close,
    a_pause_before_a_request_amid_its_head_or_amid_its_response_loses_nothing,
    a_websocket_gets_the_secret_and_its_echo_is_masked_across_fragments,
];
