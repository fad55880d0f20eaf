//! The git settings that a cell gets: the owner's, less credentials and the programs of the owner's desk.
//!
//! Conditional includes are kept as they are, so the cell's git decides them as the owner's would, in
//! every repository.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use cellgate_policy_lang::GIT_SIGNER;

use super::config::{SettingsFile, in_own_folder};
use super::{OwnerSettings, Setting, to_text};
use crate::masking::{Format, Masker};
use crate::ssh::CellSsh;

const FOLDER: &str = "/run/cellgate/git";
/// Those that give git an identity.
pub(crate) const PASSED_VARIABLES: &[&str] =
    &["EMAIL", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_NAME", "GIT_COMMITTER_EMAIL", "GIT_COMMITTER_NAME"];

/// Stands in for gpg and ssh-keygen, so that a commit that should be signed fails, and says why.
const NO_SIGNER: &str = "#!/bin/sh
echo 'cellgate: your git settings ask for a signature, and the cell holds no key. With an SSH key, \
the owner can add `[cell] sign_commits = true`. To commit unsigned, add --no-gpg-sign; afterwards you can sign \
outside the cell, with: git rebase --force-rebase --gpg-sign BASE' >&2
exit 1
";
/// Gives git the version that it has already, so that it never stores the masked one.
const CLEAN_FILTER: &str = "git cat-file blob :%f 2>/dev/null || \
    { echo cellgate: %f is masked in this cell, and cannot be committed from it >&2; exit 1; }";

/// A file that the cell sees masked or cannot read, by its path from the top of its work tree.
pub(crate) struct MaskedFile(pub(crate) PathBuf);

impl MaskedFile {
    pub(crate) fn ignore_line(&self) -> Vec<u8> {
        [b"\n", &*self.pattern(), b"\n"].concat()
    }

    pub(crate) fn attribute_line(&self) -> Vec<u8> {
        let quoted = self.pattern().replace("\\", "\\\\").replace("\"", "\\\"");
        [b"\n\"", &*quoted, b"\" filter=cellgate\n"].concat()
    }

    fn pattern(&self) -> Vec<u8> {
        let escaped = |&byte: &u8| match byte {
            b'\n' | b'\r' => vec![b'?'],
            b'\\' | b'*' | b'?' | b'[' | b' ' => vec![b'\\', byte],
            _ => vec![byte],
        };
        [b'/'].into_iter().chain(self.0.as_os_str().as_bytes().iter().flat_map(escaped)).collect()
    }
}

pub(crate) struct CellSettings<'a> {
    masker: &'a Masker,
    ssh: Option<&'a CellSsh<'a>>,
    /// Gives the content of a file that a setting names.
    read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// Read-only, under [`FOLDER`].
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
    /// Those among them that are ignore files, and attributes files.
    pub(crate) ignore_files: Vec<PathBuf>,
    pub(crate) attribute_files: Vec<PathBuf>,
    /// For `~/.gitconfig`, where programs other than git look too.
    pub(crate) text: Vec<u8>,
}

impl<'a> CellSettings<'a> {
    /// It holds [`Self::text`], and takes the place of the system's file, which may name a helper.
    pub(crate) const SYSTEM_FILE: &'static str = "/run/cellgate/git/config";

    pub(crate) fn new(
        owner: &OwnerSettings,
        masker: &'a Masker,
        ssh: Option<&'a CellSsh<'a>>,
        read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
        masks_tracked_files: bool,
    ) -> Self {
        let (files, ignore_files, attribute_files, text) = Default::default();
        let mut cell = Self { masker, ssh, read, files, ignore_files, attribute_files, text };
        let mut settings = Vec::new();
        for (name, default) in [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")] {
            let path = in_own_folder(default).unwrap_or_default();
            let setting = Setting::new(name, Some(path.as_os_str().as_bytes()));
            settings.extend(setting.and_then(|it| cell.with_copy(&it)));
        }
        for top in owner.files.iter().filter(|file| owner.tops.contains(&file.path)) {
            settings.extend(cell.translate(top, &owner.files, 0));
        }
        let from_variables = SettingsFile { path: "/".into(), settings: owner.from_variables.clone() };
        settings.extend(cell.translate(&from_variables, &owner.files, 0));
        settings.extend(for_masked_files(masks_tracked_files));
        cell.text = to_text(&settings);
        cell.files.push((Self::SYSTEM_FILE.into(), cell.text.clone()));
        cell
    }

