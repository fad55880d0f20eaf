//! Machines that enrol themselves with an invitation, and the ephemeral ones' leaving.

use std::collections::HashSet;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use cellgate_fleet::Enrolled;
use cellgate_vault_adapter::Supplied;

use super::attached::{AttachedCell, OpenCause};
use super::{Greeting, MachineConnection, Membership, Service};
use crate::error::GatewayError;
use crate::events::EndCause;
use crate::invitation::{FixedPolicy, InvitationRequest, Invited, StoredInvitation};
use crate::labels::Labels;
use crate::oidc::Unverified;
use crate::policy_source::load_roots;
use crate::process::tell_owner;
use crate::store::{Lookup, StoredCell};

/// An ephemeral machine that has had no connection for this long has left.
pub(super) const ABSENCE: Duration = Duration::from_secs(30);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const SUBJECT_LABEL: &str = "oidc.subject";
const NO_INVITATION: &str = "it has expired, has been used up or revoked, or is another gateway's";

impl Service {
    /// Makes an invitation.
    pub fn invite(
        &self,
        mut wanted: InvitationRequest,
        supplied: &Supplied,
    ) -> Result<Invited, GatewayError> {
        self.refuse_unless_serving()?;
        wanted.policy = wanted.policy.under(self.ceiling.get());
        self.store.invite(&self.state, wanted, supplied)
    }

