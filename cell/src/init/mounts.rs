//! Builds the planned view of the files, and leaves the host's behind.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags,
};

use super::InitConfig;
use super::covers::{self, Mounter, STAGING};
use crate::error::{At, During};
use crate::sys::confine::{restrict_mount, restrict_tree};
use crate::view::{Mount, OwnFile, Placement, READ_ONLY, WRITABLE, copy_tree};
use crate::{CellError, Step};

/// Mounts that are not attached yet, by where they will go.
pub(super) type Trees = BTreeMap<PathBuf, OwnedFd>;

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Adds to `trees` every part of the host that the layout shares.
pub(super) fn open_host_trees(config: &InitConfig, mut trees: Trees) -> io::Result<Trees> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for (path, mount) in config.layout.mounts().chain([(&*config.copies, &Mount::Write)]) {
        if let Some(source) = mount.source(path)
            && !trees.contains_key(path)
        {
            let tree = copy_tree(source).at(source)?;
            restrict_tree(&tree, mount.attributes(), None).at(source)?;
            trees.insert(path.to_owned(), tree);
        }
    }
    Ok(trees)
}

/// Returns the cell's `/proc`, and what can cover further files.
pub(super) fn build_view(config: &InitConfig, mut trees: Trees) -> Result<(OwnedFd, Mounter), CellError> {
    let layout = &config.layout;
    // The kernel grants these two only while the host's are in view.
    let proc = new_proc(config.nested_sandbox).during(Step::Proc)?;
    trees.insert("/proc".into(), proc.try_clone().during(Step::Proc)?);
    // A container that covers parts of /sys gets none. Few programs miss it.
    trees.extend(new_file_system("sysfs", &[], READ_ONLY).map(|sys| ("/sys".into(), sys)));

    let copies = trees.remove(&config.copies).ok_or(io::ErrorKind::NotFound).during(Step::Mounts)?;
    if config.startable.is_some() {
        restrict_tree(&copies, MountAttrFlags::MOUNT_ATTR_NOEXEC, None).during(Step::Mounts)?;
    }
    let umask = rustix::process::umask(Mode::from_raw_mode(0o022));
    attach_all(config, trees).during(Step::Mounts)?;
    for (link, target) in layout.links() {
        make_link(link, target).at(link).during(Step::Mounts)?;
    }
    place_files(&config.files).during(Step::Files)?;
    let mounter = Mounter::set_up(layout, &config.guards, copies).during(Step::Mounts)?;
    for (path, _) in layout.mounts().filter(|(_, mount)| **mount == Mount::Skeleton) {
        File::open(path).and_then(|top| restrict_mount(top, READ_ONLY)).at(path).during(Step::Mounts)?;
    }
    rustix::process::umask(umask);
    std::env::set_current_dir(layout.start()).at(layout.start()).during(Step::Mounts)?;
    Ok((proc, mounter))
}

/// Read-only, so that no program can write to another's memory through it.
fn new_proc(nested_sandbox: bool) -> io::Result<OwnedFd> {
    let access = if nested_sandbox { WRITABLE } else { READ_ONLY };
    new_file_system("proc", &[], access | MountAttrFlags::MOUNT_ATTR_NOEXEC)
}

fn attach_all(config: &InitConfig, mut trees: Trees) -> io::Result<()> {
    let (layout, size) = (&config.layout, config.limits.scratch);
    for (path, mount) in layout.mounts() {
        let tree = match mount {
            Mount::Skeleton => new_file_system("tmpfs", &[("mode", "0755")], WRITABLE),
            Mount::Scratch if path == layout.home() => new_scratch("0700", size),
            Mount::Scratch => new_scratch("1777", size),
            Mount::Terminals => {
                new_file_system("devpts", &[("ptmxmode", "0666")], MountAttrFlags::MOUNT_ATTR_NOSUID)
            }
            _ => match trees.remove(path) {
                Some(tree) => Ok(tree),
                None => continue,
            },
        };
        let tree = tree?;
        if path == Path::new("/") { become_root(&tree) } else { attach(&tree, path) }.at(path)?;
        // Or a declared program could be made to load what the cell wrote, as a library.
        if config.startable.is_some() && (mount.is_writable() || *mount == Mount::Scratch) {
            restrict_tree(&tree, MountAttrFlags::MOUNT_ATTR_NOEXEC, None).at(path)?;
        }
    }
    DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link))
}

