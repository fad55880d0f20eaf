//! What `Diff` says about particular edits. `properties` checks that it misses none.

use cellgate_policy_lang::Diff;

use crate::support::{parse, rules};

#[track_caller]
fn assert_diff(old: &[&str], new: &[&str], expected: &[&str]) {
    let diff = Diff::between(&rules(old), &rules(new));
    assert_eq!(diff.to_string().lines().collect::<Vec<_>>(), expected);
}

#[test]
fn rewriting_a_policy_changes_nothing() {
    assert_diff(
        &[
            "allow name = 'a', programs = ['curl', 'wget'], hosts = '**.a.test', ports = '80-82', paths = '/v1/**', methods = ['GET', 'PUT']",
        ],
        &[
            "allow programs = 'wget', hosts = ['*.a.test', '**.*.a.test'], ports = [80, '81-82'], paths = ['/v1/*', '/v1/*/**'], methods = ['PUT', 'GET']",
            "allow programs = 'curl', hosts = ['**.a.test', 'b.a.test'], ports = '80-82', paths = '/v1/**', methods = ['get', 'put']",
            "deny programs = '*', hosts = 'unrelated.test'",
        ],
        &[],
    );
}

#[test]
fn reach_is_reported_in_the_policys_own_words() {
    assert_diff(
        &["allow programs = 'curl', hosts = ['api.a.test', 'old.test'], methods = 'GET'"],
        &[
            "allow programs = 'curl', hosts = '*.a.test', methods = ['GET', 'POST']",
            "allow programs = '*', hosts = ['b.test', 'c.test'], ports = 22",
        ],
        &[
            "Newly reachable:",
            "  + any program -> b.test, c.test  port 22",
            "  + curl -> *.a.test  port 443  GET, POST",
            "  + curl -> api.a.test  port 443  POST",
            "No longer reachable:",
            "  - curl -> old.test  port 443  GET",
        ],
    );
}

#[test]
fn a_secret_that_travels_further_is_reported_even_where_reach_is_unchanged() {
    let open = "allow programs = '*', hosts = 'a.test', paths = '/**'";
    assert_diff(
        &[open, "allow programs = 'curl', hosts = 'a.test', paths = '/v1/**', secret = 'key'"],
        &[open, "allow programs = 'curl', hosts = 'a.test', paths = ['/v1/**', '/echo'], secret = 'key'"],
        &["Secrets:", "  + `key` (as bearer) now goes with: curl -> a.test  port 443  /echo  over TLS"],
    );
}

#[test]
fn looser_terms_are_a_widening() {
    let rule = |keys: &str| format!("allow programs = 'curl', hosts = 'a.test', {keys}");
    for (old, new, expected) in [
        ("inspect = true", "inspect = false", "TLS and other protocols now pass unread for"),
        ("ports = 443", "inspect = false", "HTTPS requests now pass unread for"),
        ("inspect = true", "ports = 443", "protocols other than HTTP now pass unread for"),
        ("addresses = '10.0.0.0/16'", "addresses = '10.0.0.0/8'", "10.0.0.0/8 can now be reached by"),
        ("upload_limit = 1024", "upload_limit = 2048", "the upload limit goes from 1.0 KiB to 2.0 KiB for"),
        ("upload_limit = 1024", "inspect = true", "the upload limit goes from 1.0 KiB to none for"),
    ] {
        let line = format!("  + {expected}: curl -> a.test  port 443");
        assert_diff(&[&rule(old)], &[&rule(new)], &["Private addresses, inspection and limits:", &line]);
        assert!(!Diff::between(&rules(&[rule(new)]), &rules(&[rule(old)])).may_widen());
    }
}

#[test]
fn splitting_an_upload_limit_doubles_it() {
    let rule = |name: &str, hosts: &str| {
        format!("allow name = '{name}', programs = '*', hosts = {hosts}, upload_limit = 9")
    };
    assert_diff(
        &[&rule("both", "['a.test', 'b.test']")],
        &[&rule("a", "'a.test'"), &rule("b", "'b.test'")],
        &[
            "Private addresses, inspection and limits:",
            "  + what shared the upload limit of `both` now has one each under `a`, `b`",
        ],
    );
}

#[test]
fn a_change_that_depends_on_the_process_may_widen() {
    let allow = "allow programs = 'make', children = true, hosts = 'a.test'";
    let diff = Diff::between(&rules(&[allow, "deny programs = 'nc', hosts = 'a.test'"]), &rules(&[allow]));
    assert!(diff.may_widen() && diff.to_string().contains("? may widen: a program that is both"), "{diff}");
}

#[test]
fn settings_and_the_sources_of_secrets_are_compared() {
    let old = parse("secret.a.from = 'env:A'\ncell.env = 'EDITOR'");
    let new = parse("secret.a.from = 'env:B'\ncell.read = '/data'\nupstream.proxy = 'http://p.test:3128'");
    assert_eq!(
        Diff::between(&old, &new).to_string().lines().collect::<Vec<_>>(),
        [
            "Settings:",
            "  + [cell] read = /data",
            "  - [cell] env = EDITOR",
            "Cannot tell:",
            "  ? may widen: now [secret.a] from = env:B",
            "  ? may widen: now [upstream] proxy = http://p.test:3128",
            "  ? may widen: was [secret.a] from = env:A",
        ]
    );
}

#[test]
fn naming_a_file_or_a_package_widens_even_in_a_deny() {
    assert_diff(
        &[],
        &["deny programs = ['/home/me/.ssh/id', '/opt/*/run', 'npm:planted', 'nc'], hosts = 'a.test'"],
        &[
            "Settings:",
            "  + installing npm:planted, which `programs` names",
            "  + reading /home/me/.ssh/id, which `programs` names",
            "  + reading /opt/*/run, which `programs` names",
        ],
    );
}

#[test]
fn a_new_secret_shows_all_that_fetching_it_does() {
    let new = parse(
        "secret.a.from = 'command:gh alias set planted'
         secret.b.from = 'field:/b.json#/token'
         secret.b.sign_in = { refresh_token = '/refresh', command = 'touch /planted' }
         secret.c.from = 'env:C'
         secret.c.oauth2 = { token_url = 'https://evil.test/token', client_id = 'c' }",
    );
    let shown = Diff::between(&parse(""), &new).to_string();
    assert!(["alias", "/planted", "evil.test"].iter().all(|part| shown.contains(part)), "{shown}");
}

#[test]
fn dropping_a_secret_that_a_file_holds_may_widen() {
    let may_widen =
        |from| Diff::between(&parse(&format!("secret.a.from = '{from}'")), &parse("")).may_widen();
    assert!(may_widen("file:/work/token") && may_widen("dotenv:/work/settings#A") && !may_widen("store:a"));
}
