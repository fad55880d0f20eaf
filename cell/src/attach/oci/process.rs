//! The part of an OCI configuration that describes a process, which `exec` gives by itself.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{items, list, read_object};
use crate::attach::error::{AttachError, Problem};
use crate::programs::ToolPaths;
use crate::view::DEFAULT_PATH;

/// They reach only the container's own files and processes.
const HARMLESS: &[&str] = &[
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_IPC_LOCK",
    "CAP_KILL",
    "CAP_MKNOD",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_NICE",
];
/// Engines grant these unasked. One can mark a socket, and the other can give a program false libraries.
const WITHDRAWN: &[&str] = &["CAP_NET_RAW", "CAP_SYS_CHROOT"];

/// A process that a runtime is to start in a container.
pub struct OciProcess<'a>(pub(super) &'a mut Value);

impl OciProcess<'_> {
    /// Rewrites the file that an engine passes to `exec --process`: confined, and then as `edit` leaves it.
    pub fn confine_file(path: &Path, edit: impl FnOnce(&mut OciProcess<'_>)) -> Result<(), AttachError> {
        let mut json = read_object(path)?;
        let mut process = OciProcess(&mut json);
        process.confine()?;
        edit(&mut process);
        let written = fs::write(path, json.to_string());
        Ok(written.map_err(|cause| Problem::Configuration { path: path.to_owned(), cause })?)
    }

    /// The last value of a variable, which is the one that the runtime uses.
    pub fn variable(&self, name: &str) -> Option<&str> {
        items(self.0.get("env")).rev().find_map(|entry| value_of(name, entry))
    }

    /// Sets a variable, or removes it.
    pub fn set_variable(&mut self, name: &str, value: Option<&str>) {
        let variables = list(self.0, &["env"]);
        variables.retain(|entry| value_of(name, entry).is_none());
        variables.extend(value.map(|value| format!("{name}={value}").into()));
    }

    pub(super) fn confine(&mut self) -> Result<(), Problem> {
        // Without any sets, runtimes differ on what a process gets.
        for set in ["ambient", "bounding", "effective", "inheritable", "permitted"] {
            let held = list(self.0, &["capabilities", set]);
            held.retain(|capability| !WITHDRAWN.iter().any(|withdrawn| capability == withdrawn));
            if let Some(other) = held.iter().find(|it| !HARMLESS.iter().any(|harmless| *it == harmless)) {
                return Err(Problem::Capability(other.to_string()));
            }
        }
        Ok(())
    }

    pub(super) fn is_labelled(&self) -> bool {
        let label = |key| self.0.get(key).and_then(Value::as_str).is_some_and(|label| !label.is_empty());
        label("apparmorProfile") || label("selinuxLabel")
    }

    pub(super) fn tool_paths(&self) -> ToolPaths {
        let directories = self.variable("PATH").unwrap_or(DEFAULT_PATH).split(':').map(PathBuf::from);
        let in_home = || Path::new(self.variable("HOME").unwrap_or("/root")).join(".rustup");
        ToolPaths {
            directories: directories.filter(|directory| directory.is_absolute()).collect(),
            rustup_home: Some(self.variable("RUSTUP_HOME").map_or_else(in_home, PathBuf::from)),
        }
    }
}

fn value_of<'a>(name: &str, entry: &'a Value) -> Option<&'a str> {
    entry.as_str()?.strip_prefix(name)?.strip_prefix('=')
}
