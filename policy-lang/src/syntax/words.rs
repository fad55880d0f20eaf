//! Small values that several tables share.

use crate::diagnostic::Mistake;
use crate::text::is_deceptive;

pub(crate) fn variable_name(text: &str) -> Result<String, Mistake> {
    let is_name = text.starts_with(|first: char| !first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_name {
        let fix = "write only the name, such as API_KEY, with no `$`, `=` or wildcard";
        return Err(Mistake::new(format!("`{text}` is not the name of a variable"), fix));
    }
    Ok(text.to_owned())
}

/// The name of a rule or a secret, which appears in logs and messages.
pub(crate) fn label(text: &str) -> Result<String, Mistake> {
    if text.trim().is_empty() || text.chars().count() > 200 || text.contains(is_deceptive) {
        let cause = "this name is empty, too long, or has an invisible character";
        return Err(Mistake::new(cause, "use 1 to 200 visible characters"));
    }
    Ok(text.to_owned())
}

pub(crate) fn method(text: &str) -> Result<String, Mistake> {
    if text.contains('*') || !is_http_token(text) {
        let fix = "list each method, as in [\"GET\", \"HEAD\"], or leave `methods` out to cover them all";
        return Err(Mistake::new(format!("`{text}` is not an HTTP method"), fix));
    }
    Ok(text.to_ascii_uppercase())
}

pub(crate) fn is_http_token(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}
