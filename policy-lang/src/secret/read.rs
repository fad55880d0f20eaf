//! Reads `[secret.NAME]` tables, and the `inject` of a secret or a rule.

use super::{Foreign, Inject, Secret, SecretSource};
use crate::diagnostic::Mistake;
use crate::load::document::{Table, Value};
use crate::load::{paths, words};

const INJECT_FORMS: &str =
    r#"write "bearer", { header = "x-api-key" }, { basic = "USER" } or { query = "key" }"#;

/// Headers that frame or route a request, which a secret must not overwrite.
const RESERVED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// `None` if a mistake was reported.
pub(crate) fn secret(name: &str, mut table: Table<'_>) -> Option<Secret> {
    let source = table.require("from", r#"add from = "env:NAME" or from = "file:PATH""#).and_then(source);
    let inject = table.take("inject").map(inject);
    let env = table.take("env").and_then(|value| value.parse(words::variable_name));
    let choices = [("deny", Foreign::Deny), ("replace", Foreign::Replace), ("pass", Foreign::Pass)];
    let foreign = table.take("foreign").and_then(|value| value.choice(&choices)).unwrap_or_default();
    table.refuse_unbuilt("ttl", "remove it: a secret is read once, when the cell starts");
    table.finish();

    let inject = match inject {
        Some(written) => Some(written?),
        None => None,
    };
    Some(Secret { name: name.to_owned(), source: source?, inject, env, foreign })
}

fn source(value: Value<'_>) -> Option<SecretSource> {
    match value.text()?.split_once(':') {
        Some(("env", name)) => value.check(words::variable_name(name)).map(SecretSource::Env),
        Some(("file", path)) => value.check(paths::absolute(path, value.directory())).map(SecretSource::File),
        Some((kind @ ("command" | "store" | "vault" | "aws"), _)) => value.reject(Mistake::new(
            format!("`{kind}:` secrets are not supported by this version of cellgate"),
            r#"use "env:NAME" or "file:PATH""#,
        )),
        _ => value.reject_unquoted(Mistake::new(
            "`from` must say where the secret is kept, and never holds the secret itself",
            r#"write "env:NAME" or "file:PATH""#,
        )),
    }
}

pub(crate) fn inject(value: Value<'_>) -> Option<Inject> {
    if !value.is_table() {
        return match value.text()? {
            kind if kind.eq_ignore_ascii_case("bearer") => Some(Inject::Bearer),
            kind => value.reject(Mistake::new(format!("`{kind}` is not a way to inject"), INJECT_FORMS)),
        };
    }
    let mut table = value.table()?;
    let keys = (table.take("header"), table.take("prefix"), table.take("basic"), table.take("query"));
    if !table.finish() {
        return None;
    }
    match keys {
        (Some(name), prefix, None, None) => {
            let prefix = prefix.map_or(Some(String::new()), |prefix| prefix.parse(header_prefix));
            Some(Inject::Header { name: name.parse(header_name)?, prefix: prefix? })
        }
        (None, None, Some(user), None) => user.parse(basic_user).map(|user| Inject::Basic { user }),
        (None, None, None, Some(name)) => name.parse(query_name).map(|name| Inject::Query { name }),
        _ => value.reject(Mistake::new("`inject` must name exactly one place", INJECT_FORMS)),
    }
}

fn header_name(text: &str) -> Result<String, Mistake> {
    let name = text.to_ascii_lowercase();
    if !words::is_http_token(&name) || RESERVED_HEADERS.contains(&name.as_str()) {
        let fix = "name the header that the API reads its key from, such as x-api-key";
        return Err(Mistake::new(format!("`{text}` is not a header that can carry a secret"), fix));
    }
    Ok(name)
}

fn header_prefix(text: &str) -> Result<String, Mistake> {
    if !text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        return Err(Mistake::new("this prefix cannot stand in a header", "use printable ASCII only"));
    }
    Ok(text.to_owned())
}

fn basic_user(text: &str) -> Result<String, Mistake> {
    if text.contains(|character: char| character == ':' || character.is_control()) {
        let fix = "give only the user name: the secret is the password";
        return Err(Mistake::new("a Basic user name cannot hold a colon or a control character", fix));
    }
    Ok(text.to_owned())
}

fn query_name(text: &str) -> Result<String, Mistake> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)) {
        let fix = "use letters, digits, `-`, `.`, `_` and `~`";
        return Err(Mistake::new(format!("`{text}` is not the name of a query parameter"), fix));
    }
    Ok(text.to_owned())
}
