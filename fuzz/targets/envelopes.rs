//! Where gRPC and AWS messages end must not depend on how the stream is cut.

#![no_main]

#[path = "../../proxy/src/protocol/http/scrub/envelopes.rs"]
mod envelopes;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for kind in ["application/grpc", "application/vnd.amazon.eventstream"] {
        let headers = [(http::header::CONTENT_TYPE, kind.parse().unwrap())].into_iter().collect();
        let [mut at_once, mut trickled] = [(); 2].map(|()| envelopes::Envelopes::of(&headers).unwrap());
        let (whole, mut pieces) = cellgate_fuzz::in_pieces(input);
        assert_eq!(pieces.try_fold(true, |_, piece| trickled.end_with(&piece)), at_once.end_with(whole));
    }
});
