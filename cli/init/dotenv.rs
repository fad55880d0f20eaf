//! The keys in a project's dotenv files, and the hosts that they are for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use cellgate_policy_lang::toml_string;
use cellgate_vault_adapter::dotenv_obstacle;

use super::Survey;
use super::draft::{Draft, Entry, Secret, Slot};
use super::endpoint::Endpoint;
use super::owner::{NamedBy, is_variable};
use super::project::Project;
use super::services::Service;

/// Where two of these set a variable, dotenv loaders take the first.
const PRECEDENCE: [&str; 4] = [".env.development.local", ".env.local", ".env.development", ".env"];
const TEMPLATES: &[&str] = &["defaults", "dist", "example", "sample", "template", "tmpl"];
/// Files that are not for development.
const PASSED_OVER: &[&str] =
    &["backup", "bak", "live", "old", "orig", "prod", "production", "stage", "staging", "swp"];
/// Longest first, so that what is left of a name is the service's.
const KEY_ENDINGS: &[&str] = &[
    "_ACCESS_TOKEN",
    "_SECRET_KEY",
    "_AUTH_TOKEN",
    "_API_TOKEN",
    "_API_KEY",
    "_APIKEY",
    "_TOKEN",
    "_KEY",
    "_PAT",
];
const URL_ENDINGS: &[&str] =
    &["_BASE_URL", "_API_BASE", "_API_URL", "_ENDPOINT", "_URL", "_API_HOST", "_HOST"];
/// Words of a key that the project's code uses itself, and never sends as it is.
const NOT_SENT: &[&str] =
    &["AWS", "COOKIE", "CSRF", "ENCRYPTION", "JWT", "PRIVATE", "PUBLIC", "PUBLISHABLE", "SESSION", "SIGNING"];
/// The schemes of services that a developer runs beside a project, and their usual ports.
const LOCAL_SERVICES: &[(&str, u16)] = &[
    ("amqp", 5672),
    ("mariadb", 3306),
    ("mongodb", 27017),
    ("mysql", 3306),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("redis", 6379),
];
const SHORTEST_KEY: usize = 8;

pub(super) struct Variables {
    assigned: BTreeMap<String, Assignment>,
    /// What a template such as `.env.example` names, and that template.
    expected: BTreeMap<String, String>,
}

struct Assignment {
    file: String,
    value: String,
    /// The `from` that reads it, unless none can.
    source: Option<String>,
}

impl Variables {
    pub(super) fn read(project: &Project, policy: &Path, draft: &mut Draft) -> Self {
        let has_part = |name: &str, parts: &[&str]| {
            name.trim_end_matches('~').split(['.', '-', '_']).any(|it| parts.contains(&it))
        };
        let is_dotenv =
            |name: &str| name == ".dev.vars" || name.ends_with(".env") || name.starts_with(".env.");
        let mut files: Vec<_> =
            project.files().filter(|(_, name)| is_dotenv(name) && !has_part(name, PASSED_OVER)).collect();
        files.sort_by_key(|(file, name)| {
            (file.matches('/').count(), PRECEDENCE.iter().position(|it| it == name).unwrap_or(usize::MAX))
        });
        let (mut assigned, mut expected) = (BTreeMap::new(), BTreeMap::new());
        for (file, name) in files {
            let Some(text) = project.text(file) else { continue };
            if has_part(name, TEMPLATES) {
                expected.extend(assignments(&text).into_keys().map(|name| (name, file.to_owned())));
                continue;
            }
            let is_tracked = project.is_tracked(file);
            let full = project.root.join(file);
            let path = policy
                .parent()
                .and_then(|folder| full.strip_prefix(folder).ok())
                .filter(|_| !file.starts_with(['~', '$']));
            let path = path.unwrap_or(&full).display();
            for (name, value) in assignments(&text) {
                if assigned.contains_key(&name) || value.is_empty() {
                    continue;
                }
                let tracked =
                    is_tracked.then(|| "git tracks the file, so a cell could read it there".to_owned());
                let obstacle = tracked.or_else(|| dotenv_obstacle(&text, &name));
                if let Some(why) = obstacle.as_ref().filter(|_| is_key(&name) && value.len() >= SHORTEST_KEY)
                {
                    draft.note(format!("left out {name} of {file}: {why}"));
                }
                let source = obstacle.is_none().then(|| format!("dotenv:{path}#{name}"));
                assigned.insert(name, Assignment { file: file.to_owned(), value, source });
            }
        }
        Self { assigned, expected }
    }

