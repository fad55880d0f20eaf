//! Added rules that outlast a run. They lie in the state directory, which no cell can see.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_policy_lang::{Addition, Policy, printable};

use crate::error::{GatewayError, Problem};
use crate::files::{create_private, state_dir};
use crate::history::History;
use crate::policy_source::PROJECT_POLICY;

const FOLDER: &str = "allowed";

/// A policy file that holds only rules.
#[derive(Clone, Debug)]
pub struct SavedRules {
    path: PathBuf,
    /// Whose they are, for a person who opens the file.
    owner: String,
}

/// The nearest folder at or above `folder` with a `cellgate.toml` or a repository.
/// A cell can make a repository, so one does not hide a policy above it that the owner uses.
/// A home directory is no project of the folders in it, though it may be a repository.
pub fn project_of(folder: &Path) -> Option<PathBuf> {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    let mut candidates =
        folder.ancestors().take_while(|it| !home.as_ref().is_some_and(|home| home.starts_with(it)));
    let is_root = |it: &&Path| [PROJECT_POLICY, ".git"].iter().any(|mark| it.join(mark).exists());
    let nearest = candidates.find(is_root)?;
    let history = state_dir().ok().map(|state| History::of(&state));
    let is_in_use =
        |it: &&Path| history.as_ref().is_some_and(|history| history.knows(&it.join(PROJECT_POLICY)));
    let has_own = nearest.join(PROJECT_POLICY).exists() || is_in_use(&nearest);
    Some(candidates.filter(|_| !has_own).find(is_in_use).unwrap_or(nearest).to_owned())
}

impl SavedRules {
    /// Those of every `run` in a project.
    pub fn of_project(state: &Path, project: &Path) -> Self {
        let hash = digest(&SHA256, project.as_os_str().as_encoded_bytes());
        let name = format!("{}.toml", hex::encode(hash.as_ref().split_at(12).0));
        Self { path: state.join(FOLDER).join(name), owner: project.display().to_string() }
    }

    pub(crate) fn of_cell(path: PathBuf, cell: &str) -> Self {
        Self { path, owner: format!("cell {cell}") }
    }

    /// Where they are.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` if there are none.
    pub fn read(&self) -> Result<Option<String>, GatewayError> {
        match fs::read_to_string(&self.path) {
            Ok(text) => Ok(Some(text)),
            // No state directory can be had there, which the start of a run reports.
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied && !self.path.exists() => Ok(None),
            Err(cause) => Err(Problem::StateUnreadable { path: self.path.clone(), cause }.into()),
        }
    }

    /// It blocks. Nothing is saved unless the whole file then loads.
    pub fn add(&self, rule: &Addition) -> Result<(), GatewayError> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let unsaved = |cause| Problem::Unsaved { path: self.path.clone(), cause };
        create_private(folder)?;
        let lock = File::open(folder).map_err(unsaved)?;
        lock.lock().map_err(unsaved)?;
        let heading = || {
            let owner = printable(&self.owner);
            format!(
                "# What `cellgate allow` has added for {owner}. Delete a rule to take it back.\nversion = 1\n"
            )
        };
        let (text, rule) = (self.read()?.unwrap_or_else(heading), rule.to_string());
        if format!("{text}\n").contains(&format!("\n{rule}\n")) {
            return Ok(());
        }
        let text = format!("{}\n\n{rule}", text.trim_end());
        Policy::from_sources(None, &[])?.with_rules(&self.path.display().to_string(), &text)?;
        let save = || {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        Ok(save().map_err(unsaved)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_in_format_1_still_open_and_take_another() {
        let folder = tempfile::tempdir().unwrap();
        let saved = SavedRules::of_cell(folder.path().join("rules.toml"), "cell");
        fs::write(saved.path(), include_str!("../../tests/samples/allowed-1/rules.toml")).unwrap();
        let rule = Addition { host: "new.example".into(), ports: vec![443], ..Addition::default() };

        [&rule, &rule].into_iter().try_for_each(|rule| saved.add(rule)).unwrap();

        let text = saved.read().unwrap().unwrap();
        let overview =
            Policy::from_sources(None, &[]).unwrap().with_rules("added", &text).unwrap().overview();
        assert!(overview.contains("docs.example") && overview.contains("new.example"), "{overview}");
        assert_eq!(text.matches("new.example").count(), 1);
    }
}
