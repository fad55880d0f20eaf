//! However a response is cut, it keeps its length and loses its secret.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (whole, pieces) = cellgate_fuzz::in_pieces(input);
    let scrubber = cellgate_fuzz::scrubber();
    let mut stream = scrubber.stream();
    let mut scrubbed: Vec<u8> = pieces.flat_map(|piece| stream.push(piece)).collect();
    scrubbed.extend(stream.finish());

    assert_eq!(scrubbed.len(), whole.len());
    assert!(memchr::memmem::find(&scrubbed, cellgate_fuzz::KEY.as_bytes()).is_none());
    assert!(scrubber.mask(whole).is_some() || scrubbed == whole);
});
