//! One channel to an origin: it is cleared, started there, and relayed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_policy_lang::{Foreign, LoginProtocol, Operation, Reason, Terms, Verb};
use cellgate_vault_adapter::Vault;
use russh::{ChannelMsg, ChannelWriteHalf, Disconnect, client};
use tokio_util::sync::CancellationToken;

use super::command::{Service, git_service};
use super::relay::{Relay, Stop, pass_on};
use super::server::Login;
use super::start::{CellChannel, Program, Start, in_words};
use super::{Session, push};
use crate::checkpoint::{Action, Checkpoint, Clearance, Fault, Kind, Preview, Refusal};
use crate::read::git::Push;

/// What the cell would have the origin do.
#[derive(Clone, Copy)]
pub(super) enum Asked<'a> {
    /// With the bytes that its start sends.
    Start(&'a Program, &'a [ChannelMsg], usize),
    Push(&'a Push, &'a [u8]),
}

struct Open<'a> {
    operations: Arc<[Operation]>,
    login: Option<&'a Login>,
    asked: Asked<'a>,
    is_gone: &'a CancellationToken,
}

impl Action for Open<'_> {
    fn kind(&self) -> Kind {
        Kind::Login(Arc::clone(&self.operations))
    }

    fn screen(&self, _: &Vault, terms: &Terms) -> Result<(), Fault> {
        let mut logins =
            terms.grants().iter().filter_map(|grant| Some((grant.secret(), grant.inject().login()?)));
        let (Some((secret, (LoginProtocol::Ssh, user))), Some(given)) = (logins.next(), self.login) else {
            let why = "The rule that allows this has no SSH key, and another rule makes cellgate log in here. \
                       The owner could give it the same secret.";
            return Err(Fault::new(Reason::RequestNotAllowed, why));
        };
        let why = if secret.foreign() == Foreign::Replace {
            return Ok(());
        } else if given.user != user {
            format!("cellgate logs in here only as `{user}`. Connect as that user.")
        } else if given.password.as_ref().is_some_and(|it| !it.is_empty() && it != secret.placeholder()) {
            format!(
                "The SSH client gave a password of its own. Give none, or the placeholder of secret `{}`.",
                secret.name()
            )
        } else {
            return Ok(());
        };
        Err(Fault::new(Reason::ForeignCredential, why))
    }

    fn size(&self) -> (u64, u64) {
        if let Asked::Start(.., size) = self.asked { (size as u64, 0) } else { (0, 0) }
    }

    fn is_counted(&self) -> bool {
        matches!(self.asked, Asked::Start(..))
    }

    async fn preview(&mut self, _: &Checkpoint) -> Result<Preview, Fault> {
        let (lines, bytes) = match self.asked {
            Asked::Push(push, commands) => (push.updates.clone(), commands.to_vec()),
            Asked::Start(program, settings, _) => {
                let line = match program {
                    Program::Command(command) => command.as_slice(),
                    Program::Subsystem(name) => name.as_bytes(),
                    Program::Shell => b"(a shell)",
                };
                let variables = settings.iter().filter_map(|setting| match setting {
                    ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
                        Some(format!("{variable_name}={variable_value}"))
                    }
                    _ => None,
                });
                let variables: Vec<_> = variables.collect();
                let bytes = format!("{line:?} {variables:?}").into_bytes();
                ([vec![String::from_utf8_lossy(line).into_owned()], variables].concat(), bytes)
            }
        };
        Ok(Preview { heading: Vec::new(), lines, digest: Some(digest(&SHA256, &bytes).as_ref().to_vec()) })
    }

    async fn abandoned(&mut self) {
        self.is_gone.cancelled().await;
    }
}

impl Session<'_> {
    pub(super) async fn clear(
        &self,
        operations: Vec<Operation>,
        asked: Asked<'_>,
        is_gone: &CancellationToken,
    ) -> Result<Clearance, Refusal> {
        let open = Open { operations: operations.into(), login: self.login.get(), asked, is_gone };
        let (cleared, open) = Box::pin(Arc::clone(self.checkpoint).clear(self.connection, open)).await;
        cleared?.ok_or_else(|| {
            let why = "The policy no longer logs in over SSH here. A new connection is decided afresh.";
            self.checkpoint.refuse(self.connection, open.kind(), Fault::new(Reason::Revoked, why))
        })
    }
}

