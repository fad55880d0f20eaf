//! `/v1/invitations`

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use cellgate_gateway::{InvitationRequest, Invited, Labels, OidcTrust, PolicySource};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cells::Lifetime;
use crate::access::{Admin, Owner};
use crate::error::{Json, Result};
use crate::input::{Body, MAX_OWNERS_BODY, Named, unquoted, whole};

/// What the machines that an invitation enrols are to have.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InvitationTerms {
    /// The text of a policy, in TOML. The gateway's ceiling applies, as to a cell's.
    #[schema(example = "version = 1")]
    policy: String,
    /// The value of each secret that has `from = "supplied"`.
    #[serde(default, deserialize_with = "unquoted")]
    secrets: BTreeMap<String, String>,
    /// At most 32.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    labels: Labels,
    /// How many machines it can enrol. By default, one.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295u32)]
    #[serde(default, deserialize_with = "whole")]
    uses: Option<NonZeroU32>,
    /// How long from now it can be used. By default, an hour.
    #[serde(default, deserialize_with = "whole")]
    ttl: Option<Lifetime>,
    /// Each machine is forgotten when it leaves.
    #[serde(default)]
    ephemeral: bool,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct OwnersInvitation {
    pub(crate) wanted: InvitationRequest,
    pub(crate) secrets: BTreeMap<String, String>,
}

/// An invitation that can still be used.
#[derive(Serialize, ToSchema)]
pub(super) struct Invitation {
    /// It is no secret.
    id: String,
    /// Its policy file and presets, or `(api)`.
    policy: String,
    labels: BTreeMap<String, String>,
    /// Null for any number.
    uses_left: Option<u32>,
    created: String,
    expires: Option<String>,
    ephemeral: bool,
    /// The `issuer`, `audience` and `claims` of the tokens that stand in for it.
    #[schema(value_type = Option<Object>)]
    oidc: Option<OidcTrust>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewInvitation {
    /// For `CELLGATE_INVITE`. It cannot be had again.
    invitation: String,
    #[serde(flatten)]
    about: Invitation,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Invitations {
    invitations: Vec<Invitation>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct RevokedInvitation {
    /// Always true.
    revoked: bool,
}

/// Makes an invitation, with which machines enrol themselves. Needs an admin.
#[utoipa::path(post, path = "/v1/invitations", tag = "invitations", request_body = InvitationTerms,
    responses((status = OK, description = "The invitation", body = NewInvitation)))]
pub(super) async fn create_invitation(
    admin: Admin,
    Body(terms): Body<InvitationTerms>,
) -> Result<Json<NewInvitation>> {
    let InvitationTerms { policy, secrets, labels, uses, ttl, ephemeral: is_ephemeral } = terms;
    let (policy, expires) = (PolicySource::of_tenant(policy), ttl.map(Lifetime::end).transpose()?);
    let wanted =
        InvitationRequest { policy, labels, uses, expires, is_ephemeral, oidc: None, accepted: None };
    let Invited { invitation, about, .. } = admin.invite(wanted, &secrets.into_iter().collect())?;
    Ok(Json(NewInvitation { invitation: invitation.unwrap_or_default(), about: about.into() }))
}

/// Lists the invitations that can still be used, oldest first. Needs an admin.
#[utoipa::path(get, path = "/v1/invitations", tag = "invitations",
    responses((status = OK, description = "The invitations", body = Invitations)))]
pub(super) async fn list_invitations(admin: Admin) -> Result<Json<Invitations>> {
    Ok(Json(Invitations {
        invitations: admin.store().invitations()?.into_iter().map(Invitation::from).collect(),
    }))
}

/// Ends an invitation. The machines that it has enrolled stay. Needs an admin.
#[utoipa::path(delete, path = "/v1/invitations/{id}", tag = "invitations",
    params(("id" = String, Path, description = "The invitation's id")),
    responses((status = OK, description = "It no longer works", body = RevokedInvitation)))]
pub(super) async fn revoke_invitation(admin: Admin, Named(id): Named) -> Result<Json<RevokedInvitation>> {
    admin.store().revoke_invitation(&id)?;
    Ok(Json(RevokedInvitation { revoked: true }))
}

/// `cellgate invite`. Only the owner can name a file, or an issuer for the gateway to call.
#[utoipa::path(post, path = "/v1/owner/invitations", tag = "owner", request_body = Object,
    responses((status = OK, description = "The invitation", body = Object)))]
pub(super) async fn invite_as_owner(
    owner: Owner,
    Body(asked): Body<OwnersInvitation, MAX_OWNERS_BODY>,
) -> Result<Json<Invited>> {
    Ok(Json(owner.invite(asked.wanted, &asked.secrets.into_iter().collect())?))
}

impl From<cellgate_gateway::Invitation> for Invitation {
    fn from(known: cellgate_gateway::Invitation) -> Self {
        let cellgate_gateway::Invitation {
            id,
            policy,
            labels,
            uses_left,
            created,
            expires,
            ephemeral,
            oidc,
            ..
        } = known;
        Self { id, policy, labels: (*labels).clone(), uses_left, created, expires, ephemeral, oidc }
    }
}
