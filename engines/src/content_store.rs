//! Reads an image's configuration from containerd's content store, where Docker keeps images from version 29.
//!
//! A blob is checked against its digest, so it does not matter which of a host's stores it is found in.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, SHA384, SHA512, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::IgnoredAny;

const USUAL_ROOT: &str = "/var/lib/containerd";
const MAX_BLOB: u64 = 16 << 20;
const MAX_MANIFESTS: usize = 1024;

pub(crate) struct ContentStore {
    roots: BTreeSet<PathBuf>,
}

/// An index or a manifest. A repeated key is an error.
#[derive(Deserialize)]
struct Manifest {
    config: Option<Descriptor>,
    manifests: Option<Vec<Descriptor>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    /// The content itself, which containerd may take in place of the blob.
    data: Option<String>,
    #[serde(flatten)]
    others: Others,
}

type Others = std::collections::BTreeMap<String, IgnoredAny>;

impl ContentStore {
    /// Docker's own containerd, the system's, and any other whose snapshots are mounted.
    pub(crate) fn around(docker_root: &Path) -> Self {
        let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
        let mounted = roots_in(&String::from_utf8_lossy(&mounts));
        Self {
            roots: mounted
                .into_iter()
                .chain([docker_root.join("containerd/daemon"), USUAL_ROOT.into()])
                .collect(),
        }
    }

    /// The configuration of `manifest`, and that of each other platform of `image` that was pulled.
    pub(crate) fn configurations(&self, image: &str, manifest: &str) -> Option<Vec<String>> {
        let (mut found, mut pending, mut seen) =
            (Vec::new(), vec![image.to_owned(), manifest.to_owned()], BTreeSet::new());
        while let Some(name) = pending.pop().filter(|_| seen.len() < MAX_MANIFESTS) {
            let is_used = name == manifest;
            if !seen.insert(name.clone()) {
                continue;
            }
            let Some(text) = self.blob(&name) else { if is_used { return None } else { continue } };
            let Manifest { config, manifests, others } = serde_json::from_slice(&text).ok()?;
            let inner = config.iter().chain(manifests.iter().flatten()).map(|descriptor| &descriptor.others);
            if inner.chain([&others]).flat_map(Others::keys).any(|key| could_be_misread(key)) {
                return None;
            }
            let stored = config.as_ref().and_then(|config| self.blob(&config.digest));
            if is_used && stored.is_none() {
                return None;
            }
            let inline = config.and_then(|config| config.data).map(|data| BASE64_STANDARD.decode(data));
            found.extend(stored.into_iter().chain(inline.transpose().ok()?));
            pending.extend(manifests.into_iter().flatten().map(|descriptor| descriptor.digest));
        }
        let texts = found.iter().map(|text| String::from_utf8_lossy(text).into_owned());
        (seen.len() < MAX_MANIFESTS).then(|| texts.collect())
    }

    fn blob(&self, name: &str) -> Option<Vec<u8>> {
        let (kind, sum) = name.split_once(':')?;
        let algorithms = [("sha256", &SHA256), ("sha384", &SHA384), ("sha512", &SHA512)];
        let ((_, algorithm), expected) =
            (algorithms.into_iter().find(|(known, _)| *known == kind)?, hex::decode(sum).ok()?);
        self.roots.iter().find_map(|root| {
            let (path, mut content) =
                (root.join("io.containerd.content.v1.content/blobs").join(kind).join(sum), Vec::new());
            File::open(path).ok()?.take(MAX_BLOB).read_to_end(&mut content).ok()?;
            (digest(algorithm, &content).as_ref() == expected).then_some(content)
        })
    }
}

/// Docker matches keys whatever their case, so it would follow one of these, and this reader would not.
fn could_be_misread(key: &str) -> bool {
    matches!(key.to_uppercase().as_str(), "CONFIG" | "MANIFESTS" | "DIGEST" | "DATA")
}

/// A snapshot is `ROOT/io.containerd.snapshotter.v1.NAME/snapshots/NUMBER`.
fn roots_in(mounts: &str) -> Vec<PathBuf> {
    let paths = mounts.split([' ', ',', '=', ':', '\n']).filter(|word| word.starts_with('/'));
    paths
        .filter_map(|path| {
            Some(path.split_once("/io.containerd.snapshotter.v1.")?.0.replace("\\040", " ").into())
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_is_found_by_its_mounted_snapshots() {
        let line = "1 2 0:3 / /r rw - overlay overlay rw,upperdir=/big\\040disk/io.containerd.snapshotter.v1.overlayfs/snapshots/2/fs\n";
        assert_eq!(roots_in(line), [Path::new("/big disk")]);
    }

    #[test]
    fn every_pulled_platform_is_read_and_an_image_that_is_in_doubt_is_not() {
        let root = tempfile::tempdir().unwrap();
        let blobs = root.path().join("io.containerd.content.v1.content/blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let put = |text: &str| {
            let sum = hex::encode(digest(&SHA256, text.as_bytes()));
            fs::write(blobs.join(&sum), text).unwrap();
            format!("sha256:{sum}")
        };
        let (store, one, two) =
            (ContentStore { roots: [root.path().to_owned()].into() }, put("one"), put("two"));
        let [first, second] =
            [&one, &two].map(|config| put(&format!(r#"{{"config": {{"digest": "{config}"}}}}"#)));
        let listed =
            [&*first, &second, "sha256:00"].map(|name| format!(r#"{{"digest": "{name}"}}"#)).join(",");
        let index = put(&format!(r#"{{"manifests": [{listed}]}}"#));

        assert_eq!(store.configurations(&index, &first).unwrap(), ["one", "two"]);
        let inline = put(&format!(r#"{{"config": {{"digest": "{one}", "data": "dHdv"}}}}"#));
        assert_eq!(store.configurations(&inline, &inline).unwrap(), ["one", "two"]);
        for doubtful in [
            format!(r#"{{"config": {{"digest": "{one}"}}, "Config": {{"digest": "{two}"}}}}"#),
            format!(r#"{{"config": {{"digest": "{one}", "digeſt": "{two}"}}}}"#),
            format!(r#"{{"config": {{"digest": "{two}"}}, "config": {{"digest": "{one}"}}}}"#),
            r#"{"config": {"digest": "sha256:00"}}"#.to_owned(),
        ] {
            assert_eq!(store.configurations(&index, &put(&doubtful)), None, "{doubtful}");
        }
        assert_eq!(store.configurations(&index, "sha256:00"), None);
    }
}
