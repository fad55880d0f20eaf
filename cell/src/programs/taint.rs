//! Variables that make a program load code which the cell could have written.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::script::Language;
use crate::view::Layout;

/// Read by the dynamic loader, the C library and OpenSSL. Bare names in the first two are sought
/// where libraries are, and in the rest in the working directory.
const LIBRARIES: &[&str] = &["LD_PRELOAD", "LD_AUDIT"];
const LIBRARY_PATHS: &[&str] =
    &["LD_LIBRARY_PATH", "GCONV_PATH", "OPENSSL_CONF", "OPENSSL_ENGINES", "OPENSSL_MODULES"];
/// How Node, Bun, Perl and Ruby are told to load code, or to take it from a debugger.
const LOADING_OPTIONS: &[&str] = &[
    "--require",
    "--import",
    "--loader",
    "--experimental-loader",
    "--preload",
    "--inspect",
    "--openssl-config",
    "--env-file",
    "--snapshot-blob",
    "--experimental-config-file",
];

/// Why the program cannot be trusted to be itself, if its environment gives a reason. The
/// variables of `language` matter only where a rule names a script rather than its interpreter.
pub(super) fn by_environment(
    environment: &[OsString],
    language: Option<&Language>,
    layout: &Layout,
) -> Option<String> {
    let is_planted = |path: &str| could_be_planted(path.as_ref(), layout);
    let (code_paths, options) = language.map(|it| (it.code_paths, it.options)).unwrap_or_default();
    // Every entry is checked: of two with one name, programs differ on which counts.
    environment.iter().find_map(|entry| {
        let entry = String::from_utf8_lossy(entry.as_bytes());
        let (name, value) = entry.split_once('=').filter(|(_, value)| !value.is_empty())?;
        let loads_planted_code = if LIBRARIES.contains(&name) {
            value.split([':', ' ']).any(|library| library.contains(['/', '$']) && is_planted(library))
        } else if LIBRARY_PATHS.contains(&name) || code_paths.contains(&name) {
            value.split([':', ';']).chain([value]).any(is_planted)
        } else {
            (options.contains(&name) && options_load_code(value, is_planted))
                || language.is_some_and(|_| super::hooks::runs_code(name, value))
        };
        loads_planted_code.then(|| {
            format!("{name} lets it load code that the cell could have written; unset it, or point it at read-only files")
        })
    })
}

pub(super) fn could_be_planted(path: &Path, layout: &Layout) -> bool {
    // The loader expands `$ORIGIN`, and bash runs `$(...)`. Lost bytes would make this another path.
    if !path.is_absolute() || path.to_string_lossy().contains(['$', '`', char::REPLACEMENT_CHARACTER]) {
        return true;
    }
    let trail = layout.trail(path);
    // The trail stops at a name that the host lacks, but the cell may have it, and go on from there.
    let climbs_out = !trail.exists && path.iter().any(|name| name == "..");
    climbs_out || layout.is_changeable(path) || layout.is_changeable(&trail.end) || layout.can_divert(&trail)
}

fn options_load_code(options: &str, is_planted: impl Fn(&str) -> bool) -> bool {
    let mut words = options.split_whitespace();
    while let Some(word) = words.next() {
        let (option, value) =
            word.split_once('=').map_or((word, None), |(option, value)| (option, Some(value)));
        let option = option.replace('_', "-");
        let is_harmless =
            if option == "-r" || LOADING_OPTIONS.iter().any(|loading| option.starts_with(loading)) {
                value.or_else(|| words.next()).is_some_and(|path| !is_planted(path))
            } else {
                // Short options can be run together, and quotes can spell anything.
                option.starts_with("--") || option == "-w" || option.parse::<u64>().is_ok()
            };
        if !is_harmless || options.contains(['"', '\'', '\\']) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_the_cell_could_write_taints() {
        let node = Language::of_interpreter("node".as_ref());
        for (variable, taints) in [
            ("LD_PRELOAD=/tmp/x.so", true),
            ("LD_PRELOAD=libm.so.6 ./x.so", true),
            ("LD_PRELOAD=/usr/../tmp/x.so", true),
            ("LD_PRELOAD=/proc/self/fd/3", true),
            ("LD_AUDIT=/dev/fd/3", true),
            ("LD_LIBRARY_PATH=/usr/lib:", true),
            ("LD_LIBRARY_PATH=/usr/lib/$ORIGIN", true),
            ("NODE_OPTIONS=--require ./x.js", true),
            ("NODE_OPTIONS=--import=data:text/javascript,1", true),
            ("NODE_OPTIONS=--inspect", true),
            ("LD_PRELOAD=libm.so.6", false),
            ("LD_PRELOAD=", false),
            ("LD_LIBRARY_PATH=/usr/lib:/usr/local/absent", false),
            ("NODE_OPTIONS=--max-old-space-size=4096 -r /usr/lib/x.js", false),
            ("PYTHONPATH=/tmp", false),
        ] {
            assert_eq!(
                by_environment(&[variable.into()], node, &Layout::system()).is_some(),
                taints,
                "{variable}"
            );
        }
    }
}
