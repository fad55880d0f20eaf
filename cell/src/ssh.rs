//! What a cell's SSH clients find: cellgate's key for the hosts that it logs in to, and the owner's names for them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cellgate_policy_lang::{Policy, SshSetup};
use globset::Glob;

const SYSTEM_SETTINGS: &str = "/etc/ssh/ssh_config";
const SYSTEM_KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
/// In the home. Libraries read only this one.
pub(crate) const OWN_KNOWN_HOSTS: &str = ".ssh/known_hosts";
const MAX_INCLUDED_FILES: usize = 256;

/// One `Host` block of the owner's settings, less all that does not say where the host is.
#[derive(Default)]
struct Alias {
    patterns: Vec<String>,
    host_name: Option<String>,
    port: Option<u16>,
}

pub(crate) struct CellSsh<'a> {
    setup: &'a SshSetup,
    aliases: Vec<Alias>,
}

impl<'a> CellSsh<'a> {
    pub(crate) fn new(setup: &'a SshSetup, policy: &Policy) -> Self {
        let folder = env::home_dir().unwrap_or_default().join(".ssh");
        let (mut aliases, mut files_left) = (Vec::new(), MAX_INCLUDED_FILES);
        let mut open = |pattern: &str| {
            let is_shown = |path: &PathBuf| !path.ancestors().any(|it| policy.cell().hides(it));
            let files: Vec<_> =
                expand(&folder, pattern).into_iter().filter(is_shown).take(files_left).collect();
            files_left -= files.len();
            files.iter().filter_map(|path| fs::read(path).ok()).collect()
        };
        read(b"Include config", &mut aliases, &mut open);
        aliases.retain(|alias| alias.leads_to(|host| setup.covers(host)));
        Self { setup, aliases }
    }

    /// Whether cellgate logs in to the host that has this name or alias.
    pub(crate) fn reaches(&self, host: &str) -> bool {
        self.setup.covers(host) || self.aliases.iter().flat_map(|alias| &alias.patterns).any(|it| it == host)
    }

    /// They go in the system's files, so that a kept home's own settings stay, and come first.
    pub(crate) fn system_files(&self) -> [(PathBuf, Vec<u8>); 2] {
        let aliases: String = self.aliases.iter().map(Alias::to_text).collect();
        let settings = format!("{aliases}{}Match all\n", self.setup.client_settings());
        [(SYSTEM_SETTINGS, settings), (SYSTEM_KNOWN_HOSTS, self.setup.known_hosts())].map(|(path, text)| {
            (path.into(), [text.into(), public_text(path.as_ref()).unwrap_or_default()].concat())
        })
    }
}

impl Alias {
    fn leads_to(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let host_name = self.host_name.as_deref().unwrap_or("%h");
        self.patterns.iter().any(|pattern| is_wanted(&host_name.replace("%h", pattern)))
    }

    fn to_text(&self) -> String {
        let host_name = self.host_name.iter().map(|name| format!("    HostName {name}\n"));
        let port = self.port.iter().map(|port| format!("    Port {port}\n"));
        format!("Host {}\n{}", self.patterns.join(" "), host_name.chain(port).collect::<String>())
    }
}

/// ssh refuses included settings unless root or its user owns them, and in a cell root's files
/// seem to be nobody's. These copies belong to the cell's user.
pub(crate) fn included_settings() -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    let included =
        fs::read_dir("/etc/ssh/ssh_config.d").into_iter().flatten().flatten().map(|entry| entry.path());
    // Fedora's settings include this one in turn.
    let crypto_policy = Path::new("/etc/crypto-policies/back-ends/openssh.config").to_owned();
    included.chain([crypto_policy]).filter_map(|path| public_text(&path).map(|text| (path, text)))
}

fn public_text(path: &Path) -> Option<Vec<u8>> {
    let is_public = path.metadata().is_ok_and(|file| file.is_file() && file.mode() & libc::S_IROTH != 0);
    is_public.then(|| fs::read(path).ok())?
}

/// `open` gives the texts of the files that one word of an `Include` names.
fn read(text: &[u8], aliases: &mut Vec<Alias>, open: &mut dyn FnMut(&str) -> Vec<Vec<u8>>) {
    let is_plain =
        |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:*?!%".contains(&byte));
    let mut block = None;
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        let words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
        let mut words = words.take_while(|word| !word.starts_with('#'));
        let key = words.next().unwrap_or_default().to_ascii_lowercase();
        match (key.as_str(), block.and_then(|block| aliases.get_mut(block))) {
            ("host", _) => {
                block = Some(aliases.len());
                aliases.push(Alias {
                    patterns: words.filter(is_plain).map(Into::into).collect(),
                    ..Alias::default()
                });
            }
            ("match", _) => block = None,
            ("include", _) => {
                for text in words.flat_map(&mut *open).collect::<Vec<_>>() {
                    read(&text, aliases, open);
                }
            }
            ("hostname", Some(Alias { host_name: slot @ None, .. })) => {
                *slot = words.next().filter(is_plain).map(Into::into)
            }
            ("port", Some(Alias { port: slot @ None, .. })) => {
                *slot = words.next().and_then(|it| it.parse().ok())
            }
            _ => {}
        }
    }
}

/// The files that `pattern` names, in order. Only its last part can have wildcards.
fn expand(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let path =
        pattern.strip_prefix("~/").map_or_else(|| folder.join(pattern), |rest| folder.with_file_name(rest));
    let Some((parent, Ok(glob))) =
        path.parent().zip(path.file_name().map(|it| Glob::new(&it.to_string_lossy())))
    else {
        return Vec::new();
    };
    let (entries, glob) = (fs::read_dir(parent).into_iter().flatten().flatten(), glob.compile_matcher());
    let named = entries.filter(|entry| glob.is_match(entry.file_name())).map(|entry| entry.path());
    let mut files: Vec<_> = named.filter(|path| path.is_file()).collect();
    files.sort();
    files
}

#[cfg(fuzzing)]
pub(crate) fn parse_any(input: &[u8]) {
    let mut aliases = Vec::new();
    read(input, &mut aliases, &mut |_| Vec::new());
    let is_known =
        |line: &str| ["Host ", "    HostName ", "    Port "].iter().any(|key| line.starts_with(key));
    assert!(aliases.iter().all(|alias| alias.to_text().lines().all(is_known)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_where_a_wanted_host_lies_is_taken_from_the_owners_settings() {
        let text = "\u{feff}Host work w\r\n\tHOSTNAME=forge.test # main\r\n  Include more\r\n  Port 2222\r\n  Port 1\r\n\
                    IdentityFile ~/.ssh/id\nHost private\n HostName bank.test\nHost forge.test\nMatch exec x\n Port 9\n";
        let mut aliases = Vec::new();
        read(text.as_bytes(), &mut aliases, &mut |_| {
            vec![b"Host forge\n HostName \"%h.test\"\n ProxyCommand x".into()]
        });
        aliases.retain(|alias| alias.leads_to(|host| host == "forge.test"));

        assert_eq!(
            aliases.iter().map(Alias::to_text).collect::<String>(),
            "Host work w\n    HostName forge.test\n    Port 2222\nHost forge\n    HostName %h.test\nHost forge.test\n"
        );
    }
}
