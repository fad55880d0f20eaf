//! An agent's home for one project. What the owner changes comes in, what the cell changes stays, and nothing
//! goes back. A record beside the home, which no cell sees, tells the two kinds of change apart.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::SHA256;
use cellgate_policy_lang::document;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::folder::Folder;
use super::originals::MAX_FILE_BYTES;
use crate::error::{GatewayError, Problem};
use crate::files;

/// Ends the name of the cell's version of a file that the owner has changed too.
const CELLS_VERSION: &str = ".cell";

pub(super) struct Home {
    path: PathBuf,
    folder: Folder,
    /// What the last start gave, and what this one has so far.
    earlier: Given,
    given: Given,
    /// Keeps two starts in one project apart.
    _lock: File,
}

/// By path in the home.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Given {
    files: BTreeMap<String, GivenFile>,
    settings: BTreeMap<String, Value>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
struct GivenFile {
    /// Changes when the owner's file does.
    stamp: String,
    digest: String,
}

impl Home {
    pub(super) fn open(state: &Path, project: &Path, agent: &str) -> Result<Self, GatewayError> {
        let name = project.file_name().unwrap_or_default().to_string_lossy();
        let name: String =
            name.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).take(40).collect();
        let homes =
            state.join("homes").join(format!("{name}-{}", digest(project.as_os_str().as_encoded_bytes())));
        let path = homes.join(agent);
        files::create_private(&homes)?;
        let lock = File::open(&homes).map_err(unwritable(&homes))?;
        // Where folders cannot be locked, two starts at once give the same files.
        lock.lock().ok();
        // Removing the home is the way to start afresh.
        let earlier =
            if path.exists() { files::read_if_present(&path.with_extension("json"))? } else { None };
        files::create_private(&path)?;
        let folder = Folder::open(&path).map_err(unwritable(&path))?;
        Ok(Self { path, folder, earlier: earlier.unwrap_or_default(), given: Given::default(), _lock: lock })
    }

    /// `content` is asked for only if `stamp` is new.
    pub(super) fn give(
        &mut self,
        to: &Path,
        stamp: String,
        is_executable: bool,
        content: impl FnOnce() -> Result<Vec<u8>, GatewayError>,
    ) -> Result<(), GatewayError> {
        let key = to.to_string_lossy().into_owned();
        let earlier = self.earlier.files.get(&key);
        let file = match earlier.filter(|earlier| earlier.stamp == stamp) {
            Some(same) => same.clone(),
            None => {
                let content = content()?;
                let (new, old) = (digest(&content), earlier.map(|earlier| &earlier.digest));
                let cells = self.digest_at(to);
                let is_cells_own = cells.as_ref().is_some_and(|cells| Some(cells) != old && *cells != new);
                if !is_cells_own || old != Some(&new) {
                    let kept = if is_cells_own { self.folder.set_aside(to, CELLS_VERSION) } else { Ok(()) };
                    let written = kept.and_then(|()| self.folder.write(to, &content, is_executable));
                    written.map_err(unwritable(&self.path.join(to)))?;
                }
                GivenFile { stamp, digest: new }
            }
        };
        self.given.files.insert(key, file);
        Ok(())
    }

    pub(super) fn give_settings(&mut self, to: &Path, owners: Value) -> Result<(), GatewayError> {
        self.merge_settings(to, &owners)?;
        self.given.settings.insert(to.to_string_lossy().into_owned(), owners);
        Ok(())
    }

    /// Takes away what the owner no longer has, unless the cell has changed it. Gives the home's path.
    pub(super) fn close(self) -> Result<PathBuf, GatewayError> {
        for (to, file) in self.earlier.files.iter().filter(|(to, _)| !self.given.files.contains_key(*to)) {
            if self.digest_at(to.as_ref()).as_ref() == Some(&file.digest) {
                self.folder.remove(to.as_ref()).map_err(unwritable(&self.path.join(to)))?;
            }
        }
        for to in self.earlier.settings.keys().filter(|to| !self.given.settings.contains_key(*to)) {
            self.merge_settings(to.as_ref(), &Map::new().into())?;
        }
        if self.given != self.earlier {
            files::write(&self.path.with_extension("json"), &self.given)?;
        }
        Ok(self.path)
    }

    fn merge_settings(&self, to: &Path, owners: &Value) -> Result<(), GatewayError> {
        let read = self.folder.file(to).map(|file| document::read_from(file, to));
        let is_spoiled = matches!(read, Some(Err(_)));
        let cells = read.and_then(Result::ok);
        let earlier = self.earlier.settings.get(&*to.to_string_lossy());
        let merged = cells.as_ref().map_or_else(|| owners.clone(), |cells| merged(earlier, cells, owners));
        let write = || {
            if is_spoiled {
                self.folder.set_aside(to, CELLS_VERSION)?;
            }
            self.folder.write(to, document::render(&merged, to)?.as_bytes(), false)
        };
        if cells.as_ref() == Some(&merged) {
            Ok(())
        } else {
            write().map_err(unwritable(&self.path.join(to)))
        }
    }

    fn digest_at(&self, path: &Path) -> Option<String> {
        let mut content = Vec::new();
        self.folder.file(path)?.take(2 * MAX_FILE_BYTES).read_to_end(&mut content).ok()?;
        Some(digest(&content))
    }
}

/// The cell's version, with what the owner has changed since `earlier`. Where both changed a key, the owner's holds.
fn merged(earlier: Option<&Value>, cells: &Value, owners: &Value) -> Value {
    let (Value::Object(cells), Value::Object(owners)) = (cells, owners) else { return owners.clone() };
    let (mut result, earlier) = (cells.clone(), earlier.and_then(Value::as_object));
    let before = |key: &str| earlier?.get(key);
    for (key, value) in owners.iter().filter(|(key, value)| before(key) != Some(value)) {
        let value = cells.get(key).map_or_else(|| value.clone(), |cells| merged(before(key), cells, value));
        result.insert(key.clone(), value);
    }
    for (key, gone) in earlier.into_iter().flatten().filter(|(key, _)| !owners.contains_key(*key)) {
        // Of a table, only the owner's own entries go.
        let left = result.remove(key).filter(Value::is_object);
        let left = left.map(|cells| merged(Some(gone), &cells, &Map::new().into()));
        result.extend(left.filter(|it| it != &Value::from(Map::new())).map(|left| (key.clone(), left)));
    }
    result.into()
}

pub(super) fn digest(content: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&SHA256, content).as_ref().split_at(12).0)
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> GatewayError + use<> {
    let path = path.to_owned();
    move |cause| Problem::AgentHomeUnwritable { path, cause }.into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_side_keeps_its_changes_and_the_owner_wins_a_tie() {
        let earlier = json!({"theme": "dark", "model": "a", "both": 1, "servers": {"old": {"url": "u"}}});
        let cells =
            json!({"theme": "dark", "model": "b", "both": 2, "servers": {"old": {"url": "u"}, "own": 1}});
        let owners = json!({"theme": "light", "model": "a", "both": 3, "new": true});

        assert_eq!(
            merged(Some(&earlier), &cells, &owners),
            json!({"theme": "light", "model": "b", "both": 3, "new": true, "servers": {"own": 1}})
        );
    }

    #[test]
    fn a_record_in_format_1_still_opens() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/home-1/claude.json");
        let Given { files, settings } = files::read(&path).unwrap();
        assert_eq!(files[".claude/skills/review/SKILL.md"].digest, digest(b"Review.\n"));
        assert_eq!(settings[".claude/settings.json"], json!({"model": "opus"}));
    }
}
