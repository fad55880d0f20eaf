//! Finds, among one host's many rules, the few that could cover a path.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Bound::{Excluded, Unbounded};

use crate::pattern::HostPattern;
use crate::rule::Rule;

/// `T` stands for a rule.
#[derive(Debug)]
pub(crate) struct PathIndex<T> {
    /// Those with no `paths`, and the first of each kind of the others. So these settle all about a connection.
    always: Vec<T>,
    /// By the stem of each of their patterns.
    by_stem: BTreeMap<String, Vec<T>>,
    lengths: BTreeSet<usize>,
}

impl<T: Copy> PathIndex<T> {
    pub(crate) fn new<'a>(rules: impl Iterator<Item = (T, &'a Rule, &'a HostPattern)>) -> Self {
        let (mut always, mut by_stem, mut kinds) = (Vec::new(), BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        for (item, Rule { effect, covers, treatment, .. }, host) in rules {
            let kind = (effect, &covers.programs, &covers.ports, host, treatment.grant.is_some());
            if covers.paths.is_empty() || kinds.insert(kind) {
                always.push(item);
            }
            covers.paths.iter().for_each(|path| by_stem.entry(path.stem()).or_default().push(item));
        }
        Self { always, lengths: by_stem.keys().map(String::len).collect(), by_stem }
    }

    pub(crate) fn always(&self) -> impl Iterator<Item = T> {
        self.always.iter().copied()
    }

    pub(crate) fn stems(&self) -> impl Iterator<Item = &str> {
        self.by_stem.keys().map(String::as_str)
    }

    /// The stems that `path` begins with, shortest first, and their rules. `path` is in lower case.
    pub(crate) fn above(&self, path: &[u8]) -> impl Iterator<Item = (&String, &Vec<T>)> {
        let starts = self.lengths.iter().map_while(|length| str::from_utf8(path.get(..*length)?).ok());
        starts.filter_map(|start| self.by_stem.get_key_value(start))
    }

    /// The longer stems that begin with `stem`, and their rules.
    pub(crate) fn below(&self, stem: &str) -> impl Iterator<Item = (&String, &Vec<T>)> {
        self.by_stem
            .range::<str, _>((Excluded(stem), Unbounded))
            .take_while(move |(it, _)| it.starts_with(stem))
    }
}
