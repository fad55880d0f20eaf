//! Code that an interpreter loads unasked, from the home or a virtual environment, before or for a named script.
//!
//! Looking once would not do: the cell can plant a file just after the look, and the file can remove itself. So each
//! place is watched from the script's start, and the script is checked again whenever it connects or starts another.

mod python;
mod survey;
mod tripwire;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use self::survey::{Accept, Doubt, Survey};
use self::tripwire::Tripwire;
use super::Start;
use super::script::Language;
use crate::view::Layout;

/// Made in the cell's home beforehand. Were one to appear while a script runs, nobody could say what it had held.
pub(crate) const HOME_FOLDERS: [&str; 2] = [".local/lib", ".local/share"];

const REMOVE: &str = "remove it, and start the program again";
const REMOVE_OR_ISOLATE: &str = "remove it, or start the script with a read-only `python3 -I`. \
    If it belongs to the script's own virtual environment and you trust it, start the cell again";

/// What is watched for one run of a script.
pub(crate) struct Autoloads {
    tripwire: Option<Tripwire>,
    /// The files that were accepted because they are older than the cell.
    accepted: Vec<(PathBuf, File)>,
    started: SystemTime,
    remedy: &'static str,
}

/// Some names in a folder.
#[derive(Clone)]
enum Names {
    Exactly(String),
    Where(fn(&str) -> bool),
}

/// An interpreter that is about to run a script.
struct Launch<'a> {
    start: &'a Start<'a>,
    /// What it was told that its own name is.
    name: &'a OsStr,
    script: &'a Path,
    has_fixed_script: bool,
    own_home: &'a Path,
    accept_in_home: Accept,
}

impl Autoloads {
    /// Whether this interpreter has any such place.
    pub(super) fn apply_to(interpreter: &Path) -> bool {
        !matches!(family(interpreter), "" | "perl" | "sh" | "bash" | "dash")
    }

    /// Call it before the process has run any code. An error is why it is tainted. `root` is the process's own.
    pub(crate) fn watch(
        start: &Start<'_>,
        name: &OsStr,
        script: &Path,
        root: &Path,
        layout: &Layout,
        started: SystemTime,
    ) -> Result<Self, String> {
        // What a container's home holds at first is its image's work. A kept home's is an earlier cell's.
        let accept_in_home = if layout.root().is_the_hosts() { Accept::Nothing } else { Accept::Untouched };
        let has_fixed_script = !layout.is_changeable(script);
        let launch =
            Launch { start, name, script, has_fixed_script, own_home: layout.home(), accept_in_home };
        let remedy = if launch.is_python() { REMOVE_OR_ISOLATE } else { REMOVE };
        let surveyed = Survey::new(root, layout, started).map_err(Doubt::from).and_then(|mut survey| {
            launch.survey(&mut survey)?;
            Ok(survey.finish(remedy))
        });
        surveyed.map_err(|doubt| match doubt {
            Doubt::Written(path) => explain(&path, remedy),
            Doubt::Unexamined(cause) => format!(
                "cellgate cannot watch the folders that it loads code from: {cause}; make them readable, \
                 or raise the fs.inotify limits"
            ),
        })
    }

    /// Why the script can no longer be trusted.
    pub(crate) fn disturbance(&self) -> Option<String> {
        let touched = self.accepted.iter().find(|(_, file)| survey::was_touched(file, self.started));
        let path = touched.map(|(path, _)| path.as_path()).or_else(|| self.tripwire.as_ref()?.tripped())?;
        Some(explain(path, self.remedy))
    }
}

fn explain(path: &Path, remedy: &str) -> String {
    format!("it loads code by way of {}, which the cell could have written; {remedy}", path.display())
}

fn family(interpreter: &Path) -> &str {
    Language::of_interpreter(interpreter).and(Language::plain_name(interpreter)).unwrap_or_default()
}

impl Launch<'_> {
    fn is_python(&self) -> bool {
        matches!(family(&self.start.executable.path), "python" | "pypy")
    }

    fn survey(&self, survey: &mut Survey<'_>) -> Result<(), Doubt> {
        if self.is_python() {
            return python::survey(self, survey);
        }
        let family = family(&self.start.executable.path);
        let in_home: &[&str] = match family {
            "node" | "nodejs" => &[".node_modules", ".node_libraries"],
            "bun" => &[".node_modules", ".node_libraries", ".bunfig.toml"],
            "ruby" => &[".gem", ".local/share/gem"],
            "zsh" => &[".zshenv"],
            _ => &[],
        };
        // A shell whose name begins with a dash takes itself for a login shell.
        let is_login = self.name.as_bytes().starts_with(b"-");
        let profiles =
            [".profile", ".bash_profile", ".bash_login", ".zprofile", ".zlogin"].iter().filter(|_| is_login);
        let names: Vec<_> = in_home.iter().chain(profiles).collect();
        let homes = self.homes();
        let mut places: Vec<_> = homes
            .iter()
            .flat_map(|home| names.iter().map(|name| (home.join(name), self.accept_in_home)))
            .collect();
        if family == "bun" {
            places.push((self.start.directory.join("bunfig.toml"), Accept::Untouched));
        }
        // A module that is missing is sought in each folder above the script, and the home may be one of them.
        if matches!(family, "node" | "nodejs" | "bun") && self.has_fixed_script {
            places.extend(
                self.script
                    .ancestors()
                    .skip(1)
                    .map(|above| (above.join("node_modules"), self.accept_in_home)),
            );
        }
        for (path, accept) in places {
            let name = Names::Exactly(path.file_name().unwrap_or_default().to_string_lossy().into_owned());
            survey.guard(path.parent().unwrap_or(&path), &name, accept)?;
        }
        Ok(())
    }

    /// Every value, since programs differ on which of two counts.
    fn variables(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        let entries = self.start.environment.iter().map(|entry| entry.as_bytes());
        entries
            .filter_map(move |entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
            .map(OsStr::from_bytes)
    }

    /// The launcher can name any folder. Without one, or with an empty name, some ask the password file.
    fn homes(&self) -> Vec<PathBuf> {
        let mut homes: Vec<_> = self.variables("HOME").map(|home| self.start.directory.join(home)).collect();
        if self.variables("HOME").all(OsStr::is_empty) {
            homes.push(self.own_home.to_owned());
        }
        homes
    }

    /// Among the options before the script.
    fn has_option(&self, letters: &[char]) -> bool {
        let language = Language::of_interpreter(&self.start.executable.path);
        language.is_some_and(|it| it.plain_options.leading(&self.start.arguments).letters.contains(letters))
    }
}

impl Names {
    fn include(&self, name: &str) -> bool {
        match self {
            Self::Exactly(only) => only == name,
            Self::Where(matches) => matches(name),
        }
    }
}
