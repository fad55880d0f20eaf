//! The way in for `fuzz/`. No other build has it.

use crate::{identity, masking, network, programs, view};

/// Gives `input` to each of the crate's parsers, none of which may panic.
pub fn parse_as_everything(input: &[u8]) {
    identity::parse_any(input);
    masking::parse_any(input);
    network::parse_any(input);
    programs::parse_any(input);
    view::parse_any(input);
}
