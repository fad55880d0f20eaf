//! What may surprise the owner about a cell's view.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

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
        linked_worktree(layout),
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

/// A linked worktree has a file for `.git`, which says where the repository is.
fn linked_worktree(layout: &Layout) -> Option<String> {
    let leads_to = |file: &Path, prefix: &str| {
        let text = io::read_to_string(file.is_file().then(|| fs::File::open(file))?.ok()?.take(4096)).ok()?;
        file.parent()?.join(text.strip_prefix(prefix)?.trim()).canonicalize().ok()
    };
    let link =
        layout.start().ancestors().map(|directory| directory.join(".git")).find(|link| link.exists())?;
    let metadata = leads_to(&link, "gitdir:")?;
    let repository = leads_to(&metadata.join("commondir"), "")?;
    // A cell can write the link, so believe it only if the repository points back.
    let is_genuine = metadata.starts_with(&repository) && leads_to(&metadata.join("gitdir"), "")? == link;
    (is_genuine && !layout.shows(&metadata)).then(|| {
        format!(
            "this is a linked git worktree, and git will fail without its repository; \
             share it with: [cell] write = [\".\", {repository:?}]"
        )
    })
}
