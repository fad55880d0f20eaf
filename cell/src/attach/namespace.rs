//! A network namespace that exists already.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::error::{AttachError, Problem};
use super::helper::{self, OWN_NAMESPACE, Outcome, Task};
use crate::channel::Descriptors;
use crate::error::During;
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

/// The network namespace at a path. Its methods block while another process does the work, and
/// need no privilege if the user owns the namespace.
pub struct Namespace<'a>(&'a Path);

impl<'a> Namespace<'a> {
    /// The one at `path`, such as `/run/netns/NAME` or `/proc/PID/ns/net`.
    pub fn at(path: &'a Path) -> Self {
        Self(path)
    }

    /// Leaves it no way out but the [`Network`], even after that is dropped. Its programs will be unknown.
    pub fn wire(&self, other_links: OtherLinks) -> Result<Network, AttachError> {
        self.wire_with(other_links, Identity::unavailable())
    }

    pub(super) fn wire_with(
        &self,
        other_links: OtherLinks,
        identity: Identity,
    ) -> Result<Network, AttachError> {
        Ok(Network::adopt(self.have_done(Task::Wire(other_links))?, identity).during(Step::Sockets)?)
    }

    /// Removes the rules, routes and addresses, if the namespace is still there. Drop its [`Network`] first.
    pub fn unwire(&self) -> Result<(), AttachError> {
        match self.have_done(Task::Unwire) {
            Ok(_) | Err(Problem::NoNamespace { .. } | Problem::NotANamespace(_)) => Ok(()),
            Err(problem) => Err(problem.into()),
        }
    }

    fn have_done(&self, task: Task) -> Result<Descriptors, Problem> {
        let path = self.0.to_owned();
        match helper::run(&open(&path)?, task).map_err(|error| Problem::wiring(path.display(), error))? {
            (Outcome::Done, sockets) => Ok(sockets),
            (Outcome::NotANamespace, _) => Err(Problem::NotANamespace(path)),
            (Outcome::NotOwned, _) => Err(Problem::ForeignNamespace(path)),
            (Outcome::LeadsOut(devices), _) => Err(Problem::AnotherWayOut { path, devices }),
        }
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
