//! What a policy says about a secret: where it comes from and where it goes. Never its value.

pub(crate) mod read;

use std::hash::{Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

/// One `[secret.NAME]` table.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Secret {
    name: String,
    source: SecretSource,
    inject: Option<Inject>,
    env: Option<String>,
    foreign: Foreign,
}

/// Where a secret's value is read from.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SecretSource {
    /// A variable of the owner's environment.
    Env(String),
    /// A file, by absolute path.
    File(PathBuf),
}

/// Where in a request a secret goes.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Inject {
    /// `Authorization: Bearer SECRET`.
    Bearer,
    /// A header of its own.
    Header {
        /// The header's name, in lower case.
        name: String,
        /// Text put before the secret.
        prefix: String,
    },
    /// HTTP Basic authentication, with the secret as the password.
    Basic {
        /// The user name.
        user: String,
    },
    /// A parameter of the query string.
    Query {
        /// The parameter's name.
        name: String,
    },
}

/// What happens when a request brings a credential that is not the placeholder.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Foreign {
    /// The request is refused.
    #[default]
    Deny,
    /// The secret takes its place.
    Replace,
    /// It is forwarded unchanged.
    Pass,
}

/// A secret that a rule adds, and how.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Grant {
    secret: Arc<Secret>,
    inject: Arc<Inject>,
}

/// A part of a request that can hold only one secret.
#[derive(Eq, PartialEq)]
enum Slot<'a> {
    Header(&'a str),
    Query(&'a str),
}

impl Secret {
    /// The `NAME` of `[secret.NAME]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its value is read from.
    pub fn source(&self) -> &SecretSource {
        &self.source
    }

    /// Where it goes, unless a rule says otherwise.
    pub fn inject(&self) -> Option<&Inject> {
        self.inject.as_ref()
    }

    /// The variable in which the cell finds the placeholder.
    pub fn env(&self) -> Option<&str> {
        self.env.as_deref()
    }

    /// What happens to someone else's credential.
    pub fn foreign(&self) -> Foreign {
        self.foreign
    }
}

impl Inject {
    fn slot(&self) -> Slot<'_> {
        match self {
            Self::Bearer | Self::Basic { .. } => Slot::Header("authorization"),
            Self::Header { name, .. } => Slot::Header(name),
            Self::Query { name } => Slot::Query(name),
        }
    }
}

impl Grant {
    /// `None` if neither the rule nor the secret says where it goes.
    pub(crate) fn new(secret: &Arc<Secret>, rule_override: Option<Inject>) -> Option<Self> {
        let inject = rule_override.or_else(|| secret.inject.clone())?;
        Some(Self { secret: secret.clone(), inject: Arc::new(inject) })
    }

    /// The secret.
    pub fn secret(&self) -> &Arc<Secret> {
        &self.secret
    }

    /// Where it goes, with the rule's override applied.
    pub fn inject(&self) -> &Inject {
        &self.inject
    }

    /// Whether the two would write different things in one slot.
    pub(crate) fn clashes_with(&self, other: &Self) -> bool {
        self != other && self.inject.slot() == other.inject.slot()
    }
}

impl Hash for Grant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.secret.name.hash(state);
    }
}