    /// Whether a dotenv file, or else the owner's environment, has a value for it.
    pub(super) fn has(&self, name: &str) -> bool {
        self.readable(name).is_some() || std::env::var_os(name).is_some_and(|value| !value.is_empty())
    }

    /// That value, as a secret.
    pub(super) fn secret(&self, name: &str) -> Secret {
        let service = Service::of(name);
        let own_keys = service.map(|service| service.keys).filter(|keys| !keys.is_empty());
        let mut keys = own_keys.map_or_else(|| format!("env = {}\n", toml_string(name)), str::to_owned);
        let presets_name = service.and_then(|service| Some((service.secret?, service.slot())));
        keys.extend(presets_name.as_ref().map(|(_, slot)| format!("inject = {slot}\n")));
        let (from, title) = match self.readable(name) {
            Some((file, source)) => (source.to_owned(), format!("{name} of {file}")),
            None => {
                keys += "optional = true\n";
                (format!("env:{name}"), format!("your ${name}"))
            }
        };
        // The presets' names are in lower case, and no variable may stand in for one of them by chance.
        let own_name =
            if name.contains(char::is_lowercase) { format!("variable-{name}") } else { name.to_owned() };
        Secret {
            name: presets_name.map_or(own_name, |(name, _)| name.to_owned()),
            from,
            title,
            keys,
            copy: None,
        }
    }

    fn readable(&self, name: &str) -> Option<(&str, &str)> {
        let Assignment { file, value, source } = self.assigned.get(name)?;
        Some((file, source.as_deref().filter(|_| value.len() >= SHORTEST_KEY)?))
    }

    /// The variable beside `key` that has its service's URL, that one's file, and the URL.
    fn url_beside(&self, key: &str) -> Option<(String, String, Endpoint)> {
        let stem = KEY_ENDINGS.iter().find_map(|ending| key.strip_suffix(ending))?;
        URL_ENDINGS.iter().map(|ending| format!("{stem}{ending}")).find_map(|name| {
            let Assignment { file, value, .. } = self.assigned.get(&name)?;
            Some((name, file.clone(), Endpoint::typed(value)?))
        })
    }
}

pub(super) fn add(survey: &mut Survey<'_>) -> io::Result<()> {
    let Variables { assigned, expected } = &survey.variables;
    let names: BTreeSet<String> =
        assigned.keys().chain(expected.keys()).filter(|name| is_key(name)).cloned().collect();
    for name in names {
        let is_settled =
            survey.owner.names_a_host_for(&name) || survey.draft.declares(&survey.variables.secret(&name));
        // A token for GitHub is kept to the project's repository, unless the owner says otherwise.
        if !is_settled && Service::of(&name).is_none_or(|service| service.host != "api.github.com") {
            add_key(survey, &name)?;
        }
    }
    while let Some((name, endpoint)) = survey.owner.take(|_, _| true) {
        send(survey, &name, &endpoint, NamedBy::Owner)?;
    }
    add_local_services(survey)
}

fn add_local_services(Survey { variables, owner, draft, .. }: &mut Survey<'_>) -> io::Result<()> {
    for (name, Assignment { file, value, .. }) in &variables.assigned {
        let Some((endpoint, has_password)) = local_service(value) else { continue };
        let by = format!("{name} of {file}");
        let Some(rule) = owner.reach(&endpoint, NamedBy::File(&by), draft)? else { continue };
        draft.add(Entry {
            why: format!("{endpoint} of this machine, for {by}"),
            rules: vec![rule],
            ..Entry::default()
        });
        if has_password {
            draft.note(format!(
                "the password in {by} is masked. If the cell may have it, give the variable in `[cell] set`"
            ));
        }
    }
    Ok(())
}

