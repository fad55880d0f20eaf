//! Reads the names that a thread passes to a system call, and follows them as it would.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Thread;
use crate::sys;

/// No page is smaller, so a read that stays within one of these cannot fail half-way.
const PAGE: u64 = 4096;
/// The kernel's limit on one argument of a program.
const MAX_STRING: usize = 128 << 10;
const MAX_LINKS: usize = 40;

impl Thread {
    pub(crate) fn word(self, pointer: u64) -> io::Result<u64> {
        let mut word = [0; 8];
        self.read_memory(pointer, &mut word)?;
        Ok(u64::from_ne_bytes(word))
    }

    pub(crate) fn string(self, mut pointer: u64) -> io::Result<OsString> {
        let (mut string, mut page) = (Vec::new(), [0; 4096]);
        while string.len() < MAX_STRING {
            let length = PAGE - pointer % PAGE;
            let piece = page.get_mut(..usize::try_from(length).unwrap_or(0)).unwrap_or_default();
            self.read_memory(pointer, piece)?;
            string.extend(piece.iter().take_while(|&&byte| byte != 0));
            if piece.contains(&0) {
                return Ok(OsString::from_vec(string));
            }
            pointer = pointer.wrapping_add(length);
        }
        Err(io::ErrorKind::InvalidInput.into())
    }

    /// The strings of a list such as `argv`, as far as they can be read.
    pub(crate) fn string_list(self, list: u64) -> impl Iterator<Item = OsString> {
        (list..u64::MAX).step_by(8).map_while(move |entry| self.string(self.word(entry).ok()?).ok())
    }

    fn read_memory(self, pointer: u64, buffer: &mut [u8]) -> io::Result<usize> {
        sys::process::read_memory(self.0, usize::try_from(pointer).map_err(io::Error::other)?, buffer)
    }

    /// Makes `path` absolute. It is relative to `directory`, a descriptor, or else to the working directory.
    pub(crate) fn locate(self, directory: Option<u64>, path: PathBuf) -> io::Result<PathBuf> {
        if path.is_absolute() {
            return self.without_own_links(path);
        }
        let descriptor = directory.and_then(|argument| i32::try_from(argument & u64::from(u32::MAX)).ok());
        let base = fs::read_link(self.entry(&descriptor.map_or("cwd".into(), |it| format!("fd/{it}"))))?;
        Ok(base.iter().chain(&path).collect())
    }

    /// From outside the cell, `/proc/self` leads nowhere.
    fn without_own_links(self, path: PathBuf) -> io::Result<PathBuf> {
        let in_proc = |own| path.strip_prefix(own).ok();
        let rest = in_proc("/proc/self").or(in_proc("/proc/thread-self"));
        let Some(rest) = rest.or(in_proc("/dev").filter(|rest| rest.starts_with("fd"))) else {
            return Ok(path);
        };
        let length = if rest.starts_with("fd") { 2 } else { 1 };
        let link: PathBuf = rest.iter().take(length).collect();
        let target = fs::read_link(self.entry("").join(link));
        Ok(target
            .map_or_else(|_| path.clone(), |target| target.iter().chain(rest.iter().skip(length)).collect()))
    }

    /// The real path in the cell. Its last name need not exist, and is followed only if `follows`.
    pub(crate) fn resolve(self, mut path: PathBuf, follows: bool) -> io::Result<PathBuf> {
        for _ in 0..MAX_LINKS {
            let (Some(directory), Some(name)) =
                (path.parent().filter(|it| it.is_absolute()), path.file_name())
            else {
                break;
            };
            let handle = self.open_by_path(directory)?;
            let directory = fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
            match follows.then(|| rustix::fs::readlinkat(&handle, name, Vec::new())) {
                Some(Ok(target)) => {
                    path = self.without_own_links(directory.join(OsString::from_vec(target.into_bytes())))?;
                }
                _ => return Ok(directory.join(name)),
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    /// Where the supervisor finds what the thread sees at a real path.
    pub(crate) fn view_of(self, real: &Path) -> PathBuf {
        self.entry("root").iter().chain(real.iter().skip(1)).collect()
    }

    pub(crate) fn executable_path(self) -> io::Result<PathBuf> {
        fs::read_link(self.entry("exe"))
    }

    /// Its id in the cell's own namespace, which follows the supervisor's.
    pub(crate) fn id_in_cell(self) -> Option<u32> {
        let status = self.read("status").ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().nth(1)?.parse().ok()
    }
}
