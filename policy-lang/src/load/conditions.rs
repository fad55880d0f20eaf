//! Reads a rule's `query`, `json`, `git`, `graphql`, `mcp` and `databases`.

use std::sync::Arc;

use super::draft::set;
use crate::Verb;
use crate::condition::{
    Accepted, Conditions, Git, GraphQl, Key, Keys, Mcp, Number, Protocol, Segment, Values,
};
use crate::diagnostic::Mistake;
use crate::pattern::TextPattern;
use crate::syntax::document::{Scalar, Table, Value};

const MAX_SEGMENTS: usize = 16;

type ReadProtocol = fn(Value<'_>, &Context) -> Option<Protocol>;

struct Context {
    is_loose: bool,
    has_paths: bool,
}

/// `Some(None)` if the rule has none, and `None` if they had a mistake.
pub(super) fn read(
    table: &mut Table<'_>,
    is_loose: bool,
    has_paths: bool,
) -> Option<Option<Arc<Conditions>>> {
    let readers: [(_, ReadProtocol); 4] = [
        ("git", git),
        ("graphql", graphql),
        ("mcp", mcp),
        ("databases", |list, _| Some(Protocol::Databases(patterns(list)?))),
    ];
    let written: Vec<_> =
        readers.into_iter().filter_map(|(key, read)| Some((key, table.take(key)?, read))).collect();
    let query = table.take("query").map_or(Some(Keys::default()), |value| keys(value, false));
    let json = table.take("json").map_or(Some(Keys::default()), |value| keys(value, true));
    let protocol = match written.as_slice() {
        [] => None,
        [(_, value, read)] => Some(read(*value, &Context { is_loose, has_paths })?),
        [(first, ..), (second, value, _), ..] => {
            let cause = format!("a rule cannot have both `{first}` and `{second}`");
            return value.reject(Mistake::new(cause, "give each a rule of its own"));
        }
    };
    let conditions = Conditions { is_loose, query: query?, json: json?, protocol };
    Some((conditions != Conditions { is_loose, ..Conditions::default() }).then(|| Arc::new(conditions)))
}

fn git(value: Value<'_>, context: &Context) -> Option<Protocol> {
    let mut table = value.table()?;
    let repositories = if context.is_loose {
        table.take("repositories")
    } else {
        table.require("repositories", r#"add repositories = ["OWNER/REPO"], or ["**"] for any"#)
    };
    let repositories = match repositories {
        Some(list) => set(list, |item| item.parse(repository)),
        None => repository("**").ok().map(|any| vec![any]),
    };
    let push = table.take("push").map_or(Some(Vec::new()), |list| set(list, |item| item.parse(reference)));
    let [delete, options] = ["delete", "options"].map(|key| table.take(key).map_or(Some(false), Value::flag));
    let is_clean = table.finish();
    let git = Git { repositories: repositories?, push: push?, delete: delete?, options: options? };
    if !context.is_loose && git.push.is_empty() && (git.delete || git.options) {
        let fix = r#"add the refs, as in push = ["refs/heads/agent/**"]"#;
        return value
            .reject(Mistake::new("`delete` and `options` are about pushes, and this allows none", fix));
    }
    is_clean.then_some(Protocol::Git(git))
}

fn repository(text: &str) -> Result<TextPattern, Mistake> {
    if text.contains([':', '@']) || text.trim_matches('/').is_empty() {
        let fix = "write the URL's path, as in \"acme/widgets\", and put the host in `hosts`";
        return Err(Mistake::new("this is not a repository's path", fix));
    }
    let path = text.trim_matches('/');
    TextPattern::parse_segments(path.strip_suffix(".git").unwrap_or(path))
}

fn reference(text: &str) -> Result<TextPattern, Mistake> {
    if !text.starts_with("refs/") && text != "**" {
        let fix = format!("write \"refs/heads/{text}\" for a branch, or \"refs/tags/{text}\" for a tag");
        return Err(Mistake::new(format!("`{text}` is not the full name of a ref"), fix));
    }
    TextPattern::parse_segments(if text == "**" { "refs/**" } else { text })
}

fn graphql(value: Value<'_>, context: &Context) -> Option<Protocol> {
    const KINDS: [(&str, Verb); 3] =
        [("query", Verb::Query), ("mutation", Verb::Mutation), ("subscription", Verb::Subscription)];
    let mut table = value.table()?;
    let operations = table
        .require("operations", r#"add operations = ["query"], or ["query", "mutation"]"#)
        .and_then(|list| set(list, |item| item.choice(&KINDS)));
    let fields = optional_patterns(&mut table, "fields");
    table.finish().then_some(Protocol::GraphQl(GraphQl {
        operations: operations?,
        fields: fields?,
        has_paths: context.has_paths || context.is_loose,
    }))
}

fn mcp(value: Value<'_>, context: &Context) -> Option<Protocol> {
    let mut table = value.table()?;
    let [tools, prompts, resources] =
        ["tools", "prompts", "resources"].map(|key| optional_patterns(&mut table, key));
    let arguments = table.take("arguments").map_or(Some(Keys::default()), |value| keys(value, true));
    let (is_clean, has_paths) = (table.finish(), context.has_paths);
    let mcp =
        Mcp { tools: tools?, arguments: arguments?, prompts: prompts?, resources: resources?, has_paths };
    let covers_nothing = mcp.prompts.is_empty() && mcp.resources.is_empty();
    if is_clean && mcp.tools.is_empty() && (covers_nothing || !mcp.arguments.is_empty()) {
        return value
            .reject(Mistake::new("`tools` is missing", r#"add tools = ["get_*"], or ["*"] for any"#));
    }
    is_clean.then_some(Protocol::Mcp(mcp))
}

fn optional_patterns(table: &mut Table<'_>, key: &'static str) -> Option<Vec<TextPattern>> {
    table.take(key).map_or(Some(Vec::new()), patterns)
}

fn patterns(list: Value<'_>) -> Option<Vec<TextPattern>> {
    set(list, |item| item.parse(TextPattern::parse))
}

fn keys(table: Value<'_>, is_nested: bool) -> Option<Keys> {
    let mut found = Vec::new();
    add_keys(table, "", is_nested, &mut found);
    let mut keys: Vec<Key> = found.into_iter().collect::<Option<_>>()?;
    keys.sort();
    if let Some([key, _]) = keys.windows(2).find(|pair| matches!(pair, [a, b] if a.name == b.name)) {
        return table.reject(Mistake::new(format!("`{}` is here twice", key.name), "list its values once"));
    }
    Some(Keys(keys))
}

/// TOML makes tables of `a.b = 1`, which means what `"a.b" = 1` does.
fn add_keys(table: Value<'_>, prefix: &str, is_nested: bool, found: &mut Vec<Option<Key>>) {
    let entries: Vec<_> = table.table().into_iter().flat_map(Table::into_entries).collect();
    if entries.is_empty() {
        let mistake =
            Mistake::new("this table has no keys", r#"add one, as in { currency = ["eur"] }, or remove it"#);
        found.push(if table.is_table() { table.reject(mistake) } else { None });
    }
    for (name, value) in entries {
        let name = format!("{prefix}{name}");
        let is_operator = |table: Table<'_>| table.keys().any(|key| matches!(key, "min" | "max" | "not"));
        if value.is_table() && !value.table().is_some_and(is_operator) {
            add_keys(value, &format!("{name}."), is_nested, found);
        } else {
            let path =
                if is_nested { value.check(path(&name)) } else { Some(vec![Segment::Name(name.clone())]) };
            found.push(path.zip(values(value)).map(|(path, values)| Key { name, path, values }));
        }
    }
}

fn path(key: &str) -> Result<Vec<Segment>, Mistake> {
    let segment = |text: &str| match text {
        "*" => Some(Segment::Each),
        _ if text.is_empty() || text.contains(['*', '[', ']']) => None,
        name => Some(Segment::Name(name.to_owned())),
    };
    key.split('.').map(segment).collect::<Option<Vec<_>>>().filter(|it| it.len() <= MAX_SEGMENTS).ok_or_else(
        || {
            let fix = format!(
                "join up to {MAX_SEGMENTS} names with dots, with `*` for each item: \"items.*.kind\""
            );
            Mistake::new(format!("`{key}` is not a key"), fix)
        },
    )
}

fn values(value: Value<'_>) -> Option<Values> {
    if value.is_table()
        && let Some(mut table) = value.table().filter(|table| table.keys().any(|key| key == "not"))
    {
        let accepted = table.take("not").and_then(|list| set(list, accepted));
        return table.finish().then_some(Values { is_negated: true, accepted: accepted? });
    }
    Some(Values { is_negated: false, accepted: set(value, accepted)? })
}

fn accepted(value: Value<'_>) -> Option<Accepted> {
    if value.is_table() {
        let mut table = value.table()?;
        let [min, max] =
            ["min", "max"].map(|key| table.take(key).map_or(Some(None), |it| number(it).map(Some)));
        return match (table.finish().then_some(min?)?, max?) {
            (None, None) => value.reject(Mistake::new("this range has no ends", "add `min` or `max`")),
            (Some(min), Some(max)) if min > max => {
                value.reject(Mistake::new("`min` is above `max`", "swap them"))
            }
            (min, max) => Some(Accepted::Range { min, max }),
        };
    }
    match value.scalar()? {
        Scalar::Text(text) => value.check(TextPattern::parse(text)).map(Accepted::Text),
        Scalar::Flag(flag) => Some(Accepted::Flag(flag)),
        Scalar::Number(_) => number(value).map(|it| Accepted::Range { min: Some(it), max: Some(it) }),
    }
}

fn number(value: Value<'_>) -> Option<Number> {
    let number = match value.scalar()? {
        Scalar::Number(text) => Number::parse(text.trim_start_matches('+')),
        _ => None,
    };
    number.or_else(|| {
        value.reject(Mistake::new("this is not a number", "write one such as 100 or 9.5, without quotes"))
    })
}
