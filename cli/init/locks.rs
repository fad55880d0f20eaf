//! Which registries a project installs from, by its manifests and lock files.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde_json::Value;

use super::Survey;
use super::draft::Entry;
use super::endpoint::Endpoint;
use super::owner::NamedBy;
use super::project::Project;
use super::remotes::{self, Repository};

/// Each that the project uses, and the file that shows it.
pub(super) type Ecosystems = BTreeMap<Ecosystem, String>;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Ecosystem {
    Npm,
    Pypi,
    Cargo,
    Go,
    Gems,
}

/// The keys under which lock files and manifests say where a package comes from. A home page is not among them.
const KEYS: &[&str] =
    &["git", "index-url", "registry", "remote", "repo", "resolution", "resolved", "source", "tarball", "url"];
/// Tables with such keys that say nothing of where packages come from.
const DESCRIPTIONS: &[&str] = &["author", "authors", "bugs", "funding", "metadata", "repository", "urls"];
const GITHUB_DOWNLOADS: &[&str] = &["codeload.github.com", "github.com", "raw.githubusercontent.com"];

impl Ecosystem {
    fn of(file: &str) -> Option<Self> {
        Some(match file {
            "package.json"
            | "package-lock.json"
            | "npm-shrinkwrap.json"
            | "yarn.lock"
            | "pnpm-lock.yaml"
            | "bun.lock" => Self::Npm,
            "pyproject.toml" | "setup.py" | "Pipfile" | "Pipfile.lock" | "uv.lock" | "poetry.lock"
            | "pdm.lock" | "pylock.toml" => Self::Pypi,
            _ if file.starts_with("requirements") && file.ends_with(".txt") => Self::Pypi,
            "Cargo.toml" | "Cargo.lock" => Self::Cargo,
            "go.mod" => Self::Go,
            "Gemfile.lock" => Self::Gems,
            _ => return None,
        })
    }

