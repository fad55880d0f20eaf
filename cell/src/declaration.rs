//! What a cell is made from.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use cellgate_policy_lang::{Policy, SshSetup};

use crate::masking::WithPlaceholders;

/// Everything that a cell is made from.
pub struct Declaration {
    /// The cell's name, from which its host name is made.
    pub name: String,
    /// The program to run, and its arguments.
    pub command: Vec<OsString>,
    /// Gives the `[cell]` settings and the programs that rules name.
    pub policy: Arc<Policy>,
    /// Set in the cell, over all else.
    pub variables: Vec<(String, String)>,
    /// Never passed in from the owner, even if `[cell] env` names them.
    pub withheld_variables: Vec<String>,
    /// Puts placeholders into the files and variables that the cell sees. Missing if there is no secret here.
    pub with_placeholders: Option<WithPlaceholders>,
    /// The placeholders themselves, which are never masked.
    pub placeholders: Vec<String>,
    /// The state directory, which must exist. Copies of files, and what the cell may not leave behind, go there.
    pub state: PathBuf,
    /// Files or folders that the cell can neither read, rename nor replace.
    pub hidden: Vec<PathBuf>,
    /// Files or folders that the cell cannot change, rename or replace.
    pub frozen: Vec<PathBuf>,
    /// Read-only files in the cell's view: over an existing file or link, or new under `/run/cellgate`.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Present if cellgate logs in over SSH for the cell.
    pub ssh: Option<SshSetup>,
    /// An existing folder of the state directory, which is the cell's home unless `[cell] home` names one.
    pub home: Option<PathBuf>,
    /// Writable files, relative to the cell's home.
    pub home_files: Vec<(PathBuf, Vec<u8>)>,
}
