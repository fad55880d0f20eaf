//! Tells git's commands from all others. The origin gives a command to a shell, so only what no shell can read
//! in two ways counts as git's.

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Service {
    Fetch,
    /// The refs follow on the channel.
    Push,
    LfsUpload,
}

/// The service, and the repository as rules name it.
pub(super) fn git_service(command: &[u8]) -> Option<(Service, &str)> {
    let command = str::from_utf8(command).ok()?;
    let (program, arguments) =
        command.strip_prefix("git-").or(command.strip_prefix("git "))?.split_once(' ')?;
    let (service, path) = match (program, arguments.rsplit_once(' ')) {
        ("upload-pack" | "upload-archive", _) => (Service::Fetch, arguments),
        ("receive-pack", _) => (Service::Push, arguments),
        ("lfs-authenticate" | "lfs-transfer", Some((path, "download"))) => (Service::Fetch, path),
        ("lfs-authenticate" | "lfs-transfer", Some((path, "upload"))) => (Service::LfsUpload, path),
        _ => return None,
    };
    Some((service, repository(path)?))
}

fn repository(word: &str) -> Option<&str> {
    let quoted = word.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    let is_literal =
        |it: char| it.is_alphanumeric() || "/._-~+@=,:".contains(it) || (it == ' ' && quoted.is_some());
    let path = quoted.unwrap_or(word);
    if !path.chars().all(is_literal) || path.starts_with('-') {
        return None;
    }
    let path = path.strip_prefix('/').unwrap_or(path).trim_end_matches('/');
    // git also finds `a` by the names `a/.git` and `a.git/.git`.
    let path = path.strip_suffix("/.git").unwrap_or(path);
    let path = path.strip_suffix(".git").unwrap_or(path);
    let is_plain = |part: &str| !["", ".", "..", ".git"].contains(&part) && part.trim() == part;
    path.split('/').all(is_plain).then_some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_gits_only_if_it_has_one_reading() {
        for (command, expected) in [
            ("git-upload-pack 'acme/widgets.git'", (Service::Fetch, "acme/widgets")),
            ("git upload-archive '/srv/git/my widgets/'", (Service::Fetch, "srv/git/my widgets")),
            ("git-receive-pack '~me/widgets/.git'", (Service::Push, "~me/widgets")),
            ("git-lfs-authenticate acme/widgets.git download", (Service::Fetch, "acme/widgets")),
            ("git-lfs-transfer 'acme/widgets' upload", (Service::LfsUpload, "acme/widgets")),
        ] {
            assert_eq!(git_service(command.as_bytes()), Some(expected), "{command}");
        }
        for command in [
            "git-upload-pack 'a'; sh",
            "git-upload-pack 'a' 'b'",
            "git-upload-pack 'a'\nsh",
            "git-upload-pack a b",
            "git-upload-pack a/$(sh)",
            "git-upload-pack a/*",
            "git-upload-pack 'a/../b'",
            "git-upload-pack 'a//b'",
            "git-upload-pack 'a/%2e%2e/b'",
            "git-upload-pack 'a/b '",
            "git-upload-pack '--help'",
            "git-upload-pack ''",
            "git-lfs-transfer a delete",
            "git-shell a",
            "A=b git-upload-pack a",
        ] {
            assert_eq!(git_service(command.as_bytes()), None, "{command}");
        }
    }
}
