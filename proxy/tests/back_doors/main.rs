//! What a new protocol cannot do. Each case is compiled as a module of the proxy itself, so it has all that is
//! visible within the crate. As it stands it must compile. With `--cfg back_door="NAME"` it must fail, with just the
//! errors that its comments give.

#![allow(clippy::indexing_slicing, clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const ROGUE: &str = include_str!("rogue.rs");

/// The libraries that cargo built for the proxy, by the names that it uses for them.
static LIBRARIES: LazyLock<BTreeMap<String, PathBuf>> = LazyLock::new(|| {
    // This very test, so there is nothing to build and cargo only lists what it has.
    let arguments = ["test", "--workspace", "--test", "back_doors", "--no-run", "--message-format=json"];
    let listed = Command::new(env!("CARGO")).args(arguments).current_dir(CRATE).output().unwrap();
    let mut built = Vec::new();
    for artifact in messages(&listed.stdout).filter(|message| message["reason"] == "compiler-artifact") {
        let files = artifact["filenames"].as_array().unwrap().iter().map(|file| file.as_str().unwrap());
        let metadata = files.filter(|file| file.ends_with(".rmeta")).map(PathBuf::from);
        built.extend(metadata.map(|file| (artifact["target"]["name"].as_str().unwrap().to_owned(), file)));
    }
    // A library may be built twice. The proxy's metadata has the hash of the one that it was compiled against.
    let proxy = fs::read(&built.iter().find(|(name, _)| name == "cellgate_proxy").unwrap().1).unwrap();
    let manifest = fs::read_to_string(Path::new(CRATE).join("Cargo.toml")).unwrap().replace('-', "_");
    let is_used = |(name, file): &(String, PathBuf)| {
        let hash = file.file_stem().unwrap().to_str().unwrap().rsplit('-').next().unwrap();
        manifest.lines().any(|line| line.split(['.', ' ']).next() == Some(name))
            && memchr::memmem::find(&proxy, hash.as_bytes()).is_some()
    };
    built.into_iter().filter(is_used).collect()
});

fn messages(output: &[u8]) -> impl Iterator<Item = Value> {
    serde_json::Deserializer::from_slice(output).into_iter().map(Result::unwrap)
}

/// Each error's line and code, with its text.
fn errors(back_door: &str) -> BTreeMap<(u64, String), String> {
    let (folder, source) = (tempfile::tempdir().unwrap(), Path::new(CRATE).join("src"));
    for entry in fs::read_dir(&source).unwrap().map(Result::unwrap) {
        symlink(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    fs::write(folder.path().join("rogue.rs"), ROGUE).unwrap();
    fs::write(
        folder.path().join("root.rs"),
        fs::read_to_string(source.join("lib.rs")).unwrap() + "mod rogue;",
    )
    .unwrap();

    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.args(["root.rs", "--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=json"]);
    rustc.args(["--cap-lints=allow", "--cfg", &format!("back_door=\"{back_door}\"")]);
    rustc.arg(format!("-Ldependency={}", LIBRARIES["tokio"].parent().unwrap().display()));
    rustc.args(LIBRARIES.iter().map(|(name, file)| format!("--extern={name}={}", file.display())));
    let compiled = rustc.current_dir(&folder).output().unwrap();

    let found = messages(&compiled.stderr).filter(|message| message["code"].is_object()).map(|error| {
        let primary = error["spans"].as_array().unwrap().iter().find(|span| span["is_primary"] == true);
        let place = (
            primary.unwrap()["line_start"].as_u64().unwrap(),
            error["code"]["code"].as_str().unwrap().into(),
        );
        (place, error["rendered"].as_str().unwrap().to_owned())
    });
    let found: BTreeMap<_, _> = found.collect();
    assert_eq!(compiled.status.success(), found.is_empty(), "{}", String::from_utf8_lossy(&compiled.stderr));
    found
}

#[track_caller]
fn assert_closed(back_door: &str) {
    let marker = format!("// {back_door}: ");
    let expected: BTreeSet<_> = (1..)
        .zip(ROGUE.lines())
        .filter_map(|(at, line)| Some((at, line.split_once(&marker)?.1.to_owned())))
        .collect();
    let found = errors(back_door);
    assert!(!expected.is_empty() && found.keys().eq(&expected), "expected {expected:?}, got {found:#?}");
}

#[test]
fn the_front_door_compiles() {
    assert_eq!(errors("none"), BTreeMap::new());
}

#[test]
fn a_question_does_not_become_a_permit() {
    assert_closed("question");
}

#[test]
fn no_secret_is_added_without_a_written_clearance() {
    assert_closed("unwritten");
}

#[test]
fn no_secret_is_added_without_all_four_proofs() {
    assert_closed("unbound");
}

#[test]
fn a_clearance_and_a_binding_cannot_be_forged() {
    assert_closed("forged");
}
