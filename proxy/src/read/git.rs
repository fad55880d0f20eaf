//! The commands that come before the pack in a git push, and the report that refuses one. Both are the same over
//! HTTP and SSH, and in protocol version 2, which has no push of its own.

use cellgate_policy_lang::{Flaw, Operation, Verb, printable};

/// Enough for some 30,000 refs.
pub(crate) const MAX_COMMANDS: usize = 4 << 20;
const FLUSH: &[u8] = b"0000";
const MAX_LINE: usize = 65520;
/// The most that one packet of the smaller side-band holds.
const MAX_BAND: usize = 995;

/// What a push asks for.
#[derive(Debug, Default)]
pub(crate) struct Push {
    /// A `Push` or a `Delete` for each ref, and `PushOptions` if options follow.
    pub(crate) operations: Vec<Operation>,
    /// `REF OLD..NEW` for each, for the owner who is asked.
    pub(crate) updates: Vec<String>,
    capabilities: Vec<String>,
}

/// Reads a push as it arrives.
#[derive(Default)]
pub(crate) struct Commands {
    /// How much of the stream is whole packets that have been read.
    pub(crate) length: usize,
    push: Push,
    /// The text of a signed push, while it is being read.
    certificate: Option<Vec<u8>>,
}

impl Commands {
    /// `start` is all that has arrived, from the first byte. `None` until the commands have ended.
    pub(crate) fn read(&mut self, start: &[u8]) -> Result<Option<Push>, Flaw> {
        while let Some((header, rest)) = start.get(self.length..).and_then(|rest| rest.split_at_checked(4)) {
            if header == FLUSH && self.certificate.is_none() {
                self.length += FLUSH.len();
                return Ok(Some(std::mem::take(&mut self.push)));
            }
            let digits = str::from_utf8(header).ok().filter(|it| it.bytes().all(|it| it.is_ascii_hexdigit()));
            let length = digits.and_then(|digits| usize::from_str_radix(digits, 16).ok());
            let length = length.filter(|length| (5..=MAX_LINE).contains(length)).ok_or_else(malformed)?;
            if self.length + length > MAX_COMMANDS {
                let limit = MAX_COMMANDS >> 20;
                return Err(Flaw::too_large(format!("The push has more than {limit} MiB of refs")));
            }
            let Some(line) = rest.get(..length - 4) else { break };
            self.add_line(line)?;
            self.length += length;
        }
        Ok(None)
    }

    fn add_line(&mut self, line: &[u8]) -> Result<(), Flaw> {
        if let Some(certificate) = self.certificate.take_if(|_| line == b"push-cert-end\n") {
            // Servers differ on where its commands begin and end, so whatever starts as one counts.
            let lines = str::from_utf8(&certificate).map_err(|_| malformed())?.split('\n');
            let mut commands = lines.filter(|line| line.split(' ').next().is_some_and(is_object_id));
            return commands.try_for_each(|command| self.push.add_command(command));
        }
        if let Some(certificate) = &mut self.certificate {
            certificate.extend_from_slice(line);
            return if line.contains(&0) { Err(malformed()) } else { Ok(()) };
        }
        let line = str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).map_err(|_| malformed())?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        if capabilities.contains("push-options") {
            self.push.operations.push(Operation::new(Verb::PushOptions, ""));
        }
        let is_of_use = |name: &&str| name.starts_with("report-status") || name.starts_with("side-band");
        self.push.capabilities.extend(capabilities.split(' ').filter(is_of_use).map(str::to_owned));
        match command.strip_prefix("shallow ") {
            Some(id) if is_object_id(id) => {}
            _ if command == "push-cert" => self.certificate = Some(Vec::new()),
            _ => self.push.add_command(command)?,
        }
        Ok(())
    }
}

impl Push {
    fn add_command(&mut self, command: &str) -> Result<(), Flaw> {
        let words: Vec<_> = command.splitn(4, ' ').collect();
        let &[old, new, name] = words.as_slice() else { return Err(malformed()) };
        if !is_object_id(old) || !is_object_id(new) || old.len() != new.len() || !is_ref(name) {
            return Err(malformed());
        }
        let is_none = |id: &str| id.bytes().all(|digit| digit == b'0');
        self.operations.push(Operation::new(if is_none(new) { Verb::Delete } else { Verb::Push }, name));
        self.updates.push(format!("{name} {old:.12}..{new:.12}"));
        Ok(())
    }

    /// What a server sends when it moves no ref. git prints `explanation`, and a line for each ref.
    /// `None` if the client has not asked for a report.
    pub(crate) fn refusal(&self, explanation: &str, culprits: &[Operation]) -> Option<Vec<u8>> {
        let has = |name: &str| self.capabilities.iter().any(|it| it.starts_with(name));
        let explanation = printable(explanation);
        let refs = || self.operations.iter().filter(|it| it.verb != Verb::PushOptions);
        let blames_refs = refs().any(|it| culprits.contains(it));
        let mut report = packet(&[b"unpack ok\n"]);
        for operation in refs() {
            let why = match (blames_refs && !culprits.contains(operation), has("side-band")) {
                (true, _) => "not sent, since cellgate refused another ref of this push".to_owned(),
                (false, true) => "refused by cellgate".to_owned(),
                (false, false) => format!("refused by cellgate: {explanation:.1000}"),
            };
            report.extend(packet(&[format!("ng {} {why}\n", operation.name).as_bytes()]));
        }
        report.extend(FLUSH);
        if has("side-band") {
            let message = format!("cellgate refused this push, not the server. {explanation}\n");
            let on_band = |band: u8, bytes: &[u8]| -> Vec<u8> {
                bytes.chunks(MAX_BAND).flat_map(|chunk| packet(&[&[band], chunk])).collect()
            };
            report = [&on_band(2, message.as_bytes()), &on_band(1, &report), FLUSH].concat();
        }
        has("report-status").then_some(report)
    }
}

fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let line = parts.concat();
    [format!("{:04x}", line.len() + 4).into_bytes(), line].concat()
}

fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// As `git check-ref-format` has it. A server that checks less could resolve `..` in a name.
fn is_ref(name: &str) -> bool {
    name.starts_with("refs/")
        && name.len() <= 4096
        && !name.contains(|it: char| it.is_control() || " ~^:?*[\\".contains(it))
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
}

fn malformed() -> Flaw {
    Flaw::ambiguous("The push does not begin with a list of refs as git sends one")
}
