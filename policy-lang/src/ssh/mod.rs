//! What a policy says about SSH: which hosts it logs in to, what a cell needs for that, and which key signs commits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::pattern::{HostPattern, PortRange};
use crate::rule::Rule;
use crate::{CommitKey, Host, Inject, LoginProtocol, Policy, Secret};

/// The program that git runs in a cell to have an object signed.
pub const GIT_SIGNER: &str = include_str!("git-signer.sh");

/// A range of more ports is written as a wildcard, which not every client reads.
const MAX_LISTED_PORTS: u16 = 16;
/// What a client in the cell calls the owner's machine, through `[cell] forward`.
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// What a cell's SSH clients must be told, so that they connect with no prompt. None of it is secret.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct SshSetup {
    /// The public key that cellgate shows them, as `TYPE BASE64`.
    host_key: String,
    /// By entry of `hosts`.
    logins: BTreeMap<String, Logins>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
struct Logins {
    /// The host as ssh's patterns.
    names: Vec<String>,
    ports: BTreeSet<String>,
    users: BTreeSet<String>,
}

impl Policy {
    /// For a cell to which cellgate shows `host_key`. `None` if no rule logs in over SSH.
    pub fn ssh_setup(&self, host_key: impl FnOnce() -> String) -> Option<SshSetup> {
        let mut logins = BTreeMap::<String, Logins>::new();
        for (rule, user) in self.ssh_rules() {
            for host in &rule.covers.hosts {
                let entry = logins.entry(host.to_string()).or_default();
                entry.names = names_of(host);
                entry.ports.extend(rule.covers.ports.iter().flat_map(ports_of));
                entry.users.insert(user.to_owned());
            }
        }
        (!logins.is_empty()).then(|| SshSetup { host_key: host_key(), logins })
    }

    /// The files of host keys that SSH origins are checked against. Of the usual ones, only those that exist.
    pub fn known_hosts_files(&self) -> Vec<PathBuf> {
        if self.ssh_rules().next().is_none() {
            return Vec::new();
        }
        self.upstream.known_hosts.clone().unwrap_or_else(|| {
            let own = std::env::home_dir().map(|home| home.join(".ssh/known_hosts"));
            let usual = own.into_iter().chain(["/etc/ssh/ssh_known_hosts".into()]);
            let with_second = |path: PathBuf| {
                let mut second = path.clone().into_os_string();
                second.push("2");
                [path, second.into()]
            };
            usual.flat_map(with_second).filter(|path| path.is_file()).collect()
        })
    }

    /// Whether the value of `secret` is an SSH key.
    pub fn is_ssh_key(&self, secret: &Secret) -> bool {
        secret.source().is_ssh_agent()
            || self.signs_with(secret.name())
            || secret.inject().into_iter().chain(self.injections_of(secret)).any(Inject::is_ssh)
    }

    pub(crate) fn signs_with(&self, secret: &str) -> bool {
        matches!(&self.cell.sign_commits, Some(CommitKey::Secret(name)) if name == secret)
    }

    pub(crate) fn ssh_rules(&self) -> impl Iterator<Item = (&Rule, &str)> {
        self.rules.iter().filter_map(|rule| match rule.treatment.grant.as_ref()?.inject().login()? {
            (LoginProtocol::Ssh, user) => Some((rule, user)),
            _ => None,
        })
    }
}

impl SshSetup {
    /// What ends each line of [`Self::known_hosts`], so that those of an earlier cell can be found.
    pub const COMMENT: &'static str = " cellgate";

    /// Lines for a `known_hosts` file. They name no other host, since its own key must still be taken.
    pub fn known_hosts(&self) -> String {
        let mut text = String::new();
        for Logins { names, ports, .. } in self.logins.values() {
            for (name, port) in names.iter().flat_map(|name| ports.iter().map(move |port| (name, port))) {
                let place = if port == "22" { name.clone() } else { format!("[{name}]:{port}") };
                text += &format!("{place} {}{}\n", self.host_key, Self::COMMENT);
            }
        }
        text
    }

    /// Blocks for `ssh_config`, which make the rule's user the default. The cipher is one that processors speed up.
    pub fn client_settings(&self) -> String {
        let is_plain = |user: &&String| user.chars().all(|it| it.is_alphanumeric() || "._-@+".contains(it));
        let block = |Logins { names, users, .. }: &Logins| {
            let user = users.first().filter(|_| users.len() == 1).filter(is_plain);
            let user = user.map(|user| format!("    User {user}\n")).unwrap_or_default();
            format!("Match host {}\n{user}    Ciphers aes128-gcm@openssh.com,aes256-ctr\n", names.join(","))
        };
        // ssh takes the first value that it finds, so a single host goes before a pattern.
        let mut logins: Vec<_> = self.logins.values().collect();
        logins.sort_by_key(|login| login.names.iter().any(|name| name.contains('*')));
        logins.into_iter().map(block).collect()
    }

    /// Whether cellgate logs in to this host.
    pub fn covers(&self, host: &str) -> bool {
        let is_listed = |host: Host| {
            self.logins.keys().any(|entry| HostPattern::parse(entry).is_ok_and(|it| it.matches(&host)))
        };
        host.parse().is_ok_and(is_listed)
            || self.logins.values().flat_map(|it| &it.names).any(|it| it == host)
    }
}

/// ssh has no ranges of addresses, and its `*` crosses dots, so these may cover more than `host` does.
fn names_of(host: &HostPattern) -> Vec<String> {
    let name = match host {
        HostPattern::Name(name) if Host::Name(name.clone()).is_owner_loopback() => {
            return [name.as_str()].into_iter().chain(LOOPBACK_NAMES).map(str::to_owned).collect();
        }
        HostPattern::Network(network) if network.prefix_len() == network.max_prefix_len() => {
            network.addr().to_string()
        }
        HostPattern::Network(IpNet::V4(network)) => {
            let fixed = network.addr().octets().into_iter().take(usize::from(network.prefix_len() / 8));
            fixed.map(|octet| format!("{octet}.")).collect::<String>() + "*"
        }
        HostPattern::Network(IpNet::V6(_)) => "*:*".to_owned(),
        HostPattern::Name(_) | HostPattern::Names(_) => host.to_string().replace("**", "*"),
    };
    vec![name]
}

fn ports_of(&PortRange { first, last }: &PortRange) -> Vec<String> {
    if last - first < MAX_LISTED_PORTS {
        return (first..=last).map(|port| port.to_string()).collect();
    }
    ["*"].into_iter().chain((first..=last).contains(&22).then_some("22")).map(str::to_owned).collect()
}
