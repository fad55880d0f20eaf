//! Walks a parsed TOML file. Every mistake is reported where it is found and reading goes on, so one run
//! shows them all. A method that returns `None` for a bad value has already reported it.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::{Diagnostic, Mistake};
use crate::source::Location;
use crate::text::{closest, listed};
use crate::{Diagnostics, Source};

/// Collects diagnostics from everything that borrows it.
#[derive(Default)]
pub(crate) struct Report(RefCell<Diagnostics>);

/// A table whose keys are taken one by one. [`Table::finish`] reports those that nobody took.
#[must_use = "call `finish`, or unknown keys are ignored"]
pub(crate) struct Table<'a> {
    entries: &'a DeTable<'a>,
    known: Vec<&'static str>,
    missing: Vec<(&'static str, Mistake)>,
    place: Location,
    source: &'a Arc<Source>,
    report: &'a Report,
}

/// The value of a key, or one item of it.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    key: &'a str,
    node: &'a Spanned<DeValue<'a>>,
    source: &'a Arc<Source>,
    report: &'a Report,
}

pub(crate) enum Scalar<'a> {
    Text(&'a str),
    Flag(bool),
    /// In decimal digits.
    Number(&'a str),
}

impl Report {
    pub(crate) fn push(&self, diagnostic: Diagnostic) {
        self.0.borrow_mut().push(diagnostic);
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.0.borrow().errors() > 0
    }

    pub(crate) fn into_diagnostics(self) -> Diagnostics {
        self.0.into_inner()
    }
}

/// Parses `source`, or reports the first syntax error on each line.
pub(crate) fn parse<'a>(source: &'a Arc<Source>, report: &Report) -> Option<DeTable<'a>> {
    let (root, errors) = DeTable::parse_recoverable(source.text());
    let mut reported_line = None;
    for error in &errors {
        let place = Location { source: source.clone(), span: error.span().unwrap_or_default() };
        if reported_line.replace(place.line()) != Some(place.line()) {
            let (line, _) = place.excerpt();
            let found = Mistake::new(error.message(), syntax_fix(line)).error_at(&place);
            report.push(if may_hold_credential(line) { found.unquoted() } else { found });
        }
    }
    errors.is_empty().then(|| root.into_inner())
}

fn syntax_fix(line: &str) -> &'static str {
    if line.contains(|character: char| character.is_whitespace() && !character.is_ascii()) {
        "this line has a non-breaking or other unusual space: type a plain one"
    } else if line.contains(['“', '”', '‘', '’']) {
        "this line has curly quotes: type straight ones"
    } else {
        r#"a policy is TOML: quote text, write lists as ["a", "b"], and start each rule with [[allow]]"#
    }
}

/// Whether the key on a line that is in error suggests that a credential was pasted beside it.
fn may_hold_credential(line: &str) -> bool {
    let key = line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase();
    ["from", "key", "password", "token", "value"].iter().any(|word| key.ends_with(word))
}

impl<'a> Table<'a> {
    pub(crate) fn root(entries: &'a DeTable<'a>, source: &'a Arc<Source>, report: &'a Report) -> Self {
        Self {
            entries,
            known: Vec::new(),
            missing: Vec::new(),
            place: Location { source: source.clone(), span: 0..0 },
            source,
            report,
        }
    }

    pub(crate) fn place(&self) -> &Location {
        &self.place
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.entries.keys().map(|key| &**key.get_ref())
    }

    pub(crate) fn take(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.known.push(key);
        self.entries.get(key).map(|node| self.value(key, node))
    }

