//! Reads a request's path, query and body, within limits.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::StatusCode;
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::error::{Failure, Result};

const MAX_BODY: usize = 1 << 20;
/// The owner's commands can carry the largest policy that loads.
pub(crate) const MAX_OWNERS_BODY: usize = 64 << 20;
const BODY_TIME: Duration = Duration::from_secs(10);

/// The variable parts of a route's path.
pub(crate) struct Named<T = String>(pub(crate) T);

/// A query's parameters, in order.
pub(crate) struct Query(Vec<(String, String)>);

/// A body of JSON, of at most `LIMIT` bytes. None at all, or `null`, counts as `{}`.
pub(crate) struct Body<T, const LIMIT: usize = MAX_BODY>(pub(crate) T);

impl<T: DeserializeOwned + Send> FromRequestParts<()> for Named<T> {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self> {
        Path::from_request_parts(request, &()).await.map(|Path(parts)| Self(parts)).map_err(Failure::invalid)
    }
}

impl FromRequestParts<()> for Query {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self> {
        Ok(Self(
            form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
        ))
    }
}

impl Query {
    /// Takes every value of `name`.
    pub(crate) fn all(&mut self, name: &str) -> Vec<String> {
        self.0.extract_if(.., |(key, _)| key == name).map(|(_, value)| value).collect()
    }

    pub(crate) fn one(&mut self, name: &str) -> Result<Option<String>> {
        let mut values = self.all(name);
        if values.len() > 1 { Err(Failure::invalid(format!("give `{name}` once"))) } else { Ok(values.pop()) }
    }

    /// A mistyped filter must not pass for no filter.
    pub(crate) fn finish(self) -> Result<()> {
        let unknown =
            |(key, _): &(String, _)| Err(Failure::invalid(format!("this route has no parameter {key:?}")));
        self.0.first().map_or(Ok(()), unknown)
    }
}

impl<T: DeserializeOwned, const LIMIT: usize> FromRequest<()> for Body<T, LIMIT> {
    type Rejection = Failure;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let too_large = || {
            Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "too_large",
                format!("a body can be at most {} MiB", LIMIT >> 20),
            )
        };
        if request.body().size_hint().lower() > LIMIT as u64 {
            return Err(too_large());
        }
        let bytes =
            match tokio::time::timeout(BODY_TIME, Limited::new(request.into_body(), LIMIT).collect()).await {
                Ok(Ok(body)) => body.to_bytes(),
                Ok(Err(cause)) if cause.is::<LengthLimitError>() => return Err(too_large()),
                _ => return Err(Failure::invalid("the body did not arrive whole, within 10 seconds")),
            };
        match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_start() {
            [] | b"null" => serde_json::from_str("{}"),
            object @ [b'{', ..] => serde_json::from_slice(object),
            _ => return Err(Failure::invalid("the body must be a JSON object")),
        }
        .map(Self)
        .map_err(|cause| Failure::invalid(format!("the body is not as this route needs it: {cause}")))
    }
}

/// For a field that holds a whole number, which JSON may also write as `90.0`.
pub(crate) fn whole<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    field: D,
) -> std::result::Result<T, D::Error> {
    let value = Value::deserialize(field)?;
    let as_integer =
        value.as_f64().and_then(|number| number.to_string().parse::<u64>().ok()).map(Value::from);
    T::deserialize(as_integer.unwrap_or(value)).map_err(serde::de::Error::custom)
}

/// For a field that holds secrets: serde's own message would repeat what it found there.
pub(crate) fn unquoted<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> std::result::Result<T, D::Error> {
    T::deserialize(field)
        .map_err(|_| serde::de::Error::custom("each secret must be a string, under its name"))
}
