//! Whether a log is whole and is what its signer wrote.

use std::fmt;
use std::path::Path;

use cellgate_policy_lang::printable;

use crate::archive::Archive;
use crate::chain::{Chained, Link};
use crate::gaps::{Gaps, missing};
use crate::key::PublicKey;
use crate::lines::Lines;
use crate::parse::{self, ReadError};
use crate::record::{MISSED, Record};
use crate::text::{counted, grouped};

const MAX_FLAWS: usize = 10;
const MAX_CELLS: usize = 5;

/// Whose word is taken for a log.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trust {
    /// Each key, and whose it is in a few words.
    pub keys: Vec<(PublicKey, String)>,
    /// Knows which logs went on after a `stop`.
    pub archive: Option<Archive>,
    /// A chain without signatures passes, though anyone could have written it.
    pub accepts_unsigned: bool,
}

/// Displays as a verdict: what is wrong, first line first, or what was checked.
#[derive(Debug, Default)]
pub struct Verification {
    flaws: Vec<String>,
    flaws_left_out: u64,
    records: u64,
    checkpoints: u64,
    cells: Vec<String>,
    signers: Vec<String>,
    /// How many of the first records retention removed.
    expired: u64,
    /// What the log says that it never held.
    missed: Vec<String>,
    head: String,
    /// Its last run has no `stop`.
    is_open: bool,
    /// That is all that is wrong.
    is_only_unclosed: bool,
}

/// A line of the live file, or of a part.
#[derive(Clone, Copy, Default)]
struct Place {
    part: Option<u64>,
    line: u64,
}

/// The walk along one chain.
struct Walk<'a> {
    trust: &'a Trust,
    lines: Lines,
    found: Verification,
    flaws: Vec<(Place, String)>,
    gaps: Gaps,
    previous: Place,
    link: Link,
    seq: u64,
    /// The line before was no record, so it may or may not have had a `seq`.
    follows_damage: bool,
    first: Option<(Place, u64)>,
    kept_from: u64,
    last_signed: Option<Place>,
    is_running: bool,
    /// Once one signature is missing or wrong, saying so of the rest adds nothing.
    doubts_signatures: bool,
}

impl Verification {
    /// Reads the log and its parts once. An error means that it could not be judged.
    pub fn of(log: &Path, trust: &Trust) -> Result<Self, ReadError> {
        Self::so_far(log, trust, false)
    }

    /// The same. One that `is_being_written` need not be closed.
    pub(crate) fn so_far(log: &Path, trust: &Trust, is_being_written: bool) -> Result<Self, ReadError> {
        let mut walk = Walk {
            trust,
            lines: Lines::open(log, is_being_written)?,
            found: Self::default(),
            flaws: Vec::new(),
            gaps: Gaps::default(),
            previous: Place::default(),
            link: Link::FIRST,
            seq: 0,
            follows_damage: false,
            first: None,
            kept_from: 1,
            last_signed: None,
            is_running: false,
            doubts_signatures: false,
        };
        let (mut line, mut first_damage) = (Vec::new(), None);
        while walk.lines.advance()? {
            walk.lines.line().clone_into(&mut line);
            match walk.step(&line) {
                Err(ReadError::Malformed { .. }) if parse::is_torn(&line) => {}
                Err(damage) => drop(first_damage.get_or_insert(damage)),
                Ok(()) => {}
            }
        }
        match first_damage {
            Some(damage) if walk.found.records == 0 => Err(damage),
            _ => walk.finish(is_being_written),
        }
    }

