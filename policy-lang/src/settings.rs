//! The `[cell]` and `[upstream]` tables. Paths are absolute, with symbolic links left as they are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::pattern::{FilePattern, HostPattern};
use crate::{Host, Origin, PathGlob, Publication, Secret, Selector};

/// What a cell may see and do, apart from its network rules.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct CellSettings {
    pub(crate) keys_for_run: Vec<String>,
    pub(crate) read: SharedPaths,
    pub(crate) write: SharedPaths,
    pub(crate) devices: SharedPaths,
    pub(crate) default_write: Option<PathBuf>,
    pub(crate) hide: Vec<FilePattern>,
    pub(crate) show: Vec<FilePattern>,
    pub(crate) env: Vec<String>,
    pub(crate) set: BTreeMap<String, String>,
    pub(crate) home: Option<PathBuf>,
    pub(crate) nested_sandbox: bool,
    pub(crate) forward: Vec<u16>,
    pub(crate) git_over_https: Vec<String>,
    pub(crate) publish: Vec<Publication>,
    pub(crate) publish_to_all_users: bool,
    pub(crate) address_pool: Ipv4Net,
    pub(crate) buffer_memory: u64,
    pub(crate) exec: Option<Vec<Selector>>,
    pub(crate) write_git_settings: bool,
    pub(crate) sign_commits: Option<CommitKey>,
    pub(crate) limits: CellLimits,
    pub(crate) recording: Recording,
}

/// The entries of `read`, `write` or `devices`. This machine may lack any of them.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct SharedPaths {
    /// Those that name one path.
    pub paths: Vec<PathBuf>,
    /// The others.
    pub globs: Vec<PathGlob>,
}

impl SharedPaths {
    pub(crate) fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.globs.is_empty()
    }

    /// Paths that together hold all that the entries can mean.
    pub fn tops(&self) -> Vec<PathBuf> {
        self.paths.iter().cloned().chain(self.globs.iter().map(PathGlob::top)).collect()
    }

    /// Each entry, made absolute.
    pub fn entries(&self) -> impl Iterator<Item = String> {
        self.paths
            .iter()
            .map(|path| path.display().to_string())
            .chain(self.globs.iter().map(PathGlob::to_string))
    }
}

/// How much a cell may use. What is `None` is not limited.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CellLimits {
    /// In bytes.
    pub memory: Option<u64>,
    /// Processes and threads at one time.
    pub processes: Option<u64>,
    /// How many processors it may keep busy.
    pub cpus: Option<u64>,
    /// Bytes in each of its in-memory directories.
    pub scratch: Option<u64>,
    /// From the start of its command.
    pub lifetime: Option<Duration>,
}

/// What is recorded of a cell, besides its traffic and the programs that it starts.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Recording {
    /// Each program's arguments.
    pub arguments: bool,
    /// What it creates, changes and removes in the writable directories.
    pub changes: bool,
    /// Which program made each of those changes. It holds up every call that changes a file.
    pub writers: bool,
    /// Which of the owner's files it opens for reading.
    pub reads: bool,
}

/// How origins are reached and verified.
#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    pub(crate) ca_files: Vec<PathBuf>,
    /// `None` stands for the owner's.
    pub(crate) known_hosts: Option<Vec<PathBuf>>,
    pub(crate) proxy: Option<ParentProxy>,
}

/// An HTTP proxy that origins are reached through.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ParentProxy {
    pub(crate) origin: Origin,
    pub(crate) secret: Option<Arc<Secret>>,
    pub(crate) direct: Vec<HostPattern>,
}

impl CellSettings {
    /// The keys that were written, and that mean nothing in a sandbox that cellgate did not make.
    pub fn keys_for_run(&self) -> &[String] {
        &self.keys_for_run
    }

    /// Paths that the cell may read, beyond the system directories and installed tools.
    pub fn read(&self) -> &[PathBuf] {
        &self.read.paths
    }

    /// Paths that the cell may change. By default, the working directory.
    pub fn write(&self) -> &[PathBuf] {
        &self.write.paths
    }

    /// The entries of `read`, `write` and `devices`, globs included.
    pub fn shared(&self) -> [&SharedPaths; 3] {
        [&self.read, &self.write, &self.devices]
    }

