//! Waits for what happens in the background, however slow the machine.

use std::time::Duration;

/// Panics if `holds` is still false after a minute.
pub async fn until(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never came true that {what}");
}
