//! The command's environment: built from a short list, never inherited.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use crate::Declaration;
use crate::view::Layout;

pub(crate) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How text should look, and which installed tools to use.
const PASSED_IN: &[&str] = &[
    "COLORTERM",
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

pub(crate) fn build(declaration: &Declaration, layout: &Layout, user: &str) -> Vec<(OsString, OsString)> {
    let mut variables = BTreeMap::from([("PATH".to_owned(), OsString::from(DEFAULT_PATH))]);
    let names = PASSED_IN
        .iter()
        .map(|&name| name.to_owned())
        .chain(LOCALE_CATEGORIES.iter().map(|category| format!("LC_{category}")))
        .chain(declaration.policy.cell().env().iter().cloned())
        .filter(|name| !declaration.withheld_variables.contains(name));
    variables.extend(names.filter_map(|name| env::var_os(&name).map(|value| (name, value))));
    variables.extend([
        ("HOME".into(), layout.home().into()),
        ("PWD".into(), layout.start().into()),
        ("USER".into(), user.into()),
        ("LOGNAME".into(), user.into()),
    ]);
    variables.extend(declaration.variables.iter().map(|(name, value)| (name.clone(), value.into())));
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
