//! Renews another program's sign-in in that program's own file, so that a refresh token which is good only once
//! still serves the program afterwards.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cellgate_policy_lang::{Renewal, SignIn, document};
use http::HeaderValue;
use http::header::USER_AGENT;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Minted, jwt, oauth2};
use crate::client;
use crate::error::Problem;
use crate::store::{Field, Stores};

/// A token with less than this left is renewed.
const MARGIN: Duration = Duration::from_secs(120);
/// For an issuer that gives no lifetime.
const ASSUMED_LIFE: Duration = Duration::from_secs(3600);
const LOCK_POLL: Duration = Duration::from_millis(100);
const LOCK_TRIES: u32 = 400;
/// A lock folder that has been untouched this long was left by a program that died.
const STALE_LOCK: Duration = Duration::from_secs(30);
/// Room for tokens that are longer than the old ones.
const SPARE_BYTES: usize = 16 << 10;

pub(crate) struct SignInFile<'a> {
    pub(crate) stores: &'a Stores,
    pub(crate) token: Field<'a>,
    pub(crate) settings: &'a SignIn,
}

impl SignInFile<'_> {
    /// `remember` is told of each refresh token.
    pub(crate) async fn access_token(&self, remember: impl Fn(&SecretString)) -> Result<Minted, Problem> {
        let (mut tree, mut failure) = (self.token.tree().await?, None);
        self.refresh_token(&tree).inspect(&remember);
        if self.is_due(&tree)? {
            failure = self.renew().await.err();
            // Even after a failure, since the program itself may have been quicker.
            tree = self.token.tree().await?;
            self.refresh_token(&tree).inspect(&remember);
        }
        match self.held_in(&tree)? {
            Minted { valid_for: Some(Duration::ZERO), .. } => {
                Err(Problem::NotRenewed(failure.unwrap_or(Problem::StillExpired).into()))
            }
            held => Ok(held),
        }
    }

    async fn renew(&self) -> Result<(), Problem> {
        let path = self.token.path.canonicalize().map_err(Problem::Unreadable)?;
        let _turn = Turn::take(self.token.path, self.settings.lock.as_deref()).await?;
        let tree = self.token.tree().await?;
        if !self.is_due(&tree)? {
            return Ok(());
        }
        let (token_url, client_id) = match &self.settings.renewal {
            Renewal::Endpoint { token_url, client_id } => (token_url, client_id),
            Renewal::Command(command) => {
                let ran = self.stores.open(command).read().await;
                return ran.map(drop).or_else(|problem| problem.is_absence().then_some(()).ok_or(problem));
            }
        };
        let spent = self.refresh_token(&tree).ok_or(Problem::StillExpired)?;
        // Before the token is spent, so that a full or read-only disk cannot lose its successor.
        let room = reserve_beside(&path).map_err(Problem::SignInUnwritable)?;
        let body = json!({"grant_type": "refresh_token", "refresh_token": spent.expose_secret(), "client_id": client_id});
        let mut request = client::post(token_url, "application/json", body.to_string())?;
        let agent = HeaderValue::from_static(concat!("cellgate/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, agent);
        let answer = oauth2::redeem(&self.stores.client, request, 0).await?;

        // The program may have saved something else meanwhile, or a whole new sign-in.
        let mut tree = self.token.tree().await.unwrap_or(tree);
        if self.refresh_token(&tree).is_none_or(|now| now.expose_secret() != spent.expose_secret()) {
            return Ok(());
        }
        let entered = self.enter(answer, &mut tree);
        replace(&path, room, &tree).map_err(Problem::SignInUnwritable)?;
        entered
    }

    /// A new refresh token is entered even if the rest of the answer is unusable.
    fn enter(&self, mut answer: oauth2::Answer, tree: &mut Value) -> Result<(), Problem> {
        let mut set = |pointer: Option<&str>, value: Option<Value>| {
            pointer.zip(value).into_iter().for_each(|(pointer, value)| document::set(tree, pointer, value));
        };
        let text =
            |token: SecretString| Some(token.expose_secret()).filter(|it| !it.is_empty()).map(Value::from);
        let SignIn { refresh_token, id_token, expires_at, renewed_at, .. } = self.settings;
        set(Some(refresh_token), answer.refresh_token.take().and_then(text));
        set(id_token.as_deref(), answer.id_token.as_str().map(Value::from));
        let (Minted { token, valid_for }, now) = (answer.minted()?, Timestamp::now());
        let expiry = now.checked_add(valid_for.unwrap_or(ASSUMED_LIFE)).unwrap_or(Timestamp::MAX);
        set(Some(self.token.pointer), text(token));
        set(expires_at.as_deref(), Some(expiry.as_millisecond().into()));
        set(renewed_at.as_deref(), Some(now.to_string().into()));
        Ok(())
    }

    fn is_due(&self, tree: &Value) -> Result<bool, Problem> {
        Ok(self.held_in(tree)?.valid_for.is_some_and(|left| left < MARGIN))
    }

    fn held_in(&self, tree: &Value) -> Result<Minted, Problem> {
        let token = self.token.value_in(tree)?;
        let expiry = match &self.settings.expires_at {
            Some(pointer) => tree.pointer(pointer).and_then(Value::as_f64).map(|millis| millis / 1000.0),
            None => jwt::unverified_claims(&token).and_then(|claims| claims.get("exp")?.as_f64()),
        };
        let now = Timestamp::now().as_duration().as_secs_f64();
        Ok(Minted { token, valid_for: expiry.map(|expiry| oauth2::span(expiry - now)) })
    }

    fn refresh_token(&self, tree: &Value) -> Option<SecretString> {
        tree.pointer(&self.settings.refresh_token)?.as_str().filter(|it| !it.is_empty()).map(Into::into)
    }
}

/// The sole right to renew: among cellgates by a lock on the file's folder, and against the program by its own.
struct Turn {
    _folder: File,
    programs_lock: Option<PathBuf>,
}

impl Turn {
    async fn take(file: &Path, lock: Option<&str>) -> Result<Self, Problem> {
        let folder = File::open(file.parent().unwrap_or(file)).map_err(Problem::Unreadable)?;
        let programs_lock = lock.map(|name| file.with_file_name(name));
        for _ in 0..LOCK_TRIES {
            // Some network file systems cannot lock a folder.
            let is_ours = !matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
            if is_ours
                && programs_lock.as_deref().map_or(Ok(true), make_lock).map_err(Problem::SignInUnwritable)?
            {
                return Ok(Self { _folder: folder, programs_lock });
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
        Err(Problem::SignInBusy)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // One that stays goes stale.
        self.programs_lock.as_ref().and_then(|lock| fs::remove_dir(lock).ok());
    }
}

/// False if another program has it.
fn make_lock(lock: &Path) -> io::Result<bool> {
    let age = lock.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
    if age.is_some_and(|age| age > STALE_LOCK) {
        fs::remove_dir(lock).ok();
    }
    match fs::create_dir(lock) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

fn reserve_beside(path: &Path) -> io::Result<NamedTempFile> {
    let (mut room, old) = (NamedTempFile::new_in(path.parent().unwrap_or(path))?, path.metadata()?);
    // Under `sudo`, the file must stay its owner's.
    fchown(&room, Some(old.uid()), None)?;
    room.write_all(&vec![b' '; usize::try_from(old.len()).unwrap_or_default() + SPARE_BYTES])?;
    Ok(room)
}

fn replace(path: &Path, mut room: NamedTempFile, tree: &Value) -> io::Result<()> {
    let text = document::render(tree, path)?;
    room.rewind()?;
    room.write_all(text.as_bytes())?;
    room.as_file().set_len(text.len() as u64)?;
    room.as_file().sync_all()?;
    room.persist(path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
