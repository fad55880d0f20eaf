//! `cellgate console`.

use std::io::IsTerminal;
use std::net::SocketAddr;

use cellgate_api::Console;

use crate::output::{Outcome, print, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A loopback address. Port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
}

pub(crate) fn run(args: &Args) -> Outcome {
    tokio::runtime::Runtime::new()?.block_on(async {
        let console = Console::bind(args.listen)?;
        // No browser is started, since every user can read the arguments of one, and this has the token.
        print(format_args!("{}\n", console.url()))?;
        if std::io::stdout().is_terminal() {
            say("open that link in a browser. It works until you press Ctrl-C");
        }
        console.serve().await;
        Ok(())
    })
}
