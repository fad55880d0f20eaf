//! Why a log cannot be opened or written.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// Why the log cannot be written.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the log {} {problem}", path.display())]
pub struct LogError {
    pub(super) path: PathBuf,
    pub(super) problem: Problem,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("cannot be opened: {0}. Name a file that you can write with --log")]
    Unopenable(Arc<io::Error>),
    #[error("is not a regular file. Name one with --log")]
    Irregular,
    #[error("is in use by another cell. Give this one its own --name or --log")]
    InUse,
    #[error("holds something other than cellgate's records, and was left alone. Name another with --log")]
    Foreign,
    #[error("has format version {0}, which is newer than this cellgate. Upgrade, or name another with --log")]
    TooNew(u32),
    #[error("cannot be rotated into {}, which holds something else. Move that away", .0.display())]
    StrayParts(PathBuf),
    #[error("cannot be written: {0}. No traffic passes without its record: make room, and the cell goes on")]
    NoRoom(Arc<io::Error>),
    #[error("cannot be written: {0}. No traffic passes without its record: mend that, and start again")]
    Unwritable(Arc<io::Error>),
    #[error(
        "has reached [log] max_size, {}. No traffic passes without its record: raise max_size, or move the log \
         and its .parts folder away, and start again",
        crate::text::size(*.0)
    )]
    Full(u64),
    #[error("has parts that cannot be rotated, compressed or removed for now: {0}. No record is lost")]
    Untidy(Arc<io::Error>),
}

impl LogError {
    pub(crate) fn is_in_use(&self) -> bool {
        matches!(self.problem, Problem::InUse)
    }
}

impl Problem {
    /// For good: something may have been lost.
    pub(super) fn unwritable(cause: io::Error) -> Self {
        Self::Unwritable(Arc::new(cause))
    }

    /// For a write that can be taken up where it stopped.
    pub(super) fn unwritten(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoRoom(Arc::new(cause)),
            _ => Self::unwritable(cause),
        }
    }
}

impl From<io::Error> for Problem {
    fn from(cause: io::Error) -> Self {
        Self::Unopenable(Arc::new(cause))
    }
}