    pub(crate) fn require(&mut self, key: &'static str, fix: &str) -> Option<Value<'a>> {
        let value = self.take(key);
        if value.is_none() {
            self.missing.push((key, Mistake::new(format!("`{key}` is missing"), fix)));
        }
        value
    }

    /// Makes `key` an error that explains itself.
    pub(crate) fn refuse(&mut self, key: &'static str, mistake: impl FnOnce() -> Mistake) {
        if let Some((written, _)) = self.entries.get_key_value(key) {
            self.known.push(key);
            self.report
                .push(mistake().error_at(&Location { source: self.source.clone(), span: written.span() }));
        }
    }

    /// All entries, for a table whose keys are names that the owner chose.
    pub(crate) fn into_entries(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.entries.iter().map(move |(key, node)| (&**key.get_ref(), self.value(key.get_ref(), node)))
    }

    /// Reports each key that was not taken, and each required one that is missing. True if there is neither.
    pub(crate) fn finish(mut self) -> bool {
        let mut is_clean = self.missing.is_empty();
        for key in self.entries.keys().filter(|key| !self.known.contains(&key.get_ref().as_ref())) {
            let meant = closest(key.get_ref(), self.known.iter().copied());
            // A misspelt key is one mistake, not two.
            self.missing.retain(|(key, _)| Some(*key) != meant);
            let fix = match meant {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("the keys here are {}", listed(&self.known)),
            };
            let place = Location { source: self.source.clone(), span: key.span() };
            let found = Mistake::new(format!("unknown key `{}`", key.get_ref()), fix).error_at(&place);
            self.report.push(if may_hold_credential(key.get_ref()) { found.unquoted() } else { found });
            is_clean = false;
        }
        for (_, mistake) in self.missing {
            self.report.push(mistake.error_at(&self.place));
        }
        is_clean
    }

    fn value(&self, key: &'a str, node: &'a Spanned<DeValue<'a>>) -> Value<'a> {
        Value { key, node, source: self.source, report: self.report }
    }
}

impl<'a> Value<'a> {
    pub(crate) fn place(self) -> Location {
        Location { source: self.source.clone(), span: self.node.span() }
    }

    /// The directory of the file that this value is in.
    pub(crate) fn directory(self) -> &'a Path {
        self.source.directory()
    }

    /// Where a path in the cell starts from.
    pub(crate) fn working_directory(self) -> &'a Path {
        self.source.working_directory()
    }

    pub(crate) fn text(self) -> Option<&'a str> {
        self.node.get_ref().as_str().or_else(|| self.wrong_type("text in quotes"))
    }

    pub(crate) fn parse<T>(self, parse: impl FnOnce(&'a str) -> Result<T, Mistake>) -> Option<T> {
        self.check(parse(self.text()?))
    }

    /// Like [`Value::parse`], for a value that may be written as a number or as text.
    pub(crate) fn parse_number<T>(self, parse: impl FnOnce(&str) -> Result<T, Mistake>) -> Option<T> {
        match self.node.get_ref() {
            DeValue::Integer(number) if number.radix() == 10 => self.check(parse(number.as_str())),
            DeValue::String(text) => self.check(parse(text)),
            _ => self.wrong_type("a whole decimal number"),
        }
    }

    pub(crate) fn scalar(self) -> Option<Scalar<'a>> {
        match self.node.get_ref() {
            DeValue::String(text) => Some(Scalar::Text(text)),
            DeValue::Boolean(flag) => Some(Scalar::Flag(*flag)),
            DeValue::Integer(number) if number.radix() == 10 => Some(Scalar::Number(number.as_str())),
            DeValue::Float(number) => Some(Scalar::Number(number.as_str())),
            _ => self.wrong_type("text in quotes, a decimal number, true or false"),
        }
    }

    pub(crate) fn flag(self) -> Option<bool> {
        self.node.get_ref().as_bool().or_else(|| self.wrong_type("true or false, without quotes"))
    }

    pub(crate) fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Option<T> {
        self.parse(|text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            chosen.map(|(_, meaning)| *meaning).ok_or_else(|| {
                let words = listed(choices.iter().map(|(word, _)| format!("\"{word}\"")));
                Mistake::new(format!("`{}` cannot be `{text}`", self.key), format!("write one of {words}"))
            })
        })
    }

    /// The items of a list. A single value stands for a list of one.
    pub(crate) fn items(self) -> Vec<Self> {
        match self.node.get_ref() {
            DeValue::Array(items) => items.iter().map(|node| Self { node, ..self }).collect(),
            _ => vec![self],
        }
    }

    pub(crate) fn is_text(self) -> bool {
        self.node.get_ref().is_str()
    }

    pub(crate) fn is_table(self) -> bool {
        self.node.get_ref().is_table()
    }

    pub(crate) fn table(self) -> Option<Table<'a>> {
        let entries = self.node.get_ref().as_table().or_else(|| self.wrong_type("a table of keys"))?;
        Some(Table { place: self.place(), ..Table::root(entries, self.source, self.report) })
    }

    pub(crate) fn check<T>(self, result: Result<T, Mistake>) -> Option<T> {
        result.map_or_else(|mistake| self.reject(mistake), Some)
    }

    pub(crate) fn reject<T>(self, mistake: Mistake) -> Option<T> {
        self.report.push(mistake.error_at(&self.place()));
        None
    }

    /// Rejects a value that may be a credential, without showing its line.
    pub(crate) fn reject_unquoted<T>(self, mistake: Mistake) -> Option<T> {
        self.report.push(mistake.error_at(&self.place()).unquoted());
        None
    }

    fn wrong_type<T>(self, expected: &str) -> Option<T> {
        let found = self.node.get_ref().type_str();
        let article = if found.starts_with(['a', 'i']) { "an" } else { "a" };
        self.reject(Mistake::new(
            format!("`{}` cannot be {article} {found}", self.key),
            format!("write {expected}"),
        ))
    }
}
