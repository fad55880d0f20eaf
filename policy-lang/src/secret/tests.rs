use std::path::Path;

use crate::{Diagnostics, Policy};

fn parse(keys: &str) -> Result<Policy, Diagnostics> {
    Policy::parse(Path::new("/team/policy.toml"), &format!("version = 1\n[secret.api]\n{keys}"))
}

fn setting(keys: &str, key: &str) -> String {
    let settings = parse(keys).unwrap().secrets()[0].settings();
    settings.into_iter().find(|(other, _)| *other == key).unwrap().1
}

#[test]
fn each_source_is_read_as_written() {
    for (written, expected) in [
        ("file:keys/api", "file:/team/keys/api"),
        ("command:./get 'a b' c", r#"command:/team/get ["a b", "c"]"#),
        ("command:gh auth token", r#"command:gh ["auth", "token"]"#),
        ("store:api", "store:api"),
        ("vault:team/kv/api#key", "vault:team/kv/api#key"),
        (
            "aws:arn:aws:secretsmanager:eu-west-1:1:secret:a#key",
            "aws:arn:aws:secretsmanager:eu-west-1:1:secret:a#key",
        ),
    ] {
        assert_eq!(setting(&format!("from = \"{written}\""), "from"), expected);
    }
}

#[test]
fn signing_and_minting_need_no_inject() {
    assert_eq!(setting("from = 'env:A'\nsigv4 = { region = 'eu-west-1' }", "inject"), "sigv4");
    assert_eq!(setting("from = 'env:A'\ngoogle = { scopes = ['read'] }", "inject"), "bearer");
}

#[test]
fn a_default_placeholder_is_plain_whatever_the_name() {
    let policy = parse("from = 'env:A'\n[secret.'my key: é']\nfrom = 'env:B'").unwrap();

    assert_eq!(policy.secrets()[1].placeholder(), "cellgate-placeholder-my-key---");
}

#[test]
fn a_source_that_cannot_work_is_refused() {
    for (written, cause) in [
        ("command:", "empty or has an open quote"),
        ("command:pass show 'api", "empty or has an open quote"),
        ("command:pass show api | head -1", "no shell runs this command"),
        ("command:echo $API_KEY", "`$API_KEY` is not expanded"),
        ("command:cat ${HOME}/key", "is not expanded"),
        ("vault:secret/api", "a mount, a path and a field"),
        ("vault:secret/../sys#key", "a mount, a path and a field"),
        ("aws:#key", "names no secret"),
    ] {
        let error = parse(&format!("from = \"{written}\"")).unwrap_err().to_string();

        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn keys_that_cannot_work_are_refused() {
    let rule = "[[allow]]\nprograms = ['*']\nhosts = ['api.test']\nsecret = 'api'";
    let oauth2 = "[secret.api.oauth2]\ntoken_url = 'https://login.test'\nclient_id = 'a'";

    for (keys, cause) in [
        ("ttl = '5'", "not a time"),
        ("ttl = '99999999999999999d'", "not a time"),
        ("inject = { path = '/*/{secret}' }", "not a place in a path"),
        ("inject = { path = '/bot' }", "not a place in a path"),
        ("inject = { basic = '{secret}' }", r#"inject = "basic-user""#),
        ("inject = { basic = '{secret}:' }", r#"inject = "basic-user""#),
        ("inject = { basic = '$USER' }", "would be sent as it is"),
        ("inject = { header = 'a', prefix = 'Token {secret}' }", "only what comes before"),
        ("inject = { header = 'a', prefix = 'key=${{ secrets.KEY }}' }", "only what comes before"),
        ("inject = { header = 'authorization', prefix = 'Bearer' }", r#"prefix = "Bearer ""#),
        (&format!("{rule}\ninject = {{ basic = '{{placeholder}}' }}"), "would be sent as it is"),
        (
            &format!("placeholder = 'aaaa/bbbb'\n{rule}\ninject = {{ path = '/{{secret}}' }}"),
            "ends its place",
        ),
        (&format!("placeholder = 'aaaa:bbbb'\ninject = 'basic-user'\n{rule}"), "ends its place"),
        ("file = { path = 'a', template = '{placeholder} {secret}' }", "never written into the cell"),
        ("github_app = { app_id = 1, installation_id = 2, repositories = ['a/b'] }", r#"write "b""#),
        (&oauth2.replace("'a'", "'env:CLIENT_ID'"), "spell the value out"),
        (&oauth2.replace("login.test", "login.test/{tenant}/token"), "spell the whole URL out"),
        (&format!("{oauth2}\nparameters = {{ assertion = '{{secret}}' }}"), "would be sent as it is"),
        (&format!("{oauth2}\ngrant = 'refresh_token'\nclient_auth = 'basic'"), "add `client_secret`"),
        ("inject = 'bearer'\n[upstream]\nproxy = 'http://p.test:1'\nproxy_secret = 'api'", "has no effect"),
        ("placeholder = 'x'", "too short"),
        ("placeholder = 'with a space'", "cannot be made of"),
        ("placeholder = { prefix = 'ghp_', length = 6 }", "give 12 to"),
        ("file = '../outside'", "not a file in the cell's home"),
        ("file = '/etc/passwd'", "not a file in the cell's home"),
        ("file = { path = 'a', template = 'key' }", "has no {placeholder}"),
        ("file = 'a'\n[secret.b]\nfrom = 'env:B'\nfile = '~/a'", "both put their placeholder in ~/a"),
        ("inject = 'bearer'\nsigv4 = {}", "never sent"),
        ("sigv4 = { session_token = 'env:T' }", "goes with an access key ID"),
        ("sigv4 = {}\ngoogle = { scopes = ['a'] }", "only one of"),
        ("github_app = { app_id = 1 }", "`installation_id` is missing"),
        ("github_app = { app_id = 1, installation_id = 2, repositories = [] }", "would not narrow"),
        (&format!("inject = 'sigv4'\n{rule}\ninject = 'bearer'"), "never sent"),
        (&format!("{rule}\ninject = 'sigv4'"), "only AWS keys"),
        (&format!("{oauth2}\nclient_secret = 'env:B'"), "`from` is the client's secret"),
        (&format!("{oauth2}\nscope = ['a']"), "did you mean `scopes`"),
        (&oauth2.replace("https", "http"), "cannot be sent to this URL"),
    ] {
        let error = parse(&format!("from = 'env:A'\n{keys}")).unwrap_err().to_string();

        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn text_that_only_looks_like_a_template_is_kept() {
    for user in ["$oauthtoken", "$token", "robot$ci+agent", "{0b8e-41}", ""] {
        let written = format!("{{ basic = {user:?} }}");

        assert_eq!(setting(&format!("from = 'env:A'\ninject = {written}"), "inject"), written);
    }
    assert_eq!(setting("from = 'env:A'\ninject = 'basic-user'", "inject"), "basic-user");
    for command in ["sh -c 'echo $KEY'", "jq -n '$ENV'"] {
        assert!(parse(&format!("from = \"command:{command}\"")).is_ok(), "{command}");
    }
}

#[test]
fn a_credential_written_into_the_policy_is_not_quoted() {
    let oauth2 = "from = 'env:A'\n[secret.api.oauth2]\nclient_id = 'a'\ngrant = 'refresh_token'";

    for keys in [
        "from = 'hunter2'".to_owned(),
        format!("{oauth2}\ntoken_url = 'https://user:hunter2@login.test'"),
        format!("{oauth2}\ntoken_url = 'https://login.test'\nclient_secret = 'hunter2'"),
        format!("{oauth2}\ntoken_url = 'https://login.test'\nparameters = {{ client_secret = 'hunter2' }}"),
    ] {
        assert!(!parse(&keys).unwrap_err().to_string().contains("hunter2"), "{keys}");
    }
}
