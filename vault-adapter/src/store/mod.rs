//! The places a secret can be kept.

mod file;
mod variable;

use cellgate_policy_lang::SecretSource;
use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;

use crate::BoxFuture;
use crate::error::Problem;

/// Far more than any credential needs.
const LARGEST_VALUE: u64 = 64 * 1024;

/// One value in one store.
pub(crate) trait Store: Send + Sync {
    /// Reads the value as it is now. Caching is the caller's business.
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>>;
}

pub(crate) fn open(source: &SecretSource) -> Box<dyn Store> {
    match source {
        SecretSource::Env(name) => Box::new(variable::Variable(name.clone())),
        SecretSource::File(path) => Box::new(file::File(path.clone())),
    }
}

/// The value in a file or a command's output, less one trailing newline.
fn line(bytes: &Zeroizing<Vec<u8>>) -> Result<SecretString, Problem> {
    if bytes.len() as u64 > LARGEST_VALUE {
        return Err(Problem::TooLarge);
    }
    let text = str::from_utf8(bytes).map_err(|_| Problem::NotText)?;
    value(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text))
}

fn value(text: &str) -> Result<SecretString, Problem> {
    if text.trim().is_empty() { Err(Problem::Empty) } else { Ok(text.into()) }
}
