//! What a question is about: as the owner is shown it, and as repeats are recognised.

use std::borrow::Cow;
use std::path::PathBuf;

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_audit::Record;
use cellgate_policy_lang::{Caller, Operation, Origin, Question};
use serde::{Deserialize, Serialize};

use super::Preview;
use crate::checkpoint::action::Attempt;

/// A question that awaits the owner. Its text comes from the cell, and must be escaped for wherever it is shown.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Pending {
    /// What `approve` and `reject` take.
    pub id: String,
    /// The executable, or `unknown`.
    pub program: String,
    /// The script that it was started on.
    pub script: Option<String>,
    /// Why its identity cannot be trusted.
    pub tainted: Option<String>,
    /// What it dialled.
    pub host: String,
    /// The port that it dialled.
    pub port: u16,
    /// Missing for a connection that is not inspected.
    pub method: Option<String>,
    /// Without its query.
    pub path: Option<String>,
    /// The names of what it does, as in the log.
    pub action: Option<String>,
    /// What it would do: its query, refs, arguments or the start of its body. Lines of plain text, with secrets masked.
    #[serde(default)]
    pub preview: Vec<String>,
    /// The rule that asks.
    pub rule: String,
    /// The secrets that approval would add, joined by commas.
    pub secret: Option<String>,
    /// Whether its rules let the host lead to some private address.
    #[serde(default)]
    pub opens_private: bool,
    /// How many attempts have raised it.
    pub count: u64,
    /// How many of them are still held.
    pub waiting: usize,
    /// Stand for what one answer covers, and for what a lasting one does. They are the same on every gateway.
    #[serde(skip)]
    pub topics: [Vec<u8>; 2],
}

impl Pending {
    /// From the record of its asking, so that the owner is shown just what the log holds.
    pub(crate) fn as_recorded(record: &Record<'_>) -> Self {
        let text = |field: &Option<Cow<'_, str>>| field.as_deref().map(str::to_owned);
        Self {
            id: text(&record.question).unwrap_or_default(),
            program: text(&record.program).unwrap_or_default(),
            script: text(&record.script),
            tainted: text(&record.tainted),
            host: text(&record.host).unwrap_or_default(),
            port: record.port.unwrap_or_default(),
            method: text(&record.method),
            path: text(&record.path),
            action: text(&record.action),
            preview: Vec::new(),
            rule: text(&record.rule).unwrap_or_default(),
            secret: text(&record.secret),
            opens_private: false,
            count: 0,
            waiting: 0,
            topics: Default::default(),
        }
    }
}

/// All that the owner is shown. An answer covers nothing that differs in any of it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct Topic {
    /// The executable, its script, and whether it is tainted.
    program: Option<(PathBuf, Option<PathBuf>, bool)>,
    origin: Origin,
    request: Option<(String, String)>,
    operations: Vec<Operation>,
    secrets: Vec<String>,
    digest: Option<Vec<u8>>,
}

impl Topic {
    pub(super) fn of(attempt: &Attempt, question: &Question, preview: Option<&Preview>) -> Self {
        let program = match &attempt.connection.caller {
            Caller::Known(program) => {
                Some((program.path.clone(), program.script.clone(), program.tainted.is_some()))
            }
            _ => None,
        };
        Self {
            program,
            origin: attempt.connection.origin.clone(),
            request: attempt.request().map(|request| (request.method.to_owned(), request.path.to_owned())),
            digest: preview.and_then(|preview| preview.digest.clone()),
            operations: attempt.operations().to_vec(),
            secrets: question.terms().grants().iter().map(|grant| grant.secret().name().to_owned()).collect(),
        }
    }

    /// Stands for it in any process. A release that spells a topic differently only asks again.
    pub(super) fn key(&self) -> Vec<u8> {
        digest(&SHA256, format!("{self:?}").as_bytes()).as_ref().to_vec()
    }

    /// For one answer, and for a lasting one.
    pub(super) fn keys(&self, is_about_connection: bool) -> [Vec<u8>; 2] {
        let lasting = if is_about_connection { self.whole_connection() } else { self.whatever_its_bytes() };
        [self, &lasting].map(Self::key)
    }

    pub(super) fn is_about_bytes(&self) -> bool {
        self.digest.is_some()
    }

    pub(super) fn whatever_its_bytes(&self) -> Self {
        Self { digest: None, ..self.clone() }
    }

    pub(super) fn whole_connection(&self) -> Self {
        Self { request: None, operations: Vec::new(), ..self.whatever_its_bytes() }
    }
}
