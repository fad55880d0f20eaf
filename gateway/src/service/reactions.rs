//! Carries out `[[on]]`'s `revoke`. The proxy has already closed the cell to new traffic. This cuts what is open,
//! records it, and makes it outlast a restart.

use std::sync::Arc;

use tokio::sync::broadcast::error::RecvError;

use super::Service;
use crate::events::EventKind;
use crate::process::tell_owner;

impl Service {
    /// Call inside the runtime, before any cell has traffic.
    pub(crate) fn react_to_signs(self: &Arc<Self>) {
        let (service, mut events) = (Arc::downgrade(self), self.subscribe());
        tokio::spawn(async move {
            loop {
                match events.recv().await {
                    Ok(event) if !matches!(&event.kind, EventKind::Sign(alarm) if alarm.revokes) => {}
                    // Every cell is looked at, so an event that was lost leaves none out.
                    Ok(_) | Err(RecvError::Lagged(_)) => match service.upgrade() {
                        Some(service) => service.revoke_tripped().await,
                        None => return,
                    },
                    Err(RecvError::Closed) => return,
                }
            }
        });
    }

    async fn revoke_tripped(self: &Arc<Self>) {
        for cell in self.live() {
            let Some(sign) = cell.proxy.tripped_by() else { continue };
            // A `run` that has ended has closed its log, and has nothing left to cut.
            if self.run.is_some() && cell.proxy.is_settled() {
                continue;
            }
            let (name, by) = (cell.name.as_str(), format!("[[on]] {sign}"));
            let revoked = match self.named(name).and_then(|cell| cell.paired_key()) {
                Some(_) => self.fleet_wide().revoke(name, &by).await.map(|(cut, _)| cut),
                None => self.revoke(name, &by).await,
            };
            if let Err(error) = revoked {
                tell_owner(format_args!("cell {} is cut off, but may not stay so: {error}", cell.name));
            }
        }
    }
}
