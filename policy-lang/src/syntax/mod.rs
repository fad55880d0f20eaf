//! Reads the TOML of a policy, and the small values that several of its tables share.

pub(crate) mod document;
pub(crate) mod paths;
pub(crate) mod words;
