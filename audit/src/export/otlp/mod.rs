//! The body of an OTLP logs request, made from the next lines of a log.

mod messages;

use std::path::Path;

use prost::Message;
use serde_json::{Map, Value};

use self::messages::{
    AnyValue, ArrayValue, KeyValue, Kind, LogRecord, Request, Resource, ResourceLogs, Response, Scope,
    ScopeLogs,
};
use crate::lines::{Lines, Position};
use crate::parse::ReadError;
use crate::review::{Entry, Tone};

const MAX_RECORDS: usize = 512;
const MAX_BYTES: usize = 1 << 19;

/// The fields that OpenTelemetry's semantic conventions have a name for. The rest get `cellgate.` before theirs.
const CONVENTIONAL: [(&str, &str); 9] = [
    ("address", "network.peer.address"),
    ("file", "file.path"),
    ("host", "server.address"),
    ("method", "http.request.method"),
    ("path", "url.path"),
    ("pid", "process.pid"),
    ("port", "server.port"),
    ("program", "process.executable.path"),
    ("status", "http.response.status_code"),
];

/// The two encodings of OTLP over HTTP.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OtlpEncoding {
    /// `application/x-protobuf`.
    Protobuf,
    /// `application/json`.
    Json,
}

/// One record of a log, on its way to a collector.
#[non_exhaustive]
pub struct OtlpRecord {
    /// Its number.
    pub seq: u64,
    /// As it is stored, without the line break.
    pub line: Vec<u8>,
    /// Where the next record begins.
    pub end: Position,
    message: LogRecord,
}

impl OtlpRecord {
    /// The whole records after `from`, as many as suit one request.
    pub fn read_batch(log: &Path, from: Position) -> Result<Vec<Self>, ReadError> {
        let mut lines = Lines::resume(log, from);
        let (mut records, mut bytes) = (Vec::new(), 0);
        while records.len() < MAX_RECORDS && bytes < MAX_BYTES && lines.advance()? {
            let line = lines.line();
            match Entry::parse(line, lines.number()) {
                Ok(entry) => {
                    bytes += line.len();
                    let message = LogRecord::of(&entry, line);
                    records.push(Self {
                        seq: entry.seq,
                        line: line.to_vec(),
                        end: lines.position(),
                        message,
                    });
                }
                // A torn line was never a record.
                Err(ReadError::Malformed { .. }) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(records)
    }
}

impl OtlpEncoding {
    /// An `ExportLogsServiceRequest`. `resource` says who sends it.
    pub fn request(self, records: &[OtlpRecord], resource: &[(String, String)]) -> std::io::Result<Vec<u8>> {
        let attributes = resource.iter().map(|(key, text)| KeyValue::new(key.clone(), text.as_str().into()));
        let scope = Scope { name: "cellgate".into(), version: env!("CARGO_PKG_VERSION").into() };
        let log_records = records.iter().map(|record| record.message.clone()).collect();
        let request = Request {
            resource_logs: vec![ResourceLogs {
                resource: Some(Resource { attributes: attributes.collect() }),
                scope_logs: vec![ScopeLogs { scope: Some(scope), log_records }],
            }],
        };
        Ok(match self {
            Self::Protobuf => request.encode_to_vec(),
            Self::Json => serde_json::to_vec(&request)?,
        })
    }

    /// How many records a collector says that it dropped of a request that it accepted, and its explanation.
    /// An explanation with a count of zero is a warning.
    pub fn partial_success(self, reply: &[u8]) -> Option<(i64, String)> {
        let (count, message) = match self {
            Self::Protobuf => {
                let partial = Response::decode(reply).ok()?.partial_success?;
                (partial.rejected_log_records, partial.error_message)
            }
            Self::Json => {
                let reply: Value = serde_json::from_slice(reply).ok()?;
                let partial = reply.get("partialSuccess")?;
                let count = partial.get("rejectedLogRecords");
                let count = count.and_then(|count| count.as_i64().or_else(|| count.as_str()?.parse().ok()));
                let message = partial.get("errorMessage").and_then(Value::as_str);
                (count.unwrap_or_default(), message.unwrap_or_default().to_owned())
            }
        };
        (count > 0 || !message.is_empty()).then_some((count, message))
    }
}

impl LogRecord {
    /// The body is the line itself, so a collector's copy can be verified like the file.
    fn of(entry: &Entry<'_>, line: &[u8]) -> Self {
        let fields: Map<String, Value> = serde_json::from_slice(line).unwrap_or_default();
        let event_name =
            format!("cellgate.{}", fields.get("event").and_then(Value::as_str).unwrap_or_default());
        let told_elsewhere = ["v", "time", "prev", "signer", "signature"];
        let attributes = fields.into_iter().filter(|(name, _)| !told_elsewhere.contains(&name.as_str()));
        let attributes = attributes.map(|(name, value)| {
            let conventional = CONVENTIONAL.iter().find(|(own, _)| *own == name);
            KeyValue::new(
                conventional.map_or_else(|| format!("cellgate.{name}"), |(_, key)| (*key).into()),
                value,
            )
        });
        let (severity_number, severity_text) = match Tone::of(entry) {
            Tone::Attack => (17, "ERROR"),
            Tone::Denied | Tone::Failed => (13, "WARN"),
            Tone::Life | Tone::Activity | Tone::Allowed => (9, "INFO"),
        };
        Self {
            time_unix_nano: u64::try_from(entry.time.millisecond()).unwrap_or(0).saturating_mul(1_000_000),
            severity_number,
            severity_text: severity_text.into(),
            body: Some(Value::from(String::from_utf8_lossy(line)).into()),
            attributes: attributes.collect(),
            event_name,
        }
    }
}

impl KeyValue {
    fn new(key: String, value: Value) -> Self {
        Self { key, value: Some(value.into()) }
    }
}

impl From<Value> for AnyValue {
    fn from(value: Value) -> Self {
        let kind = match (value.as_i64(), value) {
            (Some(number), _) => Kind::Int(number),
            (_, Value::Bool(flag)) => Kind::Bool(flag),
            (_, Value::String(text)) => Kind::Text(text),
            (_, Value::Array(items)) => {
                Kind::Array(ArrayValue { values: items.into_iter().map(Self::from).collect() })
            }
            (_, other) => Kind::Text(other.to_string()),
        };
        Self { kind: Some(kind) }
    }
}
