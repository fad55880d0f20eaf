//! An origin that echoes the secret, in every part of a response and under every compression.

use async_compression::tokio::write::{BrotliEncoder, DeflateEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use bytes::Bytes;
use cellgate_lab::{Answer, Cell, Http, KEY, Lab, allow, request, streamed};
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use http_body_util::channel::Sender;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const CODINGS: [&str; 6] = ["identity", "gzip", "deflate", "DEFLATE", "br", "zstd"];

type Feed = Sender<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// A keyed cell, and an origin that gives whichever response the test has queued.
struct Stage {
    cell: Cell,
    origin: cellgate_lab::Origin,
    responses: UnboundedSender<Response<cellgate_lab::Body>>,
}

impl Stage {
    async fn new(lab: &Lab) -> Self {
        let (responses, queue) = unbounded_channel();
        let queue = std::sync::Arc::new(tokio::sync::Mutex::new(queue));
        let next = move |_| {
            let queue = queue.clone();
            async move { queue.lock().await.recv().await.unwrap() }
        };
        let origin = lab.https_with(443, &[Http::V2], next).await;
        let rules = allow("hosts = ['api.test']\npaths = ['/']\nsecret = 'key'")
            + &allow("hosts = ['api.test', 'docs.test']\ninspect = true");
        Self { cell: lab.start(&rules), origin, responses }
    }

    async fn get(
        &self,
        url: &str,
        asked: &[(&str, &str)],
        answered: &[(&str, &str)],
    ) -> (Feed, Response<Incoming>) {
        let (feed, body) = streamed();
        let head =
            answered.iter().fold(Response::builder(), |head, (name, value)| head.header(*name, *value));
        self.responses.send(head.body(body).unwrap()).unwrap();
        let mut connection = self.cell.connect(url, Http::V2).await;
        (feed, connection.begin(request(&format!("GET {url}"), asked, "")).await.unwrap())
    }
}

/// `DEFLATE` stands for the servers that leave off zlib's wrapper.
fn encoder(coding: &str) -> (Box<dyn AsyncWrite + Unpin>, DuplexStream) {
    let (sink, encoded) = tokio::io::duplex(1 << 22);
    let encoder: Box<dyn AsyncWrite + Unpin> = match coding {
        "gzip" => Box::new(GzipEncoder::new(sink)),
        "deflate" => Box::new(ZlibEncoder::new(sink)),
        "DEFLATE" => Box::new(DeflateEncoder::new(sink)),
        "br" => Box::new(BrotliEncoder::with_quality(sink, async_compression::Level::Fastest)),
        "zstd" => Box::new(ZstdEncoder::new(sink)),
        _ => Box::new(sink),
    };
    (encoder, encoded)
}

async fn encode(coding: &str, content: impl AsRef<[u8]>) -> Vec<u8> {
    let ((mut encoder, mut encoded), mut all) = (encoder(coding), Vec::new());
    let writing = async { encoder.write_all(content.as_ref()).await.and(encoder.shutdown().await) };
    tokio::try_join!(writing, encoded.read_to_end(&mut all)).unwrap();
    all
}

fn mask() -> String {
    "*".repeat(KEY.len())
}

async fn an_echo_is_masked_under_any_coding_and_chunking(lab: Lab) {
    let stage = Stage::new(&lab).await;
    let content = |key: &str| format!("{key} {} {key} sk", "filler ".repeat(10));

    for (coding, chunk_size) in CODINGS.into_iter().flat_map(|coding| [1, 7, 4096].map(|size| (coding, size)))
    {
        let encoded = encode(coding, content(KEY)).await;
        let head =
            [("content-encoding", coding), ("content-length", &encoded.len().to_string()), ("x-echo", KEY)];
        let (mut feed, response) =
            stage.get("https://api.test/", &[("accept-encoding", coding)], &head).await;
        tokio::spawn(async move {
            for chunk in encoded.chunks(chunk_size) {
                feed.send_data(chunk.to_vec().into()).await.unwrap();
            }
            feed.send_trailers(HeaderMap::from_iter([("x-echo".parse().unwrap(), KEY.parse().unwrap())]))
                .await
                .unwrap();
        });

        let answer = Answer::read(response).await.unwrap();
        assert_eq!(answer.text(), content(&mask()), "{coding} in chunks of {chunk_size}");
        assert_eq!([&answer.headers["x-echo"], &answer.trailers["x-echo"]], [&mask(), &mask()]);
        assert_eq!(answer.headers.contains_key("content-encoding"), coding == "identity");
    }
    stage.cell.finish();
    assert_eq!(lab.log().iter().filter(|record| record["scrubbed"] == 4).count(), 18);
}

async fn compressed_events_are_not_delayed(lab: Lab) {
    let stage = Stage::new(&lab).await;

    for coding in CODINGS {
        let asked = [("accept-encoding", coding)];
        let (mut feed, mut response) =
            stage.get("https://api.test/", &asked, &[("content-encoding", coding)]).await;
        let (mut encoder, mut encoded) = encoder(coding);
        for event in ["data: one\n\n", "data: two\n\n"] {
            encoder.write_all(event.as_bytes()).await.unwrap();
            encoder.flush().await.unwrap();
            let mut chunk = Vec::with_capacity(1024);
            encoded.read_buf(&mut chunk).await.unwrap();
            feed.send_data(chunk.into()).await.unwrap();

            assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), event, "{coding}");
        }
    }
}

