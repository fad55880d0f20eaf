//! Which files and links cells may have written so far.

use std::path::{Path, PathBuf};

use super::footprint::Step;
use super::index::{Locked, OwnLink};
use super::period::Period;

#[derive(Default)]
pub(crate) struct Suspects {
    /// Of the index.
    folder: PathBuf,
    periods: Vec<Period>,
    own_links: Vec<OwnLink>,
}

impl Suspects {
    pub(super) fn of(index: &Locked) -> Self {
        Self {
            folder: index.folder.clone(),
            periods: index.periods().to_vec(),
            own_links: index.own_links().to_vec(),
        }
    }

    /// Whether a cell could have decided what `path` leads to.
    pub(crate) fn include(&self, path: &Path) -> bool {
        let steps = Step::all_to(path);
        self.periods.iter().any(|period| period.could_have_changed(&steps))
    }

    /// Whether a cell could have made a link or a file itself, whatever it leads to.
    pub(crate) fn include_link(&self, link: &Path) -> bool {
        let (mut steps, step) = (link.parent().map_or_else(Vec::new, Step::all_to), Step::at(link));
        let seen = OwnLink { entry: step.entry.clone(), changed: step.changed() };
        if self.own_links.contains(&seen) {
            return false;
        }
        steps.push(step);
        if self.include_last_of(&steps) {
            return true;
        }
        // Later cells that work beside it, and the merging of old periods, would make it look like a cell's.
        if seen.changed.is_some()
            && self.periods.iter().any(|period| period.is_near(link))
            && let Ok(mut index) = Locked::open(&self.folder)
            // A cell may have started since `self` was read.
            && !Self::of(&index).include_last_of(&steps)
        {
            index.note_own_link(seen);
            // A failure only leaves the link to be judged again.
            index.save().ok();
        }
        false
    }

    fn include_last_of(&self, steps: &[Step]) -> bool {
        self.periods.iter().any(|period| period.could_have_planted(steps))
    }
}
