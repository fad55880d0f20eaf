//! The filters of a page.

use std::collections::BTreeMap;

use cellgate_policy_lang::{Reason, Sign, printable};

use crate::review::{InvalidFilter, Moment, Pattern, any_matches, spellings_of_cell, spellings_of_program};

/// Everything must pass each filter that is given, by any one of its values. A cell must have every label.
#[derive(Clone, Default)]
pub struct Scope {
    cells: Vec<Pattern>,
    labels: Vec<(String, String)>,
    programs: Vec<Pattern>,
    hosts: Vec<Pattern>,
    /// Reasons, or signs.
    reasons: Vec<&'static str>,
    since: Option<i64>,
    until: Option<i64>,
    /// The same for two scopes that are the same, though a time ago has moved on by some seconds.
    pub(super) key: String,
}

impl Scope {
    /// The names that [`Self::add`] takes.
    pub const FILTERS: [&str; 7] = ["cell", "label", "program", "host", "reason", "since", "until"];

    /// Adds one value of one filter.
    pub fn add(&mut self, filter: &str, value: &str) -> Result<(), InvalidFilter> {
        let wrong = |fix: &str| InvalidFilter(format!("{filter} cannot be `{}`: {fix}", printable(value)));
        self.key += &format!("{filter}={value:?}");
        match filter {
            "cell" => self.cells.push(value.parse()?),
            "program" => self.programs.push(value.parse()?),
            "host" => self.hosts.push(Pattern::of_host(value)?),
            "label" => {
                let (key, value) = value.split_once('=').ok_or_else(|| wrong("write KEY=VALUE"))?;
                self.labels.push((key.to_owned(), value.to_owned()));
            }
            "reason" => {
                let mut known =
                    Reason::ALL.map(Reason::as_str).into_iter().chain(Sign::ALL.map(Sign::as_str));
                let fix = "write a reason or a sign, such as host_not_allowed";
                self.reasons
                    .push(known.find(|word| word.eq_ignore_ascii_case(value)).ok_or_else(|| wrong(fix))?);
            }
            "since" | "until" => {
                let time = value.parse::<Moment>().map_err(|fix| wrong(&fix.0))?.millisecond();
                *(if filter == "since" { &mut self.since } else { &mut self.until }) = Some(time);
                self.key += &(time / 60_000).to_string();
            }
            _ => return Err(wrong("there is no such filter")),
        }
        Ok(())
    }

    pub(super) fn has_cell(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        any_matches(&self.cells, spellings_of_cell(name))
            && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// `programs` are an executable and its script, and `hosts` a name and that of its burst. Either may be empty.
    pub(super) fn has(
        &self,
        programs: [&str; 2],
        hosts: [&str; 2],
        reason: Option<Reason>,
        sign: Option<Sign>,
    ) -> bool {
        let words = [reason.map(Reason::as_str), sign.map(Sign::as_str)];
        let programs = programs.into_iter().filter(|it| !it.is_empty()).flat_map(spellings_of_program);
        any_matches(&self.programs, programs)
            && any_matches(&self.hosts, hosts.into_iter().filter(|it| !it.is_empty()))
            && (self.reasons.is_empty() || self.reasons.iter().any(|&word| words.contains(&Some(word))))
    }

    pub(super) fn has_time(&self, time: i64) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time < until)
    }
}
