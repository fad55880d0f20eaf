//! The owner's settings for package and version managers, as a cell gets them: with its mirrors and versions, and
//! without credentials, or what holds only on the host.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use cellgate_policy_lang::Policy;

use crate::masking::{Format, Masker};
use crate::tree;
use crate::view::{IsPlanted, Layout, library_path, search_path};

const MAX_BYTES: u64 = 256 << 10;

/// By their paths in a home, with the variable that can name another file.
const FILES: &[(&str, &str)] = &[
    (".npmrc", "NPM_CONFIG_USERCONFIG"),
    (".yarnrc", ""),
    (".yarnrc.yml", ""),
    (".config/pnpm/rc", ""),
    (".config/pip/pip.conf", "PIP_CONFIG_FILE"),
    (".pip/pip.conf", ""),
    (".config/uv/uv.toml", "UV_CONFIG_FILE"),
    (".condarc", "CONDARC"),
    (".cargo/config.toml", ""),
    (".cargo/config", ""),
    (".config/go/env", "GOENV"),
    (".gemrc", ""),
    (".config/mise/config.toml", "MISE_GLOBAL_CONFIG_FILE"),
    (".asdfrc", "ASDF_CONFIG_FILE"),
    (".tool-versions", ""),
];
/// Variables that move a whole folder of them.
const FOLDERS: [(&str, &str); 2] = [(".config", "XDG_CONFIG_HOME"), (".cargo", "CARGO_HOME")];

const VARIABLES: &[&str] = &[
    "ASDF_DATA_DIR",
    "ASDF_DIR",
    "GONOPROXY",
    "GONOSUMDB",
    "GOPRIVATE",
    "GOPROXY",
    "GOSUMDB",
    "MISE_DATA_DIR",
    "NODENV_VERSION",
    "NPM_CONFIG_REGISTRY",
    "PIP_EXTRA_INDEX_URL",
    "PIP_INDEX_URL",
    "RBENV_VERSION",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_INDEX",
    "UV_INDEX_URL",
    "npm_config_registry",
];

/// In lower case, without `-` and `_`. The cell has its own route, roots and folders, and no keyring.
const FOR_THE_HOST: &[&str] = &[
    "ca",
    "ca[]",
    "cache",
    "cachedir",
    "cachefolder",
    "cafile",
    "cafilepath",
    "cainfo",
    "cert",
    "certfile",
    "clientcert",
    "credentialprovider",
    "globalcredentialproviders",
    "gocache",
    "gomodcache",
    "httpproxy",
    "httpscafilepath",
    "httpsproxy",
    "key",
    "keyfile",
    "keyringprovider",
    "prefix",
    "proxy",
    "proxyservers",
    "rustcwrapper",
    "sslverify",
    "storedir",
    "targetdir",
];
/// How the name of a setting that holds a credential ends.
const LOGINS: &[&str] = &["apikey", "auth", "authident", "password", "secret", "token"];
/// Tables that set variables or run commands. A cell inherits neither.
const PRIVATE_TABLES: &[&str] = &["env", "hooks", "tasks", "vars"];

/// Whether the cell has a variable of this name.
type HasVariable<'a> = &'a dyn Fn(&[u8]) -> bool;

