//! The ways to attach a sandbox that cellgate did not make. Each gives the proxy the same flows.

mod captured;
mod container;
mod id;
mod listen;
mod netns;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use cellgate_cell::{Descriptors, Interface, Namespace};
use cellgate_policy_lang::Policy;
use cellgate_proxy::Proxy;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::captured::Reported;
use self::captured::{Captured, Holder, Reading};
pub use self::container::Container;
pub(crate) use self::id::{Check, Presence, SourceId};
pub use self::listen::Listen;
pub use self::netns::Netns;
use crate::error::{GatewayError, Problem};
use crate::live::Adopt;
use crate::name::CellName;
use crate::process::blocking;

/// Where an attached cell's traffic comes from. It is kept in the state directory, to be wired again at a restart.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// An HTTP and SOCKS5 proxy port.
    Listen(Listen),
    /// A network namespace.
    Netns(Netns),
    /// The guests behind a tap, veth or bridge of this name.
    Interface(String),
    /// A container or a pod that the OCI runtime started.
    Container(Container),
    /// A paired machine, which brings its own flows to the pairing port.
    #[non_exhaustive]
    Paired {
        /// The SHA-256 of its public key.
        key: String,
    },
}

/// A source whose sockets exist, and are not yet read.
pub(crate) enum Wired {
    Listen(listen::Bound),
    Captured(Captured),
    Paired,
}

/// A source that is being read.
pub(crate) enum Running {
    Listen(listen::Accepting),
    Captured(Reading),
    Paired,
}

impl Source {
    /// Whether its name could come to mean another sandbox.
    pub(crate) fn goes_by_name(&self) -> bool {
        self.netns().is_some() || self.interface().is_some()
    }

    /// Whether it is what `asked` names, apart from what the gateway chose.
    pub(crate) fn is_as_asked(&self, asked: &Self) -> bool {
        match (self, asked) {
            (Self::Listen(listen), Self::Listen(asked)) => listen.is_as_asked(asked),
            (Self::Netns(netns), Self::Netns(asked)) => asked.path().is_ok_and(|path| netns.is_named(path)),
            (Self::Interface(name), Self::Interface(asked)) => name == asked,
            _ => false,
        }
    }

    pub(crate) fn interface(&self) -> Option<&str> {
        if let Self::Interface(name) = self { Some(name) } else { None }
    }

    fn netns(&self) -> Option<&Netns> {
        match self {
            Self::Netns(netns) => Some(netns),
            Self::Container(container) => container.namespace.as_ref(),
            Self::Listen(_) | Self::Interface(_) | Self::Paired { .. } => None,
        }
    }

    /// The namespace that its name leads to now, if it is one.
    pub(crate) async fn identify(&self) -> Result<Option<SourceId>, GatewayError> {
        let Some(netns) = self.netns().cloned() else { return Ok(None) };
        blocking(move || netns.identify().map(|id| Some(SourceId::Namespace(id)))).await
    }

    /// `last_seen` is where an earlier call found it. It blocks.
    pub(crate) fn presence(&self, id: Option<&SourceId>, last_seen: Option<&Path>, check: Check) -> Presence {
        let named = self.netns().map(Netns::path);
        match (id, self.interface()) {
            (Some(SourceId::Namespace(id)), _) => {
                // The name comes with a check that its process is still the same.
                let elsewhere =
                    last_seen.filter(|path| !self.netns().is_some_and(|netns| netns.is_named(path)));
                id::find_namespace(id, elsewhere.or(named.and_then(Result::ok)), check)
            }
            (Some(SourceId::Interface(id)), Some(name)) if id.is_gone(name) => Presence::Gone,
            (None, _) if named.is_some_and(|path| path.is_err()) => Presence::Gone,
            _ => Presence::Here(None),
        }
    }

