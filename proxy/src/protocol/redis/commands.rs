//! A Redis client's commands. Only those that log in or choose a database are read past their names.
//!
//! Whatever a server could read in another way than this is refused, or a login could slip by inside it.

use bytes::{Buf, Bytes, BytesMut};
use cellgate_policy_lang::{LoginProtocol, Reason};

use crate::checkpoint::Fault;
use crate::database::{Account, Commands, malformed, pass, second_login};

/// The server's own limit on a command that is written as a line.
const MAX_INLINE: usize = 64 * 1024;
/// For the commands that are read whole: their words, and each one's length.
const MAX_WORDS: usize = 16;
const MAX_WORD: usize = 1024;
const MAX_DIGITS: usize = 10;

/// Those that clients send before they choose a database.
const SETUP: [&str; 8] = ["client", "command", "echo", "info", "ping", "quit", "readonly", "readwrite"];
const READ_WHOLE: [&str; 4] = ["auth", "hello", "reset", "select"];

#[derive(Debug, PartialEq)]
pub(crate) enum Command {
    Auth(Credentials),
    /// With its other words.
    Hello(Option<Credentials>, Vec<Vec<u8>>),
    Reset,
    Select(String),
    /// With how many arguments are still to come.
    Other {
        needs_database: bool,
        arguments: usize,
    },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Credentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

/// Why nothing could be read.
pub(crate) enum Unread {
    Incomplete,
    Refused(Fault),
}

fn bad(flaw: &str) -> Unread {
    Unread::Refused(malformed(LoginProtocol::Redis, flaw))
}

impl Credentials {
    /// Some clients name `default` when they have been given no user.
    pub(crate) fn check(&self, account: &Account) -> Result<(), Fault> {
        let is_placeholder = self.password == account.placeholder.as_bytes();
        let is_mask = self.password.iter().all(|&byte| byte == b'*');
        if self.user != b"default" || !is_placeholder {
            account.check_user(&self.user)?;
        }
        account.check_password(is_placeholder || is_mask)
    }
}

impl Command {
    /// The command that `input` begins with, and how many bytes that took.
    pub(crate) fn read(input: &[u8]) -> Result<(Self, usize), Unread> {
        let mut rest = input;
        let command =
            if input.starts_with(b"*") { Self::array(&mut rest)? } else { Self::inline(&mut rest)? };
        Ok((command, input.len() - rest.len()))
    }

    pub(crate) fn credentials(&self) -> Option<&Credentials> {
        match self {
            Self::Auth(credentials) | Self::Hello(Some(credentials), _) => Some(credentials),
            _ => None,
        }
    }

    fn array(rest: &mut &[u8]) -> Result<Self, Unread> {
        let arguments = number(rest, b'*')?.checked_sub(1).ok_or_else(|| bad("an empty command"))?;
        let name = word(rest)?;
        if let Some(other) = Self::other(name, arguments)? {
            return Ok(other);
        }
        if arguments >= MAX_WORDS {
            return Err(bad("a login with too many arguments"));
        }
        Self::whole(name, &(0..arguments).map(|_| word(rest)).collect::<Result<Vec<_>, _>>()?)
    }

    fn inline(rest: &mut &[u8]) -> Result<Self, Unread> {
        let end = memchr::memchr2(b'\n', 0, rest.get(..MAX_INLINE).unwrap_or(rest));
        let Some(line) = end.and_then(|end| rest.split_off(..=end)) else {
            return Err(if rest.len() < MAX_INLINE {
                Unread::Incomplete
            } else {
                bad("a line of over 64 KiB")
            });
        };
        if line.ends_with(&[0]) {
            return Err(bad("something else"));
        }
        let last = line.trim_ascii_end().rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
        if last.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/")) {
            return Err(bad("an HTTP request"));
        }
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let Some(name) = words.next() else { return Ok(Self::Other { needs_database: false, arguments: 0 }) };
        Self::other(name, 0)?
            .map_or_else(|| Self::whole(name, &words.take(MAX_WORDS).collect::<Vec<_>>()), Ok)
    }

    /// `None` if it must be read whole. A server takes quotes off a name in a line, and may stop reading one at a NUL.
    fn other(name: &[u8], arguments: usize) -> Result<Option<Self>, Unread> {
        if !name.iter().all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(byte)) {
            return Err(bad("a command whose name is not a plain word"));
        }
        let is_among = |names: &[&str]| names.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()));
        Ok((!is_among(&READ_WHOLE)).then(|| Self::Other { needs_database: !is_among(&SETUP), arguments }))
    }

    fn whole(name: &[u8], arguments: &[&[u8]]) -> Result<Self, Unread> {
        let credentials =
            |user: &[u8], password: &[u8]| Credentials { user: user.into(), password: password.into() };
        match (&*name.to_ascii_lowercase(), arguments) {
            (b"auth", [password]) => Ok(Self::Auth(credentials(b"", password))),
            (b"auth", [user, password]) => Ok(Self::Auth(credentials(user, password))),
            (b"reset", _) => Ok(Self::Reset),
            (b"select", [database]) => match decimal(database) {
                Some(database) => Ok(Self::Select(database.to_string())),
                None => {
                    Err(Unread::Refused(Fault::new(Reason::AmbiguousRequest, "SELECT takes a plain number.")))
                }
            },
            (b"hello", _) => {
                let (version, mut options) = arguments.split_at(arguments.len().min(1));
                let (mut login, mut kept) = (None, [&[name], version].concat());
                loop {
                    options = match options {
                        [] => return Ok(Self::Hello(login, kept.into_iter().map(<[u8]>::to_vec).collect())),
                        [key, user, password, rest @ ..]
                            if key.eq_ignore_ascii_case(b"auth") && login.is_none() =>
                        {
                            login = Some(credentials(user, password));
                            rest
                        }
                        [key, value, rest @ ..] if key.eq_ignore_ascii_case(b"setname") => {
                            kept.extend([key, value]);
                            rest
                        }
                        _ => return Err(bad("a HELLO with options other than one AUTH and SETNAME")),
                    };
                }
            }
            _ => Err(bad("an AUTH or a SELECT with the wrong number of arguments")),
        }
    }
}

