//! An attached cell as it is stored.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Attachment;
use crate::error::GatewayError;
use crate::source::SourceId;
use crate::stored;

/// Version 1 has no `source_id`, and no piped policy.
const VERSION: u32 = 2;

/// All that is needed to bring the cell back.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Saved {
    pub(super) attachment: Attachment,
    /// The certificate and key that the cell has been told to trust. Missing until it is first opened.
    pub(super) authority: Option<String>,
    /// Of the policy that the owner last put in force.
    pub(super) fingerprint: String,
    pub(super) revoked: bool,
    /// Which namespace or device it is, if it is either.
    pub(super) source_id: Option<SourceId>,
}

impl Saved {
    pub(super) fn new(attachment: Attachment) -> Self {
        Self { attachment, authority: None, fingerprint: String::new(), revoked: false, source_id: None }
    }

    pub(super) fn folder(state: &Path) -> PathBuf {
        state.join("cells")
    }

    pub(super) fn path(state: &Path, cell: &str) -> PathBuf {
        Self::folder(state).join(format!("{cell}.json"))
    }

    pub(super) fn read(path: &Path) -> Result<Self, GatewayError> {
        stored::read_up_to(path, VERSION)
    }

    pub(super) fn write(&self, path: &Path) -> Result<(), GatewayError> {
        stored::write_version(path, VERSION, self)
    }
}

/// Keeps a cell whose sandbox is gone from coming back, when there is no gateway to detach it.
pub(crate) fn forget(state: &Path, cell: &str) -> Result<(), GatewayError> {
    stored::remove(&Saved::path(state, cell))
}

#[cfg(test)]
mod tests {
    use cellgate_certs::Authority;

    use super::*;

    fn sample(name: &str) -> Saved {
        Saved::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)).unwrap()
    }

    #[test]
    fn a_cell_saved_in_format_1_still_opens() {
        let Saved { attachment, authority, revoked, source_id, .. } = sample("format-1/cell.json");

        assert_eq!((attachment.source.to_string().as_str(), source_id), ("listen 127.0.0.1:3128", None));
        assert_eq!(attachment.policy.to_string(), "/etc/cellgate/review.toml preset:pypi");
        assert!(
            revoked && attachment.source.variables(&attachment.name)[0].1.starts_with("http://review:0f")
        );
        assert!(Authority::restore("review", &authority.unwrap()).unwrap().server_for("api.test").is_ok());
    }

    #[test]
    fn cells_saved_in_format_2_still_open() {
        let (namespace, interface) = (sample("format-2/namespace.json"), sample("format-2/interface.json"));

        assert!(matches!(namespace.source_id, Some(SourceId::Namespace(_))));
        assert_eq!(
            namespace.attachment.policy.load().unwrap().sources().next().unwrap().text(),
            "version = 1\n"
        );
        assert!(matches!(interface.source_id, Some(SourceId::Interface(_))));
        assert_eq!(interface.attachment.source.to_string(), "interface tap0");
    }
}
