//! The ways to attach a sandbox that cellgate did not make. Each gives the proxy the same flows.

mod captured;
mod container;
mod listen;
mod netns;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use cellgate_cell::Interface;
use cellgate_policy_lang::Policy;
use cellgate_proxy::Proxy;
use serde::{Deserialize, Serialize};

use self::captured::{Captured, Holder, Reading};
pub use self::container::Container;
pub use self::listen::Listen;
pub use self::netns::Netns;
use crate::error::{GatewayError, blocking};
use crate::gate::Adopt;
use crate::name::CellName;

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
    /// A container or a pod under [`Runtime`](crate::Runtime).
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
    /// Fills in what was left to the gateway to choose, so that a restart chooses the same.
    pub(crate) async fn wire(&mut self, policy: &Arc<Policy>) -> Result<Wired, GatewayError> {
        let captured = match self {
            Self::Listen(listen) => return listen.bind().map(Wired::Listen),
            Self::Paired { .. } => return Ok(Wired::Paired),
            Self::Netns(netns) => {
                let netns = netns.clone();
                Captured::ready(blocking(move || netns.wire()).await?, Holder::Nothing)
            }
            Self::Interface(name) => {
                let name = name.clone();
                let (rules, network, _) = blocking(move || Ok(Interface::wire(&name, None)?)).await?;
                Captured::ready(network, Holder::Interface(rules))
            }
            Self::Container(container) => {
                let (expected, policy) = (container.expect()?, Arc::clone(policy));
                blocking(move || expected.wire(&policy)).await?
            }
        };
        Ok(Wired::Captured(captured))
    }

    /// Undoes what `wire` did to the host, perhaps in an earlier process. The source is no longer being read.
    pub(crate) async fn remove(&self) -> Result<(), GatewayError> {
        match self.clone() {
            // A container's rules keep it closed until it ends, and end with it.
            Self::Listen(_) | Self::Container(_) | Self::Paired { .. } => Ok(()),
            Self::Netns(netns) => blocking(move || netns.unwire()).await,
            Self::Interface(name) => blocking(move || Ok(Interface::unwire(&name, None)?)).await,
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

    pub(crate) fn start(self, proxy: &Arc<Proxy>) -> Result<Running, GatewayError> {
        match self {
            Self::Listen(bound) => Ok(Running::Listen(bound.start(proxy))),
            Self::Captured(captured) => captured.start(proxy).map(Running::Captured),
            Self::Paired => Ok(Running::Paired),
        }
    }
}

impl Running {
    /// Takes in nothing more, and leaves the cell closed.
    pub(crate) async fn stop(self) {
        match self {
            Self::Listen(accepting) => accepting.stop().await,
            Self::Captured(reading) => reading.stop().await,
            Self::Paired => {}
        }
    }
}
