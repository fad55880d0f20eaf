//! Installs the seccomp filter that this cell's settings call for.

use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::{io, thread};

use super::InitConfig;
use crate::seccomp::Test::HasAny;
use crate::seccomp::{self, Rule, SocketCall, Watched, compile};
use crate::sys::confine;
use crate::trajectory::{FileCall, Trigger};

/// `hand_over` gets the listener, unless something around cellgate holds the only one a process can have.
/// It runs on a thread from before the filter, which might otherwise hold the very call that sends the listener.
pub(super) fn install(
    config: &InitConfig,
    guards_sockets: bool,
    hand_over: impl FnOnce(Option<OwnedFd>) -> io::Result<()> + Send,
) -> io::Result<()> {
    let (installed, listener) = mpsc::channel();
    thread::scope(|scope| {
        let courier =
            thread::Builder::new().spawn_scoped(scope, move || listener.recv().map_or(Ok(()), hand_over))?;
        let result = install_here(config, guards_sockets).map(|listener| installed.send(listener));
        drop(installed);
        let handed_over = courier.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()));
        result.and(handed_over)
    })
}

fn install_here(config: &InitConfig, guards_sockets: bool) -> io::Result<Option<OwnedFd>> {
    let refusals = refusals(config, guards_sockets);
    let file_calls = FileCall::triggers(config.recording).map(|(call, trigger)| match trigger {
        Trigger::Always => Rule::notify(call),
        Trigger::WithFlags { argument, any_of } => Rule::notify(call).when(argument, HasAny(any_of)),
    });
    let socket_calls =
        SocketCall::rules(confine::holds_through_signals()).into_iter().filter(|_| guards_sockets);
    let watched = Watched::rules().into_iter().chain(socket_calls).chain(file_calls);
    // A call that is watched goes ahead, so the refusals come first.
    let rules: Vec<Rule> = refusals.iter().cloned().chain(watched).collect();
    match confine::install_filter_with_listener(&compile(&rules)?) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            let unguarded = if guards_sockets { seccomp::unix_sockets() } else { Vec::new() };
            confine::install_filter(&compile(&[refusals, unguarded].concat())?).map(|()| None)
        }
        listener => listener.map(Some),
    }
}

fn refusals(config: &InitConfig, guards_sockets: bool) -> Vec<Rule> {
    seccomp::refusals(seccomp::Settings {
        nested_sandbox: config.nested_sandbox,
        writes_as_root: config.started_by_root,
        limits_programs: config.startable.is_some(),
        limits_processors: config.limits.cpus.is_some(),
        guards_sockets,
    })
}
