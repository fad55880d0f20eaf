//! Remembers the values that a cell's secrets have had, under all its policies, and builds the scrubbers for them.

#![expect(clippy::disallowed_methods, reason = "a scrubber must know the values it looks for")]

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use bstr::ByteSlice;
use cellgate_policy_lang::{Binding, Host, Inject, Policy, Secret};
use parking_lot::RwLock;
use percent_encoding::utf8_percent_encode;
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use super::Scrubber;
use crate::escape::RESERVED;

/// A rotated value may still be valid, and an origin may still echo it.
const VALUES_PER_SECRET: usize = 12;

/// A cell chooses the hosts, so their cache needs a bound.
const CACHED_SCRUBBERS: usize = 1024;

/// Below this length a value is likely to occur in ordinary content.
const SHORT_VALUE: usize = 8;

/// A shorter value, such as a local database's password, is also a word in files that do not hold it.
const DISTINCTIVE_VALUE: usize = 16;

/// Whose text is to be scrubbed.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) enum Speaker {
    /// Only the secrets bound to it are covered. Any other host could learn a secret from a scrubber, by
    /// watching which of its guesses are held back.
    Host(Host),
    /// Also the parent proxy's `USER:PASSWORD`, and the password alone.
    HostViaParent(Host),
    /// For text that the cell never sees.
    Anyone,
}

/// One policy's way into the cell's book.
pub(crate) struct KnownValues {
    policy: Arc<Policy>,
    book: RwLock<Arc<RwLock<Book>>>,
}

/// One lock covers values and scrubbers, so that no scrubber can miss a value that is in use.
#[derive(Default)]
struct Book {
    /// By the secret's name, newest first.
    values: HashMap<String, VecDeque<Value>>,
    scrubbers: HashMap<Speaker, Option<Arc<Scrubber>>>,
    /// Shared with the scrubbers that were built from the values as they now are.
    is_outdated: Arc<AtomicBool>,
}

#[derive(Clone)]
struct Value {
    text: SecretString,
    /// Under any policy that held it.
    sent_to: Binding,
    is_supplied: bool,
    is_parent_login: bool,
    /// Its own text needs no mask, even in a log.
    is_public: bool,
    /// For a URL with the password in it: what the cell sees in its place. No origin is sent it.
    stand_in: Option<String>,
}

/// How a scrubber learns of values that came after it, while its response is still open.
pub(super) struct Edition {
    is_outdated: Arc<AtomicBool>,
    book: Weak<RwLock<Book>>,
    speaker: Speaker,
}

impl Edition {
    pub(super) fn successor(&self) -> Option<Arc<Scrubber>> {
        let book = self.is_outdated.load(Acquire).then(|| self.book.upgrade())??;
        scrubber_in(&book, &self.speaker)
    }
}

