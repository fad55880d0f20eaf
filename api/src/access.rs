//! Who is calling. A route gets the service only from one of these, so none can leave its check out.

use std::ops::Deref;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use cellgate_gateway::{ErrorKind, Role, Service, own_account};
use http::StatusCode;
use http::header::AUTHORIZATION;
use http::request::Parts;

use crate::error::{Failure, Result};

/// Only the owner is believed when they name someone in this header.
pub(crate) const PRINCIPAL: &str = "cellgate-for";

/// How a request came. The transport puts it among the request's extensions.
#[derive(Clone)]
pub(crate) struct Arrival {
    pub(crate) service: Arc<Service>,
    pub(crate) way: Way,
}

#[derive(Clone, Copy)]
pub(crate) enum Way {
    /// A control socket, with what to tell a client that is not the owner.
    Socket(std::result::Result<(), &'static str>),
    Port {
        has_tls: bool,
    },
}

/// Someone whose role is `ROLE`, or above.
pub(crate) struct Caller<const ROLE: u8> {
    service: Arc<Service>,
    /// The token's name and text. The owner has none.
    token: Option<(String, String)>,
    role: Role,
    /// Whom the owner's console is passing this call on for.
    principal: Option<String>,
}

pub(crate) type Reader = Caller<{ Role::Reader as u8 }>;
pub(crate) type Approver = Caller<{ Role::Approver as u8 }>;
pub(crate) type Admin = Caller<{ Role::Admin as u8 }>;
/// The gateway's own user, on its Unix socket. They can name its files, which no token can.
pub(crate) type Owner = Caller<{ u8::MAX }>;

/// Anyone at all. They learn only whether the gateway is ready.
pub(crate) struct Probe {
    pub(crate) is_ready: bool,
}

impl<const ROLE: u8> Caller<ROLE> {
    /// For the log: their token, or the owner's account.
    pub(crate) fn name(&self) -> String {
        let token = self.token.as_ref().map(|(name, _)| format!("token:{name}"));
        token.or_else(|| self.principal.clone()).unwrap_or_else(own_account)
    }

    pub(crate) fn is_owner(&self) -> bool {
        self.token.is_none()
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// For a stream, which outlasts the check at its start.
    pub(crate) fn is_still_valid(&self) -> bool {
        self.token
            .as_ref()
            .is_none_or(|(_, text)| matches!(self.service.store().authenticate(text), Ok(Some(_))))
    }
}

impl<const ROLE: u8> Deref for Caller<ROLE> {
    type Target = Arc<Service>;

    fn deref(&self) -> &Arc<Service> {
        &self.service
    }
}

impl<const ROLE: u8> FromRequestParts<()> for Caller<ROLE> {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self> {
        let forbidden = |why: &str| Failure::of_kind(ErrorKind::Forbidden, why);
        let Arrival { service, way } = arrival(request)?.clone();
        if let Way::Socket(admitted) = way {
            let principal =
                request.headers.get(PRINCIPAL).and_then(|name| Some(name.to_str().ok()?.to_owned()));
            return admitted
                .map(|()| Self { service, token: None, role: Role::Admin, principal })
                .map_err(forbidden);
        }
        let unknown = |why| Failure::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
        let text = bearer(request).ok_or_else(|| {
            unknown("send `Authorization: Bearer TOKEN`, with a token from `cellgate token create`")
        })?;
        let token = service.store().authenticate(text)?;
        let token = token.ok_or_else(|| unknown("this token was revoked, or is not this gateway's"))?;
        match ROLE {
            u8::MAX => Err(forbidden("only the gateway's owner can do this, on its Unix socket")),
            needed if (token.role as u8) < needed => Err(forbidden(&format!(
                "token `{}` has the role {}, which cannot do this",
                token.name,
                token.role.as_str()
            ))),
            _ => Ok(Self {
                service,
                token: Some((token.name.to_string(), text.to_owned())),
                role: token.role,
                principal: None,
            }),
        }
    }
}

impl FromRequestParts<()> for Probe {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self> {
        Ok(Self { is_ready: arrival(request)?.service.fleet_wide().is_ready() })
    }
}

fn arrival(request: &Parts) -> Result<&Arrival> {
    request
        .extensions
        .get()
        .ok_or_else(|| Failure::of_kind(ErrorKind::Failed, "the request came by no known way"))
}

pub(crate) fn bearer(request: &Parts) -> Option<&str> {
    let (scheme, token) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}
