//! `log report`: one page that loads nothing. Its data is JSON, which its script only ever shows as text.

mod remedy;
mod timeline;
mod trajectory;

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cellgate_policy_lang::{Sign, printable};
use serde_json::{Value, json};

use self::remedy::Remedy;
use self::timeline::Timeline;
use self::trajectory::Trajectory;
use crate::review::{Records, ReviewError, Tone};
use crate::summary::{Finding, Summary, Tally};
use crate::verify::{Trust, Verification};

const BODY: &str = include_str!("page/body.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/elements.js"),
    include_str!("page/pictures.js"),
    include_str!("page/findings.js"),
    include_str!("page/page.js"),
);

/// Shared among the cells, for each end of each lane of their trajectories.
const STEPS: usize = 2000;
const MAX_TRAJECTORIES: usize = 2000;
/// Of each class and sign, and of hosts and uses of secrets.
const MAX_ROWS: usize = 2000;

/// All that the page shows.
pub struct Report {
    summary: Summary,
    timeline: Timeline,
    trajectories: HashMap<Arc<str>, Trajectory>,
    chains: Vec<Value>,
}

impl Report {
    /// Reads `records` to their end, and verifies each of their logs in full.
    pub fn of(records: &mut Records, trust: &Trust) -> Result<Self, ReviewError> {
        let (mut tally, mut timeline) = (Tally::default(), Timeline::default());
        let mut trajectories = HashMap::<Arc<str>, Trajectory>::new();
        let logs = records.paths().len();
        records.for_each(|seen| {
            let tone = Tone::of(&seen.entry);
            // One log may turn out to hold many cells.
            let room = (STEPS / logs.max(trajectories.len()).max(1)).clamp(2, 150);
            let has_room =
                |cell: &&Arc<str>| trajectories.len() < MAX_TRAJECTORIES || trajectories.contains_key(*cell);
            if let Some(cell) = tally.add(seen).filter(has_room) {
                trajectories.entry(Arc::clone(cell)).or_default().add(&seen.entry, tone, room);
            }
            timeline.add(&seen.entry, tone == Tone::Attack || tally.is_in_burst(&seen.entry));
            Ok(())
        })?;
        let chains = records.paths().map(|log| chain(log, trust)).collect();
        Ok(Self { summary: tally.finish(records), timeline, trajectories, chains })
    }

    /// Marks what `earlier` does not have as new.
    pub fn compare_with(&mut self, earlier: &Summary) {
        self.summary.compare_with(earlier);
    }

    /// Writes the page. Its policy lets its own script and style run, and nothing be fetched.
    pub fn write_html(self, out: &mut impl Write) -> io::Result<()> {
        let [script, style] = [SCRIPT, STYLE].map(|text| STANDARD.encode(digest(&SHA256, text.as_bytes())));
        let mut data = self.into_data();
        make_printable(&mut data);
        let data = data.to_string().replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
        write!(
            out,
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; base-uri 'none'; \
             form-action 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>cellgate report</title>\n<style>{STYLE}</style>\n{BODY}\
             <script id=\"data\" type=\"application/json\">{data}</script>\n<script>{SCRIPT}</script>\n</html>\n"
        )
    }

    fn into_data(mut self) -> Value {
        let (summary, mut of_kind) = (&self.summary, HashMap::<_, usize>::new());
        let findings = summary.findings();
        let shown: Vec<_> = findings
            .iter()
            .filter(|finding| {
                let count = of_kind.entry((finding.group.class, finding.group.sign)).or_default();
                *count += 1;
                *count <= MAX_ROWS
            })
            .map(row)
            .collect();
        let cells = summary.cells.iter().map(|(name, counts)| {
            let steps = self.trajectories.remove(name).map(Trajectory::into_runs);
            json!({ "name": name, "counts": counts, "steps": steps })
        });
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "counts": summary.counts,
            "damaged_lines": summary.damaged_lines,
            "missing": summary.missing.iter().take(MAX_ROWS).collect::<Vec<_>>(),
            "merged": summary.merged,
            "left_out": findings.len() - shown.len(),
            "findings": shown,
            "secrets": summary.secrets.iter().take(MAX_ROWS).collect::<Vec<_>>(),
            "hosts": summary.hosts.iter().take(MAX_ROWS).collect::<Vec<_>>(),
            "cells": cells.collect::<Vec<_>>(),
            "timeline": self.timeline,
            "chains": self.chains,
        })
    }
}

fn row(finding: &Finding) -> Value {
    let group = &finding.group;
    json!({ "group": group, "why": finding.why(), "meaning": group.sign.map(Sign::meaning), "remedy": Remedy::of(group) })
}

fn chain(log: &Path, trust: &Trust) -> Value {
    let verified = if log.is_file() {
        Verification::of(log, trust).map_err(|cause| cause.to_string())
    } else {
        Err("it is not a file, so it could be read only once".to_owned())
    };
    let is_intact = verified.as_ref().is_ok_and(Verification::is_intact);
    let verdict = verified.map_or_else(|cause| format!("not verified: {cause}"), |found| found.to_string());
    let lines: Vec<_> = verdict.lines().map(str::trim).collect();
    json!({ "log": log.to_string_lossy(), "intact": is_intact, "verdict": lines })
}

/// A browser would obey an override of direction as a terminal does. Rules are TOML, already escaped.
fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => {
            fields
                .iter_mut()
                .filter(|(name, _)| *name != "remedy")
                .for_each(|(_, field)| make_printable(field));
        }
        _ => {}
    }
}
