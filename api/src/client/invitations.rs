//! Invitations. These work while no gateway runs too, on the state directory.

use std::collections::BTreeMap;

use cellgate_gateway::{Invitation, InvitationRequest, Invited};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Call, Control, Result};
use crate::routes::invitations::OwnersInvitation;

impl Control {
    /// Makes an invitation. `secrets` are the values of those that are `supplied`.
    pub fn invite(
        &self,
        mut wanted: InvitationRequest,
        secrets: BTreeMap<String, String>,
    ) -> Result<Invited> {
        wanted.policy = wanted.policy.for_gateway()?;
        let asked = OwnersInvitation { wanted, secrets };
        match self.ask(&Call::new("POST", &["owner", "invitations"]).with(&asked)?)? {
            Some(invited) => Ok(invited),
            None => self.store().invite(&self.state, asked.wanted, &asked.secrets.into_iter().collect()),
        }
    }

    /// Those that can still be used, oldest first.
    pub fn invitations(&self) -> Result<Vec<Invitation>> {
        #[derive(Deserialize)]
        struct Listing {
            invitations: Vec<Invitation>,
        }
        self.ask(&Call::new("GET", &["invitations"]))?
            .map_or_else(|| self.store().invitations(), |it: Listing| Ok(it.invitations))
    }

    /// Ends an invitation.
    pub fn revoke_invitation(&self, id: &str) -> Result<()> {
        let answer = self.ask::<IgnoredAny>(&Call::new("DELETE", &["invitations", id]))?;
        answer.map_or_else(|| self.store().revoke_invitation(id), |_| Ok(()))
    }
}
