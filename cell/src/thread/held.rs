//! What is known of a thread whose system call is held. Each look into `/proc` is slow, so its users share one.

use std::io;

use super::{ImageKey, ProcessKey, Stat, Thread};
use crate::programs::FileId;

/// None of it can change while the call is held. Confirm afterwards that the call still is.
pub(crate) struct Held {
    pub(crate) thread: Thread,
    stat: Option<Stat>,
    /// Missing for a process that may not be inspected.
    executable: Option<FileId>,
}

impl Held {
    pub(crate) fn read(thread: Thread) -> Self {
        Self { thread, executable: thread.executable_id().ok(), stat: thread.stat().ok() }
    }

    pub(crate) fn image_key(&self) -> io::Result<ImageKey> {
        let (executable, stat) = self.executable.zip(self.stat.as_ref()).ok_or(io::ErrorKind::NotFound)?;
        Ok(ImageKey { executable, addresses: stat.addresses, is_randomised: stat.is_randomised })
    }

    pub(crate) fn process_key(&self) -> io::Result<ProcessKey> {
        match &self.stat {
            Some(stat) if stat.is_leader => Ok(ProcessKey { id: self.thread.0, started: stat.started }),
            _ => self.thread.process_key(),
        }
    }

    pub(crate) fn leader(&self) -> io::Result<Thread> {
        if self.stat.as_ref().is_some_and(|stat| stat.is_leader) {
            Ok(self.thread)
        } else {
            self.thread.leader()
        }
    }
}
