//! Finds a container engine's socket among a container's mounts. Whoever has one can start a container that is no cell.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

const NAMES: [&str; 4] = ["containerd", "crio", "docker", "podman"];

/// The socket that `source` is, or holds in one of the usual places.
pub(crate) fn within(source: &Path) -> Option<PathBuf> {
    let own = PathBuf::from(format!("/run/user/{}", rustix::process::getuid().as_raw()));
    let usual =
        ["/run".into(), own].into_iter().chain(std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from));
    let folders: Vec<PathBuf> =
        usual.filter(|folder| folder.starts_with(source)).chain([source.to_owned()]).collect();
    let mut candidates = NAMES.iter().flat_map(|name| {
        let socket = format!("{name}.sock");
        let itself = source.ends_with(&socket).then(|| source.to_owned());
        folders
            .iter()
            .flat_map(move |folder| [folder.join(&socket), folder.join(name).join(&socket)])
            .chain(itself)
    });
    candidates.find(|path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()))
}
