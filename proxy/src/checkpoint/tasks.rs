//! All of one cell's or one flow's background work, so that it can be ended together.

use tokio_util::future::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    cancelled: CancellationToken,
}

impl Tasks {
    pub(crate) fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.tracker.spawn(work.with_cancellation_token_owned(self.cancelled.clone()));
    }

    /// Work that ends with the rest, and can be cut by itself.
    pub(crate) fn child(&self) -> Self {
        Self { tracker: self.tracker.clone(), cancelled: self.cancelled.child_token() }
    }

    pub(crate) fn cut(&self) {
        self.cancelled.cancel();
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.cancelled.is_cancelled()
    }

    pub(crate) async fn until_cut(&self) {
        self.cancelled.cancelled().await;
    }

    /// Returns once every task has been dropped, and so has written its last record.
    pub(crate) async fn cancel(&self) {
        self.cut();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
