//! A cgroup for the cell, wherever cellgate may make one.
//!
//! ```text
//! in its own:    own ─┬─ supervisor              a cgroup that has children with limits can hold no process
//!                     └─ cellgate-PID ── inside  the limits are a level above what a nested sandbox could mount
//!
//! beside it:   above ─┬─ own                     such as a terminal's scope, in the user's `app.slice`
//!                     └─ cellgate-PID ── inside
//! ```

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use cellgate_policy_lang::CellLimits;
use rustix::process::Pid;

use super::place::Location;
use super::{MAX_PROCESSES, OWN_THREADS, default_memory, default_processes};
use crate::error::At;

pub(crate) const DELEGATE: &str =
    "for a cgroup of its own, start cellgate with `systemd-run --user --scope -p Delegate=yes`";
const PREFIX: &str = "cellgate-";
const SUPERVISOR: &str = "supervisor";
const INSIDE: &str = "inside";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
const TIME_TO_END: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Controller {
    Memory,
    Processes,
    Cpu,
}

impl Controller {
    pub(super) const ALL: [Self; 3] = [Self::Memory, Self::Processes, Self::Cpu];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Processes => "pids",
            Self::Cpu => "cpu",
        }
    }

    fn is_set_in(self, limits: &CellLimits) -> bool {
        match self {
            Self::Memory => limits.memory,
            Self::Processes => limits.processes,
            Self::Cpu => limits.cpus,
        }
        .is_some()
    }

    /// Takes its limit out of `limits`, or else its default, as the text for its `max` file.
    fn take(self, limits: &mut CellLimits, place: &Location) -> Option<String> {
        match self {
            Self::Memory => Some(limits.memory.take().unwrap_or_else(default_memory).to_string()),
            Self::Processes => {
                // Left unset, pid 1 would apply the default over it.
                let set = limits.processes.as_mut().map(|count| std::mem::replace(count, MAX_PROCESSES));
                let count = set.unwrap_or_else(default_processes) + OWN_THREADS;
                Some(count.min(place.max_processes).to_string())
            }
            Self::Cpu => limits
                .cpus
                .take()
                .map(|count| format!("{} {CPU_PERIOD_MICROSECONDS}", count * CPU_PERIOD_MICROSECONDS)),
        }
    }
}

/// Removed when dropped, which succeeds once the cell is empty.
pub(crate) struct Cgroup {
    path: PathBuf,
    /// It holds a limit that the policy sets, and not only defaults.
    is_required: bool,
    /// cellgate's own cgroup, if it had to be divided.
    divided: Option<PathBuf>,
}

impl Cgroup {
    /// Takes out of `limits` those that it holds. Call it before the supervisor has any child.
    pub(crate) fn for_limits(limits: &mut CellLimits) -> io::Result<Option<Self>> {
        Self::in_best(Location::all(), limits)
    }

    /// The controllers that a cell started from here could have.
    pub(crate) fn controllers() -> Vec<Controller> {
        Location::all().into_iter().flat_map(|place| place.controllers).collect()
    }

    fn in_best(places: Vec<Location>, limits: &mut CellLimits) -> io::Result<Option<Self>> {
        let held = |place: &Location| place.controllers.iter().filter(|it| it.is_set_in(limits)).count();
        let Some(place) = places.into_iter().min_by_key(|place| std::cmp::Reverse(held(place))) else {
            return Ok(None);
        };
        let path = place.parent.join(format!("{PREFIX}{}", std::process::id()));
        let divided = place.must_be_divided.then(|| place.parent.clone());
        let (cgroup, mut left) = (Self { path, is_required: held(&place) > 0, divided }, *limits);
        match cgroup.create(&place, &mut left) {
            Ok(()) => *limits = left,
            Err(cause) => return cgroup.excuse(cause).map(|()| None),
        }
        Ok(Some(cgroup))
    }

