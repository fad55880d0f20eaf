//! `cellgate pending`, `approve` and `reject`.

use cellgate_gateway::{Control, Question};

use crate::output::{Outcome, print, print_json, print_table};

#[derive(clap::Args)]
pub(crate) struct PendingArgs {
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct AnswerArgs {
    /// The question, as `pending` shows it
    id: String,
    /// For the rest of the cell's life
    #[arg(long)]
    always: bool,
    /// For what is held now or, if nothing is, for the next attempt [default]
    #[arg(long, conflicts_with = "always")]
    once: bool,
}

pub(crate) fn pending(args: &PendingArgs) -> Outcome {
    let questions = Control::new()?.pending()?;
    if args.json {
        return print_json(&questions);
    }
    if questions.is_empty() {
        return print("Nothing awaits an answer.\n");
    }
    let row = |question: &Question| {
        let (cell, about) = (question.cell.clone().unwrap_or_default(), &question.about);
        [about.id.clone(), cell, about.count.to_string(), about.waiting.to_string(), question.to_string()]
    };
    let heading = ["ID", "CELL", "TRIED", "HELD", "ASKS FOR"].map(str::to_owned);
    print_table(&[heading].into_iter().chain(questions.iter().map(row)).collect::<Vec<_>>())
}

pub(crate) fn answer(args: &AnswerArgs, approves: bool) -> Outcome {
    let question = Control::new()?.answer(&args.id, approves, args.always)?;
    let extent = match (approves, args.always, question.about.waiting) {
        (_, true, _) => " for the cell's life",
        (true, false, 0) => " for the next attempt",
        (true, false, _) => " once",
        (false, false, _) => "",
    };
    print(format_args!("{}{extent}: {question}\n", if approves { "approved" } else { "rejected" }))
}
