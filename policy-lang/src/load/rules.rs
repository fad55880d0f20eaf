//! Reads one `[[allow]]`, `[[ask]]` or `[[deny]]` table.

use bytesize::ByteSize;

use super::conditions;
use super::draft::{items, set};
use crate::diagnostic::Mistake;
use crate::pattern::{HostPattern, PathPattern, PortRange, parse_network};
use crate::rule::{Coverage, Effect, Programs, Treatment};
use crate::source::Location;
use crate::syntax::document::{Table, Value};
use crate::syntax::words;
use crate::{Inject, Selector, secret};

const ALLOW_ONLY: [&str; 6] = ["secret", "inject", "plaintext", "addresses", "inspect", "upload_limit"];
const NEED_INSPECTION: [&str; 10] =
    ["secret", "methods", "paths", "upload_limit", "query", "json", "git", "graphql", "mcp", "databases"];

/// A rule whose secret is still only a name.
pub(super) struct RuleDraft {
    pub(super) name: Option<(String, Location)>,
    pub(super) place: Location,
    pub(super) effect: Effect,
    /// `None` if it had a mistake.
    pub(super) covers: Option<Coverage>,
    pub(super) treatment: Treatment,
    pub(super) secret: Option<SecretUse>,
    pub(super) mentions: Vec<(Selector, Location)>,
}

pub(super) struct SecretUse {
    pub(super) name: String,
    pub(super) place: Location,
    /// The rule's own `inject`: `Some(None)` if it had a mistake.
    pub(super) inject: Option<Option<Inject>>,
    /// Whether the rule lists its `ports`. If not, a login has its protocol's.
    pub(super) has_ports: bool,
}

pub(super) fn read(mut table: Table<'_>, effect: Effect) -> RuleDraft {
    let name = table.take("name").and_then(|value| Some((value.parse(words::label)?, value.place())));
    let (treatment, secret) = match effect {
        Effect::Allow | Effect::Ask => treatment(&mut table),
        Effect::Deny => {
            for key in ALLOW_ONLY {
                let fix = "remove it; a range of addresses to deny goes in `hosts`";
                let fix = if key == "addresses" { fix } else { "remove it, or move it to an [[allow]] rule" };
                table.refuse(key, || Mistake::new(format!("a [[deny]] rule cannot have `{key}`"), fix));
            }
            (Treatment::default(), None)
        }
    };
    let mut mentions = Vec::new();
    let programs = programs(&mut table, &mut mentions);
    let covers = coverage(&mut table, programs, effect, secret.as_ref());
    let has_paths = covers.as_ref().is_some_and(|covers| !covers.paths.is_empty());
    let conditions = conditions::read(&mut table, effect != Effect::Allow, has_paths);
    let covers = covers.zip(conditions).map(|(covers, conditions)| Coverage { conditions, ..covers });
    let place = table.place().clone();
    let is_clean = table.finish();
    RuleDraft { name, place, effect, covers: covers.filter(|_| is_clean), treatment, secret, mentions }
}

