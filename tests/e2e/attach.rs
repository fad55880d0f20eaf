//! `attach --netns` and `attach --interface`, with the lab's agent as the guest.
//!
//! ```text
//!  guest 10.77.N.2 ── eth0 ═══ vethN ── 10.77.N.1, in the lab's namespace, with `serve` and the origins
//! ```

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use cellgate_lab::{Cell, Connection, Http, KEY, Lab, Net, Owner, allow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::gateway::{Gateway, STATE, allow_any, order, records};

pub(crate) const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
pub(crate) const API: &str = "GET https://api.test/";

pub(crate) async fn attach(lab: &Lab, name: &str, policy: &str, flags: &str) -> String {
    std::fs::rename(lab.policy(policy), lab.path(&format!("work/{name}.toml"))).unwrap();
    let attached = order(lab, &format!("attach {name} --policy {name}.toml {flags}")).await;
    assert_eq!(attached.code, Some(0), "{attached:?}");
    lab.write(&format!("home/{name}.pem"), order(lab, &format!("ca {name}")).await.ok());
    attached.stderr
}

pub(crate) async fn refusal(lab: &Lab, flags: &str) -> String {
    lab.policy("");
    let refused = order(lab, &format!("attach refused --policy policy.toml {flags}")).await;
    assert!(matches!(refused.code, Some(5 | 7)), "{refused:?}");
    assert!(!lab.path(&format!("{STATE}/cells/refused.json")).exists());
    refused.stderr
}

fn denials(lab: &Lab, cell: &str) -> Vec<String> {
    let denied = records(lab, cell).into_iter().filter(|record| record["decision"] == "deny");
    denied.map(|record| format!("{}:{}", record["host"].as_str().unwrap(), record["port"])).collect()
}

/// A guest at 10.77.`subnet`.`host`, behind a veth named after it.
fn plug_in(lab: &Lab, name: &str, subnet: u8, host: u8, search: &str) -> Cell {
    let guest = lab.guest(name, &format!("nameserver 10.77.{subnet}.1\n{search}"));
    Net::of_lab().add_veth(name, guest.pid());
    let inside = Net::of(guest.pid());
    inside.add_address("eth0", Ipv4Addr::new(10, 77, subnet, host));
    inside.route_through(Ipv4Addr::new(10, 77, subnet, 1));
    guest
}

pub(crate) fn routed_guest(lab: &Lab, name: &str, subnet: u8) -> Cell {
    let guest = plug_in(lab, name, subnet, 2, "");
    Net::of_lab().add_address(name, Ipv4Addr::new(10, 77, subnet, 1));
    guest
}

async fn plain_verdict(guest: &Cell, address: &str) -> String {
    let mut connection = Connection::over(guest.tcp(address).unwrap(), Http::V1).await;
    connection.fetch(&format!("GET http://{address}/")).await.verdict()
}

async fn a_users_own_namespace_is_wired_without_privilege_and_left_as_it_was(lab: Lab) {
    let (api, _gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let guest = lab.guest("one", "nameserver 127.0.0.53\n");
    let inside = Net::of(guest.pid());
    inside.raise_loopback();
    let before = inside.settings();

    let policy = allow_any(WITH_KEY) + &allow("name = 'by-program'\nhosts = ['other.test']");
    let policy = policy + "[cell]\nexec = ['sh']\naddress_pool = '198.19.0.0/16'\nwrite = []";
    let warnings = attach(&lab, "one", &policy, &format!("--netns /proc/{}/ns/net", guest.pid())).await;

    assert!(warnings.contains("`by-program` can never match"), "{warnings}");
    assert!(
        warnings.contains("only `cellgate run` applies these keys of [cell]: exec, write."),
        "{warnings}"
    );
    assert_eq!(guest.fetch(API).await.verdict(), "200");
    assert_eq!(guest.fetch("GET https://other.test/").await.verdict(), "403 program_unknown");
    assert_eq!(guest.udp("api.test:443").send(b"x").unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_ne!(inside.settings(), before);

    order(&lab, "detach one").await.ok();
    assert_eq!(inside.settings(), before);
    assert!(guest.tcp("api.test:443").is_err());
    assert_eq!((api.connections(), api.seen()[0].header("authorization")), (1, format!("Bearer {KEY}")));
    assert_eq!(denials(&lab, "one"), ["other.test:443", "api.test:443"]);
}

async fn a_namespace_is_closed_while_the_gateway_is_dead_and_comes_back_with_it(lab: Lab) {
    let (api, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let guest = lab.guest("one", "nameserver 10.0.0.1\n");
    let flags = format!("--netns /proc/{}/ns/net", guest.pid());
    attach(&lab, "one", &allow_any(WITH_KEY), &flags).await;
    assert_eq!(guest.fetch(API).await.verdict(), "200");
    let (address, wired) = (guest.resolve("api.test").unwrap(), Net::of(guest.pid()).settings());

    drop(gateway);
    assert_eq!(guest.tcp(&format!("{address}:443")).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    let gateway = Gateway::start(&lab, &[]);
    assert_eq!(guest.fetch(API).await.verdict(), "200", "{}", gateway.notices);
    assert_eq!((api.seen().len(), Net::of(guest.pid()).settings()), (2, wired));

    guest.finish();
    drop(gateway);
    let gateway = Gateway::start(&lab, &[]);
    assert!(gateway.notices.contains("cell one has ended"), "{}", gateway.notices);
    order(&lab, "detach one").await.ok();
}

async fn a_namespace_with_another_way_out_is_refused(lab: Lab) {
    let (api, _gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let (linked, alone) = (plug_in(&lab, "linked", 1, 2, ""), lab.guest("alone", ""));
    let netns = |guest: &Cell| format!("--netns /proc/{}/ns/net", guest.pid());
    let before = Net::of(linked.pid()).settings();
    attach(&lab, "alone", &allow_any(WITH_KEY), &netns(&alone)).await;

    for (flags, why) in [
        (netns(&linked), "another way out, through eth0"),
        (netns(&alone), "already a cell's"),
        (format!("--netns /proc/{}/ns/mnt", alone.pid()), "not a network namespace"),
        ("--netns /proc/self/ns/net".into(), "the gateway's own"),
        ("--netns policy.toml".into(), "not a network namespace"),
        ("--netns absent".into(), "cannot open"),
    ] {
        let said = refusal(&lab, &flags).await;
        assert!(said.contains(why), "{flags}: {said}");
    }
    assert_eq!(Net::of(linked.pid()).settings(), before);
    assert_eq!((alone.fetch(API).await.verdict().as_str(), api.connections()), ("200", 1));
}

async fn each_interface_has_its_own_policy_and_reaches_nothing_else(mut lab: Lab) {
    lab.owner = Owner::Root;
    let (api, service, _gateway) = (lab.https(443).await, lab.http(8080).await, Gateway::start(&lab, &[]));
    let (one, two) = (routed_guest(&lab, "one", 1), routed_guest(&lab, "two", 2));
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let neighbour = Net::of(two.pid()).within(|| TcpListener::bind("0.0.0.0:2222").unwrap());
    assert_eq!(plain_verdict(&one, "10.77.1.1:8080").await, "200");
    one.tcp("10.77.2.2:2222").and_then(|_| neighbour.accept()).unwrap();
    let before = Net::of_lab().settings();

    attach(&lab, "one", &allow_any(WITH_KEY), "--interface one").await;
    assert_eq!(plain_verdict(&one, "10.77.1.1:8080").await, "403 host_not_allowed");
    assert_eq!(plain_verdict(&one, "10.77.2.2:2222").await, "403 host_not_allowed");
    attach(&lab, "two", &allow_any("hosts = ['other.test']\ninspect = true"), "--interface two").await;

    assert_eq!(one.fetch(API).await.verdict(), "200");
    assert_eq!(two.fetch(API).await.verdict(), "403 host_not_allowed");
    assert_eq!(two.fetch("GET https://other.test/").await.verdict(), "200");
    let datagrams = two.udp("10.77.2.1:123");
    let answer = datagrams.send(b"x").and_then(|_| datagrams.recv(&mut [0]));
    assert_eq!(answer.unwrap_err().kind(), ErrorKind::ConnectionRefused);

    #[expect(clippy::disallowed_methods, reason = "the test is the host")]
    let from_host = |address| TcpStream::connect(address);
    assert!(from_host("10.77.1.1:1").is_err(), "the host's programs cannot pass for a guest");
    from_host("10.77.2.2:2222").unwrap();
    assert_eq!(neighbour.accept().unwrap().1.ip().to_string(), "10.77.2.1");

    order(&lab, "detach one").await.ok();
    assert_eq!(two.fetch("GET https://other.test/").await.verdict(), "200");
    order(&lab, "detach two").await.ok();
    assert_eq!(Net::of_lab().settings(), before);
    let keys: Vec<String> = api.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!((keys, service.connections()), (vec![format!("Bearer {KEY}"), "".into(), "".into()], 1));
    assert_eq!(denials(&lab, "one"), ["10.77.1.1:8080", "10.77.2.2:2222"]);
    assert_eq!(denials(&lab, "two"), ["api.test:443", "10.77.2.1:123"]);
}

async fn an_interface_is_closed_while_the_gateway_is_dead_and_comes_back_with_it(mut lab: Lab) {
    lab.owner = Owner::Root;
    let (_api, service, gateway) = (lab.https(443).await, lab.http(8080).await, Gateway::start(&lab, &[]));
    let (guest, outsider) = (routed_guest(&lab, "one", 1), routed_guest(&lab, "outsider", 2));
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let _outside = Net::of(outsider.pid()).within(|| TcpListener::bind("0.0.0.0:2222").unwrap());
    attach(&lab, "one", &allow_any(WITH_KEY), "--interface one").await;
    assert_eq!(guest.fetch(API).await.verdict(), "200");

    drop(gateway);
    for address in ["10.77.1.1:8080", "10.77.2.2:2222"] {
        assert_eq!(guest.tcp(address).unwrap_err().kind(), ErrorKind::ConnectionRefused, "{address}");
    }
    assert_eq!(service.connections(), 0);

    let gateway = Gateway::start(&lab, &[]);
    assert_eq!(guest.fetch(API).await.verdict(), "200", "{}", gateway.notices);
    order(&lab, "detach one").await.ok();
    assert_eq!(plain_verdict(&guest, "10.77.1.1:8080").await, "200");
    guest.tcp("10.77.2.2:2222").unwrap();
}

async fn the_guests_of_a_bridge_are_one_cell_whatever_domains_they_search(mut lab: Lab) {
    lab.owner = Owner::Root;
    let (api, _gateway, host) = (lab.https(443).await, Gateway::start(&lab, &[]), Net::of_lab());
    host.add_bridge("cells");
    host.add_address("cells", Ipv4Addr::new(10, 77, 1, 1));
    let guests = [("one", 2), ("two", 3)].map(|(name, address)| {
        let guest = plug_in(&lab, name, 1, address, "search corp.test\noptions ndots:5\n");
        host.join(name, "cells");
        guest
    });
    let policy = allow_any(WITH_KEY) + &allow_any("hosts = ['wiki.corp.test']");
    attach(&lab, "one", &policy, "--interface cells --search-domain corp.test").await;
    std::fs::copy(lab.path("home/one.pem"), lab.path("home/two.pem")).unwrap();

    for guest in &guests {
        assert_eq!(guest.fetch(API).await.verdict(), "200");
        assert_eq!(guest.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
        assert_eq!(guest.resolve("wiki").unwrap(), guest.resolve("wiki.corp.test.").unwrap());
    }
    assert_eq!((api.seen().len(), denials(&lab, "one")), (2, vec!["other.test:443".to_owned(); 2]));
}

async fn an_interface_that_cannot_be_closed_is_refused(mut lab: Lab) {
    let host = Net::of_lab();
    let _guests = [("good", 1), ("uplink", 2)].map(|(name, subnet)| routed_guest(&lab, name, subnet));
    let _port = plug_in(&lab, "port", 3, 2, "");
    host.route_through(Ipv4Addr::new(10, 77, 2, 2));
    host.add_bridge("bare");
    host.join("port", "bare");
    let unprivileged = Gateway::start(&lab, &[]);
    assert!(refusal(&lab, "--interface good").await.contains("CAP_NET_ADMIN"));
    drop(unprivileged);

    lab.owner = Owner::Root;
    let _gateway = Gateway::start(&lab, &[]);
    attach(&lab, "good", "", "--interface good").await;
    let wired = host.settings();
    for (name, why) in [
        ("good", "already a cell's"),
        ("absent", "there is no interface"),
        ("lo", "not a tap, a veth or a bridge"),
        ("uplink", "default route"),
        ("port", "Attach bare instead"),
        ("bare", "no IPv4 address"),
    ] {
        let said = refusal(&lab, &format!("--interface {name}")).await;
        assert!(said.contains(why), "{name}: {said}");
    }
    assert_eq!(host.settings(), wired);
}

async fn a_new_interface_with_the_old_name_and_index_is_closed_and_is_not_the_old_cell(mut lab: Lab) {
    lab.owner = Owner::Root;
    let (plain, mut gateway) = (lab.http(8080).await, Gateway::start(&lab, &[]));
    let policy = allow_any("hosts = ['127.0.0.1', '10.77.1.1']\nports = [8080]\naddresses = ['10.77.1.1']")
        .replacen("addresses = ['127.0.0.0/8', '::1/128']\n", "", 1);
    let (mut guest, before) = (routed_guest(&lab, "tap", 1), Net::of_lab().settings());

    for (served, is_restarted) in [(1, false), (2, true)] {
        attach(&lab, "old", &policy, "--interface tap").await;
        assert_eq!(plain_verdict(&guest, "10.77.1.1:8080").await, "200");
        let newcomer = lab.guest("new", "");
        let running = (!is_restarted).then_some(gateway);
        Net::of_lab().replace_veth("tap", newcomer.pid());
        Net::of_lab().add_address("tap", Ipv4Addr::new(10, 77, 1, 1));
        Net::of(newcomer.pid()).add_address("eth0", Ipv4Addr::new(10, 77, 1, 2));
        Net::of(newcomer.pid()).route_through(Ipv4Addr::new(10, 77, 1, 1));
        gateway = running.unwrap_or_else(|| Gateway::start(&lab, &[]));
        guest = newcomer;

        if let Ok(mut early) = guest.tcp("10.77.1.1:8080") {
            early.write_all(b"GET / HTTP/1.1\r\nHost: 10.77.1.1:8080\r\n\r\n").await.unwrap_or_default();
            assert!(early.read_u8().await.is_err());
        }
        assert!(order(&lab, "reload old").await.stderr.contains("cell old has ended"));
        assert!(guest.tcp("10.77.1.1:8080").is_err());
        assert_eq!(plain.seen().len(), served);
    }
    order(&lab, "detach old").await.ok();
    assert_eq!(Net::of_lab().settings().split_once(']').unwrap().1, before.split_once(']').unwrap().1);
    assert_eq!(plain_verdict(&guest, "10.77.1.1:8080").await, "200");
}

cellgate_lab::tests![
    a_new_interface_with_the_old_name_and_index_is_closed_and_is_not_the_old_cell,
    a_users_own_namespace_is_wired_without_privilege_and_left_as_it_was,
    a_namespace_is_closed_while_the_gateway_is_dead_and_comes_back_with_it,
    a_namespace_with_another_way_out_is_refused,
    each_interface_has_its_own_policy_and_reaches_nothing_else,
    an_interface_is_closed_while_the_gateway_is_dead_and_comes_back_with_it,
    the_guests_of_a_bridge_are_one_cell_whatever_domains_they_search,
    an_interface_that_cannot_be_closed_is_refused,
];
