//! Flows that are relayed untouched.

use std::io::ErrorKind::ConnectionReset;
use std::time::Duration;

use cellgate_lab::{Lab, allow, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{accept_tls, client_hello, read_rest, read_until};

const RULE: &str = "hosts = ['db.test']\nports = [5000]";

async fn tls_is_the_origins_own(lab: Lab) {
    let (listener, tls) = (lab.listen(5000).await, lab.tls(&["postgresql"]));
    let cell = lab.start(&allow(RULE));

    let (client, server) =
        tokio::join!(cell.tls("db.test:5000", "db.test", &["postgresql"]), accept_tls(&listener, &tls));

    let of_client = client.unwrap().get_ref().1.export_keying_material([0; 16], b"test", None).unwrap();
    assert_eq!(server.get_ref().1.export_keying_material([0; 16], b"test", None).unwrap(), of_client);
}

async fn a_server_may_speak_first_and_a_late_wrong_name_still_gets_nowhere(lab: Lab) {
    let listener = lab.listen(5000).await;
    let cell = lab.start(&allow(RULE));

    for (name, arrives) in [("db.test", true), ("other.test", false)] {
        let mut client = cell.tcp("db.test:5000").unwrap();
        let mut server = listener.accept().await.unwrap().0;
        server.write_all(b"220 ready\r\n").await.unwrap();
        assert_eq!(read_until(&mut client, "\n").await, "220 ready\r\n");

        let hello = client_hello(&cell, name);
        tokio::time::sleep(Duration::from_millis(1500)).await;
        for piece in [&hello[..1], &hello[1..4], &hello[4..200], &hello[200..]] {
            client.write_all(piece).await.unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        client.shutdown().await.unwrap();

        let mut received = Vec::new();
        assert_eq!(server.read_to_end(&mut received).await.is_ok(), arrives);
        assert_eq!(received, if arrives { hello } else { Vec::new() });
    }
    until("the cut is on record", || lab.decisions().last().unwrap() == "deny db.test:5000 host_mismatch")
        .await;
}

async fn each_direction_ends_by_itself_and_arrives_whole(lab: Lab) {
    let listener = lab.listen(5000).await;
    let cell = lab.start(&allow(RULE));
    let sent: Vec<u8> =
        (0..8_000_000_u32).map(|index| index.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect();
    let mut client = cell.tcp("db.test:5000").unwrap();

    let answers_after_the_end = async {
        let (mut server, mut all) = (listener.accept().await.unwrap().0, Vec::new());
        server.read_to_end(&mut all).await.unwrap();
        server.write_all(&all).await.unwrap();
    };
    let mut received = Vec::new();
    let sends_then_reads = async {
        client.write_all(&sent).await.unwrap();
        client.shutdown().await.unwrap();
        client.read_to_end(&mut received).await.unwrap();
    };
    tokio::join!(answers_after_the_end, sends_then_reads);
    cell.finish();

    assert!(received == sent);
    let outcome = lab.log().into_iter().find(|record| record["event"] == "outcome").unwrap();
    assert_eq!([&outcome["bytes_out"], &outcome["bytes_in"]], [sent.len(), sent.len()]);
    assert_eq!((outcome["address"].as_str(), outcome.get("broken")), (Some("127.0.0.1"), None));
}

async fn a_clients_reset_reaches_the_origin_as_one(lab: Lab) {
    let listener = lab.listen(5000).await;
    let cell = lab.start(&allow(RULE));
    let mut client = cell.tcp("db.test:5000").unwrap();
    let mut server = listener.accept().await.unwrap().0;
    client.write_all(b"\0half\n").await.unwrap();
    read_until(&mut server, "\n").await;

    client.set_zero_linger().unwrap();
    drop(client);

    assert_eq!(read_rest(&mut server).await, (String::new(), Err(ConnectionReset)));
}

async fn what_is_sent_just_before_exit_is_settled(lab: Lab) {
    let listener = lab.listen(5000).await;
    let cell = lab.start(&allow(RULE));
    let server = tokio::spawn(async move { read_rest(&mut listener.accept().await.unwrap().0).await });

    for address in ["db.test:5000", "db.test:5001"] {
        cell.tcp(address).unwrap().write_all(b"\0last words").await.unwrap();
    }
    cell.finish();

    assert_eq!(server.await.unwrap(), ("\0last words".to_owned(), Ok(())));
    let mut decisions = lab.decisions();
    decisions.sort();
    assert_eq!(decisions, ["allow db.test:5000", "deny db.test:5001 port_not_allowed"]);
    assert_eq!(lab.log().last().unwrap()["event"], "stop");
}

async fn a_rule_opens_one_port_of_the_hosts_loopback(lab: Lab) {
    let (model, database) = (lab.http(11434).await, lab.http(5432).await);
    let named = "[[allow]]\nprograms = ['client']\nhosts = ['host.cellgate.internal']\nports = [11434]\n";
    let cell = lab.start(&(allow("hosts = ['**']\nports = [5432]") + named));

    assert_eq!(cell.fetch("GET http://host.cellgate.internal:11434/").await.text(), "ok");
    assert_eq!(cell.fetch("GET http://host.cellgate.internal:5432/").await.status, 403);
    assert_eq!((model.connections(), database.connections()), (1, 0));
}

async fn a_name_only_in_the_hosts_file_is_matched_by_name(lab: Lab) {
    lab.write("etc/hosts", "127.0.0.1 localhost\n127.0.0.7 missing.test\n");
    lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['missing.test']"));

    assert_eq!(cell.fetch("GET https://missing.test/").await.text(), "ok");
    cell.finish();

    assert_eq!(lab.decisions(), ["allow missing.test:443"]);
    assert!(lab.log().iter().any(|record| record["address"] == "127.0.0.7"));
}

async fn names_can_be_given_addresses_from_another_pool(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&(allow("hosts = ['api.test']") + "[cell]\naddress_pool = '100.96.0.0/16'"));

    assert!(cell.resolve("api.test").unwrap().to_string().starts_with("100.96."));
    assert_eq!(cell.fetch("GET https://api.test/").await.text(), "ok");
}

async fn dns_is_also_answered_over_tcp_at_any_resolvers_address(lab: Lab) {
    let cell = lab.start("");
    let std::net::IpAddr::V4(address) = cell.resolve("api.test").unwrap() else { panic!() };
    let query = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03api\x04test\0\0\x01\0\x01";

    for resolver in ["198.18.0.1:53", "192.0.2.53:53", "[2001:db8::53]:53"] {
        let mut stream = cell.tcp(resolver).unwrap();
        stream.write_all(&[b"\0\x1a".as_slice(), query].concat()).await.unwrap();
        let mut over_tcp = vec![0; stream.read_u16().await.unwrap().into()];
        stream.read_exact(&mut over_tcp).await.unwrap();
        let (socket, mut over_udp) = (cell.udp(resolver), [0; 512]);
        socket.send(query).unwrap();
        let length = socket.recv(&mut over_udp).unwrap();

        assert!(over_tcp.ends_with(&address.octets()) && over_tcp == over_udp[..length], "{resolver}");
    }
    assert_eq!(lab.names_asked(), [""; 0]);
}

cellgate_lab::tests![
    tls_is_the_origins_own,
    a_server_may_speak_first_and_a_late_wrong_name_still_gets_nowhere,
    each_direction_ends_by_itself_and_arrives_whole,
    a_clients_reset_reaches_the_origin_as_one,
    what_is_sent_just_before_exit_is_settled,
    a_rule_opens_one_port_of_the_hosts_loopback,
    a_name_only_in_the_hosts_file_is_matched_by_name,
    names_can_be_given_addresses_from_another_pool,
    dns_is_also_answered_over_tcp_at_any_resolvers_address,
];