pub(super) fn programs(table: &mut Table<'_>, mentions: &mut Vec<(Selector, Location)>) -> Option<Programs> {
    let children = table.take("children").and_then(Value::flag).unwrap_or(false);
    let listed =
        table.require("programs", r#"add programs = ["curl"], or programs = ["*"] for any program"#)?;
    let entries = set(listed, |item| {
        let entry = item.parse(|text| {
            (text != "*").then(|| Selector::parse_in(item.working_directory(), text)).transpose()
        })?;
        mentions.extend(entry.clone().map(|selector| (selector, item.place())));
        Some(entry)
    })?;
    let selectors: Option<Vec<_>> = entries.into_iter().collect();
    Some(selectors.map_or(Programs::Any, |selectors| Programs::Named { selectors, children }))
}

pub(super) fn coverage(
    table: &mut Table<'_>,
    programs: Option<Programs>,
    effect: Effect,
    secret: Option<&SecretUse>,
) -> Option<Coverage> {
    let hosts = table
        .require("hosts", r#"add hosts = ["api.example.com"], or hosts = ["**"] for any name"#)
        .and_then(|list| set(list, |item| host(item, secret)));
    let default_ports = if effect == Effect::Deny { PortRange::ALL } else { PortRange::HTTPS };
    let ports = table
        .take("ports")
        .map_or(Some(vec![default_ports]), |list| set(list, |item| item.parse_number(PortRange::parse)));
    let methods =
        table.take("methods").map_or(Some(Vec::new()), |list| set(list, |item| item.parse(words::method)));
    let paths =
        table.take("paths").map_or(Some(Vec::new()), |list| set(list, |item| item.parse(PathPattern::parse)));
    Some(Coverage {
        programs: programs?,
        hosts: hosts?,
        ports: ports?,
        methods: methods?,
        paths: paths?,
        conditions: None,
    })
}

fn host(item: Value<'_>, secret: Option<&SecretUse>) -> Option<HostPattern> {
    let text = item.text()?;
    if text.contains('@') {
        let fix = "write only the host, and keep any credential in a [secret.NAME] table";
        return item.reject_unquoted(Mistake::new("found a user name where a host belongs", fix));
    }
    let pattern = item.check(HostPattern::parse(text))?;
    match secret {
        Some(SecretUse { name, .. }) if pattern.is_open_to_strangers() => item.reject(Mistake::new(
            format!("secret `{name}` cannot be bound to `{text}`: anyone can own a host there"),
            "list the exact hosts, or put the wildcard under a domain with one owner, not a public suffix",
        )),
        _ => Some(pattern),
    }
}

fn treatment(table: &mut Table<'_>) -> (Treatment, Option<SecretUse>) {
    let opened_for = table.keys().find(|key| NEED_INSPECTION.contains(key));
    let (secret, inject, plaintext) = (table.take("secret"), table.take("inject"), table.take("plaintext"));
    if let (None, Some(inject)) = (secret, inject) {
        inject.reject::<()>(Mistake::new(
            "this rule has no secret to inject",
            "add secret = \"NAME\", or remove `inject`",
        ));
    }
    let allows_plaintext = plaintext.and_then(Value::flag).unwrap_or(false);
    if let Some(plaintext) = plaintext.filter(|_| allows_plaintext && secret.is_none()) {
        plaintext.reject::<()>(Mistake::new(
            "`plaintext` lets a secret go over plain HTTP, and this rule has no secret",
            "remove it; to allow plain HTTP, write ports = [80]",
        ));
    }
    let secret = secret.and_then(|value| {
        Some(SecretUse {
            name: value.text()?.to_owned(),
            place: value.place(),
            inject: inject.map(secret::read::inject),
            has_ports: table.keys().any(|key| key == "ports"),
        })
    });
    let mut addresses: Vec<_> =
        items(table, "addresses").filter_map(|item| item.parse(parse_network)).collect();
    addresses.sort();
    addresses.dedup();
    let treatment = Treatment {
        grant: None,
        addresses,
        inspect: table.take("inspect").and_then(|value| inspect(value, opened_for)),
        plaintext: allows_plaintext,
        upload_limit: table.take("upload_limit").and_then(|value| value.parse_number(byte_count)),
    };
    (treatment, secret)
}

fn inspect(value: Value<'_>, opened_for: Option<&str>) -> Option<bool> {
    match (value.flag()?, opened_for) {
        (false, Some(key)) => value.reject(Mistake::new(
            format!("`inspect = false` cannot hold beside `{key}`, which takes opening TLS"),
            format!("remove it, or remove `{key}` and any other key that looks at requests"),
        )),
        (inspects, _) => Some(inspects),
    }
}

pub(super) fn byte_count(text: &str) -> Result<u64, Mistake> {
    text.parse::<ByteSize>().map(|size| size.as_u64()).map_err(|_| {
        Mistake::new(
            format!("`{text}` is not a size"),
            "write a number of bytes, or one such as \"256 KiB\" or \"10 MB\"",
        )
    })
}
