//! Puts JSON to some keys, in one pass that builds no tree and skips what no key leads into.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::keys::{Key, Keys, Seen, Segment, Tally, folded, is_same_name};
use super::values::{Found, Number};
use super::{Fit, Flaw};

/// In an object that is looked into.
const MAX_MEMBERS: usize = 10_000;

/// The members of an object, with their values unparsed.
pub struct Members<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

/// A key, and what is left of its path at some place in the document.
#[derive(Clone, Copy)]
struct Cursor<'k> {
    key: &'k Key,
    rest: &'k [Segment],
}

type Cursors<'k> = SmallVec<[Cursor<'k>; 8]>;

/// Visits one value.
struct Walk<'w, 's, 'k> {
    cursors: Cursors<'k>,
    tally: &'w mut Tally<'s>,
    strings: Strings,
}

/// What an origin makes of a string that holds a JSON list or object.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Strings {
    StayText,
    /// Models send a tool's arguments so, and MCP's Python SDK parses them.
    MayBeParsed,
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// The names that one object has had.
#[derive(Default)]
struct Names(SmallVec<[u64; 16]>);

impl Keys {
    pub(super) fn fit_json(&self, text: &str, strings: Strings, is_loose: bool, seen: &mut Seen) -> Fit {
        if text.is_empty() {
            return Fit::No;
        }
        let mut tally = Tally::new(is_loose, seen);
        let cursors = self.0.iter().map(|key| Cursor { key, rest: &key.path }).collect();
        match (Walk { cursors, tally: &mut tally, strings }).over(text) {
            Ok(()) => tally.fits().into(),
            Err(error) => Fit::Flawed(flaw(&error)),
        }
    }
}

/// Reads an object that every origin would read alike.
pub fn members(text: &str) -> Result<Members<'_>, Flaw> {
    if !text.trim_start().starts_with('{') {
        return Err(Flaw::ambiguous("The body has something else where a JSON object belongs"));
    }
    serde_json::from_str(text).map_err(|error| flaw(&error))
}

/// As Python reads JSON, which has two more numbers.
fn is_container(text: &str) -> bool {
    text.trim_start().starts_with(['[', '{'])
        && serde_json::from_str::<IgnoredAny>(&text.replace("NaN", "0").replace("Infinity", "0")).is_ok()
}

/// No visitor here is given a value of the wrong type, so no error quotes one.
fn flaw(error: &serde_json::Error) -> Flaw {
    Flaw::ambiguous(format!("The body is not JSON with one reading: {error}"))
}

impl<'a> Members<'a> {
    /// The JSON of a member that is not null. Another spelling of its name is a flaw.
    pub fn get(&self, name: &str) -> Result<Option<&'a str>, Flaw> {
        let mut alike = self.0.iter().filter(|(found, _)| is_same_name(found, name));
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some((found, value)), None) if found == name => Ok(Some(value.get()).filter(|it| *it != "null")),
            _ => Err(Flaw::ambiguous(format!("The body has another spelling of `{name}`"))),
        }
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<String>, Flaw> {
        let not_text = |_| Flaw::ambiguous(format!("The body's `{name}` is not text"));
        self.get(name)?.map(|json| serde_json::from_str(json).map_err(not_text)).transpose()
    }

    /// The JSON of a member, under any spelling of its name.
    pub fn any_spelling(&self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(found, _)| is_same_name(found, name)).map(|(_, value)| value.get())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut names = Names::default();
        while let Some((Name(name), value)) = map.next_entry()? {
            names.add(&name)?;
            self.0.push((name, value));
        }
        names.are_distinct().map(|()| self)
    }
}

impl Names {
    fn add<E: Error>(&mut self, name: &str) -> Result<(), E> {
        if self.0.len() >= MAX_MEMBERS {
            return Err(E::custom(format_args!("an object has more than {MAX_MEMBERS} keys")));
        }
        // FNV-1a. A cell that finds two names with one hash only has its request refused.
        let mix = |hash: u64, letter: char| (hash ^ u64::from(letter)).wrapping_mul(0x100_0000_01b3);
        self.0.push(folded(name).fold(0xcbf2_9ce4_8422_2325, mix));
        Ok(())
    }

