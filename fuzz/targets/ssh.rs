//! What is taken for git's command holds nothing that a shell acts on, and what is taken for an object begins as one.

#![no_main]

#[path = "../../proxy/src/protocol/ssh/command.rs"]
mod command;
#[path = "../../proxy/src/protocol/ssh/object.rs"]
mod object;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for command in [input, &[b"git-receive-pack ", input].concat()] {
        if let Some((_, repository)) = command::git_service(command) {
            assert!(!command.iter().any(|byte| b";&|$`\\\"<>()*?[{#!\n\r\t\0".contains(byte)));
            assert!(matches!(command.iter().filter(|&&byte| byte == b'\'').count(), 0 | 2));
            assert!(repository.split('/').all(|part| !["", ".", ".."].contains(&part)));
        }
    }
    for object in [input, &[b"tree ", &[b'a'; 40][..], b"\nauthor ", input].concat()] {
        assert!(object::describe(object).is_none() || object.starts_with(b"tree ") || object.starts_with(b"object "));
    }
});
