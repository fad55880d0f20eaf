//! The files that a cell has in place of the host's.

use std::collections::BTreeMap;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use bstr::ByteSlice;
use cellgate_policy_lang::SshSetup;
use serde::{Deserialize, Serialize};

use super::User;
use super::{Layout, Mount};
use crate::OWN_ADDRESS;
use crate::error::{At, During};
use crate::raw_path::RawPath;
use crate::ssh::{self, OWN_KNOWN_HOSTS};
use crate::{CellError, Step};

/// No daemon of the host is asked, so every name goes to the cell's own resolver.
const NAME_SERVICES: &str =
    "passwd: files\ngroup: files\nhosts: files dns\nnetworks: files\nprotocols: files\nservices: files\n";

#[derive(Deserialize, Serialize)]
pub(crate) struct OwnFile {
    pub(crate) path: RawPath,
    pub(crate) placement: Placement,
    /// Travels in a frame of its own, since a trust bundle is slow to encode.
    #[serde(skip)]
    pub(crate) content: Vec<u8>,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) enum Placement {
    /// Read-only, over the host's file or link.
    Over,
    /// Read-only, in a skeleton.
    New,
    Home,
    /// In the home, unless a kept one has such a file already.
    HomeDefault,
    /// In the home, after those lines of a kept file that no earlier cell was given.
    HomeKnownHosts,
}

impl OwnFile {
    pub(crate) fn write_if_in_home(&self) -> io::Result<()> {
        let kept = match self.placement {
            Placement::Over | Placement::New => return Ok(()),
            Placement::HomeDefault if self.path.symlink_metadata().is_ok() => return Ok(()),
            Placement::Home | Placement::HomeDefault => Vec::new(),
            Placement::HomeKnownHosts => self.hosts_that_the_cell_added(),
        };
        fs::create_dir_all(self.path.parent().unwrap_or(&self.path)).at(&self.path)?;
        // What an earlier cell left here may be a link or a pipe.
        let _ = fs::remove_file(&self.path);
        let mut file =
            fs::File::options().write(true).create_new(true).mode(0o600).open(&self.path).at(&self.path)?;
        io::Write::write_all(&mut file, &[&*kept, &self.content].concat()).at(&self.path)
    }

    fn hosts_that_the_cell_added(&self) -> Vec<u8> {
        let is_file = self.path.symlink_metadata().is_ok_and(|file| file.is_file());
        let text = is_file.then(|| fs::read(&self.path).ok()).flatten().unwrap_or_default();
        text.lines()
            .filter(|line| !line.ends_with_str(SshSetup::COMMENT))
            .flat_map(|line| [line, b"\n"].concat())
            .collect()
    }
}

pub(crate) fn own_files(
    layout: &mut Layout,
    user: &User<'_>,
    host_name: &str,
    declared: Vec<(PathBuf, Vec<u8>)>,
    in_home: Vec<(PathBuf, Vec<u8>)>,
    git_settings: Option<Vec<u8>>,
    known_hosts: Option<String>,
) -> Result<Vec<OwnFile>, CellError> {
    let mut files = BTreeMap::new();
    let standard = system_files(layout, user, host_name).into_iter().chain(ssh::included_settings());
    for (path, content) in standard.filter(|(path, _)| path.symlink_metadata().is_ok()).chain(declared) {
        if let Some((path, placement)) = place(layout, &path).at(&path).during(Step::Plan)? {
            files.insert(path, (placement, content));
        }
    }
    let home = layout.home();
    files.extend(git_settings.map(|content| (home.join(".gitconfig"), (Placement::HomeDefault, content))));
    // The owner's own file is left alone, where the policy shares it.
    let own = Some(home.join(OWN_KNOWN_HOSTS))
        .filter(|path| !layout.covering(path).0.starts_with(home.join(".ssh")));
    files.extend(own.zip(known_hosts).map(|(path, text)| (path, (Placement::HomeKnownHosts, text.into()))));
    files.extend(in_home.into_iter().map(|(path, content)| (home.join(path), (Placement::Home, content))));
    Ok(files
        .into_iter()
        .map(|(path, (placement, content))| OwnFile { path: path.into(), placement, content })
        .collect())
}

/// Where and how a file goes. One whose directory the cell does not see is left out.
fn place(layout: &mut Layout, path: &Path) -> io::Result<Option<(PathBuf, Placement)>> {
    if path.starts_with("/run/cellgate") {
        return Ok(Some((path.to_owned(), Placement::New)));
    }
    let (Some(Ok(directory)), Some(name)) = (path.parent().map(Path::canonicalize), path.file_name()) else {
        return Ok(None);
    };
    let path = directory.join(name);
    if path.symlink_metadata().is_ok() {
        let is_seen = layout.shows(&path) || layout.links().any(|(link, _)| link == path);
        return Ok(is_seen.then_some((path, Placement::Over)));
    }
    if *layout.covering(&directory).1 == Mount::System {
        layout.make_room_in(&directory)?;
    }
    Ok((layout.covering(&path) == (&directory, &Mount::Skeleton)).then_some((path, Placement::New)))
}

fn system_files(layout: &Layout, user: &User<'_>, host_name: &str) -> [(PathBuf, Vec<u8>); 6] {
    let (name, user, group, home) = (user.name, user.id, user.group, layout.home().display());
    let shell = env::var("SHELL").unwrap_or("/bin/sh".into());
    [
        ("/etc/resolv.conf", format!("nameserver {OWN_ADDRESS}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {host_name}\n")),
        ("/etc/hostname", format!("{host_name}\n")),
        ("/etc/nsswitch.conf", NAME_SERVICES.to_owned()),
        (
            "/etc/passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{name}:x:{user}:{group}::{home}:{shell}\n\
                 nobody:x:65534:65534::/nonexistent:/bin/false\n"
            ),
        ),
        ("/etc/group", format!("root:x:0:\n{name}:x:{group}:\nnogroup:x:65534:\n")),
    ]
    .map(|(path, text)| (path.into(), text.into()))
}
