//! Which repository a request of git's smart HTTP or of LFS is for, and whether it reads or writes.

use super::{Body, Extent, Read};
use crate::condition::{Flaw, Part, members};
use crate::pattern::readings::readings;
use crate::{Operation, Request, Verb};

#[derive(Clone, Copy, Eq, PartialEq)]
enum Endpoint {
    Reads,
    Writes,
    ReceivePack,
    /// Its body says which.
    LfsBatch,
}

/// Whether an origin could take this request for a git push.
pub fn is_push(request: Request<'_>) -> bool {
    extent(request) == Extent::Commands
}

pub(super) fn extent(request: Request<'_>) -> Extent {
    match endpoint(request) {
        Ok(Some((Endpoint::ReceivePack, _))) => Extent::Commands,
        Ok(Some((Endpoint::LfsBatch, _))) => Extent::Whole,
        _ => Extent::Nothing,
    }
}

pub(super) fn read(request: Request<'_>, body: &Body<'_>) -> Result<Option<Read>, Flaw> {
    let Some((endpoint, repositories)) = endpoint(request)? else { return Ok(None) };
    let (verb, changes) = match (endpoint, body) {
        // git probes with an empty push before a large one.
        (Endpoint::Reads, _) | (Endpoint::ReceivePack, Body::Commands([]) | Body::Whole([])) => {
            (Verb::Fetch, &[][..])
        }
        (Endpoint::Writes, _) => (Verb::Write, &[][..]),
        (Endpoint::ReceivePack, Body::Commands(changes)) => (Verb::Write, *changes),
        (Endpoint::LfsBatch, Body::Whole(bytes)) => {
            let text = str::from_utf8(bytes).map_err(|_| Flaw::ambiguous("The body is not UTF-8"))?;
            let reads = members(text)?.text("operation")?.as_deref() == Some("download");
            (if reads { Verb::Fetch } else { Verb::Write }, &[][..])
        }
        (_, Body::Unreadable(flaw)) => return Err(flaw.clone()),
        _ => return Err(Flaw::ambiguous("The body is not what git sends to this path")),
    };
    let operations = repositories.into_iter().map(|name| Operation::new(verb, name));
    Ok(Some(Read { operations: operations.chain(changes.iter().cloned()).collect(), values: Vec::new() }))
}

/// From the path, and the `named` operations that stand in for the body.
pub(super) fn read_names(request: Request<'_>, named: &[Operation]) -> Part<Option<Vec<Operation>>> {
    if named.iter().any(|it| matches!(it.verb, Verb::Fetch | Verb::Write)) {
        return Some(Ok(Some(named.to_vec())));
    }
    let is_known = !named.is_empty() || extent(request) == Extent::Nothing;
    is_known.then(|| Ok(read(request, &Body::Commands(named))?.map(|read| read.operations)))
}

/// The endpoint, and the repository in each reading of the path.
fn endpoint(Request { method, path, .. }: Request<'_>) -> Result<Option<(Endpoint, Vec<String>)>, Flaw> {
    let unclear = || Flaw::ambiguous("The origin could read this path in several ways, as git's or not");
    let paths = readings(path).ok_or_else(unclear)?;
    let mut found = paths.iter().map(|path| split(method, &String::from_utf8_lossy(&path.bytes)));
    let Some((endpoint, repository)) = found.next().transpose()?.flatten() else {
        return if found.all(|other| other == Ok(None)) { Ok(None) } else { Err(unclear()) };
    };
    let mut repositories = vec![repository];
    for other in found {
        repositories.push(other?.filter(|(other, _)| *other == endpoint).ok_or_else(unclear)?.1);
    }
    repositories.dedup();
    Ok(Some((endpoint, repositories)))
}

fn split(method: &str, path: &str) -> Result<Option<(Endpoint, String)>, Flaw> {
    let exact = split_exactly(method, path);
    let loose = split_exactly(&method.to_ascii_uppercase(), path.to_ascii_lowercase().trim_end_matches('/'));
    if exact.as_ref().map(|it| it.0) != loose.map(|it| it.0) {
        return Err(Flaw::ambiguous(
            "This is spelled nearly as a request of git's, which the origin may take it for",
        ));
    }
    Ok(exact)
}

fn split_exactly(method: &str, path: &str) -> Option<(Endpoint, String)> {
    const SMART: [(&str, &str, Endpoint); 4] = [
        ("GET", "/info/refs", Endpoint::Reads),
        ("POST", "/git-upload-pack", Endpoint::Reads),
        ("POST", "/git-upload-archive", Endpoint::Reads),
        ("POST", "/git-receive-pack", Endpoint::ReceivePack),
    ];
    let smart = SMART
        .iter()
        .find_map(|(known, end, it)| Some((*it, path.strip_suffix(end).filter(|_| method == *known)?)));
    let (endpoint, repository) = smart.or_else(|| {
        let (repository, rest) = path.split_once("/info/lfs/").or_else(|| path.split_once("/gitlab-lfs/"))?;
        let endpoint = match (method, rest.split('/').next()?) {
            ("POST", _) if rest == "objects/batch" => Endpoint::LfsBatch,
            ("GET" | "HEAD", "objects" | "locks") => Endpoint::Reads,
            ("PUT", "objects") | ("POST", "locks" | "verify") => Endpoint::Writes,
            _ => return None,
        };
        Some((endpoint, repository))
    })?;
    let repository = repository.trim_matches('/');
    let (stem, end) =
        repository.split_at_checked(repository.len().saturating_sub(4)).unwrap_or((repository, ""));
    let name = if end.eq_ignore_ascii_case(".git") { stem.trim_end_matches('/') } else { repository };
    Some((endpoint, name.to_owned()))
}
