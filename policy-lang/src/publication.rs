//! A port of the cell that is offered on the owner's loopback.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Written `PORT`, or `HOST:CELL`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Publication {
    /// The port that the server in the cell listens on.
    pub cell: u16,
    /// The port on the host. 0 asks for any that is free.
    pub host: u16,
}

impl FromStr for Publication {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (host, cell) = text.split_once(':').unwrap_or((text, text));
        let port = |text: &str| text.trim().parse().ok();
        let ports = port(host).zip(port(cell).filter(|&cell| cell != 0));
        ports
            .map(|(host, cell)| Self { cell, host })
            .ok_or("write a port such as 3000, or HOST:CELL such as 5174:5173")
    }
}

impl fmt::Display for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host == self.cell {
            write!(f, "{}", self.cell)
        } else {
            write!(f, "{}:{}", self.host, self.cell)
        }
    }
}
