//! What Python runs before a script: the hooks of the installation that it believes itself to be, and the user site.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::survey::{Accept, Doubt, Survey};
use super::{Launch, Names};
use crate::programs::{FileId, taint};

const VENV_SETTINGS: &str = "pyvenv.cfg";

pub(super) fn survey(launch: &Launch<'_>, survey: &mut Survey<'_>) -> Result<(), Doubt> {
    let executable = believed_executable(launch, survey)?;
    // A read-only script is trusted for its own code, so nothing that a cell could ever write may come before it.
    let accept = if launch.has_fixed_script { Accept::Nothing } else { Accept::Untouched };
    if launch.has_fixed_script && taint::could_be_planted(&executable, survey.layout) {
        return Err(Doubt::Written(executable));
    }
    let folder = executable.parent().unwrap_or(&executable);
    let prefix = folder.parent().unwrap_or(folder);
    let name = executable.file_name().unwrap_or_default().to_string_lossy().into_owned();
    survey.guard(folder, &Names::Exactly(name), accept)?;

    let mut has_user_site = !launch.has_option(&['s', 'S', 'I'])
        && (launch.has_option(&['E'])
            || !launch.variables("PYTHONNOUSERSITE").map(is_yes).reduce(|a, b| a && b).unwrap_or(false));
    let mut venv = None;
    for place in [folder, prefix] {
        if survey.layout.is_changeable(place) {
            survey.guard(place, &Names::Where(locates_the_library), accept)?;
        }
        venv =
            venv.or(Some(survey.text(&place.join(VENV_SETTINGS))?).filter(|settings| !settings.is_empty()));
    }
    has_user_site &= venv.is_none_or(|settings| includes_system_site(&settings));

    if !launch.has_fixed_script {
        for site in sites(prefix, survey)? {
            guard_hooks(&site, survey)?;
        }
    }
    for home in launch.homes().iter().filter(|_| has_user_site) {
        // Any module there can stand in for one that the script imports, or only tries to.
        for site in sites(&home.join(".local"), survey)? {
            survey.guard(&site, &Names::Where(|_| true), launch.accept_in_home)?;
        }
    }
    Ok(())
}

/// Python goes by the name that it was started under, which its launcher chose freely.
fn believed_executable(launch: &Launch<'_>, survey: &mut Survey<'_>) -> Result<PathBuf, Doubt> {
    let (name, start) = (Path::new(launch.name), launch.start);
    let mut candidates = vec![name.to_owned()];
    if !launch.name.as_encoded_bytes().contains(&b'/') {
        let mut search_paths = launch.variables("PATH");
        let first = search_paths.next().filter(|first| search_paths.all(|other| other == *first));
        candidates =
            first.into_iter().flat_map(std::env::split_paths).map(|folder| folder.join(name)).collect();
    }
    for candidate in candidates {
        let candidate = without_dots(&start.directory.join(candidate));
        let Some(file) = survey.open(&candidate)?.map(|(_, file)| file.metadata()).transpose()? else {
            continue;
        };
        // One that is not executable now could be made so, and is no more to be passed over than another program.
        let is_passed_over =
            (!file.is_file() || file.mode() & 0o111 == 0) && !survey.layout.is_changeable(&candidate);
        if !is_passed_over {
            let is_itself = FileId::from(&file) == start.executable.id;
            return if is_itself { Ok(candidate) } else { Err(Doubt::Written(candidate)) };
        }
    }
    // It then looks for its library from the working directory.
    Err(Doubt::Written(start.directory.join(name)))
}

/// As Python does it, without looking at the files.
fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, component| {
        if component == Component::ParentDir {
            _ = clean.pop()
        } else {
            clean.push(component)
        }
        clean
    })
}

fn sites(prefix: &Path, survey: &mut Survey<'_>) -> Result<Vec<PathBuf>, Doubt> {
    let is_version = Names::Where(|name| name.starts_with("python") || name.starts_with("pypy"));
    let mut versions = Vec::new();
    for library in ["lib", "lib64"] {
        versions.extend(survey.entries(&prefix.join(library), &is_version)?);
    }
    Ok(versions
        .iter()
        .flat_map(|version| ["site-packages", "dist-packages"].map(|it| version.join(it)))
        .collect())
}

/// Only the hooks, so that installing an ordinary package taints nothing.
fn guard_hooks(site: &Path, survey: &mut Survey<'_>) -> Result<(), Doubt> {
    survey.guard(site, &Names::Where(is_customizer), Accept::Untouched)?;
    for list in survey.guard(site, &Names::Where(|name| name.ends_with(".pth")), Accept::Untouched)? {
        // An editable install adds the project's own folder to those that are searched for a customizer.
        let text = survey.text(&list)?;
        let is_folder =
            |line: &&str| !(line.is_empty() || line.starts_with('#') || line.starts_with("import "));
        for folder in text.lines().map(str::trim_end).filter(is_folder).take(64) {
            survey.guard(&site.join(folder), &Names::Where(is_customizer), Accept::Untouched)?;
        }
    }
    Ok(())
}

fn is_customizer(name: &str) -> bool {
    matches!(name.split('.').next(), Some("sitecustomize" | "usercustomize"))
}

fn locates_the_library(name: &str) -> bool {
    matches!(name, VENV_SETTINGS | "pybuilddir.txt" | "Modules") || name.ends_with("._pth")
}

fn includes_system_site(settings: &str) -> bool {
    let pairs = settings.lines().filter_map(|line| line.split_once('='));
    let mut values = pairs.filter(|(key, _)| key.trim().eq_ignore_ascii_case("include-system-site-packages"));
    values.next_back().is_none_or(|(_, value)| value.trim().eq_ignore_ascii_case("true"))
}

/// Python takes any spelling of zero for no.
fn is_yes(value: &std::ffi::OsStr) -> bool {
    value.as_encoded_bytes().iter().any(|byte| byte.is_ascii_alphanumeric() && *byte != b'0')
}
