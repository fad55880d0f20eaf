//! A network namespace that exists already.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::error::{AttachError, Problem};
use super::helper::{self, OWN_NAMESPACE, Outcome};
use crate::error::During;
use crate::network::borrowed::Wiring;
use crate::programs::FileId;
use crate::{Identity, Network, Step};

/// What to do about devices that lead out of a namespace.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum OtherLinks {
    /// The namespace is not wired.
    Refuse,
    /// They are taken down for good: a container engine adds them unasked.
    Cut,
}

/// A wired namespace. It has no way out but the [`Network`], even after this is dropped.
pub struct Namespace(Wiring);

impl Namespace {
    /// Wires the namespace at `path`, whose programs will be unknown. It needs no privilege if the
    /// user owns the namespace. Blocks while another process does the work.
    pub fn wire(path: &Path, other_links: OtherLinks) -> Result<(Self, Network), AttachError> {
        Self::wire_with(path, other_links, Identity::unavailable())
    }

    pub(super) fn wire_with(
        path: &Path,
        other_links: OtherLinks,
        identity: Identity,
    ) -> Result<(Self, Network), AttachError> {
        let namespace = open(path)?;
        let (outcome, mut sockets) =
            helper::wire(&namespace, other_links).map_err(|error| Problem::wiring(path.display(), error))?;
        let path = path.to_owned();
        match outcome {
            Outcome::Wired => {
                let wiring = Wiring::adopt(&mut sockets).during(Step::Sockets)?;
                Ok((Self(wiring), Network::adopt(sockets, identity).during(Step::Sockets)?))
            }
            Outcome::NotANamespace => Err(Problem::NotANamespace(path).into()),
            Outcome::NotOwned => Err(Problem::ForeignNamespace(path).into()),
            Outcome::LeadsOut(devices) => Err(Problem::AnotherWayOut { path, devices }.into()),
        }
    }

    /// Removes the rules, routes and addresses. The namespace then has no route at all.
    pub fn remove(self) -> Result<(), AttachError> {
        Ok(self.0.remove().during(Step::Addresses)?)
    }
}

fn open(path: &Path) -> Result<File, Problem> {
    let unavailable = |cause| Problem::NoNamespace { path: path.to_owned(), cause };
    let metadata = path.metadata().map_err(unavailable)?;
    // Opening a device or a pipe could block, or set something off.
    if !metadata.is_file() {
        return Err(Problem::NotANamespace(path.to_owned()));
    }
    if FileId::from(&metadata) == FileId::from(&fs::metadata(OWN_NAMESPACE).during(Step::Namespaces)?) {
        return Err(Problem::OwnNamespace(path.to_owned()));
    }
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(unavailable)
}
