//! `/v1/questions`

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use cellgate_gateway::ErrorKind;
use cellgate_proxy::{Answer, Lasts};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::access::{Approver, Reader};
use crate::error::{Failure, Json, Result};
use crate::input::{Body, Named, whole};

/// Something that awaits an answer. Its other fields are those of `cellgate pending --json`.
#[derive(Deserialize, Serialize, ToSchema)]
pub(super) struct Question {
    id: String,
    /// `traffic`, or `machine` for a request to join.
    kind: String,
    /// What is asked for, in one line.
    #[serde(default)]
    summary: String,
    #[serde(flatten)]
    details: BTreeMap<String, Value>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Questions {
    questions: Vec<Question>,
}

/// How far an answer goes.
#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    /// For the rest of the cell's life, and not just once.
    #[serde(default)]
    always: bool,
    /// For this many seconds.
    #[serde(default, deserialize_with = "whole", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295u32)]
    seconds: Option<NonZeroU32>,
}

impl From<Lasts> for Reply {
    fn from(lasts: Lasts) -> Self {
        let seconds = match lasts {
            Lasts::For(time) => NonZeroU32::new(time.as_secs().try_into().unwrap_or(u32::MAX)),
            Lasts::Once | Lasts::Always => None,
        };
        Self { always: lasts == Lasts::Always, seconds }
    }
}

impl Reply {
    /// Where both are given, the shorter holds.
    fn lasts(&self) -> Lasts {
        match self.seconds {
            Some(seconds) => Lasts::For(Duration::from_secs(seconds.get().into())),
            None if self.always => Lasts::Always,
            None => Lasts::Once,
        }
    }
}

/// Lists what awaits an answer.
#[utoipa::path(get, path = "/v1/questions", tag = "questions",
    responses((status = OK, description = "The questions", body = Questions)))]
pub(super) async fn list_questions(reader: Reader) -> Result<Json<Questions>> {
    let questions = reader.fleet_wide().pending().await.iter().map(shown).collect::<Result<_>>()?;
    Ok(Json(Questions { questions }))
}

/// Lets through what a question holds. The log names the token. Needs an approver.
#[utoipa::path(post, path = "/v1/questions/{id}/approve", tag = "questions", request_body = Option<Reply>,
    params(("id" = String, Path, description = "The question")),
    responses((status = OK, description = "The question that was answered", body = Question)))]
pub(super) async fn approve(
    approver: Approver,
    Named(id): Named,
    Body(reply): Body<Reply>,
) -> Result<Json<Question>> {
    answer(&approver, &id, true, &reply).await
}

/// Refuses what a question holds. The log names the token. Needs an approver.
#[utoipa::path(post, path = "/v1/questions/{id}/reject", tag = "questions", request_body = Option<Reply>,
    params(("id" = String, Path, description = "The question")),
    responses((status = OK, description = "The question that was answered", body = Question)))]
pub(super) async fn reject(
    approver: Approver,
    Named(id): Named,
    Body(reply): Body<Reply>,
) -> Result<Json<Question>> {
    answer(&approver, &id, false, &reply).await
}

async fn answer(approver: &Approver, id: &str, approves: bool, reply: &Reply) -> Result<Json<Question>> {
    let answer = Answer { approves, lasts: reply.lasts(), approver: approver.name() };
    shown(&approver.fleet_wide().answer(id, answer).await?).map(Json)
}

fn shown(question: &cellgate_gateway::Question) -> Result<Question> {
    let fields = serde_json::to_value(question).and_then(serde_json::from_value);
    let fields = fields.map_err(|cause| Failure::of_kind(ErrorKind::Failed, cause))?;
    Ok(Question { summary: question.to_string(), ..fields })
}
