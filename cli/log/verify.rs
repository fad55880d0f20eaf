//! `cellgate log verify` and `cellgate log key`.

use std::fs;
use std::path::{Path, PathBuf};

use cellgate_audit::{PublicKey, Trust, Verification};
use cellgate_policy_lang::printable;

use super::{about, archive, located};
use crate::verdict::{Verdict, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Logs, directories of logs, or cells' names
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(clap::Args)]
pub(super) struct TrustArgs {
    /// Trust this public key, or those listed in this file, instead of this machine's
    #[arg(long, value_name = "KEY|FILE")]
    key: Vec<String>,
    /// Accept a chain without signatures, which anyone could have written
    #[arg(long)]
    unsigned: bool,
}

pub(super) fn verify(args: &Args) -> Verdict {
    let (trust, logs) = (args.trust.resolve()?, located(&args.logs)?);
    let (mut are_intact, mut unusable) = (true, Vec::new());
    for log in &logs {
        match Verification::of(log, &trust) {
            Ok(verification) => {
                print(format_args!("{}: {verification}", printable(&log.to_string_lossy())))?;
                are_intact &= verification.is_intact();
            }
            // Spoiling one log must not hide the verdict on the next.
            Err(cause) => unusable.push(about(log, cause)),
        }
    }
    if unusable.is_empty() { Ok(are_intact) } else { Err(unusable.join("\n")) }
}

pub(super) fn key() -> Verdict {
    let archive = archive()?;
    let key = archive.key_or_new().map_err(|cause| about(&archive.key_path(), cause))?;
    print(format_args!("{}\n", key.public())).map(|()| true)
}

impl TrustArgs {
    pub(super) fn resolve(&self) -> Result<Trust, String> {
        let mut trust = Trust::default();
        trust.accepts_unsigned = self.unsigned;
        for given in &self.key {
            trust.keys.extend(keys_in(given)?);
        }
        if let Some(archive) = archive().ok().filter(|_| self.key.is_empty()) {
            let own = archive.key().map_err(|cause| about(&archive.key_path(), cause))?;
            trust.keys.extend(own.map(|key| (key.public(), "this machine's key".to_owned())));
            trust.archive = Some(archive);
        }
        Ok(trust)
    }
}

/// A file has a key on each line, which a name may follow, and `#` comments.
fn keys_in(given: &str) -> Result<Vec<(PublicKey, String)>, String> {
    if given.starts_with("ed25519:") {
        let key = given.trim().parse().map_err(|cause| format!("error: --key: {cause}"))?;
        return Ok(vec![(key, "given with --key".to_owned())]);
    }
    let file = Path::new(given);
    let text = fs::read_to_string(file).map_err(|cause| about(file, cause))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(|(line, number)| {
        let (key, name) = line.split_once(char::is_whitespace).unwrap_or((line, "a key"));
        let key = key.parse().map_err(|cause| about(file, format_args!("line {number}: {cause}")))?;
        Ok((key, format!("{} in {given}", name.trim())))
    });
    keys.collect()
}
