//! Tells a commit or a tag from anything else that a cell might want signed, such as a certificate for a push.

/// What the record says of it: `commit` and its tree, or `tag` and its name. `None` unless it is one of those.
pub(super) fn describe(object: &[u8]) -> Option<String> {
    let head = object.get(..memchr::memmem::find(object, b"\n\n")?)?;
    let mut lines = head.split(|&byte| byte == b'\n').peekable();
    let mut field = |name: &str| {
        let line = lines
            .next_if(|line| line.strip_prefix(name.as_bytes()).is_some_and(|it| it.starts_with(b" ")))?;
        Some(String::from_utf8_lossy(line.get(name.len() + 1..)?))
    };
    if object.contains(&0) {
        return None;
    }
    if let Some(tree) = field("tree") {
        let has_ids = is_id(&tree) && std::iter::from_fn(|| field("parent")).all(|parent| is_id(&parent));
        let has_people = is_person(&field("author")?) && is_person(&field("committer")?);
        return (has_ids && has_people).then(|| format!("commit of tree {tree}"));
    }
    let (target, kind, name) = (field("object")?, field("type")?, field("tag")?);
    let is_tag =
        is_id(&target) && ["commit", "tag", "tree", "blob"].contains(&&*kind) && is_person(&field("tagger")?);
    (is_tag && name.len() <= 1024).then(|| format!("tag {name} of {target}"))
}

fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `NAME <ADDRESS> SECONDS ZONE`
fn is_person(text: &str) -> bool {
    let parts = text.rsplit_once("> ").and_then(|(who, when)| Some((who, when.split_once(' ')?)));
    parts.is_some_and(|(who, (time, zone))| {
        who.contains('<') && time.parse::<i64>().is_ok() && zone.parse::<i16>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commits_and_tags_are_objects() {
        let (id, person) = ("a".repeat(40), "A B <a@b.test> 1700000000 -0500");
        let describe = |text: &str| describe(text.replace("ID", &id).replace("WHO", person).as_bytes());
        let commit = "tree ID\nparent ID\nparent ID\nauthor WHO\ncommitter WHO\nencoding latin1\n\nSubject\n";

        assert_eq!(describe(commit), Some(format!("commit of tree {id}")));
        assert_eq!(
            describe("object ID\ntype commit\ntag v1\ntagger WHO\n\n"),
            Some(format!("tag v1 of {id}"))
        );
        for other in [
            "",
            "I owe you a million.\n\n",
            "certificate version 0.1\npusher WHO\nnonce 1\n\nID ID refs/heads/main\n",
            &commit.replace("tree ID", "tree x"),
            &commit.replace("committer WHO\n", ""),
            &commit.replace("author WHO", "author me"),
            &commit.replace("Subject", "\0"),
            &format!("\n{commit}"),
            "object ID\ntype commit\ntag v1\n\n",
        ] {
            assert_eq!(describe(other), None, "{other}");
        }
    }
}
