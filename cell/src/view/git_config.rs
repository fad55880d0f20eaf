//! Reads git's settings, as git itself writes them: a section or a key on each line.

/// The section and key, in lower case, and the value, of each setting.
pub(super) fn entries(text: &str) -> impl Iterator<Item = (String, String, &str)> {
    let mut section = String::new();
    text.lines().map(str::trim).filter_map(move |line| {
        if let Some(header) = line.strip_prefix('[') {
            section = header.split([']', ' ']).next()?.to_ascii_lowercase();
            return None;
        }
        let (key, value) = line.split_once('=')?;
        let value = match value.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split('"').next()?,
            None => value.split(['#', ';']).next()?.trim(),
        };
        (!value.is_empty()).then(|| (section.clone(), key.trim().to_ascii_lowercase(), value))
    })
}
