//! How much a cell may use. A cgroup holds the whole cell to its limits. What is left,
//! pid 1 sets on itself, for all that it starts.

mod cgroup;
mod place;

use std::io;
use std::time::Duration;

use cellgate_policy_lang::CellLimits;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) use self::cgroup::{Cgroup, Controller, DELEGATE};
use crate::CellError;
use crate::account::Account;

/// Pid 1 has four threads at most, which the policy's number should not have to allow for.
const OWN_THREADS: u64 = 4;

/// The kernel's own limit, and so none.
const MAX_PROCESSES: u64 = 1 << 22;
/// With their threads. Half of the smallest usual `kernel.pid_max`.
const USUAL_PROCESSES: u64 = 16_384;

/// Leaves the owner a quarter of their own limit, so that they can still end the cell.
fn default_processes() -> u64 {
    getrlimit(Resource::Nproc).current.map_or(USUAL_PROCESSES, |own| USUAL_PROCESSES.min(own - own / 4))
}

/// Leaves the rest of the machine a fifth. Only a cgroup holds a cell to it: an rlimit would break sound programs.
fn default_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram.saturating_mul(machine.mem_unit.into()) / 5 * 4
}

/// Refuses a limit that would not hold, and says which one holds only in part.
pub(crate) fn review(left: CellLimits, account: &Account) -> Result<Option<String>, CellError> {
    if left.processes.is_some_and(|count| count < MAX_PROCESSES) && account.shares_root_id() {
        let why = "the cell has root's user id, which no process limit binds; start cellgate as another user";
        return Err(CellError::Unenforceable { key: "processes", why });
    }
    Ok(left.memory.map(|_| {
        format!(
            "`[cell] memory` limits the private memory of each process, and not the cell's total; {DELEGATE}"
        )
    }))
}

/// Applies to pid 1 the limits that no cgroup has taken.
pub(crate) fn bind_self(left: CellLimits) -> io::Result<()> {
    let processes = Some(left.processes.map_or_else(default_processes, |count| count + OWN_THREADS));
    for (resource, limit) in [(Resource::Data, left.memory), (Resource::Nproc, processes)] {
        if let Some(limit) = limit {
            let limit = Some(getrlimit(resource).maximum.map_or(limit, |held| held.min(limit)));
            setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
    }
    left.cpus.map_or(Ok(()), keep_to_processors)
}

/// Counted from the one that the scheduler has chosen, so that cells spread out.
fn keep_to_processors(count: u64) -> io::Result<()> {
    let (available, first) = (sched_getaffinity(None)?, rustix::thread::sched_getcpu());
    let candidates = (first..CpuSet::MAX_CPU).chain(0..first).filter(|&cpu| available.is_set(cpu));
    let mut kept = CpuSet::new();
    candidates.take(count.try_into().unwrap_or(usize::MAX)).for_each(|cpu| kept.set(cpu));
    Ok(sched_setaffinity(None, &kept)?)
}

/// Ends pid 1, and so the cell. The clock runs there because a cell can get its supervisor suspended.
pub(crate) fn end_after(lifetime: Duration) -> io::Result<()> {
    let timer = move || {
        std::thread::sleep(lifetime);
        std::process::exit(0)
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn::<_, ()>(timer).map(drop)
}
