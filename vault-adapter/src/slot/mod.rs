//! The places in a request that carry credentials, and what is done with each.

pub(crate) mod header;
mod path;
pub(crate) mod query;

use std::fmt;

use cellgate_policy_lang::{Foreign, Inject, Secret, SecretKind};
use http::request::Parts;
use http::{HeaderName, Uri};
use secrecy::{ExposeSecret, SecretString};

use crate::error::{ForeignCredential, Problem};
pub(crate) use crate::escape::RESERVED;
use crate::scrub::is_mask;

/// Comes between the placeholder and a session's number, in the key ID that a cell gets for an AWS session.
pub(crate) const SESSION_MARK: &str = "SESSION";

/// A secret that the policy grants to a request, and where it goes.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub(crate) secret: &'a Secret,
    pub(crate) inject: &'a Inject,
    /// An absent secret fills nothing, but still keeps other credentials out.
    pub(crate) is_absent: bool,
}

/// What to do with the credentials that a request arrived with.
#[derive(Default)]
pub(crate) struct Injection {
    /// Slots that no claim fills, holding a placeholder or a foreign credential that is to be replaced.
    cleared: Vec<Slot>,
    /// Slots holding a foreign credential that the policy lets pass.
    passed: Vec<Slot>,
}

#[derive(Clone, PartialEq)]
enum Slot {
    Header(HeaderName),
    /// By its decoded name.
    Parameter(String),
    HeaderInQuery(HeaderName),
    Path,
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Nothing,
    Placeholder,
    Foreign,
}