    /// Whether nothing is wrong.
    pub fn is_intact(&self) -> bool {
        self.flaws.is_empty()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(crate) fn is_only_unclosed(&self) -> bool {
        self.is_only_unclosed
    }

    fn write_missing(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.expired > 0 {
            writeln!(f, "  retention removed records 1 to {}, as the log itself states", self.expired)?;
        }
        self.missed.iter().try_for_each(|gap| writeln!(f, "  {gap}"))
    }
}

impl Walk<'_> {
    fn step(&mut self, line: &[u8]) -> Result<(), ReadError> {
        let here = Place { part: self.lines.part(), line: self.lines.number() };
        let trimmed = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let record = Chained::parse(trimmed, here.line);
        match &record {
            Ok(record) => {
                if trimmed.len() != line.len() {
                    let cause = "gained white space, a Windows line ending or a byte-order mark";
                    self.flaw(here, format!("{cause}. Verify a copy that is the same byte for byte"));
                }
                self.check_chain(record, here);
                self.check_run(record, here);
                self.check_signature(record, trimmed, here);
                self.count(record);
                if record.change.as_deref() == Some(MISSED) {
                    let detail = serde_json::from_slice::<Record<'_>>(trimmed).ok().and_then(|it| it.detail);
                    self.gaps.note(record.seq, Some(MISSED), detail.as_deref());
                }
            }
            Err(ReadError::TooNew { version, .. }) => {
                self.flaw(
                    here,
                    format!("has format version {version}: it was changed, or a later cellgate wrote it"),
                );
            }
            Err(_) if parse::is_torn(line) && !line.ends_with(b"}") => {
                self.flaw(here, "is cut short: a crash or a full disk tore it, or it was changed".into());
            }
            Err(_) => self.flaw(here, "is not a record: it was changed or put in".into()),
        }
        (self.previous, self.link, self.follows_damage) = (here, Link::after(line), record.is_err());
        record.map(drop)
    }

    fn check_chain(&mut self, record: &Chained<'_>, here: Place) {
        let expected = self.seq.saturating_add(1);
        self.seq = record.seq;
        if self.first.is_none() {
            self.first = Some((here, record.seq));
            // Only the end of the walk shows whether retention accounts for a late beginning.
            self.is_running = record.seq > 1 && record.event != "start";
            if record.seq == 1 && !self.follows_damage && record.prev != self.link.as_str() {
                self.flaw(here, "was changed: the first record's `prev` is all zeros".into());
            }
        } else if self.follows_damage {
            // The damaged line is the flaw.
        } else if record.seq != expected {
            let cause = "records were removed, repeated, reordered or renumbered";
            self.flaw(here, format!("holds record {} where record {expected} belongs: {cause}", record.seq));
        } else if record.prev != self.link.as_str() {
            let next = self.name(here);
            self.flaw(
                self.previous,
                format!("was changed, or else {next} was: its hash is not that line's `prev`"),
            );
        }
    }

    fn check_run(&mut self, record: &Chained<'_>, here: Place) {
        // Each is written and signed by itself, in a log that has no runs.
        if record.event == "review" && !self.is_running {
            return;
        }
        match (record.event == "start", self.is_running) {
            (true, true) => {
                let cause = "cellgate was killed, or the run's last records were removed";
                self.flaw(self.previous, format!("ends a run that was never closed: {cause}"));
            }
            (false, false) => self.flaw(here, "is outside any run: no `start` comes before it".into()),
            _ => {}
        }
        self.is_running = record.event != "stop";
    }

    fn check_signature(&mut self, record: &Chained<'_>, line: &[u8], here: Place) {
        let doubt = match &record.signer {
            None if self.trust.accepts_unsigned => None,
            None if matches!(&*record.event, "start" | "stop" | "review") => Some(
                "is unsigned: the signatures were stripped, or the run had no state directory to keep a key \
                 in. To check the chain alone, which anyone can forge, add --unsigned"
                    .to_owned(),
            ),
            None => return,
            Some(signer) => self.check_signer(signer, line, here).err(),
        };
        match doubt {
            None => self.kept_from = self.kept_from.max(record.kept_from.unwrap_or(1)),
            Some(doubt) if !std::mem::replace(&mut self.doubts_signatures, true) => self.flaw(here, doubt),
            Some(_) => {}
        }
    }

