//! Where a cell's activities go.

use std::sync::Arc;

use parking_lot::Mutex;

use super::activity::Activity;

type Receiver = Box<dyn FnMut(Vec<Activity>) + Send>;

/// Its clones share one receiver. Without one, activities are dropped.
#[derive(Clone, Default)]
pub(crate) struct Sink(Arc<Mutex<Option<Receiver>>>);

impl Sink {
    pub(crate) fn connect(&self, receiver: Option<Receiver>) {
        *self.0.lock() = receiver;
    }

    pub(crate) fn send(&self, activity: Activity) {
        self.send_all(vec![activity]);
    }

    pub(super) fn send_all(&self, activities: Vec<Activity>) {
        if let Some(receiver) = &mut *self.0.lock() {
            receiver(activities);
        }
    }
}
