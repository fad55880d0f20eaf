//! The `*` and `**` of host and path patterns, as a small automaton.
//!
//! Matching never backtracks, so a hostile path costs no more than its length. Running several automata
//! side by side also answers what a glob library cannot: whether two patterns overlap, or differ.

use std::collections::{BTreeSet, HashSet, VecDeque};

/// Bytes in the longest pattern. `States` has a bit for each token, a trailing slash and the end.
pub(super) const MAX_BYTES: usize = 254;

/// How many steps [`samples`] may take before it gives up.
const SEARCH_BUDGET: usize = 4_000_000;

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Wildcard {
    tokens: Box<[Token]>,
    separator: u8,
    ignores_case: bool,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Token {
    Byte(u8),
    /// `*`: any run of bytes without the separator.
    Within,
    /// `**`: any run of bytes.
    Across,
    /// The next two tokens are a `**/` that may be left out, so that `/a/**/b` covers `/a/b`.
    Optional,
}

/// The set of tokens that could match the next byte.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
struct States([u128; 2]);

impl Wildcard {
    /// `spell` turns each stretch between wildcards into the bytes to match, and must not lengthen it.
    pub(super) fn new(pattern: &str, separator: u8, spell: impl Fn(&str) -> Vec<u8>) -> Option<Self> {
        let mut tokens = Vec::new();
        for (index, stretch) in pattern.split("**").enumerate() {
            if index > 0 {
                if tokens.last() == Some(&Token::Byte(b'/')) && stretch.starts_with('/') {
                    tokens.push(Token::Optional);
                }
                tokens.push(Token::Across);
            }
            for (index, literal) in stretch.split('*').enumerate() {
                tokens.extend((index > 0).then_some(Token::Within));
                tokens.extend(spell(literal).into_iter().map(Token::Byte));
            }
        }
        (pattern.len() <= MAX_BYTES).then(|| Self { tokens: tokens.into(), separator, ignores_case: false })
    }

    pub(super) fn ignoring_case(&self) -> Self {
        let lower =
            |token: &Token| token.byte().map_or(*token, |byte| Token::Byte(byte.to_ascii_lowercase()));
        Self { tokens: self.tokens.iter().map(lower).collect(), ignores_case: true, ..*self }
    }

    pub(super) fn with_trailing_separator(&self) -> Self {
        Self { tokens: [&*self.tokens, &[Token::Byte(self.separator)]].concat().into(), ..*self }
    }

    pub(crate) fn matches(&self, text: impl IntoIterator<Item = u8>) -> bool {
        let mut text = text.into_iter().map(|byte| self.fold(byte));
        let mut matched = 0;
        for byte in self.literal_prefix() {
            if text.next() != Some(byte) {
                return false;
            }
            matched += 1;
        }
        if self.tokens.get(matched..) == Some(&[Token::Across]) {
            return true;
        }
        text.try_fold(self.starting_at(matched), |states, byte| self.step(states, byte))
            .is_some_and(|states| self.accepts(states))
    }

    /// Whether some text matches both. True also when that is too costly to find out.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let matches_both =
            |text: &Vec<u8>| self.matches(text.iter().copied()) && other.matches(text.iter().copied());
        self.could_overlap(other)
            && samples(&[self, other]).is_none_or(|texts| texts.iter().any(matches_both))
    }

    /// Whether this matches all that `other` does. False also when that is too costly to find out.
    pub(super) fn contains(&self, other: &Self) -> bool {
        let escapes =
            |text: &Vec<u8>| other.matches(text.iter().copied()) && !self.matches(text.iter().copied());
        self.could_overlap(other) && samples(&[self, other]).is_some_and(|texts| !texts.iter().any(escapes))
    }

    fn could_overlap(&self, other: &Self) -> bool {
        self.literal_prefix().zip(other.literal_prefix()).all(|(a, b)| a == b)
    }

    fn fold(&self, byte: u8) -> u8 {
        if self.ignores_case { byte.to_ascii_lowercase() } else { byte }
    }

    fn literal_prefix(&self) -> impl Iterator<Item = u8> {
        self.tokens.iter().map_while(Token::byte)
    }

    fn starting_at(&self, position: usize) -> States {
        let mut states = States::default();
        self.enter(position, &mut states);
        states
    }

    /// `None` once nothing that follows could match.
    fn step(&self, states: States, byte: u8) -> Option<States> {
        let mut next = States::default();
        for position in states.positions() {
            match self.tokens.get(position) {
                Some(Token::Byte(expected)) if *expected == byte => self.enter(position + 1, &mut next),
                Some(Token::Within) if byte != self.separator => self.enter(position, &mut next),
                Some(Token::Across) => self.enter(position, &mut next),
                _ => {}
            }
        }
        (next != States::default()).then_some(next)
    }

    /// Adds `position`, and all that is reachable from it without reading a byte.
    fn enter(&self, position: usize, states: &mut States) {
        if !states.insert(position) {
            return;
        }
        match self.tokens.get(position) {
            Some(Token::Within | Token::Across) => self.enter(position + 1, states),
            Some(Token::Optional) => {
                self.enter(position + 1, states);
                self.enter(position + 3, states);
            }
            Some(Token::Byte(_)) | None => {}
        }
    }

    fn accepts(&self, states: States) -> bool {
        states.positions().any(|position| position == self.tokens.len())
    }
}

