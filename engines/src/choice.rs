//! Which policy a container gets, and who said so.
//!
//! Engines mix an image's variables with the owner's, and Podman does the same with annotations. The
//! runtime is told only the result, so it reads the image where the engine stores it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use cellgate_cell::OciConfig;
use serde_json::Value;

use crate::content_store::ContentStore;
use crate::error::Problem;
use crate::names::{ANNOTATION, VARIABLE, is_plain_name};

/// What is known about a container's image.
enum Image {
    /// Its configuration and manifests. A container made from a directory has none.
    Read(Vec<String>),
    /// It may have set the variable, but this engine passes on no annotation of an image.
    Unread,
    /// It may have set either.
    UnreadWithAnnotations,
}

/// The policy that whoever started the container named: by its path, or by its name in `policies`.
pub(crate) fn named_by_owner(
    config: &mut OciConfig,
    id: &str,
    bundle: &Path,
    policies: &Path,
) -> Result<PathBuf, Problem> {
    let variable = config.process().variable(VARIABLE).map(str::to_owned);
    let choice = match (Image::of(config, id, bundle), config.annotation(ANNOTATION), variable.as_deref()) {
        (Image::Read(documents), ..) if documents.iter().any(|text| names_a_policy(text)) => {
            return Err(Problem::ChosenByImage);
        }
        (_, None, None) => return Err(Problem::NoPolicy),
        (Image::UnreadWithAnnotations, ..) | (Image::Unread, None, _) => return Err(Problem::ImageUnread),
        (Image::Read(_), Some(one), Some(other)) if one != other => return Err(Problem::TwoPolicies),
        (_, Some(choice), _) | (_, None, Some(choice)) => choice,
    };
    match Path::new(choice) {
        path if path.is_absolute() => Ok(path.to_owned()),
        _ if is_plain_name(choice) => Ok(policies.join(format!("{choice}.toml"))),
        _ => Err(Problem::PolicyName(choice.to_owned())),
    }
}

impl Image {
    /// Engines are told apart by paths, which no image has a say in.
    fn of(config: &OciConfig, id: &str, bundle: &Path) -> Self {
        if bundle.ends_with("userdata") || config.annotation("io.container.manager").is_some() {
            return in_podman(id, bundle).map_or(Self::UnreadWithAnnotations, Self::Read);
        }
        let own_folder = Path::new("containers").join(id);
        let mut folders = config.shared().filter_map(|(source, ..)| source.parent());
        folders
            .find(|folder| folder.ends_with(&own_folder))
            .and_then(in_docker)
            .map_or(Self::Unread, Self::Read)
    }
}

/// The bundle is `STORE/DRIVER-containers/ID/userdata`, and an image is `STORE/DRIVER-images/ID`.
fn in_podman(id: &str, bundle: &Path) -> Option<Vec<String>> {
    let containers = bundle.parent()?.parent()?;
    let driver = containers.file_name().and_then(OsStr::to_str)?.strip_suffix("-containers")?;
    let lists = ["containers.json", "volatile-containers.json"].map(|list| read_json(&containers.join(list)));
    let mut entries = lists.iter().flatten().filter_map(Value::as_array).flatten();
    let image = entries.find(|entry| text(entry, "id") == Some(id)).and_then(|entry| text(entry, "image"))?;
    if image.is_empty() {
        return Some(Vec::new());
    }
    let files = fs::read_dir(containers.with_file_name(format!("{driver}-images")).join(image)).ok()?;
    let documents: Option<Vec<String>> = files.map(|file| read_text(&file.ok()?.path())).collect();
    documents.filter(|documents| !documents.is_empty())
}

/// `folder` is `STORE/containers/ID`.
fn in_docker(folder: &Path) -> Option<Vec<String>> {
    let container = read_json(&folder.join("config.v2.json"))?;
    let (root, image) = (folder.parent()?.parent()?, text(&container, "Image")?);
    // Only a container of containerd's image store has this.
    if let Some(manifest) = container.get("ImageManifest").and_then(|manifest| text(manifest, "digest")) {
        return ContentStore::around(root).configurations(image, manifest);
    }
    let images = root.join("image").join(text(&container, "Driver")?).join("imagedb/content");
    Some(vec![read_text(&images.join(image.replace(':', "/")))?])
}

/// The text is searched rather than parsed, since parsers differ over repeated and miscased keys.
fn names_a_policy(json: &str) -> bool {
    let mut parts = json.split("\\u00");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for (digits, rest) in parts.map(|part| part.split_at_checked(2).unwrap_or(("", part))) {
        plain.extend(u8::from_str_radix(digits, 16).map(char::from));
        plain.push_str(rest);
    }
    plain.contains(VARIABLE) || plain.contains(ANNOTATION)
}

fn read_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn text<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object.get(key)?.as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escape_does_not_hide_a_choice() {
        assert!(names_a_policy(r#"{"config":{"Env":["CELLGATE\u005fPOLIC\u0059=wide"]}}"#));
        assert!(names_a_policy(r#"{"annotations":{"\u0063ellgate.policy":"wide"}}"#));
        assert!(!names_a_policy(r#"{"config":{"Env":["PATH=/bin"],"Cmd":["a \u0026\u0026 b \u00"]}}"#));
    }
}
