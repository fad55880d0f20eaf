//! One thread that serves every log of the process.

use std::io;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub(super) struct Worker<T> {
    name: &'static str,
    /// How long the first job waits for others to join it.
    delay: Duration,
    work: fn(Vec<T>),
    queue: Mutex<Queue<T>>,
    wake: Condvar,
}

struct Queue<T> {
    jobs: Vec<T>,
    has_thread: bool,
}

impl<T: Send> Worker<T> {
    pub(super) const fn new(name: &'static str, delay: Duration, work: fn(Vec<T>)) -> Self {
        let queue = Mutex::new(Queue { jobs: Vec::new(), has_thread: false });
        Self { name, delay, work, queue, wake: Condvar::new() }
    }

    /// The thread starts with the first job, since `run` opens its log while it must still have only one.
    pub(super) fn add(&'static self, job: T) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if !queue.has_thread {
            std::thread::Builder::new().name(self.name.into()).spawn(|| self.serve())?;
            queue.has_thread = true;
        }
        queue.jobs.push(job);
        self.wake.notify_one();
        Ok(())
    }

    fn serve(&self) {
        loop {
            self.wake.wait_while(&mut self.queue.lock(), |queue| queue.jobs.is_empty());
            std::thread::sleep(self.delay);
            let jobs = std::mem::take(&mut self.queue.lock().jobs);
            (self.work)(jobs);
        }
    }
}
