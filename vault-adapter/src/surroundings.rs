//! What a vault needs to know about the machine it runs on.

use std::path::PathBuf;
use std::sync::Arc;

/// The owner's side of a cell.
#[derive(Clone)]
pub struct Surroundings {
    /// Where cellgate keeps its state.
    pub state_dir: PathBuf,
    /// The directories the cell can write. No command is run from them.
    pub cell_writable: Vec<PathBuf>,
    /// Verifies secret stores and token endpoints. Called only when one is first contacted.
    pub tls: Arc<dyn Fn() -> Arc<rustls::ClientConfig> + Send + Sync>,
}