    fn create(&self, place: &Location, limits: &mut CellLimits) -> io::Result<()> {
        let forbids_swap = limits.memory.is_some();
        let settings: Vec<_> =
            place.controllers.iter().filter_map(|it| Some((it.name(), it.take(limits, place)?))).collect();
        if let Some(own) = &self.divided {
            let supervisor = own.join(SUPERVISOR);
            fs::create_dir_all(&supervisor).at(&supervisor)?;
            join(&supervisor, std::process::id())?;
            let enabled: Vec<String> = settings.iter().map(|(name, _)| format!("+{name}")).collect();
            write(own.join("cgroup.subtree_control"), &enabled.join(" "))?;
        }
        remove_abandoned(&place.parent);
        fs::create_dir_all(self.path.join(INSIDE)).at(&self.path)?;
        for (name, limit) in &settings {
            write(self.path.join(format!("{name}.max")), limit)?;
        }
        // It is there if memory is limited, and the kernel accounts for swap.
        let swap = self.path.join("memory.swap.max");
        if forbids_swap && swap.exists() { write(swap, "0") } else { Ok(()) }
    }

    pub(crate) fn admit(&self, init: Pid) -> io::Result<()> {
        join(&self.path.join(INSIDE), init).or_else(|cause| self.excuse(cause))
    }

    /// A default never keeps a cell from starting.
    fn excuse(&self, cause: io::Error) -> io::Result<()> {
        if self.is_required {
            return Err(cause);
        }
        tracing::debug!(%cause, "the cell has no cgroup");
        Ok(())
    }

    /// Whether the kernel has killed a process of the cell for want of memory.
    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // What is left goes with the cgroup above, or with the next cell that starts there.
        remove(&self.path).ok();
        // Until this is undone, no other process can join cellgate's own.
        if let Some(own) = &self.divided {
            let disabled = write(own.join("cgroup.subtree_control"), "-memory -pids -cpu");
            disabled.and_then(|()| dissolve(&own.join(SUPERVISOR), own)).ok();
        }
    }
}

/// Moves its processes to `parent`, and removes it. One that is ending, as the keeper is by now, cannot be moved.
fn dissolve(cgroup: &Path, parent: &Path) -> io::Result<()> {
    for process in fs::read_to_string(cgroup.join("cgroup.procs"))?.lines() {
        join(parent, process).ok();
    }
    let began = Instant::now();
    loop {
        match fs::remove_dir(cgroup) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && began.elapsed() < TIME_TO_END => {
                thread::sleep(Duration::from_millis(1));
            }
            removed => return removed,
        }
    }
}

/// Those of a cellgate that was killed. One that has a process cannot be removed.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            remove(&entry.path()).ok();
        }
    }
}

fn remove(cgroup: &Path) -> io::Result<()> {
    let inside = fs::remove_dir(cgroup.join(INSIDE));
    fs::remove_dir(cgroup).and(inside)
}

fn join(cgroup: &Path, process: impl ToString) -> io::Result<()> {
    write(cgroup.join("cgroup.procs"), &process.to_string())
}

fn write(path: PathBuf, text: &str) -> io::Result<()> {
    fs::write(&path, text).at(&path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(parent: &Path) -> Vec<Location> {
        let controllers = vec![Controller::Memory, Controller::Processes];
        vec![Location { parent: parent.to_owned(), controllers, must_be_divided: false, max_processes: 50 }]
    }

    #[test]
    fn it_takes_only_the_limits_that_it_has_a_controller_for() {
        let (folder, mut limits) = (tempfile::tempdir().unwrap(), CellLimits::default());
        (limits.memory, limits.cpus) = (Some(1 << 30), Some(2));

        let cgroup = Cgroup::in_best(place(folder.path()), &mut limits).unwrap().unwrap();

        assert_eq!((limits.memory, limits.processes, limits.cpus), (None, None, Some(2)));
        let written =
            ["memory.max", "pids.max"].map(|name| fs::read_to_string(cgroup.path.join(name)).unwrap());
        assert_eq!(written, ["1073741824", "50"]);
    }

    #[test]
    fn only_a_limit_that_is_set_can_stop_a_start() {
        let (nowhere, mut limits) = (Path::new("/proc/absent"), CellLimits::default());
        assert!(Cgroup::in_best(place(nowhere), &mut limits).unwrap().is_none());

        limits.memory = Some(1 << 30);
        assert!(Cgroup::in_best(place(nowhere), &mut limits).is_err());
    }
}
