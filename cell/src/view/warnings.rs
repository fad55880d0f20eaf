//! What may surprise the owner about a cell's view.

use std::env;
use std::path::PathBuf;

use cellgate_policy_lang::{Policy, printable};

use super::User;
use super::{Layout, Trail};

/// `declared` are the secrets, logs and policies that must be protected.
pub(crate) fn warnings(
    policy: &Policy,
    layout: &Layout,
    declared: &[PathBuf],
    user: &User<'_>,
) -> Vec<String> {
    let warnings = [
        roots_id(user),
        unshared_working_directory(layout),
        policy.cell().nested_sandbox().then(|| replaceable_by_cell(layout, declared)).flatten(),
    ];
    warnings.into_iter().flatten().map(|warning| printable(&warning).into_owned()).collect()
}

fn roots_id(user: &User<'_>) -> Option<String> {
    let directory = user.owner_of.filter(|_| user.has_roots_id)?.display();
    Some(format!(
        "{directory} cannot be mounted under another user id, so the cell has root's id, without its \
         capabilities, and can read root's files in /usr and /opt; to avoid that, start cellgate \
         as an ordinary user, or in a directory on ext4 or xfs"
    ))
}

fn unshared_working_directory(layout: &Layout) -> Option<String> {
    (env::current_dir().ok()? != layout.start()).then(|| {
        format!(
            "the policy does not share the working directory, so the command starts in {}; \
             to share it, add \".\" to `[cell] read` or `write`",
            layout.start().display()
        )
    })
}

/// A mount protects a name only from processes in whose mount namespace it is.
fn replaceable_by_cell(layout: &Layout, declared: &[PathBuf]) -> Option<String> {
    let is_at_risk = |path: &PathBuf| layout.is_writable(path) && (path.is_file() || path.is_dir());
    let path = declared.iter().map(|path| Trail::of(path).end).find(is_at_risk)?;
    let path = path.display();
    Some(format!(
        "with `nested_sandbox` the cell can delete or replace {path}; keep policies, secrets and logs \
         outside its writable directories"
    ))
}
