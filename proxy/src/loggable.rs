//! Text that others put in a cell's log.

use crate::Proxy;

impl Proxy {
    /// `text` with any of the cell's secrets in it masked.
    pub fn loggable(&self, text: &str) -> String {
        self.vault.loggable_path(text).into_owned()
    }
}