/// For the cell's home. A file that `[cell] hide` lists is left out, as is one that the cell sees anyway.
pub(crate) fn files(
    policy: &Policy,
    layout: &Layout,
    masker: &Masker,
    environment: &[(OsString, OsString)],
    is_planted: IsPlanted<'_>,
) -> Vec<(PathBuf, Vec<u8>)> {
    let Some(home) = env::home_dir() else { return Vec::new() };
    let named = |variable: &str| {
        Some(variable)
            .filter(|it| !it.is_empty())
            .and_then(env::var_os)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let copy = |&(name, variable): &(&str, &str)| {
        let moved = || {
            FOLDERS.iter().find_map(|(top, variable)| {
                Some(named(variable)?.join(Path::new(name).strip_prefix(top).ok()?))
            })
        };
        let source = named(variable).or_else(moved).unwrap_or_else(|| home.join(name));
        let is_wanted =
            source.exists() && !policy.cell().hides(&source) && !layout.shows(&layout.home().join(name));
        let trail = is_wanted.then(|| layout.owners_trail(&source, is_planted))??;
        let text = tree::read(&trail.end, MAX_BYTES).ok()?;
        Some((
            name.into(),
            for_cell(&text, masker, &|name| environment.iter().any(|(set, _)| set.as_bytes() == name)),
        ))
    };
    FILES.iter().filter_map(copy).collect()
}

/// Those that the owner has set, less the `withheld`.
pub(crate) fn variables(layout: &Layout, masker: &Masker, withheld: &[String]) -> Vec<(String, OsString)> {
    let passed = VARIABLES.iter().filter(|name| !withheld.iter().any(|it| it == *name));
    let value = |name| without_credentials(env::var_os(name)?.as_bytes(), masker).map(OsString::from_vec);
    let mut variables: Vec<_> = passed.filter_map(|&name| Some((name.to_owned(), value(name)?))).collect();
    if let Some(mise) = search_path().iter().find(|it| it.ends_with("mise/shims")).and_then(|it| it.parent())
    {
        // Its record of trusted projects stays outside. Inside, the project's code runs anyway.
        variables.extend([
            ("MISE_DATA_DIR".into(), mise.into()),
            ("MISE_TRUSTED_CONFIG_PATHS".into(), "/".into()),
        ]);
    }
    // Any other entry would taint every program.
    let is_fixed = |folder: &PathBuf| {
        let trail = layout.trail(folder);
        trail.exists
            && layout.shows(&trail.end)
            && !layout.is_changeable(folder)
            && !layout.is_changeable(&trail.end)
            && !layout.can_divert(&trail)
    };
    let folders =
        env::join_paths(library_path().into_iter().filter(is_fixed)).ok().filter(|it| !it.is_empty());
    variables.extend(folders.map(|folders| ("LD_LIBRARY_PATH".to_owned(), folders)));
    variables
}

fn for_cell(text: &[u8], masker: &Masker, has_variable: HasVariable<'_>) -> Vec<u8> {
    let (mut kept, mut is_private) = (Vec::new(), false);
    for entry in entries(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)) {
        let line = entry.trim_ascii();
        let name = line.split(|byte| *byte == b'=' || byte.is_ascii_whitespace()).next().unwrap_or_default();
        let name = name.to_str_lossy().to_lowercase().replace(['-', '_', '"'], "");
        let name = name.trim_end_matches(':');
        let first = name.trim_start_matches('[').split(['.', ']']).next().unwrap_or_default();
        let last = name.rsplit([':', '.']).next().unwrap_or(name);
        if line.starts_with(b"[") {
            is_private = PRIVATE_TABLES.contains(&first);
        }
        if is_private
            || PRIVATE_TABLES.contains(&first)
            || FOR_THE_HOST.contains(&last)
            || names_missing_variable(line, has_variable)
        {
            continue;
        }
        // Yarn writes no `=`, so the masker cannot tell which word is the value.
        let is_login = LOGINS.iter().any(|it| last.ends_with(it)) && !last.ends_with("alwaysauth");
        let may_stay =
            |entry: &Vec<u8>| !is_login || masker.has_placeholder(entry) || line.contains_str("${");
        kept.extend(without_credentials(&entry, masker).filter(may_stay).unwrap_or_default());
    }
    kept
}

