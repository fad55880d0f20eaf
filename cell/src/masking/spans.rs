//! Finds where the credentials are in a text.
//!
//! These files are typed by hand and read by lenient programs, so nothing here can fail to parse.

use std::ops::Range;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::{Format, names};

pub(super) struct Span {
    pub(super) range: Range<usize>,
    pub(super) treatment: Treatment,
}

/// Where two spans start together, the earlier kind wins.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Treatment {
    Removed,
    Masked,
    /// A value whose name gives nothing away.
    MaskedIfDeclared,
}

/// In each, the one group that takes part in a match is the credential.
macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $($part:literal)+;)+) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(concat!("(?m-u)", $($part),+)).expect("a valid pattern"));
    )+};
}

patterns! {
    PRIVATE_KEY = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----([\w\s+/=\\:,.@()-]{40,}?)-----END ";
    /// Keys that their issuers have given a prefix, and JSON web tokens.
    TOKEN = r"\b((?:sk-|[sr]k_live_|whsec_|gh[opsur]_|github_pat_|glpat-|xox[abeprs]-|xapp-|npm_|pypi-|hf_|AIza|ya29\."
        r"|hv[bs]\.|SG\.|dop_v1_|AGE-SECRET-KEY-)[\w./+-]{16,})"
        r"|\b(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"
        r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,})";
    /// A password, or a user name so long that it is a token.
    URL_LOGIN = r#"://[^\s/@:"']*:([^\s/"']+)@|://([\w%.~-]{20,})[:@][^\s/"']*[/\s"']"#;
    XML = r#"<(?:password|passphrase)>([^<$]+)<|Password"\s+value="([^"%]+)""#;
    NETRC = r#"(?:^|\s)(?:password|account)\s+(?:"((?:[^"\\]|\\.)+)"|(\S+))"#;
    PGPASS = r"^(?:(?:[^:\\\n]|\\.)*:){4}([^\r\n]+)";
    GIT_LOGIN = r#"https?://((?:[^\s/@:"]*:[^\s/"]*|[^\s/@:"]{20,})@)"#
        r"|^([ \t]*(?i:extraheader|helper)[ \t]*=.*(?i:auth|token|cookie|key|password=).*\n?)"
        r"|\][ \t]*((?i:extraheader)[ \t]*=.*)";
    /// A name, up to where its value starts. An option such as `--token` counts, in a list or on a line.
    ASSIGNMENT = r#"([A-Za-z_][\w.-]*)["']?[ \t]*[=:][ \t]*|--([a-z][\w-]*)(?:",\s*|[ \t]+)"#;
}

/// In order of their starts. They may overlap.
pub(super) fn find(format: Format, text: &[u8]) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut add = |pattern: &Regex, treatment| {
        let groups = pattern.captures_iter(text).filter_map(|found| found.iter().skip(1).flatten().next());
        let literal =
            groups.filter(|it| !names::is_reference(it.as_bytes()) || treatment == Treatment::Removed);
        spans.extend(literal.map(|credential| Span { range: credential.range(), treatment }));
    };
    // Compiling a pattern takes longer than searching a file for a word.
    if format != Format::Public && text.contains_str("PRIVATE KEY") {
        add(&PRIVATE_KEY, Treatment::Masked);
    }
    match format {
        Format::Netrc => add(&NETRC, Treatment::Masked),
        Format::Pgpass => add(&PGPASS, Treatment::Masked),
        Format::Dotenv | Format::Settings | Format::GitSettings => {
            if format == Format::GitSettings {
                add(&GIT_LOGIN, Treatment::Removed);
            } else if text.contains(&b'@') {
                add(&URL_LOGIN, Treatment::Masked);
            }
            if text.contains_str("</") {
                add(&XML, Treatment::Masked);
            }
            add(&TOKEN, Treatment::Masked);
            spans.extend(assignments(format, text));
        }
        Format::Key | Format::Secret | Format::Public => {}
    }
    spans.sort_by_key(|span| (span.range.start, span.treatment, std::cmp::Reverse(span.range.end)));
    spans
}

pub(super) fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    TOKEN.find_iter(text).map(|token| token.as_bytes())
}

fn assignments(format: Format, text: &[u8]) -> impl Iterator<Item = Span> {
    ASSIGNMENT.captures_iter(text).filter_map(move |found| {
        let (name, start) = (found.iter().skip(1).flatten().next()?, found.get(0)?.end());
        // Within a line, as in a connection string or a query, a value ends sooner.
        let before = text.get(name.start().saturating_sub(MAX_INDENT)..name.start())?;
        let indent =
            before.rsplit(|&byte| byte == b'\n').next()?.trim_start_with(|c| " \t#-\u{feff}".contains(c));
        let starts_line = matches!(indent.trim_ascii(), b"" | b"export" | b"\"");
        let range = value_at(text, start, starts_line)?;
        let (name, value) = (name.as_bytes(), text.get(range.clone())?);
        // Git's `signingKey` names a key, and a URL's scheme is no name.
        let is_other = (format == Format::GitSettings && name.eq_ignore_ascii_case(b"signingkey"))
            || value.starts_with(b"//");
        let is_credential = names::is_credential(name, value)
            || (format == Format::Dotenv && names::looks_random(name, value));
        Some(Span {
            range,
            treatment: if is_credential && !is_other {
                Treatment::Masked
            } else {
                Treatment::MaskedIfDeclared
            },
        })
    })
}

const MAX_INDENT: usize = 80;
/// Bounds the search for a value's end, which would otherwise be quadratic in a file of one line.
const MAX_VALUE: usize = 16 << 10;

fn value_at(text: &[u8], start: usize, to_end_of_line: bool) -> Option<Range<usize>> {
    let rest = text.get(start..text.len().min(start + MAX_VALUE))?;
    let line = rest.lines().next()?;
    let length = match *rest.first()? {
        b'{' | b'[' if line.trim_ascii().len() == 1 || !to_end_of_line || line.contains(&b'"') => {
            return None;
        }
        quote @ (b'"' | b'\'' | b'`') => {
            let mut is_escaped = false;
            let length = rest.iter().skip(1).position(|&byte| {
                let is_end = byte == quote && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped && quote == b'"';
                is_end
            });
            return Some(start + 1..start + 1 + length.unwrap_or(line.len() - 1));
        }
        b'#' if text.get(..start)?.ends_with(b" ") => return None,
        _ if to_end_of_line => {
            line.split_str(" #").next()?.trim_ascii_end().trim_end_with(|c| c == ',').len()
        }
        _ => line.find_byteset(b" \t;&\"',}]").unwrap_or(line.len()),
    };
    (length > 0).then_some(start..start + length)
}
