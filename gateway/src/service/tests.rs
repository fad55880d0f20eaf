use std::fs::{self, File};

use tempfile::TempDir;

use super::*;
use crate::error::ErrorKind;
use crate::policy_source::PolicySource;
use crate::source::Listen;

fn service() -> (Arc<Service>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("policy.toml"), "version = 1").unwrap();
    (Service::new(folder.path().join("state"), ApprovalOptions::default(), Events::new(), None), folder)
}

fn attachment(name: &str, folder: &TempDir) -> Attachment {
    let source = Source::Listen(Listen::new(([127, 0, 0, 1], 0).into(), false));
    Attachment::new(
        name.parse().unwrap(),
        PolicySource::new(Some(folder.path().join("policy.toml")), Vec::new()),
        source,
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn each_change_is_one_event_and_a_failure_is_a_typed_error_and_none() {
    let (service, folder) = service();
    let mut events = service.subscribe();
    service.attach(attachment("one", &folder), Supplied::default()).await.unwrap();
    service.reload("one", None).await.unwrap();
    fs::write(folder.path().join("policy.toml"), "version = ").unwrap();
    assert_eq!(service.reload("one", None).await.unwrap_err().kind(), ErrorKind::InvalidPolicy);
    assert_eq!(
        service.attach(attachment("two", &folder), Supplied::default()).await.unwrap_err().kind(),
        ErrorKind::InvalidPolicy
    );
    service.revoke("one", "me").await.unwrap();
    service.detach("one").await.unwrap();
    assert_eq!(service.revoke("one", "me").await.unwrap_err().kind(), ErrorKind::NotFound);

    let events: Vec<_> = std::iter::from_fn(|| events.try_recv().ok()).collect();
    let kinds: Vec<_> = events.iter().map(|event| &event.kind).collect();
    assert!(events.iter().all(|event| event.cell.as_str() == "one"));
    assert!(
        matches!(
            kinds[..],
            [
                EventKind::Attached(_),
                EventKind::Reloaded,
                EventKind::Revoked(_),
                EventKind::Ended(EndCause::Detached)
            ]
        ),
        "{kinds:?}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_cell_that_waits_for_a_file_does_not_hold_the_only_worker() {
    let (service, folder) = service();
    service.attach(attachment("one", &folder), Supplied::default()).await.unwrap();
    let lock = File::open(folder.path().join("state/history/ledger.lock")).unwrap();
    lock.lock().unwrap();
    let (stalled, second) = (Arc::clone(&service), attachment("two", &folder));
    let stalled = tokio::spawn(async move { stalled.attach(second, Supplied::default()).await });

    let others = async move {
        while service.status().await.cells.len() < 2 {}
        service.revoke("one", "me").await
    };
    tokio::spawn(others).await.unwrap().unwrap();
    assert!(!stalled.is_finished());
    lock.unlock().unwrap();
    stalled.await.unwrap().unwrap();
}
