//! Mounts over single files and folders, at the start and whenever the supervisor asks.
//!
//! For that, one thread of pid 1 keeps its capabilities. It takes orders from the supervisor alone, and the cell
//! can neither trace it nor reach its descriptors.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{io, thread};

use rustix::fs::{AtFlags, FileType, OFlags, StatxAttributes, StatxFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags};

use crate::channel::Channel;
use crate::error::At;
use crate::sys::confine::restrict_tree;
use crate::tree;
use crate::view::{
    Cover, CoverState, Guard, Guards, LINKED_COPIES, Layout, Mount, READ_ONLY, Substitute, copy_tree,
};

pub(super) const STAGING: &str = "/run/cellgate/.mounts";
const UNREADABLE_FILE: &str = "/run/cellgate/.mounts/file";
const UNREADABLE_FOLDER: &str = "/run/cellgate/.mounts/folder";
/// Holds mounts that must exist in the cell's namespace, and is itself covered.
const BACKSTAGE: &str = "/run/cellgate/.mounts/backstage";

pub(super) struct Mounter {
    copies: OwnedFd,
}

impl Mounter {
    /// `copies` is the detached folder of the private copies.
    pub(super) fn set_up(layout: &Layout, guards: &Guards, copies: OwnedFd) -> io::Result<Self> {
        File::options().write(true).create_new(true).mode(0o000).open(UNREADABLE_FILE)?;
        DirBuilder::new().mode(0o000).create(UNREADABLE_FOLDER)?;
        fs::create_dir(BACKSTAGE)?;
        attach_backstage(&copies, "copies")?;
        anchor(layout, guards)?;
        hide(&open(BACKSTAGE.as_ref())?)?;
        match clone(&copies, LINKED_COPIES.as_ref()) {
            Err(error) if tree::is_absence(&error) => {}
            linked => {
                let place = Path::new("/run").join(LINKED_COPIES);
                fs::create_dir(&place)?;
                attach(&linked?, &open(&place)?)?;
            }
        }
        let mounter = Self { copies };
        for cover in &guards.covers {
            match mounter.mount(cover) {
                // A pipe may have gone since it was seen.
                Err(error) if !cover.is_lasting && tree::is_absence(&error) => {}
                result => result.at(&cover.place)?,
            }
        }
        Ok(mounter)
    }

    /// Call before pid 1 gives up its capabilities, which belong to each thread.
    pub(super) fn serve(self, channel: Channel) -> io::Result<()> {
        let serve = move || {
            while let Ok((covers, _)) = channel.receive::<Vec<Cover>>() {
                let states: io::Result<Vec<CoverState>> =
                    covers.iter().map(|it| self.renew(it).at(&it.place)).collect();
                if channel.send(&states.map_err(|error| error.to_string()), &[]).is_err() {
                    return;
                }
            }
        };
        thread::Builder::new().name("mounter".into()).spawn(serve).map(drop)
    }

    fn renew(&self, cover: &Cover) -> io::Result<CoverState> {
        let renewed = open(&cover.place).and_then(|place| {
            let status = rustix::fs::statx(&place, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
            if status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                return Ok(CoverState::Held);
            }
            // A folder may have taken a file's place, which the copy cannot cover.
            self.mount(cover).or_else(|_| hide(&open(&cover.place)?)).map(|()| CoverState::Mounted)
        });
        let is_out_of_reach =
            |error: &io::Error| tree::is_absence(error) || error.raw_os_error() == Some(libc::EACCES);
        renewed.or_else(|error| if is_out_of_reach(&error) { Ok(CoverState::Missing) } else { Err(error) })
    }

    fn mount(&self, cover: &Cover) -> io::Result<()> {
        let place = open(&cover.place)?;
        let tree = match (&cover.copy, cover.guard) {
            (_, Some(Guard::Hide)) => return hide(&place),
            (Some(Substitute { name, .. }), _) => clone(&self.copies, name.as_ref())?,
            (None, _) => clone(&place, "".as_ref())?,
        };
        if cover.guard.is_some() {
            restrict_tree(&tree, READ_ONLY, None)?;
        }
        let kept = cover.copy.as_ref().and_then(|copy| copy.kept.as_ref());
        let original = kept.and_then(|name| Some((clone(&place, name).ok()?, cover.place.join(name))));
        attach(&tree, &place)?;
        original.map_or(Ok(()), |(original, inner)| attach(&original, &open(&inner)?))
    }
}

/// The kernel refuses to rename or remove a name that anything in the namespace is mounted on. These mounts go on
/// a second view of each folder, since one in the cell's own would also stop renames from one side of it to the other.
fn anchor(layout: &Layout, guards: &Guards) -> io::Result<()> {
    let mut views: Vec<(&Path, PathBuf)> = Vec::new();
    for name in guards.anchors.iter().rev() {
        let (top, mount) = layout.covering(name);
        // Codex covers every view of its folder in /tmp that the mount table lists, and fails on one that is hidden.
        let branch = name.ancestors().find(|above| above.parent() == Some(top));
        let is_folder = |path: &&Path| path.symlink_metadata().is_ok_and(|file| file.is_dir());
        let top = branch.filter(|_| *mount == Mount::Scratch).filter(is_folder).unwrap_or(top);
        if !views.iter().any(|(known, _)| *known == top) {
            views.push((top, attach_backstage(&copy_tree(top)?, &views.len().to_string()).at(top)?));
        }
        for (top, view) in views.iter().filter(|(known, _)| *known == top) {
            open(&view.join(name.strip_prefix(top).unwrap_or(name)))
                .and_then(|place| hide(&place))
                .at(name)?;
        }
    }
    Ok(())
}

fn attach_backstage(tree: &OwnedFd, name: &str) -> io::Result<PathBuf> {
    let path = Path::new(BACKSTAGE).join(name);
    fs::create_dir(&path)?;
    attach(tree, &open(&path)?).map(|()| path)
}

fn hide(place: &OwnedFd) -> io::Result<()> {
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(place)?.st_mode).is_dir();
    let tree = copy_tree(if is_folder { UNREADABLE_FOLDER } else { UNREADABLE_FILE }.as_ref())?;
    restrict_tree(&tree, READ_ONLY, None)?;
    attach(&tree, place)
}

/// A link at `path` is itself opened. One on the way there, which the cell may have planted, is an error.
fn open(path: &Path) -> io::Result<OwnedFd> {
    tree::open(path, OFlags::PATH | OFlags::NOFOLLOW)
}

fn clone(folder: impl AsFd, name: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(rustix::mount::open_tree(folder, name, flags)?)
}

pub(super) fn attach(tree: &OwnedFd, place: &OwnedFd) -> io::Result<()> {
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", place, "", by_descriptor)?)
}
