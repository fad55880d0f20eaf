//! What is kept about one container between its engine's calls.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_api::Control;
use cellgate_gateway::{Attachment, GuestConfig, end_write_periods, files};
use serde::{Deserialize, Serialize};

use crate::error::{Problem, at};

const RECORD: &str = "record.json";

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct ContainerRecord {
    /// The engine's name for the container.
    pub(crate) id: String,
    pub(crate) cell: String,
    /// False for a container that joined its pod's cell.
    pub(crate) owns_cell: bool,
    /// The CNI network, if the plugin made the cell.
    pub(crate) network: Option<String>,
    /// For each process that is started in the container.
    pub(crate) variables: Vec<(String, String)>,
}

pub(crate) struct ContainerDir<'a> {
    state: &'a Path,
    path: PathBuf,
}

impl<'a> ContainerDir<'a> {
    /// Named by a short digest, since a socket's path may be only 107 bytes long.
    pub(crate) fn of(state: &'a Path, id: &str) -> Self {
        let name = hex::encode(digest(&SHA256, id.as_bytes()).as_ref().split_at(10).0);
        Self { state, path: state.join("containers").join(name) }
    }

    pub(crate) fn all(state: &'a Path) -> Result<impl Iterator<Item = Self>, Problem> {
        Ok(files::entries(&state.join("containers"))?.into_iter().map(move |path| Self { state, path }))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.path.join("socket")
    }

    pub(crate) fn record(&self) -> Result<Option<ContainerRecord>, Problem> {
        Ok(files::read_if_present(&self.path.join(RECORD))?)
    }

    pub(crate) fn save(&self, record: &ContainerRecord) -> Result<(), Problem> {
        Ok(files::write(&self.path.join(RECORD), record)?)
    }

    /// Attaches the container's own cell, in place of any that was left from an earlier start.
    pub(crate) fn attach(
        &self,
        record: &ContainerRecord,
        attachment: Attachment,
    ) -> Result<GuestConfig, Problem> {
        self.release()?;
        // A namesake that makes the attachment fail is not this container's to detach.
        self.save(&ContainerRecord { id: record.id.clone(), ..ContainerRecord::default() })?;
        let policy = attachment.policy.to_string();
        let attached = Control::at(self.state).attach(attachment, Default::default()).map_err(|error| {
            match error.unaccepted().map(|it| it.fingerprint()) {
                Some(fingerprint) => {
                    Problem::Unaccepted { policy, fingerprint: fingerprint.to_owned(), error }
                }
                None => error.into(),
            }
        });
        let guest = attached.and_then(|attached| self.save(record).map(|()| attached.guest));
        // The first error matters more, and the engine releases a container that failed.
        guest.inspect_err(|_| drop(self.release()))
    }

    /// Detaches the container's cell, even while no gateway runs, and forgets the container.
    pub(crate) fn release(&self) -> Result<(), Problem> {
        if let Some(ContainerRecord { cell, owns_cell: true, .. }) = self.record()? {
            Control::at(self.state).detach_or_forget(&cell)?;
        }
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            // While the folder was there, the container counted as able to write.
            removed => removed.map(|()| end_write_periods(self.state)).map_err(at(&self.path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_in_format_1_is_still_read() {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/container.json");
        let record: ContainerRecord = files::read(&sample).unwrap();
        assert_eq!((record.cell.as_str(), record.owns_cell), ("3f9a61c07b2e", true));
        assert_eq!(record.variables[0].0, "SSL_CERT_FILE");
    }
}
