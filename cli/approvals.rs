//! `cellgate pending`, `approve` and `reject`.

use std::path::PathBuf;
use std::time::Duration;

use cellgate_api::{Control, Reply};
use cellgate_gateway::{Allow, Lasts, PolicySource, Question};
use cellgate_policy_lang::{parse_duration, printable, spelled};

use crate::allow::with_consent;
use crate::output::{Outcome, print, print_json, print_table, say};

#[derive(clap::Args)]
pub(crate) struct PendingArgs {
    /// Print a JSON list
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct AnswerArgs {
    /// The question, as `pending` shows it
    id: String,
    /// For the rest of the cell's life: all with the same program, host, method, path and action
    #[arg(long, group = "extent")]
    always: bool,
    /// The same, for this long: 30s, 10m, 2h
    #[arg(long = "for", value_name = "TIME", group = "extent", value_parser = parse_duration)]
    time: Option<Duration>,
    /// For the one request that was shown: the one that is held or, if none is, its next attempt [default]
    #[arg(long, group = "extent")]
    once: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("terms").multiple(true).conflicts_with("extent"))]
pub(crate) struct ApproveArgs {
    #[command(flatten)]
    pub(crate) answer: AnswerArgs,
    /// The host may lead to the private addresses that it has now
    #[arg(long)]
    private: bool,
    /// For a machine that asks to join: the policy of every cell on it
    #[arg(long, value_name = "FILE", group = "terms")]
    policy: Option<PathBuf>,
    /// For a machine: add a built-in policy
    #[arg(long, value_name = "NAME", group = "terms")]
    preset: Vec<String>,
    /// For a machine: append its records here [default: logs/MACHINE.jsonl in the state directory]
    #[arg(long, value_name = "FILE", requires = "terms")]
    log: Option<PathBuf>,
    /// Take a wider policy from a file that a cell could have written. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT", requires = "terms")]
    accept: Option<String>,
}

pub(crate) fn pending(args: &PendingArgs) -> Outcome {
    let (questions, warnings) = Control::new()?.pending()?;
    warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.json {
        return print_json(&questions);
    }
    if questions.is_empty() {
        return print("Nothing awaits an answer.\n");
    }
    let row = |question: &Question| {
        let (tried, held) = match question {
            Question::Traffic { about, .. } => (about.count.to_string(), about.waiting.to_string()),
            _ => ("-".to_owned(), "-".to_owned()),
        };
        [question.id().to_owned(), question.asker().to_owned(), tried, held, question.to_string()]
    };
    let heading = ["ID", "FROM", "TRIED", "HELD", "ASKS FOR"].map(str::to_owned);
    let rows = |question: &Question| {
        let preview = if let Question::Traffic { about, .. } = question { &*about.preview } else { &[] };
        let line = |line: &String| ["", "", "", "", &format!("| {}", printable(line))].map(str::to_owned);
        [row(question)].into_iter().chain(preview.iter().map(line)).collect::<Vec<_>>()
    };
    print_table(&[heading].into_iter().chain(questions.iter().flat_map(rows)).collect::<Vec<_>>())
}

pub(crate) fn approve(args: ApproveArgs) -> Outcome {
    if args.policy.is_none() && args.preset.is_empty() {
        open_private_address(&args.answer.id, args.private)?;
        return answer(&args.answer, true);
    }
    let policy = PolicySource::new(args.policy, args.preset);
    let admitted =
        Control::new()?.approve_machine(&args.answer.id, &policy, args.log.as_deref(), args.accept)?;
    admitted.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.answer.json {
        return print_json(&serde_json::json!({"name": admitted.name, "log": admitted.log}));
    }
    print(format_args!("{} is approved; its log is {}\n", admitted.name, admitted.log.display()))
}

/// Without this, an approval of a private host would only lead to the next denial.
fn open_private_address(id: &str, is_private: bool) -> Outcome {
    let control = Control::new()?;
    let question = control.pending()?.0.into_iter().find(|question| question.id() == id);
    if let Some(Question::Traffic { cell, about }) = question
        && let Some(allow) = Allow::before_approving(&about)
    {
        with_consent(&mut Allow { is_private, ..allow }, |allow| Ok(control.allow(&cell, allow)?))?;
    }
    Ok(())
}

pub(crate) fn answer(args: &AnswerArgs, approves: bool) -> Outcome {
    let lasts = if args.always { Lasts::Always } else { args.time.map_or(Lasts::Once, Lasts::For) };
    let question = Control::new()?.answer(&args.id, approves, &Reply::from(lasts))?;
    if args.json {
        return print_json(&question);
    }
    let extent = match (&question, lasts) {
        (Question::Traffic { .. }, Lasts::Always) => " for the cell's life",
        (Question::Traffic { .. }, Lasts::For(time)) => &format!(" for {}", spelled(time)),
        (Question::Traffic { about, .. }, _) if approves && about.waiting == 0 => " for the next attempt",
        _ if approves => " once",
        _ => "",
    };
    print(format_args!("{}{extent}: {question}\n", if approves { "approved" } else { "rejected" }))
}
