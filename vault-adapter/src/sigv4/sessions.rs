//! The temporary keys that AWS issues to a cell. They stay here, and the cell signs with a stand-in for each.

#![expect(clippy::disallowed_methods, reason = "a token is told from its mask here")]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use cellgate_policy_lang::Secret;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::{AwsKeys, TokenHeader, sha256_hex};
use crate::error::{Problem, VaultError};
use crate::scrub::is_mask;
use crate::slot::SESSION_MARK;

/// A cell can ask for any number. The one that has gone unused the longest is forgotten.
const MAX_SESSIONS: usize = 256;

/// The sessions that descend from one secret, by the key ID that the cell has, and the latest used first.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<VecDeque<(String, Arc<AwsKeys>)>>);

/// In the extensions of a request whose answer may hold AWS keys. That answer must go through
/// [`KeyIssue::keep_keys`], whole.
#[derive(Clone)]
pub struct KeyIssue {
    pub(crate) secret: Arc<Secret>,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) token_header: TokenHeader,
}

impl Sessions {
    /// `None` if `key_id` is not a session's. One that is forgotten never gets the secret's own, wider keys.
    pub(crate) fn find(&self, secret: &Secret, key_id: &str) -> Result<Option<Arc<AwsKeys>>, Problem> {
        if !key_id.strip_prefix(secret.placeholder()).is_some_and(|rest| rest.starts_with(SESSION_MARK)) {
            return Ok(None);
        }
        let mut sessions = self.0.lock();
        let place = sessions.iter().position(|(id, _)| id == key_id);
        let (id, keys) = place.and_then(|place| sessions.remove(place)).ok_or(Problem::UnknownSession)?;
        sessions.push_front((id, Arc::clone(&keys)));
        Ok(Some(keys))
    }

    pub(crate) fn inherit(&self, earlier: &Self) {
        let inherited = earlier.0.lock().clone();
        self.0.lock().extend(inherited);
    }

    fn add(&self, key_id: String, keys: AwsKeys) {
        let mut sessions = self.0.lock();
        sessions.retain(|(id, _)| *id != key_id);
        sessions.push_front((key_id, Arc::new(keys)));
        sessions.truncate(MAX_SESSIONS);
    }
}

impl KeyIssue {
    /// The answer with stand-ins for the keys in it, or `None` if it has none.
    pub fn keep_keys(&self, answer: &[u8]) -> Result<Option<String>, VaultError> {
        if memchr::memmem::find(answer, b"SecretAccessKey").is_none() {
            return Ok(None);
        }
        let replaced = str::from_utf8(answer).ok().and_then(|answer| self.replace_keys(answer));
        replaced.map(Some).ok_or_else(|| VaultError::new(&self.secret, Problem::UnreadableSession))
    }

    fn replace_keys(&self, answer: &str) -> Option<String> {
        let [id, key, token] =
            ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| field(answer, name));
        let ((id_place, id), (key_place, key), (token_place, token)) = (id?, key?, token?);
        let placeholder = self.secret.placeholder();
        let number = sha256_hex(id.expose_secret().as_bytes()).get(..16)?.to_ascii_uppercase();
        let stand_in = [placeholder, SESSION_MARK, &number].concat();
        // A session that is given out again comes with its token masked, and is known already.
        if !is_mask(token.expose_secret()) {
            let session_token = Some((self.token_header, token));
            self.sessions
                .add(stand_in.clone(), AwsKeys { access_key_id: id, secret_access_key: key, session_token });
        }

        let mut places =
            [(id_place, stand_in.as_str()), (key_place, placeholder), (token_place, placeholder)];
        places.sort_by_key(|(place, _)| place.start);
        let (mut replaced, mut copied) = (String::new(), 0);
        for (place, text) in places {
            replaced.extend([answer.get(copied..place.start)?, text]);
            copied = place.end;
        }
        Some(replaced + answer.get(copied..)?)
    }
}

/// The one value of this name in XML, or in the JSON that STS sends on request, and where it stands.
fn field(answer: &str, name: &str) -> Option<(Range<usize>, SecretString)> {
    let (element, member) = (format!("<{name}>"), format!("\"{name}\""));
    let mut openings = answer.match_indices(&element).chain(answer.match_indices(&member));
    let ((at, opening), None) = (openings.next()?, openings.next()) else { return None };
    let rest = answer.get(at + opening.len()..)?;
    let (rest, end) = match opening == element {
        true => (rest, '<'),
        false => (rest.trim_start().strip_prefix(':')?.trim_start().strip_prefix('"')?, '"'),
    };
    let (start, (written, _)) = (answer.len() - rest.len(), rest.split_once(end)?);
    // Keys are base64, of which only the slash is ever escaped.
    let value = written.trim().replace("\\/", "/");
    let is_plain = !value.is_empty() && !value.contains(['\\', '&']);
    is_plain.then(|| (start..start + written.len(), value.into()))
}
