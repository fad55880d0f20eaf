//! What an agent's preset says besides its rules: which of the owner's files make the agent theirs, and how it
//! is shown a sign-in. The data is in `presets/agents/`.

mod servers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

pub use self::servers::{RemoteServer, Servers};
use crate::syntax::paths;
use crate::{Program, Selector};

macro_rules! agent {
    ($name:literal, $preset:literal) => {
        Agent {
            name: $name,
            preset: $preset,
            habits: LazyLock::new(|| parse(include_str!(concat!("../../presets/agents/", $name, ".toml")))),
        }
    };
}

static AGENTS: [Agent; 4] = [
    agent!("claude", "claude-code"),
    agent!("codex", "codex"),
    agent!("gemini", "gemini-cli"),
    agent!("opencode", "opencode"),
];

/// An agent that `cellgate run` knows by name.
#[derive(Debug)]
pub struct Agent {
    /// Its command.
    pub name: &'static str,
    /// The preset with its rules.
    pub preset: &'static str,
    habits: LazyLock<Habits>,
}

/// One file of `presets/agents/`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Habits {
    /// What to do when none of `sign_ins` is there.
    pub how_to_sign_in: String,
    /// `HOST`, or `HOST/START-OF-PATH`.
    expected_denials: Vec<String>,
    /// Set in the cell.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// The file that it reads before every conversation.
    pub instructions: Instructions,
    /// What is copied as it is, but for credentials.
    pub copies: Vec<Copies>,
    /// What is copied key by key.
    pub settings: Vec<Settings>,
    /// Its ways to sign in.
    pub sign_ins: Vec<SignInHabits>,
}

/// A path among the owner's files, as a `field:` secret writes it.
#[derive(Debug, Deserialize)]
pub struct OwnersPath(String);

/// The owner's standing instructions.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instructions {
    /// The first that exists counts.
    pub from: Vec<OwnersPath>,
    /// In the cell's home.
    pub to: PathBuf,
}

/// Some entries of one folder.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Copies {
    /// The folder.
    pub from: OwnersPath,
    /// In the cell's home.
    pub to: PathBuf,
    /// Paths in it, or `*.EXTENSION`. `{project}` is the project's path, with dashes for its punctuation.
    pub entries: Vec<String>,
}

/// A JSON or TOML file. Places in it are JSON pointers.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The owner's.
    pub from: OwnersPath,
    /// In the cell's home.
    pub to: PathBuf,
    /// What stays outside.
    #[serde(default)]
    pub drop: Vec<String>,
    /// A table by folder. Only this project and the folders above it come along.
    pub projects: Option<String>,
    /// Lists of the last characters of keys, which become those of their placeholders.
    #[serde(default)]
    pub key_endings: Vec<String>,
    /// What is so in every cell.
    #[serde(default)]
    pub set: BTreeMap<String, Value>,
    /// Its MCP servers.
    pub servers: Option<Servers>,
}

/// What the agent needs when the cell has the placeholder of one secret.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignInHabits {
    /// The secret's name.
    pub secret: String,
    /// What the owner would call it.
    pub title: String,
    /// Set in the cell.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// The owner's sign-in file, which the next two read.
    pub from: Option<OwnersPath>,
    /// Variables that are set to the text at a pointer.
    #[serde(default)]
    pub variables_from: BTreeMap<String, String>,
    /// Written at each start.
    pub file: Option<SignInFile>,
    /// If there is no other sign-in to choose: by settings file, what to set. `{ending}` is the placeholder's.
    #[serde(default)]
    pub if_alone: BTreeMap<PathBuf, BTreeMap<String, Value>>,
}

/// A sign-in file with no credential in it.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignInFile {
    /// In the cell's home.
    pub to: PathBuf,
    /// What comes along from the owner's.
    #[serde(default)]
    pub keep: Vec<String>,
    /// JWTs whose claims come along, and whose signatures do not.
    #[serde(default)]
    pub unsigned: Vec<String>,
    /// The rest. `{placeholder}` is the secret's.
    pub set: BTreeMap<String, Value>,
}

impl Agent {
    /// Every agent.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        AGENTS.iter()
    }

    /// The agent that this command starts, by the name of its file.
    pub fn started_by(program: &Path) -> Option<&'static Self> {
        Self::all().find(|agent| program.file_name().is_some_and(|name| name == agent.name))
    }

    /// What its preset says besides its rules.
    pub fn habits(&self) -> &Habits {
        &self.habits
    }

    /// A refusal of a whole host has no path. It is expected only of the agent, and of a git that it starts itself.
    pub(crate) fn expects_denial(&self, program: &Program, host: &str, path: Option<&str>) -> bool {
        let is_agent = |selector: &Selector| selector.as_str() == self.name;
        let is_git =
            |path: &Path| path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"git"));
        let above_git = program.launchers.iter().find(|launcher| !is_git(launcher));
        let is_own_git = is_git(&program.path) && above_git.is_some_and(|it| it.ends_with(self.name));
        let is_own =
            program.matched.iter().any(is_agent) || (is_own_git && program.descends.iter().any(is_agent));
        let mut starts = self.habits.expected_denials.iter().filter_map(|entry| entry.strip_prefix(host));
        let covers = |start: &str| start.starts_with('/') && path.is_none_or(|path| path.starts_with(start));
        is_own && starts.any(|start| start.is_empty() || covers(start))
    }
}

impl OwnersPath {
    /// `None` for an owner with no home.
    pub fn locate(&self) -> Option<PathBuf> {
        paths::movable(&self.0, Path::new("/")).ok()
    }
}

#[expect(clippy::expect_used, reason = "the text is built in, and a test reads each")]
fn parse(text: &str) -> Habits {
    toml::from_str(text).expect("a valid agent")
}
