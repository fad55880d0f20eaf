//! The `git`, `graphql`, `mcp` and `databases` keys: which operations each covers.

use std::fmt;

use super::json::Strings;
use super::{Fit, Keys, Seen};
use crate::pattern::TextPattern;
use crate::text::{listed, toml_string};
use crate::{Operation, Verb};

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Protocol {
    Git(Git),
    GraphQl(GraphQl),
    Mcp(Mcp),
    Databases(Vec<TextPattern>),
}

#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Git {
    pub(crate) repositories: Vec<TextPattern>,
    pub(crate) push: Vec<TextPattern>,
    pub(crate) delete: bool,
    pub(crate) options: bool,
}

#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct GraphQl {
    pub(crate) operations: Vec<Verb>,
    /// Empty for any field.
    pub(crate) fields: Vec<TextPattern>,
    /// The rule has `paths`, so any of them may be the endpoint.
    pub(crate) has_paths: bool,
}

#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Mcp {
    pub(crate) tools: Vec<TextPattern>,
    pub(crate) arguments: Keys,
    pub(crate) prompts: Vec<TextPattern>,
    pub(crate) resources: Vec<TextPattern>,
    /// The rule has `paths`, so any of them may be the endpoint.
    pub(crate) has_paths: bool,
}

impl Protocol {
    /// No operations at all are a login that has done nothing yet.
    pub(super) fn fit(&self, operations: &[Operation], is_loose: bool, seen: &mut Seen) -> Fit {
        let is_in_repository = match self {
            Self::Git(git) if is_loose => operations.iter().any(|one| git.is_its_repository(one, true)),
            Self::Git(_) => true,
            _ => !operations.is_empty(),
        };
        let each = operations.iter().map(|one| self.fit_one(one, is_loose, seen));
        Fit::from(is_in_repository).min(Fit::combined(is_loose, each))
    }

    /// Those of `operations` that keep strict conditions from fitting, or that make loose ones fit.
    pub(crate) fn culprits(&self, operations: &[Operation], is_loose: bool) -> Vec<Operation> {
        let is_culprit =
            |one: &&Operation| self.fit_one(one, is_loose, &mut Vec::new()) != Fit::from(!is_loose);
        operations.iter().filter(is_culprit).cloned().collect()
    }

    fn fit_one(&self, operation: &Operation, is_loose: bool, seen: &mut Seen) -> Fit {
        let Operation { verb, name, arguments } = operation;
        let is_in = |patterns: &[TextPattern]| patterns.iter().any(|one| one.matches(name, is_loose));
        Fit::from(match (self, verb) {
            (Self::Git(git), _) => git.covers(operation, is_loose),
            (Self::GraphQl(_), Verb::Query | Verb::Mutation | Verb::Subscription)
                if !is_loose && name == "__typename" =>
            {
                true
            }
            (Self::GraphQl(GraphQl { operations, fields, .. }), _) => {
                operations.contains(verb) && (fields.is_empty() || is_in(fields))
            }
            (Self::Mcp(mcp), Verb::Tool) if is_in(&mcp.tools) && !mcp.arguments.is_empty() => {
                let fit = |json: &String| mcp.arguments.fit_json(json, Strings::MayBeParsed, is_loose, seen);
                return arguments.as_ref().map_or(Fit::Unknown, fit);
            }
            (Self::Mcp(mcp), Verb::Tool) => is_in(&mcp.tools),
            (Self::Mcp(mcp), Verb::Prompt) => is_in(&mcp.prompts),
            (Self::Mcp(mcp), Verb::Resource) if name.is_empty() && !mcp.resources.is_empty() => {
                return Fit::Unknown;
            }
            (Self::Mcp(mcp), Verb::Resource) => is_in(&mcp.resources),
            (Self::Mcp(_), Verb::Mcp) => !is_loose,
            (Self::Databases(databases), Verb::Database) => is_in(databases),
            _ => false,
        })
    }

    pub(super) fn contains(&self, other: &Self, is_loose: bool) -> bool {
        match (self, other) {
            (Self::Git(ours), Self::Git(theirs)) => ours.contains(theirs, is_loose),
            (Self::GraphQl(ours), Self::GraphQl(theirs)) => {
                theirs.operations.iter().all(|kind| ours.operations.contains(kind))
                    && ours.has_paths >= theirs.has_paths
                    && (ours.fields.is_empty()
                        || (!theirs.fields.is_empty() && all_within(&theirs.fields, &ours.fields)))
            }
            (Self::Mcp(ours), Self::Mcp(theirs)) => {
                all_within(&theirs.tools, &ours.tools)
                    && all_within(&theirs.prompts, &ours.prompts)
                    && all_within(&theirs.resources, &ours.resources)
                    && ours.has_paths >= theirs.has_paths
                    && (ours.arguments.is_empty()
                        || (!theirs.arguments.is_empty()
                            && ours.arguments.contain(&theirs.arguments, is_loose)))
            }
            (Self::Databases(ours), Self::Databases(theirs)) => all_within(theirs, ours),
            _ => false,
        }
    }

