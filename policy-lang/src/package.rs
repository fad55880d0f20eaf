//! A package that `programs` names by its registry: `npm:@scope/name@1.2.3` or `pypi:name==1.2.3`.

use crate::diagnostic::Mistake;

/// Where a package is published.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Registry {
    /// Run by `npx`.
    Npm,
    /// Run by `uvx`.
    Pypi,
}

/// Its name and version have only characters that are plain to a shell, and cannot be an option or a path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Package<'a> {
    /// Where it is published.
    pub registry: Registry,
    /// With its scope, or its extras.
    pub name: &'a str,
    /// A version or a tag.
    pub version: Option<&'a str>,
}

impl<'a> Package<'a> {
    /// `None` if `text` names no registry.
    pub(crate) fn parse(text: &'a str) -> Option<Result<Self, Mistake>> {
        let (registry, rest) = match text.split_once(':')? {
            ("npm", rest) => (Registry::Npm, rest),
            ("pypi", rest) => (Registry::Pypi, rest),
            _ => return None,
        };
        let pinned = rest.split_once("==").filter(|_| registry == Registry::Pypi);
        let (name, version) =
            match pinned.or_else(|| rest.rsplit_once('@').filter(|(name, _)| !name.is_empty())) {
                Some((name, version)) => (name, Some(version).filter(|version| *version != "latest")),
                None => (rest, None),
            };
        let is_name = match (registry, name.strip_prefix('@'), name.strip_suffix(']')) {
            (Registry::Npm, Some(scoped), _) => {
                scoped.split_once('/').is_some_and(|(scope, name)| is_word(scope) && is_word(name))
            }
            (Registry::Pypi, _, Some(extended)) => extended
                .split_once('[')
                .is_some_and(|(name, extras)| is_word(name) && extras.split(',').all(is_word)),
            _ => is_word(name),
        };
        let is_valid = is_name && version.is_none_or(|version| version.split('+').all(is_word));
        Some(is_valid.then_some(Self { registry, name, version }).ok_or_else(|| {
            Mistake::new(
                format!("program `{text}` is not one package of a registry"),
                "write a name, and a version if you like: \"npm:@scope/name@1.2.3\" or \"pypi:name==1.2.3\"",
            )
        }))
    }
}

/// An installer would take a name with one of these endings for a file.
fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        && ![".tgz", ".tar", ".gz", ".whl", ".zip"]
            .iter()
            .any(|ending| text.to_ascii_lowercase().ends_with(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_and_a_version_are_taken() {
        let parts = |text| Package::parse(text).unwrap().ok().map(|it| (it.name, it.version));
        assert_eq!(parts("npm:@scope/name"), Some(("@scope/name", None)));
        assert_eq!(parts("npm:@scope/name@1.2.3-rc.1"), Some(("@scope/name", Some("1.2.3-rc.1"))));
        assert_eq!(parts("npm:name@latest"), Some(("name", None)));
        assert_eq!(parts("pypi:name[cli,all]==1.2"), Some(("name[cli,all]", Some("1.2"))));
        assert_eq!(parts("pypi:name@1.2"), Some(("name", Some("1.2"))));
        for text in [
            "npm:",
            "npm:-g",
            "npm:..",
            "npm:owner/repository",
            "npm:a@file:b",
            "npm:a.tgz",
            "npm:a@",
            "pypi:a b",
            "pypi:a>=1",
            "pypi:a'",
        ] {
            assert_eq!(parts(text), None, "{text}");
        }
        assert!(Package::parse("curl").is_none());
    }
}
