//! Which collector is meant, from a policy's `[log] otlp` and OpenTelemetry's standard variables.

use std::path::PathBuf;
use std::time::Duration;

use cellgate_audit::OtlpEncoding;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

const USUAL_TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub(super) struct Endpoint {
    pub(super) url: Uri,
    pub(super) headers: HeaderMap,
    pub(super) encoding: OtlpEncoding,
    pub(super) time_limit: Duration,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) resource: Vec<(String, String)>,
}

/// No message quotes a value, which may be a credential.
#[derive(Debug, thiserror::Error)]
#[error("the log is not shipped: {0}")]
pub(crate) struct Misconfigured(pub(super) String);

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Endpoint {
    /// `None` if nothing names a collector: there is no default one.
    pub(super) fn find(
        in_policy: Option<&str>,
        variables: Variables<'_>,
    ) -> Result<Option<Self>, Misconfigured> {
        let variable = |name: &str| {
            variables(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let in_environment = variable("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT").or_else(|| {
            Some(format!("{}/v1/logs", variable("OTEL_EXPORTER_OTLP_ENDPOINT")?.trim_end_matches('/')))
        });
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || variable("OTEL_LOGS_EXPORTER")
                .is_some_and(|list| !list.split(',').any(|one| one.trim() == "otlp"));
        let Some(url) = in_policy.or(in_environment.as_deref().filter(|_| !is_off)) else { return Ok(None) };
        let url = web_url(url)
            .ok_or_else(|| wrong("ENDPOINT", "an http:// or https:// URL without credentials"))?;

        // One collector's token must not go to another.
        let applies = in_environment.as_deref().is_none_or(|theirs| {
            web_url(theirs).is_some_and(|theirs| {
                (theirs.scheme(), theirs.authority()) == (url.scheme(), url.authority())
            })
        });
        let setting = |name: &str| {
            let general = || variable(&format!("OTEL_EXPORTER_OTLP_{name}"));
            variable(&format!("OTEL_EXPORTER_OTLP_LOGS_{name}")).or_else(general).filter(|_| applies)
        };
        let encoding = match setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => OtlpEncoding::Protobuf,
            Some("http/json") => OtlpEncoding::Json,
            Some(_) => return Err(wrong("PROTOCOL", "http/protobuf or http/json, usually on port 4318")),
        };
        let time_limit = match setting("TIMEOUT").map(|text| text.parse()) {
            None | Some(Ok(0)) => USUAL_TIME_LIMIT,
            Some(Ok(milliseconds)) => Duration::from_millis(milliseconds),
            Some(Err(_)) => return Err(wrong("TIMEOUT", "a number of milliseconds")),
        };
        let headers = headers(&setting("HEADERS").unwrap_or_default());
        let headers = headers.ok_or_else(|| wrong("HEADERS", "NAME=VALUE pairs, joined by commas"))?;
        let ca_file = setting("CERTIFICATE").map(PathBuf::from);
        Ok(Some(Self { url, headers, encoding, time_limit, ca_file, resource: resource(&variable) }))
    }
}

fn wrong(name: &str, expected: &str) -> Misconfigured {
    Misconfigured(format!("OTEL_EXPORTER_OTLP_{name}, or its LOGS_ variant, must be {expected}"))
}

fn web_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    (matches!(url.scheme_str()?, "http" | "https") && !url.authority()?.as_str().contains('@')).then_some(url)
}

fn pairs(list: &str) -> impl Iterator<Item = Option<(&str, String)>> {
    list.split(',').filter(|pair| !pair.trim().is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=')?;
        Some((name.trim(), percent_decode_str(value.trim()).decode_utf8().ok()?.into_owned()))
    })
}

fn headers(list: &str) -> Option<HeaderMap> {
    let header = |(name, value): (&str, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name).ok()?, value))
    };
    pairs(list).map(|pair| header(pair?)).collect()
}

fn resource(variable: Variables<'_>) -> Vec<(String, String)> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let listed = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    let attributes = [("service.name", "cellgate".to_owned()), ("host.name", host)]
        .into_iter()
        .chain(pairs(&listed).flatten())
        .chain(variable("OTEL_SERVICE_NAME").map(|name| ("service.name", name)));
    let latest: std::collections::BTreeMap<_, _> = attributes.collect();
    latest.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::{Endpoint, Misconfigured};

    fn find(in_policy: Option<&str>, settings: &[(&str, &str)]) -> Result<Option<Endpoint>, Misconfigured> {
        Endpoint::find(in_policy, &|name| {
            let name = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
            settings.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).to_owned())
        })
    }

    #[test]
    fn the_most_particular_setting_names_the_collector() {
        let url =
            |in_policy, settings: &[_]| find(in_policy, settings).unwrap().map(|found| found.url.to_string());
        let (general, logs) = (("ENDPOINT", "http://a.test/base/"), ("LOGS_ENDPOINT", "http://b.test/in"));

        assert_eq!(url(None, &[]), None);
        assert_eq!(url(None, &[general]).unwrap(), "http://a.test/base/v1/logs");
        assert_eq!(url(None, &[general, logs]).unwrap(), "http://b.test/in");
        assert_eq!(url(Some("http://c.test/in"), &[logs]).unwrap(), "http://c.test/in");
        assert_eq!(url(None, &[general, ("OTEL_LOGS_EXPORTER", "none")]), None);
    }

    #[test]
    fn headers_go_only_to_the_collector_that_they_were_set_for() {
        let settings = [("ENDPOINT", "https://a.test"), ("HEADERS", "authorization=Bearer%20t==, x = y")];
        let headers = |in_policy| find(in_policy, &settings).unwrap().unwrap().headers;

        assert_eq!(headers(None)["authorization"], "Bearer t==");
        assert_eq!(headers(Some("https://a.test/other")).len(), 2);
        assert_eq!(headers(Some("https://b.test/v1/logs")).len(), 0);
    }

    #[test]
    fn a_mistake_is_named_and_not_quoted() {
        for (name, value) in
            [("PROTOCOL", "grpc"), ("HEADERS", "hunter2"), ("LOGS_ENDPOINT", "http://u:hunter2@a.test")]
        {
            let message =
                find(None, &[("ENDPOINT", "http://a.test"), (name, value)]).unwrap_err().to_string();
            assert!(
                message.contains(name.trim_start_matches("LOGS_")) && !message.contains(value),
                "{message}"
            );
        }
    }
}
