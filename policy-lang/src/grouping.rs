//! Writes many combinations as few, without adding any.

use std::collections::{BTreeMap, BTreeSet};

/// Stands for every combination of one entry from each column.
pub(crate) type Row<const N: usize> = [BTreeSet<String>; N];

/// Takes the columns in `order`, and each time joins the rows that differ in that column alone.
/// Rows where the column is empty are joined only with their equals.
pub(crate) fn merged<const N: usize>(mut rows: Vec<Row<N>>, order: &[usize]) -> Vec<Row<N>> {
    for &column in order {
        let mut groups: BTreeMap<(Row<N>, bool), BTreeSet<String>> = BTreeMap::new();
        for mut row in rows {
            let entries = row.get_mut(column).map(std::mem::take).unwrap_or_default();
            groups.entry((row, entries.is_empty())).or_default().extend(entries);
        }
        rows = groups
            .into_iter()
            .map(|((mut row, _), entries)| {
                if let Some(slot) = row.get_mut(column) {
                    *slot = entries;
                }
                row
            })
            .collect();
    }
    rows
}
