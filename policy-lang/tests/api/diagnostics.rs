//! Errors, as the text that an author sees.

use crate::support::{errors, text_of};

/// The `error:` and `help:` lines, without their labels.
fn messages(rendered: &str) -> Vec<&str> {
    let message =
        |line| str::strip_prefix(line, "error: ").or_else(|| str::trim(line).strip_prefix("= help: "));
    rendered.lines().filter_map(message).collect()
}

#[test]
fn one_run_shows_every_mistake_with_its_line_and_fix() {
    let text = r#"version = 1

[secret.openai]
from = "env:OPENAI_API_KEY"
inject = "bearer"

[[allow]]
progams = ["curl"]
hosts = ["https://api.openai.com/v1", "db.test:5432"]
secret = "opnai"
"#;
    let expected = r#"error: unknown key `progams`
 --> p.toml:8:1
  |
8 | progams = ["curl"]
  | ^^^^^^^
  |
  = help: did you mean `programs`?

error: found a URL where a host belongs
 --> p.toml:9:10
  |
9 | hosts = ["https://api.openai.com/v1", "db.test:5432"]
  |          ^^^^^^^^^^^^^^^^^^^^^^^^^^^
  |
  = help: write hosts = ["api.openai.com"], paths = ["/v1/**"]

error: found a host and port where a host belongs
 --> p.toml:9:39
  |
9 | hosts = ["https://api.openai.com/v1", "db.test:5432"]
  |                                       ^^^^^^^^^^^^^^
  |
  = help: write hosts = ["db.test"], ports = [5432]

error: unknown secret `opnai`
  --> p.toml:10:10
   |
10 | secret = "opnai"
   |          ^^^^^^^
   |
   = help: did you mean `openai`?"#;
    assert_eq!(errors(text), expected);
}