/// Each setting, with the lines that continue it. Comments are left out: old tokens end up there.
fn entries(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut entries, mut indent) = (Vec::<Vec<u8>>::new(), 0);
    for line in text.lines().filter(|line| !matches!(line.trim_ascii().first(), None | Some(b'#' | b';'))) {
        let own_indent = line.len() - line.trim_ascii_start().len();
        let continues = |entry: &&mut Vec<u8>| {
            let count = |bytes: &[u8]| entry.iter().filter(|byte| bytes.contains(byte)).count();
            let is_proxy_list = entry.trim_ascii_start().starts_with(b"proxy_servers") && own_indent > indent;
            count(b"[{") > count(b"]}") || entry.find_iter("\"\"\"").count() % 2 == 1 || is_proxy_list
        };
        match entries.last_mut().filter(continues) {
            Some(entry) => entry.extend([line, b"\n"].concat()),
            None => {
                entries.push([line, b"\n"].concat());
                indent = own_indent;
            }
        }
    }
    entries
}

/// A declared value becomes its placeholder. Any other goes, because a client would send its filler, and be refused.
fn without_credentials(entry: &[u8], masker: &Masker) -> Option<Vec<u8>> {
    // Conda has its token in the path.
    if let Some((_, rest)) = entry.split_once_str("/t/").filter(|(before, _)| before.contains_str("://")) {
        let token = rest.split_str("/").next().unwrap_or_default();
        if masker.declared(token).is_none() {
            return without_credentials(&entry.replacen([b"/t/", token].concat(), "", 1), masker);
        }
    }
    let Some(masked) = masker.mask(Format::Settings, entry) else { return Some(entry.to_vec()) };
    if masker.has_placeholder(&masked) {
        return Some(masked);
    }
    let plain = masker.mask(Format::GitSettings, entry).filter(|plain| plain.len() < entry.len())?;
    (!plain.is_empty() && masker.mask(Format::Settings, &plain).is_none()).then_some(plain)
}

/// As in `_authToken=${NPM_TOKEN}`. Where the cell lacks the variable, npm would send those very characters.
fn names_missing_variable(line: &[u8], has_variable: HasVariable<'_>) -> bool {
    let names = line.split_str("${").skip(1).filter_map(|rest| rest.split_once_str("}"));
    names
        .map(|(name, _)| name)
        .any(|name| name.iter().all(|it| it.is_ascii_alphanumeric() || *it == b'_') && !has_variable(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_stay_and_logins_and_the_hosts_own_settings_go() {
        for (owners, cells) in [
            (
                "registry \"https://m.test\"\n\"//m.test/:_authToken\" \"abc\"\n",
                "registry \"https://m.test\"\n",
            ),
            (
                "always-auth=true\n_auth=YTpi\n//m.test/:_password=YQ==\nnpmAuthIdent: a:b\n",
                "always-auth=true\n",
            ),
            ("channels:\n  - https://m.test/t/ab-12/main\n", "channels:\n  - https://m.test/main\n"),
            (
                "\u{feff}registry=https://m.test/\r\n//m.test/:_authToken=abc123def\r\n",
                "registry=https://m.test/\n",
            ),
            (
                "//m.test/:_authToken=${ABSENT}\n//n.test/:_authToken=${SET}\n",
                "//n.test/:_authToken=${SET}\n",
            ),
            ("; _auth=b2xk\ncafile=/ca.pem\nhttps-proxy=http://p.test\nfund=false", "fund=false\n"),
            (
                "[global]\nindex-url = https://me:hunter2@m.test/simple\n",
                "[global]\nindex-url = https://m.test/simple\n",
            ),
            ("[env]\nA = 'b'\n[tools]\nnode = [\n'22',\n]\n", "[tools]\nnode = [\n'22',\n]\n"),
            ("[registry]\nglobal-credential-providers = [\n'x',\n]\ntoken = 'abc123def'\n", "[registry]\n"),
            (
                "proxy_servers:\n  http: http://p.test\nchannels:\n  - https://m.test\n",
                "channels:\n  - https://m.test\n",
            ),
        ] {
            let given = for_cell(owners.as_bytes(), &Masker::new(None, Vec::new()), &|name| name == b"SET");
            assert_eq!(given.as_bstr(), cells);
        }
    }
}