    /// Makes a machine of the holder of `key`, if `shown` is an invitation. Asking again takes no further use.
    pub async fn enrol(self: &Arc<Self>, greeting: Greeting, key: &str, shown: &str) -> Membership {
        self.try_to_enrol(greeting, key, shown).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "a machine could not be enrolled");
            self.fleet.as_ref().map_or(Membership::Unavailable, |fleet| fleet.excuse())
        })
    }

    async fn try_to_enrol(
        self: &Arc<Self>,
        greeting: Greeting,
        key: &str,
        shown: &str,
    ) -> Result<Membership, GatewayError> {
        if !greeting.machine.is_of_key(key) {
            return Ok(Membership::NameTaken);
        }
        let (_pass, _turn) = (self.gate.enter().await, self.turns.take(greeting.machine.as_str()).await);
        self.refuse_unless_serving()?;
        // In this order, since an earlier try through another gateway may take the last use at any moment.
        let invitation = self.find_invitation(shown).await?;
        if let Some(earlier) = self.earlier_enrolment(&greeting, key).await? {
            return Ok(earlier);
        }
        let invitation = match invitation {
            Ok(invitation) => invitation,
            Err(refusal) => return Ok(refusal),
        };
        let machine = self.store.invited_machine(invitation, greeting.machine.clone(), key)?;
        let ephemeral = machine.attachment.is_ephemeral();
        let added = match &self.fleet {
            Some(_) => self.store.with(|store| store.add_machine(&machine))?,
            None => self.add_machine(machine).await?,
        };
        Ok(match added {
            Enrolled::Done => Membership::Enrolled { ephemeral },
            Enrolled::Uninvited => Membership::NotInvited { why: NO_INVITATION.to_owned() },
            // The same request may have come by another gateway.
            Enrolled::Taken => self.earlier_enrolment(&greeting, key).await?.unwrap_or(Membership::NameTaken),
        })
    }

    /// What a machine that has this key is told.
    async fn earlier_enrolment(
        &self,
        greeting: &Greeting,
        key: &str,
    ) -> Result<Option<Membership>, GatewayError> {
        let earlier = match &self.fleet {
            Some(fleet) => fleet.machine_with(key).await?,
            None => {
                let holder = self.all().into_iter().find(|cell| cell.paired_key().as_deref() == Some(key));
                holder.map(|cell| (cell.stored().attachment, cell.is_revoked()))
            }
        };
        Ok(earlier.map(|(attachment, is_revoked)| match is_revoked || attachment.name != greeting.machine {
            true => Membership::Revoked,
            false => Membership::Enrolled { ephemeral: attachment.is_ephemeral() },
        }))
    }

    async fn find_invitation(
        &self,
        shown: &str,
    ) -> Result<Result<StoredInvitation, Membership>, GatewayError> {
        let refusal = |why: &str| Membership::NotInvited { why: why.to_owned() };
        if let Some(id) = StoredInvitation::id_in(shown) {
            return Ok(self
                .store
                .invitation(id)?
                .filter(|it| it.is(shown))
                .ok_or_else(|| refusal(NO_INVITATION)));
        }
        let token = Unverified::parse(shown);
        let Some((token, issuer)) = token.as_ref().and_then(|token| Some((token, token.issuer()?))) else {
            return Ok(Err(refusal("it is neither what `cellgate invite` prints nor an OIDC token")));
        };
        let mut candidates = self.store.with(|store| store.invitations(Lookup::Issuer(issuer)))?;
        candidates.sort_by(|one, other| {
            (&one.about.created, &one.about.id).cmp(&(&other.about.created, &other.about.id))
        });
        let mut outcome = refusal("it is not signed by an issuer that is invited, with RS256 or ES256");
        for mut invitation in candidates {
            let Some(trust) = &invitation.about.oidc else { continue };
            let roots = || {
                let FixedPolicy { source, texts, fingerprint } = &invitation.policy;
                load_roots(&self.fixed_policy(source, texts.as_ref(), fingerprint)?)
            };
            let verified =
                self.machines.issuers.verify((&invitation.about.id, &trust.issuer), roots, token).await;
            // A later invitation might give it another policy than it would otherwise get.
            let Ok(claims) = verified else { return Ok(Err(Membership::Unavailable)) };
            let Some(claims) = claims else { continue };
            if let Err(why) = trust.admits(&claims) {
                outcome = refusal(&why);
                continue;
            }
            let mut labels = (*invitation.about.labels).clone();
            labels.extend(claims.subject().map(|subject| (SUBJECT_LABEL.to_owned(), subject.to_owned())));
            // A subject that cannot be a label is left out.
            invitation.about.labels = Labels::try_from(labels).unwrap_or(invitation.about.labels);
            return Ok(Ok(invitation));
        }
        Ok(Err(outcome))
    }

    /// Its name is taken first, so that its file can replace no other cell's.
    async fn add_machine(&self, machine: StoredCell) -> Result<Enrolled, GatewayError> {
        let cell = match self.attached.lock().entry(machine.attachment.name.to_string()) {
            Entry::Occupied(_) => return Ok(Enrolled::Taken),
            Entry::Vacant(place) => {
                Arc::clone(place.insert(AttachedCell::from_stored(machine.clone()).into()))
            }
        };
        let added = self.store.with(|store| store.add_machine(&machine));
        match added {
            // If it stays closed, its status says why, and it is tried again.
            Ok(Enrolled::Done) => drop(cell.open(self, OpenCause::Restart).await),
            _ => drop(self.attached.lock().remove(cell.name.as_str())),
        }
        added
    }

    /// Forgets a machine that says it is done, if it is ephemeral. One that is revoked stays until it has been absent.
    pub async fn machine_has_left(
        self: &Arc<Self>,
        connection: &MachineConnection,
    ) -> Result<(), GatewayError> {
        let _pass = self.gate.enter().await;
        let is_this =
            |cell: &Arc<AttachedCell>| cell.live().is_some_and(|it| Arc::ptr_eq(&it, connection.live()));
        let cell = self.named(connection.live().name().as_str()).filter(is_this);
        match (cell.filter(|cell| cell.stored().attachment.is_ephemeral() && !cell.is_revoked()), &self.fleet)
        {
            (None, _) => Ok(()),
            (Some(cell), Some(fleet)) => {
                fleet.forget(self, cell.name.as_str(), cell.paired_key().as_deref()).await.map(drop)
            }
            (Some(cell), None) => self.remove(&cell, EndCause::Detached).await,
        }
    }

    /// Never returns. It forgets the ephemeral machines that have gone without a word.
    pub(crate) async fn watch_machines(self: Arc<Self>) {
        let mut lasting = HashSet::new();
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let _pass = self.gate.enter().await;
            let machines: Vec<_> =
                self.all().into_iter().filter_map(|cell| Some((cell.paired_key()?, cell))).collect();
            let keys = machines.iter().map(|(key, _)| key.clone()).collect();
            self.machines.forget_all_but(&keys);
            lasting.retain(|key| keys.contains(key));
            if let Some(fleet) = &self.fleet {
                fleet.release_absent(&self).await;
                continue;
            }
            for (key, cell) in machines {
                if self.machines.absence(&key) < ABSENCE || lasting.contains(&key) {
                    continue;
                }
                if cell.stored().attachment.is_ephemeral() {
                    self.remove(&cell, EndCause::Detached).await.unwrap_or_else(tell_owner);
                } else {
                    lasting.insert(key);
                }
            }
        }
    }
}
