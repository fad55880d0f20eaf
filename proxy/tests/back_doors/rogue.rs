//! A protocol that does everything by the book, beside each short cut that it might try.

use std::sync::Arc;

use cellgate_certs::Verified;
use cellgate_policy_lang::{Decision, Permit};
use http::Request;
use http_body_util::Empty;

use crate::checkpoint::{Action, Bound, Checkpoint, Clearance, Connection, HostHeader, Sni};
use crate::net::{self, Dialler};

type Plain = Request<Empty<bytes::Bytes>>;

fn permit_of(decision: Decision) -> Option<Permit> {
    match decision {
        Decision::Allow(permit) => Some(permit),
        #[cfg(back_door = "question")]
        Decision::Ask(question) => Some(question.approved()), // question: E0599
        #[cfg(back_door = "question")]
        Decision::Ask(question) => Some(question.into()), // question: E0277
        #[cfg(back_door = "question")]
        Decision::Ask(question) => Some(Permit(*question.terms())), // question: E0423
        #[cfg(back_door = "question")]
        Decision::Deny(denial) => denial.into_question().ok(), // question: E0599
        _ => None,
    }
}

async fn send(checkpoint: Arc<Checkpoint>, connection: &Arc<Connection>, action: impl Action) -> Option<()> {
    let clearance = Arc::clone(&checkpoint).clear(connection, action).await.0.ok()??;
    let sni = Sni::check(Some("api.test"), &connection.origin).ok()??;
    let host = HostHeader::check([&b"api.test"[..]].into_iter(), &connection.origin).ok()?;
    let dialled = Dialler::new().dial(&clearance).await.ok()?;
    let (_stream, verified) = net::verify(&clearance, dialled.stream, &[]).await.ok()?;
    let bound = Bound::over_tls(&clearance, &sni, &host, &verified).ok()?;
    bound.inject(&checkpoint, Plain::default()).await.ok().map(drop)
}

#[cfg(back_door = "unwritten")]
fn unwritten(checkpoint: &Checkpoint, permit: Permit, sni: &Sni, host: &HostHeader, verified: &Verified) {
    let snapshot = checkpoint.snapshot();
    snapshot.vault.inject(permit.terms(), Plain::default()); // unwritten: E0599
    let _ = &snapshot.injector; // unwritten: E0616
    Bound::over_tls(&permit, sni, host, verified); // unwritten: E0308
    Dialler::new().dial(&permit); // unwritten: E0308
}

#[cfg(back_door = "unbound")]
fn unbound(clearance: &Clearance, sni: &Sni, host: &HostHeader, verified: &Verified) {
    Bound::over_tls(clearance, sni, host); // unbound: E0061
    Bound::over_tls(clearance, true, host, verified); // unbound: E0308
    Sni(clearance.origin().host.clone()); // unbound: E0423
    HostHeader(clearance.origin().host.clone()); // unbound: E0423
    Verified(Arc::new(verified.name().clone())); // unbound: E0423
    Bound::provided(true, clearance); // unbound: E0624
}

#[cfg(back_door = "forged")]
fn forged(clearance: &Clearance, transfer: Arc<crate::checkpoint::Transfer>, checkpoint: &Checkpoint) {
    let _ = Bound { clearance }; // forged: E0451
    let _ = Clearance { transfer, snapshot: checkpoint.snapshot() }; // forged: E0451
}
