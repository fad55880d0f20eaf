//! Where cellgate keeps what outlives a run.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use crate::error::{GatewayError, Problem, failed_to};

/// `CELLGATE_HOME`, else `cellgate` in the XDG state directory. It may not exist yet.
pub fn state_dir() -> Result<PathBuf, GatewayError> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let xdg = || variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
    let home = || Some(env::home_dir()?.join(".local/state"));
    let folder = variable("CELLGATE_HOME").or_else(|| Some(xdg().or_else(home)?.join("cellgate")));
    path::absolute(folder.ok_or(Problem::NoStateDirectory)?).map_err(failed_to("find the working directory"))
}

pub(crate) fn create_private(folder: &Path) -> Result<(), GatewayError> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    Ok(created.map_err(|cause| Problem::StateDirectory { path: folder.to_owned(), cause })?)
}