    fn are_distinct<E: Error>(mut self) -> Result<(), E> {
        self.0.sort_unstable();
        if self.0.is_sorted_by(|a, b| a < b) {
            return Ok(());
        }
        Err(E::custom("an object repeats a key, or has two that differ only in case"))
    }
}

impl<'k> Walk<'_, '_, 'k> {
    fn over(self, text: &str) -> serde_json::Result<()> {
        let mut parser = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut parser).and_then(|()| parser.end())
    }

    fn scalar<E>(self, found: Found<'_>) -> Result<(), E> {
        for Cursor { key, rest } in self.cursors {
            // Some origins take one value for a list of it.
            if rest.is_empty() || (self.tally.is_loose && rest.iter().all(|it| *it == Segment::Each)) {
                self.tally.found(key, found);
            } else {
                self.tally.lacks();
            }
        }
        Ok(())
    }

    /// The cursors that go on into a child. One that reaches a child twice is kept once.
    fn below(&self, step: impl Fn(&'k [Segment]) -> Option<&'k [Segment]>) -> Cursors<'k> {
        let mut below = Cursors::new();
        for &Cursor { key, rest } in &self.cursors {
            if let Some(rest) = step(rest)
                && !below.iter().any(|known| std::ptr::eq(known.key, key) && known.rest.len() == rest.len())
            {
                below.push(Cursor { key, rest });
            }
        }
        below
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.cursors.is_empty() {
            IgnoredAny::deserialize(deserializer).map(drop)
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Walk<'_, '_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.scalar(Found::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<(), E> {
        self.scalar(Found::Flag(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.scalar(Found::Number(i128::from(number).into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.scalar(Found::Number(i128::from(number).into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.scalar(Found::Number(Number::from_float(number)))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        if self.strings == Strings::MayBeParsed && is_container(text) {
            // Only once, as the SDK does. Each parser has a limit on depth, but a chain of them would have none.
            let parsed =
                Walk { cursors: self.cursors.clone(), tally: self.tally, strings: Strings::StayText };
            parsed.over(text).map_err(E::custom)?;
        }
        self.scalar(Found::Text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (is_loose, mut length) = (self.tally.is_loose, 0);
        loop {
            let cursors = self.below(|path| match path {
                [Segment::Each, rest @ ..] => Some(rest),
                [Segment::Name(index), rest @ ..] if index.parse() == Ok(length) => Some(rest),
                // Some origins take a list for the value in it.
                _ => is_loose.then_some(path),
            });
            if list.next_element_seed(Walk { cursors, tally: self.tally, strings: self.strings })?.is_none() {
                break;
            }
            length += 1;
        }
        for Cursor { key, rest } in self.cursors {
            match rest.first() {
                None if !is_loose => self.tally.found(key, Found::Container),
                Some(Segment::Each) if length > 0 => {}
                Some(Segment::Name(index)) if index.parse().is_ok_and(|index: usize| index < length) => {}
                _ => self.tally.lacks(),
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        if self.tally.is_loose {
            // Some origins take one object for a list of it.
            let as_item = self.below(|path| path.strip_prefix(&[Segment::Each]));
            self.cursors.extend(as_item);
        }
        let (mut names, mut unmet) = (Names::default(), self.cursors.clone());
        while let Some(Name(name)) = map.next_key()? {
            names.add(&name)?;
            let cursors = self.below(|path| match path.split_first()? {
                (Segment::Name(wanted), _) if !is_same_name(wanted, &name) => None,
                (_, rest) => Some(rest),
            });
            unmet.retain(|cursor| match cursor.rest.first() {
                Some(Segment::Name(wanted)) => *wanted != name,
                each => each.is_none(),
            });
            map.next_value_seed(Walk { cursors, tally: self.tally, strings: self.strings })?;
        }
        for Cursor { key, rest } in unmet {
            if rest.is_empty() { self.tally.found(key, Found::Container) } else { self.tally.lacks() }
        }
        names.are_distinct()
    }
}
