//! The registries that npm, pip, uv, cargo and Go are set to use, and their logins.
//!
//! A login goes to the host that stands beside it in its own file. The owner's files can name any variable as one.
//! A project's can only ask to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use configparser::ini::Ini;
use serde_json::Value;

use super::Survey;
use super::draft::{Entry, Rule, Secret, Slot, shortened};
use super::endpoint::Endpoint;
use super::locks::{Ecosystem, Ecosystems};
use super::owner::{NamedBy, is_variable};
use super::project::Project;

const PYPI_VARIABLES: &[&str] =
    &["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"];

const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

/// A settings file, or a variable of the owner's.
#[derive(Clone)]
struct Origin {
    file: PathBuf,
    title: String,
    is_owners: bool,
}

struct Mirror {
    endpoint: Endpoint,
    origin: Origin,
    login: Option<Login>,
}

enum Login {
    Copied(Secret, Slot),
    /// A variable, and the file that names it.
    Variable(String, Slot, Origin),
}

type Settings = BTreeMap<String, String>;

pub(super) fn add(survey: &mut Survey<'_>, ecosystems: &Ecosystems) -> io::Result<()> {
    for &ecosystem in ecosystems.keys() {
        let (project, mut ca_files) = (survey.project, Vec::new());
        let mirrors = match ecosystem {
            Ecosystem::Npm => npm(project, &mut ca_files),
            Ecosystem::Pypi => pypi(project, &mut ca_files),
            Ecosystem::Cargo => cargo(project, &mut ca_files),
            Ecosystem::Go => in_variables(&["GOPROXY"]),
            Ecosystem::Gems => Vec::new(),
        };
        for mirror in
            mirrors.into_iter().filter(|it| it.login.is_some() || !ecosystem.is_public(&it.endpoint))
        {
            add_mirror(survey, ecosystem, mirror)?;
        }
        // The system's own bundle is trusted already.
        let is_own = |file: &&Path| {
            file.is_absolute() && file.is_file() && !SYSTEM_BUNDLES.iter().any(|it| *file == Path::new(it))
        };
        for file in ca_files.iter().map(Path::new).filter(is_own).map(shortened) {
            let why = format!("hosts with a certificate from {file}, which your package manager trusts");
            survey.draft.add(Entry { why, ca_file: Some(file), ..Entry::default() });
        }
    }
    Ok(())
}

fn add_mirror(survey: &mut Survey<'_>, ecosystem: Ecosystem, mirror: Mirror) -> io::Result<()> {
    let (Survey { project, variables, owner, draft }, Mirror { endpoint, origin, login }) = (survey, mirror);
    let login = match login {
        Some(Login::Variable(name, slot, by)) => {
            let secret = variables.secret(&name);
            let wish = format!("{} would send {} to {endpoint}", by.title, secret.title);
            (by.is_owners || owner.agrees_to_send(&name, &endpoint, &wish, draft)?).then_some((secret, slot))
        }
        // A secret that git tracks would stop every run.
        Some(Login::Copied(secret, _)) if !origin.is_owners && is_committed(project, &origin, &secret) => {
            None
        }
        Some(Login::Copied(secret, slot)) => Some((secret, slot)),
        None => None,
    };
    let named_by = if origin.is_owners { NamedBy::Owner } else { NamedBy::File(&origin.title) };
    let Some(reach) = owner.reach(&endpoint, named_by, draft)? else { return Ok(()) };

    // The packages lie beside the index, and one host may serve several registries with a login for each.
    let base = ["/simple", "/+simple", "/index"].iter().find_map(|index| endpoint.path.strip_suffix(index));
    let base = base.unwrap_or(&endpoint.path);
    let posts = match ecosystem {
        Ecosystem::Npm => Some(format!("{base}/-/npm/v1/security/**")),
        Ecosystem::Cargo => Some(format!("{}/git-upload-pack", endpoint.path)),
        _ => None,
    };
    let posts = posts.map(|path| Rule {
        methods: &["POST"],
        paths: vec![path],
        upload_limit: Some("4 MiB"),
        ..reach.clone()
    });
    let mut rules: Vec<Rule> = [reach.downloads()].into_iter().chain(posts).collect();
    let mut why = format!("downloading from {endpoint}{}, for {}", endpoint.path, origin.title);
    if let Some((secret, slot)) = &login {
        why += &format!(", with {}", secret.title);
        rules = rules.iter().map(|rule| rule.with(secret, slot)).collect();
        if let Some(downloads) = rules.first_mut().filter(|_| !base.is_empty()) {
            downloads.paths = vec![format!("{base}/**")];
            rules.push(reach.downloads());
        }
    }
    draft.add(Entry { why, rules, secret: login.map(|(secret, _)| secret), ..Entry::default() });
    Ok(())
}

