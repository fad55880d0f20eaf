//! `ssh cellgate.internal sign`: a git object in, its signature out. The cell's git runs that for `sign_commits`.

use cellgate_policy_lang::Reason;
use russh::ChannelMsg;

use super::Session;
use super::object::describe;
use super::start::{CellChannel, Program, Start};
use crate::checkpoint::{Fault, Kind, Refusal};

/// Far more than a commit's message needs, and within what a channel has reserved.
const MAX_OBJECT: usize = 1 << 20;

pub(super) async fn serve(
    session: &Session<'_>,
    cell: &mut CellChannel,
    start: Start,
) -> Result<(), Refusal> {
    let Session { checkpoint, connection, .. } = session;
    let refuse = |reason, why: &str| checkpoint.refuse(connection, Kind::Connect, Fault::new(reason, why));
    if !matches!(&start.program, Program::Command(command) if command == b"sign") {
        return Err(refuse(Reason::ProtocolNotAllowed, "The only command here is `sign`, which git runs."));
    }
    let mut object = Vec::new();
    loop {
        match cell.input.next().await {
            Some(ChannelMsg::Data { data }) if object.len() + data.len() > MAX_OBJECT => {
                return Err(refuse(
                    Reason::LimitExceeded,
                    "A commit or tag that is to be signed can have 1 MiB.",
                ));
            }
            Some(ChannelMsg::Data { data }) => object.extend_from_slice(&data),
            Some(ChannelMsg::Eof) => break,
            Some(ChannelMsg::Close) | None => return Ok(()),
            Some(_) => {}
        }
    }
    let Some(description) = describe(&object) else {
        let why = "The owner's key signs git's commits and tags, and this is neither. No rule changes that.";
        return Err(refuse(Reason::ProtocolNotAllowed, why));
    };
    let signature = checkpoint.sign(connection, &object, description).await?;
    cell.output.write(None, signature.into()).await;
    cell.output.exit(0).await;
    Ok(())
}
