use std::fs;
use std::io::Write;

use cellgate_policy_lang::Policy;

use super::*;
use crate::record::NewRecord;
use crate::writer::{Log, LogOptions};

fn open(state: &Path, cell: &str) -> Log {
    fs::create_dir_all(state.join("logs")).unwrap();
    let settings = Policy::parse("p.toml".as_ref(), "log.rotate_at = '4 KiB'").unwrap().log().clone();
    let options = LogOptions { settings, is_archived: true, ..LogOptions::default() };
    Log::open_with(&state.join(format!("logs/{cell}.jsonl")), cell, options).unwrap()
}

fn write(log: &Log, count: u16) {
    (0..count).for_each(|port| _ = log.write(NewRecord::inbound(port)).unwrap());
}

/// Each as its number, cell and `seq`.
fn rest(reader: &mut FeedReader) -> Vec<(u64, String, u64)> {
    let batches = std::iter::from_fn(|| Some(reader.read().unwrap()).filter(|batch| !batch.is_empty()));
    let summary = |(number, line): (u64, String)| {
        let record: crate::Record<'_> = serde_json::from_str(&line).unwrap();
        (number, record.cell.into_owned(), record.seq)
    };
    batches.flatten().map(summary).collect()
}

#[test]
fn every_cursor_resumes_with_no_gap_or_repeat_through_rotation_and_two_indexers() {
    let state = tempfile::tempdir().unwrap();
    let (logs, feeds) =
        (["a", "b"].map(|cell| open(state.path(), cell)), [(); 2].map(|()| Feed::new(state.path())));
    let mut all = Vec::new();
    for round in 0..20 {
        write(&logs[round % 2], 15);
        let after = all.last().map_or(0, |last: &(u64, String, u64)| last.0);
        all.extend(rest(&mut feeds[round / 3 % 2].reader(Some(after)).unwrap()));
    }

    assert!(all.iter().map(|it| it.0).eq(1..=300));
    assert!(all.iter().filter(|it| it.1 == "b").map(|it| it.2).eq(1..=150));
    for after in [0, 1, 119, 120, 121, 299, 300] {
        assert_eq!(rest(&mut Feed::new(state.path()).reader(Some(after as u64)).unwrap()), all[after..]);
    }
    assert!(matches!(feeds[0].reader(Some(301)), Err(CursorError::Unknown(301))));
}

#[test]
fn a_read_error_loses_no_record_whether_or_not_it_has_its_number() {
    let state = tempfile::tempdir().unwrap();
    let (log, feed) = (open(state.path(), "a"), Feed::new(state.path()));
    let (path, aside) = (state.path().join("logs/a.jsonl"), state.path().join("aside"));
    write(&log, 2);
    let mut reader = feed.reader(Some(0)).unwrap();
    for numbers in [1..=2, 3..=4] {
        fs::rename(&path, &aside).unwrap();
        // Reading the start of this fails as a bad disk does.
        std::os::unix::fs::symlink("/proc/self/mem", state.path().join("bad")).unwrap();
        fs::rename(state.path().join("bad"), &path).unwrap();
        assert!(matches!(reader.read(), Err(CursorError::Unreadable(_))));
        fs::rename(&aside, &path).unwrap();
        assert!(rest(&mut reader).iter().map(|it| it.0).eq(numbers));
        write(&log, 2);
    }
}

#[test]
fn a_cursor_that_is_no_longer_kept_is_refused() {
    let state = tempfile::tempdir().unwrap();
    let (log, feed) = (open(state.path(), "a"), Feed::new(state.path()));
    for _ in 0..50 {
        write(&log, 1);
        feed.catch_up().unwrap();
    }
    assert!(matches!(feed.reader(Some(3)), Err(CursorError::Forgotten(3))));
    assert!(rest(&mut feed.reader(Some(0)).unwrap()).iter().map(|it| it.0).eq(25..=50));
}

#[test]
fn the_first_format_goes_on_after_a_torn_index_and_a_replaced_log() {
    let state = tempfile::tempdir().unwrap();
    let (samples, index) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples"), "events/1.index-1");
    ["logs", "events"].iter().for_each(|folder| fs::create_dir(state.path().join(folder)).unwrap());
    fs::copy(samples.join("format-1/logs/builder.jsonl"), state.path().join("logs/builder.jsonl")).unwrap();
    fs::copy(samples.join("index-1/1.index-1"), state.path().join(index)).unwrap();
    fs::File::options().append(true).open(state.path().join(index)).unwrap().write_all(b"{\"fir").unwrap();
    let mut reader = Feed::new(state.path()).reader(Some(1)).unwrap();
    assert!(rest(&mut reader).iter().map(|it| (it.0, it.2)).eq((2..=19).map(|number| (number, number))));

    let later = "{\"v\":1,\"seq\":1,\"time\":\"2999-01-01T00:00:00.000Z\",\"cell\":\"new\",\"event\":\"start\",\"prev\":\"\"}\n";
    fs::write(state.path().join("logs/builder.jsonl"), later).unwrap();
    assert_eq!(rest(&mut reader), [(20, "new".to_owned(), 1)]);
    assert_eq!(rest(&mut Feed::new(state.path()).reader(Some(0)).unwrap()).len(), 1);
}
