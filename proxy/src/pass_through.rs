//! A flow that its rules allow by host and port alone: relayed untouched, once its first bytes agree.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_policy_lang::{Origin, Permit};
use tokio::time::timeout;

use crate::client::{Client, close_in_order};
use crate::fault::Fault;
use crate::http::{self, Transport};
use crate::intercept::check_server_name;
use crate::journal::{Attempt, Clearance, Subject};
use crate::opening::{self, Opening};
use crate::splice::{self, Broken};
use crate::upstream::Dialled;
use crate::{Proxy, refusal};

/// Why a relay stopped short.
enum Stop {
    /// Plain HTTP is always parsed, since its `Host` could name any site on the server.
    Http {
        is_http2: bool,
    },
    Refused(Fault),
    Broken,
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

pub(crate) async fn serve(proxy: Arc<Proxy>, subject: Arc<Subject>, permit: Permit, mut client: Client) {
    if proxy.upstreams.parent_for(&subject.origin).is_some()
        && is_plain_http(&mut client, &subject.origin).await
    {
        return Box::pin(http::serve(proxy, subject, Transport::plain(false), None, client)).await;
    }

    let clearance = match proxy.journal.clear(Attempt::connection(&subject), permit) {
        Ok(clearance) => clearance,
        Err(refusal) => return Box::pin(refusal::explain(proxy, client, refusal)).await,
    };
    let fault = match Box::pin(proxy.upstreams.tunnel(&clearance)).await {
        Err(fault) => fault,
        Ok(origin) => match relay(&mut client, &origin, &clearance).await {
            Ok(()) => return clearance.outcome.complete.store(true, Relaxed),
            Err(Stop::Broken) => return,
            Err(Stop::Refused(fault)) => fault,
            Err(Stop::Http { is_http2 }) => {
                let spare = close_in_order(&origin.stream).ok().map(|()| origin.spare(&clearance));
                clearance.outcome.complete.store(true, Relaxed);
                drop(clearance);
                return Box::pin(http::serve(proxy, subject, Transport::plain(is_http2), spare, client))
                    .await;
            }
        },
    };
    Box::pin(refusal::explain(proxy, client, clearance.fail(fault))).await;
}

/// Parent proxies commonly refuse CONNECT to any port but 443, so plain HTTP must be spotted before dialling.
async fn is_plain_http(client: &mut Client, origin: &Origin) -> bool {
    let wait = if origin.port == 80 { Duration::from_secs(10) } else { Duration::from_millis(300) };
    timeout(wait, client.opening()).await == Ok(Opening::Http1)
}

/// The origin may speak at once. The client's bytes wait until they have been classified.
async fn relay(client: &mut Client, origin: &Dialled, clearance: &Clearance) -> Result<(), Stop> {
    let (cell, held, outcome) = (&client.stream, &mut client.held, &clearance.outcome);
    origin.stream.set_zero_linger()?;
    // Writing consumes a reset, and a later read would then see a clean end.
    let origin_has_reset = AtomicBool::new(false);

    let outbound = async {
        admit(opening::read(cell, held).await, clearance.origin())?;
        let first = std::mem::take(held).freeze();
        match splice::pump(first, cell, &origin.stream, &outcome.bytes_out).await {
            Ok(()) => splice::finish(&origin.stream)?,
            // What the origin said before its reset is still to be delivered.
            Err(Broken::Sink) => origin_has_reset.store(true, Relaxed),
            Err(Broken::Source) => return Err(Stop::Broken),
        }
        Ok(())
    };
    let inbound = async {
        let ended = splice::pump(origin.early.clone(), &origin.stream, cell, &outcome.bytes_in).await;
        if ended.is_err() || origin_has_reset.load(Relaxed) {
            return Err(Stop::Broken);
        }
        Ok(splice::finish(cell)?)
    };
    tokio::try_join!(outbound, inbound)?;

    if origin_has_reset.into_inner() {
        return Err(Stop::Broken);
    }
    Ok(close_in_order(cell).and(close_in_order(&origin.stream))?)
}

fn admit(opening: Opening, origin: &Origin) -> Result<(), Stop> {
    match opening {
        Opening::Tls { server_name: Some(name), .. } => {
            check_server_name(&name, origin).map_err(Stop::Refused)
        }
        Opening::Tls { server_name: None, .. } | Opening::Other | Opening::Nothing => Ok(()),
        Opening::Http1 => Err(Stop::Http { is_http2: false }),
        Opening::Http2 => Err(Stop::Http { is_http2: true }),
        Opening::Malformed(flaw) => Err(Stop::Refused(flaw.into())),
        Opening::Reset => Err(Stop::Broken),
    }
}
