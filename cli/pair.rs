//! `cellgate pair`.

use cellgate_gateway::CellName;
use cellgate_pairing::PairingUrl;

use crate::output::{Outcome, print};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The `pairing_url` that `cellgate status` shows on the gateway
    url: PairingUrl,
    /// What the gateway is to call this machine [default: its host name]
    #[arg(long, value_name = "MACHINE")]
    name: Option<CellName>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let pairing = cellgate_pairing::pair(&args.url, args.name)?;
    let (name, run) = (pairing.name, format!("cellgate run --gateway {} -- CMD", args.url));
    match pairing.code {
        Some(code) => print(format_args!(
            "{name} has asked to join. Its code is {code}\n\n\
             On the gateway:  cellgate approve {code} --policy FILE\n\
             Then, here:      {run}\n"
        )),
        None => print(format_args!("{name} is already approved. To use it:  {run}\n")),
    }
}
