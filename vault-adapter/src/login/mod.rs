//! The password of a database: where its URL has it, and how it is proved.

mod password;
pub(crate) mod url;

pub use self::password::{Channel, Password, Scram};
