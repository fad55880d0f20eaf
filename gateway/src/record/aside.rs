//! Copies of the records that a collector refused. They outlast their log, until they are delivered.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cellgate_audit::OtlpRecord;
use http::{StatusCode, Uri};
use tempfile::NamedTempFile;

use super::bookmarks::short_hash;
use crate::files::{create_private, entries};

/// Each holds one request's records at most. With this many, records wait in their logs instead.
const MAX_FILES: usize = 1024;

/// What a collector objected to, when it gave a status that OTLP forbids to retry.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Objection {
    /// Perhaps just one of them. They are sent again only when the owner says so.
    Records,
    /// Its token, path or encoding. The next process may have other settings, and tries once.
    Request,
}

/// The folder for one collector. Its files have the log's own format.
pub(super) struct Aside(PathBuf);

impl Objection {
    pub(super) fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            400 | 409 | 413 | 422 | 500 => Self::Records,
            _ => Self::Request,
        }
    }

    fn ending(self) -> &'static str {
        match self {
            Self::Records => ".rejected.jsonl",
            Self::Request => ".unsent.jsonl",
        }
    }
}

impl Aside {
    pub(super) fn of(state: &Path, collector: &Uri) -> Self {
        Self(state.join("set-aside").join(short_hash(collector.to_string().as_bytes())))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }

    /// The file is on the disk when this returns. The same records always get the same file.
    pub(super) fn keep(&self, records: &[OtlpRecord], objection: Objection) -> io::Result<PathBuf> {
        let text: Vec<u8> =
            records.iter().flat_map(|record| record.line.iter().chain(b"\n")).copied().collect();
        let first = records.first().map_or(0, |record| record.seq);
        let path = self.0.join(format!("{first:012}-{}{}", short_hash(&text), objection.ending()));
        create_private(&self.0).map_err(io::Error::other)?;
        if !path.exists() && self.0.read_dir()?.count() >= MAX_FILES {
            return Err(io::Error::other(format!("it has {MAX_FILES} files already")));
        }
        let mut file = NamedTempFile::new_in(&self.0)?;
        file.write_all(&text)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        std::fs::File::open(&self.0)?.sync_all().map(|()| path)
    }

    /// In the order of their first records.
    pub(super) fn files(&self, objections: &[Objection]) -> io::Result<Vec<PathBuf>> {
        let mut files = entries(&self.0).map_err(io::Error::other)?;
        files.retain(|file| objections.iter().any(|it| file.to_string_lossy().ends_with(it.ending())));
        Ok(files)
    }
}