fn is_committed(project: &Project, origin: &Origin, secret: &Secret) -> bool {
    let has_it = |text: String| secret.copy.as_ref().is_some_and(|value| text.contains(value));
    project.text(&origin.title).is_some_and(has_it) && project.is_tracked(&origin.title)
}

fn npm(project: &Project, ca_files: &mut Vec<String>) -> Vec<Mirror> {
    let user = ["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"].iter().find_map(env::var_os);
    let owners = [user.map_or(home().join(".npmrc"), PathBuf::from), "/etc/npmrc".into()];
    let files: Vec<(Origin, Settings)> = (texts(project, &owners, &[".npmrc"]).into_iter())
        .filter_map(|(origin, text)| Some((ini(project, &origin, &text, false)?, origin)))
        .map(|(settings, origin)| (origin, settings))
        .collect();
    let mut mirrors = in_variables(&["NPM_CONFIG_REGISTRY", "npm_config_registry"]);
    for (origin, settings) in &files {
        let registries = settings.iter().filter(|(key, _)| *key == "registry" || key.ends_with(":registry"));
        mirrors.extend(registries.filter_map(|(_, url)| Mirror::at(url, origin)));
        ca_files.extend(settings.get("cafile").filter(|_| origin.is_owners).cloned());
    }
    for mirror in mirrors.iter_mut().filter(|mirror| mirror.login.is_none()) {
        mirror.login =
            files.iter().find_map(|(origin, settings)| npm_login(&mirror.endpoint, origin, settings));
    }
    mirrors
}

/// npm keeps a login under its registry's address, or the start of it.
fn npm_login(endpoint: &Endpoint, origin: &Origin, settings: &Settings) -> Option<Login> {
    // The address has no scheme, so a project could otherwise have the owner's login sent in the clear.
    let is_named_here = settings.values().filter_map(|url| Endpoint::parse(url)).any(|it| it.is_at(endpoint));
    if endpoint.is_plain && origin.is_owners && !is_named_here {
        return None;
    }
    let address = format!("{}{}", endpoint.to_string().trim_start_matches("http://"), endpoint.path);
    Path::new(&address).ancestors().find_map(|start| {
        let start = start.display();
        let get = |key: &str| ["/", ""].iter().find_map(|end| settings.get(&format!("//{start}{end}:{key}")));
        let decoded = |key| String::from_utf8(BASE64_STANDARD.decode(get(key)?).ok()?).ok();
        if let Some(token) = get("_authToken") {
            return Login::written(token, Slot::Bearer, endpoint, origin);
        }
        let apart = || Some(format!("{}:{}", get("username")?, decoded("_password")?));
        let login = decoded("_auth").or_else(apart)?;
        let (user, password) = login.split_once(':')?;
        Login::written(password, Slot::Basic(user.to_owned()), endpoint, origin)
    })
}

fn pypi(project: &Project, ca_files: &mut Vec<String>) -> Vec<Mirror> {
    let mut owners =
        vec![config().join("pip/pip.conf"), home().join(".pip/pip.conf"), "/etc/pip.conf".into()];
    owners.extend(env::var_os("PIP_CONFIG_FILE").map(PathBuf::from));
    let mut mirrors = in_variables(PYPI_VARIABLES);
    for (origin, text) in texts(project, &owners, &[]) {
        for (key, value) in ini(project, &origin, &text, true).unwrap_or_default() {
            if key.replace('_', "-").ends_with("index-url") {
                mirrors.extend(value.split_whitespace().filter_map(|url| Mirror::at(url, &origin)));
            }
            ca_files.extend((key == "cert").then_some(value));
        }
    }
    for (origin, text) in texts(project, &[config().join("uv/uv.toml")], &["uv.toml"]) {
        let tree = project.toml(&origin.title, &text).unwrap_or_default();
        let urls = items(&tree, "index").filter_map(|index| index.get("url"));
        let urls = urls.chain(tree.get("index-url")).chain(items(&tree, "extra-index-url"));
        mirrors.extend(urls.filter_map(|url| Mirror::at(url.as_str()?, &origin)));
    }
    mirrors
}

