//! The owner's ways into the cell of a `run`: a published port, and a shell.

use std::io;
use std::sync::Arc;

use cellgate_cell::Inbound;
use cellgate_policy_lang::Publication;

use super::{Found, Service};
use crate::error::{GatewayError, Problem};
use crate::live::LiveCell;
use crate::publish::Published;

pub(crate) struct Entrances {
    pub(crate) published: Arc<Published>,
    pub(crate) inbound: Inbound,
}

impl Service {
    pub(crate) fn with_entrances(self: Arc<Self>, entrances: Entrances) -> Arc<Self> {
        self.entrances.get_or_init(|| entrances);
        self
    }

    /// Offers a port of the cell on the owner's loopback for the rest of its life. Gives the port that it got there.
    pub fn publish(&self, name: &str, wanted: Publication) -> Result<Publication, GatewayError> {
        let (cell, Entrances { published, .. }) = self.entrances_of(name)?;
        let obstacle = if cell.proxy.is_revoked() {
            "the cell is revoked"
        } else if cell.proxy.snapshot().policy.cell().forward().contains(&wanted.cell) {
            "`[cell] forward` leads that port of the cell back here"
        } else {
            return published.add(wanted);
        };
        Err(Problem::System { step: "publish the port", cause: io::Error::other(obstacle) }.into())
    }

    /// For `cellgate shell`.
    pub fn way_in(&self, name: &str) -> Result<Inbound, GatewayError> {
        Ok(self.entrances_of(name)?.1.inbound.clone())
    }

    fn entrances_of(&self, name: &str) -> Result<(Arc<LiveCell>, &Entrances), GatewayError> {
        match (self.find(name)?, self.entrances.get()) {
            (Found::Run(cell), Some(entrances)) => Ok((cell, entrances)),
            _ => Err(Problem::NotMadeHere(name.to_owned()).into()),
        }
    }
}
