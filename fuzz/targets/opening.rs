//! A client's first bytes are classified alike however they are cut, or a name could slip by unchecked.

#![no_main]

#[path = "../../proxy/src/checkpoint/fault.rs"]
mod checkpoint;
#[path = "../../proxy/src/net/opening.rs"]
mod opening;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&cut, mut whole)) = input.split_first() else { return };
    let (start, rest) = whole.split_at(usize::from(cut).min(whole.len()));
    cellgate_fuzz::RUNTIME.block_on(async {
        let in_two = opening::read(&mut start.chain(rest), &mut BytesMut::new()).await;
        assert_eq!(in_two, opening::read(&mut whole, &mut BytesMut::new()).await);
    });
});
