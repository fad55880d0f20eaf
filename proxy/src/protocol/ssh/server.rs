//! The server that a cell's client talks to. It takes any login, since the cell holds no key, and opens only sessions.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use cellgate_certs::Authority;
use cellgate_policy_lang::Reason;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session, VerifiedPublicKey};
use russh::{Channel, ChannelId, Error, Preferred, Pty, Sig, SshId, cipher, kex};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::MAX_QUEUED;
use crate::checkpoint::{Checkpoint, Connection, Fault, Kind};

/// More than OpenSSH's server allows by default.
const MAX_OPEN_CHANNELS: usize = 32;
/// Over a connection's life. The library keeps a little of each that the server closes.
const MAX_CHANNELS: usize = 16_384;
/// For one channel's command, variables, terminal and signals. Linux starts no longer command than half of this.
const MAX_REQUEST_BYTES: usize = 256 * 1024;
/// What any request counts for besides its text.
const REQUEST_COST: usize = 128;

pub(super) struct Server {
    checkpoint: Arc<Checkpoint>,
    connection: Arc<Connection>,
    pub(super) login: Arc<OnceLock<Login>>,
    opens: mpsc::UnboundedSender<Opened>,
    opened: usize,
    channels: HashMap<ChannelId, OpenChannel>,
}

/// What the client logged in with. It is judged with each channel, where the client can be told why.
pub(super) struct Login {
    pub(super) user: String,
    pub(super) password: Option<String>,
}

/// A session that the client has asked for.
pub(super) struct Opened {
    pub(super) channel: Channel<Msg>,
    pub(super) reply: ChannelOpenHandle,
    /// Cancelled when the client closes it, or leaves.
    pub(super) is_gone: CancellationToken,
}

struct OpenChannel {
    request_bytes: usize,
    _is_here: DropGuard,
}

pub(super) fn settings(authority: &Authority, window: u32) -> Arc<Config> {
    let mut settings = Config::default();
    settings.server_id = SshId::Standard("SSH-2.0-cellgate".into());
    settings.keys = vec![authority.ssh_host_key().clone()];
    settings.inactivity_timeout = None;
    settings.window_size = window;
    settings.max_channels = MAX_OPEN_CHANNELS;
    settings.channel_buffer_size = MAX_QUEUED;
    settings.preferred = Preferred {
        // No exchange that a cell could make slow.
        kex: Cow::Borrowed(&[
            kex::MLKEM768X25519_SHA256,
            kex::CURVE25519,
            kex::CURVE25519_PRE_RFC_8731,
            kex::ECDH_SHA2_NISTP256,
            kex::EXTENSION_SUPPORT_AS_SERVER,
            kex::EXTENSION_OPENSSH_STRICT_KEX_AS_SERVER,
        ]),
        cipher: Cow::Borrowed(CIPHERS),
        ..Preferred::DEFAULT
    };
    Arc::new(settings)
}

/// Fastest first.
pub(super) const CIPHERS: &[cipher::Name] = &[
    cipher::AES_256_GCM,
    cipher::AES_128_GCM,
    cipher::CHACHA20_POLY1305,
    cipher::AES_256_CTR,
    cipher::AES_128_CTR,
];

impl Server {
    pub(super) fn new(
        checkpoint: &Arc<Checkpoint>,
        connection: &Arc<Connection>,
        opens: mpsc::UnboundedSender<Opened>,
    ) -> Self {
        let (checkpoint, connection) = (Arc::clone(checkpoint), Arc::clone(connection));
        Self { checkpoint, connection, login: Arc::default(), opens, opened: 0, channels: HashMap::new() }
    }

    fn accept(&self, user: &str, password: Option<&str>) -> Result<Auth, Error> {
        self.login.get_or_init(|| Login { user: user.to_owned(), password: password.map(str::to_owned) });
        Ok(Auth::Accept)
    }

    /// It waits as long as a cell that floods its log must.
    async fn refuse(&self, reason: Reason, why: String) {
        let refusal = self.checkpoint.refuse(&self.connection, Kind::Connect, Fault::new(reason, why));
        tokio::time::sleep(refusal.explained().await.delay).await;
    }

