//! Reads and writes git's settings files, and finds the owner's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use bstr::{BString, ByteSlice, ByteVec};

use super::{Git, output};

/// Git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;
const MAX_FILES: usize = 64;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Setting {
    /// In lower case, as is `key`.
    pub(crate) section: String,
    pub(crate) subsection: Option<BString>,
    pub(crate) key: String,
    /// A key that stands alone means true.
    pub(crate) value: Option<BString>,
}

impl Setting {
    /// From `section.key` or `section.subsection.key`.
    pub(super) fn new(name: impl AsRef<[u8]>, value: Option<&[u8]>) -> Option<Self> {
        let (section, rest) = name.as_ref().split_once_str(".")?;
        let (subsection, key) = rest.rsplit_once_str(".").map_or((None, rest), |(sub, key)| (Some(sub), key));
        let word = |word: &[u8]| {
            let is_word = word.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-');
            is_word.then(|| word.to_str_lossy().to_ascii_lowercase())
        };
        Some(Self {
            section: word(section)?,
            subsection: subsection.map(Into::into),
            key: word(key)?,
            value: value.map(Into::into),
        })
    }

    pub(crate) fn name(&self) -> (&str, &str) {
        (&self.section, &self.key)
    }

    pub(crate) fn text(&self) -> &[u8] {
        self.value.as_ref().map_or(&[], |value| value.as_slice())
    }

    /// Its value as a path, which may be relative.
    pub(crate) fn path(&self) -> PathBuf {
        let path = Path::new(OsStr::from_bytes(self.text()));
        path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path.into())
    }

    /// The file that it includes, under any condition, if it stands in `file`.
    pub(crate) fn included(&self, file: &Path) -> Option<PathBuf> {
        let is_include = matches!(self.name(), ("include" | "includeif", "path")) && !self.text().is_empty();
        is_include.then(|| file.with_file_name("").join(self.path()))
    }
}

/// One settings file, with what it includes still to be looked up by [`Setting::included`].
pub(crate) struct SettingsFile {
    pub(crate) path: PathBuf,
    pub(crate) settings: Vec<Setting>,
}

impl Git {
    pub(crate) fn parse(&self, text: &[u8]) -> io::Result<Vec<Setting>> {
        let listed = output(
            self.command().env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_CONFIG_GLOBAL", "/dev/null").args([
                "config",
                "--file",
                "-",
                "--no-includes",
                "--list",
                "-z",
            ]),
            text,
        )?;
        let setting = |entry: &[u8]| match entry.split_once_str("\n") {
            Some((name, value)) => Setting::new(name, Some(value)),
            None => Setting::new(entry, None),
        };
        Ok(listed.split(|&byte| byte == 0).filter_map(setting).collect())
    }

    /// `tops` and all that they include, under any condition. One that is missing has no settings.
    pub(crate) fn read_with_includes(&self, tops: Vec<PathBuf>) -> io::Result<Vec<SettingsFile>> {
        let (mut files, mut level) = (Vec::<SettingsFile>::new(), tops);
        for _ in 0..=MAX_INCLUDE_DEPTH {
            for path in std::mem::take(&mut level) {
                if files.len() == MAX_FILES {
                    return Err(io::Error::other(format!(
                        "git's settings include more than {MAX_FILES} files"
                    )));
                }
                if files.iter().any(|file| file.path == path) {
                    continue;
                }
                let text = if path.is_file() { fs::read(&path).ok() } else { None };
                let settings = text.map(|text| self.parse(&text)).transpose();
                let settings = crate::error::At::at(settings, &path)?.unwrap_or_default();
                level.extend(settings.iter().filter_map(|setting| setting.included(&path)));
                files.push(SettingsFile { path, settings });
            }
        }
        Ok(files)
    }
}

/// The settings that the owner's git has in every repository.
#[derive(Default)]
pub(crate) struct OwnerSettings {
    /// The system's file, then the owner's, whether or not they exist.
    pub(super) tops: Vec<PathBuf>,
    pub(crate) files: Vec<SettingsFile>,
    /// Those of `GIT_CONFIG_COUNT`.
    pub(super) from_variables: Vec<Setting>,
}

impl OwnerSettings {
    pub(crate) fn read(git: &Git) -> io::Result<Self> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
        let installed =
            git.0.ancestors().nth(2).map(|prefix| prefix.join("etc/gitconfig")).filter(|it| it.exists());
        let system =
            variable("GIT_CONFIG_SYSTEM").map(PathBuf::from).or(installed).unwrap_or("/etc/gitconfig".into());
        let mut tops = Vec::from_iter(variable("GIT_CONFIG_NOSYSTEM").is_none().then_some(system));
        match variable("GIT_CONFIG_GLOBAL") {
            Some(file) => tops.push(std::path::absolute(file)?),
            None => tops.extend(
                in_own_folder("config").into_iter().chain(env::home_dir().map(|it| it.join(".gitconfig"))),
            ),
        }
        let count = variable("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0);
        let from_variables = (0..count).map_while(|number: u16| {
            let [name, value] =
                ["KEY", "VALUE"].map(|part| env::var_os(format!("GIT_CONFIG_{part}_{number}")));
            Setting::new(name?.as_bytes(), Some(value?.as_bytes()))
        });
        Ok(Self {
            files: git.read_with_includes(tops.clone())?,
            tops,
            from_variables: from_variables.collect(),
        })
    }

    pub(crate) fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.files.iter().flat_map(|file| &file.settings).chain(&self.from_variables)
    }
}

/// A file in `~/.config/git`, or wherever XDG puts that.
pub(super) fn in_own_folder(name: &str) -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".config")))?.join("git").join(name))
}

pub(crate) fn to_text<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Vec<u8> {
    let escaped = |text: &[u8]| text.replace("\\", "\\\\").replace("\"", "\\\"");
    let (mut text, mut section) = (Vec::new(), None);
    for setting in settings {
        if section.replace((&setting.section, &setting.subsection)) != section {
            let subsection =
                setting.subsection.as_ref().map(|name| [b" \"", &*escaped(name), b"\""].concat());
            text.extend([b"[", setting.section.as_bytes(), &subsection.unwrap_or_default(), b"]\n"].concat());
        }
        text.push_str(format!("\t{}", setting.key));
        if let Some(value) = &setting.value {
            let needs_quotes =
                value.trim_ascii() != value.as_slice() || value.find_byteset(b"#;\r").is_some();
            let quote: &[u8] = if needs_quotes { b"\"" } else { b"" };
            text.extend(
                [b" = ", quote, &escaped(value).replace("\n", "\\n").replace("\t", "\\t"), quote].concat(),
            );
        }
        text.push(b'\n');
    }
    text
}