    /// For strict conditions. Any two of `graphql` or of `mcp` share what all of them cover.
    pub(super) fn excludes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Git(Git { repositories: ours, .. }), Self::Git(Git { repositories: theirs, .. }))
            | (Self::Databases(ours), Self::Databases(theirs)) => {
                !ours.iter().any(|ours| theirs.iter().any(|theirs| ours.overlaps(theirs)))
            }
            _ => false,
        }
    }

    /// Requests that `all` are likely to treat differently.
    pub(crate) fn examples(all: &[&Self]) -> Vec<Vec<Operation>> {
        let named = |verb: Verb, list: fn(&Self) -> Option<&Vec<TextPattern>>| -> Vec<_> {
            let mut lists = all.iter().filter_map(|one| list(one)).peekable();
            let any = lists.peek().map(|_| "x".to_owned());
            let names = TextPattern::examples(lists.flatten()).into_iter().chain(any);
            names.map(|name| Operation::new(verb, name)).collect()
        };
        macro_rules! list {
            ($kind:ident . $field:ident) => {
                |one| if let Self::$kind(it) = one { Some(&it.$field) } else { None }
            };
        }
        let mut singles = named(Verb::Fetch, list!(Git.repositories));
        for verb in [Verb::Query, Verb::Mutation, Verb::Subscription] {
            singles.extend(named(verb, list!(GraphQl.fields)));
        }
        singles.extend(named(Verb::Tool, list!(Mcp.tools)));
        singles.extend(named(Verb::Prompt, list!(Mcp.prompts)));
        singles.extend(named(Verb::Resource, list!(Mcp.resources)));
        singles
            .extend(named(Verb::Database, |one| if let Self::Databases(it) = one { Some(it) } else { None }));

        let mut changes = [Verb::Push, Verb::Delete].map(|verb| named(verb, list!(Git.push))).concat();
        changes.retain(|change| change.name.starts_with("refs/"));
        changes.push(Operation::new(Verb::PushOptions, ""));
        let writes = named(Verb::Write, list!(Git.repositories));
        let pushes = writes.iter().flat_map(|write| changes.iter().map(|it| vec![write.clone(), it.clone()]));
        singles.into_iter().map(|one| vec![one]).chain(pushes).collect()
    }
}

impl Git {
    fn is_its_repository(&self, Operation { verb, name, .. }: &Operation, is_loose: bool) -> bool {
        matches!(verb, Verb::Fetch | Verb::Write)
            && self
                .repositories
                .iter()
                .any(|one| one.matches(name, is_loose) && (is_loose || !strays_into_api(one, name)))
    }

    /// Loose conditions that name nothing but repositories cover all that is done there.
    fn is_about_repositories(&self) -> bool {
        self.push.is_empty() && !self.delete && !self.options
    }

    fn covers(&self, operation: &Operation, is_loose: bool) -> bool {
        let is_listed = self.push.iter().any(|one| one.matches(&operation.name, is_loose));
        match operation.verb {
            Verb::Fetch | Verb::Write if is_loose => self.is_about_repositories(),
            Verb::Fetch => self.is_its_repository(operation, false),
            Verb::Write => self.is_its_repository(operation, false) && !self.push.is_empty(),
            Verb::Push => is_listed,
            Verb::Delete if is_loose => is_listed || (self.delete && self.push.is_empty()),
            Verb::Delete => is_listed && self.delete,
            Verb::PushOptions => self.options,
            _ => false,
        }
    }

    fn contains(&self, other: &Self, is_loose: bool) -> bool {
        let deletes_any = |git: &Self| git.delete && (!is_loose || git.push.is_empty());
        let changes = all_within(&other.push, &self.push)
            && deletes_any(self) >= deletes_any(other)
            && self.options >= other.options;
        all_within(&other.repositories, &self.repositories)
            && if is_loose {
                self.is_about_repositories() || (changes && !other.is_about_repositories())
            } else {
                changes
            }
    }
}

/// A forge's API takes a file's path last, and so can be made to end as git's paths do.
fn strays_into_api(pattern: &TextPattern, repository: &str) -> bool {
    let is_api =
        |text: &str| ["api/", "rest/"].iter().any(|start| text.to_ascii_lowercase().starts_with(start));
    is_api(repository) && !is_api(pattern.as_str())
}

fn all_within(inner: &[TextPattern], outer: &[TextPattern]) -> bool {
    inner.iter().all(|inner| outer.iter().any(|outer| outer.contains(inner)))
}

/// As it is written in a policy.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(key: &str, items: &[impl ToString]) -> Option<String> {
            let items = listed(items.iter().map(|item| toml_string(&item.to_string())));
            (!items.is_empty()).then(|| format!("{key} = [{items}]"))
        }
        let flag = |key: &str, is_set: bool| is_set.then(|| format!("{key} = true"));
        let (key, entries) = match self {
            Self::Databases(databases) => {
                return f.write_str(&list("databases", databases).unwrap_or_default());
            }
            Self::Git(git) => (
                "git",
                vec![
                    list("repositories", &git.repositories),
                    list("push", &git.push),
                    flag("delete", git.delete),
                    flag("options", git.options),
                ],
            ),
            Self::GraphQl(it) => {
                ("graphql", vec![list("operations", &it.operations), list("fields", &it.fields)])
            }
            Self::Mcp(mcp) => (
                "mcp",
                vec![
                    list("tools", &mcp.tools),
                    (!mcp.arguments.is_empty()).then(|| format!("arguments = {}", mcp.arguments)),
                    list("prompts", &mcp.prompts),
                    list("resources", &mcp.resources),
                ],
            ),
        };
        write!(f, "{key} = {{ {} }}", listed(entries.into_iter().flatten()))
    }
}
