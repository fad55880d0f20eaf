//! `cellgate secret`: manages the embedded store.

use std::error::Error;
use std::io::{self, IsTerminal, Read};
use std::process::ExitCode;

use cellgate_policy_lang::printable;
use cellgate_vault_adapter::{EmbeddedStore, credential_in};

/// Far more than any credential needs.
const MAX_VALUE: u64 = 64 * 1024;

use crate::output::print;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add or replace a secret, read from standard input or a hidden prompt
    Set {
        /// The name to use in a policy, as `store:NAME`
        #[arg(value_parser = name)]
        name: String,
        /// Caught here, because the parser's own error would print it.
        #[arg(hide = true, allow_hyphen_values = true)]
        misplaced_value: Vec<String>,
    },
    /// Print the names of the stored secrets
    List,
    /// Delete a secret
    Remove {
        /// Its name
        name: String,
    },
    /// Protect the store's key with a passphrase, read from standard input or a hidden prompt
    Passphrase {
        /// Take the passphrase off
        #[arg(long)]
        remove: bool,
    },
}

pub(crate) fn run(args: Args) -> ExitCode {
    execute(args.command).unwrap_or_else(|error| {
        eprintln!("cellgate: {error}");
        ExitCode::from(2)
    })
}

fn execute(command: Command) -> Result<ExitCode, Box<dyn Error>> {
    let store = EmbeddedStore::new(&cellgate_gateway::state_dir()?);
    match command {
        Command::Set { misplaced_value, .. } if !misplaced_value.is_empty() => {
            return Err(
                "other users can see arguments, so give the value on standard input or at the prompt".into(),
            );
        }
        Command::Set { name, .. } => {
            store.set(&name, &read_hidden(&format!("Value for `{name}`: "))?.into())?;
            eprintln!("Stored. In a policy: from = \"store:{name}\"");
        }
        Command::List => store.names()?.iter().try_for_each(|name| print(format_args!("{name}\n")))?,
        Command::Remove { name } => {
            if !store.remove(&name)? {
                eprintln!("cellgate: no secret is named `{}`; see `cellgate secret list`", printable(&name));
                return Ok(ExitCode::FAILURE);
            }
        }
        Command::Passphrase { remove: true } => store.set_passphrase(None)?,
        Command::Passphrase { remove: false } => store.set_passphrase(Some(new_passphrase()?.into()))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/@".contains(&byte));
    if !is_plain || !(1..=128).contains(&text.len()) {
        return Err("use 1 to 128 letters, digits and -._/@");
    }
    Ok(text.to_owned())
}

fn new_passphrase() -> Result<String, Box<dyn Error>> {
    let passphrase = read_hidden("New passphrase: ")?;
    if io::stdin().is_terminal() && read_hidden("Once more: ")? != passphrase {
        return Err("the two differ, so nothing was changed".into());
    }
    Ok(passphrase)
}

/// One line from a terminal, or all of a pipe.
fn read_hidden(prompt: &str) -> Result<String, Box<dyn Error>> {
    let mut input = Vec::new();
    if io::stdin().is_terminal() {
        input = rpassword::prompt_password(prompt)?.into();
    } else {
        let read = io::stdin().take(MAX_VALUE + 1).read_to_end(&mut input);
        read.map_err(|error| format!("standard input cannot be read: {error}"))?;
    }
    if input.len() as u64 > MAX_VALUE {
        return Err("the input is over 64 KiB, so nothing was changed".into());
    }
    Ok(credential_in(&input).map_err(|flaw| format!("nothing was changed: {flaw}"))?.to_owned())
}
