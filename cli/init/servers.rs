//! The MCP servers in a project's `.mcp.json`.

use std::io;
use std::path::Path;

use serde_json::Value;

use super::Survey;
use super::dotenv::is_key;
use super::draft::{Entry, Rule, Secret, Slot};
use super::endpoint::Endpoint;
use super::locks::Ecosystem;
use super::owner::{NamedBy, is_variable};
use super::project::Project;
use super::services::Service;

const FILE: &str = ".mcp.json";
const CREDENTIAL_WORDS: [&str; 4] = ["auth", "key", "secret", "token"];

pub(super) struct Server {
    name: String,
    settings: Value,
}

/// What stands where a credential goes.
enum Credential {
    Variable(String),
    Written(String),
}

pub(super) fn read(project: &Project) -> Vec<Server> {
    let Some(tree) = project.json(FILE) else { return Vec::new() };
    let servers = tree.get("mcpServers").and_then(Value::as_object).ok_or("it has no table `mcpServers`");
    let servers = project.checked(FILE, servers).into_iter().flatten();
    servers
        .map(|(name, settings)| Server { name: name.chars().take(40).collect(), settings: settings.clone() })
        .collect()
}

pub(super) fn add(survey: &mut Survey<'_>, servers: &[Server]) -> io::Result<()> {
    servers.iter().try_for_each(|server| match server.text("url") {
        Some(url) => add_remote(survey, server, url),
        None => add_local(survey, server),
    })
}

fn add_remote(survey: &mut Survey<'_>, server: &Server, url: &str) -> io::Result<()> {
    let Survey { project, variables, owner, draft } = survey;
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let Some(endpoint) = with_defaults(address).and_then(|url| Endpoint::parse(&url)) else {
        draft.note(format!("left out {}: its URL is not one fixed HTTP address", server.title()));
        return Ok(());
    };
    let Some(mut rule) = owner.reach(&endpoint, NamedBy::File(FILE), draft)? else { return Ok(()) };
    rule.programs.clone_from(&owner.answers.agent);
    // The older transport posts to a second path, of the server's choosing.
    if server.text("type") != Some("sse") && !endpoint.path.is_empty() {
        rule.paths = vec![endpoint.path.clone(), format!("{}/", endpoint.path)];
    }
    let mut has_secret = false;
    let in_headers = server.table("headers").filter_map(|(header, value)| {
        let (prefix, credential) = Credential::of(header, value)?;
        Some((credential, Slot::header(header, prefix)))
    });
    let in_query = query.split('&').filter_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        Some((
            Credential::of(name, value).filter(|(prefix, _)| prefix.is_empty())?.1,
            Slot::Query(name.to_owned()),
        ))
    });
    for (credential, slot) in in_headers.chain(in_query) {
        let secret = match credential {
            Credential::Variable(name) => {
                let secret = variables.secret(&name);
                let wish = format!("{} would send {} to {endpoint}", server.title(), secret.title);
                owner.agrees_to_send(&name, &endpoint, &wish, draft)?.then_some(secret)
            }
            Credential::Written(_) if project.is_tracked(FILE) => {
                draft.note(format!(
                    "left out the token of {}: git tracks the file. Write ${{NAME}} in its place",
                    server.title()
                ));
                None
            }
            Credential::Written(value) => Some(Secret::copied(&project.root.join(FILE), &endpoint, &value)),
        };
        let Some(secret) = secret else { continue };
        let why = format!("{endpoint}{}, for {}, with {}", endpoint.path, server.title(), secret.title);
        draft.add(Entry {
            why,
            rules: vec![rule.with(&secret, &slot)],
            secret: Some(secret),
            ..Entry::default()
        });
        has_secret = true;
    }
    if !has_secret {
        let why = format!("{endpoint}{}, for {}", endpoint.path, server.title());
        draft.add(Entry { why, rules: vec![rule], ..Entry::default() });
    }
    Ok(())
}

