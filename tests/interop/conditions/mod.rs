//! Rules that see what a request does, between real clients and real servers.

mod gitea;
mod mcp;

pub(crate) fn tests() -> Vec<cellgate_lab::Test> {
    [gitea::tests(), mcp::tests()].into_iter().flatten().collect()
}
