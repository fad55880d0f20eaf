//! A database's URL as the value of a secret, as in `DATABASE_URL`.

use cellgate_policy_lang::{LoginProtocol, Secret, SecretSource};
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use secrecy::SecretString;

use crate::error::Problem;
use crate::escape::RESERVED;

pub(crate) struct DatabaseUrl {
    pub(crate) password: SecretString,
    /// The same URL for the cell, with the placeholder.
    pub(crate) stand_in: String,
}

/// `None` unless `value` is the URL of a database. It is cut by hand, so that all but the password keeps its bytes.
pub(crate) fn read(value: &str, placeholder: &str) -> Option<Result<DatabaseUrl, Problem>> {
    let (scheme, rest) = value.split_once("://")?;
    LoginProtocol::of_scheme(scheme.strip_prefix("jdbc:").unwrap_or(scheme))?;
    Some(split(scheme, rest, &utf8_percent_encode(placeholder, RESERVED).to_string()))
}

fn split(scheme: &str, rest: &str, placeholder: &str) -> Result<DatabaseUrl, Problem> {
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (path, query) = tail.split_once('?').map_or((tail, None), |(path, query)| (path, Some(query)));
    // Part of a password that was not escaped would be left in the cell's copy.
    let has_login = authority.contains('@') || !has_port_or_none(authority);
    if has_login && tail.contains('@') || path.contains('@') {
        return Err(Problem::UnescapedUrl);
    }
    let mut password = None;
    let mut stand_in =
        match authority.rsplit_once('@').and_then(|(login, host)| Some((login.split_once(':')?, host))) {
            Some(((user, written), host)) => {
                password = Some(written);
                format!("{scheme}://{user}:{placeholder}@{host}{path}")
            }
            None => format!("{scheme}://{authority}{path}"),
        };
    for (place, parameter) in query.into_iter().flat_map(|query| query.split('&')).enumerate() {
        stand_in.push(if place == 0 { '?' } else { '&' });
        match parameter.split_once('=') {
            Some((name, written)) if name.to_ascii_lowercase().ends_with("password") => {
                password = password.or(Some(written).filter(|_| name == "password"));
                stand_in += &format!("{name}={placeholder}");
            }
            // The client is asked for no password, so it has nothing to bind.
            Some(("channel_binding", "require")) => stand_in += "channel_binding=prefer",
            _ => stand_in += parameter,
        }
    }
    let written = password.filter(|written| !written.is_empty()).ok_or(Problem::UrlWithoutPassword)?;
    let password = percent_decode_str(written).decode_utf8().map_err(|_| Problem::UnescapedUrl)?;
    Ok(DatabaseUrl { password: (*password).into(), stand_in })
}

fn has_port_or_none(authority: &str) -> bool {
    authority.ends_with(']') || authority.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok())
}

/// Whether a program expects the whole URL in this variable, as opposed to the password.
pub(crate) fn belongs_in(variable: &str, secret: &Secret) -> bool {
    let is_its_source = |source: &SecretSource| matches!(source, SecretSource::Env(name) | SecretSource::Dotenv { name, .. } if name == variable);
    let name = variable.to_ascii_uppercase();
    name.split('_').any(|word| ["URL", "URI", "DSN"].contains(&word))
        || secret.all_sources().any(is_its_source)
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the value is what is tested")]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn the_password_is_taken_out_and_the_rest_keeps_its_bytes() {
        for (url, password, stand_in) in [
            ("postgres://app:s3cret@localhost/app", "s3cret", "postgres://app:P@localhost/app"),
            (
                "mysql+pymysql://a:p%40s:s@[::1]:3307/b?x=%2F",
                "p@s:s",
                "mysql+pymysql://a:P@[::1]:3307/b?x=%2F",
            ),
            ("rediss://:p@ss@cache", "p@ss", "rediss://:P@cache"),
            (
                "jdbc:postgresql://db:5432/a?user=me@b&password=pw",
                "pw",
                "jdbc:postgresql://db:5432/a?user=me@b&password=P",
            ),
            (
                "postgresql://a:pw@db?channel_binding=require",
                "pw",
                "postgresql://a:P@db?channel_binding=prefer",
            ),
        ] {
            let read = read(url, "P").unwrap().unwrap();
            assert_eq!((read.password.expose_secret(), &*read.stand_in), (password, stand_in));
        }
        assert!(read("https://a:b@c", "P").is_none() && read("s3cret", "P").is_none());
    }

    #[test]
    fn a_url_whose_password_cannot_be_told_is_refused() {
        for url in [
            "postgres://a:p/w@db/a",
            "postgres://a:p?w@db/a",
            "postgres://a:p#w@db",
            "redis://:p@s/w@db",
            "redis://:p@s?w@db",
        ] {
            assert!(matches!(read(url, "P"), Some(Err(Problem::UnescapedUrl))), "{url}");
        }
        for url in ["postgres://app@db/a", "redis://db", "mysql://root:@db/a"] {
            assert!(matches!(read(url, "P"), Some(Err(Problem::UrlWithoutPassword))), "{url}");
        }
    }
}
