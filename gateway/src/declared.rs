//! The file of `serve --cells`: cells that are to exist whenever the gateway runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{self, Path, PathBuf};

use cellgate_vault_adapter::{Supplied, credential_in};
use serde::Deserialize;

use crate::attachment::Attachment;
use crate::error::{GatewayError, Problem};
use crate::labels::Labels;
use crate::policy_source::PolicySource;
use crate::source::{Listen, Netns, Source};

const MAX_FILE: u64 = 8 << 20;
const MAX_SECRET: u64 = 64 << 10;
const MIN_TOKEN: usize = 16;

/// One declared cell.
#[derive(Clone)]
pub(crate) struct Declared {
    pub(crate) attachment: Attachment,
    secrets: BTreeMap<String, PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: Option<u32>,
    #[serde(default)]
    cell: BTreeMap<String, Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    policy: Option<PathBuf>,
    #[serde(default)]
    presets: Vec<String>,
    netns: Option<PathBuf>,
    interface: Option<String>,
    listen: Option<SocketAddr>,
    #[serde(default)]
    token: bool,
    token_file: Option<PathBuf>,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    secrets: BTreeMap<String, PathBuf>,
    log: Option<PathBuf>,
    #[serde(default)]
    search_domains: Vec<String>,
    max_connections: Option<NonZeroU32>,
}

impl Declared {
    /// Paths in the file start from its own folder.
    pub(crate) fn read(path: &Path) -> Result<Vec<Self>, GatewayError> {
        let read = || {
            let bytes = read_at_most(path, MAX_FILE).map_err(|cause| format!("cannot read it: {cause}"))?;
            let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8. Save it as UTF-8")?;
            let Document { version, cell } = toml::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| error.to_string().trim_end().to_owned())?;
            if let Some(version) = version.filter(|&version| version != 1) {
                return Err(format!("it has version {version}, and this cellgate reads version = 1"));
            }
            // As a write that failed leaves it. Taken at its word, it would end every declared cell.
            if version.is_none() && cell.is_empty() {
                return Err("it is empty. To declare no cell, write version = 1".to_owned());
            }
            let file = path::absolute(path).map_err(|cause| cause.to_string())?;
            let declare = |(name, table): (String, Table)| {
                table.declare(&name, &file).map_err(|why| format!("[cell.{}]: {why}", name.escape_debug()))
            };
            cell.into_iter().map(declare).collect::<Result<Vec<_>, String>>()
        };
        Ok(read().map_err(|why| Problem::Declaration { path: path.to_owned(), why })?)
    }

    /// It blocks.
    pub(crate) fn supplied(&self) -> Result<Supplied, GatewayError> {
        self.secrets.iter().map(|(name, file)| Ok((name.clone(), read_secret(file)?))).collect()
    }
}

impl Table {
    fn declare(self, name: &str, file: &Path) -> Result<Declared, String> {
        let beside = |path: PathBuf| file.parent().unwrap_or(file).join(path);
        let source = match (self.netns, self.interface, self.listen) {
            (None, None, Some(address)) => Source::Listen(match self.token_file {
                Some(file) => Listen::with_token(address, read_token(&beside(file))?),
                None => Listen::new(address, self.token),
            }),
            (_, _, None) if self.token || self.token_file.is_some() => {
                return Err("`token` and `token_file` go only with `listen`".to_owned());
            }
            (Some(path), None, None) => Source::Netns(Netns::at(&beside(path))),
            (None, Some(interface), None) => Source::Interface(interface),
            _ => return Err("give it one of `netns`, `interface` and `listen`".to_owned()),
        };
        let policy = PolicySource::new(self.policy.map(beside), self.presets);
        if policy.is_empty() {
            return Err("give it a `policy` file, or `presets`".to_owned());
        }
        let name = name.parse().map_err(|error: GatewayError| error.to_string())?;
        let mut attachment = Attachment::new(name, policy, source);
        (attachment.labels, attachment.log) = (self.labels, self.log.map(beside));
        (attachment.search_domains, attachment.is_declared) = (self.search_domains, true);
        attachment.max_connections = self.max_connections.map(NonZeroU32::get);
        let secrets = self.secrets.into_iter().map(|(name, path)| (name, beside(path))).collect();
        Ok(Declared { attachment, secrets })
    }
}

/// It goes into a proxy's URL as it is.
fn read_token(path: &Path) -> Result<String, String> {
    let token = read_secret(path).map_err(|error| error.to_string())?;
    if token.len() >= MIN_TOKEN
        && token.chars().all(|next| next.is_ascii_alphanumeric() || "-_".contains(next))
    {
        return Ok(token);
    }
    let fix = "Make one with `openssl rand -hex 16`";
    Err(format!("{} must hold {MIN_TOKEN} or more letters, digits, `-` or `_`. {fix}", path.display()))
}

/// The value to supply from a file, less what an editor added to it. `-` is standard input.
pub fn read_secret(path: &Path) -> Result<String, GatewayError> {
    let unusable = |why: &dyn std::fmt::Display| Problem::Declaration {
        path: path.to_owned(),
        why: format!("no secret can be read from it: {why}"),
    };
    let bytes = read_at_most(path, MAX_SECRET).map_err(|cause| unusable(&cause))?;
    Ok(credential_in(&bytes).map_err(|flaw| unusable(&flaw))?.to_owned())
}

fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let input: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if input.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    Ok(bytes)
}
