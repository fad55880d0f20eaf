//! Remembers the values each secret has had, and builds the scrubbers for them.

#![expect(clippy::disallowed_methods, reason = "a scrubber must know the values it looks for")]

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use cellgate_policy_lang::{Host, Policy, Secret};
use parking_lot::RwLock;
use secrecy::{ExposeSecret, SecretString};

use super::Scrubber;

/// A rotated value may still be valid, and an origin may still echo it.
const VALUES_PER_SECRET: usize = 12;

/// A cell chooses the hosts, so their cache needs a bound.
const CACHED_HOSTS: usize = 1024;

/// Below this length a value is likely to occur in ordinary content.
const SHORT_VALUE: usize = 8;

/// An origin may echo what it was sent under any of this many earlier policies.
const INHERITED_POLICIES: usize = 8;

/// By the secret's name, newest first.
type Values = HashMap<String, VecDeque<SecretString>>;
type ByHost = HashMap<Host, Option<Arc<Scrubber>>>;

pub(crate) struct Ledger {
    policy: Arc<Policy>,
    // One lock over values and scrubbers, so that no scrubber can miss a value that is in use.
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    values: Values,
    /// From before a reload, each with the policy that says where they were sent. Newest first.
    inherited: Vec<(Arc<Policy>, Values)>,
    by_host: ByHost,
    by_host_via_parent: ByHost,
    for_everything: Option<Arc<Scrubber>>,
}

impl Ledger {
    pub(crate) fn new(policy: Arc<Policy>) -> Self {
        Self { policy, state: RwLock::default() }
    }

    /// Must be called before `value` is first sent anywhere.
    pub(crate) fn remember(&self, secret: &str, value: &SecretString) {
        let state = &mut *self.state.write();
        let values = state.values.entry(secret.to_owned()).or_default();
        let count = values.len();
        values.retain(|known| known.expose_secret() != value.expose_secret());
        let is_new = values.len() == count;
        values.push_front(value.clone());
        values.truncate(VALUES_PER_SECRET);
        if is_new {
            state.forget_scrubbers();
        }
    }

    /// Goes on masking what was sent under `earlier`, whatever the new policy makes of those secrets.
    pub(crate) fn inherit(&self, earlier: &Self) {
        let (theirs, state) = (earlier.state.read(), &mut *self.state.write());
        let latest =
            (!theirs.values.is_empty()).then(|| (Arc::clone(&earlier.policy), theirs.values.clone()));
        state.inherited =
            latest.into_iter().chain(theirs.inherited.iter().cloned()).take(INHERITED_POLICIES).collect();
        state.forget_scrubbers();
    }

    pub(crate) fn has_short_value(&self, secret: &Arc<Secret>) -> bool {
        self.state.read().values_of([secret]).any(|value| value.len() < SHORT_VALUE)
    }

    /// Covers only the secrets bound to `host`. Any other host could learn
    /// a secret from a scrubber, by watching which of its guesses are held back.
    pub(crate) fn scrubber_for(&self, host: &Host) -> Option<Arc<Scrubber>> {
        if let Some(cached) = self.state.read().by_host.get(host) {
            return cached.clone();
        }
        let state = &mut *self.state.write();
        let scrubber =
            build(state.values_of(&self.policy.secrets_bound_to(host)).chain(state.inherited(Some(host))));
        cache(&mut state.by_host, host, scrubber)
    }

    /// Also covers the parent proxy's `USER:PASSWORD`, and the password alone.
    pub(crate) fn scrubber_via_parent(&self, host: &Host) -> Option<Arc<Scrubber>> {
        if let Some(cached) = self.state.read().by_host_via_parent.get(host) {
            return cached.clone();
        }
        let bound = self.policy.secrets_bound_to(host);
        let parent = self.policy.upstream().proxy().and_then(|proxy| proxy.secret());
        let state = &mut *self.state.write();
        let passwords = state.values_of(parent).filter_map(|login| Some(login.split_once(':')?.1));
        let scrubber = build(
            state.values_of(bound.iter().chain(parent)).chain(passwords).chain(state.inherited(Some(host))),
        );
        cache(&mut state.by_host_via_parent, host, scrubber)
    }

    /// For text that the cell never sees.
    pub(crate) fn scrubber_for_everything(&self) -> Option<Arc<Scrubber>> {
        {
            let state = self.state.read();
            if state.for_everything.is_some() || (state.values.is_empty() && state.inherited.is_empty()) {
                return state.for_everything.clone();
            }
        }
        let state = &mut *self.state.write();
        state.for_everything = build(state.values_of(self.policy.secrets()).chain(state.inherited(None)));
        state.for_everything.clone()
    }
}

impl State {
    fn forget_scrubbers(&mut self) {
        self.by_host.clear();
        self.by_host_via_parent.clear();
        self.for_everything = None;
    }

    /// The inherited values that could have been sent to `host`, or to any.
    fn inherited<'a>(&'a self, host: Option<&'a Host>) -> impl Iterator<Item = &'a str> {
        self.inherited.iter().flat_map(move |(policy, values)| {
            let secrets =
                host.map_or_else(|| policy.secrets().to_vec(), |host| policy.secrets_bound_to(host));
            secrets
                .into_iter()
                .filter_map(|secret| values.get(secret.name()))
                .flatten()
                .map(ExposeSecret::expose_secret)
        })
    }

    fn values_of<'a>(
        &'a self,
        secrets: impl IntoIterator<Item = &'a Arc<Secret>>,
    ) -> impl Iterator<Item = &'a str> {
        let values = secrets.into_iter().filter_map(|secret| self.values.get(secret.name()));
        values.flatten().map(ExposeSecret::expose_secret)
    }
}

fn build<'a>(values: impl Iterator<Item = &'a str>) -> Option<Arc<Scrubber>> {
    let values: BTreeSet<&str> = values.collect();
    (!values.is_empty()).then(|| Arc::new(Scrubber::new(values)))
}

fn cache(hosts: &mut ByHost, host: &Host, scrubber: Option<Arc<Scrubber>>) -> Option<Arc<Scrubber>> {
    if hosts.len() >= CACHED_HOSTS {
        hosts.clear();
    }
    hosts.insert(host.clone(), scrubber.clone());
    scrubber
}
