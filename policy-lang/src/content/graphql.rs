//! The root fields of a GraphQL request. Every operation in a document counts, whichever `operationName` picks.

use std::collections::{BTreeSet, HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, Selection, SelectionSet};

use super::{Content, Read, batch, ends_in};
use crate::condition::{Flaw, is_same_name, members, parameters};
use crate::{Operation, Request, Verb};

/// For all the documents of one request. A syntax tree takes some fifty times the memory of its text.
const MAX_KIB: usize = 256;
const MAX_DEPTH: usize = 100;
/// How servers name a stored query. Some run it in place of the one that is sent.
const PERSISTED: [&str; 7] = ["id", "docId", "documentId", "queryId", "hash", "sha256Hash", "persistedQuery"];

/// For an `[[allow]]`. Elsewhere on the host, a request that carries a query could do anything.
pub(super) fn may_be_endpoint(request: Request<'_>, has_paths: bool) -> bool {
    matches!(request.method, "GET" | "POST")
        && (has_paths || ends_in(request, &["", "graphql", "graphql.json", "gql"]))
}

pub(super) fn read<'a>(content: &Content<'a>, text: &'a str) -> Result<Option<Read>, Flaw> {
    content.check_no_upgrade()?;
    if text.is_empty() && content.query.is_empty() {
        return Ok(None);
    }
    let (mut documents, mut values) = (Vec::new(), Vec::new());
    for (name, value, is_usual) in parameters(content.query) {
        check_not_persisted(&name)?;
        match &*name {
            "query" if is_usual && text.is_empty() && documents.is_empty() => {
                documents.push(value.into_owned())
            }
            "extensions" => members(&value)?.names().try_for_each(check_not_persisted)?,
            _ if is_query(&name) => return Err(two_queries()),
            _ => {}
        }
    }
    if content.form(text).any(|name| is_query(&name) || check_not_persisted(&name).is_err()) {
        return Err(two_queries());
    }
    if content.media_type() == "application/graphql" {
        documents.push(text.to_owned());
    } else if !text.is_empty() {
        for message in batch(text)? {
            let message = members(message)?;
            message.names().try_for_each(check_not_persisted)?;
            if let Some(extensions) = message.get("extensions")? {
                members(extensions)?.names().try_for_each(check_not_persisted)?;
            }
            documents.push(message.text("query")?.ok_or_else(no_query)?);
            values.extend(message.get("variables")?.map(|json| format!("variables: {json}")));
        }
    }
    if documents.iter().map(String::len).sum::<usize>() > MAX_KIB << 10 {
        return Err(Flaw::too_large(format!("The GraphQL is longer than {MAX_KIB} KiB")));
    }
    let mut operations = BTreeSet::new();
    documents.iter().try_for_each(|document| add_root_fields(document, &mut operations))?;
    if operations.is_empty() {
        return Err(no_query());
    }
    Ok(Some(Read { operations: operations.into_iter().collect(), values: [documents, values].concat() }))
}

fn is_query(parameter: &str) -> bool {
    is_same_name(parameter.trim().split('[').next().unwrap_or_default(), "query")
}

fn check_not_persisted(name: &str) -> Result<(), Flaw> {
    if PERSISTED.iter().any(|known| is_same_name(name, known)) || name.starts_with("extensions[") {
        return Err(Flaw::ambiguous("What a persisted query does cannot be known; send its text alone"));
    }
    Ok(())
}

fn two_queries() -> Flaw {
    Flaw::ambiguous("The origin could find its GraphQL in more than one place")
}

fn no_query() -> Flaw {
    Flaw::ambiguous("It has no GraphQL operation, so what it does cannot be known")
}

fn add_root_fields(text: &str, found: &mut BTreeSet<Operation>) -> Result<(), Flaw> {
    let invalid = || Flaw::ambiguous("The query is not GraphQL that every server would read alike");
    // Servers differ on which of these end a comment.
    let is_odd =
        |it: char| (it.is_control() && !matches!(it, '\n' | '\t')) || matches!(it, '\u{2028}' | '\u{2029}');
    let text = text.replace("\r\n", "\n");
    let tree = Parser::new(&text).recursion_limit(MAX_DEPTH).parse();
    // Nor do they agree on where a block string ends that has more quotes beside its last three.
    let has_odd_quotes = [r#""""""#, r#"\""""#].iter().any(|quotes| text.contains(quotes));
    if text.contains(is_odd) || has_odd_quotes || tree.errors().len() > 0 {
        return Err(invalid());
    }
    let (mut fragments, mut pending) = (HashMap::new(), Vec::<(Verb, Option<SelectionSet>)>::new());
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                let verb = match operation.operation_type() {
                    Some(kind) if kind.mutation_token().is_some() => Verb::Mutation,
                    Some(kind) if kind.subscription_token().is_some() => Verb::Subscription,
                    _ => Verb::Query,
                };
                pending.push((verb, operation.selection_set()));
            }
            Definition::FragmentDefinition(fragment) => {
                let name = fragment.fragment_name().and_then(|it| it.name()).ok_or_else(invalid)?;
                if fragments.insert(name.text().to_string(), fragment.selection_set()).is_some() {
                    return Err(invalid());
                }
            }
            _ => return Err(invalid()),
        }
    }
    let mut spread = HashSet::new();
    while let Some((verb, selections)) = pending.pop() {
        for selection in selections.ok_or_else(invalid)?.selections() {
            match selection {
                Selection::Field(field) => {
                    found.insert(Operation::new(verb, field.name().ok_or_else(invalid)?.text()));
                }
                Selection::InlineFragment(fragment) => pending.push((verb, fragment.selection_set())),
                Selection::FragmentSpread(it) => {
                    let name =
                        it.fragment_name().and_then(|it| it.name()).ok_or_else(invalid)?.text().to_string();
                    let selections = fragments.get(&name).ok_or_else(invalid)?;
                    pending.extend(spread.insert((verb, name)).then(|| (verb, selections.clone())));
                }
            }
        }
    }
    Ok(())
}
