//! The command's environment: built from a short list, never inherited.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::masking::Masker;
use crate::view::{DEFAULT_PATH, Layout};
use crate::{Declaration, git, tool_settings};

/// `gh` would otherwise report now and then to a host of its own, and the owner would be shown a denial.
const DEFAULTS: [(&str, &str); 2] = [("PATH", DEFAULT_PATH), ("GH_TELEMETRY", "0")];

/// How text should look, which installed tools to use, and that they should not report their use.
const PASSED_IN: &[&str] = &[
    "COLORTERM",
    "DO_NOT_TRACK",
    "JAVA_HOME",
    "LANG",
    "LANGUAGE",
    "NO_COLOR",
    "PATH",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "SHELL",
    "TERM",
    "TZ",
    "VIRTUAL_ENV",
];

/// Exact names: ssh forwards any `LC_*` variable, so people put all sorts of things in others.
const LOCALE_CATEGORIES: &[&str] = &["ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME"];

pub(crate) struct Environment {
    pub(crate) variables: Vec<(OsString, OsString)>,
    /// The owner's variables that hold a placeholder in place of a secret.
    pub(crate) masked: Vec<String>,
}

pub(crate) fn build(declaration: &Declaration, layout: &Layout, user: &str, masker: &Masker) -> Environment {
    let mut variables =
        BTreeMap::from(DEFAULTS.map(|(name, value)| (name.to_owned(), OsString::from(value))));
    variables.extend(tool_settings::variables(layout, masker, &declaration.withheld_variables));
    let names = (PASSED_IN.iter().chain(git::PASSED_VARIABLES))
        .map(|&name| name.to_owned())
        .chain(LOCALE_CATEGORIES.iter().map(|category| format!("LC_{category}")))
        .chain(declaration.policy.cell().env().iter().cloned())
        .filter(|name| !declaration.withheld_variables.contains(name));
    let passed = names.filter_map(|name| env::var_os(&name).map(|value| (name, value)));
    let set = declaration.policy.cell().set().iter().map(|(name, value)| (name.clone(), value.into()));
    let mut masked = Vec::new();
    for (name, value) in passed.chain(set) {
        let with_placeholders = masker.declared(value.as_bytes()).map(OsString::from_vec);
        masked.extend(with_placeholders.is_some().then(|| name.clone()));
        variables.insert(name, with_placeholders.unwrap_or(value));
    }
    variables.extend([
        ("HOME".into(), layout.home().into()),
        ("PWD".into(), layout.start().into()),
        ("USER".into(), user.into()),
        ("LOGNAME".into(), user.into()),
    ]);
    variables.extend(declaration.variables.iter().map(|(name, value)| (name.clone(), value.into())));
    Environment {
        variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        masked,
    }
}
