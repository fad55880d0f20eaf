//! One folder for each protocol. Each sees the checkpoint, `net` and `database`, and neither the proxy nor another protocol.

pub(crate) mod about;
pub(crate) mod http;
pub(crate) mod mysql;
pub(crate) mod postgres;
pub(crate) mod redis;
pub(crate) mod ssh;
pub(crate) mod tcp;
