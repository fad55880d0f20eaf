//! RFC 4180, in which no field is a formula.

use std::io::{self, Write};

use cellgate_policy_lang::printable;
use serde_json::Value;

use crate::review::{Records, ReviewError};

/// Columns are only ever added, and at the end.
const COLUMNS: &str = "time,cell,seq,event,decision,reason,program,script,host,port,method,path,rule,secret,\
    address,answers,status,bytes_out,bytes_in,duration_ms,scrubbed,broken,plaintext,tainted,launchers,detail,\
    machine,question,answer,pid,arguments,change,file,sha256,exit,run,run_seq,action,approver,tokens_in,tokens_out,\
    sign,count,reviewer,group";

/// Writes a heading, and a row for each record.
pub fn write_csv(records: &mut Records, out: &mut impl Write) -> Result<(), ReviewError> {
    write_heading(out)?;
    records.for_each(|seen| write_row(seen.line, out))
}

pub(super) fn write_heading(out: &mut impl Write) -> io::Result<()> {
    write!(out, "{COLUMNS}\r\n")
}

pub(super) fn write_row(line: &[u8], out: &mut impl Write) -> io::Result<()> {
    let record: Value = serde_json::from_slice(line)?;
    let fields = COLUMNS.split(',').map(|column| record.get(column).map(field).unwrap_or_default());
    write!(out, "{}\r\n", fields.collect::<Vec<_>>().join(","))
}

fn field(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::String(text) => defused(&printable(text)),
        other => defused(&printable(&other.to_string())),
    };
    if text.contains(['"', ',', ';']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

/// Puts `'` where a formula could begin: at the start, and after `;`, where many locales split a row.
fn defused(text: &str) -> String {
    let pieces = text.split(';').map(|piece| {
        let content = piece.trim_start_matches(|first: char| first.is_whitespace() || first == '"');
        let is_formula = content.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        [if is_formula { "'" } else { "" }, piece].concat()
    });
    pieces.collect::<Vec<_>>().join(";")
}
