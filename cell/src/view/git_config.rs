//! Reads git's settings: on each line a section, a key, or one after the other.

/// The section and key, in lower case, and the value, of each setting.
pub(super) fn entries(text: &str) -> impl Iterator<Item = (String, String, &str)> {
    let mut section = String::new();
    text.lines().map(str::trim).filter_map(move |mut line| {
        if let Some(header) = line.strip_prefix('[') {
            let (name, rest) = header.split_at(header.find([']', ' '])?);
            section = name.to_ascii_lowercase();
            line = rest.split_once(if rest.starts_with(']') { "]" } else { "\"]" })?.1;
        }
        let (key, value) = line.split_once('=')?;
        let value = match value.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split('"').next()?,
            None => value.split(['#', ';']).next()?.trim(),
        };
        (!value.is_empty()).then(|| (section.clone(), key.trim().to_ascii_lowercase(), value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_below_its_section_and_beside_it() {
        let text =
            "[Core]\n\thooksPath = a # note\n[core] worktree = \"b;\"\n[includeIf \"gitdir:[x]=\"] path=c";
        let found: Vec<_> =
            entries(text).map(|(section, key, value)| format!("{section}.{key}={value}")).collect();
        assert_eq!(found, ["core.hookspath=a", "core.worktree=b;", "includeif.path=c"]);
    }
}
