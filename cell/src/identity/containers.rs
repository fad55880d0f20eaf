//! Who called `connect`, in a cell that is one container or a pod of them.
//!
//! Each container has its own files, and so its own programs. Its runtime installs one filter for
//! the first process and another for each `exec`. All issue marks for the one network.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use cellgate_policy_lang::Selector;
use parking_lot::Mutex;
use rustix::process::Pid;

use super::images::{Adopted, Images};
use super::libraries::Libraries;
use super::marks::Marks;
use super::{Oversight, Shared, Watcher};
use crate::Programs;
use crate::programs::ToolPaths;
use crate::view::Layout;

#[derive(Default)]
pub(super) struct Containers {
    pub(super) marks: Arc<Mutex<Marks>>,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    selectors: Vec<Selector>,
    /// By the runtime's id. Each lasts as long as one of its filters has processes.
    running: HashMap<String, Weak<Shared>>,
}

impl Containers {
    pub(super) fn is_empty(&self) -> bool {
        self.members.lock().running.values().all(|shared| shared.strong_count() == 0)
    }

    /// Resolves the programs of a container that has run none yet: `first` waits in `execve`.
    pub(super) fn admit(&self, id: &str, first: Pid, paths: ToolPaths, listener: OwnedFd) -> io::Result<()> {
        let mut members = self.members.lock();
        let layout = Layout::of_container(first)?;
        let programs = Programs::in_container(&members.selectors, paths, &layout);
        let libraries = Some(Libraries::pin(programs.files(), Layout::of_container(first)?));
        // The host's, since a container may cover its own.
        let proc = File::open("/proc")?.into();
        let images = Mutex::new(Images::new(first, proc, programs, layout)?);
        let shared = Arc::new(Shared { marks: Arc::clone(&self.marks), images, libraries });
        members.running.retain(|_, other| other.strong_count() > 0);
        members.running.insert(id.to_owned(), Arc::downgrade(&shared));
        watch(listener, shared)
    }

    /// A later process is judged against the files as they were when its container started.
    pub(super) fn join(&self, id: &str, listener: OwnedFd) -> io::Result<()> {
        let shared = self.members.lock().running.get(id).and_then(Weak::upgrade);
        watch(listener, shared.ok_or(io::Error::other("the container was not seen to start"))?)
    }

    pub(super) fn adopt(&self, selectors: &[Selector]) -> Vec<Adopted> {
        let mut members = self.members.lock();
        members.selectors = selectors.to_vec();
        let running = members.running.values().filter_map(Weak::upgrade);
        running.map(|shared| shared.images.lock().adopt(selectors)).collect()
    }
}

fn watch(listener: OwnedFd, shared: Arc<Shared>) -> io::Result<()> {
    let watcher = Watcher::new(listener, shared, Oversight::default())?;
    std::thread::Builder::new().name("identity".into()).spawn(move || watcher.run()).map(drop)
}
