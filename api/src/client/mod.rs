//! Calls the API of whichever process holds the cell that a command is about.

mod call;
mod console;
mod invitations;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use cellgate_gateway::{
    Allow, Allowed, Attached, Attachment, ErrorKind, GATEWAY_SOCKET, GatewayError, PolicySource, Question,
    Reloaded, Role, SocketDir, Status, Store, Token, Upgraded, files, state_dir,
};
use cellgate_policy_lang::{Publication, printable};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use self::call::{Call, failure};
use crate::routes::cells::{Guest, ReloadRequest, Revoked};
use crate::routes::owner::{AttachRequest, MachineTerms, PublishRequest};
use crate::routes::questions::Reply;
use crate::routes::tokens::{NewToken, TokenRequest};

type Result<T> = std::result::Result<T, GatewayError>;

/// The owner's way to the cells under one state directory.
pub struct Control {
    state: PathBuf,
}

impl Control {
    /// For the usual state directory.
    pub fn new() -> Result<Self> {
        Ok(Self::at(&state_dir()?))
    }

    /// For another.
    pub fn at(state: &Path) -> Self {
        Self { state: state.to_owned() }
    }

    /// Every cell on this machine, whether of `run` or of `serve`.
    pub fn status(&self) -> Result<Status> {
        self.status_by(&["owner", "here", "status"])
    }

    /// Those, and the cells of every other gateway of a fleet.
    pub fn status_of_fleet(&self) -> Result<Status> {
        self.status_by(&["status"])
    }

    fn status_by(&self, path: &[&str]) -> Result<Status> {
        let (mut all, mut others) = (Status::default(), Status::default());
        for (socket, answer) in self.ask_each::<Status>(&Call::new("GET", path).quick())? {
            match answer {
                Ok(status) if socket == GATEWAY_SOCKET => all = status,
                Ok(status) => others.cells.extend(status.cells),
                Err(error) if error.kind() == ErrorKind::NoAnswer => others.warnings.push(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        all.cells.extend(others.cells);
        all.cells.sort_by(|a, b| a.name.cmp(&b.name));
        all.warnings.extend(others.warnings);
        Ok(all)
    }

    /// Every question that awaits the owner, and a warning for each process that did not answer.
    pub fn pending(&self) -> Result<(Vec<Question>, Vec<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            questions: Vec<Question>,
        }
        let (mut questions, mut warnings) = (Vec::new(), Vec::new());
        for (_, answer) in self.ask_each::<Listing>(&Call::new("GET", &["questions"]).quick())? {
            match answer {
                Err(error) if error.kind() == ErrorKind::NoAnswer => warnings.push(error.to_string()),
                answer => questions.extend(answer?.questions),
            }
        }
        Ok((questions, warnings))
    }

    /// Settles a question, and gives it back.
    pub fn answer(&self, id: &str, approves: bool, reply: &Reply) -> Result<Question> {
        let call = Call::new("POST", &["questions", id, if approves { "approve" } else { "reject" }]);
        self.ask_holder(&call.with(reply)?.quick(), &format!("no question has the id `{}`", printable(id)))
    }

    /// Approves a machine's request to join, and gives it its policy and log.
    pub fn approve_machine(
        &self,
        id: &str,
        policy: &PolicySource,
        log: Option<&Path>,
        accepted: Option<String>,
    ) -> Result<Attached> {
        let log = log.map(|log| std::path::absolute(log).unwrap_or_else(|_| log.to_owned()));
        let terms = MachineTerms { policy: policy.for_gateway()?, log, accepted };
        self.ask_gateway(&Call::new("POST", &["owner", "machines", id]).with(&terms)?)
    }

    /// Has a cell's policy read again. `accept` is the fingerprint that an earlier refusal gave.
    pub fn reload(&self, cell: &str, accept: Option<String>) -> Result<Reloaded> {
        self.ask_about(cell, &Call::new("POST", &["cells", cell, "reload"]).with(&ReloadRequest { accept })?)
    }

    /// Adds a rule to a cell's policy.
    pub fn allow(&self, cell: &str, allow: &Allow) -> Result<Allowed> {
        self.ask_about(cell, &Call::new("POST", &["owner", "cells", cell, "allow"]).with(allow)?)
    }

    /// Offers a port of a cell on this machine's loopback, and gives the port that it got there.
    pub fn publish(&self, cell: &str, port: Publication) -> Result<Publication> {
        let call = Call::new("POST", &["owner", "cells", cell, "publish"]).with(&PublishRequest { port })?;
        self.ask_about(cell, &call.quick()).map(|PublishRequest { port }| port)
    }

    /// A connection for `cellgate_cell::run_shell`.
    pub fn shell(&self, cell: &str) -> Result<UnixStream> {
        // Asked first, and quickly, so that a `run` which is suspended does not hold the rest up.
        let answers = self.ask_each::<IgnoredAny>(&Call::new("GET", &["cells", cell]).quick())?;
        let holder = answers.into_iter().find(|(_, answer)| answer.is_ok());
        let call = Call::new("POST", &["owner", "cells", cell, "shell"]);
        let sent = holder.map(|(socket, _)| call.send(&self.state, &socket)).transpose()?.flatten();
        let absent =
            || failure(ErrorKind::NotFound, format!("{}. `cellgate status` lists them", no_such_cell(cell)));
        sent.ok_or_else(absent)?.switch_protocols()
    }

    /// Cuts a cell off, and says how many connections were open. Also gives warnings.
    pub fn revoke(&self, cell: &str) -> Result<(usize, Vec<String>)> {
        self.ask_about(cell, &Call::new("POST", &["cells", cell, "revoke"]).quick())
            .map(|Revoked { cut, warnings }| (cut, warnings))
    }

    /// A cell's certificates and placeholders.
    pub fn guest(&self, cell: &str) -> Result<Guest> {
        self.ask_about(cell, &Call::new("GET", &["cells", cell, "guest"]))
    }

    /// Has `serve` become a sandbox's way out. `secrets` are the values of those that are `supplied`.
    pub fn attach(&self, attachment: Attachment, secrets: BTreeMap<String, String>) -> Result<Attached> {
        let request = AttachRequest { attachment: attachment.for_gateway()?, secrets };
        self.ask_gateway(&Call::new("POST", &["owner", "cells"]).with(&request)?)
    }

    /// Undoes [`Self::attach`]. The cell's log stays.
    pub fn detach(&self, cell: &str) -> Result<()> {
        self.ask_about::<IgnoredAny>(cell, &Call::new("DELETE", &["cells", cell])).map(drop)
    }

    /// The same for a sandbox that is gone. It works while no gateway runs, so that the cell does not come back.
    pub fn detach_or_forget(&self, cell: &str) -> Result<()> {
        match self
            .ask_about::<IgnoredAny>(cell, &Call::new("DELETE", &["owner", "here", "cells", cell]))
            .map(drop)
        {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unavailable) => {
                cell.parse().map_or(Ok(()), |name| self.store().forget_cell(&name))
            }
            detached => detached,
        }
    }

    /// Replaces the gateway with the binary that is now on disk.
    pub fn upgrade(&self) -> Result<Upgraded> {
        self.ask_gateway(&Call::new("POST", &["owner", "upgrade"]))
    }

    /// Makes a token. Like the next two, it works while no gateway runs.
    pub fn create_token(&self, name: &str, role: Role) -> Result<String> {
        let call = Call::new("POST", &["tokens"]).with(&TokenRequest { name: name.to_owned(), role })?;
        self.ask(&call)?.map_or_else(|| self.store().create_token(name, role), |NewToken { token }| Ok(token))
    }

    /// By name.
    pub fn tokens(&self) -> Result<Vec<Token>> {
        #[derive(Deserialize)]
        struct Listing {
            tokens: Vec<Token>,
        }
        self.ask(&Call::new("GET", &["tokens"]))?
            .map_or_else(|| self.store().tokens(), |Listing { tokens }| Ok(tokens))
    }

    /// Ends a token.
    pub fn revoke_token(&self, name: &str) -> Result<()> {
        let answer = self.ask::<IgnoredAny>(&Call::new("DELETE", &["tokens", name]))?;
        answer.map_or_else(|| self.store().revoke_token(name).map(drop), |_| Ok(()))
    }

    fn store(&self) -> Store {
        Store::directory(&self.state)
    }

    /// `None` if no gateway is running.
    fn ask<T: DeserializeOwned>(&self, call: &Call) -> Result<Option<T>> {
        call.send(&self.state, GATEWAY_SOCKET)?.map_or(Ok(None), call::Sent::receive)
    }

    fn ask_gateway<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        self.ask(call)?.ok_or_else(|| failure(ErrorKind::Unavailable, self.not_serving()))
    }

