//! Reads `[secret.NAME]` tables.

use std::time::Duration;

pub(crate) use super::inject::read as inject;
use super::{Foreign, Inject, Secret, SecretKind, SecretSource, kind, placeholder, source};
use crate::diagnostic::Mistake;
use crate::syntax::document::Table;
use crate::syntax::words;

const MAX_TTL: Duration = Duration::from_secs(365 * 24 * 3600);

/// `None` if a mistake was reported that leaves nothing to go on with.
pub(crate) fn secret(name: &str, mut table: Table<'_>) -> Option<Secret> {
    let from = table.require("from", r#"add from = "env:NAME" or from = "file:PATH""#);
    let source = from.and_then(|from| source::read_own(from, name));
    let ttl = table.take("ttl").and_then(|value| value.parse(duration));
    let is_optional = table.take("optional").and_then(|value| value.flag()).unwrap_or_default();
    let written_inject = table.take("inject").map(|value| Some((inject(value)?, value)));
    let choices = [("deny", Foreign::Deny), ("replace", Foreign::Replace), ("pass", Foreign::Pass)];
    let foreign = table.take("foreign").and_then(|value| value.choice(&choices)).unwrap_or_default();
    let placeholder = placeholder::read(name, table.take("placeholder"));
    let variables = table.take("env").into_iter().flat_map(|value| value.items());
    let env = variables.filter_map(|value| value.parse(words::variable_name)).collect();
    let file = table.take("file").and_then(|value| placeholder::read_file(value, &placeholder));
    let kind = kind::read(&mut table);
    table.finish();

    let is_field = |source: &SecretSource| matches!(source, SecretSource::Field { .. });
    if matches!(kind, Some(SecretKind::SignIn(_))) && !source.as_ref()?.alternatives().iter().any(is_field) {
        let fix = r#"write from = "field:PATH#/POINTER", with the place of its access token"#;
        return from?.reject(Mistake::new("`sign_in` renews a token in a file, and this names none", fix));
    }
    let (kind, inject) = match (kind?, written_inject) {
        (kind, None) => {
            let usual = kind.usual_inject();
            (kind, usual)
        }
        (SecretKind::Token, Some(Some((Inject::SigV4, _)))) => {
            (SecretKind::Aws(Box::default()), Some(Inject::SigV4))
        }
        (kind, Some(written)) => {
            let (inject, value) = written?;
            value.check(kind.admits(&inject))?;
            (kind, Some(inject))
        }
    };
    let (name, source) = (name.to_owned(), source?);
    Some(Secret { name, source, kind, ttl, is_optional, inject, foreign, placeholder, env, file })
}

pub(crate) fn duration(text: &str) -> Result<Duration, Mistake> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 24 * 3600)];
    let seconds =
        |(unit, length): (char, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(length);
    let duration = units.into_iter().find_map(seconds).map(Duration::from_secs);
    duration.filter(|&duration| duration <= MAX_TTL).ok_or_else(|| {
        Mistake::new(format!("`{text}` is not a time of up to a year"), r#"write "30s", "5m", "12h" or "7d""#)
    })
}
