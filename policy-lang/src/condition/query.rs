//! Puts a query string to some keys.

use std::borrow::Cow;

use super::keys::{Keys, Seen, Tally, is_same_name, stem};
use super::values::Found;
use super::{Fit, Flaw};

/// Each parameter, and then each that only an origin which also splits at `;` would see.
pub(crate) fn parameters(query: &str) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>, bool)> {
    let parse =
        |text, is_usual| url::form_urlencoded::parse(text).map(move |(name, value)| (name, value, is_usual));
    let after_semicolons = query.split('&').flat_map(|pair| pair.split(';').skip(1));
    parse(query.as_bytes(), true).chain(after_semicolons.flat_map(move |pair| parse(pair.as_bytes(), false)))
}

impl Keys {
    pub(super) fn fit_query(&self, query: &str, is_loose: bool, seen: &mut Seen) -> Fit {
        let mut tally = Tally::new(is_loose, seen);
        for key in &self.0 {
            let is_alike = |name: &str| is_same_name(name, &key.name) || is_same_name(stem(name), &key.name);
            let mut alike = parameters(query).filter(|(name, ..)| is_alike(name));
            match (alike.next(), alike.next()) {
                (None, _) => tally.lacks(),
                (Some((name, value, is_usual)), None) => {
                    if name != key.name || !is_usual {
                        tally.lacks();
                    }
                    tally.found(key, Found::Parameter(&value));
                    tally.found(key, Found::Parameter(value.split(';').next().unwrap_or_default()));
                }
                (Some(_), Some(_)) => {
                    let why =
                        format!("The query has `{}` twice, and origins differ on which counts", key.name);
                    return Fit::Flawed(Flaw::ambiguous(why));
                }
            }
        }
        tally.fits().into()
    }
}