    /// Its preset, and the hosts of that.
    fn preset(self) -> Option<(&'static str, &'static [&'static str])> {
        Some(match self {
            Self::Npm => ("npm", &["registry.npmjs.org", "registry.yarnpkg.com"]),
            Self::Pypi => ("pypi", &["pypi.org", "files.pythonhosted.org"]),
            Self::Cargo => ("crates-io", &["crates.io", "index.crates.io", "static.crates.io"]),
            Self::Go => ("go", &["proxy.golang.org", "sum.golang.org"]),
            Self::Gems => return None,
        })
    }

    pub(super) fn is_public(self, endpoint: &Endpoint) -> bool {
        self.preset().is_some_and(|(_, hosts)| hosts.iter().any(|host| endpoint.is(host)))
    }
}

pub(super) fn ecosystems(project: &Project) -> Ecosystems {
    let mut found = Ecosystems::new();
    for (ecosystem, file) in project.files().filter_map(|(file, name)| Some((Ecosystem::of(name)?, file))) {
        found.entry(ecosystem).or_insert_with(|| file.to_owned());
    }
    found
}

pub(super) fn add(survey: &mut Survey<'_>, ecosystems: &Ecosystems) -> io::Result<()> {
    for (ecosystem, sign) in ecosystems {
        if let Some((preset, hosts)) = ecosystem.preset() {
            let why = format!("downloading from {}, for {sign}", hosts.first().unwrap_or(&preset));
            survey.draft.add(Entry { why, presets: vec![preset.to_owned()], ..Entry::default() });
        }
    }
    let (project, mut seen) = (survey.project, BTreeSet::new());
    for (file, name) in project.files() {
        let Some(ecosystem) = Ecosystem::of(name) else { continue };
        for url in sources(project, file, name) {
            let url = url.split(['#', '?']).next().unwrap_or_default();
            if url.starts_with("git+") || url.starts_with("git@") || url.ends_with(".git") {
                let repository =
                    Repository::parse(url.trim_start_matches("git+")).filter(|_| seen.insert(url.to_owned()));
                repository.map_or(Ok(()), |repository| remotes::add_fetch(survey, &repository, file))?;
                continue;
            }
            // Cargo.lock calls crates.io by the address of its old index.
            let endpoint = Endpoint::parse(url)
                .filter(|it| !ecosystem.is_public(it) && it.path != "/rust-lang/crates.io-index");
            if let Some(endpoint) = endpoint.filter(|it| seen.insert(it.to_string())) {
                add_downloads(survey, &endpoint, file)?;
            }
        }
    }
    Ok(())
}

fn add_downloads(survey: &mut Survey<'_>, endpoint: &Endpoint, file: &str) -> io::Result<()> {
    let Survey { owner, draft, .. } = survey;
    let mut entry = Entry { why: format!("downloading from {endpoint}, for {file}"), ..Entry::default() };
    if draft.opens(endpoint) {
        return Ok(());
    } else if GITHUB_DOWNLOADS.iter().any(|host| endpoint.is(host)) {
        entry.presets.push("github-read".into());
    } else {
        let Some(rule) = owner.reach(endpoint, NamedBy::File(file), draft)? else { return Ok(()) };
        entry.rules.push(rule.downloads());
        // Bundler asks this host for the index of rubygems.org.
        let index = Endpoint::typed("index.rubygems.org").filter(|_| endpoint.is("rubygems.org"));
        entry.rules.extend(index.map(|index| super::draft::Rule::new(&index, Vec::new()).downloads()));
    }
    draft.add(entry);
    Ok(())
}

/// The URLs that a file has packages fetched from.
fn sources(project: &Project, file: &str, name: &str) -> Vec<String> {
    let mut found = Vec::new();
    match name {
        "setup.py" | "go.mod" => {}
        "yarn.lock" | "pnpm-lock.yaml" | "Gemfile.lock" | "bun.lock" => {
            let text = project.text(file).unwrap_or_default();
            let is_source =
                |line: &&str| name == "bun.lock" || KEYS.iter().any(|key| line.trim_start().starts_with(key));
            found.extend(text.lines().filter(is_source).flat_map(urls_in));
        }
        _ if name.ends_with(".txt") => {
            let text = project.text(file).unwrap_or_default();
            let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
            found.extend(lines.flat_map(|line| urls_in(line.split(" #").next().unwrap_or(line))));
        }
        _ if name.ends_with(".json") || name == "Pipfile.lock" => {
            project.json(file).iter().for_each(|tree| collect(tree, false, &mut found))
        }
        _ => project
            .text(file)
            .and_then(|text| project.toml(file, &text))
            .iter()
            .for_each(|tree| collect(tree, false, &mut found)),
    }
    found
}

fn collect(tree: &Value, is_source: bool, found: &mut Vec<String>) {
    match tree {
        Value::String(text) if is_source => found.extend(urls_in(text)),
        Value::Array(items) => items.iter().for_each(|item| collect(item, is_source, found)),
        Value::Object(table) => {
            for (key, value) in table.iter().filter(|(key, _)| !DESCRIPTIONS.contains(&key.as_str())) {
                match value.as_str().filter(|_| key == "git") {
                    Some(url) => found.push(format!("git+{url}")),
                    None => {
                        let is_list = key.to_ascii_lowercase().ends_with("dependencies");
                        collect(
                            value,
                            is_list || KEYS.contains(&key.as_str()) || (is_source && value.is_string()),
                            found,
                        );
                    }
                }
            }
        }
        _ => {}
    }
}

/// Also in `NAME@URL` and `--option=URL`.
fn urls_in(line: &str) -> impl Iterator<Item = String> {
    line.split(|it: char| it.is_whitespace() || "\"',{}".contains(it)).filter_map(|word| {
        let (before, rest) = word.split_once("://")?;
        Some(format!("{}://{rest}", before.rsplit(['@', '=']).next()?))
    })
}
