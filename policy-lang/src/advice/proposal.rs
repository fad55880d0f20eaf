//! The narrowest rules that would allow some attempts. The attempts come from a cell, so nothing in them
//! may become a wildcard, a private address or TOML syntax.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, iter};

use super::exact::exact_conditions;
use crate::condition::Protocol;
use crate::grouping::{Row, merged};
use crate::pattern::PathPattern;
use crate::pattern::readings::readings;
use crate::syntax::words;
use crate::text::{listed, toml_string};
use crate::{Attempt, Caller, Host, Request, Selector, SelectorKind, special_addresses};

const KEYS: [&str; 5] = ["programs", "hosts", "ports", "methods", "paths"];
const PROGRAMS: usize = 0;
const HOSTS: usize = 1;
const PORTS: usize = 2;
const METHODS: usize = 3;
const PATHS: usize = 4;

const LINE_WIDTH: usize = 100;

/// Displays as `[[allow]]` rules that cover the attempts added and nothing else.
#[derive(Debug, Default)]
pub struct Proposal {
    /// The TOML value for each of `KEYS`, then a line of conditions, and how often that combination was tried.
    counts: BTreeMap<[Option<String>; 6], u64>,
}

impl Proposal {
    /// Adds an attempt that was made `count` times, or says why no rule is proposed for it.
    pub fn add(&mut self, attempt: &Attempt, count: u64) -> Result<(), &'static str> {
        let origin = attempt.target.origin();
        let is_private = match &origin.host {
            Host::Address(address) => special_addresses::purpose(address.ip()).is_some(),
            name => name.is_owner_loopback(),
        };
        if is_private {
            return Err("a private address is for the owner to open");
        }
        if origin.port == 0 {
            return Err("no rule can name port 0");
        }
        let exact = exact_conditions(attempt.target.operations())?;
        // A fetch or a push takes several requests, all of which `git` covers.
        let is_git = exact.as_ref().is_some_and(|it| matches!(it.protocol, Some(Protocol::Git(_))));
        let conditions = exact.map(|conditions| format!("{conditions}\n"));
        let request = attempt.target.request().filter(|_| !is_git).map(exact_request).transpose()?;
        let (method, paths) = request.unzip();
        let paths: Vec<_> =
            paths.map_or(vec![None], |paths| paths.iter().map(|path| Some(toml_string(path))).collect());
        let program = toml_string(&exact_program(&attempt.caller)?);
        let (host, method) = (toml_string(&origin.host.to_string()), method.as_deref().map(toml_string));
        // The attempt counts once, for the path as it was sent.
        for (path, count) in paths.into_iter().zip([count].into_iter().chain(iter::repeat(0))) {
            let values = [
                Some(program.clone()),
                Some(host.clone()),
                Some(origin.port.to_string()),
                method.clone(),
                path,
                conditions.clone(),
            ];
            *self.counts.entry(values).or_default() += count;
        }
        Ok(())
    }

    /// Each rule's text, with the number of attempts that it covers. The most tried comes first.
    pub fn rules(&self) -> Vec<(u64, String)> {
        let rows = self.counts.keys().map(|values| values.clone().map(BTreeSet::from_iter)).collect();
        let rows = merged(rows, &[PATHS, METHODS, PORTS, HOSTS, PROGRAMS]);
        let mut rules: Vec<_> = rows.iter().map(|row| (self.count_within(row), rule_text(row))).collect();
        rules.sort_by(|a, b| b.0.cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
        rules
    }

    fn count_within(&self, row: &Row<6>) -> u64 {
        let mut combinations = vec![<[Option<String>; 6]>::default()];
        for (column, values) in row.iter().enumerate().filter(|(_, values)| !values.is_empty()) {
            let with = |combination: &[Option<String>; 6], value: &String| {
                std::array::from_fn(|at| {
                    if at == column { Some(value.clone()) } else { combination.get(at).cloned().flatten() }
                })
            };
            combinations = combinations
                .iter()
                .flat_map(|one| values.iter().map(move |value| with(one, value)))
                .collect();
        }
        combinations.iter().filter_map(|combination| self.counts.get(combination)).sum()
    }
}

/// The entry of `programs` that picks this caller and no other.
pub(super) fn exact_program(caller: &Caller) -> Result<String, &'static str> {
    let program = match caller {
        Caller::Unknown => return Ok("*".to_owned()),
        Caller::Unmarked => return Err("no rule applies to an unmarked connection"),
        Caller::Known(program) if program.tainted.is_some() => {
            return Err("no rule can name a tainted program");
        }
        Caller::Known(program) => program,
    };
    let path = program.script.as_ref().unwrap_or(&program.path).to_string_lossy();
    match Selector::parse(&path) {
        Ok(selector) if selector.kind() != SelectorKind::Glob && selector.as_str() == path => {
            Ok(path.into_owned())
        }
        _ => Err("no entry of `programs` names just this program"),
    }
}

/// The entries of `methods` and `paths` that cover this request, however it is read, and no other.
pub(super) fn exact_request(request: Request<'_>) -> Result<(String, Vec<String>), &'static str> {
    let method = words::method(request.method).ok().filter(|method| method == request.method);
    let patterns = exact_paths(request.path).ok_or("no pattern covers just this path");
    Ok((method.ok_or("no rule can name this method")?, patterns?.iter().map(ToString::to_string).collect()))
}

/// The path as sent comes first. One that climbs gets none: it leads somewhere that it does not seem to.
pub(super) fn exact_paths(path: &str) -> Option<Vec<PathPattern>> {
    let mut patterns: Vec<PathPattern> = Vec::new();
    for reading in readings(path)? {
        if reading.bytes.split(|byte| *byte == b'/').any(|segment| segment == b"..") {
            return None;
        }
        if !patterns.iter().any(|pattern| pattern.matches(&reading)) {
            let text = str::from_utf8(&reading.bytes).ok().filter(|text| !text.contains('*'))?;
            patterns.push(PathPattern::parse(text).ok().filter(|pattern| pattern.matches(&reading))?);
        }
    }
    Some(patterns)
}

fn rule_text(row: &Row<6>) -> String {
    let mut text = String::from("[[allow]]\n");
    for (key, values) in KEYS.iter().zip(row) {
        let is_default = values.is_empty() || (*key == "ports" && values.iter().eq(["443"]));
        let line = format!("{key} = [{}]\n", listed(values));
        if line.len() > LINE_WIDTH {
            text += &format!(
                "{key} = [\n{}]\n",
                values.iter().map(|value| format!("    {value},\n")).collect::<String>()
            );
        } else if !is_default {
            text += &line;
        }
    }
    text.extend(row.last().into_iter().flatten().map(String::as_str));
    text
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rules().into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("\n"))
    }
}
