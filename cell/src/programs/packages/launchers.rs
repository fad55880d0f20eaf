//! The cell's `npx` and `uvx`: scripts that start a named package from the store, and pass anything else on.

use std::fmt::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_policy_lang::{Package, Registry, shell_string};

use crate::executable::is_executable;
use crate::view::search_path;

const SCRIPT: &str = include_str!("launcher.sh");

/// Gives the folder, which cells with the same packages share.
pub(super) fn write(store: &Path, packages: &[(Package<'_>, PathBuf)]) -> io::Result<PathBuf> {
    let mut scripts = Vec::new();
    for (registry, name) in [(Registry::Npm, "npx"), (Registry::Pypi, "uvx")] {
        let mut own: Vec<_> = packages.iter().filter(|(package, _)| package.registry == registry).collect();
        // A bare name means the one without a version, if the policy has both.
        own.sort_by_key(|(package, _)| package.version.is_some());
        if !own.is_empty() {
            scripts.push((name, script(name, &own)));
        }
    }
    let content: String = scripts.iter().map(|(_, script)| script.as_str()).collect();
    let mut fingerprint = hex::encode(digest(&SHA256, content.as_bytes()));
    fingerprint.truncate(16);
    let folder = store.join(format!("launchers+{fingerprint}"));
    if folder.exists() {
        return Ok(folder);
    }
    let draft = tempfile::tempdir_in(store)?;
    fs::set_permissions(draft.path(), fs::Permissions::from_mode(0o755))?;
    for (name, script) in scripts {
        let mut file =
            fs::File::options().write(true).create_new(true).mode(0o755).open(draft.path().join(name))?;
        io::Write::write_all(&mut file, script.as_bytes())?;
        file.sync_all()?;
    }
    // Another cell may have been quicker.
    fs::rename(draft.path(), &folder).or_else(|cause| if folder.exists() { Ok(()) } else { Err(cause) })?;
    Ok(folder)
}

fn script(name: &str, packages: &[&(Package<'_>, PathBuf)]) -> String {
    let mut cases = String::new();
    for (Package { name, version, .. }, folder) in packages {
        let (commands, tag) = (folder.join("bin"), version.unwrap_or("latest"));
        let usual = shell_string(&usual_command(name, &commands));
        let commands = shell_string(&commands.to_string_lossy());
        _ = writeln!(
            cases,
            "    '{name}' | '{name}@{tag}' | '{name}=={tag}') commands={commands} usual={usual} ;;"
        );
    }
    let real = search_path().into_iter().map(|folder| folder.join(name)).find(|path| is_executable(path));
    let real = real.unwrap_or_else(|| Path::new("/usr/bin").join(name));
    SCRIPT.replacen("@REAL@", &shell_string(&real.to_string_lossy()), 1).replacen("    #@CASES@\n", &cases, 1)
}

/// The package's only program, or else the command that has its name.
fn usual_command(package: &str, commands: &Path) -> String {
    let entries: Vec<_> = fs::read_dir(commands).into_iter().flatten().flatten().collect();
    let program = |entry: &fs::DirEntry| entry.path().canonicalize().ok();
    let only = entries.first().filter(|first| entries.iter().all(|other| program(other) == program(first)));
    let own = package.rsplit('/').next().and_then(|name| name.split('[').next()).unwrap_or(package);
    only.map_or_else(|| own.to_owned(), |entry| entry.file_name().to_string_lossy().into_owned())
}
