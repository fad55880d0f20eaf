//! No crate of the workspace has a circle between its top-level modules, and no protocol sees another.

#![allow(clippy::indexing_slicing, clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree};

/// The root file of each crate that is held to it.
const CRATES: &[&str] = &[
    "cell/src/lib.rs",
    "audit/src/lib.rs",
    "certs/src/lib.rs",
    "cli/main.rs",
    "engines/src/lib.rs",
    "gateway/src/lib.rs",
    "pairing/src/lib.rs",
    "policy-lang/src/lib.rs",
    "proxy/src/lib.rs",
    "vault-adapter/src/lib.rs",
];

type Names = Vec<String>;

/// Each path that a crate mentions outside its tests, from the crate's root, with the module that mentions it.
#[derive(Default)]
struct Mentions {
    folder: PathBuf,
    module: Names,
    found: BTreeSet<(Names, Names)>,
    /// What the root imports or exports, by the name that it has there.
    aliases: BTreeMap<String, Names>,
}

impl Mentions {
    fn of(root: &Path) -> Self {
        let mut mentions = Self { folder: root.parent().unwrap().to_owned(), ..Self::default() };
        mentions.visit_file(&parse(root));
        mentions
    }

    fn add(&mut self, path: &[String]) {
        let ups = path.iter().take_while(|name| *name == "super").count();
        let absolute = match path.first().map(String::as_str) {
            Some("crate") => path[1..].to_vec(),
            Some("super") => [&self.module[..self.module.len() - ups], &path[ups..]].concat(),
            _ => return,
        };
        self.found.insert((self.module.clone(), absolute));
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(step) => return self.add_tree(&with(&step.ident), &step.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|item| self.add_tree(prefix, item)),
            UseTree::Glob(_) => return self.add(prefix),
            UseTree::Name(leaf) => (with(&leaf.ident), &leaf.ident),
            UseTree::Rename(leaf) => (with(&leaf.ident), &leaf.rename),
        };
        self.add(&path);
        if self.module.is_empty() {
            let from_root = path.into_iter().skip_while(|name| name == "self" || name == "crate");
            self.aliases.insert(alias.to_string(), from_root.collect());
        }
    }

    /// From each module to what it uses, with the root's re-exports followed.
    fn uses(&self) -> impl Iterator<Item = (&Names, &Names)> {
        let resolved = self
            .found
            .iter()
            .filter_map(|(from, to)| Some((from, self.aliases.get(to.first()?).unwrap_or(to))));
        resolved.filter(|(from, _)| !from.is_empty())
    }

    /// The uses that lie on some circle, or between two.
    fn circles(&self) -> BTreeSet<(String, String)> {
        let top_level = self.uses().map(|(from, to)| (from[0].clone(), to[0].clone()));
        let mut edges: BTreeSet<_> = top_level.filter(|(from, to)| from != to).collect();
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            if edges.extract_if(.., |(from, to)| !used.contains(from) || !users.contains(to)).count() == 0 {
                return edges;
            }
        }
    }
}

impl Visit<'_> for Mentions {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        let is_for_tests = |attribute: &syn::Attribute| {
            attribute.path().is_ident("cfg")
                && attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test")
        };
        if module.attrs.iter().any(is_for_tests) {
            return;
        }
        self.module.push(module.ident.to_string());
        let stem = self.folder.join(self.module.join("/"));
        let file = [stem.with_extension("rs"), stem.join("mod.rs")].into_iter().find(|file| file.exists());
        let items: Vec<Item> =
            module.content.clone().map_or_else(|| parse(&file.unwrap()).items, |(_, items)| items);
        items.iter().for_each(|item| self.visit_item(item));
        self.module.pop();
    }

    fn visit_item_use(&mut self, import: &ItemUse) {
        self.add_tree(&[], &import.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Names>());
        visit::visit_path(self, path);
    }

    /// A macro's arguments are not parsed, so its paths are picked out of their text.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let text = call.tokens.to_string().replace(" :: ", "::");
        for path in text
            .split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter))
            .filter(|word| word.contains("::"))
        {
            self.add(&path.split("::").map(str::to_owned).collect::<Names>());
        }
    }
}

fn parse(file: &Path) -> syn::File {
    syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap()
}

fn in_workspace(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(file)
}

#[test]
fn no_crate_has_a_circle_between_its_top_level_modules() {
    for root in CRATES {
        assert_eq!(Mentions::of(&in_workspace(root)).circles(), BTreeSet::new(), "{root}");
    }
}

#[test]
fn a_circle_is_found_through_a_re_export_and_inside_a_macro() {
    let root = tempfile::NamedTempFile::new().unwrap();
    for (last, count) in [("", 0), ("fn f() { dbg!(super::super::a::A); }", 2)] {
        let text =
            format!("pub use b::B as C; mod a {{ use crate::{{C}}; }} mod b {{ mod inner {{ {last} }} }}");
        fs::write(&root, text).unwrap();
        assert_eq!(Mentions::of(root.path()).circles().len(), count);
    }
}

#[test]
fn a_protocol_sees_only_itself_and_what_all_share() {
    let mentions = Mentions::of(&in_workspace("proxy/src/lib.rs"));
    let of_protocols: Vec<_> =
        mentions.uses().filter(|(from, _)| from.len() > 1 && from[0] == "protocol").collect();
    assert!(!of_protocols.is_empty());
    for (from, to) in of_protocols {
        let is_shared = ["checkpoint", "database", "net", "read", "BoxError"].contains(&to[0].as_str());
        assert!(is_shared || to.starts_with(&from[..2]), "{from:?} uses {to:?}");
    }
}
