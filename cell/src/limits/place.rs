//! Where a cell's cgroup can go without anyone's help.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::{Controller, MAX_PROCESSES};

const MOUNT: &str = "/sys/fs/cgroup";
/// A cell must not get out from under one of these by leaving cellgate's own cgroup.
const LIMITS: [&str; 7] =
    ["memory.max", "memory.high", "memory.swap.max", "cpu.max", "io.max", "cpuset.cpus", "cpuset.mems"];

pub(super) struct Location {
    pub(super) parent: PathBuf,
    pub(super) controllers: Vec<Controller>,
    /// It is cellgate's own, which has to move to a child first.
    pub(super) must_be_divided: bool,
    /// The least `pids.max` of the cgroups that the cell leaves behind. systemd gives every unit one.
    pub(super) max_processes: u64,
}

impl Location {
    /// The least disturbing first.
    pub(super) fn all() -> Vec<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = memberships
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .filter(|own| !own.starts_with(".."));
        own.map(|own| Self::around(MOUNT.as_ref(), &Path::new(MOUNT).join(own))).unwrap_or_default()
    }

    fn around(top: &Path, own: &Path) -> Vec<Self> {
        Self::beside(top, own).into_iter().chain(Self::within(own)).collect()
    }

    /// The nearest cgroup whose children already have a limit on memory, if cellgate may add a child to it.
    fn beside(top: &Path, own: &Path) -> Option<Self> {
        let mut max_processes = MAX_PROCESSES;
        for cgroup in own.ancestors().take_while(|cgroup| cgroup.starts_with(top)) {
            let controllers = controllers(cgroup, "cgroup.subtree_control");
            if controllers.contains(&Controller::Memory) {
                let keeps_limit =
                    max_processes == MAX_PROCESSES || controllers.contains(&Controller::Processes);
                let place =
                    Self { parent: cgroup.to_owned(), controllers, must_be_divided: false, max_processes };
                return (keeps_limit && is_writable(cgroup)).then_some(place);
            }
            let is_limited =
                |name| read(cgroup, name).split_whitespace().next().is_some_and(|limit| limit != "max");
            if LIMITS.into_iter().any(is_limited) {
                return None;
            }
            max_processes =
                max_processes.min(read(cgroup, "pids.max").trim().parse().unwrap_or(MAX_PROCESSES));
        }
        None
    }

    /// A cgroup is cellgate's to divide if it may write there, and no other process is in it.
    fn within(own: &Path) -> Option<Self> {
        let controllers = controllers(own, "cgroup.controllers");
        let is_alone = || read(own, "cgroup.procs").trim() == std::process::id().to_string();
        let is_ours = !controllers.is_empty() && is_writable(own) && is_alone();
        is_ours.then(|| Self {
            parent: own.to_owned(),
            controllers,
            must_be_divided: true,
            max_processes: MAX_PROCESSES,
        })
    }
}

fn controllers(cgroup: &Path, list: &str) -> Vec<Controller> {
    let listed = read(cgroup, list);
    Controller::ALL.into_iter().filter(|it| listed.split_whitespace().any(|name| name == it.name())).collect()
}

fn is_writable(cgroup: &Path) -> bool {
    let may_write = |name| rustix::fs::access(cgroup.join(name), Access::WRITE_OK).is_ok();
    [".", "cgroup.procs", "cgroup.subtree_control"].into_iter().all(may_write)
}

fn read(cgroup: &Path, name: &str) -> String {
    fs::read_to_string(cgroup.join(name)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_disturbs_no_stranger_and_escapes_no_limit() {
        let folder = tempfile::tempdir().unwrap();
        let (top, own, pid) = (folder.path(), folder.path().join("own"), std::process::id());
        fs::create_dir(&own).unwrap();
        let places = |file: &str, text: &str| {
            fs::write(top.join(file), text).unwrap();
            Location::around(top, &own)
                .iter()
                .map(|it| (it.must_be_divided, it.max_processes))
                .collect::<Vec<_>>()
        };
        for file in ["cgroup.procs", "own/cgroup.subtree_control"] {
            places(file, "");
        }
        places("own/cgroup.controllers", "cpuset memory pids\n");

        assert_eq!(places("own/cgroup.procs", &format!("1\n{pid}\n")), []);
        assert_eq!(places("cgroup.subtree_control", "memory pids\n"), [(false, MAX_PROCESSES)]);
        assert_eq!(places("own/pids.max", "100\n"), [(false, 100)]);
        assert_eq!(places("own/cpu.max", "max 100000\n"), [(false, 100)]);
        assert_eq!(places("own/memory.max", "1073741824\n"), []);
        assert_eq!(places("own/cgroup.procs", &format!("{pid}\n")), [(true, MAX_PROCESSES)]);
    }
}
