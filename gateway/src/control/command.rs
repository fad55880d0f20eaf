//! The commands on the socket: one for each method of the service.

use std::path::PathBuf;
use std::sync::Arc;

use cellgate_policy_lang::Publication;
use cellgate_proxy::Answer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use crate::allow::Allow;
use crate::attachment::Attachment;
use crate::error::{GatewayError, failed_to};
use crate::policy_source::PolicySource;
use crate::service::Service;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Command {
    Status,
    Pending,
    Answer {
        id: String,
        approves: bool,
        always: bool,
    },
    #[serde(rename = "admit")]
    ApproveMachine {
        id: String,
        policy: PolicySource,
        log: Option<PathBuf>,
        accepted: Option<String>,
    },
    Reload {
        cell: String,
        accepted: Option<String>,
    },
    Allow {
        cell: String,
        allow: Allow,
    },
    Publish {
        cell: String,
        port: Publication,
    },
    /// After the answer, the connection belongs to the cell's pid 1.
    Shell {
        cell: String,
    },
    Revoke {
        cell: String,
    },
    #[serde(rename = "kit")]
    GuestConfig {
        cell: String,
    },
    Attach(Box<Attachment>),
    Detach {
        cell: String,
    },
}

impl Command {
    pub(super) async fn call(self, service: &Arc<Service>) -> Result<Value, GatewayError> {
        let reply = match self {
            Self::Status => to_value(service.status().await),
            Self::Pending => to_value(service.pending()),
            Self::Answer { id, approves, always } => {
                to_value(service.answer(&id, Answer { approves, always }).await?)
            }
            Self::ApproveMachine { id, policy, log, accepted } => {
                to_value(service.approve_machine(&id, policy, log, accepted).await?)
            }
            Self::Reload { cell, accepted } => to_value(service.reload(&cell, accepted.as_deref()).await?),
            Self::Allow { cell, allow } => to_value(service.allow(&cell, &allow).await?),
            Self::Publish { cell, port } => to_value(service.publish(&cell, port)?),
            Self::Shell { cell } => to_value(service.way_in(&cell).map(|_| true)?),
            Self::Revoke { cell } => to_value(service.revoke(&cell).await?),
            Self::GuestConfig { cell } => to_value(service.guest_config(&cell)?),
            Self::Attach(attachment) => to_value(service.attach(*attachment).await?),
            Self::Detach { cell } => to_value(service.detach(&cell).await.map(|()| true)?),
        };
        reply.map_err(failed_to("write the answer"))
    }
}