    async fn refuse_forwarding(&self, what: &str) -> Result<bool, Error> {
        let why = format!(
            "The SSH client asked to forward {what}, which would lead around the policy. No rule allows that."
        );
        self.refuse(Reason::ProtocolNotAllowed, why).await;
        Ok(false)
    }

    async fn charge(&mut self, channel: ChannelId, bytes: usize) -> Result<(), Error> {
        let open = self.channels.get_mut(&channel).ok_or(Error::WrongChannel)?;
        open.request_bytes += REQUEST_COST + bytes;
        if open.request_bytes > MAX_REQUEST_BYTES {
            let why = format!(
                "An SSH channel's command and settings are over the limit of {MAX_REQUEST_BYTES} bytes."
            );
            self.refuse(Reason::LimitExceeded, why).await;
            return Err(Error::RequestDenied);
        }
        Ok(())
    }

    /// The library can answer only the latest request, so each is granted at once. A refusal follows as output.
    async fn grant(&mut self, channel: ChannelId, bytes: usize, session: &mut Session) -> Result<(), Error> {
        self.charge(channel, bytes).await?;
        session.channel_success(channel)
    }
}

/// A channel whose `reply` is dropped is refused.
impl Handler for Server {
    type Error = Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Error> {
        self.accept(user, None)
    }

    async fn auth_password(&mut self, user: &str, password: &str) -> Result<Auth, Error> {
        self.accept(user, Some(password))
    }

    async fn auth_publickey(&mut self, user: &str, _: VerifiedPublicKey<'_>) -> Result<Auth, Error> {
        self.accept(user, None)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        self.opened += 1;
        if self.opened > MAX_CHANNELS {
            let why = format!("One SSH connection can carry {MAX_CHANNELS} channels. Open a new one.");
            self.refuse(Reason::LimitExceeded, why).await;
            return Ok(());
        }
        let is_gone = CancellationToken::new();
        self.channels
            .insert(channel.id(), OpenChannel { request_bytes: 0, _is_here: is_gone.clone().drop_guard() });
        self.opens.send(Opened { channel, reply, is_gone }).map_err(|_| Error::SendError)
    }

    async fn channel_close(&mut self, channel: ChannelId, _: &mut Session) -> Result<(), Error> {
        self.channels.remove(&channel);
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        terminal: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        modes: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        self.grant(channel, terminal.len() + size_of_val(modes), session).await
    }

    async fn env_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        value: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        self.grant(channel, name.len() + value.len(), session).await
    }

    async fn shell_request(&mut self, channel: ChannelId, session: &mut Session) -> Result<(), Error> {
        self.grant(channel, 0, session).await
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        command: &[u8],
        session: &mut Session,
    ) -> Result<(), Error> {
        self.grant(channel, command.len(), session).await
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        self.grant(channel, name.len(), session).await
    }

    async fn signal(&mut self, channel: ChannelId, signal: Sig, _: &mut Session) -> Result<(), Error> {
        self.charge(channel, if let Sig::Custom(name) = signal { name.len() } else { 0 }).await
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        protocol: &str,
        cookie: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        self.charge(channel, protocol.len() + cookie.len()).await?;
        self.refuse_forwarding("X11").await?;
        session.channel_failure(channel)
    }

    async fn agent_request(&mut self, _: ChannelId, _: &mut Session) -> Result<bool, Error> {
        self.refuse_forwarding("an agent").await
    }

    async fn tcpip_forward(&mut self, _: &str, _: &mut u32, _: &mut Session) -> Result<bool, Error> {
        self.refuse_forwarding("a port of the origin").await
    }

    async fn streamlocal_forward(&mut self, _: &str, _: &mut Session) -> Result<bool, Error> {
        self.refuse_forwarding("a socket of the origin").await
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        _: Channel<Msg>,
        _: &str,
        _: u32,
        _: &str,
        _: u32,
        _reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        self.refuse_forwarding("a connection through the origin").await.map(drop)
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        _: Channel<Msg>,
        _: &str,
        _reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        self.refuse_forwarding("a connection to a socket of the origin").await.map(drop)
    }
}
