//! `cellgate token`.

use cellgate_api::Control;
use cellgate_gateway::{Role, Token};
use serde_json::json;

use crate::output::{Outcome, print, print_json, print_table};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a token, and print it. It cannot be shown again
    Create {
        /// What the log will call its holder
        name: String,
        /// reader sees; approver also answers questions; admin also makes and ends cells and tokens
        #[arg(long, value_name = "admin|approver|reader")]
        role: Role,
    },
    /// List the tokens' names and roles
    List,
    /// End a token, at once
    Revoke {
        /// The token's name
        name: String,
    },
}

pub(crate) fn run(args: &Args) -> Outcome {
    let control = Control::new()?;
    match &args.command {
        Command::Create { name, role } => {
            let token = control.create_token(name, *role)?;
            if args.json { print_json(&json!({"token": token})) } else { print(format_args!("{token}\n")) }
        }
        Command::List => match control.tokens()? {
            tokens if args.json => print_json(&json!({"tokens": tokens})),
            tokens if tokens.is_empty() => print("There is no token. `cellgate token create` makes one.\n"),
            tokens => {
                let row = |it: Token| [it.name.to_string(), it.role.as_str().to_owned(), it.created];
                let heading = ["NAME", "ROLE", "CREATED"].map(str::to_owned);
                print_table(&[heading].into_iter().chain(tokens.into_iter().map(row)).collect::<Vec<_>>())
            }
        },
        Command::Revoke { name } => {
            control.revoke_token(name)?;
            if args.json {
                print_json(&json!({"name": name}))
            } else {
                print(format_args!("{name} is revoked\n"))
            }
        }
    }
}
