//! Which of a repository's settings a cell may leave behind. Git has too many that start a program to
//! list them, so this lists those that cannot.

use bstr::ByteSlice;

use super::Setting;

/// Whether it starts no program, and names no file to take settings or hooks from.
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
        | ("extensions", "objectformat" | "worktreeconfig" | "partialclone" | "relativeworktrees")
        | (
            "remote",
            "fetch" | "tagopt" | "prune" | "promisor" | "partialclonefilter" | "mirror" | "gh-resolved",
        )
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

/// Whether it sends a remote that `before` has somewhere else.
pub(crate) fn redirects(setting: &Setting, before: &[Setting]) -> bool {
    let is_address = |setting: &Setting| matches!(setting.name(), ("remote", "url" | "pushurl"));
    is_address(setting)
        && before.iter().any(|known| is_address(known) && known.subsection == setting.subsection)
}

#[cfg(test)]
mod tests {
    use super::*;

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
            "submodule.a.update=!x",
            "url.x.insteadOf=y",
            "hook.a.command=x",
        ] {
            assert!(!is_kept(dropped), "{dropped}");
        }
    }
}
