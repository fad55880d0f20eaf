//! The private-address guard. Nothing here opens a socket.

use cellgate_policy_lang::{Action, Attempt, Decision};

use crate::support::{assert_decides, attempt, rules};

const REFUSED: &str = "
    0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.255
    169.254.0.0 169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.0 192.0.0.8 192.0.0.11 192.0.0.170 192.0.2.1
    192.88.99.2 192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.1
    239.255.255.255 240.0.0.0 255.255.255.255
    :: ::1 ::8.8.8.8 ::ffff:127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b::169.254.169.254 64:ff9b:1::1
    100::1 100:0:0:1::1 2001::1 2001:1::4 2001:2::1 2001:10::1 2001:1ff::1 2001:db8::1 2002:808:808::1 3fff::1
    3fff:fff::1 5f00::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1 ff0e::1";

const REACHABLE: &str = "
    1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255
    169.255.0.0 172.15.255.255 172.32.0.0 192.0.0.9 192.0.0.10 192.0.1.0 192.31.196.1 192.52.193.1 192.169.0.0
    192.175.48.1 198.17.255.255 198.20.0.0 223.255.255.255
    ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2001:1::1 2001:1::2 2001:1::3 2001:3::1 2001:4:112::1 2001:20::1 2001:30::1
    2001:200::1 2606:4700::1 2620:4f:8000::1 3fff:1000::1";

#[test]
fn only_globally_reachable_addresses_are_admitted() {
    let policy = rules(&["allow programs = '*', hosts = 'a.test'"]);
    for (addresses, expected) in [(REFUSED, "private_address"), (REACHABLE, "allow")] {
        for ip in addresses.split_whitespace() {
            assert_decides(&policy, &[(&format!("curl a.test:443 @{ip}"), expected)]);
        }
    }
}

#[test]
fn the_machines_own_public_address_is_private_and_what_is_admitted_is_what_is_dialled() {
    let policy = rules(&["allow programs = '*', hosts = 'a.test'"]);
    let Attempt { caller, target, .. } = attempt(&policy, "curl a.test:443");
    let Decision::Allow(permit) = policy.decide(&caller, target.origin(), Action::Connect) else { panic!() };
    let mapped = "::ffff:8.8.8.8".parse().unwrap();
    let denial = permit.terms().admit(mapped, true).unwrap_err();
    assert!(
        denial.to_string().contains(r#"addresses = ["8.8.8.8"]"#) && !denial.explanation().contains("8.8")
    );
    assert_eq!(permit.terms().admit(mapped, false).unwrap().socket_addr().to_string(), "8.8.8.8:443");
}

#[test]
fn a_rule_opens_only_the_addresses_that_it_lists() {
    let policy = rules(&[
        "allow programs = '*', hosts = 'lan.test', addresses = '10.0.0.0/8'",
        "allow programs = '*', hosts = ['192.168.1.0/24', '0.0.0.0/0', 'a.test']",
        "allow programs = '*', hosts = 'host.cellgate.internal', ports = 11434",
        "deny programs = '*', hosts = ['10.9.0.0/16', '8.8.4.4']",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl lan.test:443 @10.1.2.3", "allow"),
            ("curl lan.test:443 @::ffff:10.1.2.3", "allow"),
            ("curl lan.test:443 @127.0.0.1", "private_address"),
            ("curl lan.test:443 @10.9.0.1", "denied_by_rule"),
            ("curl a.test:443 @64:ff9b::8.8.4.4", "denied_by_rule"),
            ("curl a.test:443 @192.168.1.5", "private_address"),
            ("curl 192.168.1.5:443", "allow"),
            ("curl 8.8.8.8:443", "allow"),
            ("curl 169.254.169.254:443", "private_address"),
            ("curl host.cellgate.internal:11434 @127.0.0.1", "allow"),
            ("curl host.cellgate.internal:22 @127.0.0.1", "port_not_allowed"),
        ],
    );
}

#[test]
fn a_secret_cannot_borrow_another_rules_addresses() {
    let policy = rules(&[
        "allow programs = '*', hosts = 'a.test', addresses = '10.0.0.0/8'",
        "allow programs = '*', hosts = 'a.test', paths = ['/key', '/both'], secret = 'key'",
        "allow programs = '*', hosts = 'a.test', paths = ['/extra', '/both'], secret = 'extra', addresses = '10.0.0.0/8'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl https://a.test/ @10.0.0.1", "allow"),
            ("curl https://a.test/extra @10.0.0.1", "allow+extra"),
            ("curl https://a.test/key @10.0.0.1", "private_address"),
            ("curl https://a.test/both @10.0.0.1", "private_address"),
            ("curl a.test:443 @10.0.0.1", "allow"),
            ("curl a.test:443 @127.0.0.1", "private_address"),
        ],
    );
}
