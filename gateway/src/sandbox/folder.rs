//! What is kept about one container between its engine's calls.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::error::{Problem, at};
use crate::history::History;
use crate::{Attachment, Control, Kit, serve, stored};

const RECORD: &str = "record.json";

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Record {
    /// The engine's name for the container.
    pub(super) id: String,
    pub(super) cell: String,
    /// False for a container that joined its pod's cell.
    pub(super) owns_cell: bool,
    /// The CNI network, if the plugin made the cell.
    pub(super) network: Option<String>,
    /// For each process that is started in the container.
    pub(super) variables: Vec<(String, String)>,
}

pub(super) struct Folder<'a> {
    state: &'a Path,
    path: PathBuf,
}

impl<'a> Folder<'a> {
    /// Named by a short digest, since a socket's path may be only 107 bytes long.
    pub(super) fn of(state: &'a Path, id: &str) -> Self {
        let name = hex::encode(digest(&SHA256, id.as_bytes()).as_ref().split_at(10).0);
        Self { state, path: state.join("containers").join(name) }
    }

    pub(super) fn all(state: &'a Path) -> Result<impl Iterator<Item = Self>, Problem> {
        Ok(stored::entries(&state.join("containers"))?.into_iter().map(move |path| Self { state, path }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.path.join("socket")
    }

    pub(super) fn record(&self) -> Result<Option<Record>, Problem> {
        Ok(stored::read_if_present(&self.path.join(RECORD))?)
    }

    pub(super) fn save(&self, record: &Record) -> Result<(), Problem> {
        Ok(stored::write(&self.path.join(RECORD), record)?)
    }

    /// Attaches the container's own cell, in place of any that was left from an earlier start.
    pub(super) fn attach(&self, record: &Record, attachment: Attachment) -> Result<Kit, Problem> {
        self.release()?;
        // A namesake that makes the attachment fail is not this container's to detach.
        self.save(&Record { id: record.id.clone(), ..Record::default() })?;
        let policy = attachment.policy.to_string();
        let attached =
            Control::at(self.state).attach(attachment).map_err(|error| match error.fingerprint_to_accept() {
                Some(fingerprint) => Problem::Unseen { policy, fingerprint: fingerprint.to_owned(), error },
                None => error.into(),
            });
        let kit = attached.and_then(|attached| self.save(record).map(|()| attached.kit));
        kit.inspect_err(|_| self.release().unwrap_or_default())
    }

    /// Detaches the container's cell, even while no gateway runs, and forgets the container.
    pub(super) fn release(&self) -> Result<(), Problem> {
        if let Some(Record { cell, owns_cell: true, .. }) = self.record()? {
            match Control::at(self.state).detach(&cell) {
                Err(error) if error.is_no_such_cell() => serve::forget(self.state, &cell)?,
                detached => detached?,
            }
        }
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            // While the folder was there, the container counted as able to write.
            removed => removed.map(|()| History::of(self.state).settle()).map_err(at(&self.path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_in_format_1_is_still_read() {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/container.json");
        let record: Record = stored::read(&sample).unwrap();
        assert_eq!((record.cell.as_str(), record.owns_cell), ("3f9a61c07b2e", true));
        assert_eq!(record.variables[0].0, "SSL_CERT_FILE");
    }
}
