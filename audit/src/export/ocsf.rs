//! OCSF's Network Activity and HTTP Activity: an event for each decision on traffic, with its outcome.
//! Any other sign of attack is a Detection Finding.

use std::io::{self, Write};
use std::net::IpAddr;

use cellgate_policy_lang::Sign;
use serde_json::{Value, json};

use crate::review::{Entry, Records, ReviewError, Seen, Tone, Unanswered};
use crate::text::{endpoint, inert_json};
use crate::{Decision, Event};

const SCHEMA: &str = "1.6.0";
const NETWORK_ACTIVITY: u32 = 4001;
const DETECTION_FINDING: u32 = 2004;
const HTTP_ACTIVITY: u32 = 4002;
/// HTTP Activity's `activity_id`, from 1.
const METHODS: [&str; 9] = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];
const OTHER: u32 = 99;

/// Writes one event a line. An allowed decision is written when its outcome has been read.
pub fn write_ocsf(records: &mut Records, out: &mut impl Write) -> Result<(), ReviewError> {
    let mut open = Unanswered::<Vec<u8>>::default();
    let mut write = |decision: &[u8], outcome: Option<&Entry<'_>>| write_event(decision, outcome, out);
    records.for_each(|Seen { log, line, entry }| match entry.outcome_of() {
        Some(seq) => open.take(*log, seq).map_or(Ok(()), |decision| write(&decision, Some(entry))),
        None if entry.is_allowed_traffic() => {
            open.insert(*log, entry.seq, line.to_vec()).map_or(Ok(()), |oldest| write(&oldest, None))
        }
        None if stands_alone(entry) => write(line, None),
        None => Ok(()),
    })?;
    Ok(open.into_values().try_for_each(|decision| write(&decision, None))?)
}

/// Whether a record that no outcome will answer is an event.
pub(super) fn stands_alone(entry: &Entry<'_>) -> bool {
    (entry.is_traffic() && entry.host.is_some()) || entry.sign().is_some()
}

pub(super) fn write_event(line: &[u8], outcome: Option<&Entry<'_>>, out: &mut impl Write) -> io::Result<()> {
    let entry = Entry::parse(line, 0).map_err(io::Error::other)?;
    let mut event = match entry.sign().filter(|_| !entry.is_traffic()) {
        Some(sign) => finding(&entry, sign),
        None => event(&entry, outcome),
    };
    drop_nulls(&mut event);
    out.write_all(&inert_json(&serde_json::to_vec(&event)?))?;
    out.write_all(b"\n")
}

/// For a sign of attack that is no decision on traffic.
fn finding(entry: &Entry<'_>, sign: Sign) -> Value {
    json!({
        "time": entry.time.millisecond(),
        "category_uid": 2, "category_name": "Findings",
        "class_uid": DETECTION_FINDING, "class_name": "Detection Finding",
        "activity_id": 1, "activity_name": "Create", "type_uid": DETECTION_FINDING * 100 + 1,
        "severity_id": 4, "severity": "High",
        "message": entry.detail.as_deref(),
        "metadata": metadata(entry),
        "finding_info": { "uid": format!("{}:{}", &*entry.cell, entry.seq), "title": sign, "desc": sign.meaning() },
        "unmapped": {
            "sign": sign, "program": entry.program.as_deref(), "host": entry.host.as_deref(), "port": entry.port,
        },
    })
}