/// A server that runs in the cell needs a rule only for a key that it is given.
fn add_local(survey: &mut Survey<'_>, server: &Server) -> io::Result<()> {
    let Survey { project, variables, owner, draft } = survey;
    let named = server.table("env").find_map(|(_, value)| Endpoint::parse(&with_defaults(value)?));
    for (inner, value) in server.table("env") {
        let (name, written) = match Credential::of(inner, value) {
            Some(("", Credential::Variable(name))) if is_key(&name) || is_key(inner) => (name, None),
            Some((_, Credential::Written(_)))
                if is_key(inner) && is_variable(inner) && !project.is_tracked(FILE) =>
            {
                (inner.to_owned(), Some(value))
            }
            Some((_, Credential::Variable(name)))
                if !value.contains(":-") && !["HOME", "PATH", "PWD"].contains(&&*name) =>
            {
                draft.note(format!(
                    "{} reads ${name}. To pass it in, list it in `[cell] env`",
                    server.title()
                ));
                continue;
            }
            _ => continue,
        };
        let Some(program) = server.program() else {
            draft.note(format!("left out the key of {}: no rule can name just that program", server.title()));
            continue;
        };
        let title = if written.is_some() { format!("its {name}") } else { variables.secret(&name).title };
        let service = Service::of(inner).or(Service::of(&name));
        let likely = named.clone().or_else(|| Endpoint::typed(service?.host));
        let (endpoint, by) = match likely.filter(|_| !owner.names_a_host_for(&name)) {
            Some(endpoint) => {
                let wish = format!("{} would let {program} send {title} to {endpoint}", server.title());
                (
                    owner.agrees_to_send(&name, &endpoint, &wish, draft)?.then_some(endpoint),
                    NamedBy::File(FILE),
                )
            }
            None => (
                owner.host_for(&name, &format!("{} gives {title} to {program}", server.title()), draft)?,
                NamedBy::Owner,
            ),
        };
        let Some(endpoint) = endpoint else { continue };
        let Some(reach) = owner.reach(&endpoint, by, draft)? else { continue };
        let copied = written.map(|value| Secret::copied(&project.root.join(FILE), &endpoint, value));
        let secret = copied.unwrap_or_else(|| variables.secret(&name));
        let slot = owner.slot_for(&name, service.map(Service::slot));
        let why = format!("{endpoint}, for {program} as {}, with {}", server.title(), secret.title);
        let rule = Rule { programs: vec![program], ..reach }.with(&secret, &slot);
        draft.add(Entry { why, rules: vec![rule], secret: Some(secret), ..Entry::default() });
    }
    Ok(())
}

impl Server {
    /// The registry that its program comes from, and a name for it.
    pub(super) fn ecosystem(&self) -> Option<(Ecosystem, String)> {
        match self.launcher()? {
            "npx" => Some((Ecosystem::Npm, self.title())),
            "uvx" => Some((Ecosystem::Pypi, self.title())),
            _ => None,
        }
    }

    /// The entry of `programs` that means this server, and no interpreter or pattern.
    fn program(&self) -> Option<String> {
        let arguments = self.settings.get("args").and_then(Value::as_array).into_iter().flatten();
        let first = arguments
            .filter_map(Value::as_str)
            .find(|word| !["-y", "--yes", "-q", "-u", "--from", "-p", "--package"].contains(word));
        let first = first.filter(|word| !word.starts_with('-'));
        let program = match self.launcher()? {
            "npx" => format!("npm:{}", first?),
            "uvx" => format!("pypi:{}", first?),
            "node" | "python" | "python3" | "ruby" => {
                first.map(|it| if it.contains('/') { it.to_owned() } else { format!("./{it}") })?
            }
            "bash" | "sh" | "env" | "docker" | "podman" | "uv" | "npm" | "pnpm" | "yarn" | "bun" | "bunx"
            | "deno" | "java" => return None,
            _ => self.text("command")?.to_owned(),
        };
        let is_pattern = program.contains(['*', '?', '{', '$'])
            || (program.contains('[') && !program.starts_with("pypi:"));
        (!is_pattern).then_some(program)
    }

    fn launcher(&self) -> Option<&str> {
        Path::new(self.text("command")?).file_name()?.to_str()
    }

    fn title(&self) -> String {
        format!("the server {:?} of {FILE}", self.name)
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.settings.get(key)?.as_str()
    }

    fn table(&self, key: &str) -> impl Iterator<Item = (&str, &str)> {
        let table = self.settings.get(key).and_then(Value::as_object).into_iter().flatten();
        table.filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)))
    }
}

impl Credential {
    /// What comes before it, such as `Bearer `, and the credential, if `value` ends in one.
    fn of<'a>(name: &str, value: &'a str) -> Option<(&'a str, Self)> {
        if let Some((prefix, rest)) = value.split_once("${") {
            let variable = rest.strip_suffix('}')?.split(":-").next().filter(|name| is_variable(name))?;
            return Some((prefix, Self::Variable(variable.to_owned())));
        }
        let (prefix, token) = value.split_at_checked(value.rfind(' ').map_or(0, |space| space + 1))?;
        let is_named = CREDENTIAL_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word));
        (is_named && token.len() >= 8).then(|| (prefix, Self::Written(token.to_owned())))
    }
}

/// `${NAME:-DEFAULT}` is its default, as in a cell. The owner's value would put a secret of theirs in a host's name.
fn with_defaults(text: &str) -> Option<String> {
    let mut parts = text.split("${");
    let start = parts.next()?.to_owned();
    parts.try_fold(start, |done, part| {
        let (reference, rest) = part.split_once('}')?;
        Some(done + reference.split_once(":-")?.1 + rest)
    })
}
