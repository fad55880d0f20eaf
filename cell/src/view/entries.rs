//! Entries of `[cell]` that name something on this host on which they could not have their effect.

use std::fs::FileType;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::Policy;
use rustix::fs::StatVfsMountFlags;

use super::{Layout, Mount, Shared};
use crate::CellError;

/// Fails for the first such entry. One that this host lacks is passed over.
pub fn check_entries(policy: &Policy) -> Result<(), CellError> {
    let settings = policy.cell();
    let refuse = |key, path: &Path, why: Option<String>| {
        why.map_or(Ok(()), |why| Err(CellError::Ineffective { key, path: path.to_owned(), why }))
    };
    let real =
        |paths: &[PathBuf]| paths.iter().filter_map(|path| path.canonicalize().ok()).collect::<Vec<_>>();
    let shared = Shared::of(settings)?;
    let (read, write) = (real(&shared.read), real(&shared.write));

    for path in &read {
        refuse("read", path, special(path))?;
        let also_written = "the cell can write there all the same, since `write` has it too, by default if it is the \
            working directory; set `write` to other paths, or to []";
        refuse("read", path, write.contains(path).then(|| also_written.into()))?;
    }
    let working_directory = settings.default_write().and_then(|path| path.canonicalize().ok());
    for path in write.iter().filter(|path| Some(*path) != working_directory.as_ref()) {
        refuse("write", path, special(path).or_else(|| read_only(path)))?;
    }
    if let Some(home) = settings.home().filter(|home| home.exists()) {
        let no_folder = (!home.is_dir()).then(|| "it is not a folder; name a folder".into());
        refuse("home", home, no_folder.or_else(|| read_only(home)))?;
    }

    let system = Layout::system();
    let shared: Vec<&Path> = read.iter().chain(&write).map(PathBuf::as_path).chain(settings.home()).collect();
    for base in settings.hidden_bases() {
        let Ok(real) = base.canonicalize() else { continue };
        // Sharing a system directory again changes nothing.
        let mut searched = shared.iter().filter(|top| system.covering(top) != (top, &Mount::System));
        let is_searched = searched.any(|top| real.starts_with(top) || top.starts_with(&real));
        let why = "it lies in the system's directories, which `hide` does not reach; take away the cell's right to \
            read it with `chmod`, or list the folder that holds it in `read`";
        refuse(
            "hide",
            &base,
            (*system.covering(&real).1 == Mount::System && !is_searched).then(|| why.into()),
        )?;
    }
    Ok(())
}

fn special(path: &Path) -> Option<String> {
    let is_device = |kind: FileType| kind.is_char_device() || kind.is_block_device();
    let kind = path.metadata().ok()?.file_type();
    let holds_devices = kind.is_dir() && path.starts_with("/dev") && path != "/dev" && {
        path.read_dir().ok()?.flatten().any(|entry| entry.file_type().is_ok_and(is_device))
    };
    Some(if is_device(kind) || holds_devices {
        "a cell can open no device that `devices` does not list; move the entry there".into()
    } else if kind.is_socket() || kind.is_fifo() {
        "a cell cannot reach the host's Unix sockets and named pipes; remove the entry, and serve it on a port \
         with a rule for host.cellgate.internal"
            .into()
    } else {
        return None;
    })
}

fn read_only(path: &Path) -> Option<String> {
    let is_read_only = rustix::fs::statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY);
    is_read_only.then(|| {
        "its file system is mounted read-only; name another path, or move the entry to `read`".into()
    })
}
