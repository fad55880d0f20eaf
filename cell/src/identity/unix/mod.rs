//! Keeps a cell from the host's Unix sockets where Landlock cannot: before Linux 7.1, and with `nested_sandbox`.
//!
//! A socket file in a shared directory can be reached by `connect`, or by a datagram with an address. Checking such
//! a call and letting it go on would prove nothing, since another thread can change its address, the file, or the
//! socket that its number stands for. So a call goes on only if none of that could matter. Any other is copied,
//! checked, and made by the broker in pid 1, on the very socket and file that were checked.

mod message;
mod own;
mod proxied;

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::Pid;

use self::own::OwnSockets;
use self::proxied::{Proxied, Socket};
use crate::channel::Channel;
use crate::seccomp::SocketCall;
use crate::sys::confine::Listener;
use crate::thread::{ImageKey, Thread};

/// Calls that block at one time. Each has a thread here.
const MAX_WAITING: usize = 1024;
/// Once this many programs have shared descriptors, all are taken to.
const MAX_SHARING: usize = 1 << 17;

pub(super) struct UnixGuard {
    shared: Arc<Shared>,
    init: Pid,
    /// Programs in which two processes have shared descriptors. `execve` ends that.
    sharing: Mutex<HashSet<ImageKey>>,
}

struct Shared {
    listener: Arc<Listener>,
    broker: Mutex<Channel>,
    own: Mutex<OwnSockets>,
}

impl UnixGuard {
    pub(super) fn new(listener: Arc<Listener>, broker: OwnedFd, init: Pid) -> Self {
        Self {
            shared: Arc::new(Shared { listener, broker: Mutex::new(broker.into()), own: Mutex::default() }),
            init,
            sharing: Mutex::default(),
        }
    }

    /// How soon [`Self::catch_up`] should be called, if no call comes first.
    pub(super) fn patience(&self) -> Option<Duration> {
        self.shared.own.lock().patience()
    }

    pub(super) fn catch_up(&self) {
        self.shared.own.lock().catch_up();
    }

    /// Answers the call, now or from another thread. What cannot be examined fails.
    pub(super) fn answer(&self, call: SocketCall, notification: &libc::seccomp_notif) {
        let listener = &self.shared.listener;
        let handled = match self.examine(call, notification) {
            Ok(None) => listener.resume(notification),
            Ok(Some(proxied)) => self.perform(proxied),
            Err(cause) => Err(cause),
        };
        if let Err(cause) = handled {
            // This fails only if the caller has been killed.
            listener.fail(notification, cause.raw_os_error().unwrap_or(libc::EACCES)).ok();
        }
    }

    /// `None` if the caller may make the call itself.
    fn examine(&self, call: SocketCall, notification: &libc::seccomp_notif) -> io::Result<Option<Proxied>> {
        let (thread, [number, ..]) = (Thread::new(notification.pid)?, notification.data.args);
        // Pid 1 is cellgate's own code, and only reports to the supervisor.
        if thread.0 == self.init {
            return Ok(None);
        }
        if call == SocketCall::Share {
            let (key, mut sharing) = (thread.image_key()?, self.sharing.lock());
            let has_room = sharing.len() < MAX_SHARING;
            sharing.extend(has_room.then_some(key));
            return Ok(None);
        }
        let socket = || Socket::new(thread.descriptor(number)?);
        if call == SocketCall::Bind {
            // It reaches nobody. If it goes unseen, its file is only out of the cell's own reach.
            if let Some(socket) = socket().ok().filter(|socket| socket.takes_paths(call)) {
                self.shared.listener.confirm(notification)?;
                self.shared.own.lock().before_bind(socket.handle);
            }
            return Ok(None);
        }
        // In this order: a lone thread that is held cannot come to share its descriptors.
        let (is_alone, socket) = (thread.is_alone()? && !self.may_share(thread)?, socket()?);
        if is_alone && !socket.takes_paths(call) {
            return Ok(None);
        }
        Ok(Some(Proxied::new(Arc::clone(&self.shared), *notification, call, thread, socket)))
    }

    fn may_share(&self, thread: Thread) -> io::Result<bool> {
        let sharing = self.sharing.lock();
        Ok(!sharing.is_empty() && (sharing.len() >= MAX_SHARING || sharing.contains(&thread.image_key()?)))
    }

    fn perform(&self, mut proxied: Proxied) -> io::Result<()> {
        if proxied.try_now() {
            return Ok(());
        }
        if Arc::strong_count(&self.shared) > MAX_WAITING {
            proxied.answer(Err(Errno::NOBUFS.into()));
            return Ok(());
        }
        std::thread::Builder::new().name("socket-call".into()).spawn(move || proxied.wait()).map(drop)
    }
}
