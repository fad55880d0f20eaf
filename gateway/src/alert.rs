//! What people are told unasked: on standard error, through `--notify` and by a webhook.

use std::fmt;

use cellgate_policy_lang::printable;
use cellgate_proxy::Alarm;
use serde::Serialize;

use crate::status::Question;

/// It displays as one line that is safe for a terminal.
#[derive(Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub(crate) enum Alert {
    Sign {
        cell: String,
        #[serde(flatten)]
        alarm: Alarm,
    },
    Revoked {
        cell: String,
        by: String,
    },
    /// It has a `kind` of its own.
    #[serde(untagged)]
    Question(Question),
}

impl Alert {
    /// The id of the question, if it is one.
    pub(crate) fn question(&self) -> Option<&str> {
        if let Self::Question(question) = self { Some(question.id()) } else { None }
    }
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Question(it) => {
                write!(f, "cell {} asks: {it}; answer with `cellgate approve {}`", it.asker(), it.id())
            }
            Self::Revoked { cell, by } => write!(f, "cell {cell} is revoked, by {}", printable(by)),
            // What the cell chose comes last, so that it cannot push the rest out of sight.
            Self::Sign { cell, alarm: Alarm { sign, program, host, port, revokes, .. } } => {
                let what = if *revokes { "is cut off for" } else { "shows" };
                write!(f, "cell {cell} {what} a sign of attack, {sign}: {}", sign.meaning())?;
                host.iter().try_for_each(|host| write!(f, "; {}", printable(host)))?;
                port.iter().try_for_each(|port| {
                    write!(f, "{}{port}", if host.is_some() { ":" } else { "; port " })
                })?;
                program.iter().try_for_each(|program| write!(f, " <- {}", printable(program)))
            }
        }
    }
}
