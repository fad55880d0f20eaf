//! Has the owner accept a policy that they have yet to see: at the terminal, or by the very command that does it.

use std::error::Error;

use cellgate_gateway::{GatewayError, Run, RunOptions};
use cellgate_policy_lang::{printable, shell_string};

use crate::question::Terminal;

/// A yes stands for the very files that were shown, so a change made meanwhile is refused.
pub(crate) fn prepare(mut options: RunOptions) -> Result<Run, Box<dyn Error>> {
    let refusal = match Run::prepare(options.clone(), cellgate_api::carry) {
        Ok(run) => return Ok(run),
        Err(refusal) => refusal,
    };
    let (Some(policy), Some(terminal)) = (refusal.unaccepted(), Terminal::open()) else {
        return Err(refusal.into());
    };
    if !terminal.confirm(&format!("cellgate: {}Accept it?", policy.changes()))? {
        return Err("the policy was not accepted, so nothing was started".into());
    }
    options.accepted = Some(policy.fingerprint().to_owned());
    Ok(Run::prepare(options, cellgate_api::carry)?)
}

/// `None` unless that is what `error` is about.
pub(crate) fn accepting_command(error: &(dyn Error + 'static)) -> Option<String> {
    let fingerprint = error.downcast_ref::<GatewayError>()?.unaccepted()?.fingerprint();
    let mut words: Vec<String> =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let is_accept = |word: &String| word == "--accept" || word.starts_with("--accept=");
    if let Some(stale) = words.iter().take_while(|word| *word != "--").position(is_accept) {
        let length = if words.get(stale)? == "--accept" { 2 } else { 1 };
        words.drain(stale..words.len().min(stale + length));
    }
    let (command, rest) = words.split_at_checked(2)?;
    let accept = ["--accept".to_owned(), fingerprint.to_owned()];
    let words: Vec<String> = command.iter().chain(&accept).chain(rest).map(|word| quoted(word)).collect();
    Some(words.join(" ").split('\n').map(printable).collect::<Vec<_>>().join("\n"))
}

/// As one word for a shell.
fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word.chars().all(|next| next.is_ascii_alphanumeric() || "-_./:=@,+".contains(next));
    if is_plain { word.to_owned() } else { shell_string(word) }
}
