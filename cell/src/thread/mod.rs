//! Reads what the kernel knows about a thread in the cell.

mod held;
mod names;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_open};

pub(crate) use self::held::Held;
use crate::programs::{FileId, OpenFile};
use crate::sys;

const BY_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// Among a thread's flags. Only `execve` changes it.
const PF_RANDOMIZE: u64 = 0x40_0000;

/// Where a program's code, stack, heap, arguments and environment begin. The kernel picks these
/// at random for each `execve`, and `fork` keeps them.
pub(crate) type Addresses = [u64; 5];

/// One execution of a program, shared by its threads and forks.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct ImageKey {
    pub(crate) executable: FileId,
    pub(crate) addresses: Addresses,
    /// Otherwise other executions can have the same addresses.
    pub(crate) is_randomised: bool,
}

/// A process, told apart from later ones with its id.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct ProcessKey {
    id: Pid,
    started: u64,
}

impl ProcessKey {
    pub(crate) fn is_alive(self) -> bool {
        Thread(self.id).stat().is_ok_and(|stat| stat.started == self.started)
    }
}

#[derive(Default)]
pub(crate) struct PendingSignals {
    /// One that no other thread can take.
    pub(crate) for_thread: bool,
    pub(crate) for_process: bool,
}

/// By its id on the host.
#[derive(Clone, Copy)]
pub(crate) struct Thread(pub(crate) Pid);

impl Thread {
    pub(crate) fn new(id: u32) -> io::Result<Self> {
        i32::try_from(id).ok().and_then(Pid::from_raw).map(Self).ok_or(io::ErrorKind::NotFound.into())
    }

    /// `/proc` lists only processes, but has an entry for each thread.
    pub(crate) fn entry(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// `fs::read` would ask for a size, which `/proc` does not know, and then read in many small steps.
    fn read(self, name: &str) -> io::Result<Vec<u8>> {
        let mut all = Vec::with_capacity(4096);
        File::open(self.entry(name))?.take(u64::MAX).read_to_end(&mut all).map(|_| all)
    }

    fn stat(self) -> io::Result<Stat> {
        Stat::read(File::open(self.entry("stat"))?)
    }

    pub(crate) fn image_key(self) -> io::Result<ImageKey> {
        Held::read(self).image_key()
    }

    pub(crate) fn executable_id(self) -> io::Result<FileId> {
        Ok(FileId::from(&fs::metadata(self.entry("exe"))?))
    }

    pub(crate) fn process_key(self) -> io::Result<ProcessKey> {
        let leader = self.leader()?;
        Ok(ProcessKey { id: leader.0, started: leader.stat()?.started })
    }

    /// Whether its process has no other thread.
    pub(crate) fn is_alone(self) -> io::Result<bool> {
        Ok(self.stat()?.threads == 1)
    }

    /// Those that it does not block.
    pub(crate) fn pending_signals(self) -> io::Result<PendingSignals> {
        let status = self.read("status")?;
        let status = String::from_utf8_lossy(&status);
        let [own, shared, blocked] = ["SigPnd:", "ShdPnd:", "SigBlk:"].map(|name| {
            let digits = status.lines().find_map(|line| line.strip_prefix(name));
            digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok()).unwrap_or(0)
        });
        let for_process = shared & !blocked != 0;
        Ok(PendingSignals {
            for_thread: own & !blocked != 0 || (for_process && self.is_alone()?),
            for_process,
        })
    }

    pub(crate) fn parent(self) -> io::Result<Self> {
        Self::new(self.stat()?.parent)
    }

    pub(crate) fn leader(self) -> io::Result<Self> {
        let status = self.read("status")?;
        let group = String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        Self::new(group.ok_or(io::ErrorKind::InvalidData)?)
    }

    pub(crate) fn executable(self) -> io::Result<OpenFile> {
        OpenFile::new(rustix::fs::open(self.entry("exe"), BY_PATH, Mode::empty())?)
    }

    pub(crate) fn directory(self) -> io::Result<PathBuf> {
        fs::read_link(self.entry("cwd"))
    }

    pub(crate) fn open(self, path: &Path) -> io::Result<OpenFile> {
        OpenFile::new(self.open_by_path(path)?)
    }

    pub(crate) fn open_by_path(self, path: &Path) -> io::Result<OwnedFd> {
        let root = rustix::fs::open(self.entry("root"), BY_PATH, Mode::empty())?;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(rustix::fs::openat2(root, path, BY_PATH, Mode::empty(), within)?)
    }

