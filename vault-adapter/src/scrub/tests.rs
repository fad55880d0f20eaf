use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{STRETCH, Scrubber};

const KEY: &str = "sk-live/4f+9?Zq>>~7Lm0Tt";

fn scrubber(values: &[&str]) -> Arc<Scrubber> {
    Arc::new(Scrubber::new(values.iter().copied()))
}

fn masked(values: &[&str], text: &str) -> String {
    String::from_utf8(scrubber(values).mask(text.as_bytes()).expect("a match")).unwrap()
}

/// Sends `text` through a stream in pieces of the given sizes, repeated.
fn streamed(scrubber: &Arc<Scrubber>, mut text: &[u8], sizes: &[usize]) -> (Vec<u8>, u64) {
    let mut stream = scrubber.stream();
    let mut released = Vec::new();
    for &size in sizes.iter().cycle().take(text.len()) {
        let (piece, rest) = text.split_at(size.min(text.len()));
        released.extend(stream.push(Bytes::copy_from_slice(piece)));
        text = rest;
    }
    released.extend(stream.finish());
    (released, stream.masked())
}

/// Spells each byte as its style says: literally, or with one of the escapes.
fn spelled(text: &str, styles: &[u8]) -> String {
    let spell = |(byte, style): (u8, &u8)| match (style, byte) {
        (0, _) => format!("%{byte:02X}"),
        (1, _) => format!("%{byte:02x}"),
        (2, _) => format!("\\u{byte:04x}"),
        (3, _) => format!("\\u{byte:04X}"),
        (4, b'"' | b'\\' | b'/') => format!("\\{}", char::from(byte)),
        _ => char::from(byte).to_string(),
    };
    text.bytes().zip(styles.iter().cycle()).map(spell).collect()
}

#[test]
fn only_the_secret_is_masked() {
    assert_eq!(masked(&["hunter2-hunter3"], "bad key hunter2-hunter3."), "bad key ***************.");
    assert_eq!(scrubber(&["hunter2-hunter3"]).mask(b"bad key hunter2-hunter4."), None);
}

#[test]
fn masked_base64_still_decodes_and_holds_no_secret() {
    for alphabet in [STANDARD, URL_SAFE] {
        for before in ["", "u", "u:", "us:"] {
            let encoded = alphabet.encode(format!("{before}{KEY} and more"));
            let decoded = alphabet.decode(masked(&[KEY], &encoded)).unwrap();

            assert!(decoded.starts_with(before.as_bytes()) && decoded.ends_with(b" and more"));
            assert_eq!(decoded[before.len() + 1..][..KEY.len() - 2], *"*".repeat(KEY.len() - 2).as_bytes());
        }
    }
}

#[test]
fn spaces_and_characters_beyond_ascii_are_found_in_their_own_escapes() {
    for echo in ["my+p%C3%A4ss%F0%9F%94%91", r"my p\u00e4ss\ud83d\udd11", "my+päss🔑"] {
        assert_eq!(masked(&[" my päss🔑 "], echo), "*".repeat(echo.len()));
    }
}

#[test]
fn secrets_that_overlap_are_both_masked() {
    assert_eq!(masked(&["first-shared", "shared-second"], "<first-shared-second>"), "<*******************>");
}

#[test]
fn a_secret_is_found_at_every_offset_whatever_surrounds_it() {
    let scrubber = scrubber(&[KEY]);
    let late_escape = spelled(KEY, &[9, 9, 9, 9, 9, 9, 9, 2]);

    for (filler, echo) in ["x", " ", "word "].iter().flat_map(|it| [(it, KEY), (it, &late_escape)]) {
        for offset in (0..100).chain(STRETCH - 30..STRETCH + 30) {
            let before: String = filler.chars().cycle().take(offset).collect();
            for after in ["", &before] {
                let masked = scrubber.mask(format!("{before}{echo}{after}").as_bytes());

                assert_eq!(masked, Some(format!("{before}{}{after}", "*".repeat(echo.len())).into()));
            }
        }
    }
}

#[test]
fn a_clean_chunk_is_released_whole_without_a_copy() {
    let event = Bytes::from_static(b"data: {\"text\": \"sk-live is 100% a \\\"prefix\\\"\"}\n\n");
    let released = scrubber(&[KEY]).stream().push(event.clone());

    assert_eq!((released.as_ptr(), released.len()), (event.as_ptr(), event.len()));
}

