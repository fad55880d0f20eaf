//! What the cell crate reads: `/proc`, netlink, packets, ELF headers, git's settings and variables.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cellgate_cell::parse_as_everything(input));
