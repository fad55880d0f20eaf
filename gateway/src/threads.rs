//! The threads that do the proxy's work.

use std::time::Duration;

use tokio::runtime::Runtime;

/// A lookup that the system's resolver is still making cannot be cancelled, only left behind.
const PATIENCE: Duration = Duration::from_millis(500);

/// Waits for every task to be dropped, which ends any program that it started.
pub(crate) fn stop(runtime: Runtime) {
    runtime.shutdown_timeout(PATIENCE);
}