    /// The strings of `cmdline` or `environ`.
    pub(crate) fn strings(self, name: &str) -> io::Result<Vec<OsString>> {
        let all = self.read(name)?;
        let strings = all.strip_suffix(&[0]).unwrap_or(&all).split(|&byte| byte == 0);
        Ok(strings.map(|string| OsStr::from_bytes(string).to_owned()).collect())
    }

    /// Whether the kernel started the program through a dynamic loader.
    pub(crate) fn has_loader(self) -> io::Result<bool> {
        let vector = self.read("auxv")?;
        let words: Vec<u64> = vector.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        Ok(words.as_chunks().0.iter().any(|&[kind, value]| kind == libc::AT_BASE && value != 0))
    }

    /// A copy of one of the thread's descriptors, given as a system call's argument.
    pub(crate) fn descriptor(self, argument: u64) -> io::Result<OwnedFd> {
        let of_thread = PidfdFlags::from_bits_retain(libc::PIDFD_THREAD);
        // Kernels before 6.9 can open only whole processes, by the id of their first thread.
        let handle = match pidfd_open(self.0, of_thread).or_else(|_| pidfd_open(self.0, PidfdFlags::empty()))
        {
            Ok(handle) => handle,
            Err(_) => pidfd_open(self.leader()?.0, PidfdFlags::empty())?,
        };
        let number = i32::try_from(argument & u64::from(u32::MAX)).or(Err(rustix::io::Errno::BADF))?;
        Ok(rustix::process::pidfd_getfd(handle.as_fd(), number, PidfdGetfdFlags::empty())?)
    }

    /// The `sockaddr` at `pointer`, if it is an internet address.
    pub(crate) fn socket_address(self, pointer: u64, length: u64) -> io::Result<Option<SocketAddr>> {
        let mut bytes = [0; 24];
        let given =
            bytes.get_mut(..usize::try_from(length).unwrap_or(usize::MAX).min(24)).unwrap_or_default();
        sys::process::read_memory(self.0, usize::try_from(pointer).map_err(io::Error::other)?, given)?;
        let [family_0, family_1, port_0, port_1, a, b, c, d, ipv6 @ ..] = bytes;
        let address = match u16::from_ne_bytes([family_0, family_1]).into() {
            libc::AF_INET => IpAddr::from([a, b, c, d]),
            libc::AF_INET6 => IpAddr::from(ipv6).to_canonical(),
            _ => return Ok(None),
        };
        Ok(Some(SocketAddr::new(address, u16::from_be_bytes([port_0, port_1]))))
    }
}

/// The fields of `/proc/PID/stat` that are used, numbered as in proc(5).
pub(crate) struct Stat {
    parent: u32,
    threads: u64,
    started: u64,
    is_leader: bool,
    is_randomised: bool,
    pub(crate) addresses: Addresses,
}

impl Stat {
    pub(crate) fn read(mut file: File) -> io::Result<Self> {
        let mut line = [0; 1536];
        let length = file.read(&mut line)?;
        line.get(..length).and_then(Self::parse).ok_or(io::ErrorKind::InvalidData.into())
    }

    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        // The second field is a name that the process chooses, and may hold anything.
        let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<&str> = after_name.split_ascii_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let addresses = [field(26)?, field(28)?, field(47)?, field(48)?, field(51)?];
        let (parent, is_randomised) = (field(4)?.try_into().ok()?, field(9)? & PF_RANDOMIZE != 0);
        // The signal that its end sends to its parent is -1 for every thread but a process's first.
        let is_leader = field(38).is_some();
        Some(Self { parent, threads: field(20)?, started: field(22)?, is_leader, is_randomised, addresses })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_other_fields() {
        let numbers: Vec<String> = (4..=52).map(|number| number.to_string()).collect();
        let stat = Stat::parse(format!("7 (x) S 9 9 9) S {}\n", numbers.join(" ")).as_bytes()).unwrap();
        assert_eq!((stat.parent, stat.started, stat.addresses), (4, 22, [26, 28, 47, 48, 51]));
    }

    #[test]
    fn a_later_thread_belongs_to_the_first_ones_process() {
        let first = Held::read(Thread(rustix::process::getpid()));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let later = Held::read(Thread(rustix::thread::gettid()));
                assert_eq!([&first, &later].map(|it| it.leader().unwrap().0), [first.thread.0; 2]);
                assert!(later.process_key().unwrap() == first.process_key().unwrap());
                assert!(later.image_key().unwrap() == first.image_key().unwrap());
            });
        });
    }
}
