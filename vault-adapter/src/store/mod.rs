//! The places a secret can be kept.

pub(crate) mod agent;
mod command;
pub(crate) mod dotenv;
mod field;
mod file;
mod hashicorp;
mod reach;
mod secrets_manager;
mod stored;
mod supplied;
mod variable;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::SecretSource;
use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;
use serde_json::{Map, Value};
use tokio::io::{AsyncRead, AsyncReadExt};

pub(crate) use self::field::Field;
pub(crate) use self::reach::Reach;
pub use self::supplied::Supplied;
use crate::client::Client;
use crate::error::Problem;
use crate::saved::without_blank_lines;
use crate::{BoxFuture, EmbeddedStore, credential_in};

/// Far more than any credential needs.
const MAX_VALUE: u64 = 64 * 1024;

/// One value in one store.
pub(crate) trait Store: Send + Sync {
    /// Reads the value as it is now. Caching is the caller's business.
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>>;

    /// The files that would let a cell read the value for itself.
    fn private_paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The variables that would.
    fn private_variables(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What a store held.
pub(crate) struct Stored {
    pub(crate) value: SecretString,
    /// What is left of its lease, if it has one.
    pub(crate) lease: Option<Duration>,
}

impl From<SecretString> for Stored {
    fn from(value: SecretString) -> Self {
        Self { value, lease: None }
    }
}

/// What the stores of one cell share.
pub(crate) struct Stores {
    pub(crate) client: Client,
    pub(crate) embedded: Arc<EmbeddedStore>,
    reach: Reach,
    supplied: Supplied,
    hashicorp: hashicorp::SharedSession,
}

impl Stores {
    pub(crate) fn new(
        client: Client,
        embedded: Arc<EmbeddedStore>,
        reach: Reach,
        supplied: Supplied,
    ) -> Self {
        Self { client, embedded, reach, supplied, hashicorp: Default::default() }
    }

    /// Gives back the logins and leases that were taken out.
    pub(crate) async fn close(&self) {
        hashicorp::close(&self.hashicorp).await;
    }

    pub(crate) fn field<'a>(&'a self, path: &'a Path, pointer: &'a str) -> Field<'a> {
        Field { path, pointer, reach: &self.reach }
    }

    /// The output of one of the owner's programs, which is safe to run in the working directory.
    pub(crate) async fn run_here(
        &self,
        program: &Path,
        arguments: &[String],
    ) -> Result<SecretString, Problem> {
        command::Command { program, arguments, reach: &self.reach }.run_in(".").await
    }

    pub(crate) fn open<'a>(&'a self, source: &'a SecretSource) -> Box<dyn Store + 'a> {
        let Self { client, embedded, reach, supplied, hashicorp } = self;
        match source {
            SecretSource::Env(name) => Box::new(variable::Variable(name)),
            SecretSource::File(path) => Box::new(file::File { path, reach }),
            SecretSource::Dotenv { path, name } => Box::new(dotenv::Dotenv { path, name, reach }),
            SecretSource::Field { path, pointer } => Box::new(self.field(path, pointer)),
            SecretSource::FirstOf(sources) => Box::new(FirstOf { stores: self, sources }),
            SecretSource::Command { program, arguments } => {
                Box::new(command::Command { program, arguments, reach })
            }
            SecretSource::SshAgent(_) => Box::new(agent::Agent),
            SecretSource::Supplied(name) => Box::new(supplied::Entry { supplied, name }),
            SecretSource::Store(name) => Box::new(stored::Entry { embedded, name }),
            SecretSource::Vault { path, field } => {
                Box::new(hashicorp::Field { client, session: hashicorp, path, field })
            }
            SecretSource::Aws { id, field } => {
                Box::new(secrets_manager::SecretsManager { client, id, field: field.as_deref() })
            }
        }
    }
}

/// A source that fails is not passed over: the next might be another account's.
struct FirstOf<'a> {
    stores: &'a Stores,
    sources: &'a [SecretSource],
}

impl Store for FirstOf<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            for source in self.sources {
                match self.stores.open(source).read().await {
                    Err(problem) if problem.is_absence() => {}
                    outcome => return outcome,
                }
            }
            Err(Problem::NoneHoldsIt)
        })
    }
}

/// Stops just past the largest value, so that [`line`] can tell.
async fn read_bounded(reader: impl AsyncRead + Unpin) -> std::io::Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(Vec::new());
    reader.take(MAX_VALUE + 1).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

/// The value in a file or a command's output.
fn line(bytes: &[u8]) -> Result<SecretString, Problem> {
    if bytes.len() as u64 > MAX_VALUE {
        return Err(Problem::TooLarge);
    }
    Ok(credential_in(bytes)?.into())
}

/// A field that is not a string, such as a key file kept as an object, is given as JSON.
fn field(object: &Map<String, Value>, name: &str) -> Result<SecretString, Problem> {
    match object.get(name) {
        None | Some(Value::Null) => Err(Problem::NoSuchField),
        Some(Value::String(text)) => value(text),
        Some(other) => value(&other.to_string()),
    }
}

fn value(text: &str) -> Result<SecretString, Problem> {
    Ok(credential_in(text.as_bytes())?.into())
}

/// A variable that configures a store. An empty one counts as unset.
fn setting(name: &str) -> Option<String> {
    Some(without_blank_lines(&std::env::var(name).ok()?).to_owned()).filter(|value| !value.is_empty())
}

/// One that holds a credential for the store itself.
fn login_setting(name: &str) -> Result<Option<String>, Problem> {
    let checked = |text: String| match credential_in(text.as_bytes()) {
        Ok(_) => Ok(text),
        Err(flaw) => Err(Problem::Companion { origin: format!("${name}"), problem: Box::new(flaw.into()) }),
    };
    setting(name).map(checked).transpose()
}
