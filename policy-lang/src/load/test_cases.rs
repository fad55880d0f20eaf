//! Reads one `[[test]]` table.

use std::net::IpAddr;

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use crate::diagnostic::Mistake;
use crate::syntax::document::{Table, Value};
use crate::syntax::words;
use crate::target::TestCase;
use crate::{Operation, Reason, Target};

pub(super) fn read(mut table: Table<'_>) -> Option<TestCase> {
    let text = |value: Value<'_>| value.text().map(str::to_owned);
    let texts = |list: Value<'_>| list.items().into_iter().filter_map(text).collect::<Vec<_>>();
    let name = table.take("name").and_then(|value| value.parse(words::label));
    let program = table.require("program", r#"add program = "curl""#).and_then(text);
    let launched_by = table.take("launched_by").map(texts).unwrap_or_default();
    let target = table
        .require("request", r#"add request = "GET https://example.com/path", or "HOST:PORT""#)
        .and_then(|value| value.parse(target));
    let body = table.take("body").and_then(text);
    let action = table.take("action").and_then(|value| value.parse(action)).unwrap_or_default();
    let target = target.map(|target| target.with_body(body).doing(action));
    let resolves_to = table.take("resolves_to").and_then(|value| value.parse(address));
    let decision = table
        .require("expect", r#"add expect = "allow" or expect = "deny""#)
        .and_then(|value| value.choice(&[("allow", "allow"), ("ask", "ask"), ("deny", "deny")]));
    let reason = table.take("reason").and_then(|value| value.parse(reason));
    let rule = table.take("rule").and_then(text);
    let secrets = table.take("secret").map(texts);
    let place = table.place().clone();
    table.finish();
    Some(TestCase {
        name,
        place,
        program: program?,
        launched_by,
        target: target?,
        resolves_to,
        decision: decision?,
        reason,
        rule,
        secrets,
    })
}

fn target(text: &str) -> Result<Target, Mistake> {
    match text.trim().split_once(' ') {
        Some((method, url)) => Target::read(Some(method), url.trim()),
        None => Target::read(None, text.trim()),
    }
}

fn action(text: &str) -> Result<Vec<Operation>, Mistake> {
    Operation::parse_action(text).map_err(|error| Mistake::new("`action` cannot be read", error.to_string()))
}

fn address(text: &str) -> Result<IpAddr, Mistake> {
    text.parse()
        .map_err(|_| Mistake::new(format!("`{text}` is not an IP address"), "write one such as 10.1.2.3"))
}

fn reason(text: &str) -> Result<Reason, Mistake> {
    Reason::deserialize(StrDeserializer::<Error>::new(text)).map_err(|_| {
        Mistake::new(
            format!("`{text}` is not a reason"),
            "write one as the log does, such as \"host_not_allowed\"",
        )
    })
}
