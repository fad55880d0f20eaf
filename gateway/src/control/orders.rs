//! What the owner can order, and how any process that holds cells carries it out.

use std::path::PathBuf;
use std::sync::Arc;

use cellgate_proxy::Answer;
use serde::{Deserialize, Serialize};

use super::{Question, Status};
use crate::error::{GatewayError, Problem, failed_to};
use crate::gate::Gate;
use crate::{Attachment, PolicySource};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Status,
    Pending,
    Answer { id: String, approves: bool, always: bool },
    Admit { id: String, policy: PolicySource, log: Option<PathBuf>, accepted: Option<String> },
    Reload { cell: String, accepted: Option<String> },
    Revoke { cell: String },
    Kit { cell: String },
    Attach(Box<Attachment>),
    Detach { cell: String },
}

/// `None` if the order concerns a cell or a question that is not in this process.
pub(crate) type Reply = Result<Option<serde_json::Value>, GatewayError>;

pub(crate) fn reply(value: impl Serialize) -> Reply {
    serde_json::to_value(value).map(Some).map_err(failed_to("write the answer"))
}

pub(crate) async fn obey_among(gates: &[Arc<Gate>], order: Order) -> Reply {
    let named = |cell: &str| gates.iter().find(|gate| gate.name.as_str() == cell);
    match order {
        Order::Status => {
            reply(Status { cells: gates.iter().map(|gate| gate.status()).collect(), ..Status::default() })
        }
        Order::Pending => reply(questions_of(gates)),
        Order::Answer { id, approves, always } => {
            for gate in gates {
                if let Some(pending) = gate.proxy.answer(&id, Answer { approves, always }).await? {
                    return reply(of(gate, pending));
                }
            }
            Ok(None)
        }
        Order::Reload { cell, accepted } => match named(&cell) {
            Some(gate) => reply(gate.reload(accepted.as_deref()).await?),
            None => Ok(None),
        },
        Order::Revoke { cell } => named(&cell).map_or(Ok(None), |gate| reply(gate.revoke())),
        Order::Kit { cell } => named(&cell).map_or(Ok(None), |gate| reply(gate.kit())),
        Order::Detach { cell } if named(&cell).is_some() => Err(Problem::NotAttached(cell).into()),
        Order::Admit { .. } | Order::Attach(_) | Order::Detach { .. } => Ok(None),
    }
}

pub(crate) fn questions_of(gates: &[Arc<Gate>]) -> Vec<Question> {
    gates.iter().flat_map(|gate| gate.proxy.pending().into_iter().map(|it| of(gate, it))).collect()
}

fn of(gate: &Gate, about: cellgate_proxy::Pending) -> Question {
    Question::Traffic { cell: gate.name.to_string(), about: about.into() }
}
