//! From a clearance to a session with the origin: its host key is checked, and only then is the key used.

use std::borrow::Cow;
use std::io::Cursor;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use cellgate_certs::{HostKeyFlaw, HostKeys, KnownHost};
use cellgate_policy_lang::{Origin, Reason, Scope};
use cellgate_vault_adapter::Vault;
use russh::client::{Config, Handle, Handler, Msg};
use russh::keys::{Algorithm, PublicKeyOrCertificate};
use russh::{Channel, Disconnect, Preferred, SshId, kex};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::server::CIPHERS;
use super::{MAX_QUEUED, READ_BUFFER, Session, window};
use crate::checkpoint::{Bound, Clearance, Fault};
use crate::net::{Dialled, in_time};

const FAREWELL: Duration = Duration::from_secs(1);
/// The names by which the owner knows their own machine.
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// The login that one connection's channels share, for as long as they are cleared on the same terms.
#[derive(Default)]
pub(super) struct Logins(Mutex<Option<Arc<LoggedIn>>>);

pub(super) struct LoggedIn {
    pub(super) session: Handle<HostCheck>,
    scope: Scope,
    /// It differs after a reload, which may have changed the key or the known hosts.
    vault: Weak<Vault>,
    pub(super) address: Option<IpAddr>,
    _socket: Socket,
}

/// The library runs a session in a task of its own. Shutting its socket down ends that, whatever it is waiting for.
struct Socket(OwnedFd);

/// It accepts no channel from the origin.
pub(super) struct HostCheck {
    keys: HostKeys,
    verdict: Arc<OnceLock<Result<KnownHost, HostKeyFlaw>>>,
}

impl Logins {
    /// A new channel to the origin, and the login that must be kept while it is in use.
    pub(super) async fn open(
        &self,
        session: &Session<'_>,
        clearance: &Clearance,
    ) -> Result<(Arc<LoggedIn>, Channel<Msg>), Fault> {
        let origin = clearance.origin();
        let mut latest = self.0.lock().await;
        let login = match latest.take().filter(|login| login.suits(clearance)) {
            Some(login) => login,
            None => Arc::new(Box::pin(in_time(origin, log_in(session, clearance))).await?),
        };
        *latest = Some(Arc::clone(&login));
        drop(latest);
        clearance.reaches(login.address)?;
        let opening =
            async { login.session.channel_open_session().await.map_err(|it| Fault::unreachable(origin, it)) };
        let channel = in_time(origin, opening).await?;
        Ok((login, channel))
    }

    pub(super) async fn end(&self) {
        let Some(mut login) = self.0.lock().await.take().and_then(Arc::into_inner) else { return };
        let farewell = async {
            login.session.disconnect(Disconnect::ByApplication, "", "").await?;
            (&mut login.session).await
        };
        // It only spares the origin's log an error.
        timeout(FAREWELL, farewell).await.ok();
    }
}

impl LoggedIn {
    fn suits(&self, clearance: &Clearance) -> bool {
        self.scope == clearance.terms().scope()
            && self.vault.ptr_eq(&Arc::downgrade(&clearance.snapshot().vault))
            && !self.session.is_closed()
    }
}

async fn log_in(cell: &Session<'_>, clearance: &Clearance) -> Result<LoggedIn, Fault> {
    let (origin, snapshot) = (clearance.origin(), clearance.snapshot());
    let aliases = if origin.host.is_owner_loopback() { LOOPBACK_NAMES.as_slice() } else { &[] };
    let keys = snapshot.roots.known_hosts().keys_of(&origin.host.to_string(), aliases, origin.port);
    let keys = keys.map_err(|flaw| untrusted(origin, &flaw))?;

    let Dialled { stream, early, address } = cell.dialler.dial(clearance).await?;
    clearance.reaches(address)?;
    let socket = Socket(stream.as_fd().try_clone_to_owned().map_err(|it| Fault::unreachable(origin, it))?);
    let (reader, writer) = stream.into_split();
    let stream =
        tokio::io::join(BufReader::with_capacity(READ_BUFFER, Cursor::new(early).chain(reader)), writer);
    let (settings, verdict) = (settings(&keys, window(cell.width)), Arc::default());
    let connected =
        russh::client::connect_stream(settings, stream, HostCheck { keys, verdict: Arc::clone(&verdict) })
            .await;
    let (mut session, host) = match (connected, verdict.get()) {
        (_, Some(Err(flaw))) => return Err(untrusted(origin, flaw)),
        (Ok(session), Some(Ok(host))) => (session, host),
        (Ok(_), None) => return Err(untrusted(origin, &HostKeyFlaw::Unknown)),
        (Err(error), _) => {
            return Err(Fault::unreachable(origin, format_args!("the SSH handshake failed: {error}")));
        }
    };

    if !Bound::over_ssh(clearance, host)?.log_in_by_ssh(&mut session).await? {
        let why = format!("{origin} did not accept the owner's key for this user.");
        let remedy = "Add its public half to that user's authorized keys, or correct the secret's `inject`.";
        return Err(Fault {
            for_owner: Some(format!("{why} {remedy}")),
            ..Fault::new(Reason::SecretUnavailable, why)
        });
    }
    let (scope, vault) = (clearance.terms().scope(), Arc::downgrade(&snapshot.vault));
    Ok(LoggedIn { session, scope, vault, address, _socket: socket })
}

fn settings(keys: &HostKeys, window: u32) -> Arc<Config> {
    let mut kinds = Preferred::DEFAULT.key.into_owned();
    kinds.retain(|kind| *kind != Algorithm::Rsa { hash: None });
    // A server has keys of several kinds, and the owner may know only one.
    kinds.sort_by_key(|kind| !keys.has(kind));
    let mut exchanges = Preferred::DEFAULT.kex.into_owned();
    exchanges.extend([kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521]);
    let mut settings = Config::default();
    settings.client_id = SshId::Standard("SSH-2.0-cellgate".into());
    settings.window_size = window;
    settings.channel_buffer_size = MAX_QUEUED;
    settings.preferred = Preferred {
        host_key_certificates: if keys.has_authority() { kinds.clone() } else { Vec::new() }.into(),
        key: kinds.into(),
        kex: exchanges.into(),
        cipher: Cow::Borrowed(CIPHERS),
        ..Preferred::DEFAULT
    };
    Arc::new(settings)
}

fn untrusted(origin: &Origin, flaw: &HostKeyFlaw) -> Fault {
    let why = format!(
        "{origin} is allowed, but the owner does not know its SSH host key, so cellgate did not log in."
    );
    let for_owner = Some(format!("cellgate did not log in to {origin}: {flaw}."));
    Fault {
        for_owner,
        ..Fault::new(Reason::UpstreamUntrusted, format!("{why} The owner's log has the cause."))
    }
}

impl Handler for HostCheck {
    type Error = russh::Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(self.verdict.get_or_init(|| self.keys.verify(shown)).is_ok())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // It fails if the origin has closed it already.
        rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both).ok();
    }
}
