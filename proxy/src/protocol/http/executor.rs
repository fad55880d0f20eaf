//! Runs the streams of an HTTP/2 connection in the connection's own task.
//!
//! So what a stream queues in one go leaves in one go, and no stream waits for h2's lock on another thread.
//! The price is that a stream whose body is being examined holds up the others of its connection.

use std::convert::identity;
use std::pin::pin;

use futures_util::future::{BoxFuture, poll_fn};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;

#[derive(Clone)]
pub(super) struct Executor(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

/// What an [`Executor`] has been given.
pub(super) struct Streams(mpsc::UnboundedReceiver<BoxFuture<'static, ()>>);

pub(super) fn in_this_task() -> (Executor, Streams) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Executor(sender), Streams(receiver))
}

impl Streams {
    /// Returns when the executor has been dropped, and all that it was given is done.
    pub(super) async fn run(mut self) {
        stream::poll_fn(|cx| self.0.poll_recv(cx)).for_each_concurrent(None, identity).await;
    }

    /// Runs them for as long as their connection lasts.
    pub(super) async fn run_beside<T>(self, connection: impl Future<Output = T>) -> T {
        let (mut streams, mut connection) = (pin!(self.run().fuse()), pin!(connection));
        poll_fn(|cx| {
            // It goes first, since a stream that decodes a file uses up the task's turn.
            let ended = connection.as_mut().poll(cx);
            let _running = streams.as_mut().poll(cx);
            ended
        })
        .await
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, work: F) {
        // Once the connection has ended, its work is dropped.
        drop(self.0.send(work.boxed()));
    }
}
