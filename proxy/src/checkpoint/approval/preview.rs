//! What an action would do, as its owner is shown it. It is never logged.

use cellgate_policy_lang::printable;
use cellgate_vault_adapter::Vault;

/// Of all the lines together.
const MAX_SHOWN: usize = 4096;
/// Masking comes before the cut, and needs to see all of a secret that the cut would pass through.
pub(crate) const MAX_READ: usize = MAX_SHOWN + (16 << 10);

#[derive(Default)]
pub(crate) struct Preview {
    /// As the cell wrote them. The last to be cut comes first.
    pub(crate) lines: Vec<String>,
    /// Equal for two actions only if they would send the same bytes. `None` for a connection.
    pub(crate) digest: Option<Vec<u8>>,
}

impl Preview {
    /// Plain text, with secrets masked. Runs of space are closed up, so that they cannot push anything out of sight.
    pub(super) fn shown(&self, vault: &Vault) -> Vec<String> {
        let (mut room, mut left_out, mut shown) = (MAX_SHOWN, 0, Vec::new());
        for line in &self.lines {
            let (start, unread) = line.split_at(line.floor_char_boundary(MAX_READ));
            let masked = vault.loggable_path(start).split_ascii_whitespace().collect::<Vec<_>>().join(" ");
            let (kept, rest) = masked.split_at(masked.floor_char_boundary(room));
            (room, left_out) = (room - kept.len(), left_out + rest.len() + unread.len());
            shown.extend((!kept.is_empty()).then(|| printable(kept).into_owned()));
        }
        shown.extend((left_out > 0).then(|| format!("(and {left_out} bytes that are not shown)")));
        shown
    }
}
