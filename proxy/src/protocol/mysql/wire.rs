//! MySQL's and MariaDB's packets, as far as a login needs them.

use bytes::BytesMut;
use cellgate_policy_lang::{LoginProtocol, Reason};

use crate::checkpoint::Fault;
use crate::database::{Commands, Messages, database_name, malformed, pass, second_login, until_nul};

pub(crate) const NATIVE: &[u8] = b"mysql_native_password";
pub(crate) const SHA2: &[u8] = b"caching_sha2_password";
pub(crate) type Nonce = [u8; 20];

/// Of any packet before the login is over. A client's attributes can take 64 KiB.
pub(crate) const MAX_PACKET: usize = 68 * 1024;
/// 64 characters.
const MAX_NAME: usize = 256;

const WITH_DATABASE: u32 = 1 << 3;
const PROTOCOL_41: u32 = 1 << 9;
const TLS: u32 = 1 << 11;
const SECURE_CONNECTION: u32 = 1 << 15;
const PLUGINS: u32 = 1 << 19;
const ATTRIBUTES: u32 = 1 << 20;
const LONG_PROOF: u32 = 1 << 21;
const NEEDED: u32 = PROTOCOL_41 | SECURE_CONNECTION;
/// Compression by zlib and by zstd, which would hide replies from the scrubber, and a second factor.
const WITHDRAWN: u32 = 1 << 5 | 1 << 26 | 1 << 28;

const INIT_DB: u8 = 0x02;
const CHANGE_USER: u8 = 0x11;

/// A server's first packet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Greeting {
    version: Vec<u8>,
    /// What `KILL` takes, which is how a client cancels.
    connection: [u8; 4],
    capabilities: u32,
    charset_and_status: [u8; 3],
    /// MariaDB keeps further capabilities here.
    reserved: [u8; 10],
    pub(crate) nonce: Nonce,
    /// One of [`NATIVE`] and [`SHA2`]. A server that wants another will say so.
    pub(crate) plugin: &'static [u8],
}

/// A client's answer to that.
#[derive(Debug, PartialEq)]
pub(crate) struct Response {
    capabilities: u32,
    /// The largest packet, the character set, and MariaDB's further capabilities.
    settings: [u8; 28],
    pub(crate) user: Vec<u8>,
    pub(crate) proof: Vec<u8>,
    /// Empty for none.
    pub(crate) database: String,
    /// `None` for a client that knows no plugins.
    pub(crate) plugin: Option<Vec<u8>>,
    attributes: Vec<u8>,
}

fn array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

/// Bytes that follow their length.
fn counted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match *rest.split_off_first()? {
        0xfc => u16::from_le_bytes(array(rest)?).into(),
        short @ ..=0xfa => short.into(),
        _ => return None,
    };
    rest.split_off(..length)
}

fn with_count(bytes: &[u8]) -> Vec<u8> {
    let [low, high, ..] = bytes.len().to_le_bytes();
    if bytes.len() < 0xfb { [&[low], bytes].concat() } else { [&[0xfc, low, high], bytes].concat() }
}

pub(crate) fn known_plugin(name: &[u8]) -> Option<&'static [u8]> {
    [NATIVE, SHA2].into_iter().find(|known| *known == name)
}

impl Greeting {
    /// `None` unless it is that of MySQL 5.5 or later.
    pub(crate) fn read(payload: &[u8]) -> Option<Self> {
        let rest = &mut payload.strip_prefix(&[10])?;
        let (version, connection) = (until_nul(rest)?.to_vec(), array(rest)?);
        let ([first @ .., _], [a, b], charset_and_status) = (array::<9>(rest)?, array(rest)?, array(rest)?);
        let ([c, d, nonce_length], reserved) = (array(rest)?, array(rest)?);
        let second = rest.split_off(..usize::from(nonce_length).saturating_sub(8).max(13))?;
        let nonce = [&first, second.get(..12)?].concat().try_into().ok()?;
        let plugin = rest.split(|&byte| byte == 0).next().and_then(known_plugin).unwrap_or(NATIVE);
        let capabilities = u32::from_le_bytes([a, b, c, d]);
        let greeting =
            Self { version, connection, capabilities, charset_and_status, reserved, nonce, plugin };
        (capabilities & (NEEDED | PLUGINS) == NEEDED | PLUGINS).then_some(greeting)
    }

    pub(crate) fn offers_tls(&self) -> bool {
        self.capabilities & TLS != 0
    }

    /// As the client is to see it. With a nonce of its own, nothing that it sends is of use at the origin.
    pub(crate) fn for_client(&self, nonce: Nonce) -> Self {
        Self { capabilities: self.capabilities & !WITHDRAWN | TLS, nonce, ..self.clone() }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let ([a, b, c, d], (first, second)) = (self.capabilities.to_le_bytes(), self.nonce.split_at(8));
        let before: [&[u8]; 6] = [&[10], &self.version, &[0], &self.connection, first, &[0, a, b]];
        let after: [&[u8]; 7] =
            [&self.charset_and_status, &[c, d, 21], &self.reserved, second, &[0], self.plugin, &[0]];
        [before.concat(), after.concat()].concat()
    }
}

/// Whether a client's first packet asks for TLS, after which its real one follows.
pub(crate) fn asks_for_tls(payload: &[u8]) -> bool {
    payload.len() == 32 && payload.first_chunk().is_some_and(|&flags| u32::from_le_bytes(flags) & TLS != 0)
}

