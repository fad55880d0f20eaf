//! Which socket files the cell has made. Only `bind` makes one, and it leads to that one socket for good.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::programs::FileId;
use crate::sys;

/// Past this, the file that has gone unused the longest is forgotten, and can no longer be reached.
const MAX_FILES: usize = 4096;
const MAX_BINDING: usize = 1024;
/// A `bind` that has had no effect by now has failed.
const BIND_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct OwnSockets {
    /// Sockets whose `bind` has been let through. One that is held here outlives its `close`, so not for long.
    binding: Vec<(OwnedFd, Instant)>,
    /// Each is held open, so that its inode number cannot pass to a socket of the host. With its last use.
    files: HashMap<FileId, (File, Instant)>,
    next_sweep: usize,
}

impl OwnSockets {
    pub(super) fn before_bind(&mut self, socket: OwnedFd) {
        if self.binding.len() == MAX_BINDING {
            self.binding.remove(0);
        }
        self.binding.push((socket, Instant::now()));
    }

    /// How soon to [`Self::catch_up`], if a `bind` is under way.
    pub(super) fn patience(&self) -> Option<Duration> {
        self.binding.last().map(|(_, since)| since.elapsed().max(Duration::from_micros(200)))
    }

    /// Asks each socket for its file. A path would not do: the cell could rename another socket onto it.
    pub(super) fn catch_up(&mut self) {
        for (socket, since) in std::mem::take(&mut self.binding) {
            let is_bound = rustix::net::getsockname(&socket).is_ok_and(|name| name.addr_len() > 2);
            if !is_bound && since.elapsed() < BIND_TIMEOUT {
                self.binding.push((socket, since));
            } else if let Ok(file) = sys::socket::bound_file(&socket).map(File::from)
                && let Ok(status) = file.metadata()
            {
                self.make_room();
                self.files.insert(FileId::from(&status), (file, since));
            }
        }
    }

    /// Fails as the caller's own call should, unless the cell made this socket file.
    pub(super) fn check(&mut self, file: &File) -> io::Result<()> {
        self.catch_up();
        if let Some((_, used)) = self.files.get_mut(&FileId::from(&file.metadata()?)) {
            *used = Instant::now();
            return Ok(());
        }
        // Programs replace a file that has no server, and must be able to tell. No server notices this question:
        // connecting a datagram socket sends nothing, and fails on the type if the server's is another.
        let asked = UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", file.as_raw_fd()));
        Err(asked
            .err()
            .filter(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
            .unwrap_or(Errno::ACCESS.into()))
    }

    fn make_room(&mut self) {
        if self.files.len() >= self.next_sweep {
            self.files.retain(|_, (file, _)| file.metadata().is_ok_and(|status| status.nlink() > 0));
            self.next_sweep = (2 * self.files.len() + 16).min(MAX_FILES);
        }
        if self.files.len() >= MAX_FILES {
            let stalest = self.files.iter().min_by_key(|(_, (_, used))| *used).map(|(&id, _)| id);
            stalest.map(|id| self.files.remove(&id));
        }
    }
}
