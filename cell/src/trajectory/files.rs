//! What became of the files that the cell's calls named.
//!
//! A call is seen before it is made, and may fail. So the file is compared with how it was, afterwards.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::{Program, Recording};

use super::activity::text;
use super::allowance::{self, Allowance};
use super::calls::{Effect, FileCall, holds_changes};
use super::{Activity, ActivityKind, SOON, Sink, is_supervisors_trouble};
use crate::thread::Thread;
use crate::view::Layout;

/// Files that are open for writing and have not changed yet, or whose call failed.
const MAX_WATCHED: usize = 4096;
/// So few can all be looked at whenever a process ends.
const FEW: usize = 64;
const PROMPT_LOOKS: u8 = 4;
/// A file that a program reads again is recorded again only after this many others.
const READS_REMEMBERED: usize = 4096;

pub(super) struct Files {
    layout: Layout,
    recording: Recording,
    /// By path in the cell.
    watched: HashMap<PathBuf, Watch>,
    /// Those that were named last, with how many more times each is looked at promptly.
    recent: Vec<(PathBuf, u8)>,
    read: HashSet<(PathBuf, PathBuf)>,
    allowance: Allowance,
}

struct Watch {
    on_host: PathBuf,
    before: Option<Stamp>,
    program: Arc<Program>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
struct Stamp {
    inode: u64,
    mode: u32,
    /// Length and change time. A folder's follow from its entries, which have records of their own.
    content: Option<(u64, i64, i64)>,
}

impl Stamp {
    /// `None` if there is no such file.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        match fs::symlink_metadata(path) {
            Ok(file) => {
                let content = (!file.is_dir()).then(|| (file.len(), file.ctime(), file.ctime_nsec()));
                Ok(Some(Self { inode: file.ino(), mode: file.mode(), content }))
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A hidden file has no permissions at all.
    fn is_readable_file(self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG && self.mode & 0o444 != 0
    }
}

impl Files {
    pub(super) fn new(layout: Layout, recording: Recording) -> Self {
        let (watched, recent, read, allowance) = Default::default();
        Self { layout, recording, watched, recent, read, allowance }
    }

    pub(super) fn patience(&self) -> Option<Duration> {
        let has_more_to_say = !self.watched.is_empty() || self.allowance.missed > 0;
        (!self.recent.is_empty()).then_some(SOON).or(has_more_to_say.then_some(allowance::PERIOD))
    }

    pub(super) fn concerned_by(&mut self, thread: Thread, call: &libc::seccomp_data) -> Vec<Target> {
        let Some(file_call) = FileCall::from_number(call.nr) else { return Vec::new() };
        let targets = file_call.targets(thread, &call.args).and_then(|named| {
            let targets = named.into_iter().map(|(path, effect)| self.target(thread, path, effect));
            targets.filter_map(Result::transpose).collect()
        });
        targets.unwrap_or_else(|error| {
            self.allowance.missed += u64::from(is_supervisors_trouble(&error));
            Vec::new()
        })
    }

    /// Where on the host a call would make a named pipe.
    pub(super) fn pipe_made_by(&self, thread: Thread, call: &libc::seccomp_data) -> Option<PathBuf> {
        let (path, _) = FileCall::making_a_node(call.nr)?.targets(thread, &call.args).ok()?.pop()?;
        let on_host = self.layout.owners_file_at(&thread.resolve(path, false).ok()?, true)?;
        on_host.symlink_metadata().is_err().then_some(on_host)
    }

    fn target(&self, thread: Thread, path: PathBuf, effect: Effect) -> io::Result<Option<Target>> {
        let is_read = effect == Effect::Reads;
        if !(if is_read { self.recording.reads } else { holds_changes(self.recording) }) {
            return Ok(None);
        }
        let path = thread.resolve(path, is_read || effect == Effect::Writes)?;
        let on_host = self.layout.owners_file_at(&path, !is_read);
        Ok(on_host.map(|on_host| Target { path, on_host, effect }))
    }

    pub(super) fn before(&mut self, thread: Thread, target: Target, program: &Arc<Program>, sink: &Sink) {
        let Target { path, on_host, effect } = target;
        self.compare(&path, sink);
        if effect == Effect::Reads {
            return self.reading(thread, path, program, sink);
        }
        let Ok(before) = Stamp::of(&on_host) else { return };
        if matches!((effect, before), (Effect::Makes, Some(_)) | (Effect::Removes, None)) {
            return;
        }
        if self.watched.len() >= MAX_WATCHED {
            self.give_up_watching(sink);
        }
        self.recent.push((path.clone(), PROMPT_LOOKS));
        self.watched.insert(path, Watch { on_host, before, program: Arc::clone(program) });
    }

    fn reading(&mut self, thread: Thread, path: PathBuf, program: &Program, sink: &Sink) {
        if !Stamp::of(&thread.view_of(&path)).is_ok_and(|stamp| stamp.is_some_and(Stamp::is_readable_file)) {
            return;
        }
        if self.read.len() >= READS_REMEMBERED {
            self.read.clear();
        }
        if self.read.insert((program.script.as_ref().unwrap_or(&program.path).clone(), path.clone())) {
            self.report(ActivityKind::Read, &path, program, sink);
        }
    }

    pub(super) fn look(&mut self, has_a_process_ended: bool, sink: &Sink) {
        for (path, looks) in std::mem::take(&mut self.recent) {
            self.compare(&path, sink);
            if looks > 1 && self.watched.contains_key(&path) {
                self.recent.push((path, looks - 1));
            }
        }
        if self.allowance.replenish() {
            self.compare_all(sink);
            self.own_up(sink);
        } else if has_a_process_ended && self.watched.len() <= FEW {
            self.compare_all(sink);
        }
    }

    pub(super) fn finish(&mut self, sink: &Sink) {
        self.compare_all(sink);
        self.allowance.missed +=
            self.watched.values().filter(|watch| Stamp::of(&watch.on_host).is_err()).count() as u64;
        self.own_up(sink);
    }

    fn give_up_watching(&mut self, sink: &Sink) {
        self.compare_all(sink);
        self.allowance.missed += self.watched.len() as u64;
        self.watched.clear();
    }

    fn compare_all(&mut self, sink: &Sink) {
        let mut paths: Vec<PathBuf> = self.watched.keys().cloned().collect();
        paths.sort();
        paths.iter().for_each(|path| self.compare(path, sink));
    }

    /// Reports a watched file that is not as it was, and stops watching it.
    fn compare(&mut self, path: &Path, sink: &Sink) {
        let Some(watch) = self.watched.get(path) else { return };
        let kind = match (watch.before, Stamp::of(&watch.on_host)) {
            (None, Ok(Some(_))) => ActivityKind::Created,
            (Some(_), Ok(None)) => ActivityKind::Removed,
            (Some(before), Ok(Some(now))) if before != now => ActivityKind::Changed,
            _ => return,
        };
        if let Some(watch) = self.watched.remove(path) {
            self.report(kind, path, &watch.program, sink);
        }
    }

    fn report(&mut self, kind: ActivityKind, path: &Path, program: &Program, sink: &Sink) {
        if self.allowance.spend() {
            sink.send(Activity { file: Some(text(path)), ..Activity::by(kind, program) });
        }
    }

    fn own_up(&mut self, sink: &Sink) {
        self.allowance.take_missed().into_iter().for_each(|missed| sink.send(missed));
    }
}

/// One of the owner's files that a call names.
pub(super) struct Target {
    path: PathBuf,
    on_host: PathBuf,
    effect: Effect,
}