impl Response {
    pub(crate) fn read(payload: &[u8], offered: &Greeting) -> Result<Self, Fault> {
        let read = Self::fields(payload, offered.capabilities);
        let (response, database) =
            read.ok_or_else(|| bad("something other than a login of version 4.1 or later"))?;
        Ok(Self { database: database_name(database, MAX_NAME)?, ..response })
    }

    /// Clients set flags for fields that they then leave out.
    fn fields(mut payload: &[u8], offered: u32) -> Option<(Self, &[u8])> {
        let rest = &mut payload;
        let capabilities = u32::from_le_bytes(array(rest)?) & offered;
        let has = |flags| capabilities & flags == flags;
        let (settings, user) = (array(rest)?, until_nul(rest)?.to_vec());
        let proof = if has(LONG_PROOF) {
            counted(rest)?
        } else {
            array(rest).and_then(|[n]| rest.split_off(..usize::from(n)))?
        };
        let database = has(WITH_DATABASE).then(|| until_nul(rest)).flatten().unwrap_or_default();
        let plugin = has(PLUGINS).then(|| until_nul(rest)).flatten().map(<[u8]>::to_vec);
        let attributes = has(ATTRIBUTES).then(|| counted(rest)).flatten().unwrap_or_default().to_vec();
        let (proof, named) = (proof.to_vec(), String::new());
        let response = Self { capabilities, settings, user, proof, database: named, plugin, attributes };
        has(NEEDED).then_some((response, database))
    }

    /// The client's own capabilities and settings, which decide how every later packet is laid out.
    pub(crate) fn opening(&self, uses_tls: bool) -> Vec<u8> {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let ours = PLUGINS
            | flag(TLS, uses_tls)
            | flag(WITH_DATABASE, !self.database.is_empty())
            | flag(ATTRIBUTES, !self.attributes.is_empty());
        let capabilities = self.capabilities & !(TLS | WITH_DATABASE | ATTRIBUTES) | ours;
        [&capabilities.to_le_bytes() as &[u8], &self.settings].concat()
    }

    /// `proof` is shorter than 251 bytes, so that both ways to give its length agree.
    pub(crate) fn as_user(&self, uses_tls: bool, user: &str, plugin: &[u8], proof: &[u8]) -> Vec<u8> {
        let mut payload = [&self.opening(uses_tls), user.as_bytes(), &[0], &with_count(proof)].concat();
        if !self.database.is_empty() {
            payload.extend([self.database.as_bytes(), &[0]].concat());
        }
        payload.extend([plugin, &[0]].concat());
        if !self.attributes.is_empty() {
            payload.extend(with_count(&self.attributes));
        }
        payload
    }
}

pub(crate) fn bad(flaw: &str) -> Fault {
    malformed(LoginProtocol::MySql, flaw)
}

pub(crate) fn payload_length([a, b, c, _]: [u8; 4]) -> usize {
    u32::from_le_bytes([a, b, c, 0]) as usize
}

pub(crate) fn packet(sequence: u8, payload: &[u8]) -> Vec<u8> {
    let [a, b, c, ..] = payload.len().to_le_bytes();
    [&[a, b, c, sequence], payload].concat()
}

pub(crate) fn switch_to(plugin: &[u8], nonce: &Nonce) -> Vec<u8> {
    [&[0xfe], plugin, &[0], nonce, &[0]].concat()
}

/// One that takes the greeting's place has no SQL state.
pub(crate) fn error(reason: Option<Reason>, text: &str, is_greeting: bool) -> Vec<u8> {
    let (code, state): (u16, &[u8]) =
        if reason.is_some_and(|reason| !reason.is_error()) { (1045, b"#28000") } else { (1105, b"#HY000") };
    [&[0xff_u8] as &[u8], &code.to_le_bytes(), if is_greeting { &[] } else { state }, text.as_bytes()]
        .concat()
}

pub(crate) fn text_of_error(payload: &[u8]) -> String {
    let rest = payload.get(3..).unwrap_or_default();
    String::from_utf8_lossy(rest.strip_prefix(b"#").and_then(|rest| rest.get(5..)).unwrap_or(rest))
        .into_owned()
}

pub(crate) fn replies() -> Messages<4> {
    Messages::new(payload_length)
}

/// Finds the commands that change the user or the database.
pub(crate) struct Packets {
    database: String,
    /// Of the packet that is passing.
    left: usize,
    /// The file of a `LOAD DATA LOCAL` has so many packets that their numbers start again at 0.
    wraps: bool,
}

impl Packets {
    pub(crate) fn new(database: String) -> Self {
        Self { database, left: 0, wraps: false }
    }
}

impl Commands for Packets {
    /// A command is a packet numbered 0. The server hangs up on any whose number is out of turn.
    fn scan(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<Option<String>, Fault> {
        loop {
            self.left -= pass(input, out, self.left);
            let Some((&header @ [.., sequence], rest)) = input.split_first_chunk::<4>() else {
                return Ok(None);
            };
            let length = payload_length(header);
            if sequence == 0 && !self.wraps && length > 0 {
                match rest.first() {
                    None => return Ok(None),
                    Some(&CHANGE_USER) => return Err(second_login("COM_CHANGE_USER")),
                    Some(&INIT_DB) => {
                        let Some(name) = rest.get(1..length.min(MAX_NAME + 2)) else { return Ok(None) };
                        let name = database_name(name, MAX_NAME)?;
                        if name != self.database {
                            self.database.clone_from(&name);
                            return Ok(Some(name));
                        }
                    }
                    Some(_) => {}
                }
            }
            (self.left, self.wraps) = (header.len() + length, sequence == u8::MAX && length > 0);
        }
    }
}