pub(super) async fn serve(
    session: &Session<'_>,
    cell: &mut CellChannel,
    start: Start,
) -> Result<(), Refusal> {
    let Start { mut settings, program } = start;
    let git = if let Program::Command(command) = &program { git_service(command) } else { None };
    let (operation, size) = match (&program, git) {
        (Program::Command(command), Some((Service::LfsUpload, name))) => {
            (Operation::new(Verb::Write, name), command.len())
        }
        // A push begins as a list of refs, and is cleared again once it says what it changes.
        (Program::Command(command), Some((_, name))) => (Operation::new(Verb::Fetch, name), command.len()),
        (Program::Command(command), None) => (Operation::new(Verb::Channel, "exec"), command.len()),
        (Program::Subsystem(name), _) => (Operation::new(Verb::Channel, name), name.len()),
        (Program::Shell, _) => (Operation::new(Verb::Channel, "shell"), 0),
    };
    if git.is_some() {
        // A terminal would rewrite what has been read here, and other variables could make git run a program.
        settings.retain(is_git_version);
    }
    let size = size + settings.iter().map(size_of_setting).sum::<usize>();
    let clearance =
        session.clear(vec![operation], Asked::Start(&program, &settings, size), &cell.output.is_gone).await?;

    let opened = session.logins.open(session, &clearance).await;
    // Git's objects are compressed, so nothing in them could be found.
    let scrubber = clearance.snapshot().vault.scrubber(&clearance.origin().host).filter(|_| git.is_none());
    let transfer = clearance.into_transfer();
    let (login, channel) = opened.map_err(|fault| transfer.fail(fault))?;
    let (from_origin, to_origin) = channel.split();
    let pushes_to = git.filter(|(service, _)| *service == Service::Push).map(|(_, name)| name.to_owned());

    let relay = Relay {
        session,
        transfer: &transfer,
        push: Default::default(),
        login: &login,
        output: &cell.output,
        to_origin: &to_origin,
    };
    let sending = async {
        start_there(&to_origin, settings, program).await.map_err(|_| Stop::OriginLost)?;
        relay.count_sent(&transfer, size);
        match pushes_to {
            Some(repository) => push::send(&relay, &mut cell.input, repository).await,
            None => relay.send(&transfer, &mut cell.input).await,
        }
    };
    let stopped = relay.run(sending, from_origin, scrubber).await;
    drop(relay);
    to_origin.close().await.ok();
    match stopped {
        Ok(()) | Err(Stop::CellLost) => Ok(()),
        Err(Stop::Refused(refusal)) => Err(refusal),
        Err(Stop::PushRefused(push)) => {
            // The list of refs did arrive whole.
            transfer.progress.complete.store(true, Relaxed);
            push.report(cell).await
        }
        // A channel that merely closed would look complete to a client that reads no exit status.
        Err(Stop::OriginLost) => {
            let refusal = transfer.fail(Fault::unreachable(transfer.origin(), "the SSH connection broke"));
            let why = in_words(&refusal).await;
            session.cell.disconnect(Disconnect::ConnectionLost, why, String::new()).await.ok();
            cell.output.is_gone.cancelled().await;
            Ok(())
        }
    }
}

async fn start_there(
    origin: &ChannelWriteHalf<client::Msg>,
    settings: Vec<ChannelMsg>,
    program: Program,
) -> Result<(), russh::Error> {
    for setting in settings {
        pass_on(origin, setting).await?;
    }
    match program {
        Program::Shell => origin.request_shell(true).await,
        Program::Command(command) => origin.exec(true, command).await,
        Program::Subsystem(name) => origin.request_subsystem(true, name).await,
    }
}

fn is_git_version(setting: &ChannelMsg) -> bool {
    matches!(setting, ChannelMsg::SetEnv { variable_name, variable_value, .. }
        if variable_name == "GIT_PROTOCOL" && ["version=0", "version=1", "version=2"].contains(&variable_value.as_str()))
}

fn size_of_setting(setting: &ChannelMsg) -> usize {
    match setting {
        ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
            variable_name.len() + variable_value.len()
        }
        ChannelMsg::RequestPty { term, terminal_modes, .. } => {
            term.len() + size_of_val(terminal_modes.as_slice())
        }
        _ => 0,
    }
}