fn cargo(project: &Project, ca_files: &mut Vec<String>) -> Vec<Mirror> {
    let folder = env::var_os("CARGO_HOME").map_or(home().join(".cargo"), PathBuf::from);
    let owners = ["config.toml", "config", "credentials.toml", "credentials"].map(|name| folder.join(name));
    let files: Vec<(Origin, Value)> = (texts(project, &owners, &[".cargo/config.toml"]).into_iter())
        .filter_map(|(origin, text)| Some((origin.clone(), project.toml(&origin.title, &text)?)))
        .collect();
    let mut mirrors = Vec::new();
    for (origin, tree) in &files {
        let tables = |key| tree.get(key).and_then(Value::as_object).into_iter().flatten();
        mirrors
            .extend(tables("source").filter_map(|(_, it)| Mirror::at(it.get("registry")?.as_str()?, origin)));
        for (name, registry) in tables("registries") {
            let Some(mut mirror) = registry.get("index").and_then(|url| Mirror::at(url.as_str()?, origin))
            else {
                continue;
            };
            // Cargo keeps a token under a registry's name, which a project could give to any host.
            let token = files.iter().filter(|(keeper, _)| keeper.is_owners && origin.is_owners).find_map(
                |(keeper, tree)| {
                    let token = tree.get("registries")?.get(name)?.get("token")?.as_str()?;
                    let (prefix, token) =
                        token.strip_prefix("Bearer ").map_or(("", token), |token| ("Bearer ", token));
                    Login::written(token, Slot::header("authorization", prefix), &mirror.endpoint, keeper)
                },
            );
            let variable = format!("CARGO_REGISTRIES_{}_TOKEN", name.to_ascii_uppercase().replace('-', "_"));
            let is_set = is_variable(&variable) && env::var_os(&variable).is_some();
            let from_variable =
                is_set.then(|| Login::Variable(variable, Slot::header("authorization", ""), origin.clone()));
            mirror.login = from_variable.or(token).or(mirror.login);
            mirrors.push(mirror);
        }
        ca_files.extend(
            tree.pointer("/http/cainfo")
                .and_then(Value::as_str)
                .filter(|_| origin.is_owners)
                .map(str::to_owned),
        );
    }
    mirrors
}

impl Mirror {
    fn at(url: &str, origin: &Origin) -> Option<Self> {
        let endpoint = Endpoint::parse(url)?;
        let login = Secret::of_login(&origin.file, &endpoint);
        let login = login.and_then(|(secret, slot)| Login::written(&secret.copy?, slot, &endpoint, origin));
        Some(Self { endpoint, origin: origin.clone(), login })
    }
}

impl Login {
    /// A value, or `${VARIABLE}`.
    fn written(text: &str, slot: Slot, endpoint: &Endpoint, origin: &Origin) -> Option<Self> {
        match text
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix('}'))
            .map(|name| name.trim_end_matches('?'))
        {
            Some(name) => is_variable(name).then(|| Self::Variable(name.to_owned(), slot, origin.clone())),
            None => {
                (!text.is_empty()).then(|| Self::Copied(Secret::copied(&origin.file, endpoint, text), slot))
            }
        }
    }
}

fn in_variables(names: &[&str]) -> Vec<Mirror> {
    let of = |name: &&str| {
        let origin = Origin { file: format!("${name}").into(), title: format!("${name}"), is_owners: true };
        let urls = env::var(name).unwrap_or_default();
        urls.split([' ', ',', '|']).filter_map(|url| Mirror::at(url, &origin)).collect::<Vec<_>>()
    };
    names.iter().flat_map(of).collect()
}

/// The owner's files that exist, and then the project's. One of the owner's that lies in the project is the project's.
fn texts(project: &Project, owners: &[PathBuf], projects: &[&str]) -> Vec<(Origin, String)> {
    let owners = owners.iter().filter_map(|file| {
        let is_owners =
            !file.canonicalize().ok()?.starts_with(&project.root) || home().starts_with(&project.root);
        Some((Origin { file: file.clone(), title: shortened(file), is_owners }, project.owners_text(file)?))
    });
    let projects = projects.iter().filter_map(|&file| {
        Some((
            Origin { file: project.root.join(file), title: file.to_owned(), is_owners: false },
            project.text(file)?,
        ))
    });
    owners.chain(projects).collect()
}

/// The keys of every section. pip's dialect continues a value on an indented line, and has `:` for `=`.
fn ini(project: &Project, origin: &Origin, text: &str, is_pips: bool) -> Option<Settings> {
    let mut dialect = Ini::new_cs().defaults();
    dialect.delimiters = if is_pips { vec!['=', ':'] } else { vec!['='] };
    dialect.multiline = is_pips;
    dialect.case_sensitive = !is_pips;
    dialect.enable_inline_comments = !is_pips;
    let sections = project.checked(&origin.title, Ini::new_from_defaults(dialect).read(text.to_owned()))?;
    let sections: BTreeMap<_, _> = sections.into_iter().collect();
    let mut settings = Settings::new();
    for (key, value) in sections.into_values().flatten() {
        let all = settings.entry(key).or_default();
        *all = format!("{all} {}", value.unwrap_or_default().trim_matches(['"', '\''])).trim().to_owned();
    }
    Some(settings)
}

fn items<'a>(tree: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    tree.get(key).and_then(Value::as_array).into_iter().flatten()
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(|| "/nonexistent".into())
}

fn config() -> PathBuf {
    env::var_os("XDG_CONFIG_HOME")
        .filter(|folder| !folder.is_empty())
        .map_or(home().join(".config"), PathBuf::from)
}
