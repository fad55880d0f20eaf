//! WebSocket frames come out as they went in, but for secrets and what is still held.

#![no_main]

#[path = "../../proxy/src/protocol/http/scrub/frames.rs"]
mod frames;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (whole, pieces) = cellgate_fuzz::in_pieces(input);
    let mut frames = frames::Frames::new(cellgate_fuzz::scrubber());
    let passed: Vec<u8> = pieces.map_while(|piece| frames.push(piece).ok()).flatten().collect();

    assert!(passed.len() <= whole.len());
    assert!(frames.masked() > 0 || whole.starts_with(&passed));
});
