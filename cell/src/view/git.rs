//! The parts of a git repository that make the owner's git run a program.

use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::git_config::entries;
use super::{Layout, Trail};

const LONGEST_SETTINGS: u64 = 1 << 20;
/// Bounds on what an earlier cell may have left to be searched.
const MOST_FOLDERS: usize = 1024;
const MOST_INCLUDES: usize = 32;
/// It makes git take its settings and hooks from another folder.
const REDIRECTION: &str = "commondir";

#[derive(Default)]
pub(crate) struct GitSettings {
    pub(crate) frozen: Vec<PathBuf>,
    /// Only what exists can be frozen, so these are removed if the cell has made them.
    forbidden: Vec<PathBuf>,
}

impl GitSettings {
    /// Of the repositories at the top of each writable directory and around the working directory.
    pub(crate) fn find(layout: &Layout) -> Self {
        let mut found = Self::default();
        let mut tops: Vec<&Path> = layout.writable_sources().chain(layout.start().ancestors()).collect();
        tops.sort_unstable();
        tops.dedup();
        for top in tops.into_iter().filter(|top| layout.is_writable(top)) {
            let entry = top.join(".git");
            if entry.is_dir() {
                found.add_with_submodules(entry, top);
            } else if entry.is_file() {
                found.frozen.push(entry);
            } else if is_repository(top) {
                found.add_with_submodules(top.to_owned(), top);
            }
        }
        // A link that an earlier cell planted must not get the rest of the host searched or tidied.
        found
            .frozen
            .retain(|path| path.exists() && Trail::of(path).steps.iter().any(|it| layout.is_writable(it)));
        let real = found.forbidden.iter().filter_map(|path| real_once_made(path));
        found.forbidden = real.filter(|path| layout.is_writable(path)).collect();
        found.make_hooks_folders();
        found
    }

    fn add_with_submodules(&mut self, repository: PathBuf, work_tree: &Path) {
        self.add(&repository, work_tree);
        let mut folders = vec![repository.join("modules")];
        for _ in 0..MOST_FOLDERS {
            let Some(folder) = folders.pop() else { break };
            if is_repository(&folder) {
                self.add(&folder, &folder);
                folders.push(folder.join("modules"));
            } else {
                folders.extend(folders_in(&folder));
            }
        }
    }

    fn add(&mut self, repository: &Path, work_tree: &Path) {
        let mut work_tree = work_tree.to_owned();
        let (mut hooks, mut work_trees) = (Vec::new(), Vec::new());
        let mut settings = vec![repository.join("config"), repository.join("config.worktree")];
        for linked in folders_in(&repository.join("worktrees")) {
            self.frozen.extend([REDIRECTION, "gitdir"].map(|name| linked.join(name)));
            work_trees
                .extend(linked.join(read(&linked.join("gitdir")).trim_end()).parent().map(Path::to_owned));
            settings.push(linked.join("config.worktree"));
        }
        let mut includes_left = MOST_INCLUDES;
        while let Some(file) = settings.pop() {
            let text = read(&file);
            for (section, key, value) in entries(&text) {
                match (section.as_str(), key.as_str()) {
                    ("core", "worktree") => work_tree = repository.join(value),
                    ("core", "hookspath") => hooks.push(from_home(value)),
                    ("include" | "includeif", "path") if includes_left > 0 => {
                        includes_left -= 1;
                        settings.push(file.with_file_name(from_home(value)));
                    }
                    _ => {}
                }
            }
            self.keep_as_it_is(file);
        }
        self.keep_as_it_is(repository.join(REDIRECTION));
        for tree in work_trees.iter().chain([&work_tree]) {
            hooks.iter().for_each(|folder| self.keep_as_it_is(tree.join(folder)));
        }
        self.frozen.extend(Some(work_tree.join(".git")).filter(|link| link.is_file()));
        self.frozen.push(repository.join("hooks"));
    }

    fn keep_as_it_is(&mut self, file: PathBuf) {
        if file.symlink_metadata().is_ok() { self.frozen.push(file) } else { self.forbidden.push(file) }
    }

    /// A repository that was made without templates has none, and the cell could make it.
    fn make_hooks_folders(&mut self) {
        let redirections = self.forbidden.iter().filter(|path| path.ends_with(REDIRECTION));
        for hooks in redirections.map(|path| path.with_file_name("hooks")) {
            if fs::create_dir(&hooks).is_ok() {
                let owner = hooks.with_file_name("HEAD").metadata();
                // Only root has made it for another, and only root can hand it over.
                let _ = owner.and_then(|owner| lchown(&hooks, Some(owner.uid()), Some(owner.gid())));
                self.frozen.push(hooks);
            }
        }
    }

    /// For a cell that is empty. Says what it found.
    pub(crate) fn undo_redirections(&self) -> Option<String> {
        // These paths had no link in them, so one that is there now is the cell's, and is not followed.
        let planted = |path: &PathBuf| {
            let link = Trail::of(path).links.into_iter().next().map(|(link, _)| link);
            path.symlink_metadata().is_ok().then(|| link.unwrap_or_else(|| path.clone()))
        };
        let sentences: Vec<String> = (self.forbidden.iter().filter_map(planted))
            .map(|path| {
                let aside = path.with_added_extension("disabled");
                let fate = match fs::rename(&path, &aside) {
                    Ok(()) => format!("it is now {}", aside.display()),
                    Err(cause) => format!("remove it before you run git there ({cause})"),
                };
                format!(
                    "{} appeared while the cell ran, and can make git run any program; {fate}",
                    path.display()
                )
            })
            .collect();
        (!sentences.is_empty()).then(|| sentences.join("; "))
    }
}

/// An earlier cell could have moved `HEAD` or `objects` away, but not the settings.
fn is_repository(folder: &Path) -> bool {
    (folder.join("HEAD").is_file() && folder.join("objects").is_dir())
        || entries(&read(&folder.join("config"))).any(|(_, key, _)| key == "repositoryformatversion")
}

fn real_once_made(path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)))
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_FOLDERS);
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn read(file: &Path) -> String {
    let mut bytes = Vec::new();
    let opened = if file.is_file() { fs::File::open(file) } else { Err(io::ErrorKind::NotFound.into()) };
    opened.and_then(|file| file.take(LONGEST_SETTINGS).read_to_end(&mut bytes)).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn from_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path.into())
}
