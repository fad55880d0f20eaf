//! A network namespace that exists already.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::NamespaceId;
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

    /// Which one the path leads to now.
    pub fn identify(&self) -> Result<NamespaceId, AttachError> {
        let file = open(self.0)?;
        let (Outcome::Cookie(cookie), _) = self.have_done(&file, Task::Identify)? else {
            return Err(Problem::NotANamespace(self.0.to_owned()).into());
        };
        Ok(file.metadata().and_then(|it| NamespaceId::new(cookie, it.ino())).during(Step::Namespaces)?)
    }

    /// Leaves it no way out but the [`Network`], even after that is dropped. Its programs will be unknown.
    /// Any namespace but `id` is left untouched.
    pub fn wire(&self, id: &NamespaceId, other_links: OtherLinks) -> Result<Network, AttachError> {
        self.wire_with(id, other_links, Identity::unavailable())
    }

    /// The [`Network`] that another process wired, from its sockets: DNS, refused datagrams, then the listeners.
    pub fn inherit(sockets: Descriptors) -> Result<Network, AttachError> {
        Ok(Network::adopt(sockets, Vec::new(), Identity::unavailable()).during(Step::Sockets)?)
    }

    pub(super) fn wire_with(
        &self,
        id: &NamespaceId,
        other_links: OtherLinks,
        identity: Identity,
    ) -> Result<Network, AttachError> {
        let replaced = || Problem::Replaced(self.0.display().to_string());
        id.is_of_this_boot().during(Step::Namespaces)?.then_some(()).ok_or_else(replaced)?;
        match self.have_done(&open(self.0)?, Task::Wire(other_links, id.cookie))? {
            (Outcome::Done, sockets) => {
                Ok(Network::adopt(sockets, Vec::new(), identity).during(Step::Sockets)?)
            }
            _ => Err(replaced().into()),
        }
    }

    /// Removes the rules, routes and addresses, if `id` is still there. Drop its [`Network`] first.
    pub fn unwire(&self, id: &NamespaceId) -> Result<(), AttachError> {
        match open(self.0).and_then(|file| self.have_done(&file, Task::Unwire(id.cookie))) {
            Ok(_) | Err(Problem::NoNamespace { .. } | Problem::NotANamespace(_)) => Ok(()),
            Err(problem) => Err(problem.into()),
        }
    }

    fn have_done(&self, namespace: &File, task: Task) -> Result<(Outcome, Descriptors), Problem> {
        let path = self.0.to_owned();
        match helper::run(namespace, task).map_err(|error| Problem::wiring(path.display(), error))? {
            done @ (Outcome::Done | Outcome::Cookie(_), _) => Ok(done),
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