async fn a_compressed_body_that_is_damaged_is_an_error_and_an_empty_one_is_not(lab: Lab) {
    let stage = Stage::new(&lab).await;

    for coding in &CODINGS[1..] {
        let whole = encode(coding, format!("the key is {KEY}")).await;
        for (damaged, is_fine) in [
            (whole[..whole.len() - 3].to_vec(), false),
            ([&whole, KEY.as_bytes()].concat(), false),
            (vec![], true),
        ] {
            let asked = [("accept-encoding", *coding)];
            let (mut feed, response) =
                stage.get("https://api.test/", &asked, &[("content-encoding", coding)]).await;
            feed.send_data(damaged.clone().into()).await.unwrap();
            drop(feed);

            assert_eq!(Answer::read(response).await.is_ok(), is_fine, "{coding}: {}", damaged.escape_ascii());
        }
    }
}

async fn what_cannot_be_scanned_is_not_asked_for_and_is_withheld(lab: Lab) {
    let stage = Stage::new(&lab).await;
    let offers = [("accept-encoding", "dcb, gzip;q=0.5, *"), ("grpc-accept-encoding", "gzip")];

    for head in [
        [("content-encoding", "compress")].as_slice(),
        &[("content-encoding", "gzip, X-Snappy-Framed")],
        &[("content-encoding", "gzip, br, gzip")],
        &[("grpc-encoding", "gzip")],
    ] {
        let (_feed, response) = stage.get("https://api.test/", &offers, head).await;
        assert_eq!(Answer::read(response).await.unwrap().verdict(), "502 upstream_unreachable", "{head:?}");
    }
    let (_, without_a_secret) =
        stage.get("https://docs.test/", &offers, &[("content-encoding", "compress")]).await;
    assert_eq!(without_a_secret.headers()["content-encoding"], "compress");

    let offered =
        |seen: &cellgate_lab::Seen| [seen.header("accept-encoding"), seen.header("grpc-accept-encoding")];
    assert_eq!(offered(&stage.origin.seen()[0]), ["gzip;q=0.5", "identity"]);
    assert_eq!(offered(&stage.origin.seen()[4]), ["dcb, gzip;q=0.5, *", "gzip"]);
}

async fn a_secret_stored_at_the_origin_cannot_be_read_back_under_another_rule(lab: Lab) {
    let stage = Stage::new(&lab).await;

    let (mut feed, response) = stage.get("https://api.test/request-log", &[], &[]).await;
    feed.send_data(KEY.into()).await.unwrap();
    drop(feed);

    assert_eq!(stage.origin.seen()[0].header("authorization"), "");
    assert_eq!(Answer::read(response).await.unwrap().text(), mask());
}

async fn a_file_stored_compressed_arrives_as_stored_unless_it_holds_the_secret(lab: Lab) {
    let stage = Stage::new(&lab).await;

    for (content, expected) in [("a clean file", None), (KEY, Some(mask()))] {
        let stored = encode("gzip", content).await;
        let head = Response::builder().header("content-encoding", "gzip");
        stage.responses.send(head.body(cellgate_lab::full(stored.clone())).unwrap()).unwrap();

        let answer =
            stage.cell.send(request("GET https://api.test/", &[("accept-encoding", "identity")], "")).await;

        assert_eq!(answer.headers.contains_key("content-encoding"), expected.is_none());
        assert_eq!(answer.body, expected.map_or(stored, String::into_bytes));
    }
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| state.to_be_bytes()[0]).take(length).collect()
}

async fn checksums_and_validators_are_true_of_what_arrives(lab: Lab) {
    let stage = Stage::new(&lab).await;
    let twice = async |content| encode("br", encode("gzip", content).await).await;

    for content in ["a clean file", KEY] {
        for (coding, stored) in [
            ("utf-8", content.into()),
            ("gzip", encode("gzip", content).await),
            ("gzip", content.into()),
            ("gzip, br", twice(content).await),
        ] {
            let head = [("content-encoding", coding), ("etag", "\"1\""), ("x-amz-checksum-crc32", "AAAA")];
            let head =
                head.iter().fold(Response::builder(), |head, (name, value)| head.header(*name, *value));
            stage.responses.send(head.body(cellgate_lab::full(stored.clone())).unwrap()).unwrap();

            let answer =
                stage.cell.send(request("GET https://api.test/", &[("accept-encoding", "gzip")], "")).await;

            let said = (
                answer.headers["etag"].to_str().unwrap(),
                answer.headers.contains_key("x-amz-checksum-crc32"),
            );
            let expected =
                if content == KEY { (mask().into(), ("W/\"1\"", false)) } else { (stored, ("\"1\"", true)) };
            assert_eq!((answer.body.to_vec(), said), expected, "{coding}");
        }
    }
}

