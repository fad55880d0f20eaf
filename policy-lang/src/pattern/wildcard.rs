//! The `*` and `**` of host and path patterns, as a small automaton.
//!
//! Matching never backtracks, so a hostile path costs no more than its length. Running several automata
//! side by side also answers what a glob library cannot: whether two patterns overlap, or differ.

use std::collections::{BTreeSet, HashSet, VecDeque};

/// Bytes in the longest pattern. `States` has a bit for each token, and one for the end.
pub(super) const MAX_BYTES: usize = 255;

/// How many steps [`samples`] may take before it gives up.
const SEARCH_BUDGET: usize = 4_000_000;

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Wildcard {
    tokens: Box<[Token]>,
    separator: u8,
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
        (pattern.len() <= MAX_BYTES).then(|| Self { tokens: tokens.into(), separator })
    }

    pub(super) fn matches(&self, text: impl IntoIterator<Item = u8>) -> bool {
        let mut text = text.into_iter();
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
        let matches_both = |text: &Vec<u8>| [self, other].iter().all(|one| one.matches(text.iter().copied()));
        self.literal_prefix().zip(other.literal_prefix()).all(|(a, b)| a == b)
            && samples(&[self, other]).is_none_or(|texts| texts.iter().any(matches_both))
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

/// One shortest text for each combination of `patterns` that some text matches. `None` if too costly.
fn samples(patterns: &[&Wildcard]) -> Option<Vec<Vec<u8>>> {
    let mut alphabet: BTreeSet<u8> = patterns
        .iter()
        .flat_map(|one| one.tokens.iter().filter_map(Token::byte).chain([one.separator]))
        .collect();
    alphabet.insert((b'!'..=u8::MAX).rev().find(|byte| !alphabet.contains(byte))?);

    let start: Vec<States> = patterns.iter().map(|one| one.starting_at(0)).collect();
    let mut visited = HashSet::from([start.clone()]);
    let mut queue = VecDeque::from([(start, Vec::new())]);
    let mut combinations = HashSet::new();
    let mut found = Vec::new();
    let mut budget = SEARCH_BUDGET;
    while let Some((states, text)) = queue.pop_front() {
        budget = budget.checked_sub(alphabet.len() * patterns.len())?;
        let paired = || patterns.iter().zip(states.iter().copied());
        for &byte in &alphabet {
            let next: Vec<_> = paired().map(|(one, at)| one.step(at, byte).unwrap_or_default()).collect();
            if visited.insert(next.clone()) {
                queue.push_back((next, [text.as_slice(), &[byte]].concat()));
            }
        }
        if combinations.insert(paired().map(|(one, at)| one.accepts(at)).collect::<Vec<_>>()) {
            found.push(text);
        }
    }
    Some(found)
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
