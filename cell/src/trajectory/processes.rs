//! Which programs start, and how their processes end.
//!
//! An `execve` is seen before it is made, and may fail. Most programs confirm their start through
//! their C library. The rest are found at their next held call, by a look, or when they end.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cellgate_policy_lang::Program;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::{Pid, PidfdFlags};

use super::activity::text;
use super::{Activity, ActivityKind, ExecCall, SOON, Sink, is_supervisors_trouble};
use crate::executable::is_executable;
use crate::sys::process::{ExitStatus, exit_status};
use crate::thread::{Held, ImageKey, Thread};

/// Each takes one of the supervisor's descriptors, which connections need too.
const MAX_FOLLOWED: usize = 1024;
const LAUNCHERS_KEPT: usize = 16;
const MAX_ARGUMENTS: usize = 256;
const ARGUMENT_BYTES: usize = 32 << 10;
/// An `execve` that has had no effect after this long is taken to have failed.
const SLOWEST_START: Duration = Duration::from_secs(1);
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

const UNCONFIRMED: &str = "this is what the process asked to run; cellgate did not see whether it started";

pub(super) struct Processes {
    /// By the id on the host of each one's first thread.
    followed: HashMap<Pid, Followed>,
    /// Those whose `execve` is recent, and should succeed.
    expected: Vec<(Pid, Instant)>,
    endings: OwnedFd,
    with_arguments: bool,
    missed: u64,
}

struct Followed {
    handle: OwnedFd,
    pid_in_cell: Option<u32>,
    /// The activity for its end, once it has started a program.
    ending: Option<Activity>,
    asking: Option<Asking>,
}

struct Asking {
    /// What the process ran when it asked.
    image: Option<ImageKey>,
    activity: Activity,
    is_likely: bool,
}

impl Processes {
    pub(super) fn new(with_arguments: bool) -> io::Result<Self> {
        let (followed, expected) = Default::default();
        Ok(Self {
            followed,
            expected,
            endings: epoll::create(CreateFlags::CLOEXEC)?,
            with_arguments,
            missed: 0,
        })
    }

    pub(super) fn endings(&self) -> io::Result<OwnedFd> {
        self.endings.try_clone()
    }

    pub(super) fn is_expectant(&self) -> bool {
        !self.expected.is_empty()
    }

    pub(super) fn before_exec(
        &mut self,
        held: &Held,
        call: &ExecCall,
        launcher: Option<&Program>,
        sink: &Sink,
    ) {
        let is_in_memory = call.path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
        let real = call.thread.resolve(call.path.clone(), true);
        let is_in_doubt = is_in_memory || real.as_ref().is_err_and(is_supervisors_trouble);
        let real = real.ok().filter(|real| is_executable(&call.thread.view_of(real)));
        let is_likely = is_in_doubt || real.is_some();
        let mut activity = self.asked_for(ActivityKind::Started, call, launcher);
        activity.program = real.as_deref().map(text).or(activity.program);

        match self.follow(held) {
            Ok((leader, process)) => {
                process.asking = Some(Asking { image: held.image_key().ok(), activity, is_likely });
                self.expected.retain(|(pid, _)| *pid != leader);
                self.expected.extend(is_likely.then(|| (leader, Instant::now())));
            }
            Err(_) if is_likely => {
                self.missed += 1;
                sink.send(activity.noting(UNCONFIRMED));
            }
            Err(_) => {}
        }
    }

    /// The program as the call names it.
    pub(super) fn asked_for(
        &self,
        kind: ActivityKind,
        call: &ExecCall,
        launcher: Option<&Program>,
    ) -> Activity {
        let lineage = launcher.into_iter().flat_map(|launcher| {
            [launcher.script.as_ref().unwrap_or(&launcher.path)].into_iter().chain(&launcher.launchers)
        });
        let launchers = lineage.filter(|path| path.is_absolute()).take(LAUNCHERS_KEPT).map(|path| text(path));
        let activity = Activity {
            program: Some(text(&call.path)),
            launchers: launchers.collect(),
            ..Activity::new(kind)
        };
        self.adding_arguments(activity, || call.thread.string_list(call.arguments))
    }

