//! An existing network namespace.

use std::path::{self, Path, PathBuf};
use std::{fmt, fs};

use cellgate_cell::{Namespace, NamespaceId, Network, OtherLinks};
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};

/// A network namespace, by a path that `serve` can open.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Netns {
    path: PathBuf,
    other_links: OtherLinks,
    /// If the path is under `/proc/PID`: what tells that process from a later one with its id.
    process: Option<String>,
}

impl Netns {
    /// One that must have no other way out.
    pub fn at(path: &Path) -> Self {
        let path = path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self { process: process_behind(&path), path, other_links: OtherLinks::Refuse }
    }

    /// A pod's, which is cut off from the pod network.
    pub fn of_pod(path: &Path) -> Self {
        Self { other_links: OtherLinks::Cut, ..Self::at(path) }
    }

    pub(super) fn is_named(&self, path: &Path) -> bool {
        self.path == path
    }

    pub(super) fn identify(&self) -> Result<NamespaceId, GatewayError> {
        Ok(Namespace::at(self.path()?).identify()?)
    }

    /// A path to the namespace `id`, which may have outlasted its name.
    pub(super) fn path_to(&self, id: &NamespaceId) -> PathBuf {
        id.find(self.path().ok()).ok().flatten().unwrap_or_else(|| self.path.clone())
    }

    pub(super) fn wire(&self, id: &NamespaceId) -> Result<Network, GatewayError> {
        Ok(Namespace::at(&self.path_to(id)).wire(id, self.other_links)?)
    }

    pub(super) fn unwire(&self, id: &NamespaceId) -> Result<(), GatewayError> {
        Ok(Namespace::at(&self.path_to(id)).unwire(id)?)
    }

    /// Fails if the path was under a process that has ended.
    pub(super) fn path(&self) -> Result<&Path, Problem> {
        let is_same = process_behind(&self.path) == self.process;
        if is_same { Ok(&self.path) } else { Err(Problem::ProcessGone(self.path.clone())) }
    }
}

impl fmt::Display for Netns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

/// The boot, and the time since then at which the process started.
fn process_behind(path: &Path) -> Option<String> {
    const START_TIME_AFTER_NAME: usize = 19;
    let process = path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse::<u32>().ok()?;
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    Some(format!(
        "{} {}",
        boot.as_deref().map_or("", str::trim),
        after_name.split_whitespace().nth(START_TIME_AFTER_NAME)?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_not_followed_into_another_process() {
        let netns = Netns::at(format!("/proc/{}/ns/net", std::process::id()).as_ref());
        assert!(netns.process.is_some() && netns.path().is_ok());
        assert!(Netns { process: Some("an-earlier-boot 7".into()), ..netns }.path().is_err());
    }
}
