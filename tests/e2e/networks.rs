//! Connections that die silently are found, and those that are only quiet or slow are left alone.
//! Each scene takes a while, so they run side by side.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_lab::{Answer, Cell, Http, Lab, allow, deafen, full, request};
use http::Response;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use crate::gateway::{Gateway, order, until};
use crate::wire::{accept_tls, dial_loopback, read_head, read_rest};

/// Longer than any silence that cellgate takes for death.
const QUIET: Duration = Duration::from_secs(24);
/// More than all the buffers on the way hold.
const LARGE: usize = 48 << 20;

fn policy() -> String {
    allow("hosts = ['api.test']\nports = ['1000-1999']\ninspect = true")
        + &allow("hosts = ['db.test']\nports = ['2000-2999']")
}

/// One connection through a relay in front of an origin.
struct Wire {
    socket: std::net::TcpStream,
    relaying: AbortHandle,
}

async fn relay(lab: &Lab, port: u16, origin: u16) -> UnboundedReceiver<Wire> {
    let (listener, (wires, receiver)) = (lab.listen(port).await, unbounded_channel());
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let socket = near.into_std().unwrap();
            let mut near = TcpStream::from_std(socket.try_clone().unwrap()).unwrap();
            let mut far = dial_loopback(origin).await;
            let relaying =
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
            wires.send(Wire { socket, relaying: relaying.abort_handle() }).unwrap();
        }
    });
    receiver
}

/// With `is_acknowledged`, something on the way still speaks TCP, as a VPN's own stack does.
async fn a_pooled_connection_dies(lab: &Lab, cell: &Cell, port: u16, http: Http, is_acknowledged: bool) {
    let origin = lab.https_with(port + 500, &[http], async |_| Response::new(full("ok"))).await;
    let (mut wires, url) = (relay(lab, port, port + 500).await, format!("https://api.test:{port}"));
    let mut client = cell.connect(&url, Http::V1).await;
    let mut dead = Vec::new();
    let mut kill = async || {
        let wire = wires.recv().await.unwrap();
        if is_acknowledged {
            wire.relaying.abort()
        } else {
            deafen(&wire.socket)
        }
        dead.push(wire);
    };

    assert_eq!(client.fetch(&format!("GET {url}/first")).await.verdict(), "200");
    kill().await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(cell.fetch(&format!("POST {url}/from-a-new-client")).await.verdict(), "200");
    kill().await;
    assert_eq!(client.fetch(&format!("GET {url}/resent")).await.verdict(), "200");
    kill().await;
    assert!(client.begin(request(&format!("POST {url}/lost"), &[], "")).await.is_err());
    assert_eq!(cell.fetch(&format!("GET {url}/after")).await.verdict(), "200");

    assert_eq!(origin.lines(), ["GET /first", "POST /from-a-new-client", "GET /resent", "GET /after"]);
}

