//! The ways to attach a sandbox that cellgate did not make. Each gives the proxy the same flows.

mod listen;

use std::fmt;
use std::sync::Arc;

use cellgate_policy_lang::Policy;
use cellgate_proxy::Proxy;
use serde::{Deserialize, Serialize};

pub use self::listen::Listen;
use crate::error::GatewayError;
use crate::gate::Adopt;
use crate::name::CellName;

/// Where an attached cell's traffic comes from. It is kept in the state directory, to be wired again at a restart.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// An HTTP and SOCKS5 proxy port.
    Listen(Listen),
}

/// A source whose sockets exist, and are not yet read.
pub(crate) enum Wired {
    Listen(listen::Bound),
}

/// A source that is being read.
pub(crate) enum Running {
    Listen(listen::Accepting),
}

impl Source {
    /// Fills in what was left to the gateway to choose, so that a restart chooses the same.
    pub(crate) async fn wire(&mut self, _policy: &Arc<Policy>) -> Result<Wired, GatewayError> {
        match self {
            Self::Listen(listen) => listen.bind().map(Wired::Listen),
        }
    }

    /// Undoes what `wire` did to the host, perhaps in an earlier process. The source is no longer being read.
    pub(crate) async fn remove(&self) -> Result<(), GatewayError> {
        match self {
            Self::Listen(_) => Ok(()),
        }
    }

    /// What the cell needs in its environment to use this source.
    pub(crate) fn variables(&self, cell: &CellName) -> Vec<(String, String)> {
        match self {
            Self::Listen(listen) => listen.variables(cell),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listen(listen) => write!(f, "listen {listen}"),
        }
    }
}

impl Wired {
    /// `None` if the source cannot tell which program made a connection.
    pub(crate) fn adopt(&self) -> Option<Adopt> {
        match self {
            Self::Listen(_) => None,
        }
    }

    pub(crate) fn start(self, proxy: &Arc<Proxy>) -> Result<Running, GatewayError> {
        match self {
            Self::Listen(bound) => Ok(Running::Listen(bound.start(proxy))),
        }
    }
}

impl Running {
    /// Takes in nothing more, and leaves the cell closed.
    pub(crate) async fn stop(self) {
        match self {
            Self::Listen(accepting) => accepting.stop().await,
        }
    }
}
