//! Shares what the links in a read-only folder of settings lead to, as stow and its kin lay them out.

use std::env;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::{IsPlanted, Layout, Mount};
use crate::obeyed::holds_packages;

const MAX_DEPTH: usize = 5;
const MAX_ENTRIES: usize = 4096;

/// Call it before the shared folders are searched, so that the targets are masked too. Warns of links left to dangle.
pub(crate) fn share_dotfiles(layout: &mut Layout, is_planted: IsPlanted<'_>) -> Option<String> {
    let home = env::home_dir()?.canonicalize().ok()?;
    let is_read =
        |(path, mount): &(&Path, &Mount)| **mount == Mount::Read && path.starts_with(&home) && *path != home;
    let folders: Vec<PathBuf> = layout.mounts().filter(is_read).map(|(path, _)| path.to_owned()).collect();
    let mut dangling = Vec::new();
    // A clone's links are a stranger's or a cell's, and could lead anywhere.
    for folder in folders.iter().filter(|it| is_in_dotfiles(it, &home) || !is_in_repository(it, &home)) {
        let is_settings =
            folder.strip_prefix(&home).is_ok_and(|rest| rest.to_string_lossy().starts_with('.'));
        let is_owners = |entry: &DirEntry| {
            let is_foreign = || holds_packages(entry.file_name()) || entry.path().join(".git").exists();
            entry.depth() == 0 || !entry.file_type().is_dir() || !is_foreign()
        };
        let entries = WalkDir::new(folder).max_depth(MAX_DEPTH).into_iter().filter_entry(is_owners);
        for link in entries.take(MAX_ENTRIES).flatten().filter(DirEntry::path_is_symlink) {
            let Some(trail) = layout.owners_trail(link.path(), is_planted) else { continue };
            let is_kept_there = is_in_dotfiles(&trail.end, &home)
                || (is_settings && trail.end.starts_with(&home) && is_in_repository(&trail.end, &home));
            if layout.shows(&trail.end) {
                layout.keep_links(&trail);
            } else if is_kept_there && (trail.end.is_file() || trail.end.is_dir()) {
                layout.share(&trail, Mount::Read);
            } else if is_settings {
                dangling.push((link.into_path(), trail.end));
            }
        }
    }
    let (link, target) = dangling.first()?;
    let more =
        if dangling.len() > 1 { format!(", as do {} more", dangling.len() - 1) } else { String::new() };
    Some(format!(
        "{} leads to what the cell does not see{more}; to share it, add {target:?} to `[cell] read`",
        link.display()
    ))
}

fn is_in_dotfiles(path: &Path, home: &Path) -> bool {
    let is_named_so = |name: &std::ffi::OsStr| {
        name.to_string_lossy().to_lowercase().replace(['-', '_'], "").contains("dotfiles")
    };
    path.strip_prefix(home).is_ok_and(|rest| rest.iter().any(is_named_so))
}

/// Some keep their whole home in one, which says nothing.
fn is_in_repository(path: &Path, home: &Path) -> bool {
    path.ancestors().take_while(|above| !home.starts_with(above)).any(|above| above.join(".git").exists())
}
