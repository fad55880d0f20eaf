//! What the database protocols share: the steps from a client's login to cellgate's own, and the relay after it.

mod framing;
mod peer;
mod relay;

use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::{LoginProtocol, Operation, Origin, Reason, Terms, Verb, printable};
use cellgate_vault_adapter::{Password, Vault};
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

pub(crate) use self::framing::{
    Account, Commands, Messages, Replies, Scrubbed, database_name, malformed, pass, second_login, until_nul,
};
pub(crate) use self::peer::Peer;
pub(crate) use self::relay::LoggedIn;
use crate::checkpoint::{
    Action, Bound, Checkpoint, Clearance, Connection, Explained, Fault, Kind, Refusal, Sni, Transfer,
    admitted, root_cause,
};
use crate::net::{self, Dialled, Dialler, Watched};

/// For a client to say who it is. PostgreSQL allows as long.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// A Redis server without TLS takes a handshake for the start of a command, and waits for the rest.
const TLS_TIMEOUT: Duration = Duration::from_secs(8);
/// The first byte of a TLS handshake.
pub(crate) const TLS_HANDSHAKE: u8 = 0x16;

/// One connection from a cell to a database.
pub(crate) struct Session<'a> {
    pub(crate) protocol: LoginProtocol,
    pub(crate) checkpoint: &'a Arc<Checkpoint>,
    pub(crate) dialler: &'a Dialler,
    pub(crate) authority: &'a Authority,
    pub(crate) connection: &'a Arc<Connection>,
    /// It has been refused already, and is served only to be told why.
    pub(crate) refusal: Option<Refusal>,
}

/// Why a connection ends early.
pub(crate) enum Stop {
    /// There is nobody to tell, or no way to.
    Gone,
    Refused(Refusal),
    /// The origin's own error, as its protocol spells it, which drivers know how to act on.
    ByOrigin(Vec<u8>),
}

/// Why cellgate's own login failed.
pub(crate) enum Failure {
    Fault(Fault),
    Broken(io::Error),
    /// The origin's error as it came, and the text in it.
    Rejected(Vec<u8>, String),
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

/// What a client asks for.
pub(crate) struct Login<'a, Screen> {
    /// `None` before the client has had its turn to name one.
    pub(crate) database: Option<&'a str>,
    /// The step that came before it on this connection.
    pub(crate) after: Option<&'a Transfer>,
    /// Checks the user and the password that the client gave.
    pub(crate) screen: Screen,
}

struct Asked<'a, 'p, Screen> {
    login: Login<'a, Screen>,
    protocol: LoginProtocol,
    client: Option<&'a mut Peer<'p>>,
}

impl<Screen: Fn(&Account) -> Result<(), Fault> + Send> Action for Asked<'_, '_, Screen> {
    fn kind(&self) -> Kind {
        kind(self.login.database)
    }

    fn continues(&self) -> Option<&Transfer> {
        self.login.after
    }

    fn screen(&self, _: &Vault, terms: &Terms) -> Result<(), Fault> {
        (self.login.screen)(&Account::of(terms, self.protocol)?)
    }

    async fn abandoned(&mut self) {
        match &mut self.client {
            Some(client) => client.hung_up().await,
            None => std::future::pending().await,
        }
    }
}

fn kind(database: Option<&str>) -> Kind {
    Kind::Login(database.map(|name| Operation::new(Verb::Database, name)).into_iter().collect())
}

