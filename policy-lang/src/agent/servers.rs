//! The remote MCP servers in the owner's own settings, and the rules that let the agent reach them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::Agent;
use crate::diagnostic::Mistake;
use crate::document;
use crate::syntax::words;
use crate::text::toml_string;

const PRESET: &str = "mcp-servers:";
/// Parts of a header's name that say that it holds a credential.
const CREDENTIAL_WORDS: [&str; 6] = ["auth", "cookie", "key", "pass", "secret", "token"];
/// A value this long may be a credential under any name.
const LONG_VALUE: usize = 16;

/// Where a settings file has its MCP servers, and what it calls their parts.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Servers {
    /// Pointers to tables of servers by name. `{project}` is the project's path.
    at: Vec<String>,
    /// The keys that may hold a server's address.
    urls: Vec<String>,
    headers: String,
    /// A key that names the variable with a bearer token.
    bearer_variable: Option<String>,
    /// A key with a table from headers to variables.
    header_variables: Option<String>,
}

/// A server that is reached by HTTPS.
#[derive(Debug)]
pub struct RemoteServer {
    /// What the owner calls it.
    pub name: String,
    url: Url,
    credentials: Vec<Header>,
    /// Pointers to the keys that name variables, which the cell lacks.
    variable_keys: Vec<String>,
}

/// A header that holds a credential.
#[derive(Debug)]
struct Header {
    name: String,
    is_bearer: bool,
    /// Where it is in the settings, or belongs.
    pointer: String,
    /// The owner's variable, unless the value is written out.
    variable: Option<String>,
    secret: String,
}

impl Servers {
    /// The remote servers in `settings`. Of two with one name, the later holds.
    pub fn remote(&self, settings: &Value) -> Vec<RemoteServer> {
        let project = document::escaped(&std::env::current_dir().unwrap_or_default().to_string_lossy());
        let mut found = BTreeMap::new();
        for table in self.at.iter().map(|table| table.replace("{project}", &project)) {
            for (name, server) in settings.pointer(&table).and_then(Value::as_object).into_iter().flatten() {
                found.insert(name, self.read(name, &format!("{table}/{}", document::escaped(name)), server));
            }
        }
        found.into_values().flatten().collect()
    }

    fn read(&self, name: &str, place: &str, server: &Value) -> Option<RemoteServer> {
        let url = self.urls.iter().find_map(|key| Url::parse(server.get(key)?.as_str()?).ok());
        let url =
            url.filter(|url| url.scheme() == "https" && server.get("enabled") != Some(&false.into()))?;
        let texts = |key: Option<&String>| {
            let table = key.and_then(|key| server.get(key)?.as_object());
            table.into_iter().flatten().filter_map(|(header, value)| Some((header.as_str(), value.as_str()?)))
        };
        let header = |header: &str, is_bearer, variable: Option<&str>| Header {
            name: header.to_owned(),
            is_bearer,
            pointer: format!("{place}/{}/{}", self.headers, document::escaped(header)),
            variable: variable.map(str::to_owned),
            secret: format!("mcp-{name}-{}", header.to_ascii_lowercase()),
        };
        let mut credentials = Vec::new();
        for (key, value) in texts(Some(&self.headers)) {
            let token = value.strip_prefix("Bearer ").filter(|_| key.eq_ignore_ascii_case("authorization"));
            let variable = variable_in(token.unwrap_or(value));
            let is_named = CREDENTIAL_WORDS.iter().any(|word| key.to_ascii_lowercase().contains(word));
            if is_named || variable.is_some() || value.len() >= LONG_VALUE {
                credentials.push(header(key, token.is_some(), variable));
            }
        }
        let bearer = self.bearer_variable.as_ref().and_then(|key| server.get(key)?.as_str());
        credentials.extend(bearer.map(|variable| header("Authorization", true, Some(variable))));
        let from_variables = texts(self.header_variables.as_ref());
        credentials.extend(from_variables.map(|(key, variable)| header(key, false, Some(variable))));
        let keys = self.bearer_variable.iter().chain(&self.header_variables);
        let variable_keys = keys.map(|key| format!("{place}/{key}")).collect();
        Some(RemoteServer { name: name.to_owned(), url, credentials, variable_keys })
    }
}

