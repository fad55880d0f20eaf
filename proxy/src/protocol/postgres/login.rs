//! cellgate's own login to PostgreSQL.

use bytes::Bytes;
use cellgate_vault_adapter::Password;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::wire::{self, Startup, message};
use crate::checkpoint::Clearance;
use crate::database::{Account, Failure, LoggedIn, Peer, Session};

/// For all that the server says before it is ready.
const MAX_WELCOME: usize = 64 * 1024;
const SCRAM: &[u8] = b"SCRAM-SHA-256";

const ACCEPTED: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// A stream on which a login or a cancellation may be sent.
pub(super) async fn connect(
    session: &Session<'_>,
    clearance: &Clearance,
) -> Result<(LoggedIn, Password), Failure> {
    let mut dialled = session.dial(clearance).await?;
    if !dialled.early.is_empty() {
        return Err(session.unreachable("it spoke first, which PostgreSQL does not"));
    }
    if !clearance.terms().is_plaintext() {
        dialled.stream.write_all(&wire::tls_request()).await?;
        if dialled.stream.read_u8().await? != b'S' {
            return Err(session.offers_no_tls());
        }
    }
    let address = dialled.address;
    let (origin, password) = session.bind(clearance, dialled).await?;
    Ok((LoggedIn { origin, address }, password))
}

/// Gives the key that cancels the session's queries, too.
pub(super) async fn log_in(
    session: &Session<'_>,
    clearance: &Clearance,
    startup: &Startup,
) -> Result<(LoggedIn, Option<Bytes>), Failure> {
    let account = Account::of(clearance.terms(), session.protocol)?;
    let (mut logged_in, password) = connect(session, clearance).await?;
    logged_in.origin.send(&startup.as_user(&account.user)).await?;
    let mut exchange = Exchange { session, origin: &mut logged_in.origin, welcome: Vec::new(), received: 0 };
    exchange.authenticate(&account.user, &password).await?;
    let key = exchange.until_ready().await?;
    logged_in.origin.input = exchange.welcome.as_slice().into();
    Ok((logged_in, key))
}

struct Exchange<'a> {
    session: &'a Session<'a>,
    origin: &'a mut Peer<'static>,
    /// The messages that the client is to get.
    welcome: Vec<u8>,
    received: usize,
}

impl Exchange<'_> {
    async fn authenticate(&mut self, user: &str, password: &Password) -> Result<(), Failure> {
        let (method, data) = self.request().await?;
        match (method, data.first_chunk()) {
            (ACCEPTED, _) => return Ok(()),
            (CLEARTEXT, _) => {
                let password = password.on_request().ok_or_else(|| self.session.asks_in_the_clear())?;
                self.answer(&[password, b"\0"]).await?;
            }
            (MD5, Some(&salt)) => self.answer(&[password.postgres_md5(user, salt).as_bytes(), b"\0"]).await?,
            (SASL, _) if data.split(|&byte| byte == 0).any(|name| name == SCRAM) => {
                self.scram(password).await?
            }
            _ => {
                return Err(self.session.withheld(
                    "asks for a way to log in that cellgate lacks. It has scram-sha-256, md5, and password over TLS",
                ));
            }
        }
        self.expect(ACCEPTED).await.map(drop)
    }

    async fn scram(&mut self, password: &Password) -> Result<(), Failure> {
        let mut scram = password.scram();
        self.answer(&[SCRAM, b"\0", &wire::length_of(scram.opening().len()), scram.opening()]).await?;
        let challenge = self.expect(SASL_CONTINUE).await?;
        self.answer(&[scram.answer(&challenge)?]).await?;
        let signature = self.expect(SASL_FINAL).await?;
        scram
            .finish(&signature)
            .map_err(|_| self.session.withheld("could not prove that it knows the password"))
    }

    async fn until_ready(&mut self) -> Result<Option<Bytes>, Failure> {
        let mut key = None;
        self.welcome.extend(message(b'R', &[&ACCEPTED.to_be_bytes()]));
        loop {
            let (kind, body) = self.receive().await?;
            self.welcome.extend(message(kind, &[&body]));
            match kind {
                b'K' => key = Some(body),
                b'Z' => return Ok(key),
                b'N' | b'S' => {}
                _ => return Err(self.out_of_turn()),
            }
        }
    }

    async fn answer(&mut self, parts: &[&[u8]]) -> Result<(), Failure> {
        Ok(self.origin.send(&message(b'p', parts)).await?)
    }

    async fn expect(&mut self, step: u32) -> Result<Bytes, Failure> {
        let (method, data) = self.request().await?;
        if method == step { Ok(data) } else { Err(self.out_of_turn()) }
    }

    /// The next step of authentication.
    async fn request(&mut self) -> Result<(u32, Bytes), Failure> {
        loop {
            let (kind, body) = self.receive().await?;
            match (kind, body.first_chunk()) {
                (b'R', Some(&method)) => return Ok((u32::from_be_bytes(method), body.slice(4..))),
                // It has an older version of the protocol than the client.
                (b'v', _) => self.welcome.extend(message(kind, &[&body])),
                (b'N', _) => {}
                _ => return Err(self.out_of_turn()),
            }
        }
    }

    async fn receive(&mut self) -> Result<(u8, Bytes), Failure> {
        let header @ [kind, ..] = self.origin.take_array::<5>().await?;
        self.received += header.len() + wire::body_length(header);
        if self.received > MAX_WELCOME {
            return Err(self.out_of_turn());
        }
        let body = self.origin.take(wire::body_length(header)).await?;
        if kind == b'E' {
            return Err(Failure::Rejected(body.to_vec(), wire::text_of_error(&body)));
        }
        Ok((kind, body))
    }

    fn out_of_turn(&self) -> Failure {
        self.session.unreachable("it does not log a client in as PostgreSQL does")
    }
}
