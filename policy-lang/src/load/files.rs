//! Finds and reads a policy's sources, following `include`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::draft::Draft;
use super::link;
use crate::diagnostic::Mistake;
use crate::source::Location;
use crate::syntax::document::{self, Report, Table};
use crate::syntax::paths;
use crate::{Diagnostics, Policy, Preset, Source};

const MAX_TOTAL_MIB: usize = 8;
const MAX_TOTAL_BYTES: usize = MAX_TOTAL_MIB << 20;
const MAX_SOURCES: usize = 64;

#[derive(Default)]
pub(super) struct Loader {
    report: Report,
    draft: Draft,
    sources: Vec<Arc<Source>>,
    /// Every source begun, by real path or preset name. One that is included twice counts once.
    seen: Vec<PathBuf>,
    repeats: BTreeSet<PathBuf>,
    /// The sources now being read, outermost first, each with its entry in `seen`.
    chain: Vec<(PathBuf, String)>,
    /// Stands in for the file system, and holds the texts that have not been read yet.
    snapshot: Option<BTreeMap<PathBuf, String>>,
    /// Stands in for the working directory.
    project: Option<PathBuf>,
    /// The author has no right to this machine's files, nor to learn which exist.
    is_tenants: bool,
}

impl Loader {
    pub(super) fn of_snapshot(texts: BTreeMap<PathBuf, String>) -> Self {
        Self { snapshot: Some(texts), ..Self::default() }
    }

    pub(super) fn of_tenant(text: &str) -> Self {
        let (mut loader, name) = (Self { is_tenants: true, ..Self::default() }, "(api)");
        let source = Source::working_in(Path::new("/"), "policy".into(), Some(name.into()), text.to_owned());
        loader.add_source(source, name.into(), None);
        loader
    }

    pub(super) fn in_project(self, project: Option<&Path>) -> Self {
        Self { project: project.map(Path::to_owned), ..self }
    }

    fn working_directory(&self) -> &Path {
        self.project.as_deref().unwrap_or(Path::new("."))
    }

    pub(super) fn load(mut self, file: Option<&Path>, presets: &[String]) -> Result<Policy, Diagnostics> {
        if let Some(path) = file {
            self.add_file(path, None);
        }
        for preset in presets {
            self.add_preset(preset.strip_prefix("preset:").unwrap_or(preset), None);
        }
        self.finish()
    }

    /// `from` is the `include` entry that asked for the file.
    fn add_file(&mut self, path: &Path, from: Option<&Location>) {
        if let Some(texts) = &mut self.snapshot {
            // A path with no text is a repeat: it led to a file that had been read already.
            if let Some(text) = std::path::absolute(path).ok().and_then(|path| texts.remove(&path)) {
                self.add_text(path, text, from);
            }
            return;
        }
        if !self.is_new(&identity(path), from) {
            self.repeats.extend(std::path::absolute(path));
            return;
        }
        match read_bounded(path, from.is_some() || self.project.is_some()) {
            Ok(bytes) if bytes.len() > MAX_TOTAL_BYTES => self.fail(too_large(), from),
            Ok(bytes) => match String::from_utf8(bytes) {
                Ok(text) => self.add_text(path, text, from),
                Err(_) => {
                    self.fail(
                        Mistake::new(format!("{} is not UTF-8", path.display()), "save it as UTF-8"),
                        from,
                    );
                }
            },
            Err(error) => {
                let fix = match from {
                    Some(_) => "an include is a path from the including file, or \"preset:NAME\"",
                    None => "name a policy file; `cellgate init` writes one to start from",
                };
                self.fail(Mistake::new(format!("cannot read {}: {error}", path.display()), fix), from);
            }
        }
    }

    pub(super) fn add_text(&mut self, path: &Path, text: String, from: Option<&Location>) {
        let name = path.display().to_string();
        match std::path::absolute(path) {
            Ok(absolute) => self.add_source(
                Source::working_in(self.working_directory(), name, Some(absolute), text),
                identity(path),
                from,
            ),
            Err(error) => {
                self.fail(Mistake::new(format!("cannot locate {name}: {error}"), "give its full path"), from)
            }
        }
    }

