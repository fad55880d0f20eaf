//! Cuts a host with many paths into regions that each have few rules, so that comparing it takes linear time.

use std::collections::BTreeSet;

use crate::path_index::PathIndex;
use crate::rule_set::Candidate;

/// Up to this many rules for a host, in both policies together, it is compared whole.
const MAX_WHOLE: usize = 32;

pub(super) struct Regions<'a> {
    all: [Vec<Candidate<'a>>; 2],
    indexes: Option<[PathIndex<Candidate<'a>>; 2]>,
}

/// The paths that begin with `stem`, and with no longer stem.
pub(super) struct Region<'r, 'a> {
    pub(super) stem: &'r str,
    /// Of each policy, at least those that could cover such a path.
    pub(super) rules: [Vec<Candidate<'a>>; 2],
    indexes: Option<&'r [PathIndex<Candidate<'a>>; 2]>,
}

impl<'a> Regions<'a> {
    pub(super) fn of(all: &[Vec<Candidate<'a>>; 2]) -> Self {
        let index =
            |rules: &Vec<Candidate<'a>>| PathIndex::new(rules.iter().map(|it| (*it, it.rule, it.pattern)));
        let with_paths = all.iter().flatten().filter(|found| !found.rule.covers.paths.is_empty());
        Self {
            all: all.clone(),
            indexes: (with_paths.count() > MAX_WHOLE).then(|| all.each_ref().map(index)),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Region<'_, 'a>> {
        let stems: BTreeSet<_> =
            self.indexes.iter().flatten().flat_map(PathIndex::stems).chain([""]).collect();
        stems.into_iter().map(|stem| {
            let rules_of = |index: &PathIndex<Candidate<'a>>| {
                index
                    .always()
                    .chain(index.above(stem.as_bytes()).flat_map(|(_, rules)| rules).copied())
                    .collect()
            };
            let indexes = self.indexes.as_ref();
            Region {
                stem,
                rules: indexes.map_or_else(|| self.all.clone(), |it| it.each_ref().map(rules_of)),
                indexes,
            }
        })
    }
}

impl Region<'_, '_> {
    pub(super) fn is_whole_host(&self) -> bool {
        self.indexes.is_none()
    }

    /// Whether rules that this region leaves out could cover `path`, which is in lower case.
    pub(super) fn gives_way_at(&self, path: &[u8]) -> bool {
        let mut stems = self.indexes.into_iter().flatten().flat_map(|index| index.above(path));
        stems.any(|(stem, _)| stem.len() > self.stem.len())
    }
}
