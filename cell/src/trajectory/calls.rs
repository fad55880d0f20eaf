//! The system calls that name a file or a program, and where their arguments are.

use std::io;
use std::path::PathBuf;

use cellgate_policy_lang::Recording;
use libc::{c_int, c_long};

use crate::thread::Thread;

/// Newer than the libc crate's tables, and the same on every architecture.
const SYS_FCHMODAT2: c_long = 452;
/// The kernel's limit, for a directory and for a path relative to it.
const MAX_PATH: usize = 2 * 4096;
const WRITING: c_int = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;

/// What a call does to a name.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Effect {
    Reads,
    /// To the file that it leads to, which may be made.
    Writes,
    /// Unless it exists.
    Makes,
    Removes,
    Replaces,
}

/// Which arguments name a file: a descriptor, a path, or a path relative to a descriptor.
#[derive(Clone, Copy)]
struct Name(Option<usize>, Option<usize>);

const fn plain(path: usize) -> Name {
    Name(None, Some(path))
}

const fn at(directory: usize) -> Name {
    Name(Some(directory), Some(directory + 1))
}

#[derive(Clone, Copy)]
pub(crate) struct FileCall(Shape);

#[derive(Clone, Copy)]
enum Shape {
    One(Name, Effect),
    Rename(Name, Name),
    /// With the position of its flags.
    Open(Name, u32),
    /// `mknod`, with the position of its mode.
    Node(Name, u32),
    /// `openat2`, whose flags lie in memory.
    OpenHow,
}

const FILE_CALLS: &[(c_long, Shape)] = &[
    (libc::SYS_openat, Shape::Open(at(0), 2)),
    (libc::SYS_openat2, Shape::OpenHow),
    (libc::SYS_truncate, Shape::One(plain(0), Effect::Writes)),
    (libc::SYS_fchmod, Shape::One(Name(Some(0), None), Effect::Writes)),
    (libc::SYS_fchmodat, Shape::One(at(0), Effect::Writes)),
    (SYS_FCHMODAT2, Shape::One(at(0), Effect::Writes)),
    (libc::SYS_mkdirat, Shape::One(at(0), Effect::Makes)),
    (libc::SYS_mknodat, Shape::Node(at(0), 2)),
    (libc::SYS_linkat, Shape::One(at(2), Effect::Makes)),
    (libc::SYS_symlinkat, Shape::One(at(1), Effect::Makes)),
    (libc::SYS_unlinkat, Shape::One(at(0), Effect::Removes)),
    (libc::SYS_renameat2, Shape::Rename(at(0), at(2))),
];

#[cfg(target_arch = "x86_64")]
const OLDER_FILE_CALLS: &[(c_long, Shape)] = &[
    (libc::SYS_open, Shape::Open(plain(0), 1)),
    (libc::SYS_creat, Shape::One(plain(0), Effect::Writes)),
    (libc::SYS_chmod, Shape::One(plain(0), Effect::Writes)),
    (libc::SYS_mkdir, Shape::One(plain(0), Effect::Makes)),
    (libc::SYS_mknod, Shape::Node(plain(0), 1)),
    (libc::SYS_link, Shape::One(plain(1), Effect::Makes)),
    (libc::SYS_symlink, Shape::One(plain(1), Effect::Makes)),
    (libc::SYS_unlink, Shape::One(plain(0), Effect::Removes)),
    (libc::SYS_rmdir, Shape::One(plain(0), Effect::Removes)),
    (libc::SYS_rename, Shape::Rename(plain(0), plain(1))),
    (libc::SYS_renameat, Shape::Rename(at(0), at(2))),
];
/// `renameat`, which the libc crate does not list here.
#[cfg(target_arch = "aarch64")]
const OLDER_FILE_CALLS: &[(c_long, Shape)] = &[(38, Shape::Rename(at(0), at(2)))];

/// When the filter holds a call.
pub(crate) enum Trigger {
    Always,
    WithFlags { argument: u32, any_of: c_int },
}