impl Injection {
    pub(crate) fn new(claims: &[Claim<'_>], head: &Parts) -> Result<Self, ForeignCredential> {
        let mut injection = Self::default();
        let is_watched = |name: &HeaderName| {
            header::is_usual(name) || claims.iter().any(|claim| header::resembles(claim.inject, name))
        };
        for (name, value) in head.headers.iter().filter(|(name, _)| is_watched(name)) {
            injection.settle(claims, Slot::Header(name.clone()), |claim| header::content(claim, value))?;
        }
        for (name, value) in
            query::headers_in_query(&head.uri).into_iter().filter(|(name, _)| is_watched(name))
        {
            injection.settle(claims, Slot::HeaderInQuery(name), |claim| header::content(claim, &value))?;
        }
        for (name, value) in query::parameters(&head.uri) {
            if query::is_usual(&name) || claims.iter().any(|claim| query::is_filled_by(claim.inject, &name)) {
                injection.settle(claims, Slot::Parameter(name.into_owned()), |claim| {
                    query::content(claim, value)
                })?;
            }
        }
        for claim in claims {
            injection.settle_path(claim, head.uri.path())?;
        }
        Ok(injection)
    }

    /// A slot that a claim fills answers to that claim. Any other answers to them all, and the strictest wins.
    fn settle(
        &mut self,
        claims: &[Claim<'_>],
        slot: Slot,
        content: impl Fn(&Claim<'_>) -> Content,
    ) -> Result<(), ForeignCredential> {
        let owner = claims.iter().find(|claim| slot.is_filled_by(claim.inject));
        let judges = owner.map_or(claims, std::slice::from_ref);
        let with_mode = |mode| judges.iter().find(|claim| claim.secret.foreign() == mode);

        match judges.iter().map(content).find(|&content| content != Content::Foreign) {
            // An empty header in the query would take the place of the one that is filled.
            Some(Content::Nothing) if !matches!(slot, Slot::HeaderInQuery(_)) => return Ok(()),
            Some(_) => {}
            None => {
                if let Some(claim) = with_mode(Foreign::Deny) {
                    return Err(claim.refusal(&slot));
                }
                if with_mode(Foreign::Replace).is_none() {
                    add(&mut self.passed, slot);
                    return Ok(());
                }
            }
        }
        if owner.is_none_or(|claim| claim.is_absent) {
            add(&mut self.cleared, slot);
        }
        Ok(())
    }

    /// A path cannot be cleared, so what cannot be replaced there is refused.
    fn settle_path(&mut self, claim: &Claim<'_>, path: &str) -> Result<(), ForeignCredential> {
        let Inject::Path { prefix } = claim.inject else { return Ok(()) };
        if path::content(claim, prefix, path) != Content::Foreign {
            return Ok(());
        }
        match claim.secret.foreign() {
            Foreign::Pass => add(&mut self.passed, Slot::Path),
            Foreign::Replace if path::has_place(prefix, path) && !claim.is_absent => {}
            Foreign::Replace | Foreign::Deny => return Err(claim.refusal(&Slot::Path)),
        }
        Ok(())
    }

    /// Whether the claim's slot is to be filled, rather than left to the client's own credential. A certificate
    /// has none, but keeps other credentials out like any secret.
    pub(crate) fn fills(&self, claim: &Claim<'_>) -> bool {
        !claim.is_absent
            && *claim.inject != Inject::ClientCertificate
            && !self.passed.iter().any(|slot| slot.is_filled_by(claim.inject))
    }

    pub(crate) fn clear(&self, head: &mut Parts) -> Result<(), Problem> {
        for slot in self.cleared.iter().filter(|slot| !self.passed.contains(slot)) {
            match slot {
                Slot::Header(name) => drop(head.headers.remove(name)),
                Slot::Parameter(name) => query::set(&mut head.uri, name, None)?,
                Slot::HeaderInQuery(name) => query::remove_header(&mut head.uri, name)?,
                Slot::Path => {}
            }
        }
        Ok(())
    }
}

/// A sign-in and a key are two accounts, of which a request gets one: the sign-in if it brings that placeholder,
/// and otherwise the key. Any other secret, such as a company gateway's, goes with both.
pub(crate) fn choose_one_account(claims: &mut [Claim<'_>], head: &Parts, is_key: impl Fn(&Secret) -> bool) {
    let is_sign_in = |claim: &Claim<'_>| matches!(claim.secret.kind(), SecretKind::SignIn(_));
    let is_key = |claim: &Claim<'_>| !is_sign_in(claim) && is_key(claim.secret);
    let held = || claims.iter().filter(|claim| !claim.is_absent);
    let Some(sign_in) = held().find(|claim| is_sign_in(claim)).filter(|_| held().any(is_key)) else { return };
    let brought = sign_in.inject.header().and_then(|name| head.headers.get(name));
    let is_chosen = brought.is_some_and(|value| header::content(sign_in, value) == Content::Placeholder);
    for claim in claims {
        claim.is_absent |= if is_chosen { is_key(claim) } else { is_sign_in(claim) };
    }
}

/// Overwrites the slot whole, so nothing of the client's is ever next to the secret.
pub(crate) fn fill(head: &mut Parts, inject: &Inject, value: &SecretString) -> Result<(), Problem> {
    #[expect(clippy::disallowed_methods, reason = "this is the injection")]
    let value = value.expose_secret();
    let (name, rendered) = match inject {
        Inject::Bearer => (http::header::AUTHORIZATION, header::prefixed("Bearer ", value)?),
        Inject::Basic { user } => (http::header::AUTHORIZATION, header::basic(&[user, ":", value])?),
        Inject::BasicUser if value.contains(':') => return Err(Problem::ColonInUser),
        Inject::BasicUser => (http::header::AUTHORIZATION, header::basic(&[value, ":"])?),
        Inject::Header { name, prefix } => {
            let name = HeaderName::try_from(name).map_err(|_| Problem::ControlCharacter)?;
            (name, header::prefixed(prefix, value)?)
        }
        Inject::Query { name } => return query::set(&mut head.uri, name, Some(value)),
        Inject::Path { prefix } => return path::set(&mut head.uri, prefix, value),
        Inject::SigV4 | Inject::ClientCertificate | Inject::Login { .. } => return Err(Problem::WrongKind),
    };
    head.headers.insert(name, rendered);
    Ok(())
}

fn retarget(uri: &mut Uri, target: String) -> Result<(), Problem> {
    *uri = Uri::try_from(target).map_err(|_| Problem::UrlTooLong)?;
    Ok(())
}

fn add(slots: &mut Vec<Slot>, slot: Slot) {
    if !slots.contains(&slot) {
        slots.push(slot);
    }
}

impl Claim<'_> {
    /// A client may send back what it was given in place of an echo.
    fn stands_for_secret(&self, text: &str) -> bool {
        text == self.secret.placeholder() || is_mask(text)
    }

    /// Whether `text` is like `KEY_ID/DATE/REGION/SERVICE/aws4_request`, with an ID that stands for our keys.
    fn is_aws_credential(&self, text: &str) -> bool {
        text.rsplitn(5, '/').nth(4).is_some_and(|id| self.is_aws_key_id(id))
    }

    fn is_aws_key_id(&self, id: &str) -> bool {
        let rest = id.strip_prefix(self.secret.placeholder());
        *self.inject == Inject::SigV4
            && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(SESSION_MARK))
    }

    fn refusal(&self, slot: &Slot) -> ForeignCredential {
        ForeignCredential { place: slot.to_string(), secret: self.secret.name().into() }
    }
}

impl Slot {
    fn is_filled_by(&self, inject: &Inject) -> bool {
        match self {
            Self::Header(name) => header::is_filled_by(inject, name),
            Self::Parameter(name) => query::is_filled_by(inject, name),
            Self::HeaderInQuery(_) => false,
            Self::Path => matches!(inject, Inject::Path { .. }),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(formatter, "the `{name}` header"),
            Self::Parameter(name) => write!(formatter, "the `{name}` query parameter"),
            Self::HeaderInQuery(name) => write!(formatter, "the `{name}` line of `$httpHeaders`"),
            Self::Path => formatter.write_str("its path, or lacks the place for one there"),
        }
    }
}