    fn follow(&mut self, held: &Held) -> io::Result<(Pid, &mut Followed)> {
        let (leader, is_full) = (held.leader()?, self.followed.len() >= MAX_FOLLOWED);
        let process = match self.followed.entry(leader.0) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if is_full => return Err(io::ErrorKind::QuotaExceeded.into()),
            Entry::Vacant(new) => {
                let handle = rustix::process::pidfd_open(leader.0, PidfdFlags::empty())?;
                epoll::add(&self.endings, &handle, tag(leader.0), EventFlags::IN)?;
                new.insert(Followed { handle, pid_in_cell: leader.id_in_cell(), ending: None, asking: None })
            }
        };
        Ok((leader.0, process))
    }

    pub(super) fn saw(&mut self, held: &Held, program: &Program, sink: &Sink) {
        // Finding the process of a later thread is slow, and a `connect` seldom has anything to announce.
        if self.followed.values().all(|process| process.asking.is_none()) {
            return;
        }
        let Ok(Thread(leader)) = held.leader() else { return };
        let Some(asked) = self.take_if_started(leader, held.image_key()) else { return };
        let seen =
            Activity { launchers: asked.launchers.clone(), ..Activity::by(ActivityKind::Started, program) };
        let seen = self.adding_arguments(seen, || held.thread.strings("cmdline").into_iter().flatten());
        self.announce(leader, if seen.program.is_some() { seen } else { asked }, sink);
    }

    /// Looks for programs without a C library, such as Go's, which start without a word.
    pub(super) fn find_unannounced(&mut self, sink: &Sink) {
        for (pid, since) in std::mem::take(&mut self.expected) {
            let (thread, age) = (Thread(pid), since.elapsed());
            let is_due = age >= SLOWEST_START || (age >= SOON && thread.has_loader().is_ok_and(|has| !has));
            let running = is_due.then(|| thread.executable_path().ok()).flatten();
            if let Some((path, asked)) =
                running.and_then(|path| Some((path, self.take_if_started(pid, thread.image_key())?)))
            {
                let script = asked.program.clone().filter(|named| *named != text(&path));
                self.announce(pid, Activity { program: Some(text(&path)), script, ..asked }, sink);
            } else if age < SLOWEST_START && self.followed.get(&pid).is_some_and(|it| it.asking.is_some()) {
                self.expected.push((pid, since));
            }
        }
    }

    fn take_if_started(&mut self, leader: Pid, image: io::Result<ImageKey>) -> Option<Activity> {
        let has_changed = |asking: &mut Asking| image.is_ok_and(|now| Some(now) != asking.image);
        self.followed.get_mut(&leader)?.asking.take_if(has_changed).map(|asking| asking.activity)
    }

    fn announce(&mut self, leader: Pid, activity: Activity, sink: &Sink) {
        if let Some(process) = self.followed.get_mut(&leader) {
            process.announce(activity, sink);
        }
    }

    /// The activities for processes that have ended, which the caller sends after their last changes to files.
    pub(super) fn take_ended(&mut self, sink: &Sink) -> Vec<Activity> {
        let mut ended = Vec::new();
        let mut space = [MaybeUninit::uninit(); MAX_FOLLOWED];
        let Ok((events, _)) = epoll::wait(&self.endings, &mut space, Some(&AT_ONCE)) else { return ended };
        for event in events {
            let pid = i32::try_from(event.data.u64()).ok().and_then(Pid::from_raw);
            let Some(Entry::Occupied(entry)) = pid.map(|pid| self.followed.entry(pid)) else { continue };
            let (handle, is_reaped) = (&entry.get().handle, { event.flags }.contains(EventFlags::HUP));
            let exit = match exit_status(handle) {
                ExitStatus::Exited(code) => Some(code),
                // With no flags, only its reaping wakes the poll.
                ExitStatus::Unreaped
                    if !is_reaped
                        && epoll::modify(&self.endings, handle, event.data, EventFlags::empty()).is_ok() =>
                {
                    continue;
                }
                ExitStatus::Unreaped | ExitStatus::Untold => None,
            };
            let mut process = entry.remove();
            // A fork of the supervisor may hold a copy of the descriptor, so closing it is not enough.
            let _ = epoll::delete(&self.endings, &process.handle);
            if let Some(asking) = process.asking.take().filter(|asking| asking.is_likely) {
                process.announce(asking.activity.noting(UNCONFIRMED), sink);
            }
            ended.extend(process.ending.map(|ending| Activity { exit, ..ending }));
        }
        ended
    }

    pub(super) fn finish(&mut self, sink: &Sink) {
        if let count @ 1.. = std::mem::take(&mut self.missed) {
            sink.send(Activity::new(ActivityKind::MissedPrograms).noting(format!(
                "{count} programs have no record of their end: more than {MAX_FOLLOWED} ran at once, \
                 or cellgate had no descriptor left"
            )));
        }
    }

    /// An argument is kept whole or not at all, since part of a secret could not be masked.
    fn adding_arguments<L>(&self, mut activity: Activity, list: impl FnOnce() -> L) -> Activity
    where
        L: IntoIterator<Item = OsString>,
    {
        let mut room = ARGUMENT_BYTES;
        for argument in self.with_arguments.then(list).into_iter().flatten().skip(1) {
            let has_room = activity.arguments.len() < MAX_ARGUMENTS;
            let Some(left) = room.checked_sub(argument.len()).filter(|_| has_room) else {
                return activity.noting(format!(
                    "arguments past the first {MAX_ARGUMENTS}, or {ARGUMENT_BYTES} bytes, are left out"
                ));
            };
            room = left;
            activity.arguments.push(argument.to_string_lossy().into_owned());
        }
        activity
    }
}

impl Followed {
    fn announce(&mut self, activity: Activity, sink: &Sink) {
        let (program, script, pid) = (activity.program.clone(), activity.script.clone(), self.pid_in_cell);
        self.ending = Some(Activity { program, script, pid, ..Activity::new(ActivityKind::Ended) });
        sink.send(Activity { pid, ..activity });
    }
}

fn tag(pid: Pid) -> EventData {
    EventData::new_u64(pid.as_raw_pid().unsigned_abs().into())
}
