//! What a policy says about a secret: where it comes from and where it goes. Never its value.

mod inject;
mod kind;
mod literal;
mod login;
mod placeholder;
pub(crate) mod read;
mod source;
#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

pub use self::inject::Inject;
pub use self::kind::{
    AwsSigning, ClientAuth, GitHubApp, GoogleAccount, OAuth2, OAuth2Grant, Renewal, SecretKind, SignIn,
};
pub use self::login::LoginProtocol;
pub use self::placeholder::PlaceholderFile;
pub use self::source::SecretSource;
use crate::diagnostic::Mistake;
use crate::text::listed;

/// One `[secret.NAME]` table.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Secret {
    name: String,
    source: SecretSource,
    kind: SecretKind,
    ttl: Option<Duration>,
    is_optional: bool,
    inject: Option<Inject>,
    foreign: Foreign,
    placeholder: String,
    env: Vec<String>,
    file: Option<PlaceholderFile>,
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

impl Foreign {
    fn as_str(self) -> &'static str {
        match self {
            Self::Deny => "deny",
            Self::Replace => "replace",
            Self::Pass => "pass",
        }
    }
}

impl Secret {
    /// Stands for the key that `[cell] sign_commits = true` has led to, which no table declares.
    pub fn for_commits(source: SecretSource) -> Self {
        Self {
            name: "sign_commits".into(),
            source,
            kind: SecretKind::Token,
            ttl: None,
            is_optional: false,
            inject: Some(Inject::Login { protocol: LoginProtocol::Ssh, user: "git".into() }),
            foreign: Foreign::Deny,
            placeholder: "cellgate-placeholder-sign_commits".into(),
            env: Vec::new(),
            file: None,
        }
    }

    /// The `NAME` of `[secret.NAME]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its value is read from.
    pub fn source(&self) -> &SecretSource {
        &self.source
    }

    /// [`Secret::source`], then those of the values that go with it.
    pub fn all_sources(&self) -> impl Iterator<Item = &SecretSource> {
        let written = std::iter::once(&self.source).chain(self.kind.sources().into_iter().flatten());
        written.flat_map(SecretSource::alternatives)
    }

    /// What the value is.
    pub fn kind(&self) -> &SecretKind {
        &self.kind
    }

    /// How long a value may be cached, if the policy says.
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// Whether a cell may start without it.
    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    /// Where it goes, unless a rule says otherwise.
    pub fn inject(&self) -> Option<&Inject> {
        self.inject.as_ref()
    }

    /// What happens to someone else's credential.
    pub fn foreign(&self) -> Foreign {
        self.foreign
    }

    /// What the cell holds instead. It comes from the policy alone, so it reveals nothing and never changes.
    pub fn placeholder(&self) -> &str {
        &self.placeholder
    }

    /// The variables in which the cell finds the placeholder.
    pub fn env(&self) -> &[String] {
        &self.env
    }

    /// The file in which the cell finds the placeholder.
    pub fn file(&self) -> Option<&PlaceholderFile> {
        self.file.as_ref()
    }

    /// The parent proxy always gets its secret as Basic's `USER:PASSWORD`.
    pub(crate) fn check_as_proxy_login(&self) -> Result<(), Mistake> {
        let key = match (&self.kind, &self.inject, self.foreign) {
            (SecretKind::Token, None, Foreign::Deny) => return Ok(()),
            (SecretKind::Token, None, _) => "`foreign`",
            (SecretKind::Token, Some(_), _) => "`inject`",
            _ => "signing or minting",
        };
        Err(Mistake::new(
            format!("the parent proxy gets secret `{}` as USER:PASSWORD, so {key} has no effect", self.name),
            format!("remove it from [secret.{}]", self.name),
        ))
    }

    /// Each key that has a value, with that value as a person would read it.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let common = [
            ("from", Some(self.source.in_full())),
            ("ttl", self.ttl.map(|ttl| format!("{}s", ttl.as_secs()))),
            ("optional", Some(self.is_optional.to_string())),
            ("inject", self.inject.as_ref().map(Inject::to_string)),
            ("foreign", Some(self.foreign.as_str().into())),
            ("placeholder", Some(self.placeholder.clone())),
            ("env", (!self.env.is_empty()).then(|| listed(&self.env))),
            ("file.path", self.file.as_ref().map(|file| file.path().display().to_string())),
            ("file.template", self.file.as_ref().map(|file| file.contents().to_owned())),
        ];
        let all = common.into_iter().chain(self.kind.settings());
        all.filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

impl Grant {
    pub(crate) fn new(secret: &Arc<Secret>, rule_override: Option<Inject>) -> Result<Self, Mistake> {
        let name = &secret.name;
        let inject = rule_override.or_else(|| secret.inject.clone()).ok_or_else(|| {
            Mistake::new(
                format!("nothing says where in a request secret `{name}` goes"),
                format!(r#"add inject = "bearer" or inject = {{ header = "x-api-key" }} to [secret.{name}]"#),
            )
        })?;
        secret.kind.admits(&inject)?;
        if inject.login().is_some() && secret.foreign == Foreign::Pass {
            return Err(Mistake::new(
                format!("cellgate makes this login itself, so secret `{name}` cannot let another pass"),
                r#"remove `foreign`, or write foreign = "replace""#,
            ));
        }
        let is_ssh_key = secret.source.is_ssh_agent() || secret.inject.as_ref().is_some_and(Inject::is_ssh);
        if is_ssh_key && !inject.is_ssh() {
            return Err(Mistake::new(
                format!("secret `{name}` is an SSH key, which can only log in over SSH or sign commits"),
                r#"write inject = { ssh = "USER" }"#,
            ));
        }
        let separator = match inject {
            Inject::Path { .. } => Some('/'),
            Inject::BasicUser => Some(':'),
            _ => None,
        };
        if let Some(separator) = separator.filter(|&separator| secret.placeholder.contains(separator)) {
            return Err(Mistake::new(
                format!("the placeholder of secret `{name}` has a `{separator}`, which ends its place here"),
                "choose a `placeholder` without one",
            ));
        }
        Ok(Self { secret: secret.clone(), inject: Arc::new(inject) })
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
        self != other && self.inject.shares_slot_with(&other.inject)
    }
}

impl Hash for Grant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.secret.name.hash(state);
    }
}
