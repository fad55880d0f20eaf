//! The policy as it grows, and its text. Whatever was read becomes a quoted string or an escaped comment.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_policy_lang::{Host, Policy, printable, toml_list, toml_string};

use super::endpoint::Endpoint;

/// Each is checked against all before it, and the owner has to be able to read the list.
const MAX_ENTRIES: usize = 100;

const HEADING: &str = "\
# What a cell may reach in this project. Everything else is denied.
#
#   cellgate allow HOST             lifts a denial
#   cellgate policy check FILE      finds mistakes in this file
#   cellgate policy presets NAME    shows what a preset allows
version = 1
";
const ENDING: &str = "
# `cellgate policy test FILE` runs cases like this one.
[[test]]
program = \"curl\"
request = \"POST https://unlisted.example/upload\"
expect = \"deny\"
";

pub(super) struct Draft {
    file: PathBuf,
    entries: Vec<Entry>,
    notes: Vec<String>,
}

/// One thing that the project needs.
#[derive(Default)]
pub(super) struct Entry {
    /// What it allows and why, in a line that names each host and secret.
    pub(super) why: String,
    pub(super) presets: Vec<String>,
    pub(super) secret: Option<Secret>,
    pub(super) rules: Vec<Rule>,
    /// The start of a remote's URL, and what git is to use in its place.
    pub(super) rewrite: Option<(String, String)>,
    pub(super) ca_file: Option<String>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Secret {
    pub(super) name: String,
    pub(super) from: String,
    /// Where it is kept, in words.
    pub(super) title: String,
    /// Its other keys, as lines of TOML.
    pub(super) keys: String,
    /// The value to put in the embedded store, if no source can read it where it is.
    pub(super) copy: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Rule {
    pub(super) programs: Vec<String>,
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) is_plain: bool,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) methods: &'static [&'static str],
    pub(super) paths: Vec<String>,
    pub(super) secret: Option<(String, Slot)>,
    pub(super) upload_limit: Option<&'static str>,
}

/// Displays as a value of `inject`.
#[derive(Clone, PartialEq)]
pub(super) enum Slot {
    Bearer,
    Header { name: String, prefix: String },
    Basic(String),
    BasicUser,
    Query(String),
}

impl Draft {
    pub(super) fn new(file: &Path) -> Self {
        Self { file: file.to_owned(), entries: Vec::new(), notes: Vec::new() }
    }

    /// An entry with which the policy would not load is left out, with a note.
    pub(super) fn add(&mut self, entry: Entry) {
        let is_rival = |new: &Secret| self.secrets().any(|old| old.name == new.name && old != new);
        if self.entries.len() == MAX_ENTRIES {
            return self.note(format!("left out all that the project names after {MAX_ENTRIES} entries"));
        }
        if entry.secret.as_ref().is_some_and(is_rival) {
            return self.note(format!("left out {}: another secret has its name", entry.why));
        }
        if self.summary().any(|known| known == entry.why) {
            return;
        }
        let why = entry.why.clone();
        self.entries.push(entry);
        if let Err(mistakes) = Policy::parse(&self.file, &self.text()) {
            self.entries.pop();
            let mistakes = mistakes.to_string();
            let cause = mistakes.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or_default();
            self.note(format!("left out {why}: {cause}"));
        }
    }

    pub(super) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(super) fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(super) fn summary(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.why.as_str())
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries.len() == MAX_ENTRIES
    }

    pub(super) fn declares(&self, secret: &Secret) -> bool {
        self.secrets().any(|known| known.from == secret.from)
    }

    /// Whether any program may already fetch anything there.
    pub(super) fn opens(&self, endpoint: &Endpoint) -> bool {
        let mut rules = self.entries.iter().flat_map(|entry| &entry.rules);
        rules.any(|it| {
            (&it.host, it.port) == (&endpoint.host, endpoint.port)
                && it.paths.is_empty()
                && it.programs == ["*"]
        })
    }

    pub(super) fn copied_values(&self) -> BTreeSet<(&str, &str)> {
        self.secrets().filter_map(|secret| Some((secret.name.as_str(), secret.copy.as_deref()?))).collect()
    }

    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.entries.iter().filter_map(|entry| entry.secret.as_ref())
    }

    pub(super) fn text(&self) -> String {
        let mut text = format!("{HEADING}\ninclude = [\n");
        let mut presets = BTreeSet::new();
        for entry in &self.entries {
            for preset in entry.presets.iter().filter(|preset| presets.insert(*preset)) {
                text += &format!(
                    "    {},  # {}\n",
                    toml_string(&format!("preset:{preset}")),
                    printable(&entry.why)
                );
            }
        }
        text += "]\n";
        let mut written = BTreeSet::new();
        for entry in &self.entries {
            let tables =
                entry.secret.iter().map(Secret::to_string).chain(entry.rules.iter().map(Rule::to_string));
            let tables: Vec<String> = tables.filter(|table| written.insert(table.clone())).collect();
            if !tables.is_empty() {
                text += &format!("\n# {}\n{}", printable(&entry.why), tables.join("\n"));
            }
        }
        text + &self.settings() + ENDING
    }

    fn settings(&self) -> String {
        let mut text = String::new();
        let local =
            self.entries.iter().flat_map(|entry| &entry.rules).filter(|rule| rule.host.is_owner_loopback());
        let ports: BTreeSet<u16> = local.map(|rule| rule.port).collect();
        if !ports.is_empty() {
            text += &format!("\n[cell]\nforward = {:?}\n", Vec::from_iter(ports));
        }
        let rewrites: BTreeSet<_> = self.entries.iter().filter_map(|entry| entry.rewrite.as_ref()).collect();
        if !rewrites.is_empty() {
            text += "\n# A cell has no SSH key, so its git uses HTTPS for these remotes.\n[cell.set]\n";
            text += &format!("GIT_CONFIG_COUNT = \"{}\"\n", rewrites.len());
        }
        for (number, (ssh, https)) in rewrites.into_iter().enumerate() {
            let (key, value) = (toml_string(&format!("url.{https}.insteadOf")), toml_string(ssh));
            text += &format!("GIT_CONFIG_KEY_{number} = {key}\nGIT_CONFIG_VALUE_{number} = {value}\n");
        }
        let ca_files: BTreeSet<_> = self.entries.iter().filter_map(|entry| entry.ca_file.as_ref()).collect();
        if !ca_files.is_empty() {
            text += &format!("\n[upstream]\nca_files = {}\n", toml_list(ca_files));
        }
        text
    }
}

