//! Reads one path, whichever engine is mounted there.

use std::time::Duration;

use http::StatusCode;
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::api::Api;
use crate::error::Problem;
use crate::expiry::time_until;
use crate::slot::RESERVED;

pub(super) type Fields = Map<String, Value>;

#[derive(Deserialize)]
pub(super) struct Answer {
    pub(super) data: Fields,
    /// Empty unless the secret was made for this read.
    #[serde(default)]
    pub(super) lease_id: String,
    #[serde(default)]
    lease_duration: u32,
    #[serde(default)]
    pub(super) renewable: bool,
    /// How long the fields are good, if there is an end to that.
    #[serde(skip)]
    pub(super) life: Option<Duration>,
    /// A caching proxy gave out a lease that it had taken for another client.
    #[serde(skip)]
    pub(super) is_shared: bool,
}

pub(super) async fn read(api: &Api, path: &str) -> Result<Answer, Problem> {
    // Open to any token with some right in the mount; `vault kv get` asks the same.
    let mount = match get(api, &format!("sys/internal/ui/mounts/{path}")).await {
        Err(Problem::NoSuchSecret) => Value::Null,
        other => other?.data.into(),
    };
    let text = |pointer| mount.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    if text("/options/version") != "2" {
        let mut answer = get(api, path).await?;
        // A static role has no lease, and says when its password is next changed.
        let is_static_role = answer.data.contains_key("last_vault_rotation");
        let rotation = answer.data.get("ttl").and_then(Value::as_u64).filter(|_| is_static_role);
        answer.life = answer.life.or(rotation.map(|seconds| Duration::from_secs(seconds.max(1))));
        return Ok(answer);
    }
    let namespace = api.namespace.as_deref().unwrap_or_default();
    let (mount, within) = split(path, text("/path"), namespace).ok_or(Problem::NoSuchSecret)?;
    let mut answer = match get(api, &format!("{mount}data/{within}")).await {
        Err(Problem::NoSuchSecret) if within.starts_with("data/") => return Err(Problem::NoSuchDataPath),
        other => other?,
    };
    let deletion =
        answer.data.get("metadata").and_then(|about| time_until(about.get("deletion_time")?.as_str()?));
    let Some(Value::Object(data)) = answer.data.remove("data") else { return Err(Problem::NoSuchSecret) };
    // A time that has passed by this machine's clock has not by Vault's, which gave the value.
    let life = answer.life.or(deletion.filter(|left| !left.is_zero()));
    Ok(Answer { data, life, ..answer })
}

/// `path` up to the end of its mount, and the rest. Vault names a mount in a child namespace from the root,
/// while `path` starts at the client's namespace or the token's.
fn split<'a>(path: &'a str, mount: &str, namespace: &str) -> Option<(&'a str, &'a str)> {
    let starts = |text: &str| -> Vec<usize> {
        let after_slashes = text.match_indices('/').map(|(at, _)| at + 1);
        [0].into_iter().chain(after_slashes).filter(|&at| at < text.len()).collect()
    };
    let relative = mount.strip_prefix(&format!("{}/", namespace.trim_matches('/')));
    let tails = relative.into_iter().chain(starts(mount).into_iter().filter_map(|at| mount.get(at..)));
    let at_start = tails.filter(|tail| !tail.is_empty()).find(|tail| path.starts_with(tail)).map(str::len);
    let further_on = || {
        let start =
            starts(path).into_iter().find(|&at| path.get(at..).is_some_and(|it| it.starts_with(mount)));
        start.map(|start| start + mount.len())
    };
    path.split_at_checked(at_start.or_else(further_on)?)
}

async fn get(api: &Api, path: &str) -> Result<Answer, Problem> {
    let segments: Vec<_> =
        path.split('/').map(|part| utf8_percent_encode(part, RESERVED).to_string()).collect();
    let reply = api.call(&segments.join("/"), None).await?;
    match reply.status {
        StatusCode::OK => {
            let answer: Answer = reply.json()?;
            let life = (answer.lease_duration > 0).then(|| Duration::from_secs(answer.lease_duration.into()));
            let is_shared = reply.headers.get("x-cache").is_some_and(|cache| cache == "HIT");
            Ok(Answer { life, is_shared, ..answer })
        }
        StatusCode::NOT_FOUND => Err(Problem::NoSuchSecret),
        _ => {
            Err(reply
                .refusal("check that the mount exists, and that the token is valid and may read the path"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn the_mount_is_found_whichever_namespaces_its_name_has() {
        for (path, mount, namespace, expected) in [
            ("kv/a/kv/b", "kv/", "", "kv/"),
            ("team/kv/a/kv/b", "team/kv/", "", "team/kv/"),
            ("team/kv/a/kv/b", "admin/team/kv/", "admin", "team/kv/"),
            ("team/kv/a/kv/b", "org/admin/team/kv/", "", "team/kv/"),
            ("team/kv/a/kv/b", "kv/", "", "team/kv/"),
            ("a/a/kv/b", "a/a/", "/a/", "a/"),
        ] {
            assert_eq!(split(path, mount, namespace), Some((expected, "a/kv/b")), "{mount}");
        }
        assert_eq!(split("my-kv/a", "kv/", ""), None);
    }
}
