//! Errors and warnings about a policy, and how they are shown.

use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

use crate::printable;
use crate::source::Location;

const MAX_SHOWN: usize = 100;

/// Everything found wrong with a policy. Displays each finding with its place and its fix.
#[derive(Clone, Default)]
pub struct Diagnostics(Vec<Diagnostic>);

#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    is_error: bool,
    mistake: Mistake,
    place: Option<Location>,
    quotes_source: bool,
}

/// What is wrong and what to do about it, apart from where.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}; {}", printable(cause), printable(fix))]
pub(crate) struct Mistake {
    cause: String,
    fix: String,
}

impl Diagnostics {
    pub(crate) fn push(&mut self, diagnostic: Diagnostic) {
        self.0.push(diagnostic);
    }

    /// How many findings make the policy unusable.
    pub fn errors(&self) -> usize {
        self.0.iter().filter(|diagnostic| diagnostic.is_error).count()
    }

    /// How many findings do not.
    pub fn warnings(&self) -> usize {
        self.0.len() - self.errors()
    }

    /// The same text as `Display`, coloured for a terminal.
    pub fn styled(&self) -> String {
        self.render(&Renderer::styled())
    }

    fn render(&self, renderer: &Renderer) -> String {
        let mut ordered: Vec<_> = self.0.iter().collect();
        ordered.sort_by_key(|found| {
            (!found.is_error, found.place.as_ref().map(|place| (place.source.name(), place.span.start)))
        });
        let mut shown: Vec<_> =
            ordered.iter().take(MAX_SHOWN).map(|found| renderer.render(&[found.group()])).collect();
        if ordered.len() > MAX_SHOWN {
            shown.push(format!("... and {} more", ordered.len() - MAX_SHOWN));
        }
        shown.join("\n\n")
    }
}

impl Mistake {
    pub(crate) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    pub(crate) fn error_at(self, place: &Location) -> Diagnostic {
        self.error_near(Some(place))
    }

    pub(crate) fn error_near(self, place: Option<&Location>) -> Diagnostic {
        Diagnostic { is_error: true, mistake: self, place: place.cloned(), quotes_source: true }
    }

    pub(crate) fn warning_at(self, place: &Location) -> Diagnostic {
        Diagnostic { is_error: false, ..self.error_at(place) }
    }
}

impl Diagnostic {
    /// Names the line without showing it, since it may hold a credential.
    pub(crate) fn unquoted(self) -> Self {
        Self { quotes_source: false, ..self }
    }

    fn group(&self) -> Group<'_> {
        let level = if self.is_error { Level::ERROR } else { Level::WARNING };
        let title = Group::with_title(level.primary_title(printable(&self.mistake.cause)));
        let located = match &self.place {
            None => title,
            Some(place) if self.quotes_source => {
                let (lines, span) = place.excerpt();
                let snippet = Snippet::source(lines).line_start(place.line()).path(place.source.name());
                title.element(snippet.annotation(AnnotationKind::Primary.span(span)))
            }
            Some(place) => title.element(Origin::path(place.source.name()).line(place.line())),
        };
        located.element(Level::HELP.message(printable(&self.mistake.fix)))
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Renderer::plain()))
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Diagnostics {}
