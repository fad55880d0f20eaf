//! The statements. What a caller gives as a value is sealed, unless it is there to be listed.

mod answers;
pub(crate) mod counts;
pub(crate) mod gateways;
pub(crate) mod invitations;
mod joins;
pub(crate) mod machines;
pub(crate) mod records;
mod tidy;
mod tokens;
pub(crate) mod usage;
pub(crate) mod view;
