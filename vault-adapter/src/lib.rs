//! A secret's source to a live value, into a request and out of a response.
//!
//! No function here returns a secret, other than an [`Injector`]'s: inside a request, or as a connection's login.
//!
//! | Module | Job |
//! |---|---|
//! | `store` | Reads a value from where the policy says it is kept. |
//! | `saved` | Takes off what an editor added to it. |
//! | `embedded` | The store that cellgate brings itself. |
//! | `mint` | Exchanges a long-lived value for a short-lived token. |
//! | `client` | The HTTP requests of `store` and `mint`. |
//! | `owner` | The dialler and the HTTP client for all of the owner's traffic. |
//! | `issuer` | Goes through those to a credential. |
//! | `lease` | Caches it, and renews it when it expires or is rejected. |
//! | `slot` | Decides where it goes in a request, and finds other people's credentials. |
//! | `login` | Proves it to a database. |
//! | `certificate` | Reads it as a TLS client's key and chain. |
//! | `ssh` | Signs an SSH login or a git object with it, or has the owner's agent sign. |
//! | `sigv4` | Signs a request with it, for AWS, and keeps the session keys that AWS issues. |
//! | `scrub` | Masks it in responses. |
//! | `vault` | Joins these for one cell. |

#![forbid(unsafe_code)]

mod certificate;
mod client;
mod embedded;
mod error;
mod escape;
mod expiry;
mod issuer;
mod lease;
mod login;
mod mint;
mod owner;
mod saved;
mod scrub;
mod sigv4;
mod slot;
mod ssh;
mod store;
mod surroundings;
mod vault;

pub use embedded::{EmbeddedStore, StoreError};
pub use error::{ForeignCredential, VaultError};
pub use login::{Channel, Password, Scram};
pub use owner::{OwnerClient, OwnerDialler, Tls, retry_after};
pub use saved::{Flaw, credential_in};
pub use scrub::{ScrubStream, Scrubber};
pub use sigv4::{KeyIssue, Outgoing};
pub use slot::query::{decoded_parameters, headers_in_query};
pub use ssh::ObjectSigner;
pub use store::Supplied;
pub use store::dotenv::dotenv_obstacle;
pub use surroundings::{Surroundings, is_within_reach};
pub use vault::{Injector, Vault};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
