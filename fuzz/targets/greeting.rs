//! CONNECT, proxied HTTP and SOCKS5 at a `--listen` port. Nobody gets in without a token that none can guess.

#![no_main]

#[path = "../../gateway/src/source/listen/http.rs"]
mod proxied;
#[path = "../../gateway/src/source/listen/socks.rs"]
mod socks;

/// Stands in for the gateway's, which the two files take from their parent module.
struct Token {
    admits_all: bool,
}

impl Token {
    fn admits(&self, _offered: Option<&[u8]>) -> bool {
        self.admits_all
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&first, rest)) = input.split_first() else { return };
    for token in [Token { admits_all: true }, Token { admits_all: false }] {
        let client = || tokio::io::join(rest, tokio::io::sink());
        let is_admitted = cellgate_fuzz::RUNTIME.block_on(async {
            proxied::greet(&mut client(), first, &token).await.is_ok()
                | socks::greet(&mut client(), &token).await.is_ok()
        });
        assert!(token.admits_all || !is_admitted);
    }
});
