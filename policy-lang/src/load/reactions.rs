//! Reads one `[[on]]` table.

use super::draft::set;
use crate::diagnostic::Mistake;
use crate::sign::Reactions;
use crate::syntax::document::Table;
use crate::text::{closest, listed};
use crate::{Reaction, Sign};

pub(super) fn read(mut table: Table<'_>, reactions: &mut Reactions) {
    let signs = table.require("signs", r#"add signs = ["foreign_credential"], or ["*"] for every sign"#);
    let wanted = table.require("do", r#"add do = ["notify"], or ["notify", "revoke"]"#);
    table.finish();
    let choices = [Reaction::Notify, Reaction::Revoke].map(|reaction| (reaction.as_str(), reaction));
    let signs = signs.and_then(|list| set(list, |item| item.parse(named))).unwrap_or_default();
    let wanted = wanted.and_then(|list| set(list, |item| item.choice(&choices))).unwrap_or_default();
    for sign in signs.into_iter().flatten() {
        reactions.0.extend(wanted.iter().map(|&reaction| (sign, reaction)));
    }
}

fn named(text: &str) -> Result<Vec<Sign>, Mistake> {
    let is_named = |sign: &Sign| text == "*" || sign.as_str().eq_ignore_ascii_case(text);
    let signs: Vec<_> = Sign::ALL.into_iter().filter(is_named).collect();
    if signs.is_empty() {
        let fix = match closest(text, Sign::ALL.map(Sign::as_str)) {
            Some(known) => format!("did you mean `{known}`?"),
            None => format!("the signs are {}", listed(Sign::ALL)),
        };
        return Err(Mistake::new(format!("`{text}` is not a sign"), fix));
    }
    Ok(signs)
}
