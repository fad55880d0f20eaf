//! cellgate's own login to MySQL or MariaDB.

use bytes::Bytes;
use cellgate_policy_lang::printable;
use cellgate_vault_adapter::Password;
use tokio::io::AsyncWriteExt;

use super::link::Link;
use super::wire::{self, Greeting, NATIVE, Response, SHA2};
use crate::checkpoint::Clearance;
use crate::database::{Account, Failure, LoggedIn, Peer, Session, take_over, until_nul};
use crate::net::Dialled;

const SHA256: &[u8] = b"sha256_password";
const CLEAR: &[u8] = b"mysql_clear_password";
/// More than any of these plugins takes.
const MAX_STEPS: usize = 6;

/// Nothing is sent.
pub(super) async fn greet(
    session: &Session<'_>,
    clearance: &Clearance,
) -> Result<(Dialled, Greeting), Failure> {
    let mut dialled = session.dial(clearance).await?;
    let mut origin = Link { peer: Peer::new(&mut dialled.stream), sequence: 0 };
    origin.peer.input = std::mem::take(&mut dialled.early).into();
    let greeting = Greeting::read(&receive(session, &mut origin).await?);
    drop(origin);
    Ok((dialled, greeting.ok_or_else(|| out_of_turn(session))?))
}

/// Gives the packet that accepts it, too.
pub(super) async fn log_in(
    session: &Session<'_>,
    clearance: &Clearance,
    (mut dialled, greeting): (Dialled, Greeting),
    response: &Response,
) -> Result<(LoggedIn, Bytes), Failure> {
    let (account, address) = (Account::of(clearance.terms(), session.protocol)?, dialled.address);
    take_over(clearance, address)?;
    let uses_tls = !clearance.terms().is_plaintext();
    if uses_tls && !greeting.offers_tls() {
        return Err(session.offers_no_tls());
    } else if uses_tls {
        dialled.stream.write_all(&wire::packet(1, &response.opening(true))).await?;
    }
    let (peer, password) = session.bind(clearance, dialled).await?;
    let mut origin = Link { peer, sequence: 1 + u8::from(uses_tls) };

    let mut plugin =
        Plugin { session, password, name: greeting.plugin.to_vec(), nonce: greeting.nonce.to_vec() };
    origin.send(&response.as_user(uses_tls, &account.user, greeting.plugin, &plugin.opening()?)).await?;
    for _ in 0..MAX_STEPS {
        let payload = receive(session, &mut origin).await?;
        let answer = match &*payload {
            [0, ..] => return Ok((LoggedIn { origin: origin.peer, address }, payload)),
            [0xfe, switch @ ..] => plugin.switch(switch)?,
            // Its cache knew the password.
            [1, 3] if plugin.name == SHA2 => continue,
            [1, 4] if plugin.name == SHA2 => plugin.in_full(2)?,
            [1, key @ ..] if [SHA2, SHA256].contains(&&*plugin.name) => {
                plugin.password.mysql_rsa(&plugin.nonce, key).ok_or_else(|| out_of_turn(session))?
            }
            _ => break,
        };
        origin.send(&answer).await?;
    }
    Err(out_of_turn(session))
}

/// The way to log in that the server has last asked for.
struct Plugin<'a> {
    session: &'a Session<'a>,
    password: Password,
    name: Vec<u8>,
    nonce: Vec<u8>,
}

impl Plugin<'_> {
    fn switch(&mut self, mut request: &[u8]) -> Result<Vec<u8>, Failure> {
        self.name = until_nul(&mut request).unwrap_or(b"mysql_old_password").to_vec();
        self.nonce = request.get(..20).unwrap_or_default().to_vec();
        self.opening()
    }

    fn opening(&self) -> Result<Vec<u8>, Failure> {
        match &*self.name {
            NATIVE | SHA2 | SHA256 if self.nonce.is_empty() => Err(out_of_turn(self.session)),
            NATIVE => Ok(self.password.mysql_native(&self.nonce)),
            SHA2 => Ok(self.password.mysql_sha2(&self.nonce)),
            SHA256 => self.in_full(1),
            CLEAR => self.as_it_is().ok_or_else(|| self.session.asks_in_the_clear()),
            other => Err(self.session.withheld(&format!(
                "asks for the plugin `{}`, which cellgate lacks. It has caching_sha2_password, mysql_native_password, \
                 sha256_password, and mysql_clear_password over TLS",
                printable(&String::from_utf8_lossy(other.get(..64).unwrap_or(other)))
            ))),
        }
    }

    /// The password itself, or else the byte that asks for the key to encrypt it with.
    fn in_full(&self, key_request: u8) -> Result<Vec<u8>, Failure> {
        let by_key = || self.password.may_use_servers_key().then(|| vec![key_request]);
        self.as_it_is().or_else(by_key).ok_or_else(|| {
            self.session.withheld(
                "asks for the password itself, and without TLS anyone could be asking, so it was not sent. The owner \
                 could give the server a certificate and remove `plaintext`, or reach it through this machine's loopback",
            )
        })
    }

    fn as_it_is(&self) -> Option<Vec<u8>> {
        Some([self.password.on_request()?, &[0]].concat())
    }
}

async fn receive(session: &Session<'_>, origin: &mut Link<'_>) -> Result<Bytes, Failure> {
    let payload = origin.receive().await?.ok_or_else(|| out_of_turn(session))?;
    if payload.starts_with(&[0xff]) {
        return Err(Failure::Rejected(payload.to_vec(), wire::text_of_error(&payload)));
    }
    Ok(payload)
}

fn out_of_turn(session: &Session<'_>) -> Failure {
    session.unreachable("it does not log a client in as MySQL 5.5 and later do")
}
