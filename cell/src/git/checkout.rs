//! What `cellgate init` asks of a project's repository.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::{Git, OwnerSettings, Repository, Setting};

/// The repository around a folder, read without running anything that it names.
pub struct Checkout {
    git: Git,
    repository: Repository,
}

impl Checkout {
    /// `None` if there is no repository, or no git on `PATH` that is outside it and no cell's.
    pub fn around(folder: &Path, is_a_cells: impl Fn(&Path) -> bool) -> Option<Self> {
        let repository = Repository::around(folder)?;
        let is_outside = |path: &Path| !path.starts_with(&*repository.work_tree);
        let folders = std::env::split_paths(&std::env::var_os("PATH")?).collect::<Vec<_>>();
        let programs =
            folders.iter().filter(|it| it.is_absolute() && is_outside(it)).map(|it| it.join("git"));
        let programs = programs.filter(|it| it.exists() && !is_a_cells(it));
        let git =
            programs.filter_map(|it| it.canonicalize().ok()).find(|it| it.is_file() && is_outside(it))?;
        Some(Self { git: Git::new(&git), repository })
    }

    /// The name and URL of each remote, with the owner's shorthands written out.
    pub fn remotes(&self) -> io::Result<Vec<(String, String)>> {
        let own = self.git.read_with_includes(vec![self.repository.common_folder().join("config")])?;
        let owners = OwnerSettings::read(&self.git)?;
        let settings: Vec<&Setting> = own.iter().flat_map(|file| &file.settings).collect();
        let shorthands: Vec<&Setting> = (owners.settings().chain(settings.iter().copied()))
            .filter(|it| it.name() == ("url", "insteadof"))
            .filter(|it| it.subsection.as_ref().is_some_and(|base| base.starts_with(b"http")))
            .collect();
        let written_out = |url: &[u8]| {
            let longest =
                shorthands.iter().filter(|it| url.starts_with(it.text())).max_by_key(|it| it.text().len());
            let parts = longest
                .and_then(|it| Some([it.subsection.as_ref()?.as_slice(), url.get(it.text().len()..)?]));
            parts.map_or(url.to_vec(), |parts| parts.concat()).to_str_lossy().into_owned()
        };
        let urls = settings.iter().filter(|it| matches!(it.name(), ("remote", "url" | "pushurl")));
        Ok(urls
            .filter_map(|it| Some((it.subsection.as_ref()?.to_string(), written_out(it.text()))))
            .collect())
    }

    /// The URLs in the text of a `.gitmodules`.
    pub fn submodules(&self, text: &str) -> io::Result<Vec<String>> {
        let settings = self.git.parse(text.as_bytes())?;
        let urls = settings.iter().filter(|it| it.name() == ("submodule", "url"));
        Ok(urls.map(|it| it.text().to_str_lossy().into_owned()).collect())
    }

    /// Those of `files` that are in the index.
    pub fn tracked(&self, files: &[&Path]) -> io::Result<BTreeSet<PathBuf>> {
        self.repository.tracked(&self.git, files)
    }
}
