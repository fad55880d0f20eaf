//! Who the cell's user is, inside and on the host.
//!
//! An ordinary owner lends the cell their own id. Root's id would carry rights even without
//! capabilities, so root's cell gets a spare id, and its directories through idmapped mounts.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::error::At;
use crate::sys;
use crate::view::{Layout, Mount, User, copy_tree};

/// What root is called inside a cell.
const ORDINARY_ID: u32 = 1000;
/// Host ids that own nothing: one above those given to people and containers, else `nobody`.
const SPARE_IDS: [u32; 2] = [0x7000_ce11, 65534];

/// The cell's user as the cell sees it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Ids {
    pub(crate) user: u32,
    pub(crate) group: u32,
    /// Only root can shed supplementary groups.
    pub(crate) drop_groups: bool,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct HostIds {
    user: u32,
    group: u32,
}

pub(crate) struct Account {
    pub(crate) inside: Ids,
    pub(crate) name: String,
    pub(crate) started_by_root: bool,
    /// Idmapped mounts, by where they go.
    pub(crate) prepared: Vec<(PathBuf, OwnedFd)>,
    /// A writable directory that has no idmapped mounts, so the cell has to be its owner.
    pub(crate) owner_of: Option<PathBuf>,
    host: HostIds,
}

impl Account {
    pub(crate) fn choose(layout: &Layout) -> io::Result<Self> {
        let own =
            HostIds { user: rustix::process::geteuid().as_raw(), group: rustix::process::getegid().as_raw() };
        let ordinary = |id| if id == 0 { ORDINARY_ID } else { id };
        let mut account = Self {
            inside: Ids { user: ordinary(own.user), group: ordinary(own.group), drop_groups: false },
            name: std::env::var("USER").ok().filter(|name| is_ordinary_name(name)).unwrap_or("cell".into()),
            started_by_root: own.user == 0,
            prepared: Vec::new(),
            owner_of: None,
            host: own,
        };
        if account.started_by_root {
            account.leave_root(layout)?;
        }
        Ok(account)
    }

    fn leave_root(&mut self, layout: &Layout) -> io::Result<()> {
        let available = AvailableIds::read()?;
        let mut spares = SPARE_IDS.into_iter().map(|id| HostIds { user: id, group: id });
        // A user namespace with a single id offers no choice.
        let Some(spare) = spares.find(|&ids| available.contains(ids)) else { return Ok(()) };
        self.inside.drop_groups = fs::read("/proc/self/setgroups")?.starts_with(b"allow");
        self.host = spare;
        self.owner_of = self.prepare_mounts(layout, &available)?;
        if let Some(directory) = &self.owner_of {
            self.host = owner(directory)?;
            self.prepare_mounts(layout, &available)?;
        }
        Ok(())
    }

    /// Makes each shared tree look owned by the cell's user. Returns a writable one that cannot.
    fn prepare_mounts(&mut self, layout: &Layout, available: &AvailableIds) -> io::Result<Option<PathBuf>> {
        let mut id_maps = HashMap::new();
        let mut unmappable = None;
        self.prepared.clear();
        for (path, mount) in layout.mounts().filter(|(_, mount)| mount.is_owners()) {
            let Some(source) = mount.source(path) else { continue };
            let id_map = match id_maps.entry(owner(source)?) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let id_map = available.swapping(*new.key(), self.host);
                    new.insert(id_map)
                }
            };
            match id_map.as_ref().ok().and_then(|id_map| idmapped(source, mount, id_map).ok()) {
                Some(tree) => self.prepared.push((path.to_owned(), tree)),
                None if mount.is_writable() => unmappable = unmappable.or(Some(source.to_owned())),
                None => {}
            }
        }
        Ok(unmappable)
    }

    pub(crate) fn user(&self) -> User<'_> {
        User {
            name: &self.name,
            id: self.inside.user,
            group: self.inside.group,
            started_by_root: self.started_by_root,
            has_roots_id: self.shares_root_id(),
            owner_of: self.owner_of.as_deref(),
        }
    }

    /// The cell's user and group on the host, unless they are the supervisor's.
    pub(crate) fn other_ids(&self) -> Option<(u32, u32)> {
        (self.host.user != rustix::process::geteuid().as_raw()).then_some((self.host.user, self.host.group))
    }

    /// Root may keep its state where pid 1, which lacks root's rights on the host, cannot go.
    pub(crate) fn prepare(&mut self, folder: &Path) -> io::Result<()> {
        if let Some(tree) = self.other_ids().and_then(|_| copy_tree(folder).ok()) {
            sys::confine::restrict_tree(&tree, Mount::Write.attributes(), None)?;
            self.prepared.push((folder.to_owned(), tree));
        }
        Ok(())
    }

    /// Whether the cell has the id that owns the system's files and the kernel's settings.
    pub(crate) fn shares_root_id(&self) -> bool {
        self.started_by_root && owner("/proc/sys".as_ref()).is_ok_and(|root| root.user == self.host.user)
    }

    pub(crate) fn map_into(&self, init: Pid) -> io::Result<()> {
        if !self.inside.drop_groups {
            fs::write(format!("/proc/{init}/setgroups"), "deny")?;
        }
        fs::write(format!("/proc/{init}/uid_map"), format!("{} {} 1", self.inside.user, self.host.user))?;
        fs::write(format!("/proc/{init}/gid_map"), format!("{} {} 1", self.inside.group, self.host.group))
    }
}

