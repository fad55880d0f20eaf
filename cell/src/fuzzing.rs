//! The way in for `fuzz/`. No other build has it.

use crate::{executable, masking, network, programs, ssh, thread, view};

/// Gives `input` to each of the crate's parsers, none of which may panic.
pub fn parse_as_everything(input: &[u8]) {
    executable::split_first_line(input);
    thread::Stat::parse(input);
    masking::parse_any(input);
    network::parse_any(input);
    programs::parse_any(input);
    ssh::parse_any(input);
    view::parse_any(input);
}
