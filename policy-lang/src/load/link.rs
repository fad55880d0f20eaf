//! Resolves names across sources, and checks what no single table can show.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use super::draft::Draft;
use super::rules::{RuleDraft, SecretUse};
use crate::decide::conditions::is_about_http;
use crate::diagnostic::Mistake;
use crate::limit::Limits;
use crate::pattern::PortRange;
use crate::pattern::TextPattern;
use crate::rule::{Effect, Rule, Treatment};
use crate::rule_set::RuleSet;
use crate::source::Location;
use crate::syntax::document::Report;
use crate::text::closest;
use crate::{CommitKey, Diagnostics, Grant, Inject, LoginProtocol, Policy, Secret, Source};

pub(super) fn link(
    mut draft: Draft,
    sources: Vec<Arc<Source>>,
    working_directory: &Path,
    report: Report,
) -> Result<Policy, Diagnostics> {
    let mut drafts = std::mem::take(&mut draft.rules);
    leave_out(&mut drafts, &draft.without, &report);
    let mut mentions = std::mem::take(&mut draft.mentions);
    mentions.extend(drafts.iter_mut().flat_map(|rule| std::mem::take(&mut rule.mentions)));
    let mut linker = Linker { draft: &draft, report: &report, names: HashMap::new() };
    let linked: Vec<_> = drafts.into_iter().map(|rule| (rule.place.clone(), linker.rule(rule))).collect();
    // Leaving out a deny would widen the policy, so it must be impossible to do so in silence.
    if let Some((place, _)) = linked.iter().find(|(_, rule)| rule.is_none()).filter(|_| !report.has_errors())
    {
        report.push(Mistake::new("this rule could not be read", "check each of its keys").error_at(place));
    }
    let rules = RuleSet::new(linked.into_iter().filter_map(|(_, rule)| rule).collect(), linker.unmatched());
    let proxy_secret = draft.upstream.proxy_secret.as_ref().and_then(|(name, place)| {
        let secret = linker.secret(name, place)?;
        secret.check_as_proxy_login().unwrap_or_else(|mistake| report.push(mistake.error_at(place)));
        Some(secret)
    });
    linker.check_placeholder_holders();
    linker.check_commit_key(&rules);
    check_rival_secrets(&rules, &report);

    let cell = draft.cell.finish(working_directory, &report);
    let known_hosts_place = draft.upstream.known_hosts_place.take();
    let upstream = draft.upstream.finish(proxy_secret, &report);
    let diagnostics = report.into_diagnostics();
    if diagnostics.errors() > 0 {
        return Err(diagnostics);
    }
    let selectors: BTreeSet<_> = mentions.iter().map(|(selector, _)| selector.clone()).collect();
    Ok(Policy {
        sources,
        additions: Vec::new(),
        repeats: Vec::new(),
        rules: Arc::new(rules),
        limits: Limits(draft.limits),
        reactions: draft.reactions,
        selectors: selectors.into_iter().collect(),
        mentions: mentions.into_iter().filter(|(_, place)| !place.is_in_preset()).collect(),
        secret_places: draft.secrets.iter().map(|(name, (_, place))| (name.clone(), place.clone())).collect(),
        known_hosts_place,
        tests: draft.tests,
        secrets: draft.secrets.into_values().filter_map(|(secret, _)| secret).collect(),
        cell,
        upstream,
        log: draft.log.finish(),
        imposed_cell_tables: None,
        load_warnings: diagnostics,
    })
}

fn leave_out(rules: &mut Vec<RuleDraft>, without: &[(TextPattern, Location)], report: &Report) {
    let is_named = |rule: &RuleDraft, pattern: &TextPattern| {
        rule.place.is_in_preset() && rule.name.as_ref().is_some_and(|(name, _)| pattern.matches(name, false))
    };
    // A warning, since the same file may be used with another agent's preset.
    for (pattern, place) in without.iter().filter(|(it, _)| !rules.iter().any(|rule| is_named(rule, it))) {
        let fix = "`cellgate policy presets NAME` shows a preset's rules; remove your own from their file";
        report.push(
            Mistake::new(format!("no preset here has a rule named `{pattern}`"), fix).warning_at(place),
        );
    }
    rules.retain(|rule| !without.iter().any(|(pattern, _)| is_named(rule, pattern)));
}

struct Linker<'a> {
    draft: &'a Draft,
    report: &'a Report,
    names: HashMap<String, Location>,
}

