//! A process that sleeps beside a cell, and sweeps after it if cellgate is killed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use cellgate_policy_lang::printable;
use rustix::event::{PollFd, PollFlags};

use super::journal::{Folder, Journal};
use super::plan::Protection;
use super::sweep::{Disturbance, sweep};
use crate::channel::Channel;

/// The name under which the binary becomes a keeper.
pub(crate) const NAME: &str = "cellgate-keeper";

pub(crate) struct Keeper(Channel);

impl Keeper {
    /// It does nothing until [`Self::entrust`], so it can start while the cell is being made.
    pub(crate) fn start(plan: &Protection) -> io::Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, out of reach of a signal to this job.
        command
            .arg0(NAME)
            .arg(&plan.folder.path)
            .env_clear()
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self(channel))
    }

    /// It also holds `inotify` open. The last close of such a descriptor takes milliseconds, which then delay nobody.
    pub(super) fn entrust(&self, init: BorrowedFd<'_>, inotify: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.send(&(), &[&[init], inotify].concat())
    }

    pub(super) fn dismiss(&self) {
        // If it has been killed, there is nobody to tell.
        let _ = self.0.send(&(), &[]);
    }
}

pub(crate) fn main(folder: PathBuf) -> ! {
    let lines = match keep(folder) {
        Ok(lines) => lines,
        // The next run has swept already.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => vec![format!("could not put back the files that your tools obey: {error}")],
    };
    let said = lines.iter().try_for_each(|line| writeln!(io::stderr(), "cellgate: {}", printable(line)));
    std::process::exit(said.is_err().into())
}

fn keep(folder: PathBuf) -> io::Result<Vec<String>> {
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    // If no message comes, the cell was never made.
    let Ok(((), mut held)) = channel.receive() else { return Ok(Vec::new()) };
    let init = held.required()?;
    if channel.receive::<()>().is_ok() {
        // Whoever reads the supervisor's errors waits for this end too.
        rustix::stdio::dup2_stderr(File::open("/dev/null")?)?;
        return Ok(Vec::new());
    }
    // Pid 1 ends only once the cell is empty.
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&init, PollFlags::IN)], None))?;
    let Some(folder) = Folder::take(folder, true)? else { return Ok(Vec::new()) };
    let journal = Journal::load(&folder.path)?;
    Ok(journal.map(|journal| sweep(&journal, folder, Disturbance::Unknown).lines()).unwrap_or_default())
}
