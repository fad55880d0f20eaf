//! Which of a repository's settings a cell may leave behind. Git has too many that start a program to
//! list them, so this lists those that cannot.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use super::Setting;

/// Whether it starts no program and no fetch, and names no file to take settings or hooks from.
pub(crate) fn is_inert(setting: &Setting) -> bool {
    let value = setting.text();
    match setting.name() {
        (
            "core",
            "repositoryformatversion"
            | "filemode"
            | "bare"
            | "logallrefupdates"
            | "ignorecase"
            | "symlinks"
            | "precomposeunicode"
            | "autocrlf"
            | "eol"
            | "safecrlf"
            | "sparsecheckout"
            | "sparsecheckoutcone"
            | "longpaths"
            | "quotepath"
            | "untrackedcache"
            | "commitgraph"
            | "abbrev",
        )
        | ("user" | "author" | "committer", "name" | "email" | "signingkey")
        | ("extensions", "objectformat" | "worktreeconfig" | "relativeworktrees")
        // Not `promisor` or `partialclonefilter`: git fetches from such a remote unasked, when an object is missing.
        | ("remote", "fetch" | "tagopt" | "prune" | "mirror" | "gh-resolved")
        | ("submodule", "active" | "branch" | "ignore" | "recurse")
        | ("lfs", "repositoryformatversion" | "access" | "locksverify")
        | ("pull" | "merge", "rebase" | "ff" | "conflictstyle")
        | ("push", "default" | "autosetupremote")
        | ("fetch", "prune")
        | ("init", "defaultbranch")
        | ("commit" | "tag", "gpgsign")
        | ("index", "sparse" | "version")
        | ("gc" | "maintenance", "auto")
        | ("maintenance", "strategy")
        | ("rebase", "autostash" | "autosquash" | "updaterefs")
        | ("rerere", "enabled")
        | ("advice" | "color", _) => true,
        ("extensions", "refstorage") => matches!(value, b"files" | b"reftable"),
        // `x::` starts the program `git-remote-x`, and `ext::` any.
        ("remote" | "submodule", "url" | "pushurl") | ("branch", "remote" | "pushremote") => {
            !value.contains_str("::") && !value.starts_with(b"-")
        }
        ("submodule", "update") => !value.starts_with(b"!"),
        // Editors keep notes of their own here. Options can name a merge strategy, which is a program.
        ("branch", key) => key != "mergeoptions",
        _ => false,
    }
}

/// What a cell's harmless change has prepared, and a later cell could complete.
#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Groundwork<'a> {
    AddedRemote(&'a [u8]),
    /// A branch that has lost its remote.
    Unhitched(&'a [u8]),
}

impl<'a> Groundwork<'a> {
    /// In the change from one list of settings to another.
    pub(crate) fn between(before: &'a [Setting], after: &'a [Setting]) -> Vec<Self> {
        let names = |settings: &'a [Setting], section: &str, keys: [&str; 2]| -> BTreeSet<&'a [u8]> {
            let about = settings.iter().filter(|it| it.section == section && keys.contains(&it.key.as_str()));
            about.filter_map(|it| Some(it.subsection.as_ref()?.as_slice())).collect()
        };
        let remotes = [before, after].map(|it| names(it, "remote", ["url", "pushurl"]));
        let branches = [before, after].map(|it| names(it, "branch", ["remote", "pushremote"]));
        let added = remotes[1].difference(&remotes[0]).copied().map(Self::AddedRemote);
        added.chain(branches[0].difference(&branches[1]).copied().map(Self::Unhitched)).collect()
    }
}

/// Whether adding `setting` sends a remote that `known` has somewhere else, or takes a branch off one.
pub(crate) fn redirects(
    setting: &Setting,
    known: &[Setting],
    was_laid: impl Fn(Groundwork<'_>) -> bool,
) -> bool {
    let has = |section: &str, name: Option<&[u8]>, keys: &[&str]| {
        let is_about =
            |it: &&Setting| it.section == section && it.subsection.as_ref().map(|it| it.as_slice()) == name;
        known.iter().filter(is_about).any(|it| keys.contains(&it.key.as_str()))
    };
    // A promisor remote counts even without its URL, which an earlier cell may have removed.
    let is_promisor =
        |name| known.iter().any(|it| it.name() == ("extensions", "partialclone") && Some(it.text()) == name);
    let is_remote = |name| {
        has("remote", name, &["url", "pushurl", "promisor", "partialclonefilter"]) || is_promisor(name)
    };
    let name = setting.subsection.as_ref().map(|name| name.as_slice());
    match setting.name() {
        // Git looks for a remote of that name before it takes an argument for an address.
        ("remote", "url" | "pushurl" | "mirror") => {
            is_remote(name)
                || name.is_some_and(|name| {
                    name.contains(&b':') || name.starts_with(b"/") || name.starts_with(b".")
                })
        }
        ("submodule", "url") => has("submodule", name, &["url"]),
        ("branch", "remote" | "pushremote")
            if is_remote(Some(setting.text())) && !was_laid(Groundwork::AddedRemote(setting.text())) =>
        {
            false
        }
        // It would take the place of the remote that the owner pushes to by default.
        ("branch", "pushremote") => true,
        ("branch", "remote") => {
            has("branch", name, &["remote", "pushremote"])
                || name.is_some_and(|name| was_laid(Groundwork::Unhitched(name)))
                || setting.text().find_byteset(":/").is_some()
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_branch_and_no_promisor_remote_is_pointed_at_a_new_address() {
        let setting = |line: &str| {
            line.split_once('=').and_then(|(name, value)| Setting::new(name, Some(value.as_bytes()))).unwrap()
        };
        let known =
            ["remote.origin.url=https://a.test/a", "remote.a.promisor=true", "extensions.partialClone=b"]
                .map(setting);
        for (line, is_redirect) in [
            ("branch.a.remote=origin", false),
            ("branch.a.remote=fork", false),
            ("branch.a.pushRemote=origin", false),
            ("branch.a.pushRemote=fork", true),
            ("branch.a.remote=https://b.test/b", true),
            ("branch.a.remote=../b", true),
            ("remote.a.url=https://b.test/b", true),
            ("remote.b.url=https://b.test/b", true),
            ("remote.c.url=https://b.test/b", false),
        ] {
            assert_eq!(redirects(&setting(line), &known, |_| false), is_redirect, "{line}");
        }
    }

    #[test]
    fn only_what_starts_no_program_is_inert() {
        let is_kept = |line: &str| {
            let (name, value) = line.split_once('=').unwrap();
            is_inert(&Setting::new(name, Some(value.as_bytes())).unwrap())
        };
        for kept in ["core.bare=false", "remote.a.url=https://a.test/a", "branch.a.b.merge=refs/heads/a.b"] {
            assert!(is_kept(kept), "{kept}");
        }
        for dropped in [
            "core.fsmonitor=x",
            "core.hooksPath=x",
            "include.path=x",
            "alias.st=!x",
            "filter.a.clean=x",
            "remote.a.url=ext::x",
            "remote.a.uploadpack=x",
            "remote.a.promisor=true",
            "remote.a.partialCloneFilter=blob:none",
            "extensions.partialClone=a",
            "submodule.a.update=!x",
            "url.x.insteadOf=y",
            "hook.a.command=x",
        ] {
            assert!(!is_kept(dropped), "{dropped}");
        }
    }
}
