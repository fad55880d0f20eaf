//! The messages of PostgreSQL, MySQL and Redis. A login has the rule's user alone, and a reply keeps its bytes.

#![no_main]

#[path = "../../proxy/src/protocol/redis/commands.rs"]
mod commands;
#[path = "../../proxy/src/database/framing.rs"]
mod database;
#[path = "../../proxy/src/protocol/mysql/wire.rs"]
mod mysql;
#[path = "../../proxy/src/protocol/postgres/wire.rs"]
mod postgres;
#[path = "../../proxy/src/protocol/redis/replies.rs"]
mod replies;

use bytes::BytesMut;
use database::{Account, Commands, Replies, Scrubbed};

/// All that the parsers need of the checkpoint.
mod checkpoint {
    #[derive(Debug)]
    pub(crate) struct Fault;

    impl Fault {
        pub(crate) fn new(_: cellgate_policy_lang::Reason, _: impl Into<String>) -> Self {
            Self
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(postgres::Opening::Startup(asked)) = postgres::Opening::read(&[b"\0\x03\0\0user\0", input].concat()) {
        let Ok(postgres::Opening::Startup(sent)) = postgres::Opening::read(&asked.as_user("app")[4..]) else { panic!() };
        assert_eq!((&*sent.user, sent.database), (&b"app"[..], asked.database));
    }
    let (first, second) = input.split_at(input.len().min(80));
    if let Some(greeting) = mysql::Greeting::read(first) {
        assert_eq!(mysql::Greeting::read(&greeting.to_bytes()).as_ref(), Some(&greeting));
        if let Ok(asked) = mysql::Response::read(second, &greeting) {
            let sent = mysql::Response::read(&asked.as_user(false, "app", mysql::NATIVE, b"proof"), &greeting).unwrap();
            assert_eq!((&*sent.user, sent.database), (&b"app"[..], asked.database));
        }
    }

    let markers = commands::Markers::new(u64::MAX / 7);
    let account = Account { user: "app".into(), placeholder: "p".into(), replaces_others: false };
    let redis = || commands::Reader::new(account.clone(), markers.clone(), None);
    assert_eq!(sent(redis(), input.chunks(1)), sent(redis(), [input].into_iter()));
    let mysql = || mysql::Packets::new(String::new());
    assert_eq!(sent(mysql(), input.chunks(1)), sent(mysql(), [input].into_iter()));

    keeps_its_bytes(postgres::replies(), input);
    keeps_its_bytes(mysql::replies(), input);
    if memchr::memmem::find(input, b"cellgate-").is_none() {
        keeps_its_bytes(replies::Reader::new(markers), input);
    }
});

/// What reaches the server, each database that is opened, and whether it ends in a refusal.
fn sent<'a>(mut commands: impl Commands, pieces: impl Iterator<Item = &'a [u8]>) -> (BytesMut, Vec<String>, bool) {
    let (mut input, mut out, mut databases) = (BytesMut::new(), BytesMut::new(), Vec::new());
    for piece in pieces {
        input.extend_from_slice(piece);
        while let Some(scanned) = commands.scan(&mut input, &mut out).transpose() {
            let Ok(database) = scanned else { return (out, databases, true) };
            databases.push(database);
        }
    }
    (out, databases, false)
}

fn keeps_its_bytes(mut replies: impl Replies, input: &[u8]) {
    let ((whole, pieces), mut unread, mut out) = (cellgate_fuzz::in_pieces(input), BytesMut::new(), Scrubbed::new(None));
    for piece in pieces {
        unread.extend_from_slice(&piece);
        replies.scan(&mut unread, &mut out);
    }
    assert_eq!([&out.bytes[..], &unread].concat(), whole);
}
