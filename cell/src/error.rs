//! Why a cell could not be made or run.

use std::io;
use std::path::{Path, PathBuf};

use crate::remedy;
use crate::step::Step;

/// Why a cell could not be made or run. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CellError {
    /// The working directory is the owner's home or `/`, and the policy does not name it.
    #[error(
        "the working directory is {0}, and the cell could read and change all of it; \
         start in a project directory, or say so in the policy: [cell] write = [{0:?}]"
    )]
    WorkingDirectoryTooWide(PathBuf),
    /// A path in the policy's `[cell]` table cannot be opened.
    #[error("`[cell] {key}` names {path}: {cause}; create it or remove the entry")]
    Unavailable {
        /// `read`, `write` or `home`.
        key: &'static str,
        /// The entry.
        path: PathBuf,
        /// What the kernel said.
        cause: io::Error,
    },
    /// An entry of `[cell]` would not do what it says.
    #[error("`[cell] {key}` names {path:?}, but {why}")]
    Ineffective {
        /// The setting.
        key: &'static str,
        /// The entry.
        path: PathBuf,
        /// What stands in the way, and what to do.
        why: String,
    },
    /// An entry of `[cell]` goes through a link that was made while some cell could write there.
    #[error(
        "the policy shares a path through the link {0:?}, which a cell could have made. If it leads where you mean, \
         name its target in the policy instead, or make the link again while no cell can write there"
    )]
    PlantedLink(PathBuf),
    /// A path cannot be given to a cell.
    #[error("{path} cannot be shared with the cell, because {why}; name another directory")]
    Unshareable {
        /// The shared path.
        path: PathBuf,
        /// What stands in the way.
        why: String,
    },
    /// A secret, the log or a policy file cannot be kept from the cell.
    #[error("{path} cannot be protected from the cell, because {why}; move it out of the cell's directories")]
    Unprotectable {
        /// The path to protect.
        path: PathBuf,
        /// What stands in the way.
        why: &'static str,
    },
    /// There is nowhere to keep the owner's files, or the cell's versions of them.
    #[error("the state directory cannot be used: {0}; set CELLGATE_HOME to a folder that you can write")]
    NoState(io::Error),
    /// The cell could read a declared secret from the repository.
    #[error(
        "git tracks {0} with a secret of the policy in it, so the cell could read that from the repository. \
         Replace the secret with a new one, since the history keeps the old; then `git rm --cached` the file, \
         add it to .gitignore, and commit"
    )]
    TrackedSecret(PathBuf),
    /// `nested_sandbox` makes `/proc` writable, which root's user id must never have.
    #[error(
        "`[cell] nested_sandbox` would let this cell change the host's kernel settings, because it has \
         to share root's user id; run cellgate as another user, or as the host's root in a directory \
         on ext4 or xfs"
    )]
    NestedSandboxAsRoot,
    /// A setting of `[cell]` would not hold on this host.
    #[error("`[cell] {key}` cannot be enforced here, because {why}, or remove the key")]
    Unenforceable {
        /// The setting.
        key: &'static str,
        /// What stands in the way, and what would change it.
        why: &'static str,
    },
    /// The kernel refused a step.
    #[error("could not {step}: {cause}{}", remedy::for_failure(*step, cause).map(|fix| format!("\n{fix}")).unwrap_or_default())]
    Failed {
        /// What was being done.
        step: Step,
        /// What the kernel said.
        cause: io::Error,
    },
}

/// Names the step that a system call belongs to.
pub(crate) trait During<T> {
    fn during(self, step: Step) -> Result<T, CellError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: Step) -> Result<T, CellError> {
        self.map_err(|cause| CellError::Failed { step, cause: cause.into() })
    }
}

/// Names the path that a system call was about.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> io::Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            io::Error::new(cause.kind(), format!("{}: {cause}", path.as_ref().display()))
        })
    }
}