impl KnownValues {
    pub(crate) fn new(policy: Arc<Policy>) -> Self {
        Self { policy, book: RwLock::default() }
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Must be called before `value` is first sent anywhere.
    pub(crate) fn remember(&self, secret: &Secret, value: &SecretString) {
        self.remember_as(secret.name(), secret, value);
    }

    /// The same for the token of an AWS session. A cell can start any number, so they are counted apart.
    pub(crate) fn remember_session(&self, secret: &Secret, token: &SecretString) {
        self.remember_as(&format!("{}\nsessions", secret.name()), secret, token);
    }

    /// A URL that holds `password`, wherever a cell could come upon it.
    pub(crate) fn remember_url(
        &self,
        secret: &Secret,
        url: &SecretString,
        password: &SecretString,
        stand_in: String,
    ) {
        let text = if self.is_users_name(secret, password) { stand_in.as_str().into() } else { url.clone() };
        let (sent_to, stand_in) = (Binding::default(), Some(stand_in));
        let value =
            Value { text, sent_to, is_supplied: false, is_parent_login: false, is_public: true, stand_in };
        self.book.read().write().enter(&urls_of(secret), value);
    }

    /// The latest URL that was this secret's value, with the placeholder for its password.
    pub(crate) fn stand_in_url(&self, secret: &Secret) -> Option<String> {
        self.book.read().read().values.get(&urls_of(secret))?.front()?.stand_in.clone()
    }

    /// As in `postgres:postgres`. The cell knows it, so a mask would hide nothing and spoil its results.
    fn is_users_name(&self, secret: &Secret, value: &SecretString) -> bool {
        let mut users = self.policy.injections_of(secret).filter_map(Inject::login);
        users.any(|(_, user)| user == value.expose_secret())
    }

    fn remember_as(&self, name: &str, secret: &Secret, value: &SecretString) {
        let parent = self.policy.upstream().proxy().and_then(|proxy| proxy.secret());
        let is_public = self.is_users_name(secret, value);
        let value = Value {
            text: value.clone(),
            is_public,
            sent_to: if is_public { Binding::default() } else { self.policy.binding_of(secret) },
            stand_in: None,
            is_supplied: secret.is_supplied(),
            is_parent_login: parent.is_some_and(|parent| parent.name() == secret.name()),
        };
        self.book.read().write().enter(name, value);
    }

    /// Moves into the book of the cell's earlier policy. What either fetches is then masked under both.
    pub(crate) fn join(&self, earlier: &Self) {
        let (shared, mut own) = (Arc::clone(&earlier.book.read()), self.book.write());
        let values = own.read().values.clone();
        for (name, values) in values {
            values.into_iter().rev().for_each(|value| shared.write().enter(&name, value));
        }
        shared.write().part_supplied_from_others(&self.policy);
        *own = shared;
    }

    pub(crate) fn has_ending(&self, secret: &Secret, ending: &str) -> bool {
        let has_it = |value: &Value| value.text.expose_secret().ends_with(ending);
        self.book.read().read().values.get(secret.name()).is_some_and(|values| values.iter().any(has_it))
    }

    pub(crate) fn has_short_value(&self, secret: &Secret) -> bool {
        // A database's password is often a plain word, such as `password`, which may name a column too.
        let is_login = self.policy.injections_of(secret).any(|inject| inject.login().is_some());
        let is_word =
            |text: &str| text.len() < DISTINCTIVE_VALUE && text.bytes().all(|it| it.is_ascii_lowercase());
        let is_short = |Value { text, .. }: &Value| {
            let is_common =
                text.expose_secret().len() < SHORT_VALUE || (is_login && is_word(text.expose_secret()));
            is_common && !self.is_users_name(secret, text)
        };
        self.book.read().read().values.get(secret.name()).is_some_and(|values| values.iter().any(is_short))
    }

    /// `text` with each value replaced by its secret's placeholder, and masked where it is encoded.
    /// `None` if it holds none. A short value counts only if it is the whole text.
    pub(crate) fn with_placeholders(&self, text: &[u8]) -> Option<Vec<u8>> {
        let shared = self.book.read();
        let book = shared.read();
        let (mut found, mut text_with_urls) = (Vec::<(&str, &str)>::new(), text.to_vec());
        for (name, values) in &book.values {
            let secret = self.policy.secrets().iter().find(|secret| secret.name() == name);
            for Value { text: value, stand_in, .. } in values {
                let value = value.expose_secret().trim();
                if let Some(stand_in) = stand_in {
                    text_with_urls = text_with_urls.replace(value, stand_in);
                } else if value.len() >= DISTINCTIVE_VALUE || value.as_bytes() == text {
                    found.push((value, secret.map_or("********", |it| it.placeholder())));
                }
            }
        }
        // One value may be part of another.
        found.sort_unstable_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        let replace = |text: Vec<u8>, (value, placeholder): &(&str, &str)| {
            let in_url = Zeroizing::new(format!(":{}@", utf8_percent_encode(value, RESERVED)));
            text.replace(&*in_url, format!(":{placeholder}@")).replace(value, placeholder)
        };
        let replaced = found.iter().fold(text_with_urls, replace);
        let encoded = (!found.is_empty()).then(|| Scrubber::new(found.iter().map(|(value, _)| *value)));
        let masked = encoded.and_then(|scrubber| scrubber.mask(&replaced)).unwrap_or(replaced);
        (masked != text).then_some(masked)
    }

    /// `None` if it has no secret to echo.
    pub(crate) fn scrubber_for(&self, speaker: &Speaker) -> Option<Arc<Scrubber>> {
        scrubber_in(&self.book.read(), speaker)
    }
}

fn urls_of(secret: &Secret) -> String {
    format!("{}\nurls", secret.name())
}

fn scrubber_in(shared: &Arc<RwLock<Book>>, speaker: &Speaker) -> Option<Arc<Scrubber>> {
    if let Some(cached) = shared.read().scrubbers.get(speaker) {
        return cached.clone();
    }
    let book = &mut *shared.write();
    let texts: BTreeSet<&str> =
        book.values.values().flatten().flat_map(|value| value.known_to(speaker)).collect();
    let scrubber = (!texts.is_empty()).then(|| {
        let is_outdated = Arc::clone(&book.is_outdated);
        let edition = Edition { is_outdated, book: Arc::downgrade(shared), speaker: speaker.clone() };
        Arc::new(Scrubber { edition: Some(edition), ..Scrubber::new(texts) })
    });
    if book.scrubbers.len() >= CACHED_SCRUBBERS {
        book.scrubbers.clear();
    }
    book.scrubbers.insert(speaker.clone(), scrubber.clone());
    scrubber
}

impl Book {
    fn enter(&mut self, name: &str, mut value: Value) {
        let values = self.values.entry(name.to_owned()).or_default();
        let place = values.iter().position(|known| known.text.expose_secret() == value.text.expose_secret());
        let mut is_news = true;
        if let Some(mut known) = place.and_then(|place| values.remove(place)) {
            is_news =
                known.sent_to.widen(&value.sent_to) || (value.is_parent_login && !known.is_parent_login);
            let is_parent_login = value.is_parent_login || known.is_parent_login;
            let is_public = value.is_public && known.is_public;
            let is_supplied = value.is_supplied && known.is_supplied;
            value = Value { is_parent_login, is_public, is_supplied, stand_in: value.stand_in, ..known };
        }
        values.push_front(value);
        values.truncate(VALUES_PER_SECRET);
        if is_news {
            self.outdate();
        }
    }

