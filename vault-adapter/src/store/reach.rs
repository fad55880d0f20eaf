//! Which of the owner's paths a cell has a say in.

use std::fs;
use std::path::{Path, PathBuf};

/// A chain of links that is longer counts as within reach.
const MAX_LINK_CHAIN: u8 = 8;

/// The directories that a cell can write, with their links resolved.
pub(crate) struct Reach(Vec<PathBuf>);

impl Reach {
    pub(crate) fn new(writable: &[PathBuf]) -> Self {
        Self(writable.iter().map(|root| root.canonicalize().unwrap_or_else(|_| root.clone())).collect())
    }

    /// True also if the way to `path` leads through a writable place, where the cell could redirect it.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        self.covers_within(path, MAX_LINK_CHAIN)
    }

    fn covers_within(&self, path: &Path, links_left: u8) -> bool {
        let is_inside = |real: PathBuf| self.0.iter().any(|root| real.starts_with(root));
        path.ancestors().any(|step| {
            let leads_inside = |target| {
                links_left == 0
                    || self.covers_within(&step.parent().unwrap_or(step).join(target), links_left - 1)
            };
            step.canonicalize().is_ok_and(is_inside) || fs::read_link(step).is_ok_and(leads_inside)
        })
    }
}
