//! A git push. Nothing that the cell sends leaves until the refs that it begins with have been cleared.

use bytes::BytesMut;
use cellgate_policy_lang::{Operation, Verb};

use super::channel::Asked;
use super::relay::{Relay, Stop};
use super::start::{CellChannel, Input};
use crate::checkpoint::{Refusal, admitted};
use crate::read::git::{Commands, MAX_COMMANDS, Push};

/// A longer list of refs needs more memory than its channel has.
const MAX_UNRESERVED: usize = 64 * 1024;

pub(super) struct RefusedPush {
    push: Push,
    refusal: Refusal,
}

pub(super) async fn send(relay: &Relay<'_>, input: &mut Input, repository: String) -> Result<(), Stop> {
    let Relay { session, transfer: listing, .. } = *relay;
    let fail = |fault| Stop::Refused(listing.fail(fault));
    let (mut held, mut commands, mut reserved) = (BytesMut::new(), Commands::default(), None);
    let push = loop {
        if held.len() > MAX_UNRESERVED && reserved.is_none() {
            reserved = Some(session.checkpoint.reserve_memory(2 * MAX_COMMANDS).await.map_err(fail)?);
        }
        let Some(data) = input.data().await else { return relay.send_no_more(input).await };
        held.extend_from_slice(&data);
        if let Some(push) = commands.read(&held).map_err(|flaw| fail(flaw.into()))? {
            break push;
        }
    };
    if push.operations.is_empty() {
        relay.send_data(listing, b"0000".as_slice().into()).await?;
        return relay.send_no_more(input).await;
    }

    let operations = [Operation::new(Verb::Write, repository)].into_iter().chain(push.operations.clone());
    let asked = Asked::Push(&push, held.get(..commands.length).unwrap_or_default());
    let transfer = match session.clear(operations.collect(), asked, &relay.output.is_gone).await {
        Ok(clearance) => clearance.into_transfer(),
        Err(refusal) => return Err(Stop::PushRefused(Box::new(RefusedPush { push, refusal }))),
    };
    // Another rule may have allowed this than allowed the address.
    let address = relay.login.address;
    let suits = address.map_or(Ok(()), |address| admitted(transfer.terms(), &[address]).map(drop));
    suits.and_then(|()| transfer.reaches(address)).map_err(|fault| Stop::Refused(transfer.fail(fault)))?;
    let transfer = relay.push.get_or_init(|| transfer);
    relay.send_data(transfer, held.freeze()).await?;
    drop(reserved);
    relay.send(transfer, input).await
}

impl RefusedPush {
    /// Answers as the server would, so that git names each ref. git reads that only once it has sent its pack.
    pub(super) async fn report(self, cell: &mut CellChannel) -> Result<(), Refusal> {
        let explained = self.refusal.explained().await;
        let Some(report) = self.push.refusal(&explained.explanation, explained.culprits()) else {
            return Err(self.refusal);
        };
        tokio::time::sleep(explained.delay).await;
        let read_away = async { while cell.input.data().await.is_some() {} };
        tokio::join!(cell.output.write(None, report.into()), read_away);
        cell.output.exit(0).await;
        Ok(())
    }
}
