//! A flow that its rules allow by host and port alone: relayed untouched, once its first bytes agree.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_policy_lang::{Inspection, Route};
use tokio::time::timeout;

use crate::approval::{Halt, Pass};
use crate::client::{Client, close_in_order};
use crate::flow::Subject;
use crate::journal::{Attempt, Unwritten};
use crate::opening::Opening;
use crate::refusal::wait_for_first_bytes;
use crate::regime::Regime;
use crate::relay::{Stop, relay};
use crate::{Proxy, intercept, refusal};

/// `None` if a policy that has just come into force wants the flow inspected.
type Cleared = Option<(Unwritten, Arc<Regime>)>;

pub(crate) async fn serve(proxy: Arc<Proxy>, subject: Arc<Subject>, mut client: Client) {
    if let Some((wait, opens_https)) = wait_for_http(&proxy, &subject, &client)
        && let Ok(opening) = timeout(wait, client.opening()).await
        && (opening == Opening::Http1 || (opens_https && opening.is_https(&subject.origin)))
    {
        return Box::pin(intercept::serve(proxy, subject, None, client)).await;
    }

    let cleared = match clear(&proxy, &subject, None) {
        Ok(cleared) => Ok(cleared),
        Err(Halt::Refused(refusal)) => Err(refusal),
        Err(Halt::Held(waiter)) => tokio::select! {
            biased;
            () = client.hung_up() => return,
            cleared = Box::pin(waiter.settle(|pass| clear(&proxy, &subject, pass))) => cleared,
        },
    };
    let written = match cleared {
        Ok(Some((unwritten, regime))) => unwritten.written().await.map(|clearance| (clearance, regime)),
        Ok(None) => return Box::pin(intercept::serve(proxy, subject, None, client)).await,
        Err(refusal) => Err(refusal),
    };
    let (clearance, regime) = match written {
        Ok(written) => written,
        Err(refusal) => return Box::pin(refusal::explain(proxy, client, refusal)).await,
    };
    let dialled = Box::pin(regime.upstreams.tunnel(&clearance)).await;
    // A long relay must not keep a replaced policy and its secrets in memory.
    drop(regime);
    let fault = match dialled {
        Err(fault) => fault,
        Ok(origin) => match relay(&mut client, &origin, &clearance).await {
            Ok(()) => return clearance.outcome.complete.store(true, Relaxed),
            Err(Stop::Broken) => return,
            Err(Stop::Refused(fault)) => fault,
            Err(Stop::Http) => {
                let spare = close_in_order(&origin.stream).ok().map(|()| origin.spare(&clearance));
                clearance.outcome.complete.store(true, Relaxed);
                drop(clearance);
                return Box::pin(intercept::serve(proxy, subject, spare, client)).await;
            }
        },
    };
    Box::pin(refusal::explain(proxy, client, clearance.fail(fault))).await;
}

/// How long to look out for HTTP before the decision, where that matters, and whether HTTPS counts. An HTTPS port
/// is spared a dial that the pool may make needless. Parent proxies commonly refuse CONNECT to any port but 443,
/// and an owner who is asked should see the request.
fn wait_for_http(proxy: &Proxy, subject: &Subject, client: &Client) -> Option<(Duration, bool)> {
    let Subject { caller, origin, .. } = subject;
    let in_force = proxy.in_force.read();
    let regime = in_force.regime().ok()?;
    let opens_https = regime.policy.inspection(caller, origin) != Some(Inspection::Off);
    if opens_https && origin.has_https_port() {
        return Some((Duration::from_secs(1), true));
    }
    let matters = client.is_for_one_request
        || regime.upstreams.parent_for(origin).is_some()
        || regime.policy.may_ask_about(origin);
    let longest = if origin.port == 80 { Duration::MAX } else { Duration::from_millis(300) };
    matters.then(|| (wait_for_first_bytes(origin.port).min(longest), opens_https))
}

fn clear(proxy: &Proxy, subject: &Arc<Subject>, pass: Option<Pass>) -> Result<Cleared, Halt> {
    let attempt = Attempt::connection(subject);
    let in_force = proxy.in_force.read();
    let regime = in_force.regime().map_err(|fault| Halt::Refused(proxy.journal.refuse(&attempt, fault)))?;
    let (permit, pass) = match regime.policy.authorize_connection(&subject.caller, &subject.origin) {
        Ok(Route::Inspect) => return Ok(None),
        Ok(Route::PassThrough(permit)) => (permit, None),
        Err(denial) => {
            proxy.approvals.consult(&attempt, denial, pass).map(|(permit, pass)| (permit, Some(pass)))?
        }
    };
    let unwritten = proxy.journal.clear(attempt, permit, pass).map_err(Halt::Refused)?;
    Ok(Some((unwritten, Arc::clone(regime))))
}
