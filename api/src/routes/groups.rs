//! `/v1/groups`: what can be done about a group of denials.

use std::sync::Arc;

use axum::Extension;
use cellgate_audit::{Archive, Moment, Review, Ruling, ShownGroup, log_name, record_review};
use cellgate_gateway::{ErrorKind, GatewayError, RuleRequest, RuleTrial, Service};
use cellgate_policy_lang::Addition;
use serde::Deserialize;
use tokio::task::block_in_place;
use utoipa::{IntoParams, ToSchema};

use super::board::{no_records, unreadable};
use super::cells::CellPath;
use crate::access::{Admin, Approver, Owner, Reader};
use crate::error::{Failure, Json, Result};
use crate::input::{Body, Named};

const MAX_NOTE: usize = 2000;
const MAX_NAME: usize = 100;

/// In a process that holds no cell: has whichever process holds one try the rules.
#[derive(Clone)]
pub(crate) struct RulesElsewhere(pub(crate) Arc<TryRules>);

type TryRules = dyn Fn(&str, &RuleRequest) -> std::result::Result<RuleTrial, GatewayError> + Send + Sync;

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the path")]
struct GroupPath {
    /// The group's `id` in the overview.
    id: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReviewRequest {
    /// Why it needs no more.
    #[serde(default)]
    #[schema(max_length = 2000)]
    note: String,
    /// The person's name, where several share a token. The log names the token too.
    #[schema(max_length = 100)]
    name: Option<String>,
    /// The group's `last` as it was shown, so that the review covers nothing later. By default, its last now.
    until: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RuleOrder {
    /// The cell whose policy it is for.
    cell: String,
    /// The `rule` that an earlier answer gave. With it the rule is added, and without it nothing changes.
    confirm: Option<String>,
}

/// Shows one group, over all cells and all time.
#[utoipa::path(get, path = "/v1/groups/{id}", tag = "review", params(GroupPath),
    responses((status = OK, description = "The group", body = Object)))]
pub(super) async fn get_group(reader: Reader, Named(id): Named) -> Result<Json<ShownGroup>> {
    group(&reader, &id).map(Json)
}

/// Marks a group as reviewed, until it changes. Needs an approver.
#[utoipa::path(put, path = "/v1/groups/{id}/review", tag = "review", params(GroupPath), request_body = Option<ReviewRequest>,
    responses((status = OK, description = "The group, with its review on record", body = Object)))]
pub(super) async fn put_review(
    approver: Approver,
    Named(id): Named,
    Body(request): Body<ReviewRequest>,
) -> Result<Json<ShownGroup>> {
    let ReviewRequest { note, name, until } = request;
    if note.chars().count() > MAX_NOTE || name.as_ref().is_some_and(|name| name.chars().count() > MAX_NAME) {
        return Err(Failure::invalid(format!(
            "a note can have {MAX_NOTE} characters, and a name {MAX_NAME}"
        )));
    }
    let until = until.map(|text| text.parse::<Moment>()).transpose().map_err(Failure::invalid)?;
    let word = Word { ruling: Ruling::Reviewed, approver: approver.name(), name, note, until };
    word.record(&approver, &id).map(Json)
}

/// Takes a review back. That is recorded too. Needs an approver.
#[utoipa::path(delete, path = "/v1/groups/{id}/review", tag = "review", params(GroupPath),
    responses((status = OK, description = "The group", body = Object)))]
pub(super) async fn delete_review(approver: Approver, Named(id): Named) -> Result<Json<ShownGroup>> {
    let word = Word {
        ruling: Ruling::Reopened,
        approver: approver.name(),
        name: None,
        note: String::new(),
        until: None,
    };
    word.record(&approver, &id).map(Json)
}

/// Gives the `rule` that would allow a group, its `diff` and its `replay`. With `confirm`, adds it. Needs an admin.
#[utoipa::path(post, path = "/v1/groups/{id}/rule", tag = "review", params(GroupPath), request_body = RuleOrder,
    responses((status = OK, description = "What it would change, or has", body = Object)))]
pub(super) async fn rule(
    admin: Admin,
    Named(id): Named,
    elsewhere: Option<Extension<RulesElsewhere>>,
    Body(RuleOrder { cell, confirm }): Body<RuleOrder>,
) -> Result<Json<RuleTrial>> {
    let conflict = |why: String| Failure::of_kind(ErrorKind::Conflict, why);
    let shown = group(&admin, &id)?;
    let rules = shown.rules().map_err(|why| conflict(format!("no rule is offered: {why}")))?.to_vec();
    if confirm.as_ref().is_some_and(|confirmed| *confirmed != Addition::joined(&rules)) {
        return Err(conflict("the group has changed since that rule was shown. Look at it again".into()));
    }
    // A paired machine has one policy for all its cells.
    let holder = log_name(&cell);
    if !admin.is_owner() && !shown.has_records_of(holder) {
        return Err(conflict("that cell has no record in this group. Name one that has".into()));
    }
    let request = RuleRequest { rules, adds: confirm.is_some(), is_owners: admin.is_owner() };
    let trial = match elsewhere {
        None => admin.fleet_wide().try_rules(holder, request).await?,
        Some(Extension(RulesElsewhere(try_rules))) => block_in_place(|| match try_rules(holder, &request) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unavailable) => {
                let log =
                    admin.board().log_of(&cell).map_err(unreadable)?.ok_or_else(|| no_records(&cell))?;
                Ok::<_, Failure>(request.for_ended_run(admin.state_dir(), &log)?)
            }
            tried => Ok(tried?),
        })?,
    };
    if trial.is_added {
        let note = format!("For cell {holder}:\n{}", trial.rule);
        Word { ruling: Ruling::Allowed, approver: admin.name(), name: None, note, until: None }
            .record(&admin, &id)?;
    }
    Ok(Json(trial))
}

/// `cellgate console`, for a cell of this process.
#[utoipa::path(post, path = "/v1/owner/cells/{name}/rules", tag = "owner", params(CellPath), request_body = Object,
    responses((status = OK, description = "What they would change, or have", body = Object)))]
pub(super) async fn try_rules(
    owner: Owner,
    Named(name): Named,
    Body(request): Body<RuleRequest>,
) -> Result<Json<RuleTrial>> {
    Ok(Json(owner.try_rules(&name, &request).await?))
}

struct Word {
    ruling: Ruling,
    approver: String,
    name: Option<String>,
    note: String,
    until: Option<Moment>,
}

impl Word {
    fn record(self, service: &Service, id: &str) -> Result<ShownGroup> {
        let shown = group(service, id)?;
        // No review covers what has yet to happen.
        let until = self.until.map_or(shown.last(), |until| until.min(shown.last())).to_string();
        let review = Review {
            group: id,
            until: &until,
            ruling: self.ruling,
            approver: &self.approver,
            reviewer: self.name.as_deref().map(str::trim),
            note: self.note.trim(),
            subject: &shown.subject(),
        };
        block_in_place(|| record_review(&Archive::new(service.state_dir()), &review)).map_err(|cause| {
            Failure::of_kind(ErrorKind::Failed, format!("cannot record the review: {cause}"))
        })?;
        group(service, id)
    }
}

fn group(service: &Service, id: &str) -> Result<ShownGroup> {
    let found = block_in_place(|| service.board().group(id)).map_err(unreadable)?;
    found
        .ok_or_else(|| Failure::of_kind(ErrorKind::NotFound, "no group has that id. The overview lists them"))
}
