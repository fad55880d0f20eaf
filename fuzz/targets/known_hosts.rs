//! No file makes a host known by a key that is not in it.

#![no_main]

use std::sync::LazyLock;

use cellgate_certs::{Authority, KnownHosts};

static STRANGER: LazyLock<Authority> = LazyLock::new(|| Authority::new("stranger").unwrap());
const KEY: &[u8] = b" ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [input, KEY].concat()).unwrap();
    let Ok(known) = KnownHosts::load(&[file.path().into()]) else { return };
    for keys in [22, 2222].into_iter().flat_map(|port| known.keys_of("a.test", &["::1"], port)) {
        assert!(keys.verify(&STRANGER.ssh_host_key().public_key().clone().into()).is_err());
    }
});