impl FileCall {
    /// The calls to hold, for what is to be recorded. Making a named pipe always is, so that the cell's own
    /// can be told from the host's.
    pub(crate) fn triggers(recording: Recording) -> impl Iterator<Item = (c_long, Trigger)> {
        FILE_CALLS.iter().chain(OLDER_FILE_CALLS).filter_map(move |&(number, shape)| match shape {
            Shape::Open(..) | Shape::OpenHow if recording.reads => Some((number, Trigger::Always)),
            Shape::Node(_, argument) if !holds_changes(recording) => {
                Some((number, Trigger::WithFlags { argument, any_of: libc::S_IFIFO.cast_signed() }))
            }
            _ if !holds_changes(recording) => None,
            Shape::Open(_, argument) => Some((number, Trigger::WithFlags { argument, any_of: WRITING })),
            _ => Some((number, Trigger::Always)),
        })
    }

    pub(super) fn making_a_node(number: c_int) -> Option<Self> {
        Self::from_number(number).filter(|call| matches!(call.0, Shape::Node(..)))
    }

    pub(super) fn from_number(number: c_int) -> Option<Self> {
        let mut calls = FILE_CALLS.iter().chain(OLDER_FILE_CALLS);
        calls.find(|(call, _)| *call == c_long::from(number)).map(|&(_, shape)| Self(shape))
    }

    /// The absolute paths that the call names, with links not yet followed.
    pub(super) fn targets(self, thread: Thread, arguments: &[u64; 6]) -> io::Result<Vec<(PathBuf, Effect)>> {
        let effects = match self.0 {
            Shape::One(name, effect) => vec![(name, effect)],
            Shape::Node(name, _) => vec![(name, Effect::Makes)],
            Shape::Rename(from, to) => vec![(from, Effect::Removes), (to, Effect::Replaces)],
            Shape::Open(name, flags) => opening(name, argument(arguments, flags as usize)),
            Shape::OpenHow => opening(at(0), thread.word(argument(arguments, 2))?),
        };
        effects.into_iter().map(|(name, effect)| Ok((name.locate(thread, arguments)?, effect))).collect()
    }
}

pub(super) fn holds_changes(recording: Recording) -> bool {
    recording.changes && recording.writers
}

fn opening(name: Name, flags: u64) -> Vec<(Name, Effect)> {
    let has = |bits: c_int| flags & u64::from(bits.cast_unsigned()) != 0;
    if has(libc::O_PATH | libc::O_DIRECTORY) {
        return Vec::new();
    }
    let reads = (!has(libc::O_WRONLY | libc::O_TRUNC)).then_some((name, Effect::Reads));
    reads.into_iter().chain(has(WRITING).then_some((name, Effect::Writes))).collect()
}

fn argument(arguments: &[u64; 6], position: usize) -> u64 {
    arguments.get(position).copied().unwrap_or_default()
}

impl Name {
    fn locate(self, thread: Thread, arguments: &[u64; 6]) -> io::Result<PathBuf> {
        let path = self.1.map(|position| thread.string(argument(arguments, position))).transpose()?;
        thread.locate(self.0.map(|position| argument(arguments, position)), path.unwrap_or_default().into())
    }
}

/// A call of `execve` or `execveat`. Another thread can still change what it names, so it decides nothing alone.
pub(crate) struct ExecCall {
    pub(crate) thread: Thread,
    /// Absolute, with links not yet followed.
    pub(crate) path: PathBuf,
    /// The address of the argument list.
    pub(super) arguments: u64,
}

impl ExecCall {
    pub(crate) fn read(thread: Thread, call: &libc::seccomp_data) -> Self {
        let (name, list) = if c_long::from(call.nr) == libc::SYS_execve { (plain(0), 1) } else { (at(0), 2) };
        let path = name.locate(thread, &call.args).ok().filter(|path| path.as_os_str().len() <= MAX_PATH);
        let path = path.unwrap_or_default();
        Self { thread, path, arguments: argument(&call.args, list) }
    }
}
