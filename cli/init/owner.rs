//! What only the owner can say: by a flag, or else at the terminal. With neither, the answer is no, and a note has the flag.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use cellgate_policy_lang::{Addition, Host, printable};

use super::draft::{Draft, Rule, Slot};
use super::endpoint::Endpoint;
use super::services::Service;
use crate::question::Terminal;

const LOOKUP_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Answers {
    /// Send this variable, of a dotenv file or else of your environment, to this host
    #[arg(long, value_name = "NAME=HOST[:PORT]", value_parser = binding)]
    secret: Vec<(String, Endpoint)>,
    /// Send it in this header [default: what the project's files say, or as a bearer token]
    #[arg(long, value_name = "NAME=HEADER", value_parser = pair)]
    header: Vec<(String, String)>,
    /// Let this host, which the project names, lead to the private addresses that it has now
    #[arg(long, value_name = "HOST[:PORT]", value_parser = endpoint)]
    private: Vec<Endpoint>,
    /// The agent that calls the project's remote MCP servers
    #[arg(long, value_name = "PROGRAM", default_value = "claude")]
    pub(super) agent: Vec<String>,
    /// Let git fetch from the project's repository, and not push
    #[arg(long)]
    pub(super) no_push: bool,
    /// Ask nothing, even at a terminal
    #[arg(long)]
    no_input: bool,
}

pub(super) struct Owner<'a> {
    pub(super) answers: &'a Answers,
    terminal: Option<Terminal>,
    /// The entries of `--secret` that have answered a question.
    used: BTreeSet<usize>,
    /// For each endpoint, its private addresses, or `None` if they stay closed.
    addresses: BTreeMap<String, Option<Vec<IpAddr>>>,
}

/// Who chose an endpoint.
#[derive(Clone, Copy)]
pub(super) enum NamedBy<'a> {
    Owner,
    File(&'a str),
}

impl<'a> Owner<'a> {
    pub(super) fn new(answers: &'a Answers) -> Self {
        let terminal = Terminal::open().filter(|_| !answers.no_input);
        Self { answers, terminal, used: BTreeSet::new(), addresses: BTreeMap::new() }
    }

    /// Whether `variable` may go where a file of the project wants it. `wish` says so in full.
    pub(super) fn agrees_to_send(
        &mut self,
        variable: &str,
        to: &Endpoint,
        wish: &str,
        draft: &mut Draft,
    ) -> io::Result<bool> {
        if let Some(number) =
            self.answers.secret.iter().position(|(name, host)| name == variable && host.is_at(to))
        {
            self.used.insert(number);
            return Ok(true);
        }
        self.confirm(wish, &format!("--secret {variable}={to}"), draft)
    }

    /// Where `variable` goes, if the owner says. `about` says where it was found.
    pub(super) fn host_for(
        &mut self,
        variable: &str,
        about: &str,
        draft: &mut Draft,
    ) -> io::Result<Option<Endpoint>> {
        if let Some(endpoint) = self.take(|name, _| name == variable).map(|(_, endpoint)| endpoint) {
            return Ok(Some(endpoint));
        }
        while let Some(terminal) = &self.terminal {
            let answer = terminal.ask(&printable(&format!("{about}. Which host is it for? [none]")))?;
            if answer.is_empty() {
                break;
            }
            if let Some(endpoint) = Endpoint::typed(&answer) {
                return Ok(Some(endpoint));
            }
        }
        draft.note(format!("{about}, and goes nowhere. To send it: --secret {variable}=HOST"));
        Ok(None)
    }

    /// An entry of `--secret` that nothing has used yet.
    pub(super) fn take(&mut self, fits: impl Fn(&str, &Endpoint) -> bool) -> Option<(String, Endpoint)> {
        let mut entries = self.answers.secret.iter().enumerate();
        let (number, entry) =
            entries.find(|(number, (name, host))| !self.used.contains(number) && fits(name, host))?;
        self.used.insert(number);
        Some(entry.clone())
    }

    pub(super) fn names_a_host_for(&self, variable: &str) -> bool {
        self.answers.secret.iter().any(|(name, _)| name == variable)
    }

