//! Asks the owner something, if they are there.

use std::io::{self, IsTerminal, Write};

use rustix::termios::{QueueSelector, tcflush};

/// Standard input and standard error are a terminal.
pub(crate) struct Terminal(());

impl Terminal {
    pub(crate) fn open() -> Option<Self> {
        (io::stdin().is_terminal() && io::stderr().is_terminal()).then_some(Self(()))
    }

    /// Anything but a yes is a no.
    pub(crate) fn confirm(&self, question: &str) -> io::Result<bool> {
        let answer = self.ask(&format!("{question} [y/N]"))?;
        Ok(["y", "yes"].iter().any(|yes| answer.eq_ignore_ascii_case(yes)))
    }

    /// One line. What was typed before the question is no answer to it.
    pub(crate) fn ask(&self, question: &str) -> io::Result<String> {
        tcflush(io::stdin(), QueueSelector::IFlush)?;
        write!(io::stderr(), "{question} ")?;
        Ok(io::stdin().lines().next().transpose()?.unwrap_or_default().trim().to_owned())
    }
}
