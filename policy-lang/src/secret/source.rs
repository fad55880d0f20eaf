//! Where a secret is kept: the `from` key.

use std::fmt;
use std::path::{Path, PathBuf};

use super::literal;
use crate::diagnostic::Mistake;
use crate::syntax::document::Value;
use crate::syntax::{paths, words};

/// Where a secret's value is read from. Displays as the policy spells it, less a command's arguments.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SecretSource {
    /// A variable of the owner's environment.
    Env(String),
    /// A file, by absolute path.
    File(PathBuf),
    /// One variable of a dotenv file.
    Dotenv {
        /// The file, by absolute path.
        path: PathBuf,
        /// The variable.
        name: String,
    },
    /// One value in a JSON or TOML file.
    Field {
        /// The file, by absolute path.
        path: PathBuf,
        /// A JSON pointer.
        pointer: String,
    },
    /// The first of these that holds a value.
    FirstOf(Vec<Self>),
    /// The output of a program.
    Command {
        /// A bare name or an absolute path.
        program: PathBuf,
        /// Its arguments.
        arguments: Vec<String>,
    },
    /// A value that was given under this name when the cell was made.
    Supplied(String),
    /// An entry of the embedded store.
    Store(String),
    /// A field of a key/value secret in HashiCorp Vault or OpenBao.
    Vault {
        /// The mount, then the path within it.
        path: String,
        /// The field.
        field: String,
    },
    /// A secret in AWS Secrets Manager.
    Aws {
        /// Its name or ARN.
        id: String,
        /// A field of it, if it is a JSON object.
        field: Option<String>,
    },
    /// The owner's SSH agent, which signs and gives no value. It uses the key with this fingerprint, or else any.
    SshAgent(Option<String>),
}

impl SecretSource {
    /// The entries of a list, or else this one source.
    pub fn alternatives(&self) -> &[Self] {
        if let Self::FirstOf(sources) = self { sources } else { std::slice::from_ref(self) }
    }

    /// Whether it is the owner's SSH agent, or a list with that in it.
    pub(crate) fn is_ssh_agent(&self) -> bool {
        self.alternatives().iter().any(|source| matches!(source, Self::SshAgent(_)))
    }

    pub(crate) fn in_full(&self) -> String {
        match self {
            Self::Command { arguments, .. } => format!("{self} {}", crate::text::toml_list(arguments)),
            Self::FirstOf(sources) => sources.iter().map(Self::in_full).collect::<Vec<_>>().join(" or "),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(formatter, "env:{name}"),
            Self::File(path) => write!(formatter, "file:{}", path.display()),
            Self::Dotenv { path, name } => write!(formatter, "dotenv:{}#{name}", path.display()),
            Self::Command { program, .. } => write!(formatter, "command:{}", program.display()),
            Self::Field { path, pointer } => write!(formatter, "field:{}#{pointer}", path.display()),
            Self::FirstOf(sources) => {
                formatter.write_str(&sources.iter().map(Self::to_string).collect::<Vec<_>>().join(" or "))
            }
            Self::Supplied(name) => write!(formatter, "supplied:{name}"),
            Self::Store(name) => write!(formatter, "store:{name}"),
            Self::Vault { path, field } => write!(formatter, "vault:{path}#{field}"),
            Self::Aws { id, field: Some(field) } => write!(formatter, "aws:{id}#{field}"),
            Self::Aws { id, field: None } => write!(formatter, "aws:{id}"),
            Self::SshAgent(Some(fingerprint)) => write!(formatter, "ssh-agent:{fingerprint}"),
            Self::SshAgent(None) => formatter.write_str("ssh-agent"),
        }
    }
}

pub(super) fn read(value: Value<'_>) -> Option<SecretSource> {
    read_each(value, read_one)
}

/// The `from` of `secret`, where a bare `supplied` means the value of that name.
pub(super) fn read_own(value: Value<'_>, secret: &str) -> Option<SecretSource> {
    read_each(value, |one| match one.text()? {
        "supplied" => Some(SecretSource::Supplied(secret.to_owned())),
        _ => read_one(one),
    })
}

fn read_each(value: Value<'_>, read: impl Fn(Value<'_>) -> Option<SecretSource>) -> Option<SecretSource> {
    let sources: Vec<_> = value.items().into_iter().map(read).collect();
    let mut sources: Vec<_> = sources.into_iter().collect::<Option<_>>()?;
    match sources.len() {
        0 => value.reject(Mistake::new("this list is empty", "name where the value is kept")),
        1 => sources.pop(),
        _ => Some(SecretSource::FirstOf(sources)),
    }
}

