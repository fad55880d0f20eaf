//! Tells a version of an obeyed file that is the owner's, as after a checkout, from one that a cell made.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use bstr::ByteSlice;

use super::journal::Journal;
use super::version::Version;
use crate::error::At;
use crate::git::{Git, Groundwork, History, Setting};
use crate::obeyed::obeyed_part;

/// In the state directory: the digests of the versions that cells have committed, a line each. Without it, a cell
/// could commit one in one run, and check it out as the owner's in the next. It has their [`Groundwork`] too.
const COMMITTED: &str = "committed-by-cells";
const HEADER: &str = "cellgate digests 1\n";

pub(super) struct Authorship<'a> {
    pub(super) journal: &'a Journal,
    file: PathBuf,
}

impl<'a> Authorship<'a> {
    pub(super) fn new(journal: &'a Journal, state: &Path) -> Self {
        Self { journal, file: state.join(COMMITTED) }
    }

    /// Whether the cell may leave `now` at `path`. What cannot be checked is not the owner's.
    pub(super) fn is_owners(&self, path: &Path, now: Option<&Version>) -> bool {
        let Some(now) = now else {
            let before = self.journal.before.get(path).and_then(Version::content);
            let is_explained = |(git, history): (&Git, &History)| {
                Ok::<_, io::Error>(
                    history.explains_absence(git, path)?
                        && history.had(git, path, before.unwrap_or_default())?,
                )
            };
            return self.histories().any(|history| is_explained(history).unwrap_or(false));
        };
        self.was_moved(path, now)
            || now.content().is_some_and(|content| self.was_checked_out(path, content).unwrap_or(false))
    }

    /// A folder was moved or copied, with the owner's file in it.
    fn was_moved(&self, path: &Path, now: &Version) -> bool {
        let role = |path: &'_ Path| {
            let hook =
                path.parent().filter(|it| it.ends_with("hooks")).and(path.file_name()).map(PathBuf::from);
            obeyed_part(path).map(Path::to_owned).or(hook)
        };
        let is_new = !self.journal.before.contains_key(path) && !matches!(now, Version::Link(_));
        let mut twins = self.journal.before.iter().filter(|(_, version)| *version == now);
        is_new && role(path).is_some_and(|own| twins.any(|(twin, _)| role(twin).as_ref() == Some(&own)))
    }

    fn was_checked_out(&self, path: &Path, content: &[u8]) -> io::Result<bool> {
        // In a work tree that the cell added, the path starts from there.
        let work_tree = path.ancestors().skip(1).find(|above| above.join(".git").is_file());
        for (git, history) in self.histories() {
            let top = &history.repository.work_tree;
            let linked = work_tree.and_then(|it| Some(top.join(path.strip_prefix(it).ok()?)));
            for path in linked.as_deref().into_iter().chain([path]) {
                if history.had(git, path, content)? {
                    return Ok(!self.committed()?.contains(&digest_of(content)));
                }
            }
        }
        Ok(false)
    }

    /// For a cell that has ended.
    pub(super) fn note_commits(&self) -> io::Result<()> {
        let matters = |path: &Path| {
            obeyed_part(path).is_some() || self.journal.named.iter().any(|it| path.starts_with(it))
        };
        let mut lines = String::new();
        for (git, history) in self.histories() {
            let additions = history.additions(git, matters).at(&history.repository.work_tree)?;
            lines.extend(additions.iter().map(|content| digest_of(content) + "\n"));
        }
        self.append(&lines)
    }

    /// Call it before the change to the git settings in `file` is kept.
    pub(super) fn note_groundwork(
        &self,
        file: &Path,
        before: &[Setting],
        after: &[Setting],
    ) -> io::Result<()> {
        let laid = Groundwork::between(before, after);
        self.append(&laid.iter().map(|it| digest_of_groundwork(file, it) + "\n").collect::<String>())
    }

    /// What cannot be checked counts as a cell's.
    pub(super) fn has_laid(&self, file: &Path, groundwork: &Groundwork<'_>) -> bool {
        !self.committed().is_ok_and(|all| !all.contains(&digest_of_groundwork(file, groundwork)))
    }

    fn append(&self, lines: &str) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let mut file = File::options().append(true).create(true).open(&self.file).at(&self.file)?;
        file.lock()?;
        let header = if file.metadata()?.len() == 0 { HEADER } else { "" };
        file.write_all(format!("{header}{lines}").as_bytes()).at(&self.file)
    }

    /// For a cell that starts. A version that is in force by now has been taken over by the owner.
    pub(super) fn note_adopted(&self) -> io::Result<()> {
        let committed = self.committed()?;
        let versions =
            self.journal.before.values().filter(|_| !committed.is_empty()).filter_map(Version::content);
        let lines: String = versions
            .map(digest_of)
            .filter(|it| committed.contains(it))
            .map(|it| format!("-{it}\n"))
            .collect();
        if lines.is_empty() {
            return Ok(());
        }
        File::options().append(true).open(&self.file)?.write_all(lines.as_bytes()).at(&self.file)
    }

    fn committed(&self) -> io::Result<BTreeSet<String>> {
        let text = match fs::read_to_string(&self.file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            text => text.at(&self.file)?,
        };
        let lines = text.strip_prefix(HEADER).or(text.is_empty().then_some(""));
        let mut digests = BTreeSet::new();
        for line in lines.ok_or(io::Error::other("it is of a later cellgate")).at(&self.file)?.lines() {
            match line.strip_prefix('-') {
                Some(adopted) => digests.remove(adopted),
                None => digests.insert(line.to_owned()),
            };
        }
        Ok(digests)
    }

    fn histories(&self) -> impl Iterator<Item = (&Git, &History)> {
        self.journal
            .git
            .iter()
            .flat_map(|git| self.journal.histories.iter().map(move |history| (git, history)))
    }
}

/// The same for either line ending, since git may convert them.
fn digest_of(content: &[u8]) -> String {
    hex::encode(digest(&SHA256, &content.replace("\r", "")))
}

/// Salted with a line ending that [`digest_of`] drops, so that no file has this digest and could be adopted for it.
fn digest_of_groundwork(file: &Path, groundwork: &Groundwork<'_>) -> String {
    let (kind, name): (&[u8], _) = match groundwork {
        Groundwork::AddedRemote(name) => (b"remote", *name),
        Groundwork::Unhitched(name) => (b"branch", *name),
    };
    // A work tree's own settings name the remotes of its repository.
    let repository = file.ancestors().find(|it| it.join("objects").is_dir()).unwrap_or(file);
    hex::encode(digest(&SHA256, &[kind, repository.as_os_str().as_encoded_bytes(), name].join(&b"\r\0"[..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_of_version_1_open() {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1");
        let committed = Authorship::new(&Journal::default(), &sample).committed().unwrap();
        assert_eq!(committed, [digest_of(b"planted\n")].into());
    }
}
