//! What a vault needs to know about the machine it runs on.

use std::path::{Path, PathBuf};

use crate::owner::Tls;
use crate::store::Reach;

/// The owner's side of a cell.
#[derive(Clone)]
pub struct Surroundings {
    /// Where cellgate keeps its state.
    pub state_dir: PathBuf,
    /// The directories the cell can write. No command is run from them.
    pub cell_writable: Vec<PathBuf>,
    /// Verifies secret stores and token endpoints.
    pub tls: Tls,
}

/// Whether a cell that can write these directories could change the file at `path`, or where `path` leads.
pub fn is_within_reach(cell_writable: &[PathBuf], path: &Path) -> bool {
    Reach::new(cell_writable).covers(path)
}