fn read_one(value: Value<'_>) -> Option<SecretSource> {
    value.check(match value.text()?.split_once(':') {
        Some(("env", name)) => words::variable_name(name).map(SecretSource::Env),
        Some(("file", path)) => paths::absolute(path, value.directory()).map(SecretSource::File),
        Some(("dotenv", reference)) => dotenv(reference, value.directory()),
        Some(("field", reference)) => field(reference, value.directory()),
        Some(("command", line)) => command(line, value.directory()),
        Some(("supplied", name)) => words::label(name).map(SecretSource::Supplied),
        Some(("store", name)) => words::label(name).map(SecretSource::Store),
        Some(("vault", reference)) => vault(reference),
        Some(("aws", reference)) => aws(reference),
        Some(("ssh-agent", fingerprint)) => agent_key(fingerprint),
        None if value.text()? == "ssh-agent" => Ok(SecretSource::SshAgent(None)),
        _ => {
            return value.reject_unquoted(Mistake::new(
                "this must say where the value is kept, and never holds the value itself",
                "start it with env:, file:, dotenv:, field:, command:, store:, vault: or aws:, or write supplied or ssh-agent",
            ));
        }
    })
}

fn dotenv(reference: &str, directory: &Path) -> Result<SecretSource, Mistake> {
    let (path, name) = reference.rsplit_once('#').ok_or_else(|| {
        Mistake::new("a dotenv secret needs a file and a variable", r#"write it as in "dotenv:.env#API_KEY""#)
    })?;
    Ok(SecretSource::Dotenv { path: paths::absolute(path, directory)?, name: words::variable_name(name)? })
}

fn field(reference: &str, directory: &Path) -> Result<SecretSource, Mistake> {
    let (path, keys) = reference.split_once("#/").ok_or_else(|| {
        let fix = r#"write it as in "field:~/.tool/auth.json#/tokens/access""#;
        Mistake::new("a field needs a file and a JSON pointer", fix)
    })?;
    Ok(SecretSource::Field { path: paths::movable(path, directory)?, pointer: format!("/{keys}") })
}

pub(super) fn command(line: &str, directory: &Path) -> Result<SecretSource, Mistake> {
    let mut words = shlex::split(line).unwrap_or_default().into_iter();
    let program = words.next().filter(|program| !program.is_empty()).ok_or_else(|| {
        Mistake::new(
            "this command is empty or has an open quote",
            r#"write it as in "command:gh auth token""#,
        )
    })?;
    let arguments: Vec<_> = words.collect();
    if let Some(operator) =
        arguments.iter().find(|word| ["|", "||", "&&", ";", "<", ">"].contains(&word.as_str()))
    {
        let fix = "put the steps in a script, and name that";
        return Err(Mistake::new(format!("no shell runs this command, so `{operator}` means nothing"), fix));
    }
    let is_unexpanded = |word: &&String| {
        word.split(['=', '/']).any(literal::is_variable)
            && !word.contains(' ')
            && !line.contains(&format!("'{word}'"))
    };
    if let Some(word) = arguments.iter().find(is_unexpanded) {
        let fix =
            r#"spell the value out, use from = "env:NAME", or put it in single quotes if it is meant so"#;
        return Err(Mistake::new(format!("no shell runs this command, so `{word}` is not expanded"), fix));
    }
    let program = if program.contains('/') { paths::absolute(&program, directory)? } else { program.into() };
    Ok(SecretSource::Command { program, arguments })
}

fn vault(reference: &str) -> Result<SecretSource, Mistake> {
    let is_path =
        |path: &str| path.contains('/') && path.split('/').all(|part| !["", ".", ".."].contains(&part));
    match reference.split_once('#') {
        Some((path, field)) if is_path(path) && !field.is_empty() => {
            Ok(SecretSource::Vault { path: path.into(), field: field.into() })
        }
        _ => Err(Mistake::new(
            "a Vault secret needs a mount, a path and a field",
            r#"write it as in "vault:secret/agents/openai#key""#,
        )),
    }
}

fn aws(reference: &str) -> Result<SecretSource, Mistake> {
    let (id, field) = reference.split_once('#').map_or((reference, None), |(id, field)| (id, Some(field)));
    if id.is_empty() || field == Some("") {
        let fix = r#"write "aws:NAME_OR_ARN", or "aws:NAME_OR_ARN#FIELD" for a JSON secret"#;
        return Err(Mistake::new("this names no secret in AWS Secrets Manager", fix));
    }
    Ok(SecretSource::Aws { id: id.into(), field: field.map(Into::into) })
}

fn agent_key(fingerprint: &str) -> Result<SecretSource, Mistake> {
    let digest = fingerprint.strip_prefix("SHA256:").unwrap_or(fingerprint).trim_end_matches('=');
    if digest.len() != 43 || !digest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(&byte))
    {
        let fix =
            r#"copy it from `ssh-add -l`, as in "ssh-agent:SHA256:...", or write "ssh-agent" for any key"#;
        return Err(Mistake::new("this is not the SHA256 fingerprint of a key", fix));
    }
    Ok(SecretSource::SshAgent(Some(format!("SHA256:{digest}"))))
}
