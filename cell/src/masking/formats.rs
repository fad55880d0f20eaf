//! Which files usually hold credentials, and how they write them.

use std::ffi::OsStr;
use std::path::Path;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Format {
    /// `NAME=value`. A value that looks random is masked under any name.
    Dotenv,
    /// Names and values in INI, JSON, YAML, TOML or XML.
    Settings,
    /// As `Settings`, but a login is removed, because git would send its filler.
    GitSettings,
    Netrc,
    Pgpass,
    /// Any file, in which only a private key in PEM is masked.
    Key,
    /// The whole file is one credential.
    Secret,
    /// A file that is meant to be read, in which only the policy's own secrets are masked.
    Public,
}

impl Format {
    /// By its name, and that of its folder. `None` for most files.
    pub(crate) fn of(folder: &Path, name: &OsStr) -> Option<Self> {
        let folder = folder.file_name().and_then(OsStr::to_str).unwrap_or_default();
        let name = original_name(name.to_str()?);
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        Some(match (folder, name) {
            _ if is_dotenv(name, extension) => {
                if is_template(name) {
                    Self::Public
                } else {
                    Self::Dotenv
                }
            }
            (_, ".netrc" | "_netrc" | ".authinfo") => Self::Netrc,
            (_, ".pgpass" | "pgpass.conf") => Self::Pgpass,
            (_, ".gitconfig" | ".gitmodules" | ".lfsconfig") | ("git", "config") => Self::GitSettings,
            (_, ".vault-token" | "master.key" | "credentials.db" | "access_tokens.db")
            | ("huggingface", "token" | "stored_tokens")
            | ("private-keys-v1.d", _) => Self::Secret,
            (
                _,
                ".npmrc"
                | "npmrc"
                | ".yarnrc"
                | ".yarnrc.yml"
                | "bunfig.toml"
                | ".bunfig.toml"
                | ".pypirc"
                | "pip.conf"
                | "pip.ini"
                | "uv.toml"
                | ".condarc"
                | "auth.toml"
                | "gradle.properties"
                | "NuGet.Config"
                | "nuget.config"
                | ".git-credentials"
                | ".my.cnf"
                | ".pg_service.conf"
                | ".s3cfg"
                | ".boto"
                | "rclone.conf"
                | ".databrickscfg"
                | ".sentryclirc"
                | ".terraformrc"
                | "credentials.tfrc.json"
                | "terraform.tfvars"
                | ".dockercfg"
                | "kubeconfig"
                | "credentials"
                | "credentials.toml"
                | "credentials.json"
                | ".credentials.json"
                | "auth.json"
                | "secrets.toml"
                | "application_default_credentials.json"
                | "adc.json"
                | "oauth_creds.json"
                | "accessTokens.json"
                | "msal_token_cache.json"
                | "service_principal_entries.json"
                | ".claude.json"
                | ".mcp.json"
                | "mcp.json"
                | "mcp_config.json"
                | "mcp-oauth-tokens.json"
                | "opencode.json"
                | "opencode.jsonc"
                | ".aider.conf.yml",
            )
            | (".aws" | ".kube" | ".bundle" | ".oci", "config")
            | (".docker" | ".continue", "config.json")
            | (".cargo" | ".codex", "config.toml")
            | (".claude" | ".gemini" | ".vscode", "settings.json" | "settings.local.json")
            | (".m2", "settings.xml")
            | ("gh", "hosts.yml")
            | ("glab-cli" | ".fly", "config.yml")
            | ("doctl" | ".continue", "config.yaml")
            | ("github-copilot", "hosts.json" | "apps.json") => Self::Settings,
            _ if extension == "json" && is_cloud_sign_in(name) => Self::Settings,
            _ if matches!(extension, "p12" | "pfx" | "ppk") => Self::Secret,
            _ if folder == ".ssh" || is_key(name, extension) => Self::Key,
            _ => return None,
        })
    }

    pub(crate) fn is_for_credentials(self) -> bool {
        !matches!(self, Self::Key | Self::Public)
    }
}

/// What an editor's or a person's backup is a copy of.
fn original_name(name: &str) -> &str {
    let name = name.trim_matches(['#', '~']);
    match name.rsplit_once('.') {
        Some((original, "bak" | "backup" | "old" | "orig" | "save" | "swp" | "swo")) => original,
        _ => name,
    }
}

fn is_dotenv(name: &str, extension: &str) -> bool {
    let is_source = matches!(extension, "js" | "mjs" | "cjs" | "ts" | "py" | "md");
    let has_suffix = name.strip_prefix(".env").is_some_and(|rest| rest.starts_with(['.', '-', '_']));
    extension == "env"
        || (has_suffix && !is_source)
        || matches!(name, ".envrc" | ".flaskenv" | ".dev.vars" | ".secrets")
}

fn is_template(name: &str) -> bool {
    name.split(['.', '-', '_'])
        .any(|part| matches!(part, "example" | "sample" | "template" | "dist" | "tmpl"))
}

/// Google's downloaded keys, and AWS's cached sessions, which are named by a SHA-1.
fn is_cloud_sign_in(name: &str) -> bool {
    let is_hash = name.len() == 45 && name.bytes().take(40).all(|byte| byte.is_ascii_hexdigit());
    let stems =
        ["service-account", "service_account", "serviceAccount", "client_secret", "firebase-adminsdk"];
    is_hash || stems.iter().any(|stem| name.contains(stem))
}

fn is_key(name: &str, extension: &str) -> bool {
    let ending = name.rsplit(['_', '-']).next().filter(|_| extension.is_empty());
    matches!(extension, "pem" | "key" | "p8" | "asc")
        || matches!(ending, Some("rsa" | "dsa" | "ecdsa" | "ed25519" | "sk" | "key"))
}