/// In its shortest spelling.
fn decimal(digits: &[u8]) -> Option<usize> {
    let is_plain = matches!(digits, [b'0'] | [b'1'..=b'9', ..]) && digits.len() <= MAX_DIGITS;
    str::from_utf8(digits).ok().filter(|_| is_plain)?.parse().ok()
}

/// A line of `mark` and a number.
fn number(rest: &mut &[u8], mark: u8) -> Result<usize, Unread> {
    let flawed = || bad("a command that is not an array of strings");
    let (&first, after) = rest.split_first().ok_or(Unread::Incomplete)?;
    let length = after.iter().take(MAX_DIGITS + 1).take_while(|byte| byte.is_ascii_digit()).count();
    let (digits, after) = after.split_at(length);
    *rest = match after {
        _ if first != mark || length > MAX_DIGITS => return Err(flawed()),
        [] | [b'\r'] => return Err(Unread::Incomplete),
        [b'\r', b'\n', after @ ..] => after,
        _ => return Err(flawed()),
    };
    decimal(digits).ok_or_else(flawed)
}

/// A server skips the two bytes after a string unread, and so does this.
fn word<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Unread> {
    let length = number(rest, b'$')?;
    if length > MAX_WORD {
        return Err(bad("a command's name, or a word of a login, of over 1024 bytes"));
    }
    rest.split_off(..length + 2).and_then(|word| word.get(..length)).ok_or(Unread::Incomplete)
}

pub(crate) fn encoded(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        bytes.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
    }
    bytes
}

/// The names of two commands that no server has. Its error shows where in its replies an answer of ours belongs.
#[derive(Clone)]
pub(crate) struct Markers {
    pub(crate) accepted: String,
    pub(crate) last: String,
}

impl Markers {
    pub(crate) fn new(random: u64) -> Self {
        Self { accepted: format!("cellgate-ok-{random:016x}"), last: format!("cellgate-last-{random:016x}") }
    }
}

/// Follows a connection's commands.
pub(crate) struct Reader {
    account: Account,
    markers: Markers,
    pub(crate) has_logged_in: bool,
    /// `None` until one has been cleared.
    database: Option<String>,
    /// What is left of the command that is passing: of its present string, and in further strings.
    bytes: usize,
    arguments: usize,
}

impl Reader {
    pub(crate) fn new(account: Account, markers: Markers, database: Option<String>) -> Self {
        Self { account, markers, has_logged_in: false, database, bytes: 0, arguments: 0 }
    }

    /// Takes the next piece, or names a database that must be cleared first.
    fn step(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<Option<String>, Unread> {
        if self.bytes > 0 {
            self.bytes -= pass(input, out, self.bytes);
            return Ok(None);
        }
        if self.arguments > 0 {
            let mut rest = &**input;
            let length = number(&mut rest, b'$')?;
            (self.bytes, self.arguments) = (input.len() - rest.len() + length + 2, self.arguments - 1);
            return Ok(None);
        }
        let (command, length) = Command::read(input)?;
        if let Some(credentials) = command.credentials() {
            if std::mem::replace(&mut self.has_logged_in, true) {
                return Err(Unread::Refused(second_login("A second AUTH")));
            }
            credentials.check(&self.account).map_err(Unread::Refused)?;
        }
        let sent = match command {
            Command::Reset => return Err(Unread::Refused(second_login("RESET"))),
            Command::Select(database) if self.database.as_ref() != Some(&database) => {
                return Ok(self.open(database));
            }
            Command::Other { needs_database: true, .. } if self.database.is_none() => {
                return Ok(self.open("0".into()));
            }
            Command::Other { arguments, .. } => {
                (self.bytes, self.arguments) = (length, arguments);
                return Ok(None);
            }
            Command::Select(database) => encoded(&["SELECT", &database]),
            Command::Auth(_) => encoded(&[&self.markers.accepted]),
            Command::Hello(_, words) => encoded(&words),
        };
        out.extend_from_slice(&sent);
        input.advance(length);
        Ok(None)
    }

    fn open(&mut self, database: String) -> Option<String> {
        self.database = Some(database);
        self.database.clone()
    }
}

impl Commands for Reader {
    fn scan(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<Option<String>, Fault> {
        while !input.is_empty() {
            match self.step(input, out) {
                Ok(None) => {}
                Ok(database) => return Ok(database),
                Err(Unread::Incomplete) => break,
                Err(Unread::Refused(fault)) => return Err(fault),
            }
        }
        Ok(None)
    }

    /// In the middle of a command, it would complete that one.
    fn last_command(&self) -> Option<Bytes> {
        (self.bytes == 0 && self.arguments == 0).then(|| encoded(&[&self.markers.last]).into())
    }
}
