//! Making and finding invitations, and the machines that they enrol.

use std::path::Path;

use cellgate_certs::Authority;
use cellgate_policy_lang::printable;
use cellgate_vault_adapter::Supplied;
use tokio::task::block_in_place;

use super::{Result, Store, StoredCell};
use crate::attachment::{Attachment, Enrolment};
use crate::error::Problem;
use crate::invitation::{FixedPolicy, Invitation, InvitationRequest, Invited, StoredInvitation};
use crate::name::CellName;
use crate::source::Source;

/// Which invitations.
#[derive(Clone, Copy)]
pub(crate) enum Lookup<'a> {
    /// It has passed [`StoredInvitation::is_id`].
    Id(&'a str),
    Issuer(&'a str),
    All,
}

impl Store {
    /// Makes an invitation, with its policy as that is now. `state` has the history of policies.
    pub fn invite(&self, state: &Path, wanted: InvitationRequest, supplied: &Supplied) -> Result<Invited> {
        let (fixed, policy) =
            block_in_place(|| FixedPolicy::read(state, wanted.policy.clone(), wanted.accepted.as_deref()))?;
        wanted.policy.check_for_machines(&policy)?;
        policy.check_shared_limits(|label| wanted.labels.contains_key(label))?;
        if let Some(name) = supplied.names().find(|name| !policy.supplied_names().any(|it| it == *name)) {
            return Err(Problem::Unwanted(name.to_owned()).into());
        }
        if let Some(name) = policy.supplied_names().find(|name| !supplied.names().any(|it| it == *name)) {
            let why = format!(
                "no value was supplied for the secret `{}`. Give it with the invitation",
                printable(name)
            );
            return Err(Problem::BadInvitation(why).into());
        }
        let (mut stored, invitation) = StoredInvitation::new(wanted, fixed)?;
        stored.supplied = self.seal_for(&stored.sealed_for(), supplied)?;
        self.with(|store| store.add_invitation(&stored))?;
        Ok(Invited { invitation, about: stored.about })
    }

    /// Those that can still be used, oldest first.
    pub fn invitations(&self) -> Result<Vec<Invitation>> {
        let mut all =
            Vec::from_iter(self.with(|store| store.invitations(Lookup::All))?.into_iter().map(|it| it.about));
        all.sort_by(|one, other| (&one.created, &one.id).cmp(&(&other.created, &other.id)));
        Ok(all)
    }

    /// It enrols no more machines. Those that it has enrolled stay.
    pub fn revoke_invitation(&self, id: &str) -> Result<()> {
        // Whoever has only the invitation itself may give that, and no message may repeat it.
        let id = StoredInvitation::id_in(id).unwrap_or(id);
        self.invitation(id)?.ok_or_else(|| Problem::NoSuchInvitation(id.to_owned()))?;
        self.with(|store| store.remove_invitation(id))
    }

    pub(crate) fn invitation(&self, id: &str) -> Result<Option<StoredInvitation>> {
        if !StoredInvitation::is_id(id) {
            return Ok(None);
        }
        Ok(self.with(|store| store.invitations(Lookup::Id(id)))?.pop())
    }

    /// The machine that `invitation` would enrol. Nothing is stored.
    pub(crate) fn invited_machine(
        &self,
        invitation: StoredInvitation,
        name: CellName,
        key: &str,
    ) -> Result<StoredCell> {
        let supplied =
            self.seal(&name, &self.unseal_for(&invitation.sealed_for(), invitation.supplied.as_deref())?)?;
        let StoredInvitation { about: Invitation { id, labels, ephemeral, .. }, policy, .. } = invitation;
        let mut machine = StoredCell { supplied, ..StoredCell::of_machine(name, key, policy)? };
        machine.attachment.enrolment = Some(Enrolment { invitation: id, is_ephemeral: ephemeral });
        machine.attachment.labels = labels;
        Ok(machine)
    }
}

impl StoredCell {
    /// With its authority already, so that it opens as it would after a restart, on any gateway.
    pub(crate) fn of_machine(name: CellName, key: &str, policy: FixedPolicy) -> Result<Self> {
        Ok(Self {
            authority: Some(Authority::new(name.as_str())?.save()),
            attachment: Attachment::new(name, policy.source, Source::Paired { key: key.to_owned() }),
            fingerprint: policy.fingerprint,
            revoked: false,
            source_id: None,
            supplied: None,
            last_good: policy.texts,
        })
    }

    /// If it is a machine.
    pub(crate) fn machine_key(&self) -> Option<&str> {
        if let Source::Paired { key } = &self.attachment.source { Some(key) } else { None }
    }
}