impl Session<'_> {
    pub(crate) fn origin(&self) -> &Origin {
        &self.connection.origin
    }

    /// Records a refusal that comes before any decision.
    pub(crate) fn refuse(&self, fault: Fault) -> Refusal {
        self.refusal.clone().unwrap_or_else(|| self.checkpoint.refuse(self.connection, kind(None), fault))
    }

    /// Gives up on a client that is too slow to say who it is.
    pub(crate) async fn in_time<T>(&self, reading: impl Future<Output = Result<T, Stop>>) -> Result<T, Stop> {
        let late = || malformed(self.protocol, &format!("no login in {CLIENT_TIMEOUT:?}"));
        timeout(CLIENT_TIMEOUT, reading).await.unwrap_or_else(|_| Err(self.refuse(late()).into()))
    }

    /// `client` is watched while the owner is asked.
    pub(crate) async fn clear(
        &self,
        login: Login<'_, impl Fn(&Account) -> Result<(), Fault> + Send>,
        client: Option<&mut Peer<'_>>,
    ) -> Result<Clearance, Refusal> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let asked = Asked { login, protocol: self.protocol, client };
        let (cleared, _) = Box::pin(Arc::clone(self.checkpoint).clear(self.connection, asked)).await;
        cleared?
            .ok_or_else(|| self.refuse(Fault::new(Reason::ProtocolNotAllowed, "Its rules now expect HTTP.")))
    }

    /// Ends the client's TLS with a certificate of the cell's authority.
    pub(crate) async fn secure<'p>(&self, client: Peer<'p>) -> Result<Peer<'p>, Stop> {
        let handshake = async {
            let hello = LazyConfigAcceptor::new(Acceptor::default(), client.stream).await?;
            let named = Sni::check(hello.client_hello().server_name(), self.origin());
            named.map_err(|fault| self.refuse(fault))?;
            let leaf =
                self.authority.server_for(&self.origin().host.to_string()).map_err(io::Error::other)?;
            let mut config = ServerConfig::clone(&leaf);
            config.alpn_protocols = alpn(self.protocol).iter().map(|name| name.as_bytes().to_vec()).collect();
            // An idle client would leave a ticket unread, and its close would then be a reset.
            config.send_tls13_tickets = 0;
            Ok(Peer::new(
                hello.into_stream(Arc::new(config)).await.inspect_err(|error| self.note_distrust(error))?,
            ))
        };
        Box::pin(self.in_time(handshake)).await
    }

    fn note_distrust(&self, error: &io::Error) {
        if let Some(error) = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
            let why = format!(
                "The program broke off TLS with cellgate ({error}). If it checks certificates, point it at the \
                 bundle in $SSL_CERT_FILE. cellgate checks the server's own."
            );
            self.refuse(Fault::new(Reason::CertificateRejected, why));
        }
    }

    pub(crate) async fn dial(&self, clearance: &Clearance) -> Result<Dialled, Fault> {
        let dialled = self.dialler.dial(clearance).await?;
        clearance.reaches(dialled.address).map(|()| dialled)
    }

    /// Starts verified TLS, unless the rule says `plaintext`. Only then is there a password.
    pub(crate) async fn bind(
        &self,
        clearance: &Clearance,
        Dialled { stream, address, .. }: Dialled,
    ) -> Result<(Peer<'static>, Password), Fault> {
        if clearance.terms().is_plaintext() {
            let password = Bound::password_in_plaintext(clearance, address).await?;
            return Ok((Peer::new(Watched::new(stream)), password));
        }
        let verified = timeout(TLS_TIMEOUT, net::verify(clearance, stream, alpn(self.protocol))).await;
        let (stream, verified) =
            verified.map_err(|_| net::no_tls_for_login(self.origin(), "does not answer TLS"))??;
        let password = Bound::password_over_tls(clearance, &verified).await?;
        Ok((Peer::new(stream), password))
    }

    /// Puts a time limit on `step` towards the origin, and records its failure.
    pub(crate) async fn upstream<T>(
        &self,
        clearance: &Clearance,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Stop> {
        let origin = self.origin();
        let outcome = Box::pin(net::in_time(origin, async { Ok(step.await) })).await;
        let fault = match outcome.unwrap_or_else(|late| Err(late.into())) {
            Ok(done) => return Ok(done),
            Err(Failure::Fault(fault)) => fault,
            Err(Failure::Broken(error)) => Fault::unreachable(origin, root_cause(&error)),
            Err(Failure::Rejected(error, text)) => {
                let vault = &clearance.snapshot().vault;
                vault.rejected(clearance.terms());
                let text = vault.loggable_path(&text);
                let why = format!("{origin} is allowed, but refused the login: {}", printable(&text));
                clearance.fail(Fault::new(Reason::UpstreamUnreachable, why));
                let masked = vault.scrubber(&origin.host).and_then(|scrubber| scrubber.mask(&error));
                return Err(Stop::ByOrigin(masked.unwrap_or(error)));
            }
        };
        Err(clearance.fail(fault).into())
    }

    /// Tells the client why. `spell` gives the protocol's error for a text, and `relay` for the origin's own.
    pub(crate) async fn end(
        &self,
        mut client: Peer<'_>,
        stop: Stop,
        spell: impl FnOnce(Option<Reason>, &str) -> Vec<u8>,
        relay: impl FnOnce(&[u8]) -> Vec<u8>,
    ) {
        self.connection.is_refused.store(true, Relaxed);
        let last = match stop {
            Stop::Gone => return,
            Stop::ByOrigin(error) => relay(&error),
            Stop::Refused(refusal) => {
                let Explained { recorded, explanation, delay, .. } = refusal.explained().await;
                tokio::time::sleep(delay).await;
                let reason = recorded.map(|(reason, _)| reason);
                let name = reason.map_or("log_unavailable", Reason::as_str);
                spell(reason, &printable(&format!("cellgate refused this ({name}). {explanation}")))
            }
        };
        client.part(&last).await;
    }

    pub(crate) fn unreachable(&self, cause: impl Display) -> Failure {
        Fault::unreachable(self.origin(), cause).into()
    }

    /// The origin asks for what cellgate will not give.
    pub(crate) fn withheld(&self, cause: &str) -> Failure {
        Fault::new(Reason::UpstreamUntrusted, format!("{} {cause}.", self.origin())).into()
    }

    pub(crate) fn offers_no_tls(&self) -> Failure {
        net::no_tls_for_login(self.origin(), "offers no TLS").into()
    }

    pub(crate) fn asks_in_the_clear(&self) -> Failure {
        self.withheld(
            "asks for the password in the clear and without TLS, so it was not sent. The owner could turn TLS on \
             there and remove `plaintext`, or have the server ask for a hashed password",
        )
    }
}

/// Lets a later step use the connection that an earlier one dialled.
pub(crate) fn take_over(transfer: &Transfer, address: Option<IpAddr>) -> Result<(), Fault> {
    address.map(|address| admitted(transfer.terms(), &[address])).transpose()?;
    transfer.reaches(address)
}

fn alpn(protocol: LoginProtocol) -> &'static [&'static str] {
    if protocol == LoginProtocol::Postgres { &["postgresql"] } else { &[] }
}
