//! What an action would do, as its owner is shown it. It is never logged.

use cellgate_policy_lang::printable;
use cellgate_vault_adapter::Vault;

/// Of the heading, and again of the lines.
const MAX_SHOWN: usize = 4096;
/// Masking comes before the cut, and needs to see all of a secret that the cut would pass through.
pub(crate) const MAX_READ: usize = MAX_SHOWN + (16 << 10);

#[derive(Default)]
pub(crate) struct Preview {
    /// The query and headers. Each has an equal share of their room, so that none can push another out of sight.
    pub(crate) heading: Vec<String>,
    /// As the cell wrote them. The last to be cut comes first.
    pub(crate) lines: Vec<String>,
    /// Equal for two actions only if they would send the same bytes. `None` for a connection.
    pub(crate) digest: Option<Vec<u8>>,
}

impl Preview {
    /// Plain text, with secrets masked. Runs of space are closed up, so that they cannot push anything out of sight.
    pub(super) fn shown(&self, vault: &Vault) -> Vec<String> {
        let (mut left_out, mut shown) = (0, Vec::new());
        let mut show = |line: &str, room: usize| {
            let (start, unread) = line.split_at(line.floor_char_boundary(MAX_READ));
            let masked = vault.loggable_path(start).split_ascii_whitespace().collect::<Vec<_>>().join(" ");
            let (kept, rest) = masked.split_at(masked.floor_char_boundary(room));
            let is_cut = !rest.is_empty() || !unread.is_empty();
            left_out += rest.len() + unread.len();
            shown.extend(
                (!kept.is_empty()).then(|| printable(kept).into_owned() + if is_cut { "…" } else { "" }),
            );
            kept.len()
        };
        let share = share_of(MAX_SHOWN, &self.heading);
        self.heading.iter().for_each(|line| _ = show(line, share));
        self.lines.iter().fold(MAX_SHOWN, |room, line| room - show(line, room));
        shown.extend((left_out > 0).then(|| format!("(and {left_out} bytes that are not shown)")));
        shown
    }
}

/// The most that one of `lines` may take of `room`. What a short one leaves goes to the others.
fn share_of(mut room: usize, lines: &[String]) -> usize {
    let mut lengths: Vec<usize> = lines.iter().map(String::len).collect();
    lengths.sort_unstable();
    for (left, length) in (1..=lengths.len()).rev().zip(lengths) {
        if length > room / left {
            return room / left;
        }
        room -= length;
    }
    MAX_SHOWN
}