impl Linker<'_> {
    /// `None` only if a mistake was reported.
    fn rule(&mut self, draft: RuleDraft) -> Option<Rule> {
        let name = self.unique_name(&draft);
        let has_ports = draft.secret.as_ref().is_some_and(|used| used.has_ports);
        let grant = match draft.secret {
            Some(used) => Some(self.grant(used)?),
            None => None,
        };
        let treatment = Treatment { grant, ..draft.treatment };
        let mut rule = Rule {
            name: name.into(),
            is_named: draft.name.is_some(),
            place: draft.place,
            effect: draft.effect,
            covers: draft.covers?,
            treatment,
        };
        if let Some(protocol) = rule.login_protocol().filter(|_| !has_ports) {
            rule.covers.ports = vec![PortRange::only(protocol.usual_port())];
        }
        check_login(&rule).unwrap_or_else(|mistake| self.report.push(mistake.error_at(&rule.place)));
        Some(rule)
    }

    fn unmatched(&self) -> Option<Rule> {
        let ((effect, first), others) = self.draft.unmatched.split_first()?;
        if let Some((_, place)) = others.iter().find(|(other, _)| other != effect) {
            let cause = format!("`unmatched` has another value at {first}");
            self.report.push(Mistake::new(cause, "set it in one file only").error_at(place));
        }
        Rule::for_unmatched(first.to_string(), first.clone(), *effect).filter(|rule| !rule.is_deny())
    }

    fn unique_name(&mut self, draft: &RuleDraft) -> String {
        let (mut name, place) =
            draft.name.clone().unwrap_or_else(|| (draft.place.to_string(), draft.place.clone()));
        match self.names.get(&name) {
            None => {}
            // Inline tables can share a line.
            Some(_) if draft.name.is_none() => name = format!("{name}:{}", place.excerpt().1.start + 1),
            Some(first) => {
                let cause = format!("the rule at {first} is already named `{name}`");
                self.report.push(Mistake::new(cause, "give each rule its own name").error_at(&place));
            }
        }
        self.names.insert(name.clone(), place);
        name
    }

    fn grant(&self, SecretUse { name, place, inject, .. }: SecretUse) -> Option<Grant> {
        let secret = self.secret(&name, &place)?;
        let inject = match inject {
            Some(written) => Some(written?),
            None => None,
        };
        let grant = if self.draft.upstream.proxy_secret.as_ref().is_some_and(|(used, _)| *used == name) {
            Err(Mistake::new(
                format!("secret `{name}` belongs to the parent proxy"),
                "declare another secret for this rule",
            ))
        } else {
            Grant::new(&secret, inject)
        };
        grant.map_err(|mistake| self.report.push(mistake.error_at(&place))).ok()
    }

    fn secret(&self, name: &str, place: &Location) -> Option<Arc<Secret>> {
        if let Some((secret, _)) = self.draft.secrets.get(name) {
            return secret.clone();
        }
        if !self.draft.is_incomplete {
            let fix = match closest(name, self.draft.secrets.keys().map(String::as_str)) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("declare it in a [secret.{name}] table"),
            };
            self.report.push(Mistake::new(format!("unknown secret `{name}`"), fix).error_at(place));
        }
        None
    }

    fn check_commit_key(&self, rules: &RuleSet) {
        let Some((Some(CommitKey::Secret(name)), place)) = &self.draft.cell.sign_commits else { return };
        let Some(secret) = self.secret(name, place) else { return };
        let grants = rules.iter().filter_map(|rule| rule.treatment.grant.as_ref());
        let uses = grants.filter(|grant| grant.secret().name() == name).map(Grant::inject);
        if uses.chain(secret.inject()).any(|inject| !inject.is_ssh()) {
            let fix = "name a secret that holds one, or write sign_commits = true";
            self.report.push(Mistake::new(format!("secret `{name}` is not an SSH key"), fix).error_at(place));
        }
    }

    fn check_placeholder_holders(&self) {
        let mut owners = HashMap::new();
        for (name, (secret, place)) in &self.draft.secrets {
            let Some(secret) = secret else { continue };
            for place in secret.env().iter().filter_map(|variable| self.draft.cell.sets(variable)) {
                let cause = format!("this variable holds the placeholder of secret `{name}`");
                self.report.push(Mistake::new(cause, "remove it from `set`").error_at(place).unquoted());
            }
            let variables = secret.env().iter().map(|variable| ("env", variable.clone()));
            let file = secret.file().map(|file| ("file", format!("~/{}", file.path().display())));
            for (key, holder) in variables.chain(file) {
                if let Some(first) = owners.insert(holder.clone(), name) {
                    let cause =
                        format!("secrets `{first}` and `{name}` both put their placeholder in {holder}");
                    self.report
                        .push(Mistake::new(cause, format!("give each its own `{key}`")).error_at(place));
                }
            }
        }
    }
}

/// Keys that could never hold beside the rule's way to log in, or its lack of one.
fn check_login(rule: &Rule) -> Result<(), Mistake> {
    let inject = rule.treatment.grant.as_ref().map(Grant::inject);
    let is_database = rule.login_protocol().is_some_and(|protocol| protocol != LoginProtocol::Ssh);
    let has_other_conditions = rule.covers.conditions.is_some() && !rule.lists_databases();
    match rule.login_protocol() {
        _ if rule.treatment.plaintext && inject == Some(&Inject::ClientCertificate) => {
            Err(Mistake::new("a client certificate cannot be presented without TLS", "remove `plaintext`"))
        }
        _ if rule.lists_databases() && !is_database && (inject.is_some() || rule.effect == Effect::Allow) => {
            Err(Mistake::new(
                "`databases` narrows a login that cellgate makes to a database, and this rule has none",
                r#"add a secret with inject = { postgres = "USER" }, { mysql = "USER" } or { redis = "USER" }"#,
            ))
        }
        Some(protocol) if is_about_http(rule) || (is_database && has_other_conditions) => Err(Mistake::new(
            format!(
                "this rule logs in to {}, which has no methods or paths, and no HTTP to examine",
                protocol.name()
            ),
            "remove the keys that are about requests",
        )),
        _ => Ok(()),
    }
}

fn check_rival_secrets(rules: &RuleSet, report: &Report) {
    let mut reported = BTreeSet::new();
    for rule in rules.iter() {
        let Some(grant) = &rule.treatment.grant else { continue };
        let rival = rules.beside(rule).find(|other| {
            other.treatment.grant.as_ref().is_some_and(|theirs| theirs.clashes_with(grant))
                && !reported.contains(&other.name)
                && other.covers.overlaps(&rule.covers)
        });
        if let Some(rival) = rival {
            reported.insert(&rule.name);
            let cause = format!(
                "this rule and the one at {} could put different secrets in one slot of one request",
                rival.place
            );
            let fix = "separate them by programs, hosts, ports, methods or paths";
            report.push(Mistake::new(cause, fix).error_at(&rule.place));
        }
    }
}
