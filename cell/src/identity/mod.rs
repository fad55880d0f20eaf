//! Who called `connect`.
//!
//! The seccomp filter holds each caller until a thread here has identified it and marked its
//! socket with the number of a record. The accepted socket inherits the mark, so the answer stays
//! right even if the caller has since exited or become another program.

mod containers;
mod images;
mod libraries;
mod local_dials;
mod marks;
pub(crate) mod remote;
mod unix;
mod watcher;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use cellgate_policy_lang::{Caller, Policy};
use parking_lot::Mutex;
use rustix::process::Pid;

use self::images::Images;
use self::libraries::Libraries;
pub(crate) use self::local_dials::LocalDials;
use self::marks::Marks;
use self::remote::Remote;
pub(crate) use self::watcher::Oversight;
use self::watcher::Watcher;
use crate::thread::Thread;
use crate::view::Layout;
use crate::{Programs, sys};

/// Tells which program in a cell made a connection.
#[derive(Clone)]
pub struct Identity {
    /// Missing if the cell's programs cannot be watched.
    shared: Option<Arc<Shared>>,
    /// In its place, if the cell is made of containers.
    containers: Option<Arc<Remote>>,
}

struct Shared {
    marks: Arc<Mutex<Marks>>,
    images: Mutex<Images>,
    /// Only a container can change those that its programs load.
    libraries: Option<Libraries>,
}

impl Identity {
    /// Answers the cell's held system calls on a thread that ends with the cell.
    pub(crate) fn watch(
        listener: OwnedFd,
        init: Pid,
        proc: OwnedFd,
        programs: Programs,
        layout: Layout,
        oversight: Oversight,
    ) -> io::Result<Self> {
        // Better to stop here, with a remedy, than to refuse every connection later.
        Thread(init).descriptor(0)?;
        let images = Mutex::new(Images::new(init, proc, programs, layout)?);
        let shared = Arc::new(Shared { marks: Arc::default(), images, libraries: None });
        let watcher = Watcher::new(listener, Arc::clone(&shared), oversight)?;
        std::thread::Builder::new().name("identity".into()).spawn(move || watcher.run())?;
        Ok(Self { shared: Some(shared), containers: None })
    }

    /// For a cell whose programs cannot be known.
    pub fn unavailable() -> Self {
        Self { shared: None, containers: None }
    }

    /// Makes the `programs` of a new policy match too, and returns what the owner should know about them.
    ///
    /// A file that the cell can write keeps its pin from the cell's start, and is not trusted without one.
    /// A running program gains the selectors that name it or its read-only script; what it starts
    /// from now on counts as its child. It reads files, and holds up the cell's programs meanwhile.
    pub fn adopt(&self, policy: &Policy) -> Vec<String> {
        if let Some(containers) = &self.containers {
            return containers.adopt(policy).unwrap_or_else(|cause| {
                vec![format!("its containers cannot be told of new programs: {cause}. Restart them")]
            });
        }
        let adopted = self.shared.as_ref().map(|shared| shared.images.lock().adopt(policy.selectors()));
        adopted.map(|adopted| adopted.warnings(policy)).unwrap_or_default()
    }

    /// The program behind a socket accepted from one of the cell's listeners. It answers once
    /// for each connection, and never waits for the cell.
    pub fn caller(&self, accepted: BorrowedFd<'_>) -> Caller {
        let marked = || {
            let dialled = SocketAddr::try_from(rustix::net::getsockname(accepted).ok()?).ok()?;
            Some((sys::socket::mark(accepted).ok()?, dialled))
        };
        let program = match (&self.shared, &self.containers) {
            (Some(shared), _) => marked().and_then(|(mark, to)| shared.marks.lock().redeem(mark, to)),
            (_, Some(containers)) => marked().and_then(|(mark, to)| containers.redeem(mark, to)),
            (None, None) => return Caller::Unknown,
        };
        program.map_or(Caller::Unmarked, Caller::Known)
    }

    /// The program behind a refused datagram. It grants nothing, so the mark is not used up.
    pub(crate) fn sender(&self, mark: u32) -> Caller {
        let program = match (&self.shared, &self.containers) {
            (Some(shared), _) => shared.marks.lock().peek(mark),
            (_, Some(containers)) => containers.peek(mark),
            (None, None) => return Caller::Unknown,
        };
        program.map_or(Caller::Unmarked, Caller::Known)
    }
}