async fn a_large_stored_file_breaks_off_ahead_of_a_secret(lab: Lab) {
    let stage = Stage::new(&lab).await;
    // The filler makes the secret part of a compressed block, where the raw bytes do not show it.
    let (clean, filler) = (noise(3 << 20), "filler ".repeat(40_000));
    let echo = [&clean, filler.as_bytes(), KEY.as_bytes(), filler.as_bytes(), &clean].concat();

    for (coding, content) in
        ["gzip", "zstd"].into_iter().flat_map(|coding| [(coding, &clean), (coding, &echo)])
    {
        let stored = encode(coding, content).await;
        let (mut feed, body) = streamed();
        let head = Response::builder().header("content-encoding", coding).header("etag", "\"1\"");
        stage.responses.send(head.body(body).unwrap()).unwrap();
        let chunks: Vec<Bytes> = stored.chunks(10_000).map(Bytes::copy_from_slice).collect();
        tokio::spawn(async move {
            for chunk in chunks {
                feed.send_data(chunk).await.ok()?;
            }
            Some(())
        });

        let mut connection = stage.cell.connect("https://api.test/", Http::V1).await;
        let mut response = connection.begin(request("GET https://api.test/", &[], "")).await.unwrap();
        let (mut received, mut is_whole) = (Vec::new(), true);
        while let Some(frame) = response.frame().await {
            match frame {
                Ok(frame) => received.extend(frame.into_data().unwrap()),
                Err(_) => is_whole = false,
            }
        }

        assert!(stored.starts_with(&received) && received.len() > 1 << 20, "{coding}");
        assert_eq!((is_whole, received == stored), (content == &clean, content == &clean), "{coding}");
        assert!(is_whole || received.len() < clean.len(), "{coding}");
    }
}

async fn a_range_of_a_stored_file_is_scanned_where_it_can_be_decoded(lab: Lab) {
    let stage = Stage::new(&lab).await;
    let clean = encode("gzip", noise(4000)).await;
    let echo = encode("gzip", format!("{0}{KEY}{0}", "filler ".repeat(99))).await;

    for (range, part, verdict) in [
        ("bytes 0-999/5000", &clean[..1000], "206"),
        ("bytes 1000-1999/5000", &clean[1000..2000], "206"),
        ("bytes 0-99/5000", &echo[..echo.len() - 8], "502 upstream_unreachable"),
        ("bytes 9-99/5000", &echo[..], "502 upstream_unreachable"),
    ] {
        let head =
            Response::builder().status(206).header("content-encoding", "gzip").header("content-range", range);
        stage.responses.send(head.body(cellgate_lab::full(part.to_vec())).unwrap()).unwrap();

        let answer = stage.cell.fetch("GET https://api.test/").await;

        assert_eq!((answer.verdict().as_str(), answer.body == part), (verdict, verdict == "206"), "{range}");
    }
}

async fn a_message_that_ends_as_a_secret_begins_is_not_held_back(lab: Lab) {
    let stage = Stage::new(&lab).await;

    for (kind, message) in [
        ("application/grpc+proto", b"\0\0\0\0\x07say sk-".as_slice()),
        ("application/connect+json", b"\0\0\0\0\x03yes"),
        ("application/vnd.amazon.eventstream", b"\0\0\0\x07yes"),
    ] {
        let (mut feed, mut response) = stage.get("https://api.test/", &[], &[("content-type", kind)]).await;
        for pieces in [[message, b""], [&message[..2], &message[2..]]] {
            for piece in pieces {
                feed.send_data(Bytes::from_static(piece)).await.unwrap();
            }
            let mut received = Vec::new();
            while received.len() < message.len() {
                received.extend(response.frame().await.unwrap().unwrap().into_data().unwrap());
            }
            assert_eq!(received, message, "{kind}");
        }
    }

    let (mut feed, response) =
        stage.get("https://api.test/", &[], &[("content-type", "application/connect+json")]).await;
    feed.send_data(Bytes::from_static(b"\x01\0\0\0\x04gzip")).await.unwrap();
    assert!(Answer::read(response).await.is_err());
}

cellgate_lab::tests![
    checksums_and_validators_are_true_of_what_arrives,
    a_large_stored_file_breaks_off_ahead_of_a_secret,
    a_range_of_a_stored_file_is_scanned_where_it_can_be_decoded,
    a_message_that_ends_as_a_secret_begins_is_not_held_back,
    an_echo_is_masked_under_any_coding_and_chunking,
    compressed_events_are_not_delayed,
    a_compressed_body_that_is_damaged_is_an_error_and_an_empty_one_is_not,
    what_cannot_be_scanned_is_not_asked_for_and_is_withheld,
    a_secret_stored_at_the_origin_cannot_be_read_back_under_another_rule,
    a_file_stored_compressed_arrives_as_stored_unless_it_holds_the_secret,
];
