//! Warnings: what is legal in a policy, but probably not what its author meant.

mod one_rule;
mod open_hosts;
mod rule_pairs;

use crate::diagnostic::Mistake;
use crate::{CommitKey, Diagnostics, Policy, Selector};

impl Policy {
    /// Every warning about the owner's files. `missing` holds the selectors that match nothing installed.
    pub fn warnings(&self, missing: &[Selector]) -> Diagnostics {
        let mut found = self.load_warnings.clone();
        for rule in self.rules.iter() {
            if !rule.place.is_in_preset() {
                for mistake in one_rule::check(rule) {
                    found.push(mistake.warning_at(&rule.place));
                }
            }
            for (mistake, place) in rule_pairs::check(&self.rules, rule) {
                found.push(mistake.warning_at(place));
            }
        }
        for (selector, place) in self.mentions.iter().filter(|(selector, _)| missing.contains(selector)) {
            let cause = format!("`{selector}` is not installed here, so it matches nothing");
            found.push(
                Mistake::new(cause, "install it, correct its name, or give its full path").warning_at(place),
            );
        }
        for (name, place) in &self.secret_places {
            if !place.is_in_preset() && !self.uses_secret(name) {
                let fix = format!("add secret = \"{name}\" to an [[allow]] rule, or remove it");
                found.push(Mistake::new(format!("secret `{name}` is never used"), fix).warning_at(place));
            }
        }
        if let Some(place) = self.known_hosts_place.as_ref().filter(|_| self.known_hosts_files().is_empty()) {
            let fix = r#"give a rule a secret with inject = { ssh = "USER" }, or remove this key"#;
            found
                .push(Mistake::new("no rule logs in over SSH, so this is never read", fix).warning_at(place));
        }
        found
    }

    fn uses_secret(&self, name: &str) -> bool {
        let by_rules = self.rules.iter().filter_map(|rule| Some(rule.treatment.grant.as_ref()?.secret()));
        by_rules
            .chain(self.upstream.proxy().and_then(|proxy| proxy.secret()))
            .any(|secret| secret.name() == name)
            || self.signs_with(name)
            || (self.cell.sign_commits == Some(CommitKey::Owners)
                && self.secrets.iter().any(|secret| secret.name() == name && self.is_ssh_key(secret)))
    }
}
