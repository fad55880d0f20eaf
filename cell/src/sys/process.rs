//! Starting, stopping and reading processes.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use rustix::process::{Pid, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use super::checked;

/// Runs this binary again in new namespaces, as `name`, with no environment and with `channel`
/// as its only descriptor. If that fails, the child exits with the error number.
pub(crate) fn start_self_in(
    namespaces: UnshareFlags,
    capabilities: CapabilitySet,
    name: &CStr,
    channel: BorrowedFd<'_>,
) -> io::Result<Pid> {
    // SAFETY: the child makes only system calls, on values that exist already, then execs or exits.
    if let Some(child) = unsafe { fork_into(namespaces) }? {
        return Ok(child);
    }
    let error = match keep_across_exec(capabilities, channel) {
        Ok(()) => exec_self(name),
        Err(error) => error,
    };
    // SAFETY: `_exit` runs none of the parent's destructors or exit handlers.
    unsafe { libc::_exit(error.raw_os_error().unwrap_or(libc::EINVAL)) }
}

fn keep_across_exec(capabilities: CapabilitySet, channel: BorrowedFd<'_>) -> io::Result<()> {
    rustix::stdio::dup2_stdin(channel)?;
    // A process whose user id is not yet mapped keeps only its ambient capabilities.
    let sets = CapabilitySets { effective: capabilities, permitted: capabilities, inheritable: capabilities };
    rustix::thread::set_capabilities(None, sets)?;
    for capability in capabilities {
        rustix::thread::configure_capability_in_ambient_set(capability, true)?;
    }
    // SAFETY: descriptors are only flagged; none is closed while a value still owns it.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 1, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }).map(drop)
}

fn exec_self(name: &CStr) -> io::Error {
    let (arguments, environment) = ([name.as_ptr(), ptr::null()], [ptr::null()]);
    // SAFETY: both arrays end in a null pointer, and their strings outlive the call.
    unsafe { libc::execve(c"/proc/self/exe".as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
    io::Error::last_os_error()
}

/// Starts a child that exits at once. Its new user namespace lasts until it is reaped.
pub(crate) fn start_user_namespace() -> io::Result<Pid> {
    // SAFETY: the child does nothing but exit.
    match unsafe { fork_into(UnshareFlags::NEWUSER) }? {
        Some(child) => Ok(child),
        // SAFETY: `_exit` runs none of the parent's destructors or exit handlers.
        None => unsafe { libc::_exit(0) },
    }
}

/// Returns the child's id in the parent, and `None` in the child.
///
/// # Safety
///
/// Other threads may hold locks at the fork, so the child must not allocate, lock or unwind.
unsafe fn fork_into(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    let flags = libc::c_long::from(namespaces.bits()) | libc::c_long::from(libc::SIGCHLD);
    // SAFETY: without CLONE_VM the child has its own copy of memory, the stack included.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) })?;
    Ok(i32::try_from(pid).ok().and_then(Pid::from_raw))
}

/// Makes the command, which must get a process group of its own, `terminal`'s foreground job.
pub(crate) fn start_in_foreground(command: &mut Command, terminal: OwnedFd) {
    let take_terminal = move || {
        with_disposition(Signal::TTOU, libc::SIG_IGN, || {
            rustix::termios::tcsetpgrp(&terminal, rustix::process::getpid())
        })
    };
    // SAFETY: the closure makes only system calls, which is all that a forked child may do.
    unsafe { command.pre_exec(take_terminal) };
}

/// Gives the command a session of its own, which `terminal` controls.
pub(crate) fn start_in_session(command: &mut Command, terminal: Option<OwnedFd>) {
    let lead = move || {
        rustix::process::setsid()?;
        Ok(terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty)?)
    };
    // SAFETY: the closure makes only system calls, which is all that a forked child may do.
    unsafe { command.pre_exec(lead) };
}

/// Stops this process's job as Ctrl-Z would, and returns once it is continued.
pub(crate) fn suspend_job() -> io::Result<()> {
    with_disposition(Signal::TSTP, libc::SIG_DFL, || {
        rustix::process::kill_current_process_group(Signal::TSTP)
    })
}

fn with_disposition(
    signal: Signal,
    disposition: libc::sighandler_t,
    action: impl FnOnce() -> rustix::io::Result<()>,
) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `sigaction`: the default disposition, with no flags.
    let [mut wanted, mut previous]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
    wanted.sa_sigaction = disposition;
    // SAFETY: both callers pass SIG_IGN or SIG_DFL, so no handler is installed.
    checked(unsafe { libc::sigaction(signal.as_raw(), &wanted, &mut previous) })?;
    let result = action();
    // SAFETY: this puts back exactly the handler that was there.
    checked(unsafe { libc::sigaction(signal.as_raw(), &previous, ptr::null_mut()) })?;
    Ok(result?)
}

/// Copies from another process's memory, and returns how many bytes there were.
pub(crate) fn read_memory(thread: Pid, address: usize, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`; `remote` is never dereferenced here.
    let read = unsafe { libc::process_vm_readv(thread.as_raw_pid(), &local, 1, &remote, 1, 0) };
    checked(read).map(isize::unsigned_abs)
}

/// Copies into another process's memory.
pub(crate) fn write_memory(thread: Pid, address: usize, bytes: &[u8]) -> io::Result<()> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`; `remote` is an address in the other process.
    checked(unsafe { libc::process_vm_writev(thread.as_raw_pid(), &local, 1, &remote, 1, 0) }).map(drop)
}

/// How a process that has ended did so.
pub(crate) enum ExitStatus {
    /// As a shell gives it: 128 plus the signal that killed it.
    Exited(u8),
    /// The kernel says only once its parent has asked.
    Unreaped,
    /// Kernels before 6.15 tell only its parent.
    Untold,
}

pub(crate) fn exit_status(process: &OwnedFd) -> ExitStatus {
    // SAFETY: the structure holds only integers.
    let mut info: libc::pidfd_info = unsafe { mem::zeroed() };
    info.mask = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: the request's number encodes the size of `info`, which is all the kernel writes.
    if checked(unsafe { libc::ioctl(process.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) }).is_err() {
        return ExitStatus::Untold;
    }
    if info.mask & u64::from(libc::PIDFD_INFO_EXIT) == 0 {
        return ExitStatus::Unreaped;
    }
    let status = info.exit_code;
    let code =
        if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) };
    ExitStatus::Exited(u8::try_from(code).unwrap_or(u8::MAX))
}

/// Hands the pages that the allocator holds free back to the kernel. It may take milliseconds.
pub fn release_free_memory() {
    // Other C libraries do this by themselves.
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, locks each arena in turn, and drops only pages that no allocation uses.
    unsafe {
        libc::malloc_trim(0);
    }
}