    fn ask_about<T: DeserializeOwned>(&self, cell: &str, call: &Call) -> Result<T> {
        self.ask_holder(call, &no_such_cell(cell))
    }

    /// Every process gets the call, so a revocation reaches namesakes too.
    fn ask_holder<T: DeserializeOwned>(&self, call: &Call, absent: &str) -> Result<T> {
        let rank = |answer: &Result<T>| {
            answer
                .as_ref()
                .err()
                .map(|error| (error.kind() == ErrorKind::NotFound, error.kind() == ErrorKind::NoAnswer))
        };
        let best = self.ask_each(call)?.into_iter().map(|(_, answer)| answer).min_by_key(rank);
        best.unwrap_or_else(|| {
            Err(failure(ErrorKind::Unavailable, format!("{absent}, and {}", self.not_serving())))
        })
    }

    /// By the name of each process's socket. All at once, so that one that hangs delays no call to another.
    fn ask_each<T: DeserializeOwned>(&self, call: &Call) -> Result<Vec<(String, Result<T>)>> {
        let sockets = files::entries(&SocketDir::path_in(&self.state))?;
        let names = sockets.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let names = names.filter(|name| name.ends_with(".sock"));
        let sent: Vec<_> = names.map(|name| (call.send(&self.state, &name), name)).collect();
        let answer = |(sent, name): (Result<Option<call::Sent>>, String)| {
            Some((name, sent.and_then(|sent| sent.map_or(Ok(None), call::Sent::receive)).transpose()?))
        };
        Ok(sent.into_iter().filter_map(answer).collect())
    }

    fn not_serving(&self) -> String {
        format!(
            "no gateway is running for {}. Start `cellgate serve` first, as this user and with the same CELLGATE_HOME",
            self.state.display()
        )
    }
}

fn no_such_cell(cell: &str) -> String {
    format!("no cell is named `{}`", printable(cell))
}
