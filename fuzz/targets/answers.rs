//! Events, tool lists, counts of tokens and WebSocket messages. Cutting a stream changes nothing that is found in it.

#![no_main]

#[path = "../../proxy/src/read/mod.rs"]
mod read;

use cellgate_policy_lang::Request;
use read::tokens::{Answer, estimate};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for is_stream in [false, true] {
        let (whole, pieces) = cellgate_fuzz::in_pieces(input);
        let mut answers = [Answer::new(is_stream), Answer::new(is_stream)];
        answers[0].push(whole);
        pieces.for_each(|piece| answers[1].push(&piece));
        answers.iter_mut().for_each(Answer::end);
        assert_eq!(answers[0].tokens, answers[1].tokens);
    }
    if let Ok(Some(found)) = estimate(Request { method: "POST", path: "/v1/messages", encrypted: true }, Ok(input)) {
        assert!(found.input == input.len() as u64 && found.answers > 0);
    }
    if let Some(filtered) = read::tool_list::filtered(input, &|name| name.len() % 2 == 0) {
        serde_json::from_str::<serde::de::IgnoredAny>(&filtered).unwrap();
    }
    if let Ok(Some(whole)) = read::messages::Messages::default().read(input) {
        assert!(whole.length <= input.len() && whole.message.unwrap_or_default().len() < whole.length);
    }
});
