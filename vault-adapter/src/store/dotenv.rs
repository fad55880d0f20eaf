//! `dotenv:PATH#NAME`

use std::path::Path;

use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;
use tokio::io::AsyncReadExt;

use super::{Reach, Store, Stored};
use crate::error::Problem;
use crate::{BoxFuture, Flaw};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Its file is not private: the cell gets a copy with placeholders.
pub(super) struct Dotenv<'a> {
    pub(super) path: &'a Path,
    pub(super) name: &'a str,
    pub(super) reach: &'a Reach,
}

impl Store for Dotenv<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            let file = super::file::open(self.path, self.reach).await?;
            let mut bytes = Zeroizing::new(Vec::new());
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).await.map_err(Problem::Unreadable)?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(Problem::DotenvTooLarge);
            }
            variable(str::from_utf8(&bytes).map_err(|_| Flaw::NotText)?, self.name).map(Stored::from)
        })
    }
}

/// Why a `dotenv:` secret could not be read from this text, if it could not.
pub fn dotenv_obstacle(text: &str, name: &str) -> Option<String> {
    variable(text, name).err().map(|problem| problem.to_string())
}

/// The last assignment counts, as in a shell. No other line is parsed, so none can spoil this one.
fn variable(text: &str, name: &str) -> Result<SecretString, Problem> {
    let text = Zeroizing::new(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    let text = Zeroizing::new(text.replace('\r', "\n"));
    let starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
    let mut assignments = starts.filter_map(|start| {
        let line = text.get(start..)?.trim_start_matches([' ', '\t']);
        let line = line.strip_prefix("export ").map_or(line, str::trim_start);
        Some((line, line.strip_prefix(name)?.trim_start_matches([' ', '\t']).strip_prefix('=')?))
    });
    let (assignment, written) = assignments.next_back().ok_or(Problem::NoSuchVariable)?;
    let first_line = written.lines().next().unwrap_or_default().trim_start();
    let before_comment = first_line.split(" #").next().unwrap_or_default();
    if before_comment.contains('$') && !first_line.starts_with('\'') {
        return Err(Problem::DotenvExpansion);
    }
    // The parser's error quotes the line, so it is not passed on.
    let parsed = dotenvy::from_read_iter(assignment.as_bytes()).next().and_then(Result::ok);
    super::value(&Zeroizing::new(parsed.ok_or(Problem::DotenvSyntax)?.1))
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the value is what is tested")]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_variable_is_read_however_it_was_typed() {
        for text in [
            "KEY=s3cret",
            "\u{feff}KEY=s3cret\r\nPORT=1\r\n",
            "TITLE=it's my app\n  export KEY = \"s3cret\" # costs $5\n",
            "KEY=old\nKEY_ID=1\n#KEY=older\nKEY='s3cret'\n\n",
            "KEY=s3cret   \n",
            "# keys\rKEY=s3cret\rPORT=1\r",
        ] {
            assert_eq!(variable(text, "KEY").unwrap().expose_secret(), "s3cret", "{text:?}");
        }
        assert_eq!(variable("KEY=\"a\nb\"\nPORT=1", "KEY").unwrap().expose_secret(), "a\nb");
        assert_eq!(variable("KEY='a$b'", "KEY").unwrap().expose_secret(), "a$b");
    }

    #[test]
    fn what_readers_disagree_on_is_refused() {
        assert!(matches!(variable("KEY=a$b", "KEY"), Err(Problem::DotenvExpansion)));
        assert!(matches!(variable("KEY=two words", "KEY"), Err(Problem::DotenvSyntax)));
        assert!(matches!(variable("KEY=\"open\n", "KEY"), Err(Problem::DotenvSyntax)));
        assert!(matches!(variable("KEY_ID=1", "KEY"), Err(Problem::NoSuchVariable)));
        assert!(matches!(variable("KEY=\nPORT=1", "KEY"), Err(Problem::Flawed(Flaw::Empty))));
        assert!(matches!(variable("KEY=“a”", "KEY"), Err(Problem::Flawed(Flaw::Quoted))));
        assert!(matches!(variable("KEY='a '", "KEY"), Err(Problem::Flawed(Flaw::Spaced))));
    }
}
