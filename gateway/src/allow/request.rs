//! From "allow this host" to a rule that works, with the owner's consent to whatever more that takes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::path::PathBuf;

use cellgate_policy_lang::{
    Action, Addition, Caller, Decision, Host, Origin, Policy, Reason, Request, printable,
};
use cellgate_proxy::{Pending, Refused};
use serde::{Deserialize, Serialize};

/// What the owner asks for.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Allow {
    /// With no ports, it gets 443, and 80 too if the cell was refused that.
    pub rule: Addition,
    /// Otherwise it lasts as long as the cell.
    pub is_saved: bool,
    /// The host may lead to the private addresses that it has now.
    pub is_private: bool,
}

/// What came of an [`Allow`].
#[derive(Debug, Deserialize, Serialize)]
pub enum Allowed {
    /// It is in force.
    Added(Added),
    /// Nothing was added, since it would not work without this.
    Needs(Consent),
}

/// A rule that is now in force. It displays as what it allows.
#[derive(Debug, Deserialize, Serialize)]
pub struct Added {
    /// As it was completed.
    pub rule: Addition,
    /// The file that keeps it.
    pub saved: Option<PathBuf>,
    /// What it does not lift, and the like.
    pub warnings: Vec<String>,
}

/// What only the owner can decide. It displays as what they would be agreeing to.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Consent {
    /// The host leads to these private addresses.
    Private(String, Vec<IpAddr>),
    /// The program rejected the cell's certificate for this host.
    NoInspect(String),
}

impl Allow {
    /// What must be added before an approval can work: `None` unless the host is private, and no rule opens that.
    /// It blocks, since it looks the host up.
    pub fn before_approving(question: &Pending) -> Option<Self> {
        let Pending { host, port, opens_private, .. } = question;
        let rule = Addition { host: host.clone(), ports: vec![*port], asks: true, ..Addition::default() };
        let is_closed = !opens_private && !private_addresses(host).is_empty();
        is_closed.then_some(Self { rule, is_saved: false, is_private: false })
    }

    /// The rule to add. `refused` is what the cell has been refused. It blocks, since it looks the host up.
    pub fn complete(&self, refused: &[Refused]) -> Result<Addition, Consent> {
        let mut rule = self.rule.clone();
        let refused: Vec<_> = refused.iter().filter(|it| it.host.eq_ignore_ascii_case(&rule.host)).collect();
        if rule.ports.is_empty() {
            rule.ports.extend(refused.iter().any(|it| it.port == 80).then_some(80).into_iter().chain([443]));
        }
        let refused = || refused.iter().filter(|it| rule.ports.contains(&it.port));
        let is_pinned = refused().any(|it| it.reason == Reason::CertificateRejected);
        let seen = refused().filter(|it| it.reason == Reason::PrivateAddress).filter_map(|it| it.address);
        let mut addresses: Vec<IpAddr> = seen.chain(private_addresses(&rule.host)).collect();
        addresses.sort();
        addresses.dedup();
        if !addresses.is_empty() && !self.is_private {
            return Err(Consent::Private(rule.host, addresses));
        }
        if is_pinned && !rule.passes_https && !rule.asks && rule.request.is_none() {
            return Err(Consent::NoInspect(rule.host));
        }
        Ok(Addition { addresses, ..rule })
    }

    /// The same request, once the owner has agreed.
    pub fn agree_to(&mut self, consent: &Consent) {
        match consent {
            Consent::Private(..) => self.is_private = true,
            Consent::NoInspect(_) => self.rule.passes_https = true,
        }
    }
}

/// None, unless the name leads to no public address.
fn private_addresses(host: &str) -> Vec<IpAddr> {
    let found: Vec<IpAddr> = match host.parse::<Host>() {
        Ok(Host::Address(address)) => vec![address.ip()],
        Ok(host) if host.is_owner_loopback() => vec![Ipv4Addr::LOCALHOST.into()],
        Ok(host) => {
            (host.to_string(), 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip()).collect()
        }
        Err(_) => Vec::new(),
    };
    if found.iter().all(|&address| Addition::purpose_of(address).is_some()) { found } else { Vec::new() }
}

/// What `policy`, which has the new `rule`, would still do to the attempts that led to it.
pub(crate) fn what_stays(policy: &Policy, rule: &Addition, refused: &[Refused]) -> Vec<String> {
    let Ok(host) = rule.host.parse::<Host>() else { return Vec::new() };
    let attempts = refused.iter().filter(|it| it.host == rule.host && rule.ports.contains(&it.port));
    let anyone = rule.ports.iter().map(|&port| (&Caller::Unknown, port, None));
    let attempts = attempts.map(|it| (&it.caller, it.port, it.request.as_ref())).chain(anyone);
    let mut warnings: Vec<String> = attempts
        .filter_map(|(caller, port, request)| {
            let origin = Origin { host: host.clone(), port };
            let request = request.map(|(method, path)| Request { method, path, encrypted: true });
            let terms = match policy.decide(caller, &origin, request.map_or(Action::Connect, Action::Request))
            {
                // Another program's refusal is what `--program` asked for.
                Decision::Deny(denial) if denial.reason().is_for_want_of_a_rule() => return None,
                Decision::Deny(denial) => return Some(denial.to_string()),
                Decision::NeedsRequests if rule.passes_https => {
                    return Some(format!(
                        "Another rule reads the requests to {origin}, so its TLS is still opened."
                    ));
                }
                decision => decision,
            };
            let terms = terms.terms()?;
            rule.addresses
                .iter()
                .find_map(|&ip| terms.admit(ip, false).err())
                .map(|denial| denial.to_string())
        })
        .collect();
    warnings.sort();
    warnings.dedup();
    warnings
}

impl Consent {
    /// The option of `cellgate allow` that gives it.
    pub fn option(&self) -> &'static str {
        match self {
            Self::Private(..) => "--private",
            Self::NoInspect(_) => "--no-inspect",
        }
    }
}

impl fmt::Display for Consent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Private(host, addresses) => {
                let list: Vec<String> = addresses.iter().map(IpAddr::to_string).collect();
                write!(
                    f,
                    "{} leads to {}, which is private to this machine or its network",
                    printable(host),
                    list.join(", ")
                )?;
                if addresses.iter().any(|ip| matches!(ip, IpAddr::V4(ip) if ip.is_link_local())) {
                    f.write_str(". A cloud's metadata service hands out credentials at such an address")?;
                }
                Ok(())
            }
            Self::NoInspect(host) => write!(
                f,
                "a program rejected the cell's certificate for {}, so its TLS must pass unopened and unlogged",
                printable(host)
            ),
        }
    }
}

impl fmt::Display for Added {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, saved, .. } = self;
        let ports: Vec<String> = rule.ports.iter().map(u16::to_string).collect();
        let mut text = format!(
            "{} may reach {}:{}",
            rule.program.as_deref().unwrap_or("every program"),
            rule.host,
            ports.join(",")
        );
        text.extend(rule.request.iter().map(|(method, paths)| format!(" with {method} {}", paths.join(" "))));
        text.extend(rule.addresses.iter().take(1).map(|_| ", at its private address"));
        text.extend(rule.passes_https.then_some(", unopened"));
        text += &saved
            .as_ref()
            .map_or(", for this run".to_owned(), |path| format!("; saved in {}", path.display()));
        f.write_str(&printable(&text))
    }
}
