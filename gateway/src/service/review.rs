//! What the console asks of a gateway, beyond its cells and questions.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_audit::{Archive, LiveBoard, Trust};
use cellgate_policy_lang::{Policy, Reaction, Sign};
use cellgate_proxy::Spent;
use tokio::task::block_in_place;

use super::{Found, Service};
use crate::allow::Allowed;
use crate::error::{GatewayError, Problem, failed_to};
use crate::events::Events;
use crate::live::LiveCell;
use crate::notify::ApprovalOptions;
use crate::rule_trial::{RuleRequest, RuleTrial, attempts, needs};
use crate::status::PolicyOverview;

impl PolicyOverview {
    pub(super) fn of(policy: &Policy) -> Self {
        let [notifies, revokes] = [Reaction::Notify, Reaction::Revoke].map(|reaction| {
            let signs = Sign::ALL.into_iter().filter(|&sign| policy.reacts(sign, reaction));
            signs.map(|sign| sign.as_str().to_owned()).collect()
        });
        Self { overview: policy.overview(), notifies, revokes }
    }
}

impl Service {
    /// For `cellgate console`, which reads the state directory and holds no cell.
    pub fn without_cells(state: PathBuf) -> Arc<Self> {
        Self::new(state, ApprovalOptions::default(), Events::new(), None)
    }

    /// The sums of the records that its events have.
    pub fn board(&self) -> &LiveBoard {
        &self.board
    }

    /// What this machine's logs are verified against. It blocks.
    pub fn trust(&self) -> Result<Trust, GatewayError> {
        let (archive, mut trust) = (Archive::new(&self.state), Trust::default());
        let key = archive.key().map_err(failed_to("read the key that signs logs"))?;
        trust.keys.extend(key.map(|key| (key.public(), "this machine's key".to_owned())));
        trust.archive = Some(archive);
        Ok(trust)
    }

    /// How much each open cell has spent of each of its limits.
    pub fn spent(&self) -> Vec<(String, Spent)> {
        let of = |cell: &Arc<LiveCell>| {
            Vec::from_iter(cell.proxy.spent().into_iter().map(|it| (cell.name.to_string(), it)))
        };
        block_in_place(|| self.live().iter().flat_map(of).collect())
    }

    /// The policy that is in force for a cell.
    pub fn policy_of(&self, name: &str) -> Result<PolicyOverview, GatewayError> {
        Ok(PolicyOverview::of(&self.open_cell(name)?.0.proxy.snapshot().policy))
    }

    /// Says what rules would change for a cell, and adds them if that is asked. Only the owner goes past the ceiling.
    pub async fn try_rules(&self, name: &str, request: &RuleRequest) -> Result<RuleTrial, GatewayError> {
        let (cell, is_tenants) = self.open_cell(name)?;
        let (policy, project) = (Arc::clone(&cell.proxy.snapshot().policy), cell.status().await.project);
        let mut trial =
            block_in_place(|| request.trial(&policy, &attempts(cell.log.path())?, project.as_deref()))?;
        // The rule outlasts the policy that is in force now, so no `[[deny]]` in that may excuse it.
        if is_tenants || !request.is_owners {
            Policy::of_tenant(&trial.rule)?.under_ceiling(self.ceiling.get().map(Arc::as_ref))?;
        }
        let programs = request.rules.iter().filter_map(|rule| rule.program.as_deref());
        if programs.map(Path::new).any(|program| cell.could_have_written(program)) {
            trial
                .warnings
                .push("The cell could have written this program, so the rule may not apply to it.".into());
        }
        for allow in request.allows().filter(|_| request.adds) {
            match cell.allow(&allow).await? {
                Allowed::Added(added) => trial.warnings.extend(added.warnings),
                Allowed::Needs(consent) => return Err(needs(consent)),
            }
        }
        Ok(RuleTrial { is_added: request.adds, ..trial })
    }

    /// Also says whether its policy is a tenant's.
    fn open_cell(&self, name: &str) -> Result<(Arc<LiveCell>, bool), GatewayError> {
        match self.find(name)? {
            Found::Run(cell) => Ok((cell, false)),
            Found::Attached(cell) => {
                let live =
                    cell.live().ok_or_else(|| Problem::Closed("`cellgate status` says why".to_owned()))?;
                Ok((live, cell.stored().attachment.policy.is_tenants()))
            }
            Found::Ended(..) => Err(Problem::NoSuchCell(name.to_owned()).into()),
        }
    }
}