#[test]
fn a_tail_is_held_only_while_it_could_begin_a_secret() {
    let mut stream = scrubber(&[KEY]).stream();

    assert_eq!(stream.push("one sk-l".into()), "one ");
    assert_eq!(stream.push("ive%2".into()), "");
    assert_eq!(stream.push("0 two sk".into()), "sk-live%20 two ");
    assert_eq!(stream.finish(), "sk");
    assert_eq!(stream.push("three".into()), "three");
    assert_eq!(stream.masked(), 0);
}

#[test]
fn what_is_held_does_not_tell_a_right_guess_from_a_wrong_one() {
    let scrubber = scrubber(&[KEY]);

    for form in [KEY.to_owned(), STANDARD.encode(KEY)] {
        for known in 3..form.len() - 1 {
            for guess in ('a'..='z').chain('A'..='Z').chain('0'..='9') {
                let echo = format!("echo {}{guess}", form.split_at(known).0);

                assert_eq!(scrubber.stream().push(echo.clone().into()), "echo ", "{echo}");
            }
        }
    }
}

#[test]
fn a_secret_that_overlaps_itself_does_not_make_the_tail_grow() {
    let mut stream = scrubber(&["abababab"]).stream();
    let released: Vec<u8> = (0..100).flat_map(|_| stream.push("abab".into())).collect();

    assert_eq!(released, [b'*'; 394]);
}

#[test]
fn debug_output_shows_neither_the_secret_nor_the_tail() {
    let scrubber = scrubber(&[KEY]);
    let mut stream = scrubber.stream();
    stream.push("sk-live".into());

    assert_eq!(format!("{scrubber:?} {stream:?}"), "Scrubber { .. } ScrubStream { masked: 0, .. }");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn no_spelling_or_chunking_lets_a_secret_through(
        secret in r#"[!-~]{12,40}|[a%25\\/"u0]{12,20}"#,
        (before, after) in ("[ -~]{0,30}", "[ -~]{0,30}"),
        styles in vec(0..12u8, 1..20),
        sizes in vec(1..24usize, 1..8),
    ) {
        let echo = spelled(&secret, &styles);
        let text = format!("{before}{echo}{after}");
        let scrubber = scrubber(&[&secret]);
        let (released, count) = streamed(&scrubber, text.as_bytes(), &sizes);

        prop_assert_eq!(&released[before.len()..][..echo.len()], vec![b'*'; echo.len()]);
        prop_assert_eq!(count, 1);
        prop_assert_eq!(Some(released), scrubber.mask(text.as_bytes()));
    }

    #[test]
    fn no_chunking_lets_base64_of_a_secret_through(
        secret in "[!-~]{12,40}",
        (before, after) in ("[ -~]{0,8}", "[ -~]{0,8}"),
        url_safe: bool,
        styles in vec(0..12u8, 1..20),
        sizes in vec(1..24usize, 1..8),
    ) {
        let alphabet = if url_safe { URL_SAFE } else { STANDARD };
        let encoded = alphabet.encode(format!("{before}{secret}{after}"));
        let (released, count) = streamed(&scrubber(&[&secret]), spelled(&encoded, &styles).as_bytes(), &sizes);

        // The edges of the secret share a character with their neighbours; all between must be mask.
        let offset = |bytes: usize| spelled(encoded.split_at(bytes * 4 / 3).0, &styles).len();
        let inside = &released[offset(before.len() + 1)..offset(before.len() + secret.len())];
        prop_assert!(inside.iter().all(|byte| b"Kioq".contains(byte)));
        prop_assert_eq!(count, 1);
    }

    #[test]
    fn content_without_a_secret_is_unchanged_by_any_chunking(
        near_misses in vec((0..KEY.len(), vec(0..12u8, 1..6), vec(any::<u8>(), 0..20)), 0..8),
        sizes in vec(1..64usize, 1..8),
    ) {
        let mut text = Vec::new();
        for (length, styles, noise) in near_misses {
            text.extend(noise);
            text.extend(spelled(KEY.split_at(length).0, &styles).bytes().chain([b'#']));
        }

        prop_assert_eq!(streamed(&scrubber(&[KEY]), &text, &sizes), (text, 0));
    }
}
