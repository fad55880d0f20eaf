//! `cellgate log show`.

use std::io::{self, Write};
use std::time::Duration;

use anstream::{AutoStream, ColorChoice};
use cellgate_audit::Listing;

use super::selection::Selection;
use super::{stream, warn};
use crate::verdict::Verdict;

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print each record as it is stored, one a line
    #[arg(long)]
    json: bool,
    /// Keep printing as records are written, and as logs appear
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    selection: Selection,
}

pub(super) fn show(args: &Args) -> Verdict {
    let mut records = args.selection.open(args.follow)?;
    let mut listing = Listing::new(AutoStream::choice(&io::stdout()) != ColorChoice::Never);
    loop {
        let is_wanted = stream(|out| {
            if args.json { Listing::write_json(&mut records, out) } else { listing.write(&mut records, out) }
        })?;
        warn(&mut records);
        if !(args.follow && is_wanted) {
            return Ok(true);
        }
        std::thread::sleep(POLL);
        for log in args.selection.logs()? {
            // One that is gone again, or cannot be read, is no reason to stop following the rest.
            // A closed standard error must not stop the others from being followed.
            records.add(&log).or_else(|cause| writeln!(io::stderr(), "warning: {cause}")).ok();
        }
    }
}
