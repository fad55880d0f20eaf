//! The thing to be decided.

use std::sync::Arc;

use cellgate_audit::Event;
use cellgate_policy_lang::Request;
use http::{Method, Uri};

use crate::flow::Subject;

#[derive(Clone)]
pub(crate) struct Attempt {
    pub(super) event: Event,
    pub(crate) subject: Arc<Subject>,
    pub(super) request: Option<RequestLine>,
}

#[derive(Clone)]
pub(crate) struct RequestLine {
    pub(crate) method: Method,
    pub(crate) target: Uri,
    pub(crate) encrypted: bool,
}

impl Attempt {
    pub(crate) fn of(event: Event, subject: &Arc<Subject>) -> Self {
        Self { event, subject: Arc::clone(subject), request: None }
    }

    pub(crate) fn connection(subject: &Arc<Subject>) -> Self {
        Self::of(Event::Connection, subject)
    }

    pub(crate) fn request(subject: &Arc<Subject>, line: RequestLine) -> Self {
        Self { request: Some(line), ..Self::of(Event::Request, subject) }
    }

    pub(crate) fn as_request(&self) -> Option<Request<'_>> {
        let RequestLine { method, target, encrypted } = self.request.as_ref()?;
        Some(Request { method: method.as_str(), path: target.path(), encrypted: *encrypted })
    }
}
