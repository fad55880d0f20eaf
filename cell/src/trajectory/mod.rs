//! What a cell did besides its traffic: the programs that it ran, and the files that they touched.
//!
//! The seccomp filter holds each `execve` until it has been looked at here. Changes to files come from inotify
//! afterwards (`changes`), unless the policy asks which program made them, or what was read (`files`).

mod activity;
mod allowance;
mod calls;
mod changes;
mod files;
mod processes;
mod sink;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::{Program, Recording};

pub use self::activity::{Activity, ActivityKind};
pub(crate) use self::calls::{ExecCall, FileCall, Trigger};
pub(crate) use self::changes::Changes;
use self::files::Files;
use self::processes::Processes;
pub(crate) use self::sink::Sink;
use crate::thread::{Held, Thread};
use crate::view::Layout;

/// How soon the effect of a call is looked for, if no other call comes first.
const SOON: Duration = Duration::from_millis(20);

pub(crate) struct Recorder {
    sink: Sink,
    processes: Processes,
    files: Files,
    observer: Arc<dyn Observer>,
}

/// What follows the shared folders without holding any call.
pub(crate) trait Observer: Send + Sync {
    /// Deals with every change so far.
    fn catch_up(&self);

    /// The cell asks to make a named pipe at the host's `path`.
    fn before_making_pipe(&self, path: PathBuf);
}

impl Recorder {
    pub(crate) fn new(
        recording: Recording,
        layout: Layout,
        sink: Sink,
        observer: Arc<dyn Observer>,
    ) -> io::Result<Self> {
        let (processes, files) = (Processes::new(recording.arguments)?, Files::new(layout, recording));
        Ok(Self { sink, processes, files, observer })
    }

    /// Readable when a process has ended.
    pub(crate) fn endings(&self) -> io::Result<OwnedFd> {
        self.processes.endings()
    }

    /// When to call [`Self::catch_up`] at the latest.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.processes.is_expectant().then_some(SOON).or(self.files.patience())
    }

    /// Reports what has come of earlier calls, so that it precedes whatever the cell does next.
    pub(crate) fn catch_up(&mut self) {
        self.processes.find_unannounced(&self.sink);
        let ended = self.processes.take_ended(&self.sink);
        self.files.look(!ended.is_empty(), &self.sink);
        self.observer.catch_up();
        ended.into_iter().for_each(|activity| self.sink.send(activity));
    }

    pub(crate) fn before_exec(&mut self, held: &Held, call: &ExecCall, launcher: Option<&Program>) {
        self.processes.before_exec(held, call, launcher, &self.sink);
    }

    /// The thread runs `program`, which is announced unless it has been.
    pub(crate) fn saw(&mut self, held: &Held, program: &Program) {
        self.processes.saw(held, program, &self.sink);
    }

    pub(crate) fn refuse_exec(&mut self, call: &ExecCall, launcher: Option<&Program>, why: &str) {
        self.sink.send(self.processes.asked_for(ActivityKind::Refused, call, launcher).noting(why));
    }

    pub(crate) fn send(&mut self, activity: Activity) {
        self.sink.send(activity);
    }

    /// `program` is asked only about a call that matters.
    pub(crate) fn before_file_call(
        &mut self,
        thread: Thread,
        call: &libc::seccomp_data,
        program: impl FnOnce() -> Arc<Program>,
    ) {
        self.files
            .pipe_made_by(thread, call)
            .into_iter()
            .for_each(|path| self.observer.before_making_pipe(path));
        let targets = self.files.concerned_by(thread, call);
        let Some(program) = (!targets.is_empty()).then(program) else { return };
        if self.processes.is_expectant() && thread.has_loader().is_ok_and(|has| !has) {
            self.saw(&Held::read(thread), &program);
        }
        targets.into_iter().for_each(|target| self.files.before(thread, target, &program, &self.sink));
    }

    /// For a cell that is empty.
    pub(crate) fn finish(&mut self) {
        self.catch_up();
        self.files.finish(&self.sink);
        self.processes.finish(&self.sink);
    }
}

/// If a name cannot be followed for any other reason, the cell's call fails too.
fn is_supervisors_trouble(error: &io::Error) -> bool {
    let troubles = [libc::EAGAIN, libc::EMFILE, libc::ENAMETOOLONG, libc::ENFILE, libc::ENOMEM, libc::EPERM];
    error.raw_os_error().is_some_and(|errno| troubles.contains(&errno))
}