fn local_service(value: &str) -> Option<(Endpoint, bool)> {
    let url = url::Url::parse(value).ok()?;
    let (_, usual) =
        LOCAL_SERVICES.iter().find(|(scheme, _)| url.scheme().split('+').next() == Some(scheme))?;
    let endpoint = Endpoint::typed(&format!("{}:{}", url.host_str()?, url.port().unwrap_or(*usual)))?;
    endpoint.is_local().then(|| (endpoint, url.password().is_some()))
}

fn add_key(survey: &mut Survey<'_>, name: &str) -> io::Result<()> {
    let Survey { variables, owner, draft, .. } = survey;
    let (title, usual) =
        (variables.secret(name).title, Service::of(name).and_then(|it| Endpoint::typed(it.host)));
    if variables.readable(name).is_none() {
        let (Some(template), Some(usual)) =
            (variables.expected.get(name).filter(|_| variables.has(name)), usual)
        else {
            return Ok(());
        };
        let wish = format!("{template} asks for {title}, which would go to {usual}");
        let agrees = owner.agrees_to_send(name, &usual, &wish, draft)?;
        return if agrees { send(survey, name, &usual, NamedBy::Owner) } else { Ok(()) };
    }
    let elsewhere =
        variables.url_beside(name).filter(|(.., url)| !usual.as_ref().is_some_and(|usual| usual.is_at(url)));
    match (elsewhere, usual) {
        (Some((variable, file, endpoint)), _) => {
            let wish = format!("{variable} of {file} would send {title} to {endpoint}");
            if owner.agrees_to_send(name, &endpoint, &wish, draft)? {
                send(survey, name, &endpoint, NamedBy::File(&file))?;
            }
        }
        (None, Some(usual)) => send(survey, name, &usual, NamedBy::Owner)?,
        (None, None) => {
            if let Some(endpoint) = owner.host_for(name, &format!("{title} is a key"), draft)? {
                send(survey, name, &endpoint, NamedBy::Owner)?;
            }
        }
    }
    Ok(())
}

/// For any program, since the project's own code is what calls the API.
fn send(survey: &mut Survey<'_>, name: &str, to: &Endpoint, by: NamedBy<'_>) -> io::Result<()> {
    let Survey { variables, owner, draft, .. } = survey;
    let (secret, slot): (Secret, Slot) = (variables.secret(name), owner.slot_for(name, None));
    let mut entry = Entry { why: format!("{to}, with {}", secret.title), ..Entry::default() };
    match Service::of(name).filter(|service| to.is(service.host)).and_then(|service| service.preset) {
        Some(preset) => entry.presets.push(preset.to_owned()),
        None => {
            let Some(rule) = owner.reach(to, by, draft)? else { return Ok(()) };
            entry.rules.push(rule.with(&secret, &slot));
        }
    }
    draft.add(Entry { secret: Some(secret), ..entry });
    Ok(())
}

pub(super) fn is_key(name: &str) -> bool {
    let is_sent =
        !name.split('_').any(|word| NOT_SENT.contains(&word)) && !["APP_KEY", "SECRET_KEY"].contains(&name);
    is_sent && KEY_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Each line is parsed alone, and with no `$`, which would bring the owner's environment into it.
fn assignments(text: &str) -> BTreeMap<String, String> {
    let assignment = |line: &str| {
        let (name, written) = line.split_once('=')?;
        let name = name.trim().strip_prefix("export ").unwrap_or(name).trim();
        let parsed =
            dotenvy::from_read_iter(format!("NAME={}", written.trim().replace('$', "*")).as_bytes()).next();
        let value = parsed.and_then(Result::ok).map_or_else(|| written.trim().to_owned(), |(_, value)| value);
        is_variable(name).then(|| (name.to_owned(), value))
    };
    text.lines().filter_map(assignment).collect()
}
