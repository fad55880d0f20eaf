//! Whether a setting's name and value say that it is a credential.

use bstr::ByteSlice;

/// Also at the end of a longer word, as in `PGPASSWORD` and `_authtoken`.
const ENDINGS: &[&str] = &[
    "token",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "credential",
    "credentials",
    "authorization",
    "smtppass",
];
const WORDS: &[&str] =
    &["key", "keys", "pass", "pwd", "pw", "auth", "pat", "dsn", "salt", "jwt", "cookie", "bearer"];
/// The last word of a name that describes a credential, and does not hold one.
const DESCRIPTIONS: &[&str] = &[
    "algorithm",
    "audience",
    "at",
    "backend",
    "command",
    "dir",
    "domain",
    "email",
    "enabled",
    "endpoint",
    "env",
    "expiration",
    "expires",
    "expiry",
    "file",
    "header",
    "helper",
    "host",
    "id",
    "issuer",
    "length",
    "lifetime",
    "method",
    "mode",
    "name",
    "path",
    "port",
    "prefix",
    "process",
    "provider",
    "region",
    "scope",
    "size",
    "sock",
    "source",
    "store",
    "timeout",
    "ttl",
    "type",
    "uri",
    "url",
    "user",
    "username",
    "var",
    "version",
];
const PUBLIC: &[&str] = &["public", "publishable"];
const NOT_VALUES: &[&str] = &["true", "false", "yes", "no", "on", "off", "none", "null", "0", "1"];

pub(super) fn is_credential(name: &[u8], value: &[u8]) -> bool {
    let words = words(name);
    let has = |list: &[&str]| words.iter().any(|word| list.contains(&word.as_str()));
    let is_named = words.iter().any(|word| ENDINGS.iter().any(|ending| word.ends_with(ending))) || has(WORDS);
    // OpenCode's sign-in file.
    let is_oauth = matches!(name, b"access" | b"refresh") && value.len() >= 20;
    let is_number = value.len() < 8 && value.iter().all(u8::is_ascii_digit);
    let is_pin = words.last().is_some_and(|word| word.contains("pass") || word.starts_with("pw"));
    (is_named || is_oauth) && !is_described(&words) && is_literal(value) && (!is_number || is_pin)
}

/// Long, and made of mixed letters and digits or of hexadecimal, as a generated key is.
pub(super) fn looks_random(name: &[u8], value: &[u8]) -> bool {
    let has = |class: fn(&u8) -> bool| value.iter().any(class);
    let is_mixed = has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase) && has(u8::is_ascii_digit);
    let is_one_word = value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=_-".contains(byte));
    let longest_run = value.split(|byte| b"/_-".contains(byte)).map(<[u8]>::len).max().unwrap_or(0);
    let is_digest = words(name)
        .iter()
        .any(|word| ["sha", "sha256", "hash", "commit", "digest", "ref"].contains(&&**word));
    let is_key = is_mixed || (value.iter().all(u8::is_ascii_hexdigit) && !is_digest);
    value.len() >= 32 && longest_run >= 16 && is_one_word && is_key && !is_described(&words(name))
}

/// Whether the name says that its value is something other than a credential.
pub(super) fn describes(name: &[u8]) -> bool {
    let words = words(name);
    is_described(&words) || words.last().is_some_and(|last| ["model", "options", "level"].contains(&&**last))
}

fn is_described(words: &[String]) -> bool {
    words.last().is_some_and(|last| DESCRIPTIONS.contains(&last.as_str()))
        || words.iter().any(|word| PUBLIC.contains(&word.as_str()))
}

/// Not a switch, a path, or a reference to a value that is kept elsewhere.
fn is_literal(value: &[u8]) -> bool {
    let is_path = ["./", "../", "~/"].iter().any(|start| value.starts_with_str(start))
        || (value.starts_with(b"/") && value.contains(&b'.'));
    let is_switch = NOT_VALUES.iter().any(|word| value.eq_ignore_ascii_case(word.as_bytes()));
    !(value.is_empty() || is_reference(value) || is_path || is_switch)
}

pub(super) fn is_reference(value: &[u8]) -> bool {
    let is_variable =
        matches!(value, [b'$', rest @ ..] if rest.iter().all(|it| it.is_ascii_uppercase() || *it == b'_'));
    is_variable || ["${", "$(", "{env:", "op://"].iter().any(|start| value.starts_with_str(start))
}

/// In lower case, split at punctuation and where `camelCase` rises.
fn words(name: &[u8]) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), b' ');
    for &byte in name {
        if byte.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase().into() } else { ' ' });
        previous = byte;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}
