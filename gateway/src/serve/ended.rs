//! What is kept of a cell whose sandbox has gone: enough for a late `detach` to succeed, and no key.

use std::fs;
use std::path::{Path, PathBuf};

use cellgate_cell::InterfaceId;
use serde::{Deserialize, Serialize};

use crate::error::GatewayError;
use crate::{CellName, stored};

/// Beyond this many, the oldest are forgotten.
const MAX_ENDED: usize = 1024;

#[derive(Deserialize, Serialize)]
pub(super) struct Ended {
    /// Its rules stay until `detach`, so that a new device of this name is closed, and not open.
    pub(super) interface: Option<(String, InterfaceId)>,
}

impl Ended {
    /// `cell` may be any text.
    pub(super) fn read(state: &Path, cell: &str) -> Result<Option<Self>, GatewayError> {
        if cell.parse::<CellName>().is_ok() {
            stored::read_if_present(&saved_at(state, cell))
        } else {
            Ok(None)
        }
    }

    pub(super) fn save(&self, state: &Path, cell: &str) -> Result<(), GatewayError> {
        let mut earlier = stored::files_in(&folder(state))?;
        if let Some(excess) = earlier.len().checked_sub(MAX_ENDED) {
            earlier.sort_by_cached_key(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
            earlier.iter().take(excess + 1).try_for_each(|path| stored::remove(path))?;
        }
        stored::write(&saved_at(state, cell), self)
    }

    pub(super) fn forget(state: &Path, cell: &str) -> Result<(), GatewayError> {
        stored::remove(&saved_at(state, cell))
    }
}

fn folder(state: &Path) -> PathBuf {
    state.join("ended")
}

fn saved_at(state: &Path, cell: &str) -> PathBuf {
    folder(state).join(format!("{cell}.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ended_cell_in_format_1_is_still_read() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/ended-1/interface.json");
        assert_eq!(stored::read::<Ended>(&path).unwrap().interface.unwrap().0, "tap0");
    }
}