async fn an_origin_vanishes_in_a_response(lab: &Lab, cell: &Cell, port: u16) {
    let (listener, tls) = (lab.listen(port).await, lab.tls(&[]));
    let mut client = cell.tls(&format!("api.test:{port}"), "api.test", &[]).await.unwrap();
    client.write_all(format!("GET / HTTP/1.1\r\nHost: api.test:{port}\r\n\r\n").as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    read_head(&mut origin).await;
    origin.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf").await.unwrap();
    read_head(&mut client).await;
    deafen(origin.get_ref().0);

    let (body, ending) = read_rest(&mut client).await;
    assert!(body == "half" && ending.is_err(), "{body}");
}

async fn a_relayed_origin_vanishes(lab: &Lab, cell: &Cell, port: u16, is_written_to: bool) {
    let listener = lab.listen(port).await;
    let mut client = cell.tcp(&format!("db.test:{port}")).unwrap();
    client.write_all(b"\0").await.unwrap();
    let mut origin = listener.accept().await.unwrap().0;
    origin.read_u8().await.unwrap();
    deafen(&origin);
    if is_written_to {
        client.write_all(b"a query").await.unwrap();
    }
    assert_eq!(read_rest(&mut client).await.1, Err(std::io::ErrorKind::ConnectionReset));
}

/// The origin is busy: it reads nothing, so that it answers no ping either.
async fn a_response_is_quiet(lab: &Lab, cell: &Cell, port: u16) {
    let (listener, tls) = (lab.listen(port).await, lab.tls(&["h2"]));
    tokio::spawn(async move {
        let mut server = h2::server::handshake(accept_tls(&listener, &tls).await).await.unwrap();
        let (_, mut respond) = server.accept().await.unwrap().unwrap();
        sleep(QUIET).await;
        let mut body = respond.send_response(Response::new(()), false).unwrap();
        body.send_data(Bytes::from("late"), true).unwrap();
        server.accept().await;
    });
    assert_eq!(cell.fetch(&format!("POST https://api.test:{port}/")).await.text(), "late");
}

async fn a_pooled_origin_thinks(lab: &Lab, cell: &Cell, port: u16) {
    let thinks = async |request: http::Request<_>| {
        if request.uri().path() == "/hard" {
            sleep(QUIET).await;
        }
        Response::new(full("ok"))
    };
    let origin = lab.https_with(port, &[Http::V2], thinks).await;
    for path in ["easy", "hard", "easy"] {
        assert_eq!(cell.fetch(&format!("GET https://api.test:{port}/{path}")).await.verdict(), "200");
    }
    assert_eq!((origin.seen().len(), origin.connections()), (3, 1));
}

async fn an_origin_pauses_its_reading(lab: &Lab, cell: &Cell, port: u16) {
    let listener = lab.listen(port).await;
    let mut client = cell.tcp(&format!("db.test:{port}")).unwrap();
    let sending =
        tokio::spawn(async move { client.write_all(&vec![0; LARGE]).await.and(client.shutdown().await) });
    let mut origin = listener.accept().await.unwrap().0;
    sleep(QUIET).await;
    assert_eq!(tokio::io::copy(&mut origin, &mut tokio::io::sink()).await.unwrap(), LARGE as u64);
    sending.await.unwrap().unwrap();
}

async fn a_dead_origin_is_found_and_a_quiet_one_is_kept(lab: Lab) {
    let cell = lab.start(&policy());
    tokio::join!(
        a_pooled_connection_dies(&lab, &cell, 1001, Http::V1, false),
        a_pooled_connection_dies(&lab, &cell, 1002, Http::V2, false),
        a_pooled_connection_dies(&lab, &cell, 1003, Http::V2, true),
        an_origin_vanishes_in_a_response(&lab, &cell, 1004),
        a_response_is_quiet(&lab, &cell, 1005),
        a_pooled_origin_thinks(&lab, &cell, 1006),
        a_relayed_origin_vanishes(&lab, &cell, 2001, false),
        a_relayed_origin_vanishes(&lab, &cell, 2002, true),
        an_origin_pauses_its_reading(&lab, &cell, 2003),
    );
}

async fn a_guest_that_vanishes_is_forgotten_and_one_that_pauses_is_kept(lab: Lab) {
    let (listener, large) = (lab.listen(2000).await, Arc::new(vec![b'x'; LARGE]));
    let _origin = lab.http_with(1000, move |_| std::future::ready(Response::new(full(large.to_vec())))).await;
    lab.policy(&allow("programs = ['*']\nhosts = ['api.test']\nports = [1000, 2000]"));
    let _gateway = Gateway::start(&lab, &[]);
    order(&lab, "attach vm --policy policy.toml --listen 127.0.0.1:3128").await.ok();
    let tunnel = async |port: u16| {
        let mut stream = dial_loopback(3128).await;
        let connect = format!("CONNECT api.test:{port} HTTP/1.1\r\nHost: api.test:{port}\r\n\r\n");
        stream.write_all(connect.as_bytes()).await.unwrap();
        read_head(&mut stream).await;
        stream
    };

    let mut vanished = Vec::new();
    for is_written_to in [false, true] {
        let mut guest = tunnel(2000).await;
        guest.write_all(b"\0").await.unwrap();
        let mut origin = listener.accept().await.unwrap().0;
        origin.read_u8().await.unwrap();
        deafen(&guest);
        if is_written_to {
            origin.write_all(b"news").await.unwrap();
        }
        vanished.push((guest, origin));
    }
    let mut downloading = tunnel(1000).await;
    deafen(&downloading);
    downloading.write_all(b"GET / HTTP/1.1\r\nHost: api.test:1000\r\n\r\n").await.unwrap();
    let mut pausing = cellgate_lab::Connection::over(tunnel(1000).await, Http::V1).await;
    let response = pausing.begin(request("GET http://api.test:1000/", &[], "")).await.unwrap();
    sleep(QUIET).await;

    for (_, origin) in &mut vanished {
        assert_eq!(read_rest(origin).await.1, Err(std::io::ErrorKind::ConnectionReset));
    }
    assert_eq!(Answer::read(response).await.unwrap().body.len(), LARGE);
    until(&lab, "status --json", |cells| cells.to_string().contains("\"connections\":1")).await;
}

cellgate_lab::tests![
    a_dead_origin_is_found_and_a_quiet_one_is_kept,
    a_guest_that_vanishes_is_forgotten_and_one_that_pauses_is_kept,
];