fn is_ordinary_name(name: &str) -> bool {
    !matches!(name, "" | "root") && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn owner(path: &Path) -> io::Result<HostIds> {
    fs::metadata(path).map(|file| HostIds { user: file.uid(), group: file.gid() }).at(path)
}

fn idmapped(source: &Path, mount: &Mount, id_map: &File) -> io::Result<OwnedFd> {
    let tree = copy_tree(source)?;
    sys::confine::restrict_tree(&tree, mount.attributes(), Some(id_map.as_fd()))?;
    Ok(tree)
}

/// The ids that exist in the supervisor's own user namespace.
struct AvailableIds {
    users: Vec<Range<u32>>,
    groups: Vec<Range<u32>>,
}

impl AvailableIds {
    fn read() -> io::Result<Self> {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().map(str::parse::<u32>);
            let (first, count) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
            Some(first..first.saturating_add(count))
        };
        let ranges = |path| fs::read_to_string(path).map(|map| map.lines().filter_map(range).collect());
        Ok(Self { users: ranges("/proc/self/uid_map")?, groups: ranges("/proc/self/gid_map")? })
    }

    fn contains(&self, ids: HostIds) -> bool {
        self.users.iter().any(|range| range.contains(&ids.user))
            && self.groups.iter().any(|range| range.contains(&ids.group))
    }

    /// A user namespace in which `a` and `b` have changed places, and every other id is itself.
    fn swapping(&self, a: HostIds, b: HostIds) -> io::Result<File> {
        let holder = sys::process::start_user_namespace()?;
        let namespace = fs::write(format!("/proc/{holder}/uid_map"), swap_map(&self.users, a.user, b.user))
            .and_then(|()| {
                fs::write(format!("/proc/{holder}/gid_map"), swap_map(&self.groups, a.group, b.group))
            })
            .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(holder), WaitOptions::empty()))?;
        namespace
    }
}

fn swap_map(available: &[Range<u32>], a: u32, b: u32) -> String {
    let mut map = String::new();
    for range in available {
        let mut cuts = vec![range.start, range.end];
        cuts.extend([a, b].into_iter().filter(|id| range.contains(id)).flat_map(|id| [id, id + 1]));
        cuts.sort_unstable();
        cuts.dedup();
        for (&first, &end) in cuts.iter().zip(cuts.iter().skip(1)) {
            let target =
                [(a, b), (b, a)].into_iter().find(|&(from, _)| from == first).map_or(first, |(_, to)| to);
            map += &format!("{first} {target} {}\n", end - first);
        }
    }
    map
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ids_change_places_and_the_rest_stay() {
        assert_eq!(swap_map(&[0..1, 1..100], 0, 50), "0 50 1\n1 1 49\n50 0 1\n51 51 49\n");
        assert_eq!(swap_map(&[0..1, 1..3], 0, 0), "0 0 1\n1 1 2\n");
    }
}
