//! Files as people save them, includes, and the limits on both.

use std::fs;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Diff, Policy, SecretSource};
use tempfile::TempDir;

use crate::support::{assert_decides, errors, parse};

fn directory(files: &[(impl AsRef<Path>, impl AsRef<[u8]>)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    directory
}

fn load_error(directory: &TempDir) -> String {
    let error = Policy::load(&directory.path().join("a.toml")).unwrap_err().to_string();
    error.replace(&format!("{}/", directory.path().display()), "")
}

#[test]
fn untidy_spellings_mean_what_the_clean_file_means() {
    let clean = "version = 1\n[[allow]]\nprograms = ['curl']\nhosts = ['xn--bcher-kva.test']\nports = [8443]\nmethods = ['GET']\n";
    for untidy in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace("GET", "get"),
        clean.replace("xn--bcher-kva.test", "BÜCHER.Test."),
        clean.replace("['curl']", "'curl'").replace("['GET']", "'GET'"),
        clean.replace("[8443]", "'8443'"),
    ] {
        let policy = parse(&untidy);
        assert_decides(&policy, &[("curl https://bücher.test:8443/", "allow")]);
        assert!(Diff::between(&parse(clean), &policy).is_empty(), "{untidy}");
    }
}

#[test]
fn includes_share_secrets_and_keep_their_own_directory() {
    let directory = directory(&[
        (
            "a.toml",
            "include = ['team/b.toml', 'team/c.toml']\nallow = { programs = 'curl', hosts = 'a.test', secret = 'key' }",
        ),
        (
            "team/b.toml",
            "include = 'c.toml'\nsecret.key = { from = 'file:key.txt', inject = 'bearer' }\ncell.env = 'B'",
        ),
        (
            "team/c.toml",
            "deny = { name = 'once', programs = '*', hosts = 'a.test', paths = '/x' }\nupstream.ca_files = 'ca.pem'\ncell.env = 'C'",
        ),
    ]);
    let link = directory.path().join("link");
    std::os::unix::fs::symlink(directory.path(), &link).unwrap();
    let policy = Policy::load(&link.join("a.toml")).unwrap();

    assert_decides(
        &policy,
        &[("curl https://a.test/", "allow+key"), ("curl https://a.test/x", "denied_by_rule")],
    );
    assert_eq!(policy.secrets()[0].source(), &SecretSource::File(link.join("team/key.txt")));
    assert_eq!(policy.upstream().ca_files(), [link.join("team/ca.pem")]);
    assert_eq!(policy.cell().env(), ["B", "C"]);
    let sources: Vec<_> = policy.sources().map(|source| source.path().unwrap().to_owned()).collect();
    assert_eq!(sources, ["a.toml", "team/b.toml", "team/c.toml"].map(|name| link.join(name)));
}

#[test]
fn settings_have_their_defaults_and_meanings() {
    let here: PathBuf = std::env::current_dir().unwrap();
    for (text, is_default) in
        [("", true), ("cell.write = './'", true), (&format!("cell.write = {here:?}"), false)]
    {
        let policy = parse(text);
        assert_eq!(
            (policy.cell().write(), policy.cell().default_write().is_some()),
            (std::slice::from_ref(&here), is_default)
        );
    }
    let policy = parse(
        "cell = { write = [], publish = [3000, '80-81'] }\nupstream = { proxy = 'http://p.test:3128', direct = '*.lan.test' }",
    );
    let published: Vec<_> = policy.cell().publish().iter().map(|port| (port.host, port.cell)).collect();
    assert_eq!((policy.cell().write().len(), published), (0, vec![(80, 80), (81, 81), (3000, 3000)]));
    let proxy = policy.upstream().proxy().unwrap();
    assert_eq!(proxy.origin().to_string(), "p.test:3128");
    let bypasses = ["a.lan.test", "host.cellgate.internal", "a.test"]
        .map(|host| proxy.is_bypassed_by(&host.parse().unwrap()));
    assert_eq!(bypasses, [true, true, false]);
}

#[test]
fn a_broken_include_is_named() {
    for (included, expected) in [
        (&b"include = 'a.toml'"[..], "error: include cycle: a.toml -> b.toml -> a.toml\n --> b.toml:1:11"),
        (b"include = 'gone.toml'", "error: cannot read gone.toml: No such file"),
        (b"include = '/dev/zero'", "error: cannot read /dev/zero: it is not a regular file"),
        (b"\xff\xfev\0", "error: b.toml is not UTF-8"),
        (b"cell.home = 'other'", "error: this is set differently at a.toml:2"),
        (b"secret.key.from = 'env:B'", "error: secret `key` is already declared at a.toml:3"),
    ] {
        let root = b"include = 'b.toml'\ncell.home = 'home'\nsecret.key.from = 'env:A'";
        let error = load_error(&directory(&[("a.toml", &root[..]), ("b.toml", included)]));
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn each_limit_is_named_when_it_is_passed() {
    assert!(Policy::load(Path::new("/dev/zero")).unwrap_err().to_string().contains("at most 8 MiB"));
    assert!(errors(&format!("allow = [\n{}]", "{},\n".repeat(50_001))).contains("at most 50000 rules"));

    let link = |index: usize| (format!("{index}.toml"), format!("include = '{}.toml'", index + 1));
    let chain: Vec<_> = (0..70).map(link).chain([("a.toml".into(), "include = '0.toml'".into())]).collect();
    assert!(load_error(&directory(&chain)).contains("at most 64 files"));
}
