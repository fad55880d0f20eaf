//! What the state directory holds for logs: the logs themselves, the signing key, and which were continued.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use secrecy::zeroize::Zeroizing;

use crate::chain::{Chained, Link};
use crate::key::SigningKey;
use crate::parts::{Content, Parts, is_compressed, open_to_read};

const KEY_FORMAT: &str = "cellgate-log-key-1:";
const DAY: Duration = Duration::from_hours(24);

/// The part of the state directory that belongs to logs. No cell sees it.
#[derive(Clone, Debug)]
pub struct Archive(PathBuf);

impl Archive {
    /// Nothing is read or created yet.
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.to_owned())
    }

    /// Where logs go unless the owner names a file.
    pub fn folder(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// The file that holds the signing key.
    pub fn key_path(&self) -> PathBuf {
        self.0.join("log.key")
    }

    /// The signing key, if one has been made.
    pub fn key(&self) -> io::Result<Option<SigningKey>> {
        let text = match fs::read_to_string(self.key_path()) {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            text => Zeroizing::new(text?),
        };
        let mut seed = Zeroizing::new([0; 32]);
        let digits = text.trim().strip_prefix(KEY_FORMAT);
        let key = digits.and_then(|digits| {
            hex::decode_to_slice(digits, seed.as_mut()).ok()?;
            SigningKey::from_seed(&seed)
        });
        let remedy = "it is damaged, or a later cellgate's. Restore it, or remove it to have a new key made";
        key.map(Some).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, remedy))
    }

    /// The signing key, made now if there is none. Processes that race all get the same one.
    pub fn key_or_new(&self) -> io::Result<SigningKey> {
        if let Some(key) = self.key()? {
            return Ok(key);
        }
        let mut seed = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(seed.as_mut()).map_err(|_| io::Error::other("there is no randomness"))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        writeln!(draft, "{KEY_FORMAT}{}", *Zeroizing::new(hex::encode(seed.as_ref())))?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(self.key_path()) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
            _ => self.key()?.ok_or_else(|| ErrorKind::NotFound.into()),
        }
    }

    /// Every log in [`Archive::folder`], by name.
    pub fn logs(&self) -> io::Result<Vec<PathBuf>> {
        match logs_in(&self.folder()) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            logs => logs,
        }
    }

    /// Removes the logs that have outlived the `keep_days` that they state. Looks at most once a day.
    pub fn expire(&self) -> io::Result<()> {
        let stamp = self.0.join("log.expired");
        if age(&stamp).is_ok_and(|age| age < DAY) {
            return Ok(());
        }
        File::create(stamp)?.set_modified(SystemTime::now())?;
        // One log that cannot be removed does not keep the others.
        self.logs()?.iter().map(|log| expire(log)).fold(Ok(()), Result::and)
    }

    /// Remembers that a run was appended after the line with this hash.
    pub(crate) fn note_continued(&self, link: &Link) -> io::Result<()> {
        let mut file =
            OpenOptions::new().append(true).create(true).mode(0o600).open(self.continued_path())?;
        file.write_all(format!("{}\n", link.as_str()).as_bytes())
    }

    pub(crate) fn was_continued(&self, link: &Link) -> io::Result<bool> {
        let file = match File::open(self.continued_path()) {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(false);
            }
            file => file?,
        };
        let mut lines = BufReader::new(file).split(b'\n');
        lines.try_fold(false, |found, line| Ok(found || line?.ends_with(link.as_str().as_bytes())))
    }

    fn continued_path(&self) -> PathBuf {
        self.0.join("log.continued-1")
    }
}

/// The `.jsonl` and `.jsonl.zst` files in any folder, by name.
pub fn logs_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut logs = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let is_plain = |path: &Path| path.extension().is_some_and(|extension| extension == "jsonl");
    // While a part is being compressed, both forms of it exist.
    logs.retain(|path| {
        (is_plain(path) || is_compressed(path) && !path.with_extension("").exists()) && path.is_file()
    });
    logs.sort();
    Ok(logs)
}

/// The log's own last checkpoint decides, so one cell's policy never shortens the life of another's log.
fn expire(log: &Path) -> io::Result<()> {
    let idle = age(log)?;
    if idle < DAY || log.is_symlink() {
        return Ok(());
    }
    let file = open_to_read(log)?;
    let end = Content::plain(file.try_clone()?).end()?;
    let mut records = end.rsplit(|&byte| byte == b'\n').filter_map(|line| Chained::parse(line, 0).ok());
    let checkpoint = records.find(|record| record.signer.is_some());
    let is_expired = checkpoint.and_then(|record| record.keep_days).is_some_and(|days| idle > DAY * days);
    if !is_expired || file.try_lock().is_err() || age(log)? < DAY {
        return Ok(());
    }
    let folder = Parts::of(log).folder;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::remove_file(log)
}

fn age(path: &Path) -> io::Result<Duration> {
    Ok(fs::metadata(path)?.modified()?.elapsed().unwrap_or_default())
}
