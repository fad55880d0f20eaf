//! What a cell's checkpoint has in common with those of other gateways.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

/// Is given a count's text, which is empty at first, and the time in microseconds since 1970.
pub type CountChange = Box<dyn FnOnce(&mut String, u64) + Send>;

/// Whose count it is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CountScope {
    /// The cell's, for its life.
    Life,
    /// That of each cell of this name.
    Name,
    /// That of all cells with one value for a label.
    Label,
}

/// Counts that are kept where other gateways change them too.
pub trait SharedCounts: Send + Sync {
    /// Whether counts of this scope are kept there.
    fn has(&self, scope: CountScope) -> bool;

    /// Has `change` made after every earlier one, whether or not the result is awaited. It does not block.
    /// After an error, which gives the cause, the change may or may not have been stored.
    fn change(
        &self,
        scope: CountScope,
        key: &str,
        change: CountChange,
    ) -> BoxFuture<'static, Result<(), String>>;
}

impl dyn SharedCounts {
    /// Gives what `change` gave, once that is stored.
    pub(super) fn update<
        T: Send + 'static,
        F: FnOnce(&mut String, u64) -> std::io::Result<T> + Send + 'static,
    >(
        &self,
        scope: CountScope,
        key: &str,
        change: F,
    ) -> impl Future<Output = Result<T, String>> + use<T, F> {
        let (sender, result) = oneshot::channel();
        let stored = self.change(scope, key, Box::new(move |text, now| drop(sender.send(change(text, now)))));
        async move {
            stored.await?;
            result.await.map_err(|cause| cause.to_string())?.map_err(|cause| cause.to_string())
        }
    }
}

/// How long a gateway can be sure that it has missed no revocation. Past that, its cells are closed.
pub struct Lease {
    origin: Instant,
    /// In milliseconds after `origin`.
    ends: AtomicU64,
}

impl Default for Lease {
    /// One that has run out.
    fn default() -> Self {
        Self { origin: Instant::now(), ends: AtomicU64::new(0) }
    }
}

impl Lease {
    /// It may be brought forward too.
    pub fn set_end(&self, end: Instant) {
        let after = end.saturating_duration_since(self.origin).as_millis();
        self.ends.store(after.try_into().unwrap_or(0), SeqCst);
    }

    /// Zero once it has run out.
    pub fn left(&self) -> Duration {
        Duration::from_millis(self.ends.load(SeqCst)).saturating_sub(self.origin.elapsed())
    }
}
