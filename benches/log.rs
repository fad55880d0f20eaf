//! The reviewer's commands on a million records and on ten million:
//! `cargo bench --profile dist --bench log [-- MILLIONS...]`. `CELLGATE_BINARY` names another binary to measure.
//! Needs GNU time, and 0.35 GB under `target` for each million. Fails if `summary` or `verify` is over its budget.

#![forbid(unsafe_code)]

use std::error::Error;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use cellgate_audit::{Archive, Log, LogOptions, NewRecord, Refused, Traffic};
use cellgate_policy_lang::{Caller, Origin, Program, Reason};

const SECONDS_A_MILLION: f64 = 3.0;
const MOST_MEBIBYTES: f64 = 100.0;
const COMMANDS: [&str; 6] = [
    "summary --json",
    "verify",
    "report --out report.html",
    "show",
    "export --format csv",
    "export --format ocsf",
];

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> Outcome<()> {
    let asked: Vec<u32> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let sizes = if asked.is_empty() { vec![1, 10] } else { asked };
    let mut is_within_budget = true;
    println!("| Records | Command | Wall | CPU | Peak memory |\n|---|---|---|---|---|");
    for millions in sizes {
        // A flood, where every denial has a name of its own, is the worst case for memory.
        for (workload, cells, denied_in_ten) in [("50 cells", 50, 1), ("a flood", 1, 10)] {
            let state = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
            for cell in 0..cells {
                write_log(state.path(), cell, u64::from(millions) * 1_000_000 / cells, denied_in_ten)?;
            }
            for (command, has_budget) in COMMANDS.iter().zip([true, true, false, false, false, false]) {
                if has_budget || millions == 1 {
                    let [wall, cpu, mebibytes] = measure(state.path(), command)?;
                    println!(
                        "| {millions} M, {workload} | `{command}` | {wall:.2} s | {cpu:.2} s | {mebibytes:.0} MiB |"
                    );
                    let is_within =
                        cpu < SECONDS_A_MILLION * f64::from(millions) && mebibytes < MOST_MEBIBYTES;
                    is_within_budget &= is_within || !has_budget;
                }
            }
        }
    }
    if is_within_budget { Ok(()) } else { Err("over 3 s of CPU a million records, or over 100 MiB".into()) }
}

fn write_log(state: &Path, cell: u64, records: u64, denied_in_ten: u64) -> Outcome<()> {
    let (archive, mut options) = (Archive::new(state), LogOptions::default());
    options.key = Some(archive.key_or_new()?);
    std::fs::create_dir_all(archive.folder())?;
    let log =
        Log::open_with(&archive.folder().join(format!("{cell}.jsonl")), &format!("agent-{cell}"), options)?;
    let caller = Caller::Known(Arc::new(Program {
        path: "/usr/local/bin/node".into(),
        script: None,
        launchers: vec!["/usr/bin/bash".into()],
        matched: vec!["node".parse()?],
        descends: Vec::new(),
        tainted: None,
    }));
    let (mut seq, mut turn) = (log.write(NewRecord::start(None, None))?.seq(), 0);
    while seq + 1 < records {
        (seq, turn) = (seq + 1, turn + 1);
        if turn % 10 < denied_in_ten {
            let name = if denied_in_ten == 10 { seq } else { turn % 400 };
            let host = format!("{:016x}.drop.example", name.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let origin = Origin { host: host.parse()?, port: 443 };
            let detail = "No rule allows this host. The owner can add it to an [[allow]] rule.";
            log.defer(
                Traffic::connection(&caller, &origin).refused(Refused::new(Reason::HostNotAllowed, detail)),
            )?;
            continue;
        }
        let origin = Origin { host: format!("api-{}.example", turn % 20).parse()?, port: 443 };
        let request = Traffic::request(&caller, &origin, "POST", format!("/v1/items/{turn}").into(), true);
        log.defer(request.allowed("model", Some("model".into()), None))?;
        let outcome = cellgate_audit::Outcome {
            address: Some([192, 0, 2, 10].into()),
            status: Some(200),
            bytes_out: turn % 9000,
            bytes_in: 4000,
            duration: std::time::Duration::from_millis(180),
            scrubbed: 0,
            tokens: None,
            is_complete: true,
        };
        log.defer(NewRecord::outcome(seq, outcome))?;
        seq += 1;
    }
    log.close(None)?;
    Ok(())
}

/// Wall seconds, CPU seconds and peak mebibytes.
fn measure(state: &Path, command: &str) -> Outcome<[f64; 3]> {
    let mut time = Command::new("time");
    let binary = std::env::var("CELLGATE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_cellgate").into());
    time.args(["-f", "%e %U %S %M", &binary, "log"]).args(command.split(' ')).arg("logs");
    let output = time.env("CELLGATE_HOME", state).current_dir(state).stdout(Stdio::null()).output();
    let printed = String::from_utf8(output.map_err(|cause| format!("cannot run GNU time: {cause}"))?.stderr)?;
    // A failure adds words to what `time` prints.
    match printed.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>().as_deref() {
        Ok(&[wall, user, system, kibibytes]) => Ok([wall, user + system, kibibytes / 1024.0]),
        _ => Err(format!("`{command}` failed: {printed}").into()),
    }
}