impl Secret {
    /// A value that stands in `file`, beside the endpoint that it is for. No other file can choose the same name.
    pub(super) fn copied(file: &Path, endpoint: &Endpoint, value: &str) -> Self {
        let place = digest(&SHA256, format!("{endpoint}{}\0{}", endpoint.path, file.display()).as_bytes());
        let place: String = place.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect();
        let host: String = endpoint.host.to_string().replace(':', "-").chars().take(64).collect();
        let name = format!("{host}-{place}");
        Self {
            from: format!("store:{name}"),
            title: format!("a copy of the login in {}", shortened(file)),
            keys: "optional = true\n".into(),
            copy: Some(value.to_owned()),
            name,
        }
    }

    /// The login in a URL that stands in `file`.
    pub(super) fn of_login(file: &Path, endpoint: &Endpoint) -> Option<(Self, Slot)> {
        Some(match endpoint.login.as_ref()? {
            (user, Some(password)) if !password.is_empty() => {
                (Self::copied(file, endpoint, password), Slot::Basic(user.clone()))
            }
            // Anything shorter is a user's name, and no token.
            (user, _) if user.len() >= 20 => (Self::copied(file, endpoint, user), Slot::BasicUser),
            _ => return None,
        })
    }
}

/// With `~` for the home directory.
pub(super) fn shortened(file: &Path) -> String {
    let inner =
        std::env::home_dir().and_then(|home| Some(Path::new("~").join(file.strip_prefix(home).ok()?)));
    inner.as_deref().unwrap_or(file).display().to_string()
}

impl Rule {
    /// Any request of any program.
    pub(super) fn new(endpoint: &Endpoint, addresses: Vec<IpAddr>) -> Self {
        Self {
            programs: vec!["*".into()],
            host: endpoint.host.clone(),
            port: endpoint.port,
            is_plain: endpoint.is_plain,
            addresses,
            methods: &[],
            paths: Vec::new(),
            secret: None,
            upload_limit: None,
        }
    }

    pub(super) fn downloads(&self) -> Self {
        Self { methods: &["GET", "HEAD"], upload_limit: Some("16 MiB"), ..self.clone() }
    }

    pub(super) fn with(&self, secret: &Secret, slot: &Slot) -> Self {
        Self { secret: Some((secret.name.clone(), slot.clone())), ..self.clone() }
    }
}

impl Slot {
    pub(super) fn header(name: &str, prefix: &str) -> Self {
        if name.eq_ignore_ascii_case("authorization") && prefix.eq_ignore_ascii_case("bearer ") {
            return Self::Bearer;
        }
        Self::Header { name: name.to_ascii_lowercase(), prefix: prefix.to_owned() }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_bare = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let name = if is_bare { self.name.clone() } else { toml_string(&self.name) };
        write!(f, "[secret.{name}]\nfrom = {}\n{}", toml_string(&self.from), self.keys)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "[[allow]]\nprograms = {}\nhosts = {}",
            toml_list(&self.programs),
            toml_list([&self.host])
        )?;
        if self.port != 443 {
            writeln!(f, "ports = [{}]", self.port)?;
        }
        let lists = [
            ("addresses", toml_list(&self.addresses)),
            ("methods", toml_list(self.methods)),
            ("paths", toml_list(&self.paths)),
        ];
        lists
            .iter()
            .filter(|(_, list)| list != "[]")
            .try_for_each(|(key, list)| writeln!(f, "{key} = {list}"))?;
        if let Some((name, slot)) = &self.secret {
            writeln!(f, "secret = {}\ninject = {slot}", toml_string(name))?;
            f.write_str(if self.is_plain { "plaintext = true\n" } else { "" })?;
        }
        self.upload_limit.iter().try_for_each(|limit| writeln!(f, "upload_limit = \"{limit}\""))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => f.write_str("\"bearer\""),
            Self::BasicUser => f.write_str("\"basic-user\""),
            Self::Basic(user) => write!(f, "{{ basic = {} }}", toml_string(user)),
            Self::Query(name) => write!(f, "{{ query = {} }}", toml_string(name)),
            Self::Header { name, prefix } if prefix.is_empty() => {
                write!(f, "{{ header = {} }}", toml_string(name))
            }
            Self::Header { name, prefix } => {
                write!(f, "{{ header = {}, prefix = {} }}", toml_string(name), toml_string(prefix))
            }
        }
    }
}
