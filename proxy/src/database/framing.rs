//! What each database's wire format is asked to do. Bytes in, bytes out: nothing here waits or dials.

use bytes::{Buf, Bytes, BytesMut};
use cellgate_policy_lang::{Foreign, LoginProtocol, Reason, Terms};
use cellgate_vault_adapter::ScrubStream;

use crate::checkpoint::Fault;

/// Reads what a client sends once it is logged in.
pub(crate) trait Commands: Send {
    /// Moves all that may go on from `input` to `out`. It stops before a command that opens a database, and names
    /// that. Called again, it takes the database for cleared.
    fn scan(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<Option<String>, Fault>;

    /// What to send after a refusal, so that [`Replies`] can tell when all earlier commands have been answered.
    fn last_command(&self) -> Option<Bytes> {
        None
    }
}

/// Tells the content of a server's replies, which is scrubbed, from their framing, which must stay whole.
pub(crate) trait Replies: Send {
    /// Moves all that it can from `input` to `out`. False once the answer to the last command has come.
    fn scan(&mut self, input: &mut BytesMut, out: &mut Scrubbed) -> bool;

    /// Whether no message is partly read.
    fn is_between(&self) -> bool;
}

/// Replies on their way to the cell.
pub(crate) struct Scrubbed {
    pub(crate) bytes: BytesMut,
    scrub: Option<ScrubStream>,
}

impl Scrubbed {
    pub(crate) fn new(scrub: Option<ScrubStream>) -> Self {
        Self { bytes: BytesMut::new(), scrub }
    }

    /// Takes `length` bytes as they are.
    pub(crate) fn frame(&mut self, input: &mut BytesMut, length: usize) {
        pass(input, &mut self.bytes, length);
    }

    /// Takes `length` bytes of content. Nothing is held back past its end, since the client may be waiting for it.
    pub(crate) fn content(&mut self, input: &mut BytesMut, length: usize, is_end: bool) {
        let Some(scrub) = &mut self.scrub else { return self.frame(input, length) };
        let piece = input.split_to(length).freeze();
        self.bytes.extend_from_slice(&if is_end { scrub.push_last(piece) } else { scrub.push(piece) });
    }

    /// Takes what has come of content that has `left` bytes to go.
    pub(crate) fn counted(&mut self, input: &mut BytesMut, left: &mut usize) {
        let length = input.len().min(*left);
        *left -= length;
        self.content(input, length, *left == 0);
    }

    pub(crate) fn masked(&self) -> u64 {
        self.scrub.as_ref().map_or(0, ScrubStream::masked)
    }
}

/// Moves up to `length` bytes, and says how many.
pub(crate) fn pass(input: &mut BytesMut, out: &mut BytesMut, length: usize) -> usize {
    let piece = input.get(..length).unwrap_or(input);
    let length = piece.len();
    out.extend_from_slice(piece);
    input.advance(length);
    length
}

/// Messages that each begin with `N` bytes, which give the length of the rest.
pub(crate) struct Messages<const N: usize> {
    length: fn([u8; N]) -> usize,
    left: usize,
}

impl<const N: usize> Messages<N> {
    pub(crate) fn new(length: fn([u8; N]) -> usize) -> Self {
        Self { length, left: 0 }
    }
}

impl<const N: usize> Replies for Messages<N> {
    fn scan(&mut self, input: &mut BytesMut, out: &mut Scrubbed) -> bool {
        while !input.is_empty() {
            if self.left > 0 {
                out.counted(input, &mut self.left);
            } else if let Some(&header) = input.first_chunk() {
                self.left = (self.length)(header);
                out.frame(input, N);
            } else {
                break;
            }
        }
        true
    }

    fn is_between(&self) -> bool {
        self.left == 0
    }
}

/// The login that a rule makes, as far as a cell may know it.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) user: String,
    pub(crate) placeholder: String,
    /// The owner lets cellgate's login take the place of any other.
    pub(crate) replaces_others: bool,
}

impl Account {
    pub(crate) fn of(terms: &Terms, protocol: LoginProtocol) -> Result<Self, Fault> {
        let Some((grant, _, user)) = terms.login().filter(|(_, theirs, _)| *theirs == protocol) else {
            let why = format!("The rule for this has no {} login.", protocol.name());
            return Err(Fault::new(Reason::ProtocolNotAllowed, why));
        };
        Ok(Self {
            user: user.to_owned(),
            placeholder: grant.secret().placeholder().to_owned(),
            replaces_others: grant.secret().foreign() == Foreign::Replace,
        })
    }

    /// What the client gave is not repeated, since it may be a password in the wrong place.
    pub(crate) fn check_user(&self, user: &[u8]) -> Result<(), Fault> {
        self.check(user.is_empty() || user == self.user.as_bytes(), || {
            format!(
                "The client names another user than `{}`, whom this rule logs in as. Name that one.",
                self.user
            )
        })
    }

    pub(crate) fn check_password(&self, is_placeholder_or_none: bool) -> Result<(), Fault> {
        self.check(is_placeholder_or_none, || {
            format!(
                "The client gives a password of its own. Give none, or the placeholder, {}.",
                self.placeholder
            )
        })
    }

    fn check(&self, is_ours: bool, why: impl FnOnce() -> String) -> Result<(), Fault> {
        if is_ours || self.replaces_others {
            Ok(())
        } else {
            Err(Fault::new(Reason::ForeignCredential, why()))
        }
    }
}

pub(crate) fn second_login(command: &str) -> Fault {
    let why = format!(
        "{command} would change this connection's login, which is the rule's. Open a new connection."
    );
    Fault::new(Reason::ForeignCredential, why)
}

pub(crate) fn malformed(protocol: LoginProtocol, flaw: &str) -> Fault {
    let why = format!("The rule for this port logs in to {}, and the client sent {flaw}.", protocol.name());
    Fault::new(Reason::ProtocolNotAllowed, why)
}

/// A name that the server reads just as the rules do. Servers cut one that is longer than `limit` bytes.
pub(crate) fn database_name(name: &[u8], limit: usize) -> Result<String, Fault> {
    let text =
        str::from_utf8(name).ok().filter(|text| text.len() <= limit && !text.contains(char::is_control));
    text.map(str::to_owned).ok_or_else(|| {
        let why =
            format!("A database's name must be UTF-8 of at most {limit} bytes, with no control character.");
        Fault::new(Reason::AmbiguousRequest, why)
    })
}

/// Takes the bytes up to a NUL, and that.
pub(crate) fn until_nul<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let text = rest.split_off(..memchr::memchr(0, rest)?)?;
    rest.split_off_first().map(|_| text)
}
