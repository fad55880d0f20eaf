//! `cellgate fleet`.

use cellgate_gateway::{FleetOptions, move_into_fleet};

use crate::output::{Outcome, print};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Move the pairing key, machines, tokens, invitations and counts into the database. Stop the gateway first
    Import {
        /// As for `serve` [default: $CELLGATE_DATABASE]
        #[arg(long, value_name = "URL")]
        database: Option<String>,
    },
}

pub(crate) fn run(Args { command: Command::Import { database } }: Args) -> Outcome {
    let options =
        FleetOptions::new(database)?.ok_or("name the database with --database, or in CELLGATE_DATABASE")?;
    let moved = move_into_fleet(&options)?;
    if moved.is_empty() {
        return print("There is no machine, token, invitation or pairing key here to move.\n");
    }
    moved.iter().try_for_each(|line| print(format_args!("{line}\n")))
}
