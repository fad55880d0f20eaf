//! Which cell each namespace and device belongs to, so that none is two cells'. A closed cell keeps its claim.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::error::Problem;
use crate::source::{Source, SourceId};

/// By cell.
#[derive(Default)]
pub(super) struct Claims(Mutex<HashMap<String, Claim>>);

#[derive(PartialEq)]
enum Claim {
    Namespace(SourceId),
    /// By name, as its rules are.
    Interface(String),
}

impl Claims {
    pub(super) fn take(&self, cell: &str, source: &Source, id: Option<&SourceId>) -> Result<(), Problem> {
        let interface = source.interface().map(|name| Claim::Interface(name.to_owned()));
        let Some(claim) = interface.or(id.cloned().map(Claim::Namespace)) else { return Ok(()) };
        let mut claims = self.0.lock();
        if let Some((holder, _)) = claims.iter().find(|(holder, held)| **held == claim && *holder != cell) {
            return Err(Problem::SourceTaken { source_name: source.to_string(), cell: holder.clone() });
        }
        claims.insert(cell.to_owned(), claim);
        Ok(())
    }

    pub(super) fn release(&self, cell: &str) {
        self.0.lock().remove(cell);
    }

    pub(super) fn has_interface(&self, name: &str) -> bool {
        self.0.lock().values().any(|claim| matches!(claim, Claim::Interface(held) if held == name))
    }
}