    /// Where in a request `variable` goes, given what a file says of that.
    pub(super) fn slot_for(&self, variable: &str, written: Option<Slot>) -> Slot {
        let chosen = self.answers.header.iter().find(|(name, _)| name == variable);
        let known = || Service::of(variable).map(Service::slot);
        chosen.map(|(_, header)| Slot::header(header, "")).or(written).or_else(known).unwrap_or(Slot::Bearer)
    }

    /// A rule that gets there. `None` if that takes a private address which the owner has not opened.
    pub(super) fn reach(
        &mut self,
        endpoint: &Endpoint,
        by: NamedBy<'_>,
        draft: &mut Draft,
    ) -> io::Result<Option<Rule>> {
        if draft.is_full() {
            draft.note("left out the rest of what the project names, which is too much to review".into());
            return Ok(None);
        }
        let key = endpoint.to_string();
        let addresses = match (self.addresses.get(&key), by) {
            (Some(Some(known)), _) => Some(known.clone()),
            (Some(None), NamedBy::File(_)) => None,
            _ => self.open(endpoint, by, draft)?,
        };
        self.addresses.insert(key, addresses.clone());
        let forwarded = Rule { host: Host::owner_loopback(), ..Rule::new(endpoint, Vec::new()) };
        Ok(addresses
            .map(|addresses| if endpoint.is_local() { forwarded } else { Rule::new(endpoint, addresses) }))
    }

    fn open(
        &self,
        endpoint: &Endpoint,
        by: NamedBy<'_>,
        draft: &mut Draft,
    ) -> io::Result<Option<Vec<IpAddr>>> {
        let addresses = private_addresses(&if endpoint.is_local() {
            Host::owner_loopback()
        } else {
            endpoint.host.clone()
        });
        let (NamedBy::File(file), Some(first)) = (by, addresses.first()) else { return Ok(Some(addresses)) };
        let is_chosen = |it: &Endpoint| (&it.host, it.port) == (&endpoint.host, endpoint.port);
        let purpose = Addition::purpose_of(*first).unwrap_or_default();
        let wish = format!("{file} names {endpoint}, which has a private address: {first} ({purpose})");
        let is_open = self.answers.private.iter().any(is_chosen)
            || self.confirm(&wish, &format!("--private {endpoint}"), draft)?;
        Ok(is_open.then_some(addresses))
    }

    fn confirm(&self, wish: &str, flag: &str, draft: &mut Draft) -> io::Result<bool> {
        match &self.terminal {
            Some(terminal) => terminal.confirm(&format!("{}. Allow that?", printable(wish))),
            None => {
                draft.note(format!("{wish}. That was left out; to allow it: {flag}"));
                Ok(false)
            }
        }
    }
}

/// None, unless it has only such. A name that cannot be looked up now is taken to be public.
fn private_addresses(host: &Host) -> Vec<IpAddr> {
    if host.is_owner_loopback() {
        return vec![std::net::Ipv4Addr::LOCALHOST.into()];
    }
    let (name, (sender, answer)) = (host.to_string(), mpsc::channel());
    thread::spawn(move || sender.send((name, 0).to_socket_addrs()).ok());
    let found = answer.recv_timeout(LOOKUP_TIME).into_iter().flatten().flatten();
    let found: BTreeSet<IpAddr> = found.map(|address| address.ip()).collect();
    let are_private = found.iter().all(|&address| Addition::purpose_of(address).is_some());
    found.into_iter().filter(|_| are_private).collect()
}

pub(super) fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, value)| is_variable(name) && !value.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write a variable's name, `=`, and then the rest")
}

fn binding(text: &str) -> Result<(String, Endpoint), &'static str> {
    pair(text).and_then(|(name, host)| Ok((name, endpoint(&host)?)))
}

fn endpoint(text: &str) -> Result<Endpoint, &'static str> {
    Endpoint::typed(text)
        .ok_or("write one host, as api.example.com, api.example.com:8443 or http://api.example.com")
}
