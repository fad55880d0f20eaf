//! Why the database could not be used. No message repeats any of the URL but its hosts and the database's name.

use std::error::Error;

use cellgate_certs::{CertError, Flaw};

/// The message names the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DatabaseError {
    /// What is wrong with the URL.
    #[error("the database's URL cannot be used: {0}")]
    BadUrl(String),
    /// The variable is missing or too short.
    #[error(
        "set CELLGATE_FLEET_KEY to the same 32 or more random characters on every gateway. `openssl rand -hex 32` makes one"
    )]
    NoKey,
    /// The database was set up under another.
    #[error(
        "CELLGATE_FLEET_KEY is not the key of the fleet in {0}. Give it the one that the other gateways have"
    )]
    WrongKey(String),
    /// A row does not decrypt.
    #[error("the fleet's database has a damaged or altered row for {0}. Restore it, or delete it")]
    Damaged(String),
    /// The schema's version.
    #[error(
        "the fleet's database is at version {0}, which is newer than this cellgate. Upgrade this gateway"
    )]
    Newer(i32),
    /// The server lacks multiranges.
    #[error("{0} is older than PostgreSQL 14. Upgrade it")]
    OldServer(String),
    /// Where it is, and why there is no connection.
    #[error("cannot connect to the fleet's database, {0}: {1}")]
    Unreachable(String, String),
    /// A statement failed, or was not answered. It may yet have been carried out.
    #[error("the fleet's database failed: {0}")]
    Failed(String),
    /// The last check-in failed, so nothing else was tried.
    #[error("the fleet's database is out of reach. Try again when it is back")]
    Away,
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Failed(explained(&error))
    }
}

impl From<serde_json::Error> for DatabaseError {
    fn from(error: serde_json::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<CertError> for DatabaseError {
    fn from(error: CertError) -> Self {
        Self::BadUrl(error.to_string().replace("`ca_files`, or SSL_CERT_FILE", "`sslrootcert`"))
    }
}

pub(crate) fn explained(error: &tokio_postgres::Error) -> String {
    // The server's detail can quote a row.
    if let Some(refusal) = error.as_db_error() {
        return refusal.message().to_owned();
    }
    let Some(cause) = error.source() else { return error.to_string() };
    let tls = cause.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    match (tls, cause.to_string()) {
        (Some(rustls::Error::InvalidCertificate(flaw)), _) => match Flaw::from(flaw) {
            Flaw::UnknownIssuer | Flaw::IsAuthority => {
                "its certificate is not trusted. Add sslrootcert=FILE to the URL, with its CA or itself".to_owned()
            }
            flaw => format!("its certificate is not trusted: {flaw}"),
        },
        (_, cause) if cause == "server does not support TLS" => {
            "it offers no TLS. Turn that on, or add sslmode=disable to the URL if the network is to be trusted".into()
        }
        (_, cause) if cause == "password missing" => "it wants a password. Put that in PGPASSWORD".into(),
        (_, cause) => cause,
    }
}
