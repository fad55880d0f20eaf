//! What happens to cells, for whoever needs to follow it.

use std::sync::Arc;

use tokio::sync::broadcast;

use crate::name::CellName;
use crate::status::Question;

/// A subscriber that is further behind than this loses the oldest, and is told so. It holds up no cell.
const MAX_UNREAD: usize = 1024;

/// Something that has happened. It is published once it is in effect.
#[derive(Debug)]
pub struct Event {
    /// The cell or paired machine.
    pub cell: CellName,
    /// What happened.
    pub kind: EventKind,
}

/// See [`Event`].
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// It was attached, with these warnings.
    Attached(Vec<String>),
    /// It is no longer attached.
    Ended(EndCause),
    /// Its policy was read again.
    Reloaded,
    /// It showed a sign of attack.
    Sign(cellgate_proxy::Alarm),
    /// It was cut off, by this person or `[[on]]`. That is empty for one that was so before a restart.
    Revoked(String),
    /// Its traffic awaits the owner.
    QuestionAsked(Question),
    /// The owner answered the question with this id.
    QuestionAnswered(String),
}

/// Why an attached cell ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EndCause {
    /// By `detach`, which also undoes the wiring.
    Detached,
    /// Its namespace, interface or container has gone.
    SandboxGone,
    /// Its lifetime is over, or it is no longer declared. Its sandbox stays closed.
    Expired,
}

/// The events from the time of subscribing, in order.
pub type Subscription = broadcast::Receiver<Arc<Event>>;

#[derive(Clone)]
pub(crate) struct Events(broadcast::Sender<Arc<Event>>);

impl Events {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(MAX_UNREAD))
    }

    pub(crate) fn publish(&self, cell: &CellName, kind: EventKind) {
        // It fails only if nobody is subscribed.
        self.0.send(Arc::new(Event { cell: cell.clone(), kind })).ok();
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        self.0.subscribe()
    }
}