fn event(entry: &Entry<'_>, outcome: Option<&Entry<'_>>) -> Value {
    let (class, class_name, (activity, activity_name)) = match entry.method.as_deref() {
        Some(method) => (HTTP_ACTIVITY, "HTTP Activity", http_activity(method)),
        None => (NETWORK_ACTIVITY, "Network Activity", network_activity(entry)),
    };
    let ((action_id, action), (disposition_id, disposition)) = match entry.decision {
        Some(Decision::Deny) => ((2, "Denied"), (2, "Blocked")),
        Some(Decision::Error) => ((1, "Allowed"), (27, "Error")),
        _ => ((1, "Allowed"), (1, "Allowed")),
    };
    let is_attack = [Some(entry), outcome].into_iter().flatten().any(|one| Tone::of(one) == Tone::Attack);
    let (severity_id, severity) = match entry.decision {
        _ if is_attack => (4, "High"),
        Some(Decision::Allow) => (1, "Informational"),
        _ => (2, "Low"),
    };
    let (status_id, status) = match outcome {
        Some(outcome) if !outcome.broken => (1, "Success"),
        None if entry.reason.is_none() => (0, "Unknown"),
        _ => (2, "Failure"),
    };
    json!({
        "time": entry.time.millisecond(),
        "category_uid": 4, "category_name": "Network Activity",
        "class_uid": class, "class_name": class_name,
        "activity_id": activity, "activity_name": activity_name, "type_uid": class * 100 + activity,
        "action_id": action_id, "action": action,
        "disposition_id": disposition_id, "disposition": disposition,
        "severity_id": severity_id, "severity": severity,
        "status_id": status_id, "status": status, "status_code": entry.reason,
        "message": entry.detail.as_deref(),
        "metadata": metadata(entry),
        "actor": entry.program.as_ref().map(|_| json!({ "app_name": entry.who() })),
        "src_endpoint": { "name": &*entry.cell },
        "dst_endpoint": destination(entry, outcome),
        "connection_info": {
            "direction_id": 2, "direction": "Outbound",
            "protocol_name": (entry.event != Event::Datagram).then_some("tcp"),
        },
        "firewall_rule": entry.rule.as_deref().map(|name| json!({ "name": name })),
        "http_request": entry.method.as_deref().map(|method| request(entry, method)),
        "http_response": entry.method.as_ref().and(outcome).and_then(|one| Some(json!({ "code": one.status? }))),
        "traffic": outcome.map(|one| json!({ "bytes_out": one.bytes_out, "bytes_in": one.bytes_in })),
        "duration": outcome.and_then(|one| one.duration_ms),
        "unmapped": {
            "program": entry.program.as_deref(), "script": entry.script.as_deref(),
            "tainted": entry.tainted.as_deref(), "secret": entry.secret.as_deref(),
            "sign": entry.sign().or_else(|| outcome?.sign()),
            "scrubbed": outcome.and_then(|one| one.scrubbed),
        },
    })
}

fn http_activity(method: &str) -> (u32, String) {
    match (1..).zip(METHODS).find(|(_, known)| *known == method) {
        Some((id, known)) => {
            (id, known.chars().take(1).chain(known.to_lowercase().chars().skip(1)).collect())
        }
        None => (OTHER, method.to_owned()),
    }
}

fn network_activity(entry: &Entry<'_>) -> (u32, String) {
    let (id, name) = match entry.decision {
        Some(Decision::Deny) => (5, "Refuse"),
        Some(Decision::Error) => (4, "Fail"),
        _ => (6, "Traffic"),
    };
    (id, name.to_owned())
}

fn metadata(entry: &Entry<'_>) -> Value {
    json!({
        "version": SCHEMA,
        "profiles": ["host", "security_control"],
        "product": { "name": "cellgate", "vendor_name": "cellgate", "version": env!("CARGO_PKG_VERSION") },
        "log_name": &*entry.cell,
        "sequence": entry.seq,
        "uid": format!("{}:{}", &*entry.cell, entry.seq),
        "correlation_uid": format!("{}:{}", &*entry.cell, entry.answers.unwrap_or(entry.seq)),
        "original_time": entry.time,
    })
}

fn destination(entry: &Entry<'_>, outcome: Option<&Entry<'_>>) -> Value {
    let host = entry.host.as_deref().unwrap_or_default();
    let addresses = [Some(host), entry.address.as_deref(), outcome.and_then(|one| one.address.as_deref())];
    let ip = addresses.into_iter().flatten().find_map(|text| text.parse::<IpAddr>().ok());
    json!({ "name": host, "hostname": hostname(host), "ip": ip, "port": entry.port })
}

fn request(entry: &Entry<'_>, method: &str) -> Value {
    let (host, path) = (entry.host.as_deref().unwrap_or_default(), entry.path.as_deref().unwrap_or_default());
    let scheme = if entry.plaintext { "http" } else { "https" };
    let url =
        format!("{scheme}://{}{}", endpoint(host, entry.port), if path.starts_with('/') { path } else { "" });
    json!({
        "http_method": METHODS.contains(&method).then_some(method),
        "url": { "scheme": scheme, "hostname": hostname(host), "port": entry.port, "path": path, "url_string": url },
    })
}

/// OCSF's type is narrower than what DNS lets a cell ask for.
fn hostname(host: &str) -> Option<&str> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (host.split('.').all(is_label) && host.parse::<IpAddr>().is_err()).then_some(host)
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}
