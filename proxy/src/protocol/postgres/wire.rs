//! PostgreSQL's messages, as far as a login needs them.

use bytes::BytesMut;
use cellgate_policy_lang::{LoginProtocol, Reason};

use crate::checkpoint::Fault;
use crate::database::{Commands, Messages, database_name, malformed, pass, until_nul};

/// The server's own limits.
const MAX_OPENING: usize = 10_000;
const MAX_NAME: usize = 63;

const CANCEL: u32 = 80_877_102;
const SSL: u32 = 80_877_103;
const GSS: u32 = 80_877_104;

/// The first message of a connection.
#[derive(Debug, PartialEq)]
pub(crate) enum Opening {
    Tls,
    Gss,
    /// With the process and the key of the session to interrupt.
    Cancel(Vec<u8>),
    Startup(Startup),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Startup {
    version: [u8; 4],
    pub(crate) user: Vec<u8>,
    /// As the rules see it.
    pub(crate) database: String,
    /// Every parameter but the user, as sent.
    parameters: Vec<u8>,
}

fn bad(flaw: &str) -> Fault {
    malformed(LoginProtocol::Postgres, flaw)
}

/// How many bytes follow these, which begin an opening.
pub(crate) fn opening_length(header: [u8; 4]) -> Result<usize, Fault> {
    let length = u32::from_be_bytes(header) as usize;
    (8..=MAX_OPENING).contains(&length).then(|| length - 4).ok_or_else(|| bad("something else"))
}

impl Opening {
    pub(crate) fn read(body: &[u8]) -> Result<Self, Fault> {
        let (&code, rest) = body.split_first_chunk().ok_or_else(|| bad("something else"))?;
        match u32::from_be_bytes(code) {
            SSL if rest.is_empty() => Ok(Self::Tls),
            GSS if rest.is_empty() => Ok(Self::Gss),
            CANCEL => Ok(Self::Cancel(rest.to_vec())),
            version if version >> 16 == 3 => Startup::read(code, rest).map(Self::Startup),
            _ => Err(bad("another version of the protocol than 3")),
        }
    }
}

impl Startup {
    fn read(version: [u8; 4], mut rest: &[u8]) -> Result<Self, Fault> {
        let (mut user, mut database, mut replication, mut parameters) = (None, None, None, Vec::new());
        while rest != [0] {
            let pair = until_nul(&mut rest).filter(|name| !name.is_empty()).zip(until_nul(&mut rest));
            let (name, value) = pair.ok_or_else(|| bad("a startup message that is cut short"))?;
            let earlier = match name {
                b"user" => user.replace(value),
                b"database" => database.replace(value),
                b"replication" => replication.replace(value),
                _ => None,
            };
            if earlier.is_some() {
                let why = "The startup message gives its user, database or replication mode twice.";
                return Err(Fault::new(Reason::AmbiguousRequest, why));
            }
            if !matches!(name, b"user" | b"database") {
                parameters.extend([name, b"\0", value, b"\0"].concat());
            }
        }
        let user =
            user.filter(|user| !user.is_empty()).ok_or_else(|| bad("a startup message with no user"))?;
        let named = database.filter(|name| !name.is_empty()).unwrap_or(user);
        parameters.extend([b"database\0", named, b"\0"].concat());
        // Physical replication copies every database, whichever is named. pg_hba.conf calls it this too.
        let is_off = |mode: &[u8]| {
            ["false", "off", "no", "0"].iter().any(|off| mode.eq_ignore_ascii_case(off.as_bytes()))
        };
        let is_physical = replication.is_some_and(|mode| mode != b"database" && !is_off(mode));
        let database = database_name(if is_physical { b"replication" } else { named }, MAX_NAME)?;
        Ok(Self { version, user: user.to_vec(), database, parameters })
    }

    pub(crate) fn as_user(&self, user: &str) -> Vec<u8> {
        with_length(&[&self.version, b"user\0", user.as_bytes(), b"\0", &self.parameters, b"\0"])
    }
}

pub(crate) fn tls_request() -> Vec<u8> {
    with_length(&[&SSL.to_be_bytes()])
}

pub(crate) fn cancel_request(key: &[u8]) -> Vec<u8> {
    with_length(&[&CANCEL.to_be_bytes(), key])
}

pub(crate) fn message(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [vec![kind], with_length(parts)].concat()
}

fn with_length(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&length_of(body.len() + 4), &*body].concat()
}

pub(crate) fn length_of(length: usize) -> [u8; 4] {
    u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes()
}

pub(crate) fn body_length([_, length @ ..]: [u8; 5]) -> usize {
    (u32::from_be_bytes(length) as usize).saturating_sub(4)
}

pub(crate) fn error(reason: Option<Reason>, text: &str) -> Vec<u8> {
    let state: &[u8] = match reason {
        Some(Reason::ProtocolNotAllowed) => b"08P01",
        Some(reason) if !reason.is_error() => b"28000",
        _ => b"08001",
    };
    message(b'E', &[b"SFATAL\0VFATAL\0C", state, b"\0M", text.as_bytes(), b"\0\0"])
}

pub(crate) fn text_of_error(body: &[u8]) -> String {
    let text = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}

pub(crate) fn replies() -> Messages<5> {
    Messages::new(body_length)
}

/// The protocol has no second login and no change of database, so nothing is looked for.
pub(crate) struct Queries;

impl Commands for Queries {
    fn scan(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<Option<String>, Fault> {
        pass(input, out, usize::MAX);
        Ok(None)
    }
}