/// Sorts all texts by which of `patterns` they match, now and after one more separator, and returns a
/// shortest text of each sort. `None` if that is too costly.
pub(crate) fn samples(patterns: &[&Wildcard]) -> Option<Vec<Vec<u8>>> {
    let start =
        Frontier { patterns, live: patterns.iter().map(|one| one.starting_at(0)).enumerate().collect() };
    let mut visited = HashSet::from([start.live.clone()]);
    let mut queue = VecDeque::from([(start, Vec::new())]);
    let mut sorts = HashSet::new();
    let mut found = Vec::new();
    let mut budget = SEARCH_BUDGET;
    while let Some((frontier, text)) = queue.pop_front() {
        let bytes = frontier.telling_bytes();
        budget = budget.checked_sub(bytes.len() * frontier.live.len())?;
        for byte in bytes {
            let next = frontier.step(byte);
            if visited.insert(next.live.clone()) {
                queue.push_back((next, [text.as_slice(), &[byte]].concat()));
            }
        }
        if sorts.insert((frontier.accepting(), frontier.step(patterns.first()?.separator).accepting())) {
            found.push(text);
        }
    }
    Some(found)
}

struct Frontier<'a> {
    patterns: &'a [&'a Wildcard],
    /// The patterns that can still match, by index, and how far each has come.
    live: Vec<(usize, States)>,
}

impl Frontier<'_> {
    fn iter(&self) -> impl Iterator<Item = (usize, &Wildcard, States)> {
        self.live.iter().filter_map(|&(index, at)| Some((index, *self.patterns.get(index)?, at)))
    }

    fn step(&self, byte: u8) -> Self {
        let live = self.iter().filter_map(|(index, one, at)| Some((index, one.step(at, one.fold(byte))?)));
        Self { patterns: self.patterns, live: live.collect() }
    }

    fn accepting(&self) -> Vec<usize> {
        self.iter().filter(|(_, one, at)| one.accepts(*at)).map(|(index, ..)| index).collect()
    }

    /// Each byte that some pattern treats specially here, and one that stands for all the rest.
    fn telling_bytes(&self) -> BTreeSet<u8> {
        let mut bytes = BTreeSet::new();
        for (_, one, at) in self.iter() {
            bytes.insert(one.separator);
            for byte in at.positions().filter_map(|position| one.tokens.get(position)?.byte()) {
                bytes.insert(byte);
                bytes.extend(one.ignores_case.then(|| byte.to_ascii_uppercase()));
            }
        }
        bytes.extend((0..=u8::MAX).find(|byte| !bytes.contains(byte)));
        bytes
    }
}

impl Token {
    fn byte(&self) -> Option<u8> {
        match self {
            Self::Byte(byte) => Some(*byte),
            _ => None,
        }
    }
}

impl States {
    /// Whether `position` is new.
    fn insert(&mut self, position: usize) -> bool {
        let [low, high] = &mut self.0;
        let (word, bit) = (if position < 128 { low } else { high }, 1 << (position % 128));
        let is_new = *word & bit == 0;
        *word |= bit;
        is_new
    }

    fn positions(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().zip([0, 128]).flat_map(|(mut word, base)| {
            std::iter::from_fn(move || {
                let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(base + lowest)
            })
        })
    }
}
