//! Reads one `[[limit]]` table.

use std::time::Duration;

use super::rules;
use crate::diagnostic::Mistake;
use crate::rule::{Effect, Programs};
use crate::rule_id::Covers;
use crate::secret::read::duration;
use crate::source::Location;
use crate::syntax::document::Value;
use crate::syntax::words;
use crate::{Limit, Rate, Selector};

/// `None` if it had a mistake.
pub(super) fn read(value: Value<'_>, mentions: &mut Vec<(Selector, Location)>) -> Option<Limit> {
    let mut table = value.table()?;
    let name = table.take("name").map(|value| value.parse(words::label));
    let names_programs = table.keys().any(|key| key == "programs");
    let programs = if names_programs {
        rules::programs(&mut table, mentions)
    } else {
        let fix = "add `programs`, or remove it";
        match table.take("programs").or(table.take("children")) {
            Some(value) => {
                value.reject(Mistake::new("`children` is for the programs that a limit names", fix))
            }
            None => Some(Programs::Any),
        }
    };
    let covers = rules::coverage(&mut table, programs, Effect::Deny, None);
    let (rate, per, shared_by) = (table.take("rate"), table.take("per"), table.take("shared_by"));
    let [requests, tokens] = ["requests", "tokens"].map(|key| table.take(key));
    if !table.finish() {
        return None;
    }
    if let (None, Some(per)) = (requests.or(tokens), per) {
        let fix = r#"add one, or remove it; a rate has its own period, as in "1000/d""#;
        return per.reject(Mistake::new("`per` is for `requests` and `tokens`, and this has neither", fix));
    }
    if rate.or(requests).or(tokens).is_none() {
        let fix = r#"add rate = "60/min", requests = 5000 or tokens = 2_000_000"#;
        return value.reject(Mistake::new("this limit has no amount", fix));
    }
    let [requests, tokens] =
        [requests, tokens].map(|total| optional(total.map(|it| it.parse_number(amount))));
    let (rate, per) =
        (optional(rate.map(|it| it.parse(self::rate))), optional(per.map(|it| it.parse(period))));
    let shared_by = optional(shared_by.map(|it| it.parse(words::label)));
    let (name, covers, rate, requests, tokens, per) =
        (optional(name)?, covers?, rate?, requests?, tokens?, per?);

    // Two with no name may cover the same traffic, as one for a day and one for a month.
    let kind = (
        rate.map(|it| it.period.as_secs()),
        requests.is_some(),
        tokens.is_some(),
        per.map(|it| it.as_secs()),
    );
    let id = name.clone().unwrap_or_else(|| serde_json::json!([Covers::of(&covers), kind]).to_string());
    let name = name.unwrap_or_else(|| value.place().to_string()).into();
    Some(Limit { name, id, rate, requests, tokens, per, shared_by: shared_by?, covers })
}

/// `None` for a key that is written and had a mistake.
fn optional<T>(written: Option<Option<T>>) -> Option<Option<T>> {
    written.map_or(Some(None), |value| value.map(Some))
}

fn amount(text: &str) -> Result<u64, Mistake> {
    let fix = "write a whole number, such as 2_000_000";
    text.parse().map_err(|_| Mistake::new(format!("`{text}` is not an amount"), fix))
}

fn rate(text: &str) -> Result<Rate, Mistake> {
    let rate = text.split_once('/').and_then(|(count, unit)| {
        let unit = match unit.trim().to_ascii_lowercase().as_str() {
            "s" | "sec" | "second" => "1s".to_owned(),
            "m" | "min" | "minute" => "1m".to_owned(),
            "h" | "hr" | "hour" => "1h".to_owned(),
            "d" | "day" => "1d".to_owned(),
            length => length.to_owned(),
        };
        Some(Rate {
            count: count.trim().parse().ok().filter(|count| *count > 0)?,
            period: period(&unit).ok()?,
        })
    });
    rate.ok_or_else(|| {
        Mistake::new(format!("`{text}` is not a rate"), r#"write "10/s", "60/min", "500/h" or "20/5m""#)
    })
}

fn period(text: &str) -> Result<Duration, Mistake> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or_else(|| {
        Mistake::new("a limit cannot start again at once", r#"write "1h" or "1d", or leave `per` out"#)
    })
}