    fn add_preset(&mut self, spec: &str, from: Option<&Location>) {
        match Preset::instantiate(spec) {
            Ok((name, text)) if self.is_new(Path::new(&name), from) => {
                let identity = PathBuf::from(&name);
                self.add_source(
                    Source::working_in(self.working_directory(), name, None, text),
                    identity,
                    from,
                );
            }
            Ok(_) => {}
            Err(mistake) => self.fail(mistake, from),
        }
    }

    pub(super) fn add_unfiled(&mut self, name: &str, text: String) {
        self.add_source(Source::new(name.to_owned(), None, text), name.into(), None);
    }

    pub(super) fn finish(self) -> Result<Policy, Diagnostics> {
        let folder = self.working_directory().to_owned();
        let policy = link::link(self.draft, self.sources, &folder, self.report)?;
        Ok(Policy { repeats: self.repeats.into_iter().collect(), ..policy })
    }

    fn add_source(&mut self, source: Arc<Source>, identity: PathBuf, from: Option<&Location>) {
        if self.sources.iter().chain([&source]).map(|one| one.text().len()).sum::<usize>() > MAX_TOTAL_BYTES {
            return self.fail(too_large(), from);
        }
        self.sources.push(source.clone());
        self.seen.push(identity.clone());
        let Some(root) = document::parse(&source, &self.report) else {
            self.draft.is_incomplete = true;
            return;
        };
        let includes = self.draft.read(Table::root(&root, &source, &self.report), &self.report);

        self.chain.push((identity, source.name().to_owned()));
        for (target, place) in &includes {
            self.include(target, place);
        }
        self.chain.pop();
    }

    fn include(&mut self, target: &str, place: &Location) {
        if let Some(preset) = target.strip_prefix("preset:") {
            return self.add_preset(preset, Some(place));
        }
        if self.is_tenants {
            let fix = "put its rules here. Only \"preset:NAME\" can be included";
            return self
                .fail(Mistake::new("a policy that is sent to the API can name no file", fix), Some(place));
        }
        // Relative to the name that the owner typed, so that messages and rule names stay short.
        let beside = Path::new(place.source.name()).with_file_name(target);
        match paths::absolute(target, place.source.directory()) {
            Ok(absolute) if target.starts_with('~') => self.add_file(&absolute, Some(place)),
            Ok(_) => self.add_file(&beside, Some(place)),
            Err(mistake) => self.fail(mistake, Some(place)),
        }
    }

    fn is_new(&mut self, identity: &Path, from: Option<&Location>) -> bool {
        let cycle: Vec<_> =
            self.chain.iter().skip_while(|(open, _)| open != identity).map(|(_, name)| &**name).collect();
        if let Some(first) = cycle.first() {
            let cause = format!("include cycle: {} -> {first}", cycle.join(" -> "));
            self.report.push(Mistake::new(cause, "remove this include").error_near(from));
            return false;
        }
        if self.seen.iter().any(|seen| seen == identity) {
            return false;
        }
        if self.seen.len() >= MAX_SOURCES {
            let cause = format!("a policy can be made of at most {MAX_SOURCES} files and presets");
            self.fail(Mistake::new(cause, "merge some of them"), from);
            return false;
        }
        true
    }

    fn fail(&mut self, mistake: Mistake, from: Option<&Location>) {
        self.draft.is_incomplete = true;
        self.report.push(mistake.error_near(from));
    }
}

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// The owner may pipe a policy in, but a pipe that an include names, or that lies in a project, would hang the load.
fn read_bounded(path: &Path, must_be_regular: bool) -> io::Result<Vec<u8>> {
    if must_be_regular && !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TOTAL_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn too_large() -> Mistake {
    Mistake::new(
        format!("a policy and its includes can be at most {MAX_TOTAL_MIB} MiB"),
        "check that this is a policy file, or cover more hosts with wildcards",
    )
}
