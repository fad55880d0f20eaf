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

async fn encode(coding: &str, content: &str) -> Vec<u8> {
    let ((mut encoder, mut encoded), mut all) = (encoder(coding), Vec::new());
    encoder.write_all(content.as_bytes()).await.unwrap();
    encoder.shutdown().await.unwrap();
    encoded.read_to_end(&mut all).await.unwrap();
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
        let encoded = encode(coding, &content(KEY)).await;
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
        let whole = encode(coding, &format!("the key is {KEY}")).await;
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
        &[("content-encoding", "gzip, br")],
        &[("content-encoding", "gzip"), ("content-range", "bytes 10-19/50")],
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
    a_message_that_ends_as_a_secret_begins_is_not_held_back,
    an_echo_is_masked_under_any_coding_and_chunking,
    compressed_events_are_not_delayed,
    a_compressed_body_that_is_damaged_is_an_error_and_an_empty_one_is_not,
    what_cannot_be_scanned_is_not_asked_for_and_is_withheld,
    a_secret_stored_at_the_origin_cannot_be_read_back_under_another_rule,
    a_file_stored_compressed_arrives_as_stored_unless_it_holds_the_secret,
];
