//! Masks what is copied into a cell's home from outside the shared folders.

use std::path::Path;

use serde_json::Value;

use super::{Format, Masker, WithPlaceholders, filler, names};

/// Tables in which any value may be a credential, whatever its name: those that a server is started or called with.
const OPEN_TABLES: [&str; 4] = ["env", "environment", "headers", "http_headers"];
/// In those, a shorter value is a credential only if its name says so.
const SHORTEST_UNNAMED: usize = 12;

/// Replaces the credentials in copies of the owner's files.
pub struct CopyMasker(Masker);

impl CopyMasker {
    /// As for a [`Declaration`](crate::Declaration).
    pub fn new(with_placeholders: Option<WithPlaceholders>, placeholders: Vec<String>) -> Self {
        Self(Masker::new(with_placeholders, placeholders))
    }

    /// The content of the file at `path`, unless there is nothing to mask.
    pub fn file(&self, path: &Path, text: &[u8]) -> Option<Vec<u8>> {
        let by_name = path.parent().zip(path.file_name()).and_then(|(folder, name)| Format::of(folder, name));
        let is_settings = path.extension().is_some_and(|it| it == "json" || it == "toml")
            && [&b"mcpServers"[..], b"mcp_servers"]
                .iter()
                .any(|key| bstr::ByteSlice::contains_str(text, key));
        self.0.mask(by_name.or(is_settings.then_some(Format::Dotenv)).unwrap_or(Format::Key), text)
    }

    /// Masks each text in a settings file. Gives the names of those that now work nowhere.
    pub fn settings(&self, tree: &mut Value) -> Vec<String> {
        let mut spoiled = Vec::new();
        self.visit("", tree, false, &mut spoiled);
        spoiled
    }

    fn visit(&self, name: &str, value: &mut Value, is_open: bool, spoiled: &mut Vec<String>) {
        match value {
            Value::Object(table) => {
                for (key, value) in table {
                    self.visit(key, value, OPEN_TABLES.contains(&name), spoiled);
                }
            }
            Value::Array(items) => {
                // In a command line, an option names what follows it.
                let mut option = String::new();
                for item in items {
                    let next =
                        item.as_str().and_then(|it| it.strip_prefix("--")).filter(|it| !it.contains('='));
                    let next = next.unwrap_or_default().to_owned();
                    self.visit(if next.is_empty() { &option } else { "" }, item, false, spoiled);
                    option = next;
                }
            }
            Value::String(text) => {
                let masked = self.text(name, text, is_open);
                if masked != *text && !self.ends_in_placeholder(&masked) && !name.is_empty() {
                    spoiled.push(name.to_owned());
                }
                *text = masked;
            }
            _ => {}
        }
    }

    fn text(&self, name: &str, text: &str, is_open: bool) -> String {
        let lossy = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        if let Some(declared) =
            self.0.declared(text.as_bytes()).map(lossy).filter(|it| self.ends_in_placeholder(it))
        {
            return self.0.mask(Format::Settings, declared.as_bytes()).map_or(declared, lossy);
        }
        let last_word = text.rsplit(' ').next().unwrap_or(text);
        if self.ends_in_placeholder(text) || (is_open && names::is_reference(last_word.as_bytes())) {
            return self.0.mask(Format::Settings, text.as_bytes()).map_or(text.to_owned(), lossy);
        }
        let is_credential = names::is_credential(name.as_bytes(), text.as_bytes())
            || (name.is_empty() && names::looks_random(b"", text.as_bytes()))
            || (is_open && may_be_credential(name, text));
        if is_credential {
            return lossy(filler(text.as_bytes()));
        }
        self.0.mask(Format::Settings, text.as_bytes()).map_or(text.to_owned(), lossy)
    }

    fn ends_in_placeholder(&self, text: &str) -> bool {
        self.0.is_placeholder(text.rsplit([' ', '=']).next().unwrap_or(text).as_bytes())
    }
}

/// Long, and not a path, an address, a list, or what its name calls something else.
fn may_be_credential(name: &str, text: &str) -> bool {
    let is_plain = text.starts_with(['/', '~', '.', '-']) || text.contains("://") || text.contains(',');
    text.len() >= SHORTEST_UNNAMED && !is_plain && !names::describes(name.as_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_servers_credentials_are_masked_under_any_name_and_the_rest_is_left() {
        let plain = json!({
            "command": "npx",
            "args": ["-y", "@acme/server", "--port", "8080", "--token"],
            "env": {"ANTHROPIC_MODEL": "claude-sonnet-4-5", "ROOT": "/srv/data/files", "TOKEN": "${TOKEN}", "DEBUG": "1"},
            "headers": {"Authorization": "Bearer the-placeholder", "X-Other": "Bearer ${TOKEN}"},
            "maxTokens": 123456789,
            "permissions": {"allow": ["Bash(git commit:*)"]},
        });
        let secret = json!({
            "args": ["--api-key", "s3cret", "--token=s3cret", "postgres://app:s3cret@db/app", "Authorization: Bearer s3cret"],
            "env": {"TRACKER": "s3cret-of-no-known-shape", "DB_PASSWORD": "s3cret"},
            "headers": {"Authorization": "Bearer s3cret", "X-Team": "s3cret-of-no-known-shape"},
            "url": "https://mcp.test/sse?api_key=s3cret",
        });
        let mut tree = json!({"a": plain, "b": secret});

        let spoiled = CopyMasker::new(None, vec!["the-placeholder".into()]).settings(&mut tree);

        assert_eq!(tree["a"], plain);
        assert!(!tree.to_string().contains("s3cret"), "{tree}");
        assert_eq!(spoiled, ["api-key", "DB_PASSWORD", "TRACKER", "Authorization", "X-Team", "url"]);
    }
}
