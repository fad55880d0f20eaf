//! A flow that its rules allow by host and port alone: relayed untouched, once its first bytes agree.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_policy_lang::Route;
use tokio::time::timeout;

use crate::approval::{Halt, Pass};
use crate::client::{Client, close_in_order};
use crate::flow::Subject;
use crate::http::{self, Transport};
use crate::journal::{Attempt, Unwritten};
use crate::opening::Opening;
use crate::refusal::wait_for_first_bytes;
use crate::regime::Regime;
use crate::relay::{Stop, relay};
use crate::{Proxy, intercept, refusal};

/// `None` if a policy that has just come into force wants the flow inspected.
type Cleared = Option<(Unwritten, Arc<Regime>)>;

pub(crate) async fn serve(proxy: Arc<Proxy>, subject: Arc<Subject>, mut client: Client) {
    if let Some(wait) = wait_for_plain_http(&proxy, &subject, &client)
        && timeout(wait, client.opening()).await == Ok(Opening::Http1)
    {
        return Box::pin(http::serve_plain(proxy, subject, Transport::plain(false), None, client)).await;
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
        Ok(None) => return Box::pin(intercept::serve(proxy, subject, client)).await,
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
            Err(Stop::Http { is_http2 }) => {
                let spare = close_in_order(&origin.stream).ok().map(|()| origin.spare(&clearance));
                clearance.outcome.complete.store(true, Relaxed);
                drop(clearance);
                let transport = Transport::plain(is_http2);
                return Box::pin(http::serve_plain(proxy, subject, transport, spare, client)).await;
            }
        },
    };
    Box::pin(refusal::explain(proxy, client, clearance.fail(fault))).await;
}

/// How long to look out for plain HTTP before the decision, where that matters. Parent proxies commonly refuse
/// CONNECT to any port but 443, and an owner who is asked should see the request.
fn wait_for_plain_http(proxy: &Proxy, Subject { origin, .. }: &Subject, client: &Client) -> Option<Duration> {
    let in_force = proxy.in_force.read();
    let regime = in_force.regime().ok()?;
    let matters = client.is_for_one_request
        || regime.upstreams.parent_for(origin).is_some()
        || regime.policy.may_ask_about(origin);
    let longest = if origin.port == 80 { Duration::MAX } else { Duration::from_millis(300) };
    matters.then(|| wait_for_first_bytes(origin.port).min(longest))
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
