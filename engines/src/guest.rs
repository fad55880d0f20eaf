//! A cell's CA and placeholders, as the files and variables that a container is given.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cellgate_gateway::GuestConfig;
use cellgate_policy_lang::shell_string;

use crate::error::{Problem, at};

/// Where a container finds the files.
pub(crate) const INSIDE: &str = "/run/cellgate";
pub(crate) const BUNDLE: &str = "ca-bundle.pem";
pub(crate) const KNOWN_HOSTS: &str = "known_hosts";

pub(crate) fn variables(config: &GuestConfig) -> Vec<(String, String)> {
    let trust = config.bundle_variables.iter().map(|name| (name.clone(), format!("{INSIDE}/{BUNDLE}")));
    trust.chain(config.variables.iter().cloned()).collect()
}

/// Writes the certificates, and the variables as a shell script. `folder` may be a pod's to change.
pub(crate) fn write(config: &GuestConfig, folder: &Path) -> Result<(), Problem> {
    let export = |(name, value): (String, String)| format!("export {name}={}\n", shell_string(&value));
    let script: String = variables(config).into_iter().map(export).collect();
    [("ca.pem", &config.ca), (BUNDLE, &config.bundle), (KNOWN_HOSTS, &config.known_hosts), ("env", &script)]
        .into_iter()
        .try_for_each(|(name, text)| write_readable(&folder.join(name), text.as_bytes()))
}

/// The same and the placeholder files, in a new folder that only cellgate can change.
pub(crate) fn write_all(config: &GuestConfig, folder: &Path) -> Result<(), Problem> {
    create_readable(folder)?;
    for (name, content) in &config.home_files {
        let path = folder.join("home").join(name);
        let mut above: Vec<&Path> = path.ancestors().skip(1).take_while(|above| *above != folder).collect();
        above.reverse();
        above.into_iter().try_for_each(create_readable)?;
        write_readable(&path, content)?;
    }
    write(config, folder)
}

fn create_readable(folder: &Path) -> Result<(), Problem> {
    let created = fs::create_dir_all(folder);
    created.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755))).map_err(at(folder))
}

/// Never follows a link that is there already.
pub(crate) fn write_readable(path: &Path, content: &[u8]) -> Result<(), Problem> {
    let write = || {
        // If anything is left there, `create_new` fails.
        fs::remove_file(path).ok();
        let mut file = File::create_new(path)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(content)?;
        io::Result::Ok(())
    };
    write().map_err(at(path))
}
