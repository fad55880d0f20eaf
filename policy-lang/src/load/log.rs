//! Reads `[log]`. Across sources, its values must agree.

use super::rules::byte_count;
use super::settings::{Single, set_once};
use crate::LogSettings;
use crate::diagnostic::Mistake;
use crate::log::MIN_SIZE;
use crate::syntax::document::{Table, Value};

#[derive(Default)]
pub(super) struct LogDraft {
    rotate_at: Single<u64>,
    keep_parts: Single<u32>,
    max_size: Single<u64>,
    max_trajectory_size: Single<u64>,
    keep_days: Single<Option<u32>>,
    sync: Single<bool>,
    otlp: Single<String>,
}

impl LogDraft {
    pub(super) fn read(&mut self, mut table: Table<'_>) {
        set_once(&mut self.rotate_at, table.take("rotate_at"), |value| value.parse_number(size));
        set_once(&mut self.keep_parts, table.take("keep_parts"), |value| {
            value.parse_number(|text| count(text, "write a whole number from 1"))
        });
        set_once(&mut self.max_size, table.take("max_size"), |value| value.parse_number(size));
        set_once(&mut self.max_trajectory_size, table.take("max_trajectory_size"), |value| {
            value.parse_number(size)
        });
        set_once(&mut self.keep_days, table.take("keep_days"), |value| value.parse_number(days));
        set_once(&mut self.sync, table.take("sync"), Value::flag);
        set_once(&mut self.otlp, table.take("otlp"), collector);
        table.finish();
    }

    pub(super) fn finish(self) -> LogSettings {
        let usual = LogSettings::default();
        LogSettings {
            rotate_at: self.rotate_at.map(|(size, _)| size),
            keep_parts: self.keep_parts.map(|(parts, _)| parts),
            max_size: self.max_size.map_or(usual.max_size, |(size, _)| size),
            max_trajectory_size: self.max_trajectory_size.map_or(usual.max_trajectory_size, |(size, _)| size),
            keep_days: self.keep_days.map_or(usual.keep_days, |(days, _)| days),
            sync: self.sync.map_or(usual.sync, |(sync, _)| sync),
            otlp: self.otlp.map(|(url, _)| url),
        }
    }
}

fn size(text: &str) -> Result<u64, Mistake> {
    match byte_count(text)? {
        ..MIN_SIZE => {
            Err(Mistake::new(format!("`{text}` is less than 4 KiB"), "write a size such as \"64 MiB\""))
        }
        size => Ok(size),
    }
}

fn days(text: &str) -> Result<Option<u32>, Mistake> {
    if text.eq_ignore_ascii_case("forever") {
        return Ok(None);
    }
    count(text, "write a whole number from 1, or \"forever\"").map(Some)
}

fn count(text: &str, fix: &str) -> Result<u32, Mistake> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| Mistake::new(format!("`{text}` is not a number to keep"), fix))
}

/// A URL without a path gets the standard one.
fn collector(value: Value<'_>) -> Option<String> {
    let text = value.text()?;
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let Some(mut url) = url else {
        let fix = "write one such as \"https://collector.example:4318\"";
        return value.reject_unquoted(Mistake::new("`otlp` is not the URL of an OTLP/HTTP collector", fix));
    };
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        let fix = "remove them, and put credentials in OTEL_EXPORTER_OTLP_HEADERS";
        return value.reject_unquoted(Mistake::new("the collector's URL holds credentials or a query", fix));
    }
    if url.path() == "/" {
        url.set_path("/v1/logs");
    }
    Some(url.into())
}
