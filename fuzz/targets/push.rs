//! The commands of a git push have one reading, wherever the stream is cut, and each of their refs is well formed.

#![no_main]

#[path = "../../proxy/src/read/git.rs"]
mod git;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let line = [&[b'1'; 40][..], b" ", &[b'2'; 40], b" refs/", input].concat();
    for stream in [input, &[format!("{:04x}", line.len() + 4).as_bytes(), &line, b"0000"].concat()] {
        let whole = git::Commands::default().read(stream).transpose();
        let mut commands = git::Commands::default();
        let piecemeal = (0..=stream.len()).find_map(|end| commands.read(&stream[..end]).transpose());
        assert_eq!(format!("{whole:?}"), format!("{piecemeal:?}"));
        if let Some(Ok(push)) = whole {
            assert!(push.operations.iter().all(|it| !it.name.contains([' ', '\n', '\0']) && !it.name.contains("..")));
            push.refusal("No.", &push.operations);
        }
    }
});
