//! The protocols other than HTTP in which cellgate logs in for a cell.

use std::fmt;

use super::literal;
use crate::diagnostic::Mistake;

/// Longer than any of these servers allows.
const MAX_USER: usize = 256;

/// A protocol that has one login for each connection. Displays as its key in `inject`.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum LoginProtocol {
    /// PostgreSQL, with a password.
    Postgres,
    /// MySQL and MariaDB, with a password.
    MySql,
    /// Redis and Valkey, with a password.
    Redis,
    /// SSH, with a key.
    Ssh,
}

impl LoginProtocol {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Postgres, Self::MySql, Self::Redis, Self::Ssh];

    /// Its key in `inject`, which is also the scheme of its URLs.
    pub fn key(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::MySql => "mysql",
            Self::Redis => "redis",
            Self::Ssh => "ssh",
        }
    }

    /// What people call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "PostgreSQL",
            Self::MySql => "MySQL",
            Self::Redis => "Redis",
            Self::Ssh => "SSH",
        }
    }

    /// The port of a rule that lists none.
    pub fn usual_port(self) -> u16 {
        match self {
            Self::Postgres => 5432,
            Self::MySql => 3306,
            Self::Redis => 6379,
            Self::Ssh => 22,
        }
    }

    /// The protocol of a URL with this scheme. A driver's name may follow a `+`, as SQLAlchemy writes it.
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        match scheme.split('+').next()?.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => Some(Self::Postgres),
            "mysql" | "mysql2" | "mariadb" => Some(Self::MySql),
            "redis" | "rediss" | "valkey" | "valkeys" => Some(Self::Redis),
            "ssh" => Some(Self::Ssh),
            _ => None,
        }
    }

    pub(super) fn user(self, text: &str) -> Result<String, Mistake> {
        literal::check(text, "spell the user's name out")?;
        if text.is_empty() || text.len() > MAX_USER || text.contains(char::is_control) || text.trim() != text
        {
            let example = match self {
                Self::Redis => r#"{ redis = "default" } if the server has only a password"#.to_owned(),
                _ => format!(r#"{{ {self} = "app" }}"#),
            };
            return Err(Mistake::new("this is not a user's name", format!("name the user, as in {example}")));
        }
        Ok(text.to_owned())
    }
}

impl fmt::Display for LoginProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.key())
    }
}
