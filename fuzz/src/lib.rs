//! What several targets need.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use cellgate_policy_lang::Policy;
use cellgate_vault_adapter::{Injector, Scrubber, Surroundings, Vault};
use tokio::runtime::{Builder, Runtime};

pub const KEY: &str = "sk-fuzz-7f3a9c1e/real+key";

/// A host for each way to add a secret.
pub const SLOTS: [(&str, &str); 5] = [
    ("api.test", "inject = 'bearer'"),
    ("basic.test", "inject = { basic = 'user' }"),
    ("query.test", "inject = { query = 'key' }"),
    ("path.test", "inject = { path = '/v1/{secret}' }"),
    ("aws.test", "sigv4 = { access_key_id = 'file:key' }"),
];

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());

pub static OWNER: LazyLock<(Arc<Policy>, Injector)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("key"), KEY).unwrap();
    let tables = SLOTS.iter().enumerate().map(|(number, (host, slot))| {
        format!(
            "[secret.s{number}]\nfrom = 'file:key'\nttl = '300d'\n{slot}\n\
             [[allow]]\nprograms = '*'\nhosts = '{host}'\nsecret = 's{number}'\n"
        )
    });
    let policy = Arc::new(Policy::parse(&folder.path().join("p.toml"), &tables.collect::<String>()).unwrap());
    let surroundings = Surroundings {
        state_dir: folder.path().to_owned(),
        cell_writable: Vec::new(),
        tls: Arc::new(|| unreachable!("no store is on the network")),
    };
    let injector = RUNTIME.block_on(Vault::open(Arc::clone(&policy), surroundings)).unwrap();
    (policy, injector)
});

pub fn scrubber() -> Arc<Scrubber> {
    OWNER.1.vault().scrubber(&"api.test".parse().unwrap()).unwrap()
}

/// The rest of the input, whole and in pieces whose size its first byte gives.
pub fn in_pieces(input: &[u8]) -> (&[u8], impl Iterator<Item = Bytes>) {
    let (size, whole) = input.split_first().unwrap_or((&0, &[]));
    (whole, whole.chunks(usize::from(size % 32) + 1).map(Bytes::copy_from_slice))
}

/// An HTTP/1 request, as far as hyper would accept it, with what follows the head as its body.
pub fn request(input: &[u8]) -> Option<http::Request<Bytes>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(input).ok()? else { return None };
    let line = http::Request::builder().method(head.method?).uri(head.path?);
    let request = head.headers.iter().fold(line, |request, field| request.header(field.name, field.value));
    request.body(Bytes::copy_from_slice(&input[length..])).ok()
}
