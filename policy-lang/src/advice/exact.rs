//! The narrowest conditions that cover some operations. A cell chose their names, so none may become a wildcard.

use std::sync::Arc;

use crate::condition::{Conditions, Git, GraphQl, Mcp, Protocol};
use crate::pattern::TextPattern;
use crate::{Operation, Verb};

/// `None` for no operations.
pub(super) fn exact_conditions(operations: &[Operation]) -> Result<Option<Arc<Conditions>>, &'static str> {
    use Verb::{
        Database, Delete, Fetch, Mutation, Prompt, Push, PushOptions, Query, Subscription, Tool, Write,
    };

    let Some(first) = operations.first() else { return Ok(None) };
    let of = |verbs: &'static [Verb]| operations.iter().filter(|it| verbs.contains(&it.verb));
    let names = |verbs, parse: fn(&str) -> Result<TextPattern, _>| {
        let exact =
            |it: &Operation| parse(&it.name).ok().filter(|_| !it.name.contains('*') && !it.name.is_empty());
        let mut names =
            of(verbs).map(exact).collect::<Option<Vec<_>>>().ok_or("no pattern covers just this name")?;
        names.sort();
        names.dedup();
        Ok::<_, &'static str>(names)
    };
    let protocol = match first.verb {
        Fetch | Write if of(&[Write]).count() == operations.len() => {
            return Err("list the refs that it may push in `git`");
        }
        Fetch | Write => Protocol::Git(Git {
            repositories: names(&[Fetch, Write], TextPattern::parse_segments)?,
            push: names(&[Push, Delete], TextPattern::parse_segments)?,
            delete: of(&[Delete]).next().is_some(),
            options: of(&[PushOptions]).next().is_some(),
        }),
        Query | Mutation | Subscription if operations.iter().all(|it| it.verb == first.verb) => {
            let fields = names(&[Query, Mutation, Subscription], TextPattern::parse)?;
            Protocol::GraphQl(GraphQl { operations: vec![first.verb], fields, has_paths: true })
        }
        Tool | Prompt if of(&[Tool, Prompt]).count() == operations.len() => Protocol::Mcp(Mcp {
            tools: names(&[Tool], TextPattern::parse)?,
            prompts: names(&[Prompt], TextPattern::parse)?,
            has_paths: true,
            ..Mcp::default()
        }),
        Database => Protocol::Databases(names(&[Database], TextPattern::parse)?),
        _ => return Err("no rule covers just this action"),
    };
    Ok(Some(Arc::new(Conditions { protocol: Some(protocol), ..Conditions::default() })))
}