    /// Makes git say why it cannot sign. A repository's own settings can ask for a signature too.
    pub(crate) fn explain_signing(&mut self) {
        let program = Path::new(FOLDER).join("no-signer");
        let names = ["gpg.program", "gpg.ssh.program", "gpg.x509.program"];
        let settings = names.map(|name| Setting::new(name, Some(program.as_os_str().as_bytes())));
        self.text.extend(to_text(settings.iter().flatten()));
        self.files.extend([(program, NO_SIGNER.into()), (Self::SYSTEM_FILE.into(), self.text.clone())]);
    }

    /// Makes git sign every commit, with the key that cellgate keeps. It stays unable to sign in other formats.
    pub(crate) fn sign_through_cellgate(&mut self) {
        self.explain_signing();
        let program = format!("{FOLDER}/signer");
        let settings = [
            ("gpg.format", "ssh"),
            ("gpg.ssh.program", &program),
            ("user.signingkey", "cellgate"),
            ("commit.gpgsign", "true"),
        ];
        let settings = settings.map(|(name, value)| Setting::new(name, Some(value.as_bytes())));
        self.text.extend(to_text(settings.iter().flatten()));
        self.files
            .extend([(program.into(), GIT_SIGNER.into()), (Self::SYSTEM_FILE.into(), self.text.clone())]);
    }

    /// Makes git use HTTPS for the SSH remotes that begin with one of these hosts and paths.
    pub(crate) fn send_over_https(&mut self, remotes: &[String]) {
        for remote in remotes {
            let (host, path) = remote.split_once('/').unwrap_or((remote, ""));
            let name = format!("url.https://{host}/{path}.insteadof");
            let spellings = [format!("git@{host}:{path}"), format!("ssh://git@{host}/{path}")];
            self.text.extend(to_text(
                spellings.map(|ssh| Setting::new(&name, Some(ssh.as_bytes()))).iter().flatten(),
            ));
            self.files.push((Self::SYSTEM_FILE.into(), self.text.clone()));
        }
    }

    /// The cell's version of a file that a repository's own settings include.
    pub(crate) fn text_of(&mut self, file: &SettingsFile, all: &[SettingsFile]) -> Vec<u8> {
        to_text(&self.translate(file, all, 0))
    }

    fn translate(&mut self, file: &SettingsFile, all: &[SettingsFile], depth: usize) -> Vec<Setting> {
        const MAX_DEPTH: usize = 10;
        const MAX_FILES: usize = 256;
        let mut settings = Vec::new();
        for setting in &file.settings {
            let Some(path) = setting.included(&file.path) else {
                settings.extend(self.passed(setting));
                continue;
            };
            let has_room = depth < MAX_DEPTH && self.files.len() < MAX_FILES;
            let Some(included) = all.iter().find(|file| file.path == path).filter(|_| has_room) else {
                continue;
            };
            let inner = self.translate(included, all, depth + 1);
            match &setting.subsection {
                None => settings.extend(inner),
                Some(condition) => settings.push(Setting {
                    subsection: Some(absolute(condition, &file.path).into()),
                    ..self.naming(setting, to_text(&inner))
                }),
            }
        }
        settings
    }

