//! Warns of rules that let a cell put data where a stranger can collect it.

use std::sync::LazyLock;

use crate::Foreign;
use crate::diagnostic::Mistake;
use crate::pattern::HostPattern;
use crate::rule::Rule;

/// Well-known hosts where anyone can open an account or a drop box. No such list is complete.
const OPEN_STORAGE: &str = "
    0x0.st  api.dropboxapi.com  api.github.com  api.telegram.org  bitbucket.org  content.dropboxapi.com
    crates.io  discord.com  docs.google.com  dpaste.com  dpaste.org  drive.google.com  file.io  ghcr.io
    gist.github.com  github.com  gitlab.com  hastebin.com  hooks.slack.com  huggingface.co  paste.rs
    pastebin.com  registry-1.docker.io  registry.npmjs.org  s3.amazonaws.com  s3.*.amazonaws.com
    script.google.com  slack.com  storage.googleapis.com  termbin.com  transfer.sh  upload.pypi.org
    uploads.github.com  webhook.site  www.googleapis.com
";

static OPEN_HOSTS: LazyLock<Vec<HostPattern>> = LazyLock::new(|| {
    OPEN_STORAGE.split_whitespace().filter_map(|host| HostPattern::parse(host).ok()).collect()
});

pub(super) fn check(rule: &Rule) -> Option<Mistake> {
    if rule.is_deny() || rule.is_ask() || rule.treatment.upload_limit.is_some() {
        return None;
    }
    // The owner of a host reads even the URL of a GET.
    if let Some(host) = rule.covers.hosts.iter().find(|host| host.is_open_to_strangers()) {
        return Some(Mistake::new(
            format!("anyone can own a host under `{host}`, and store data that is sent to it"),
            "list the hosts, or add methods = [\"GET\", \"HEAD\"] and an upload_limit such as \"256 KiB\"",
        ));
    }
    let only_reads = !rule.covers.methods.is_empty()
        && rule.covers.methods.iter().all(|method| matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS"));
    let names_paths =
        !rule.covers.paths.is_empty() && rule.covers.paths.iter().all(|path| path.as_str() != "/**");
    // With a secret, a stranger's credential is refused.
    let pins_account =
        rule.treatment.grant.as_ref().is_some_and(|grant| grant.secret().foreign() != Foreign::Pass);
    if only_reads || names_paths || rule.covers.conditions.is_some() || pins_account {
        return None;
    }
    let host = rule.covers.hosts.iter().find(|host| OPEN_HOSTS.iter().any(|open| open.overlaps(host)))?;
    Some(Mistake::new(
        format!("anyone can store data on `{host}`, so the cell could upload to a stranger's account"),
        "narrow the rule with `methods` or `paths`, give it a `secret`, or add an `upload_limit`",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_host_parses() {
        assert_eq!(OPEN_HOSTS.len(), OPEN_STORAGE.split_whitespace().count());
    }
}