    /// A tenant chose the values that it once supplied. Where the operator's key now goes, they could be guesses at it,
    /// and a mask would show which was right.
    fn part_supplied_from_others(&mut self, policy: &Policy) {
        let mut others = Binding::default();
        for secret in policy.secrets().iter().filter(|secret| !secret.is_supplied()) {
            others.widen(&policy.binding_of(secret));
        }
        let mut has_changed = false;
        for (name, values) in &mut self.values {
            let own = |it: &&Arc<Secret>| it.is_supplied() && name.lines().next() == Some(it.name());
            let kept = policy.secrets().iter().find(own).map(|it| policy.binding_of(it)).unwrap_or_default();
            for value in values.iter_mut().filter(|value| value.is_supplied) {
                has_changed |= value.sent_to.narrow(&others, &kept);
            }
        }
        if has_changed {
            self.outdate();
        }
    }

    fn outdate(&mut self) {
        self.scrubbers.clear();
        std::mem::take(&mut self.is_outdated).store(true, Release);
    }
}

impl Value {
    fn known_to(&self, speaker: &Speaker) -> impl Iterator<Item = &str> + use<'_> {
        let (was_sent, is_login) = match speaker {
            Speaker::Host(host) => (self.sent_to.covers(host), false),
            Speaker::HostViaParent(host) => (self.sent_to.covers(host), self.is_parent_login),
            Speaker::Anyone => (!self.is_public, false),
        };
        let text = self.text.expose_secret();
        let password = text.split_once(':').filter(|_| is_login).map(|(_, password)| password);
        (was_sent || is_login).then_some(text).into_iter().chain(password)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_tenant_once_supplied_is_not_masked_where_the_operators_key_now_goes() {
        let ledger = |name: &str, from: &str, hosts: &str, value: &str| {
            let text = format!(
                "version = 1\n[secret.{name}]\nfrom = '{from}'\ninject = 'bearer'\n\
                 [[allow]]\nprograms = '*'\nhosts = {hosts}\nsecret = '{name}'\n"
            );
            let ledger = KnownValues::new(Arc::new(Policy::parse("p.toml".as_ref(), &text).unwrap()));
            ledger.remember(&ledger.policy.secrets()[0], &value.into());
            ledger
        };
        let (guess, key) = ("Bearer operators-k", "operators-key-0123456789");
        let earlier = ledger("own", "supplied", "['a.test', 'b.test']", guess);
        let later = ledger("shared", "env:SHARED", "['a.test']", key);
        later.join(&earlier);

        let masks = |host: &str, text: &str| {
            later.scrubber_for(&Speaker::Host(host.parse().unwrap())).unwrap().mask(text.as_bytes()).is_some()
        };
        assert_eq!(
            [masks("a.test", key), masks("a.test", guess), masks("b.test", guess)],
            [true, false, true]
        );
    }
}
