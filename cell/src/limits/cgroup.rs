//! A cgroup for the cell, where cellgate has been given one to divide.
//!
//! ```text
//! cellgate's own ─┬─ supervisor          a cgroup that has children with limits can hold no process
//!                 └─ cell-PID ── inside  the limits are a level above what a nested sandbox could mount
//! ```

use std::path::{Path, PathBuf};
use std::{fs, io};

use cellgate_policy_lang::CellLimits;
use rustix::fs::Access;
use rustix::process::Pid;

use super::OWN_THREADS;
use crate::error::At;

pub(crate) const DELEGATE: &str =
    "for a cgroup of its own, start cellgate with `systemd-run --user --scope -p Delegate=yes`";
const MOUNT: &str = "/sys/fs/cgroup";
const SUPERVISOR: &str = "supervisor";
const INSIDE: &str = "inside";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Controller {
    Memory,
    Processes,
    Cpu,
}

impl Controller {
    const ALL: [Self; 3] = [Self::Memory, Self::Processes, Self::Cpu];

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Processes => "pids",
            Self::Cpu => "cpu",
        }
    }

    /// Takes its limit out of `limits`, as the text for its `max` file.
    fn take(self, limits: &mut CellLimits) -> Option<String> {
        match self {
            Self::Memory => limits.memory.take().map(|bytes| bytes.to_string()),
            Self::Processes => {
                limits.processes.take().map(|count| (count + OWN_THREADS).min(1 << 22).to_string())
            }
            Self::Cpu => limits
                .cpus
                .take()
                .map(|count| format!("{} {CPU_PERIOD_MICROSECONDS}", count * CPU_PERIOD_MICROSECONDS)),
        }
    }
}

/// Removed when dropped, which succeeds once the cell is empty.
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Takes out of `limits` those that it holds. Call it before the supervisor has any child.
    pub(crate) fn for_limits(limits: &mut CellLimits) -> io::Result<Option<Self>> {
        if !Controller::ALL.iter().any(|controller| controller.take(&mut limits.clone()).is_some()) {
            return Ok(None);
        }
        own_cgroup().map_or(Ok(None), |own| Self::beneath(&own, limits))
    }

    /// The controllers that a cell started from here could have.
    pub(crate) fn controllers() -> Vec<Controller> {
        own_cgroup().map(|own| delegated(&own)).unwrap_or_default()
    }

    fn beneath(own: &Path, limits: &mut CellLimits) -> io::Result<Option<Self>> {
        let settings: Vec<_> =
            delegated(own).into_iter().filter_map(|it| Some((it.name(), it.take(limits)?))).collect();
        if settings.is_empty() {
            return Ok(None);
        }
        let write = |path: PathBuf, text: &str| fs::write(&path, text).at(&path);
        let supervisor = own.join(SUPERVISOR);
        fs::create_dir_all(&supervisor).at(&supervisor)?;
        write(supervisor.join("cgroup.procs"), &std::process::id().to_string())?;
        let enabled: Vec<String> = settings.iter().map(|(name, _)| format!("+{name}")).collect();
        write(own.join("cgroup.subtree_control"), &enabled.join(" "))?;

        let cgroup = Self(own.join(format!("cell-{}", std::process::id())));
        fs::create_dir_all(cgroup.0.join(INSIDE)).at(&cgroup.0)?;
        for (name, limit) in &settings {
            write(cgroup.0.join(format!("{name}.max")), limit)?;
        }
        // It is there if memory is limited, and the kernel accounts for swap.
        let swap = cgroup.0.join("memory.swap.max");
        swap.exists().then(|| write(swap, "0")).transpose()?;
        Ok(Some(cgroup))
    }

    pub(crate) fn admit(&self, init: Pid) -> io::Result<()> {
        let members = self.0.join(INSIDE).join("cgroup.procs");
        fs::write(&members, init.to_string()).at(&members)
    }

    /// Whether the kernel has killed a process of the cell for want of memory.
    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // What is left goes with the delegated cgroup.
        let _ = fs::remove_dir(self.0.join(INSIDE)).and_then(|()| fs::remove_dir(&self.0));
    }
}

fn own_cgroup() -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(MOUNT).join(memberships.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// A cgroup is cellgate's to divide if it may write there, and no other process is in it.
fn delegated(own: &Path) -> Vec<Controller> {
    let read = |name| fs::read_to_string(own.join(name)).unwrap_or_default();
    let is_writable = |name| rustix::fs::access(own.join(name), Access::WRITE_OK).is_ok();
    let is_ours = read("cgroup.procs").trim() == std::process::id().to_string()
        && [".", "cgroup.procs", "cgroup.subtree_control"].into_iter().all(is_writable);
    let offered = read("cgroup.controllers");
    let is_offered =
        |controller: &Controller| offered.split_whitespace().any(|name| name == controller.name());
    Controller::ALL.into_iter().filter(|controller| is_ours && is_offered(controller)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cgroup_without_strangers_is_divided_and_only_by_what_it_offers() {
        let folder = tempfile::tempdir().unwrap();
        let (own, pid) = (folder.path(), std::process::id());
        let read = |name: &str| fs::read_to_string(own.join(name)).unwrap();
        fs::write(own.join("cgroup.controllers"), "cpuset memory pids\n").unwrap();
        fs::write(own.join("cgroup.subtree_control"), "").unwrap();
        let mut limits = CellLimits::default();
        (limits.memory, limits.cpus) = (Some(1 << 30), Some(2));

        fs::write(own.join("cgroup.procs"), format!("1\n{pid}\n")).unwrap();
        assert!(Cgroup::beneath(own, &mut limits).unwrap().is_none());
        assert_eq!(limits.memory, Some(1 << 30));

        fs::write(own.join("cgroup.procs"), format!("{pid}\n")).unwrap();
        let _cgroup = Cgroup::beneath(own, &mut limits).unwrap().unwrap();
        assert_eq!((limits.memory, limits.cpus), (None, Some(2)));
        assert_eq!(read("cgroup.subtree_control"), "+memory");
        assert_eq!(read(&format!("cell-{pid}/memory.max")), "1073741824");
    }
}