    fn check_signer(&mut self, signer: &str, line: &[u8], here: Place) -> Result<(), String> {
        let Some(key) = signer.parse::<PublicKey>().ok().filter(|key| key.has_signed(line)) else {
            let since = self.last_signed.map(|place| format!(" and after {}", self.name(place)));
            return Err(format!(
                "does not match its signature: it was changed, or a line before it{} was and the chain was rebuilt",
                since.unwrap_or_default()
            ));
        };
        let Some((_, whose)) = self.trust.keys.iter().find(|(trusted, _)| *trusted == key) else {
            return Err(format!(
                "is signed by {key}, which is not trusted here. If the log is from another machine, give --key \
                 what `cellgate log key` prints there; if not, it was forged"
            ));
        };
        let signer = format!("{key}, {whose}");
        if !self.found.signers.contains(&signer) {
            self.found.signers.push(signer);
        }
        self.found.checkpoints += 1;
        self.last_signed = Some(here);
        Ok(())
    }

    fn count(&mut self, record: &Chained<'_>) {
        self.found.records += 1;
        if self.found.cells.len() < MAX_CELLS && !self.found.cells.iter().any(|cell| *cell == record.cell) {
            self.found.cells.push(record.cell.to_string());
        }
    }

    fn finish(mut self, is_being_written: bool) -> Result<Verification, ReadError> {
        match self.first {
            None => self.flaw(Place { part: None, line: 1 }, "is missing: the log is empty".into()),
            Some((place, seq)) if seq > self.kept_from => {
                let missing = missing(self.kept_from, seq - 1);
                self.flaws
                    .insert(0, (place, format!("holds record {seq}: {missing}, and not through retention")));
            }
            Some((_, seq)) => self.found.expired = seq.saturating_sub(1),
        }
        self.found.is_open = self.is_running;
        if self.is_running && !is_being_written {
            self.found.is_only_unclosed = self.flaws.is_empty();
            let signed =
                self.last_signed.map(|place| format!(". The last signature is at {}", self.name(place)));
            let cause = "the cell is still running, cellgate was killed, or the tail was cut off";
            let text =
                format!("is the last, and the log was never closed: {cause}{}", signed.unwrap_or_default());
            self.flaws.push((self.previous, text));
        } else if !self.is_running
            && self.trust.archive.as_ref().map_or(Ok(false), |archive| archive.was_continued(&self.link))?
        {
            let cause =
                "this machine appended another run after it. The tail was cut off, or this is an old copy";
            self.flaw(self.previous, format!("is the last, but {cause}"));
        }
        self.flaws.sort_by_key(|(place, _)| (place.part.unwrap_or(u64::MAX), place.line));
        self.found.flaws =
            self.flaws.iter().map(|(place, text)| format!("{} {text}.", self.name(*place))).collect();
        self.found.missed = self.gaps.take();
        self.found.head = format!("record {}, SHA-256 {}", self.seq, self.link.as_str());
        Ok(self.found)
    }

    fn flaw(&mut self, place: Place, text: String) {
        if self.flaws.iter().any(|(seen, _)| (seen.part, seen.line) == (place.part, place.line)) {
            return;
        }
        if self.flaws.len() < MAX_FLAWS {
            self.flaws.push((place, text));
        } else {
            self.found.flaws_left_out += 1;
        }
    }

    fn name(&self, Place { part, line }: Place) -> String {
        let file = part.map(|part| format!(" of {}", self.lines.path_of(part).display()));
        format!("line {line}{}", file.unwrap_or_default())
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((first, rest)) = self.flaws.split_first() {
            writeln!(f, "not verified: {}", printable(first))?;
            rest.iter().try_for_each(|flaw| writeln!(f, "  also, {}", printable(flaw)))?;
            self.write_missing(f)?;
            return match self.flaws_left_out {
                0 => Ok(()),
                more => writeln!(f, "  and {} more", grouped(more)),
            };
        }
        let (verdict, state) =
            if self.is_open { ("intact so far", "being written") } else { ("intact", "closed") };
        let (records, cells) = (counted(self.records, "record"), self.cells.join(", "));
        writeln!(
            f,
            "{verdict}: {records} of {}, {state}, with {}",
            printable(&cells),
            counted(self.checkpoints, "signature")
        )?;
        if self.signers.is_empty() {
            writeln!(f, "  unsigned: anyone who can write the file could have rebuilt the chain")?;
        }
        self.signers.iter().try_for_each(|signer| writeln!(f, "  signed by {}", printable(signer)))?;
        self.write_missing(f)?;
        writeln!(f, "  ends at {}", self.head)
    }
}