    /// Ports of the cell's loopback that mean the same port of `host.cellgate.internal`.
    pub fn forward(&self) -> &[u16] {
        &self.forward
    }

    /// Each `HOST` or `HOST/PATH` whose SSH remotes the cell's git reaches over HTTPS.
    pub fn git_over_https(&self) -> &[String] {
        &self.git_over_https
    }

    /// The working directory, if it is writable without being named: `write` is left out, or holds `"."`.
    pub fn default_write(&self) -> Option<&Path> {
        self.default_write.as_deref()
    }

    /// Whether `hide` has any entry.
    pub fn hides_any(&self) -> bool {
        !self.hide.is_empty()
    }

    /// For each entry of `hide`, the path before its first wildcard. It is empty for a name at any depth.
    pub fn hidden_bases(&self) -> impl Iterator<Item = PathBuf> {
        self.hide.iter().map(FilePattern::base)
    }

    /// Whether `hide` matches this file or folder itself, so that the cell cannot read it.
    pub fn hides(&self, path: &Path) -> bool {
        self.hide.iter().any(|pattern| pattern.matches(path))
    }

    /// Whether `show` matches this file or folder itself, so that only the policy's own secrets are masked in it.
    pub fn shows(&self, path: &Path) -> bool {
        self.show.iter().any(|pattern| pattern.matches(path))
    }

    /// The owner's variables that are passed in, beyond the usual few.
    pub fn env(&self) -> &[String] {
        &self.env
    }

    /// Variables with values of the policy's own.
    pub fn set(&self) -> &BTreeMap<String, String> {
        &self.set
    }

    /// A directory that keeps the cell's home between runs.
    pub fn home(&self) -> Option<&Path> {
        self.home.as_deref()
    }

    /// Whether programs in the cell may build sandboxes of their own.
    pub fn nested_sandbox(&self) -> bool {
        self.nested_sandbox
    }

    /// Ports of the cell that appear on the owner's loopback.
    pub fn publish(&self) -> &[Publication] {
        &self.publish
    }

    /// Whether they serve every user of the host, and not only the owner and root.
    pub fn publish_to_all_users(&self) -> bool {
        self.publish_to_all_users
    }

    /// The range that the cell's DNS answers from.
    pub fn address_pool(&self) -> Ipv4Net {
        self.address_pool
    }

    /// The most that the proxy buffers on the cell's behalf, in bytes.
    pub fn buffer_memory(&self) -> u64 {
        self.buffer_memory
    }

    /// The only programs that may start. `None` if any may.
    pub fn exec(&self) -> Option<&[Selector]> {
        self.exec.as_deref()
    }

    /// Whether the cell may change the hooks and settings of a git repository.
    pub fn write_git_settings(&self) -> bool {
        self.write_git_settings
    }

    /// The key that its git signs with, if it may sign.
    pub fn sign_commits(&self) -> Option<&CommitKey> {
        self.sign_commits.as_ref()
    }

    /// How much it may use.
    pub fn limits(&self) -> CellLimits {
        self.limits
    }

    /// What is recorded of it.
    pub fn recording(&self) -> Recording {
        self.recording
    }
}

impl UpstreamSettings {
    /// PEM files of roots to trust beyond the system's.
    pub fn ca_files(&self) -> &[PathBuf] {
        &self.ca_files
    }

    /// The parent proxy, if there is one.
    pub fn proxy(&self) -> Option<&ParentProxy> {
        self.proxy.as_ref()
    }
}

impl ParentProxy {
    /// Where it listens.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The secret that holds `USER:PASSWORD` for it. No rule can send this secret to an origin.
    pub fn secret(&self) -> Option<&Arc<Secret>> {
        self.secret.as_ref()
    }

    /// Whether `host` is dialled directly. The owner's loopback always is.
    pub fn is_bypassed_by(&self, host: &Host) -> bool {
        host.is_owner_loopback() || self.direct.iter().any(|pattern| pattern.matches(host))
    }
}

/// Which key `[cell] sign_commits` signs with.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum CommitKey {
    /// The one that the owner's git names, or failing that the owner's only one.
    Owners,
    /// The secret of this name.
    Secret(String),
}