#[test]
fn a_bad_value_in_a_rule_is_named_with_its_fix() {
    for (keys, cause, fix) in [
        ("hosts = '*'", "host pattern `*` ends in a wildcard", "write \"**\" for any name"),
        ("hosts = 'a.**.test'", "misplaced `**`", "the whole first label"),
        ("hosts = '.a.test'", "`.a.test` is not a host", "write \"**.a.test\""),
        ("hosts = '10.0.0.*'", "host pattern `10.0.0.*`", "CIDR"),
        ("hosts = '010.0.0.1'", "not an IP address or a CIDR", "10.1.2.3"),
        ("hosts = '10.0.0.1/8'", "bits set beyond its prefix", "\"10.0.0.0/8\""),
        ("hosts = '[::1]:8080'", "a host and port", "ports = [8080]"),
        ("hosts = []", "this list is empty", "add an entry"),
        ("hosts = 5", "`hosts` cannot be an integer", "text in quotes"),
        ("ports = 443", "`hosts` is missing", "add hosts ="),
        ("host = 'a.test'", "unknown key `host`", "did you mean `hosts`?"),
        ("hosts = 'a.test', ports = 0", "`0` is not a port", "1 to 65535"),
        ("hosts = 'a.test', ports = '90-80'", "`90-80` is not a port", "rising range"),
        ("hosts = 'a.test', methods = '*'", "not an HTTP method", "leave `methods` out"),
        ("hosts = 'a.test', paths = 'v1/**'", "does not start with `/`", "\"/v1/**\""),
        ("hosts = 'a.test', paths = '/s?q=1'", "has a query", "only the path"),
        ("hosts = 'a.test', paths = '/users/{id}'", "has brackets", "use `*`"),
        ("hosts = 'a.test', paths = '/a/../b'", "a dot segment", "resolves to"),
        ("hosts = 'a.test', inspect = 'yes'", "`inspect` cannot be a string", "true or false"),
        ("hosts = 'a.test', upload_limit = 'lots'", "`lots` is not a size", "256 KiB"),
        ("hosts = 'a.test', upload_limit = -1", "`-1` is not a size", "256 KiB"),
        ("hosts = 'a.test', inject = 'bearer'", "no secret to inject", "add secret ="),
        ("hosts = '**', secret = 'key'", "cannot be bound to `**`", "exact hosts"),
        ("hosts = '*.co.uk', secret = 'key'", "cannot be bound to `*.co.uk`", "public suffix"),
        ("hosts = '*-api.github.io', secret = 'key'", "anyone can own a host there", "public suffix"),
        ("hosts = '0.0.0.0/0', secret = 'key'", "anyone can own a host there", "exact hosts"),
    ] {
        let rendered = errors(&text_of(&[format!("allow programs = 'curl', {keys}")]));
        let found = messages(&rendered);
        assert!(
            matches!(found[..], [error, help] if error.contains(cause) && help.contains(fix)),
            "{keys}\n{rendered}"
        );
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (text, cause) in [
        ("version = 2\nfuture = 1", "unknown policy version 2"),
        ("unmatched = 'allow'", "`unmatched` cannot be `allow`"),
        ("cell.exec = ['*']", "`exec` cannot list \"*\""),
        (
            "cell = { exec = ['sh'], nested_sandbox = true }",
            "`exec` cannot hold in a cell that may mount files, as `nested_sandbox` lets it",
        ),
        ("cell.memory = 512", "`512` is not a size from 16.0 MiB to 1 PiB"),
        ("cell.processes = 0", "`0` is not a number from 1 to 4194304"),
        ("cell.lifetime = '0s'", "the cell would end at once"),
        ("cell.env = ['A=1']", "`A=1` is not the name of a variable"),
        ("cell.read = ['$HOME/data']", "path `$HOME/data` is not expanded"),
        ("cell.address_pool = '127.0.0.0/8'", "`127.0.0.0/8` cannot be the address pool"),
        ("upstream.proxy = 'socks5://p.test'", "`socks5://p.test` is not the URL of an HTTP proxy"),
        ("upstream.direct = ['a.test']", "there is no parent proxy for this to apply to"),
        ("deny = { programs = '*', hosts = '**', secret = 'key' }", "a [[deny]] rule cannot have `secret`"),
        ("deny = { programs = '*', ports = 22 }", "`hosts` is missing"),
        ("test = { program = 'a', request = 'a:1', secret = [] }", "`expect` is missing"),
        ("allow = { programs = 'py*', hosts = '**' }", "program `py*` is a pattern with no directory"),
        ("include = 'preset:pipy'", "unknown preset `pipy`"),
        ("include = 'preset:github-push:a/*'", "`github-push:a/*` is not how this preset is named"),
        ("test = { program = 'a', request = 'ftp://a', expect = 'deny' }", "`ftp` is not HTTP"),
    ] {
        let rendered = errors(text);
        assert!(matches!(messages(&rendered)[..], [error, ..] if error == cause), "{text}\n{rendered}");
        assert_eq!(rendered.matches("error: ").count(), 1, "{rendered}");
    }
}

#[test]
fn rules_that_could_put_two_secrets_in_one_slot_are_refused() {
    let first =
        "allow programs = 'curl', hosts = '*.a.test', methods = 'GET', paths = '/v1/*/x', secret = 'key'";
    for (second, clashes) in [
        ("programs = '/usr/bin/curl', hosts = 'b.a.test', secret = 'other'", true),
        ("programs = '*', hosts = '**.a.test', paths = '/*/y/*', secret = 'other'", true),
        ("programs = 'make', children = true, hosts = 'b.a.test', secret = 'other'", true),
        ("programs = 'curl', hosts = 'b.a.test', secret = 'key', inject = { basic = 'me' }", true),
        ("programs = 'curl', hosts = 'b.a.test', secret = 'key'", false),
        ("programs = 'curl', hosts = 'b.a.test', secret = 'extra'", false),
        ("programs = 'wget', hosts = 'b.a.test', secret = 'other'", false),
        ("programs = 'curl', hosts = '*.b.a.test', secret = 'other'", false),
        ("programs = 'curl', hosts = 'b.a.test', methods = 'PUT', secret = 'other'", false),
        ("programs = 'curl', hosts = 'b.a.test', paths = '/v1/*/y', secret = 'other'", false),
    ] {
        let loaded = cellgate_policy_lang::Policy::parse(
            "p.toml".as_ref(),
            &text_of(&[first, &format!("allow {second}")]),
        );
        let reports = loaded
            .map_or_else(|found| found.to_string().matches("different secrets in one slot").count(), |_| 0);
        assert_eq!(reports, usize::from(clashes), "{second}");
    }
}

#[test]
fn no_rule_can_send_the_parent_proxys_secret() {
    let text = text_of(&["allow programs = 'curl', hosts = 'a.test', secret = 'key'"]);
    let rendered =
        errors(&format!("{text}upstream = {{ proxy = 'http://p.test:3128', proxy_secret = 'key' }}"));
    assert_eq!(messages(&rendered)[0], "secret `key` belongs to the parent proxy");
}

#[test]
fn a_credential_pasted_into_the_policy_is_not_repeated() {
    for text in [
        "[secret.a]\nfrom = 'sk-hunter2'",
        "[secret.a]\nfrom = 'env:A'\nvalue = 'sk-hunter2'",
        "[secret]\na = 'sk-hunter2'",
        "OPENAI_API_KEY=sk-hunter2",
        "upstream.proxy = 'http://me:hunter2@p.test'",
        "allow = { programs = 'git', hosts = 'https://me:hunter2@a.test' }",
    ] {
        let rendered = errors(&format!("version = 1\n{text}"));
        assert!(rendered.contains("p.toml:") && !rendered.contains("hunter2"), "{rendered}");
    }
}

#[test]
fn a_syntax_error_has_its_line_and_nothing_acts_on_the_terminal() {
    let rendered = errors("version = 1\n[[allow]]\nhosts = [a.test]\nprograms = \"\u{1b}[2J\"\n");
    assert!(rendered.contains("p.toml:3:10") && rendered.contains("p.toml:4:"), "{rendered}");
    assert!(!rendered.contains('\u{1b}'), "{rendered:?}");
    assert!(errors("version =\u{a0}1").contains("non-breaking") && errors("include = “a”").contains("curly"));
    assert!(!errors("\"\\u001b[2J\" = 1").contains('\u{1b}'));
}

#[test]
fn a_key_that_cannot_have_its_effect_is_an_error() {
    let rule = "[[allow]]\nprograms = 'curl'\nhosts = 'a.test'";
    for (text, cause, fix) in [
        (format!("{rule}\nplaintext = true"), "this rule has no secret", "ports = [80]"),
        (format!("{rule}\ninspect = false\npaths = '/a'"), "cannot hold beside `paths`", "remove it"),
        (format!("{rule}\ninspect = false\nupload_limit = 9"), "beside `upload_limit`", "remove it"),
        ("cell.publish_to_all_users = true".into(), "no port is published", "publish = [PORT]"),
        (
            "cell = { write = [], write_git_settings = true }".into(),
            "`write` is empty",
            "list the repository",
        ),
        (
            "cell = { record_changes = false, record_writers = true }".into(),
            "is false",
            "remove `record_changes`",
        ),
        ("cell = { hide = '*.pem', show = '*.pem' }".into(), "never shown", "remove one"),
        ("cell.env = 'HOME'".into(), "the cell has its own", "remove it"),
        ("cell.exec = []".into(), "not even the command", "list the programs"),
    ] {
        let said = errors(&text);
        assert!(said.contains(cause) && said.contains(fix), "{said}");
    }
}