    fn passed(&mut self, setting: &Setting) -> Option<Setting> {
        match setting.name() {
            ("core", "excludesfile" | "attributesfile")
            | ("commit", "template")
            | ("mailmap", "file")
            | ("gpg", "allowedsignersfile" | "revocationfile") => {
                return self.with_copy(setting);
            }
            // Programs of the owner's desk, and ways to log in.
            ("core", "askpass" | "editor" | "fsmonitor" | "gitproxy" | "pager" | "sshcommand")
            | ("diff", "external" | "tool" | "guitool")
            | ("merge", "tool" | "guitool")
            | ("init", "templatedir")
            | ("gpg", "program" | "defaultkeycommand") => return None,
            ("lfs", _) if setting.subsection.is_some() => return None,
            // A remote that works over HTTPS must stay there, unless cellgate logs in over SSH.
            ("url", _)
                if ssh_host(setting.subsection.as_ref()?).is_some_and(|host| !self.logs_in_to(host)) =>
            {
                return None;
            }
            (
                "add" | "advice" | "alias" | "am" | "apply" | "author" | "blame" | "branch" | "checkout"
                | "clean" | "clone" | "color" | "column" | "commit" | "committer" | "core" | "diff"
                | "extensions" | "feature" | "fetch" | "filter" | "format" | "gc" | "gpg" | "grep" | "i18n"
                | "index" | "init" | "lfs" | "log" | "merge" | "notes" | "pack" | "pretty" | "protocol"
                | "pull" | "push" | "rebase" | "remote" | "rerere" | "revert" | "safe" | "stash" | "status"
                | "submodule" | "tag" | "trailer" | "transfer" | "url" | "user" | "versionsort" | "worktree",
                _,
            ) => {}
            _ => return None,
        }
        let masked = |text: &bstr::BString| {
            self.masker.mask(Format::GitSettings, text).map_or(text.clone(), Into::into)
        };
        let is_identity = matches!(setting.name(), ("user" | "author" | "committer", _) | ("core", _));
        let value = if is_identity { setting.value.clone() } else { setting.value.as_ref().map(masked) };
        Some(Setting { subsection: setting.subsection.as_ref().map(masked), value, ..setting.clone() })
    }

    fn logs_in_to(&self, host: &[u8]) -> bool {
        self.ssh.is_some_and(|ssh| ssh.reaches(&host.to_str_lossy()))
    }

    /// A setting that names one of the owner's files, which the cell does not see, gets a copy of it.
    fn with_copy(&mut self, setting: &Setting) -> Option<Setting> {
        let path = setting.path();
        if path.is_relative() && !setting.text().is_empty() {
            return Some(setting.clone());
        }
        let content = (self.read)(&path).unwrap_or_default();
        let copied = self.naming(setting, self.masker.declared(&content).unwrap_or(content));
        match setting.key.as_str() {
            "excludesfile" => self.ignore_files.push(copied.path()),
            "attributesfile" => self.attribute_files.push(copied.path()),
            _ => {}
        }
        Some(copied)
    }

    fn naming(&mut self, setting: &Setting, content: Vec<u8>) -> Setting {
        let path = format!("{FOLDER}/{}-{}", setting.section, self.files.len());
        self.files.push((path.clone().into(), content));
        Setting { value: Some(path.into()), ..setting.clone() }
    }
}

fn for_masked_files(are_any_tracked: bool) -> impl Iterator<Item = Setting> {
    let filter = [
        ("filter.cellgate.clean", CLEAN_FILTER),
        ("filter.cellgate.smudge", "cat"),
        ("filter.cellgate.required", "true"),
    ];
    // A masked copy has its original's size and time, and another inode.
    let stat = [("core.checkstat", "minimal"), ("core.trustctime", "false")];
    let all = filter.into_iter().chain(stat.into_iter().filter(move |_| are_any_tracked));
    all.filter_map(|(name, value)| Setting::new(name, Some(value.as_bytes())))
}

/// A `gitdir:` condition can start from the home or from its own file, and both lie elsewhere in a cell.
fn absolute(condition: &[u8], file: &Path) -> Vec<u8> {
    let rebased = || {
        let (kind, pattern) =
            condition.split_once_str(":").filter(|(kind, _)| kind.starts_with(b"gitdir"))?;
        let (base, rest) = match pattern.split_once_str("/")? {
            (b"~", rest) => (env::home_dir()?.canonicalize().ok()?, rest),
            (b".", rest) => (file.canonicalize().ok()?.parent()?.to_owned(), rest),
            _ => return None,
        };
        Some([kind, b":", base.join(OsStr::from_bytes(rest)).as_os_str().as_bytes()].concat())
    };
    rebased().unwrap_or(condition.to_vec())
}

/// `None` unless git would reach `url` over SSH.
fn ssh_host(url: &[u8]) -> Option<&[u8]> {
    let rest = match url.split_once_str("://") {
        Some((scheme, rest)) => scheme.contains_str("ssh").then_some(rest)?,
        None => url.contains(&b':').then_some(url)?,
    };
    rest.split(|byte| b":/".contains(byte)).next()?.rsplit_str("@").next()
}
