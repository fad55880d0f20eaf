//! From what is stored of an attached cell to what it is made from.

use std::sync::Arc;

use cellgate_certs::Authority;
use cellgate_policy_lang::Policy;
use cellgate_proxy::Settings;
use cellgate_vault_adapter::Supplied;
use rustix::process::{Resource, getrlimit};

use super::Service;
use super::attached::OpenCause;
use crate::allow::Additions;
use crate::attachment::Attachment;
use crate::error::{GatewayError, Problem};
use crate::exposure::Exposure;
use crate::live::CellSpec;
use crate::policy_source::{PolicySource, fingerprint};
use crate::store::StoredCell;

/// Reads all that the cell is made from, short of its secrets. It blocks.
pub(super) fn specify(
    service: &Service,
    stored: &StoredCell,
    cause: OpenCause<'_>,
) -> Result<(CellSpec, Settings), GatewayError> {
    let StoredCell { attachment, authority, .. } = stored;
    let Attachment { name, labels, policy: source, log, .. } = attachment.clone();
    let source = source.under(service.ceiling.get());
    let ((policy, is_last_good), accepted) = match cause {
        OpenCause::Restart if service.is_shared(stored) => ((service.shared_policy(stored)?, true), None),
        OpenCause::Restart => (policy_at_restart(&source, stored)?, None),
        OpenCause::Command { accepted } => ((source.load()?, false), accepted.map(str::to_owned)),
    };
    let (policy, supplied) = (Arc::new(policy), service.store.unseal(stored)?);
    policy.check_shared_limits(|label| labels.contains_key(label))?;
    if authority.is_none() {
        refuse_unwanted(&supplied, &policy)?;
    }
    let mut settings = service.approvals.proxy_settings();
    settings.search_domains = attachment.search_domains()?;
    settings.max_connections = attachment.max_connections.unwrap_or_else(fair_share);
    settings.is_resumed = authority.is_some();
    settings.log_may_stall = log.is_some();
    settings.ledger = Arc::new(service.store.with(|store| store.ledger(&name, authority.is_some()))?);
    service.fleet.iter().for_each(|fleet| fleet.bind(stored, &mut settings));
    let saved = service.store.with(|store| store.saved_rules(&name, authority.is_some()))?;
    let additions = Additions::new(Some(saved), None, false);
    let exposure = Exposure::of_mounts(attachment.source.mounts(), &policy)?;
    // The notifier runs as the owner, so a container must not be able to replace it.
    service.approvals.clone().resolved(exposure.writable())?;
    let authority = match authority {
        Some(saved) => Authority::restore(name.as_str(), saved)?,
        None => Authority::new(name.as_str())?,
    };
    let state = service.state.clone();
    let spec = CellSpec {
        name,
        labels,
        source,
        policy,
        log,
        state,
        authority,
        exposure,
        accepted,
        additions,
        supplied,
        is_last_good,
    };
    Ok((spec, settings))
}

/// Also says whether that is not what its files hold. Starting with `--cells` asks for a declared cell's files.
fn policy_at_restart(source: &PolicySource, stored: &StoredCell) -> Result<(Policy, bool), GatewayError> {
    let is_wanted = |policy: &Policy| {
        stored.attachment.is_declared || source.is_tenants() || fingerprint(policy, "") == stored.fingerprint
    };
    let failure = match source.load() {
        Ok(policy) if is_wanted(&policy) => return Ok((policy, false)),
        Ok(_) => Problem::PolicyChanged.into(),
        Err(error) => error,
    };
    stored.last_good.as_ref().and_then(|last| last.load(source)).map(|policy| (policy, true)).ok_or(failure)
}

/// A value under a mistyped name would otherwise be kept, and never used.
pub(super) fn refuse_unwanted(supplied: &Supplied, policy: &Policy) -> Result<(), Problem> {
    let unwanted = supplied.names().find(|name| !policy.supplied_names().any(|wanted| wanted == *name));
    unwanted.map_or(Ok(()), |name| Err(Problem::Unwanted(name.to_owned())))
}

/// A connection can take six descriptors, and one cell must not be able to take most of the process's.
fn fair_share() -> u32 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    u32::try_from(descriptors / 16).unwrap_or(u32::MAX).clamp(16, 4096)
}

/// A warning for each part of `policy` that cannot apply to an attached cell.
pub(super) fn without_effect(policy: &Policy, knows_programs: bool) -> Vec<String> {
    let unmatchable = |rule| {
        format!(
            "rule `{rule}` can never match: it names programs, and this cell's cannot be known. \
             Write programs = [\"*\"]"
        )
    };
    let mut warnings: Vec<_> =
        policy.rules_naming_programs().filter(|_| !knows_programs).map(unmatchable).collect();
    if let keys @ [_, ..] = policy.cell().keys_for_run() {
        warnings.push(format!(
            "only `cellgate run` applies these keys of [cell]: {}. Set the same in the sandbox itself",
            keys.join(", ")
        ));
    }
    warnings
}
