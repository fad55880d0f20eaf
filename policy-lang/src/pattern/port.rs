//! One entry of `ports`.

use std::fmt;

use crate::diagnostic::Mistake;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct PortRange {
    pub(crate) first: u16,
    pub(crate) last: u16,
}

impl PortRange {
    pub(crate) const HTTPS: Self = Self { first: 443, last: 443 };
    pub(crate) const ALL: Self = Self { first: 0, last: u16::MAX };

    pub(crate) fn only(port: u16) -> Self {
        Self { first: port, last: port }
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(Mistake::new(
                format!("`{text}` is not a port or a range of ports"),
                "write a number from 1 to 65535, or a rising range such as \"8000-8099\"",
            )),
        }
    }

    pub(crate) fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}
