//! One cell's part in an upgrade, on either side of it.

use std::os::fd::OwnedFd;

use cellgate_cell::Descriptors;
use cellgate_proxy::Settings;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::{AttachedCell, OpenCause};
use crate::error::GatewayError;
use crate::live::LoadedCell;
use crate::service::Service;
use crate::service::spec::specify;
use crate::store::StoredCell;
use crate::succession::CellMemory;

/// All of opening a cell that can be done while another process serves it.
pub(crate) struct Readied {
    pub(super) loaded: LoadedCell,
    pub(super) settings: Settings,
    /// Its log needs no new `start`.
    pub(super) is_continued: bool,
}

/// That, and what the other process has since handed over.
pub(crate) struct Inheritance {
    pub(crate) readied: Readied,
    pub(crate) sockets: Descriptors,
    pub(crate) state: CellMemory,
}

impl Readied {
    pub(super) async fn new(
        service: &Service,
        stored: &StoredCell,
        cause: OpenCause<'_>,
        session_rules: Vec<String>,
    ) -> Result<Self, GatewayError> {
        let (mut spec, settings) = block_in_place(|| specify(service, stored, cause))?;
        spec.additions.session = session_rules;
        Ok(Self { loaded: LoadedCell::new(spec).await?, settings, is_continued: false })
    }
}

impl AttachedCell {
    /// It changes nothing that the running gateway uses.
    pub(crate) async fn ready(
        &self,
        service: &Service,
        session_rules: Vec<String>,
    ) -> Result<Readied, GatewayError> {
        let labels = self.stored().attachment.labels;
        // One that is no longer declared is taken over as it is, and then ended.
        service.as_declared(self.stored()).into_iter().for_each(|declared| self.amend(declared));
        let stored = self.stored();
        let readied = Readied::new(service, &stored, OpenCause::Restart, session_rules).await?;
        Ok(Readied { is_continued: labels == stored.attachment.labels, ..readied })
    }

    /// As `Running::hand_over`. The cell stays live, for the connections that it has. `None` if it is closed.
    pub(crate) async fn release_sockets(&self) -> Option<(Vec<OwnedFd>, Option<AbortOnDropHandle<()>>)> {
        let released = self.running.lock().await.take()?.hand_over().await;
        // With no sockets, the next process fails to open it, and then wires it afresh.
        Some(
            released
                .inspect_err(|error| tracing::warn!(%error, "a cell's sockets were lost"))
                .unwrap_or_default(),
        )
    }
}
