//! Carries out `[[on]]`'s `revoke`. The proxy has already closed the cell to new traffic. This cuts what is open,
//! records it, and makes it outlast a restart.

use std::sync::Arc;

use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;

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

    /// All at once, since each may wait for other gateways.
    async fn revoke_tripped(self: &Arc<Self>) {
        let mut revocations = JoinSet::new();
        for cell in self.live() {
            // A `run` that has ended has closed its log, and has nothing left to cut.
            let is_over = self.run.is_some() && cell.proxy.is_settled();
            let Some(sign) = cell.proxy.tripped_by().filter(|_| !is_over) else { continue };
            revocations.spawn(Arc::clone(self).revoke_for(cell.name.to_string(), format!("[[on]] {sign}")));
        }
        revocations.join_all().await;
    }

    async fn revoke_for(self: Arc<Self>, name: String, by: String) {
        let revoked = match self.named(&name).and_then(|cell| cell.paired_key()) {
            Some(_) => self.fleet_wide().revoke(&name, &by).await.map(|(cut, _)| cut),
            None => self.revoke(&name, &by).await,
        };
        if let Err(error) = revoked {
            tell_owner(format_args!("cell {name} is cut off, but may not stay so: {error}"));
        }
    }
}
