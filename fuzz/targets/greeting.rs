//! CONNECT, proxied HTTP and SOCKS5 at a `--listen` port. Nobody gets in without a token that none can guess.

#![no_main]

#[path = "../../gateway/src/source/listen/http.rs"]
mod proxied;
#[path = "../../gateway/src/source/listen/socks.rs"]
mod socks;

/// This and `VisitRefusal` stand in for the gateway's, which the two files take from their parent module.
struct Admission {
    admits_all: bool,
}

#[derive(Debug)]
enum VisitRefusal {
    NoToken,
    OtherUser,
}

impl Admission {
    fn check(&self, _password: Option<&[u8]>) -> Result<(), VisitRefusal> {
        if self.admits_all { Ok(()) } else { Err(VisitRefusal::NoToken) }
    }
}

impl std::fmt::Display for VisitRefusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("refused")
    }
}

impl std::error::Error for VisitRefusal {}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&first, rest)) = input.split_first() else { return };
    for admission in [Admission { admits_all: true }, Admission { admits_all: false }] {
        let client = || tokio::io::join(rest, tokio::io::sink());
        let is_admitted = cellgate_fuzz::RUNTIME.block_on(async {
            proxied::greet(&mut client(), first, &admission).await.is_ok()
                | socks::greet(&mut client(), &admission).await.is_ok()
        });
        assert!(admission.admits_all || !is_admitted);
    }
});
