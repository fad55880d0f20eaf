//! The cell's user, as far as its view of the files depends on it.

use std::path::Path;

pub(crate) struct User<'a> {
    pub(crate) name: &'a str,
    /// Inside the cell.
    pub(crate) id: u32,
    pub(crate) group: u32,
    pub(crate) started_by_root: bool,
    /// Whether it has the id that owns the host's system files.
    pub(crate) has_roots_id: bool,
    /// A writable directory that has no idmapped mounts, whose owner's id it therefore has.
    pub(crate) owner_of: Option<&'a Path>,
}
