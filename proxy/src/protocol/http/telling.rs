//! The headers that may say what a request does, as `X-Amz-Target` and WebDAV's `Destination` do.

use http::HeaderMap;

/// They describe the client, the connection or the body's framing, or hold a placeholder.
const ROUTINE: &[&str] = &[
    "authorization",
    "baggage",
    "cache-control",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "cookie",
    "date",
    "expect",
    "git-protocol",
    "grpc-timeout",
    "host",
    "kubectl-session",
    "pragma",
    "te",
    "transfer-encoding",
    "x-goog-api-client",
];
const ROUTINE_STARTS: &[&str] = &["accept", "amz-sdk-", "sec-", "x-b3-", "x-datadog-", "x-stainless-"];
/// These name a client or one attempt, so a retry does not repeat them.
const ROUTINE_ENDS: &[&str] = &[
    "-date",
    "api-key",
    "correlation-id",
    "idempotency-key",
    "nonce",
    "request-id",
    "retry-count",
    "session-id",
    "session_id",
    "signature",
    "timestamp",
    "trace",
    "trace-id",
    "traceparent",
    "tracestate",
    "user-agent",
];

/// Each header that is not known to be routine, as a line, in the order of their names.
pub(super) fn telling_headers(headers: &HeaderMap) -> Vec<String> {
    let is_routine = |name: &str| {
        ROUTINE.contains(&name)
            || ROUTINE_STARTS.iter().any(|start| name.starts_with(start))
            || ROUTINE_ENDS.iter().any(|end| name.ends_with(end))
    };
    let mut telling = Vec::from_iter(headers.iter().filter(|(name, _)| !is_routine(name.as_str())));
    telling.sort_by_key(|(name, _)| name.as_str());
    telling.iter().map(|(name, value)| format!("{name}: {}", value.as_bytes().escape_ascii())).collect()
}
