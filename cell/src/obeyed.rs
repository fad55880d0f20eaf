//! The files that the owner's tools obey without asking.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// Files and folders, at any depth, from which an agent, an editor, a shell or a hook runner takes commands.
const NAMES: &[&str] = &[
    // Agents.
    ".agents",
    ".aider.conf.yml",
    ".amazonq",
    ".claude",
    ".claude.json",
    ".codex",
    ".continue",
    ".crush.json",
    ".cursor",
    ".factory",
    ".gemini",
    ".junie",
    ".kilocode",
    ".kiro",
    ".mcp.json",
    ".opencode",
    ".qwen",
    ".roo",
    ".windsurf",
    "opencode.json",
    "opencode.jsonc",
    // Editors.
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".exrc",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".nvim.lua",
    ".nvimrc",
    ".vscode",
    ".zed",
    // Shells.
    ".envrc",
    ".mise.local.toml",
    ".mise.toml",
    "mise.local.toml",
    "mise.toml",
    // Git's hooks.
    ".husky",
    ".lefthook",
    ".lefthook.yml",
    ".pre-commit-config.yaml",
    "lefthook-local.yml",
    "lefthook.yml",
];

/// In a git folder. `commondir` makes git take the others from elsewhere.
pub(crate) const IN_GIT_FOLDER: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];

/// In the owner's home, wherever their links lead.
pub(crate) const IN_HOME: &[&str] = &[
    ".bash_login",
    ".bash_profile",
    ".bashrc",
    ".claude/settings.json",
    ".codex/config.toml",
    ".config/autostart",
    ".config/fish/config.fish",
    ".config/systemd/user",
    ".profile",
    ".ssh/config",
    ".zlogin",
    ".zprofile",
    ".zshenv",
    ".zshrc",
];

/// What git runs from a hooks folder that holds other things too.
pub(crate) const HOOKS: &[&str] = &[
    "applypatch-msg",
    "commit-msg",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-index-change",
    "post-merge",
    "post-receive",
    "post-rewrite",
    "post-update",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "pre-receive",
    "prepare-commit-msg",
    "proc-receive",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
    "update",
];

pub(crate) fn is_obeyed(folder: &Path, name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| match name {
        "hooks" => folder.file_name().is_some_and(holds_hooks),
        // Case-folding file systems exist on Linux too.
        _ => {
            NAMES.iter().any(|obeyed| obeyed.eq_ignore_ascii_case(name)) || name.ends_with(".code-workspace")
        }
    })
}

/// A folder of ordinary files, but for its `hooks`. A link in its place could put those anywhere.
pub(crate) fn holds_hooks(name: &OsStr) -> bool {
    name == ".github" || name == ".clinerules"
}

/// The part of `path` from its obeyed file or folder on, such as `.vscode/tasks.json`.
pub(crate) fn obeyed_part(path: &Path) -> Option<&Path> {
    let folder = |entry: &'_ Path| {
        entry.parent().zip(entry.file_name()).is_some_and(|(above, name)| is_obeyed(above, name))
    };
    path.strip_prefix(path.ancestors().find(|entry| folder(entry))?.parent()?).ok()
}

/// The folder inside an obeyed one that holds whole work trees, which are ordinary files.
pub(crate) fn work_trees_in(top: &Path) -> Option<PathBuf> {
    top.ends_with(".claude").then(|| top.join("worktrees"))
}

/// Packages that a tool installed and can remove. Nobody opens one as a project, or keeps a key in it.
pub(crate) fn holds_packages(name: &OsStr) -> bool {
    matches!(name.to_str(), Some("node_modules" | "site-packages" | "dist-packages" | "bower_components"))
}
