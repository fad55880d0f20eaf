//! Lets calls in, and holds them back while the gateway is being replaced. They wait in the kernel's queue, so
//! none is refused, and each is carried out wholly by the old process or wholly by the new.

use std::future::poll_fn;
use std::task::{Context, Poll};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Everything that changes a cell comes through here.
#[derive(Default)]
pub struct Gate {
    state: watch::Sender<State>,
    connections: TaskTracker,
    closed: CancellationToken,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    passes: usize,
}

/// Keeps an upgrade waiting until it is dropped.
pub struct Pass(watch::Sender<State>);

impl Gate {
    /// Takes a connection, unless the gate is paused.
    pub async fn admit<T>(&self, mut accept: impl FnMut(&mut Context<'_>) -> Poll<T>) -> (T, Pass) {
        loop {
            self.until(|state| !state.is_paused).await;
            let attempt = poll_fn(|cx| {
                let mut accepted = Poll::Ready(None);
                // Under the lock, so that a pause either comes first or waits for this pass.
                self.state.send_if_modified(|state| {
                    if !state.is_paused {
                        accepted = accept(cx).map(Some);
                        state.passes += usize::from(accepted.is_ready());
                    }
                    false
                });
                accepted
            });
            if let Some(accepted) = attempt.await {
                return (accepted, Pass(self.state.clone()));
            }
        }
    }

    /// Serves a connection. The process does not end under it without a last moment's wait.
    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.connections.spawn(connection);
    }

    /// Returns when a client that has yet to say anything should no longer be waited for.
    pub async fn paused(&self) {
        self.until(|state| state.is_paused).await;
    }

    /// Returns when a stream should end, so that its client goes on with the next process.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// For work that the gateway starts by itself.
    pub(crate) async fn enter(&self) -> Pass {
        self.admit(|_| Poll::Ready(())).await.1
    }

    /// Returns once no call is under way. Later ones wait until [`Self::resume`].
    pub(crate) async fn pause(&self) {
        self.state.send_modify(|state| state.is_paused = true);
        self.until(|state| state.passes == 0).await;
    }

    pub(crate) fn resume(&self) {
        self.state.send_modify(|state| state.is_paused = false);
    }

    /// Returns once every answer has been sent.
    pub(crate) async fn close(&self) {
        self.state.send_modify(|state| state.is_paused = true);
        self.closed.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    async fn until(&self, is_so: impl FnMut(&State) -> bool) {
        // It fails only without a sender, and `self` has one.
        drop(self.state.subscribe().wait_for(is_so).await);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.send_if_modified(|state| {
            state.passes -= 1;
            state.is_paused
        });
    }
}
