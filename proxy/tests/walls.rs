//! The checkpoint's entries that are not flows, and a log that stalls.

#![allow(clippy::indexing_slicing, clippy::unwrap_used, reason = "a test fails by panicking")]

use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use cellgate_audit::{Log, LogOptions};
use cellgate_certs::{Authority, Roots};
use cellgate_policy_lang::{Caller, Origin, Policy, Reason};
use cellgate_proxy::{Proxy, Report, Reported, Settings, Snapshot};
use cellgate_vault_adapter::{Surroundings, Vault};
use serde_json::Value;

async fn proxy(file: &Path, options: LogOptions) -> Arc<Proxy> {
    let policy = Arc::new(Policy::parse("p.toml".as_ref(), "version = 1").unwrap());
    let (roots, for_stores) = (Arc::new(Roots::load(&[]).unwrap()), Roots::load(&[]).unwrap());
    let tls = Arc::new(move || for_stores.client());
    let surroundings =
        Surroundings { state_dir: file.with_extension("state"), cell_writable: Vec::new(), tls };
    let injector = Vault::open(Arc::clone(&policy), surroundings).await.unwrap();
    let mut settings = Settings::new([198, 18, 0, 1].into());
    settings.log_may_stall = options.observer.is_some();
    let log = Arc::new(Log::open_with(file, "cell", options).unwrap());
    Proxy::new(Snapshot::new(policy, roots, injector), log, Authority::new("cell").unwrap(), settings)
}

fn records(file: &Path) -> Vec<Value> {
    std::fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_visit_is_recorded_first_and_cut_by_revoke() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("log");
    let proxy = proxy(&file, LogOptions::default()).await;

    assert_eq!(proxy.clear_visit(3000).await.unwrap().run(async { "served" }).await, Some("served"));
    let open = proxy.clear_visit(3001).await.unwrap();
    proxy.revoke();

    assert_eq!(open.run(async { "served" }).await, None);
    assert!(proxy.clear_visit(3002).await.is_none());
    assert_eq!(records(&file).iter().map(|record| &record["port"]).collect::<Vec<_>>(), [3000, 3001]);
}

#[tokio::test]
async fn what_a_machine_reports_is_recorded_and_counted() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("log");
    let proxy = proxy(&file, LogOptions::default()).await;
    let origin = Origin { host: "api.test".parse().unwrap(), port: 443 };
    let events = [
        Reported::Datagram(Caller::Unknown, origin.clone()),
        Reported::Unsent(Caller::Unknown, origin),
        Reported::Inbound(80),
    ];

    for (number, event) in (1..).zip(events) {
        proxy
            .record_report(Report { cell: "laptop/one".into(), run: "ab".into(), number, event })
            .await
            .unwrap();
    }

    let brief = |record: &Value| {
        format!("{} {} {}", record["cell"], record["run_seq"], record["event"]).replace('"', "")
    };
    assert_eq!(
        records(&file).iter().map(brief).collect::<Vec<_>>(),
        ["laptop/one 1 datagram", "laptop/one 2 connection", "laptop/one 3 inbound"]
    );
    assert_eq!(
        proxy.counts().refused,
        [(Reason::ProtocolNotAllowed, 1), (Reason::UpstreamUnreachable, 1)].into()
    );
}

/// The runtime has one thread, so if a write held it up, nothing else would ever run.
#[tokio::test]
async fn a_log_that_stalls_holds_up_only_its_own_cell() {
    let (folder, disk) = (tempfile::tempdir().unwrap(), Arc::new(Barrier::new(2)));
    let (mut options, stall, once) = (LogOptions::default(), Arc::clone(&disk), std::sync::Once::new());
    options.observer = Some(Box::new(move |_| once.call_once(|| _ = stall.wait())));
    let slow = proxy(&folder.path().join("slow"), options).await;
    let neighbour = proxy(&folder.path().join("quick"), LogOptions::default()).await;

    let held = tokio::spawn(async move { slow.clear_visit(1).await.is_some() });
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert!(neighbour.clear_visit(2).await.is_some() && !held.is_finished());

    disk.wait();
    assert!(held.await.unwrap());
}
