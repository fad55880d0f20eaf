//! The layout of a container, read from the kernel once its runtime has mounted everything.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::Pid;

use super::{Entries, Layout, Mount};
use crate::view::Root;

impl Layout {
    pub(crate) fn of_container(process: Pid) -> io::Result<Self> {
        Ok(Self {
            mounts: mounts(&fs::read(format!("/proc/{process}/mountinfo"))?),
            links: BTreeMap::new(),
            home: "/".into(),
            start: "/".into(),
            root: Root::of_process(process)?,
            repository: None,
            entries: Entries::default(),
        })
    }

    pub(crate) fn is_on_root_mount(&self, path: &Path) -> bool {
        self.covering(path).0 == "/"
    }
}

/// The table lists a mount before those that were made over it.
fn mounts(table: &[u8]) -> BTreeMap<PathBuf, Mount> {
    // A root that is not a mount of its own is not listed.
    let mut mounts = BTreeMap::from([(PathBuf::from("/"), Mount::Write)]);
    for line in table.split(|&byte| byte == b'\n') {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let (Some(path), Some(options)) = (fields.get(4), fields.get(5)) else { continue };
        let mount = match fields.iter().skip_while(|field| **field != b"-").nth(1) {
            Some(&b"proc") => Mount::Kernel,
            _ if options.starts_with(b"ro") => Mount::Read,
            _ => Mount::Write,
        };
        mounts.insert(unescape(path), mount);
    }
    mounts
}

/// A space is written `\040`, and so on.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_read_only_mount_of_files_is_fixed() {
        let table = b"1 0 0:1 / / ro,relatime - overlay overlay rw\n\
            2 1 0:2 / /proc ro shared:1 - proc proc rw\n\
            3 1 8:1 /src /my\\040work rw,relatime - ext4 /dev/sda1 rw\n";
        let expected = [("/", Mount::Read), ("/proc", Mount::Kernel), ("/my work", Mount::Write)];
        assert_eq!(mounts(table), expected.map(|(path, mount)| (path.into(), mount)).into());
    }
}
