//! Turns a container's OCI configuration into a cell's.
//!
//! It is edited as plain JSON, so that whatever cellgate does not know about passes through.

mod process;
mod seccomp;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Value, json};

pub use self::process::OciProcess;
use super::error::{AttachError, Problem};
use crate::view::Root;

/// A bundle's `config.json`.
pub struct OciConfig {
    json: Value,
}

impl OciConfig {
    /// Paths relative to `bundle` are made absolute, so that the result can be saved elsewhere.
    pub fn load(bundle: &Path) -> Result<Self, AttachError> {
        let mut json = read_object(&bundle.join("config.json"))?;
        let anchor = |path: &mut Value| *path = json!(bundle.join(path.as_str().unwrap_or_default()));
        json.pointer_mut("/root/path").map(anchor);
        let binds = list(&mut json, &["mounts"]).iter_mut().filter(|mount| is_bind(mount));
        binds.filter_map(|mount| mount.get_mut("source")).for_each(anchor);
        Ok(Self { json })
    }

    /// The text of the new `config.json`.
    pub fn to_json(&self) -> String {
        self.json.to_string()
    }

    /// One of the container's annotations.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.json.get("annotations")?.get(name)?.as_str()
    }

    /// The container's first process.
    pub fn process(&mut self) -> OciProcess<'_> {
        OciProcess(member(&mut self.json, &["process"]))
    }

    /// The network namespace that the container is to join, if it is not to get a new one.
    pub fn network_namespace(&self) -> Option<&Path> {
        self.namespace("network")?.get("path")?.as_str().filter(|path| !path.is_empty()).map(Path::new)
    }

    /// Gives the container a new network namespace, in place of the host's or one that its engine prepared.
    pub fn own_network_namespace(&mut self) {
        let namespaces = list(&mut self.json, &["linux", "namespaces"]);
        namespaces.retain(|namespace| !is(namespace, "network"));
        namespaces.push(json!({"type": "network"}));
    }

    /// What the container is given of the host's files: the host's path, where it appears, and
    /// whether it can be written.
    pub fn shared(&self) -> impl Iterator<Item = (&Path, &Path, bool)> {
        let is_read_only = self.json.pointer("/root/readonly") == Some(&Value::Bool(true));
        let root = self.root().map(|root| (root, Path::new("/"), !is_read_only));
        let binds = items(self.json.get("mounts")).filter(|mount| is_bind(mount)).filter_map(|mount| {
            let path = |key| mount.get(key)?.as_str().map(Path::new);
            let access = items(mount.get("options")).rfind(|option| *option == "ro" || *option == "rw");
            Some((path("source")?, path("destination")?, access.is_none_or(|access| access == "rw")))
        });
        let overlays = items(self.json.get("mounts")).filter(|mount| is(mount, "overlay")).flat_map(layers);
        root.into_iter().chain(binds).chain(overlays)
    }

    /// Whether the container's image has a file at `path`.
    pub fn image_has(&self, path: &Path) -> bool {
        self.root().and_then(|root| Root::at(root).ok()?.real(path)).is_some_and(|file| file.is_file())
    }

    /// Shows the host's `source` at `destination`, read-only and over all else.
    pub fn show(&mut self, source: &Path, destination: &Path) {
        let options = ["bind", "ro", "nosuid", "nodev", "noexec"];
        let mount = json!({"type": "bind", "source": source, "destination": destination, "options": options});
        list(&mut self.json, &["mounts"]).push(mount);
    }

    /// Has the runtime run `program` at a `stage` such as `poststop`, after the engine's own hooks.
    pub fn add_hook(&mut self, stage: &str, program: &Path, arguments: &[&str], environment: &[String]) {
        let hook = json!({"path": program, "args": arguments, "env": environment});
        list(&mut self.json, &["hooks", stage]).push(hook);
    }

    /// Takes away what would let a program leave the cell or pass for another, and has the runtime
    /// send its seccomp listeners to the [`Container`](super::Container) at `socket`.
    /// Only a container that joins a pod may see processes that are not its own.
    pub fn confine(&mut self, socket: &Path, joins_a_pod: bool) -> Result<(), AttachError> {
        let is_new = |namespace: &Value| namespace.get("path").is_none_or(|path| path == "");
        for (kind, may_join) in [("network", true), ("pid", joins_a_pod), ("mount", false)] {
            self.namespace(kind).filter(|it| may_join || is_new(it)).ok_or(Problem::SharesNamespace(kind))?;
        }
        self.process().confine()?;
        let paths = serde_json::to_string(&self.process().tool_paths()).unwrap_or_default();
        seccomp::confine(member(&mut self.json, &["linux", "seccomp"]), socket, &paths)?;
        // Through a writable /proc a parent can drive its child. But the runtime writes labels there.
        if !self.process().is_labelled() {
            list(&mut self.json, &["linux", "readonlyPaths"]).push("/proc".into());
        }
        Ok(())
    }

    fn root(&self) -> Option<&Path> {
        self.json.pointer("/root/path")?.as_str().map(Path::new)
    }

    fn namespace(&self, kind: &str) -> Option<&Value> {
        items(self.json.pointer("/linux/namespaces")).find(|namespace| is(namespace, kind))
    }
}

fn read_object(path: &Path) -> Result<Value, Problem> {
    let read = || io::Result::Ok(Value::Object(serde_json::from_slice(&fs::read(path)?)?));
    read().map_err(|cause| Problem::Configuration { path: PathBuf::from(path), cause })
}

fn is(entry: &Value, kind: &str) -> bool {
    entry.get("type").is_some_and(|its| its == kind)
}

fn is_bind(mount: &Value) -> bool {
    is(mount, "bind") || items(mount.get("options")).any(|option| option == "bind" || option == "rbind")
}

/// The host's folders that an overlay is made of, as [`OciConfig::shared`] gives them.
fn layers(mount: &Value) -> impl Iterator<Item = (&Path, &Path, bool)> {
    let destination = Path::new(mount.get("destination").and_then(Value::as_str).unwrap_or_default());
    let options = items(mount.get("options")).filter_map(Value::as_str).flat_map(|option| option.split(','));
    let named = options.filter_map(|option| option.split_once('='));
    named.filter(|(name, _)| ["lowerdir", "lowerdir+", "upperdir"].contains(name)).flat_map(
        move |(name, paths)| {
            let paths = paths.split(':').filter(|path| !path.is_empty());
            paths.map(move |path| (Path::new(path), destination, name == "upperdir"))
        },
    )
}

fn items(list: Option<&Value>) -> std::slice::Iter<'_, Value> {
    list.and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default().iter()
}

/// The value at `path`, with objects made on the way wherever there are none.
fn member<'a>(json: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(json, |json, &key| match json {
        Value::Object(members) => members.entry(key).or_insert(Value::Null),
        other => {
            *other = json!({});
            member(other, &[key])
        }
    })
}

fn list<'a>(json: &'a mut Value, path: &[&str]) -> &'a mut Vec<Value> {
    match member(json, path) {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            list(other, &[])
        }
    }
}
