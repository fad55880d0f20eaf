//! The page that the console and the report share. Its code is in `page/`, as plain modules with no build step.
//!
//! | Module | Job |
//! |---|---|
//! | `dom`, `format` | Elements in which a cell's text stays text; numbers and times |
//! | `state`, `filters` | What the page knows, and the part of that which is in its URL |
//! | `parts`, `charts`, `groups`, `questions`, `cells`, `story` | The views. Each is a function of the state. |
//! | `shell` | Puts them together, and draws |
//! | `api`, `live` | The console: fills the state from the API |
//! | `recount`, `report` | The report: fills it from the data in its own file |

#![forbid(unsafe_code)]

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

macro_rules! files {
    ($($name:literal),+ $(,)?) => { [$(($name, include_str!(concat!("../page/", $name)))),+] };
}

/// Each comes after those that it imports.
const VIEWS: [(&str, &str); 11] = files![
    "dom.js",
    "format.js",
    "state.js",
    "parts.js",
    "filters.js",
    "charts.js",
    "groups.js",
    "questions.js",
    "cells.js",
    "story.js",
    "shell.js",
];
const OF_CONSOLE: [(&str, &str); 5] = files!["api.js", "live.js", "index.html", "icon.svg", "style.css"];
const OF_REPORT: [(&str, &str); 2] = files!["recount.js", "report.js"];

/// For each of the console's files. Only they can run or style the page, no text can become markup or script, and
/// no other page can frame it.
pub const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
         trusted-types 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
];

/// The media type and the text of one of the console's files.
pub fn file(name: &str) -> Option<(&'static str, &'static str)> {
    let (_, text) = VIEWS.iter().chain(&OF_CONSOLE).find(|(known, _)| *known == name)?;
    let kind = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some((kind, text))
}

/// The report, as one file that loads nothing. `data` is JSON.
pub fn report(data: &str) -> String {
    let script: String = VIEWS.iter().chain(&OF_REPORT).map(|(_, module)| without_imports(module)).collect();
    let style = file("style.css").map_or("", |(_, text)| text);
    let [script_hash, style_hash] =
        [&script, style].map(|text| STANDARD.encode(digest(&SHA256, text.as_bytes())));
    let data = data.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; base-uri 'none'; \
         form-action 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; \
         require-trusted-types-for 'script'; trusted-types 'none'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>cellgate report</title>\n<style>{style}</style>\n<div id=\"page\"></div>\n\
         <noscript>This page draws itself with its own script. `cellgate log summary` gives the same facts.</noscript>\n\
         <script id=\"data\" type=\"application/json\">{data}</script>\n\
         <script type=\"module\">{script}</script>\n</html>\n"
    )
}

/// A file on a disk can import nothing, so there the modules are one. No two may declare the same name.
fn without_imports(module: &str) -> String {
    let mut is_import = false;
    let is_kept = |line: &&str| {
        let is_left_out = is_import || line.starts_with("import ");
        is_import = is_left_out && !line.trim_end().ends_with(';');
        !is_left_out
    };
    module.split_inclusive('\n').filter(is_kept).collect()
}
