//! `cellgate invite`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use cellgate_api::Control;
use cellgate_gateway::{Expiry, Invitation, InvitationRequest, Labels, OidcTrust, PolicySource};
use cellgate_policy_lang::printable;
use serde_json::json;

use crate::attach::{named_file, read_secrets};
use crate::output::{Outcome, print, print_json, print_table};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The policy of each machine, as it is now, or - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "preset")]
    policy: Option<PathBuf>,
    /// Add a built-in policy
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Take a wider policy from a file that a cell could have written. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT")]
    accept: Option<String>,
    /// How many machines it can enrol [default: 1, or any number with --issuer]
    #[arg(long, value_name = "N")]
    uses: Option<NonZeroU32>,
    /// How long it can be used, as in 90, 15m or 7d [default: 1h, or for ever with --issuer]
    #[arg(long, value_name = "TIME", value_parser = Expiry::after)]
    ttl: Option<Expiry>,
    /// Forget each machine when its run ends. Its log stays
    #[arg(long)]
    ephemeral: bool,
    /// For finding the machines, and for adding up what they use
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// The value of a secret that has from = "supplied", in a file or - for standard input
    #[arg(long, value_name = "NAME=FILE", value_parser = named_file)]
    secret: Vec<(String, PathBuf)>,
    /// Take this issuer's OIDC tokens, in place of a printed invitation. Their machines are ephemeral
    #[arg(long, value_name = "URL", requires = "audience")]
    issuer: Option<String>,
    /// What such a token's `aud` must be
    #[arg(long, value_name = "TEXT", requires = "issuer")]
    audience: Option<String>,
    /// What else it must claim, as in repository=acme/app. A final * stands for any rest
    #[arg(long, value_name = "NAME=VALUE", requires = "issuer")]
    claim: Vec<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the invitations that can still be used
    List,
    /// End an invitation. The machines that it has enrolled stay
    Revoke {
        /// As `list` shows it
        id: String,
    },
}

pub(crate) fn run(args: Args) -> Outcome {
    let control = Control::new()?;
    match &args.command {
        None => invite(&control, args),
        Some(Command::List) => match control.invitations()? {
            all if args.json => print_json(&json!({"invitations": all})),
            all if all.is_empty() => {
                print("There is no invitation. `cellgate invite --policy FILE` makes one.\n")
            }
            all => {
                let heading =
                    ["ID", "USES LEFT", "EXPIRES", "MACHINES", "ISSUER", "POLICY"].map(str::to_owned);
                print_table(&[heading].into_iter().chain(all.into_iter().map(row)).collect::<Vec<_>>())
            }
        },
        Some(Command::Revoke { id }) => {
            control.revoke_invitation(id)?;
            if args.json {
                print_json(&json!({"revoked": true}))
            } else {
                print("The invitation is revoked.\n")
            }
        }
    }
}

fn invite(control: &Control, args: Args) -> Outcome {
    let mut claims = BTreeMap::new();
    for word in &args.claim {
        let (name, value) =
            word.split_once('=').ok_or("write --claim NAME=VALUE, as in repository=acme/app")?;
        if claims.insert(name.to_owned(), value.to_owned()).is_some() {
            return Err(format!(
                "--claim {} is given twice. Make an invitation for each value",
                printable(name)
            )
            .into());
        }
    }
    let secrets = read_secrets(args.secret, args.policy.as_deref())?;
    let wanted = InvitationRequest {
        policy: PolicySource::new(args.policy, args.preset),
        labels: Labels::parse(&args.label)?,
        uses: args.uses,
        expires: args.ttl,
        is_ephemeral: args.ephemeral,
        oidc: args.issuer.zip(args.audience).map(|(issuer, audience)| OidcTrust { issuer, audience, claims }),
        accepted: args.accept,
    };
    let invited = control.invite(wanted, secrets)?;
    match &invited.invitation {
        _ if args.json => print_json(&invited),
        Some(invitation) => print(format_args!("{invitation}\n")),
        None => {
            print(format_args!("Invitation {} takes such a token in CELLGATE_INVITE.\n", invited.about.id))
        }
    }
}

fn row(it: Invitation) -> [String; 6] {
    [
        it.id,
        it.uses_left.map_or("any".to_owned(), |left| left.to_string()),
        it.expires.unwrap_or("never".to_owned()),
        String::from(if it.ephemeral { "ephemeral" } else { "lasting" }),
        it.oidc.map_or("-".to_owned(), |trust| printable(&trust.issuer).into_owned()),
        printable(&it.policy).into_owned(),
    ]
}
