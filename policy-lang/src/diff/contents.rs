//! The ways in which one request can stand to several conditions.
//!
//! Each way that an example shows is certain. Every other is doubtful, unless the conditions plainly rule it out.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::samples::Sample;
use crate::condition::{Conditions, Facts, Fit, Flaw, Key, Keys, Protocol, Segment};
use crate::{Findings, Operation, Verb, Wanted};

const MAX_CONDITIONS: usize = 10;
const MAX_EXAMPLES: usize = 20_000;

/// `None` if there are too many.
pub(super) fn ways(Wanted(all): &Wanted) -> Option<Vec<Sample<Findings>>> {
    if all.len() > MAX_CONDITIONS {
        return None;
    }
    let mut examples = BTreeMap::<_, BTreeMap<_, _>>::new();
    for_each_example(all, |facts, label| {
        let fits = all.iter().map(|one| one.fit(facts.clone(), &mut Vec::new())).collect::<Vec<_>>();
        if fits.iter().all(|fit| matches!(fit, Fit::Yes | Fit::No)) {
            // One for each kind of operation, or a fetch would stand for a push.
            let operations =
                facts.operations.and_then(Result::ok).flatten().filter(|_| fits.contains(&Fit::Yes));
            let verb = operations.and_then(<[_]>::last).map(|last| last.verb);
            examples.entry(fits).or_default().entry(verb).or_insert_with(label);
        }
    });
    let joined = |labels: BTreeMap<_, String>| {
        labels.into_values().collect::<Vec<_>>().join(" or ").replace(" or such as ", " or ")
    };
    let mut ways: BTreeMap<_, _> =
        examples.into_iter().map(|(fits, labels)| (fits, (joined(labels), false))).collect();
    let pairs = || all.iter().enumerate().flat_map(|a| all.iter().enumerate().map(move |b| (a, b)));
    let impossible: Vec<_> = pairs()
        .filter(|((a, _), (b, _))| a != b)
        .flat_map(|((a, first), (b, second))| {
            let (a, b) = (1_u32 << a, 1_u32 << b);
            [first.contain(second).then_some((a | b, b)), first.exclude(second).then_some((a | b, a | b))]
        })
        .flatten()
        .collect();
    for way in (0..1_u32 << all.len()).filter(|way| !impossible.iter().any(|(of, is)| way & of == *is)) {
        let fits: Vec<Fit> = (0..all.len()).map(|at| (way >> at & 1 == 1).into()).collect();
        let label = all.iter().zip(&fits).filter(|(_, fit)| **fit == Fit::Yes).map(|(it, _)| it.to_string());
        let label = Some(label.collect::<Vec<_>>().join(" and ")).filter(|it| !it.is_empty());
        ways.entry(fits).or_insert((label.unwrap_or_else(|| "other content".to_owned()), true));
    }
    let flawed = all.iter().map(|_| Fit::Flawed(Flaw::ambiguous(""))).collect();
    ways.entry(flawed).or_insert(("content that cannot be read".to_owned(), true));

    let sample = |(fits, (label, is_doubtful)): (Vec<Fit>, _)| {
        let value = Findings { fits: all.iter().cloned().zip(fits).collect(), ..Findings::default() };
        Sample { label, value, is_doubtful }
    };
    Some(ways.into_iter().map(sample).collect())
}

fn for_each_example(all: &[Arc<Conditions>], mut visit: impl FnMut(Facts<'_>, &dyn Fn() -> String)) {
    let protocols: Vec<_> = all.iter().filter_map(|one| one.protocol.as_ref()).collect();
    let of_tools = protocols
        .iter()
        .filter_map(|one| if let Protocol::Mcp(it) = one { Some(&it.arguments) } else { None });
    let arguments = documents(of_tools.collect());
    let with_arguments = |operations: Vec<Operation>| match operations.as_slice() {
        [tool] if tool.verb == Verb::Tool => {
            let call = |json: &Value| vec![Operation { arguments: Some(json.to_string()), ..tool.clone() }];
            arguments.iter().map(call).collect()
        }
        _ => vec![operations],
    };
    let named = Protocol::examples(&protocols).into_iter().flat_map(with_arguments).map(Some);
    let queries: Vec<_> =
        documents(all.iter().map(|one| &one.query).collect()).iter().map(as_query).collect();
    let bodies: Vec<_> =
        documents(all.iter().map(|one| &one.json).collect()).iter().map(Value::to_string).collect();

    let each = queries.len() * bodies.len();
    for operations in [None].into_iter().chain(named).take(MAX_EXAMPLES / each) {
        for (query, body) in queries.iter().flat_map(|query| bodies.iter().map(move |body| (query, body))) {
            let label = || {
                let arguments = operations.iter().flatten().filter_map(|it| it.arguments.clone());
                let names = operations.iter().flat_map(|it| Operation::action(it));
                let parts = names.chain(arguments).chain([format!("?{query}"), body.clone()]);
                let parts: Vec<_> = parts.filter(|it| it != "?" && it != "{}").collect();
                if parts.is_empty() {
                    "other content".to_owned()
                } else {
                    format!("such as `{}`", parts.join(" "))
                }
            };
            let operations = Some(Ok(operations.as_deref()));
            visit(Facts { query: Some(query), json: Some(Ok(body)), operations }, &label);
        }
    }
}

/// For each table: a document that has its first value at each key, with each value in turn at one key.
fn documents(tables: Vec<&Keys>) -> Vec<Value> {
    let empty = || Value::Object(serde_json::Map::new());
    let mut documents = vec![empty()];
    for table in tables.iter().filter(|table| !table.is_empty()) {
        let mut base = empty();
        table
            .0
            .iter()
            .for_each(|key| put(&mut base, &key.path, key.values.examples().into_iter().next().into()));
        for Key { path, values, .. } in tables.iter().flat_map(|table| &table.0) {
            for (value, start) in
                values.examples().into_iter().flat_map(|it| [(it.clone(), empty()), (it, base.clone())])
            {
                documents.push(start);
                documents.last_mut().into_iter().for_each(|document| put(document, path, value.clone()));
            }
        }
    }
    documents
}

fn put(place: &mut Value, path: &[Segment], value: Value) {
    match (path.split_first(), place) {
        (None, place) => *place = value,
        (Some((Segment::Name(name), rest)), Value::Object(members)) => {
            put(members.entry(name).or_insert(Value::Null), rest, value);
        }
        (Some((Segment::Each, rest)), Value::Array(items)) => {
            items.iter_mut().for_each(|item| put(item, rest, value.clone()));
        }
        (Some((segment, _)), place) => {
            *place = if *segment == Segment::Each {
                vec![Value::Null].into()
            } else {
                serde_json::Map::new().into()
            };
            put(place, path, value);
        }
    }
}

fn as_query(document: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let pairs = document.as_object().into_iter().flatten().map(|(name, value)| (name, text(value)));
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}
