//! Redis and Valkey. A refusal ends the connection, since commands that were sent after it would run in its place.

mod commands;
mod replies;

use bytes::Buf;
use cellgate_policy_lang::{Action, Decision, Operation, Reason, Verb};

use self::commands::{Command, Markers, Unread, encoded};
use crate::checkpoint::Clearance;
use crate::database::{Account, Failure, LoggedIn, Login, Peer, Session, Stop, TLS_HANDSHAKE};
use crate::net::Client;

/// Where a connection starts.
const FIRST_DATABASE: &str = "0";
/// Of the answer to a login.
const MAX_ANSWER: usize = 4096;

pub(crate) async fn serve(session: &Session<'_>, client: &mut Client) {
    let Some(first) = client.first_byte().await else { return };
    let mut client = Peer::new(client);
    if first == TLS_HANDSHAKE {
        let Ok(secured) = session.secure(client).await else { return };
        client = secured;
    }
    if let Err(stop) = start(session, &mut client).await {
        Box::pin(session.end(client, stop, error, <[u8]>::to_vec)).await;
    }
}

async fn start(session: &Session<'_>, client: &mut Peer<'_>) -> Result<(), Stop> {
    let (first, length) = loop {
        match Command::read(&client.input) {
            Ok(read) => break read,
            Err(Unread::Incomplete) => client.read(4096).await?,
            Err(Unread::Refused(fault)) => return Err(session.refuse(fault).into()),
        }
    };
    let database = match &first {
        Command::Select(database) => Some(database.clone()),
        Command::Other { needs_database: true, .. } => Some(FIRST_DATABASE.to_owned()),
        _ => may_stay(session).then(|| FIRST_DATABASE.to_owned()),
    };
    let screen = |account: &Account| first.credentials().map_or(Ok(()), |given| given.check(account));
    let login = Login { database: database.as_deref(), after: None, screen };
    let clearance = session.clear(login, Some(client)).await?;
    let (logged_in, account) = session.upstream(&clearance, Box::pin(log_in(session, &clearance))).await?;

    let markers = Markers::new(fastrand::u64(..));
    let mut commands = commands::Reader::new(account, markers.clone(), database);
    if matches!(first, Command::Auth(_)) {
        commands.has_logged_in = true;
        client.input.advance(length);
        client.send(b"+OK\r\n").await?;
    }
    logged_in.relay(session, clearance, client, commands, replies::Reader::new(markers)).await
}

/// Whether the first database is open to it. If not, the decision waits for the client to choose one.
fn may_stay(session: &Session<'_>) -> bool {
    let (caller, first) = (&session.connection.caller, [Operation::new(Verb::Database, FIRST_DATABASE)]);
    let decision =
        session.checkpoint.snapshot().policy.decide(caller, session.origin(), Action::Login(&first));
    matches!(decision, Decision::Allow(_))
}

async fn log_in(session: &Session<'_>, clearance: &Clearance) -> Result<(LoggedIn, Account), Failure> {
    let (account, dialled) =
        (Account::of(clearance.terms(), session.protocol)?, session.dial(clearance).await?);
    let address = dialled.address;
    let (mut origin, password) = session.bind(clearance, dialled).await?;
    if !password.is_empty() {
        // Before version 6 there are no users.
        let user = Some(account.user.as_bytes()).filter(|&user| user != b"default");
        let words: Vec<&[u8]> =
            [Some(&b"AUTH"[..]), user, Some(password.for_redis())].into_iter().flatten().collect();
        origin.send(&encoded(&words)).await?;
        while !origin.input.ends_with(b"\n") && origin.input.len() < MAX_ANSWER {
            origin.read(MAX_ANSWER).await?;
        }
        match &*origin.input.split() {
            b"+OK\r\n" => {}
            answer @ [b'-', text @ .., b'\r', b'\n'] => {
                return Err(Failure::Rejected(answer.to_vec(), String::from_utf8_lossy(text).into_owned()));
            }
            _ => return Err(session.unreachable("it does not answer a login as Redis does")),
        }
    }
    Ok((LoggedIn { origin, address }, account))
}

/// With the codes that clients know.
fn error(reason: Option<Reason>, text: &str) -> Vec<u8> {
    let code = match reason {
        Some(Reason::ForeignCredential) => "WRONGPASS",
        Some(reason) if !reason.is_error() && reason != Reason::ProtocolNotAllowed => "NOPERM",
        _ => "ERR",
    };
    format!("-{code} {text}\r\n").into_bytes()
}
