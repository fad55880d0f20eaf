//! Gathers the top-level tables of every source, before names are resolved.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::log::LogDraft;
use super::rules::{self, RuleDraft};
use super::settings::{CellDraft, UpstreamDraft};
use super::{limits, reactions, test_cases};
use crate::diagnostic::Mistake;
use crate::pattern::TextPattern;
use crate::rule::Effect;
use crate::sign::Reactions;
use crate::source::Location;
use crate::syntax::document::{Report, Table, Value};
use crate::syntax::words;
use crate::target::TestCase;
use crate::{Limit, Preset, Secret, Selector, secret};

const MAX_RULES: usize = 50_000;
/// Each is tried on every request.
const MAX_LIMITS: usize = 256;

#[derive(Default)]
pub(super) struct Draft {
    /// The secret is `None` if its table had a mistake.
    pub(super) secrets: BTreeMap<String, (Option<Arc<Secret>>, Location)>,
    pub(super) rules: Vec<RuleDraft>,
    /// The names of presets' rules that are to be left out.
    pub(super) without: Vec<(TextPattern, Location)>,
    pub(super) limits: Vec<Arc<Limit>>,
    pub(super) reactions: Reactions,
    /// The programs that limits name.
    pub(super) mentions: Vec<(Selector, Location)>,
    /// Each `unmatched` that is written, and what it says.
    pub(super) unmatched: Vec<(Effect, Location)>,
    pub(super) tests: Vec<TestCase>,
    pub(super) cell: CellDraft,
    pub(super) upstream: UpstreamDraft,
    pub(super) log: LogDraft,
    /// Some source could not be read, so a name that seems undeclared may be declared there.
    pub(super) is_incomplete: bool,
}

impl Draft {
    /// Adds one source, and returns what it includes.
    pub(super) fn read(&mut self, mut root: Table<'_>, report: &Report) -> Vec<(String, Location)> {
        match root.take("version").map(|value| value.parse_number(version)) {
            Some(Some(())) => {}
            // The keys of another version would only give misleading errors.
            Some(None) => {
                self.is_incomplete = true;
                return Vec::new();
            }
            None => report.push(
                Mistake::new("no `version`", "start the file with version = 1").warning_at(root.place()),
            ),
        }
        let includes =
            items(&mut root, "include").filter_map(|item| Some((item.text()?.to_owned(), item.place())));
        let includes = includes.collect();
        let without =
            items(&mut root, "without").filter_map(|it| Some((it.parse(TextPattern::parse)?, it.place())));
        self.without.extend(without);
        if let Some(unmatched) = root.take("unmatched") {
            self.unmatched.extend(unmatched.parse(effect).map(|effect| (effect, unmatched.place())));
        }
        for (name, value) in
            root.take("secret").and_then(Value::table).into_iter().flat_map(Table::into_entries)
        {
            self.add_secret(name, value);
        }
        for (key, effect) in [("allow", Effect::Allow), ("ask", Effect::Ask), ("deny", Effect::Deny)] {
            self.add_rules(items(&mut root, key).collect(), effect);
        }
        items(&mut root, "limit").for_each(|value| self.add_limit(value));
        for table in items(&mut root, "on").filter_map(Value::table) {
            reactions::read(table, &mut self.reactions);
        }
        if let Some(table) = root.take("cell").and_then(Value::table) {
            self.cell.read(table);
        }
        if let Some(table) = root.take("log").and_then(Value::table) {
            self.log.read(table);
        }
        if let Some(table) = root.take("upstream").and_then(Value::table) {
            self.upstream.read(table);
        }
        self.tests.extend(items(&mut root, "test").filter_map(|value| test_cases::read(value.table()?)));
        root.finish();
        includes
    }

    fn add_secret(&mut self, name: &str, value: Value<'_>) {
        let place = value.place();
        match self.secrets.get(name) {
            Some((_, first)) if !first.is_in_preset() && !place.is_in_preset() => {
                let cause = format!("secret `{name}` is already declared at {first}");
                value.reject::<()>(Mistake::new(cause, "rename or remove one of them"));
                return;
            }
            Some((_, first)) if Preset::precedence(&first.source) >= Preset::precedence(&place.source) => {
                return;
            }
            _ => {}
        }
        let secret = if value.is_table() {
            value.check(words::label(name)).and_then(|name| secret::read::secret(&name, value.table()?))
        } else {
            let fix = "start each secret with [secret.NAME], and give it from = \"env:NAME\"";
            value.reject_unquoted(Mistake::new(format!("`secret.{name}` is not a table"), fix))
        };
        self.secrets.insert(name.to_owned(), (secret.map(Arc::new), place));
    }

    fn add_limit(&mut self, value: Value<'_>) {
        let Some(limit) = limits::read(value, &mut self.mentions) else { return };
        if self.limits.iter().any(|other| other.id == limit.id) {
            let cause = "another limit has this name or, with no name, counts the same";
            value.reject::<()>(Mistake::new(cause, "give each its own `name`"));
        } else if self.limits.len() == MAX_LIMITS {
            let cause = format!("a policy can have at most {MAX_LIMITS} limits");
            value.reject::<()>(Mistake::new(cause, "list several hosts in one"));
        } else {
            self.limits.push(Arc::new(limit));
        }
    }

    fn add_rules(&mut self, tables: Vec<Value<'_>>, effect: Effect) {
        if let Some(excess) = tables.get(MAX_RULES.saturating_sub(self.rules.len())) {
            let cause = format!("a policy can have at most {MAX_RULES} rules");
            excess.reject::<()>(Mistake::new(cause, "list several hosts in one rule"));
            return;
        }
        self.rules.extend(tables.into_iter().filter_map(|value| Some(rules::read(value.table()?, effect))));
    }
}

pub(super) fn items<'a>(
    table: &mut Table<'a>,
    key: &'static str,
) -> impl Iterator<Item = Value<'a>> + use<'a> {
    table.take(key).into_iter().flat_map(Value::items)
}

fn version(text: &str) -> Result<(), Mistake> {
    if text != "1" {
        return Err(Mistake::new(
            format!("unknown policy version {text}"),
            "this cellgate reads version = 1",
        ));
    }
    Ok(())
}

fn effect(unmatched: &str) -> Result<Effect, Mistake> {
    match unmatched.to_ascii_lowercase().as_str() {
        "deny" => Ok(Effect::Deny),
        "ask" => Ok(Effect::Ask),
        "observe" => Ok(Effect::Allow),
        _ => Err(Mistake::new(
            format!("`unmatched` cannot be `{unmatched}`"),
            "write \"deny\", \"ask\" or \"observe\"; a rule with hosts = [\"**\"] allows any name",
        )),
    }
}

/// A list, sorted and without repeats. An empty one is refused: it could be read as "none" or as "all".
pub(super) fn set<'a, T: Ord>(list: Value<'a>, read: impl FnMut(Value<'a>) -> Option<T>) -> Option<Vec<T>> {
    let entries: Vec<_> = list.items().into_iter().map(read).collect();
    if entries.is_empty() {
        return list.reject(Mistake::new(
            "this list is empty, so the rule matches nothing",
            "add an entry, or remove the rule",
        ));
    }
    let mut entries: Vec<T> = entries.into_iter().collect::<Option<_>>()?;
    entries.sort();
    entries.dedup();
    Some(entries)
}
