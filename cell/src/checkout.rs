//! Which of a policy's files a checkout in the cell may have to replace.

use std::path::{Path, PathBuf};

use cellgate_policy_lang::Policy;

use crate::git::{History, Repository};
use crate::plan::owners_git;
use crate::view::{IsPlanted, Layout};

/// Those that differ between the branches of a repository that the cell can write.
///
/// Git cannot replace a frozen file. One that is left unfrozen must not be used again until any widening is accepted.
pub fn replaced_by_checkout(policy: &Policy, is_planted: IsPlanted<'_>) -> Vec<PathBuf> {
    let Ok(layout) = Layout::declared(policy) else { return Vec::new() };
    let differs = |path: &Path| {
        let real = path.canonicalize().ok().filter(|real| layout.is_writable(real) && !path.is_symlink())?;
        let repository =
            Repository::around(real.parent()?).filter(|it| layout.is_writable(&it.git_folder))?;
        let git = owners_git(&layout, is_planted)?;
        History::note(&git, repository).ok()?.differs_at(&git, &real).ok()
    };
    policy.paths().filter(|path| differs(path) == Some(true)).map(Path::to_owned).collect()
}
