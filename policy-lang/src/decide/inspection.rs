//! How much of a connection cellgate reads.

use std::sync::Arc;

use super::Denial;
use crate::limit::{Limit, Limits};
use crate::rule::Rule;
use crate::rule_set::{Candidate, Needed};
use crate::{Caller, LoginProtocol, Origin, Policy};

/// What is read of a connection, from least to most. Plain HTTP always is.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Inspection {
    /// `inspect = false`: all TLS passes through.
    Off,
    /// HTTPS is opened, and other protocols pass through.
    #[default]
    Https,
    /// Some rule can be enforced only on requests, so nothing but HTTP passes.
    Required,
    /// Some rule has a login in this protocol, so nothing else passes.
    Login(LoginProtocol),
}

impl Limits {
    /// The least that must be read of a connection, so that nothing passes uncounted.
    pub(super) fn inspection(&self, caller: &Caller, origin: &Origin) -> Inspection {
        let needs = |limit: &Arc<Limit>| match limit.tokens.is_some() || limit.covers.filters_requests() {
            true => Inspection::Required,
            false => Inspection::Https,
        };
        self.for_connection(caller, origin).map(needs).max().unwrap_or(Inspection::Off)
    }
}

impl Inspection {
    /// A login beats a rule that needs to see requests, which beats `inspect = false`, which beats one that says none.
    pub(crate) fn under(rules: &[Candidate<'_>]) -> Self {
        if let Some(protocol) = rules.iter().find_map(|found| found.rule.login_protocol()) {
            Self::Login(protocol)
        } else if rules.iter().any(|found| found.rule.needs_inspection()) {
            Self::Required
        } else if rules.iter().any(|found| found.rule.treatment.inspect == Some(false)) {
            Self::Off
        } else {
            Self::Https
        }
    }
}

impl Rule {
    /// The protocol in which its secret logs in, if it does.
    pub(crate) fn login_protocol(&self) -> Option<LoginProtocol> {
        Some(self.treatment.grant.as_ref()?.inject().login()?.0)
    }
}

impl Origin {
    /// Whether all TLS to this port counts as HTTPS. Many web servers ignore the protocols that a client offers.
    pub fn has_https_port(&self) -> bool {
        matches!(self.port, 443 | 8443)
    }
}

impl Policy {
    /// What would be read of this connection. It is denied if no action on it could be allowed.
    pub fn inspection(&self, caller: &Caller, origin: &Origin) -> Result<Inspection, Denial> {
        let rules = self
            .rules_for(caller, origin, Needed::ForConnection)
            .map_err(|cause| Denial::new(cause, caller, origin))?;
        Ok(Inspection::under(&rules).max(self.limits.inspection(caller, origin)))
    }
}
