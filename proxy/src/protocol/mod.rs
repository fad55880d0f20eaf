//! One folder for each protocol. Each sees the checkpoint and `net`, and neither the proxy nor another protocol.

pub(crate) mod about;
pub(crate) mod http;
pub(crate) mod tcp;
