//! Reading, listing and verifying a log. Its text stays text, and nothing is intact without a trusted key.

#![no_main]

use cellgate_audit::{
    Attempts, Filter, Listing, Moment, Pattern, PublicKey, Records, Suggestion, Trust, Verification,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("cell.jsonl");
    std::fs::write(&log, input).unwrap();

    let mut attempts = Attempts::default();
    cellgate_audit::read(&log).unwrap().flatten().for_each(|record| attempts.add(&record));
    drop(Suggestion::new(&attempts).to_string());
    assert!(!Verification::of(&log, &Trust::default()).is_ok_and(|verdict| verdict.is_intact()));

    let (mut records, mut shown) = (Records::new(Filter::default(), false), Vec::new());
    drop(records.add(&log).and_then(|()| Listing::new(false).write(&mut records, &mut shown)));
    assert!(!shown.contains(&0x1b));

    let text = String::from_utf8_lossy(input);
    drop((text.parse::<Moment>(), text.parse::<Pattern>(), text.parse::<PublicKey>()));
});