impl RemoteServer {
    /// Its host.
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// Writes into `settings` the placeholder of each of its secrets for which `placeholder` has one.
    pub fn use_placeholders(&self, settings: &mut Value, placeholder: impl Fn(&str) -> Option<String>) {
        let mut is_complete = true;
        for Header { pointer, is_bearer, secret, .. } in &self.credentials {
            let scheme = if *is_bearer { "Bearer " } else { "" };
            match placeholder(secret) {
                Some(text) => document::set(settings, pointer, format!("{scheme}{text}").into()),
                None => is_complete = false,
            }
        }
        for pointer in self.variable_keys.iter().filter(|_| is_complete) {
            document::remove(settings, pointer);
        }
    }

    fn write_rules(&self, text: &mut String, program: &str, file: &str) -> std::fmt::Result {
        let (url, host) = (&self.url, toml_string(self.host()));
        let mut covers = format!("programs = [\"{program}\"]\nhosts = [{host}]\n");
        writeln!(covers, "ports = [{}]", url.port().unwrap_or(443))?;
        // The older transport posts to a second path, of the server's choosing.
        if !url.path().trim_end_matches('/').ends_with("/sse") {
            writeln!(covers, "paths = [{}]", toml_string(url.path()))?;
        }
        writeln!(text, "[[allow]]\nname = {}\n{covers}", toml_string(&format!("mcp-{}", self.name)))?;
        for Header { name, is_bearer, pointer, variable, secret } in &self.credentials {
            let from = variable.as_ref().map_or(format!("field:{file}#{pointer}"), |it| format!("env:{it}"));
            let inject = if *is_bearer {
                "\"bearer\"".into()
            } else {
                format!("{{ header = {} }}", toml_string(name))
            };
            let (secret, from) = (toml_string(secret), toml_string(&from));
            writeln!(text, "[secret.{secret}]\nfrom = {from}\noptional = true\ninject = {inject}\n")?;
            writeln!(text, "[[allow]]\nname = {secret}\n{covers}secret = {secret}\n")?;
        }
        Ok(())
    }
}

impl Agent {
    /// The name of the preset that is made from the owner's remote MCP servers, but for those on some hosts.
    pub fn servers_preset(&self, left_out: &[&str]) -> String {
        format!("{PRESET}{}", [&[self.name], left_out].concat().join(","))
    }

    /// The text of such a preset. `None` if `spec` names none.
    pub(crate) fn instantiate_servers(spec: &str) -> Option<Result<String, Mistake>> {
        let words: Vec<_> = spec.strip_prefix(PRESET)?.split(',').collect();
        let (name, left_out) = words.split_first()?;
        Some(Self::all().find(|agent| agent.name == *name)?.rules_for_servers(left_out))
    }

    fn rules_for_servers(&self, left_out: &[&str]) -> Result<String, Mistake> {
        let mut text =
            format!("# The remote MCP servers in your settings for {}.\nversion = 1\n\n", self.name);
        for settings in &self.habits.settings {
            let (Some(servers), Some(file)) = (&settings.servers, settings.from.locate()) else { continue };
            let unreadable = |cause: &dyn std::fmt::Display| {
                Mistake::new(format!("cannot read {}: {cause}", file.display()), "repair or remove it")
            };
            let tree = match document::read(&file) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                read => read.map_err(|cause| unreadable(&cause))?,
            };
            for server in servers.remote(&tree).iter().filter(|it| !left_out.contains(&it.host())) {
                let written = server.write_rules(&mut text, self.name, &file.to_string_lossy());
                written.map_err(|cause| unreadable(&cause))?;
            }
        }
        Ok(text)
    }
}

/// The variable, if `value` is nothing but `${NAME}`, `$NAME` or `{env:NAME}`.
fn variable_in(value: &str) -> Option<&str> {
    let mut names = [("${", "}"), ("{env:", "}"), ("$", "")].into_iter();
    let name = names.find_map(|(open, close)| value.strip_prefix(open)?.strip_suffix(close));
    name.filter(|name| words::variable_name(name).is_ok())
}
