//! Readers of what passes through, for any protocol that carries it: bytes in, names and numbers out. They are pure.
//! Those that a policy's own tests need too are in the policy's crate.

pub(crate) mod events;
pub(crate) mod git;
pub(crate) mod messages;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
pub(crate) mod tool_list;
