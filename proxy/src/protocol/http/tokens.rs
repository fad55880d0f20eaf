//! Counts the tokens of a model's answer as it passes.

use std::sync::Arc;

use http::HeaderMap;

use super::buffer::Spare;
use super::head::is_event_stream;
use crate::checkpoint::{Checkpoint, Transfer};
use crate::read::tokens::Answer;

pub(super) struct Counter {
    checkpoint: Arc<Checkpoint>,
    /// `None` if there was no memory to read it in.
    answer: Option<Answer>,
    memory: Spare,
}

impl Counter {
    pub(super) fn new(checkpoint: &Arc<Checkpoint>, headers: &HeaderMap) -> Box<Self> {
        let answer = Some(Answer::new(is_event_stream(headers)));
        Box::new(Self { checkpoint: Arc::clone(checkpoint), answer, memory: Spare::default() })
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.answer.take_if(|answer| !self.memory.covers(answer.len() + chunk.len(), &self.checkpoint));
        self.answer.iter_mut().for_each(|answer| answer.push(chunk));
    }

    /// Whether a stream has had its last event. Many clients hang up there, and do not wait for the body's end.
    pub(super) fn has_ended(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.has_ended)
    }

    pub(super) fn settle(mut self, transfer: &Transfer, is_whole: bool) {
        self.answer.iter_mut().for_each(Answer::end);
        let is_whole = is_whole && !self.answer.as_ref().is_some_and(|answer| answer.has_failed);
        transfer.settle(self.answer.and_then(|answer| answer.tokens), is_whole);
    }
}