    /// Fills in what was left to the gateway to choose, so that a restart chooses the same. A namespace must
    /// have its `id` already, and an interface gets one here. `inherited` is from [`Running::hand_over`].
    pub(crate) async fn wire(
        &mut self,
        policy: &Arc<Policy>,
        id: &mut Option<SourceId>,
        inherited: Option<Descriptors>,
    ) -> Result<Wired, GatewayError> {
        let namespace = id.as_ref().and_then(SourceId::namespace).cloned();
        let captured = match (self, inherited) {
            (Self::Listen(listen), inherited) => return listen.bind(inherited).map(Wired::Listen),
            (Self::Paired { .. }, _) => return Ok(Wired::Paired),
            (Self::Netns(_), Some(sockets)) => Captured::ready(Namespace::inherit(sockets)?, Holder::Nothing),
            (Self::Netns(netns), None) => {
                let (netns, namespace) = (netns.clone(), namespace.ok_or(Problem::Unidentified)?);
                Captured::ready(blocking(move || netns.wire(&namespace)).await?, Holder::Nothing)
            }
            (Self::Interface(name), inherited) => {
                let (name, earlier) = (name.clone(), id.as_ref().and_then(SourceId::interface));
                let wire = move || match earlier.zip(inherited) {
                    Some((id, sockets)) => {
                        Interface::inherit(&name, id, sockets).map(|(rules, it)| (rules, it, id))
                    }
                    None => Interface::wire(&name, earlier),
                };
                let (rules, network, device) = blocking(|| Ok(wire()?)).await?;
                *id = Some(SourceId::Interface(device));
                Captured::ready(network, Holder::Interface(rules))
            }
            (Self::Container(container), inherited) => {
                let (earlier, container, policy) =
                    (container.expect(inherited), container.clone(), Arc::clone(policy));
                blocking(move || container.wire(&policy, namespace.as_ref(), earlier)).await?
            }
        };
        Ok(Wired::Captured(captured))
    }

    /// Undoes what `wire` did to the host, perhaps in an earlier process. The source is no longer being read.
    pub(crate) async fn remove(&self, id: Option<SourceId>) -> Result<(), GatewayError> {
        match self.clone() {
            // A container's rules keep it closed until it ends, and end with it.
            Self::Listen(_) | Self::Container(_) | Self::Paired { .. } => Ok(()),
            Self::Netns(netns) => {
                let known = id.as_ref().and_then(SourceId::namespace).cloned();
                blocking(move || {
                    known.or_else(|| netns.identify().ok()).map_or(Ok(()), |id| netns.unwire(&id))
                })
                .await
            }
            Self::Interface(name) => {
                blocking(move || Ok(Interface::unwire(&name, id.and_then(|id| id.interface()))?)).await
            }
        }
    }

    /// What the cell needs in its environment to use this source.
    pub(crate) fn variables(&self, cell: &CellName) -> Vec<(String, String)> {
        match self {
            Self::Listen(listen) => listen.variables(cell),
            Self::Netns(_) | Self::Interface(_) | Self::Container(_) | Self::Paired { .. } => Vec::new(),
        }
    }

    /// The host's files that the cell is known to be given, and whether it can write them.
    pub(crate) fn mounts(&self) -> &[(PathBuf, bool)] {
        match self {
            Self::Container(container) => &container.shared,
            Self::Listen(_) | Self::Netns(_) | Self::Interface(_) | Self::Paired { .. } => &[],
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listen(listen) => write!(f, "listen {listen}"),
            Self::Netns(netns) => write!(f, "netns {netns}"),
            Self::Interface(name) => write!(f, "interface {name}"),
            Self::Container(container) => container.fmt(f),
            Self::Paired { .. } => f.write_str("paired"),
        }
    }
}

impl Wired {
    /// `None` if the source cannot tell which program made a connection.
    pub(crate) fn adopt(&self) -> Option<Adopt> {
        match self {
            Self::Listen(_) => None,
            Self::Captured(captured) => captured.adopt(),
            // The machine learns of a new policy from its heartbeat.
            Self::Paired => Some(Arc::new(|_| Vec::new())),
        }
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let why = "another program has UDP port 67 to itself, so guests get no DHCP. Stop it, or give them addresses";
        matches!(self, Self::Captured(captured) if captured.lacks_dhcp()).then(|| why.to_owned())
    }

    pub(crate) fn reported(&self) -> Option<Reported> {
        if let Self::Captured(captured) = self { captured.reported() } else { None }
    }

    pub(crate) fn start(self, proxy: &Arc<Proxy>) -> Result<Running, GatewayError> {
        match self {
            Self::Listen(bound) => Ok(Running::Listen(bound.start(proxy))),
            Self::Captured(captured) => captured.start(proxy).map(Running::Captured),
            Self::Paired => Ok(Running::Paired),
        }
    }
}

impl Running {
    /// Takes no new connection, and gives its sockets, with the task of any clients that have yet to name a host.
    pub(crate) async fn hand_over(self) -> io::Result<(Vec<OwnedFd>, Option<AbortOnDropHandle<()>>)> {
        match self {
            Self::Listen(accepting) => accepting.hand_over().map(|(socket, task)| (vec![socket], Some(task))),
            Self::Captured(reading) => Ok((reading.hand_over().await?, None)),
            Self::Paired => Ok((Vec::new(), None)),
        }
    }

    /// Takes in nothing more, and leaves the cell closed.
    pub(crate) async fn stop(self) {
        match self {
            Self::Listen(accepting) => accepting.stop().await,
            Self::Captured(reading) => reading.stop().await,
            Self::Paired => {}
        }
    }
}