fn new_scratch(mode: &str, size: Option<u64>) -> io::Result<OwnedFd> {
    // Empty files take memory too, about this much each.
    const BYTES_PER_FILE: u64 = 1024;
    let limits = size.map(|bytes| [("size", bytes), ("nr_inodes", bytes / BYTES_PER_FILE)]);
    let limits: Vec<_> = limits.into_iter().flatten().map(|(key, value)| (key, value.to_string())).collect();
    let options: Vec<_> =
        limits.iter().map(|(key, value)| (*key, value.as_str())).chain([("mode", mode)]).collect();
    new_file_system("tmpfs", &options, WRITABLE)
}

fn new_file_system(kind: &str, options: &[(&str, &str)], attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [("source", kind)].iter().chain(options) {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn become_root(tree: &OwnedFd) -> io::Result<()> {
    cover(Path::new("/"), tree)?;
    rustix::process::fchdir(tree)?;
    // This stacks the old root on the new one, from where it can be detached.
    rustix::process::pivot_root(".", ".")?;
    Ok(mount::unmount(".", UnmountFlags::DETACH)?)
}

fn attach(tree: &OwnedFd, path: &Path) -> io::Result<()> {
    let place = make_path(path, FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir())?;
    covers::attach(tree, &place)
}

/// Opens `path`, creating what is missing. It follows no link: a cell may have planted one.
fn make_path(path: &Path, is_directory: bool) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut place = rustix::fs::open("/", flags, Mode::empty())?;
    let mut names = path.components().filter(|part| matches!(part, Component::Normal(_))).peekable();
    while let Some(name) = names.next() {
        let (made, flags) = if is_directory || names.peek().is_some() {
            (rustix::fs::mkdirat(&place, name, Mode::from_raw_mode(0o755)), flags | OFlags::DIRECTORY)
        } else {
            (rustix::fs::mknodat(&place, name, FileType::RegularFile, Mode::RUSR, 0), flags)
        };
        if made != Err(Errno::EXIST) {
            made?;
        }
        place = rustix::fs::openat(&place, name, flags, Mode::empty())?;
    }
    Ok(place)
}

fn make_link(link: &Path, target: &Path) -> io::Result<()> {
    let directory = make_path(link.parent().unwrap_or(link), true)?;
    let name = link.file_name().unwrap_or_default();
    // A kept home has the link from the last run, or what a cell put in its place.
    let _ = rustix::fs::unlinkat(&directory, name, rustix::fs::AtFlags::empty());
    Ok(rustix::fs::symlinkat(target, directory, name)?)
}

fn place_files(files: &[OwnFile]) -> io::Result<()> {
    fs::create_dir(STAGING)?;
    for (number, file) in files.iter().enumerate() {
        if file.placement == Placement::New {
            make_path(file.path.parent().unwrap_or(&file.path), true)?;
            fs::write(&file.path, &file.content).at(&file.path)?;
            if file.content.starts_with(b"#!") {
                fs::set_permissions(&file.path, fs::Permissions::from_mode(0o755))?;
            }
        } else if file.placement == Placement::Over {
            let staged = Path::new(STAGING).join(number.to_string());
            fs::write(&staged, &file.content)?;
            cover_read_only(&file.path, &staged).at(&file.path)?;
        }
    }
    Ok(())
}

fn cover_read_only(path: &Path, with: &Path) -> io::Result<()> {
    let tree = copy_tree(with)?;
    restrict_tree(&tree, READ_ONLY, None)?;
    cover(path, tree)
}

/// A link at `path` is itself covered, so it does not matter where it leads.
fn cover(path: &Path, tree: impl AsFd) -> io::Result<()> {
    Ok(mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
