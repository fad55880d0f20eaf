//! The keys for SSH and signed commits.

use cellgate_policy_lang::{Diff, Policy};

const KEY: &str = "[secret.key]\nfrom = 'ssh-agent'\ninject = { ssh = 'git' }\n";

fn load(text: &str) -> Result<Policy, String> {
    Policy::parse("/p.toml".as_ref(), &format!("version = 1\n{text}")).map_err(|it| it.to_string())
}

fn rule(lines: &str) -> String {
    format!("[[allow]]\nprograms = ['*']\nsecret = 'key'\n{lines}\n")
}

#[test]
fn each_mistake_is_named_with_its_fix() {
    let token = "[secret.key]\nfrom = 'env:A'\ninject = 'bearer'\n";
    for (text, expected) in [
        (KEY.replace("ssh-agent", "ssh-agent:MD5:aa:bb"), "ssh-add -l"),
        (KEY.replace("{ ssh = 'git' }", "'bearer'") + &rule("hosts = ['a.test']"), "is an SSH key"),
        (KEY.to_owned() + &rule("hosts = ['a.test']\ninject = 'bearer'"), "is an SSH key"),
        (format!("{KEY}[cell]\nsign_commits = 'kye'"), "did you mean `key`"),
        (format!("{token}[cell]\nsign_commits = 'key'"), "is not an SSH key"),
        ("[cell]\nsign_commits = true\nexec = ['git']".to_owned(), "remove one of the two"),
        ("[upstream]\nknown_hosts = []".to_owned(), "no host would be known"),
    ] {
        let error = load(&text).err().unwrap_or_default();
        assert!(error.contains(expected), "{text}\n{error}");
    }
}

#[test]
fn a_key_that_only_signs_is_in_use_and_known_hosts_without_a_login_are_not() {
    let warnings = |text: &str| load(text).unwrap().warnings(&[]).to_string();

    assert_eq!(warnings(&format!("{KEY}[cell]\nsign_commits = 'key'")), "");
    assert_eq!(warnings(&format!("{KEY}[cell]\nsign_commits = true")), "");
    assert!(warnings("[upstream]\nknown_hosts = 'hosts'").contains("never read"));
}

#[test]
fn signing_and_any_other_list_of_hosts_widen() {
    let named = format!("{KEY}[cell]\nsign_commits = 'key'");
    let any = format!("{KEY}[cell]\nsign_commits = true");
    let hosts = format!("{KEY}[upstream]\nknown_hosts = 'hosts'");
    let widens = |old: &str, new: &str| Diff::between(&load(old).unwrap(), &load(new).unwrap()).may_widen();

    assert!(widens(KEY, &any) && widens(&named, &any) && widens(KEY, &hosts) && widens(&hosts, KEY));
    assert!(!widens(&any, KEY));
    assert!(load(&named).unwrap().cell_part().load().unwrap().cell().sign_commits().is_some());
}

#[test]
fn a_cell_is_told_cellgates_key_for_the_hosts_of_logins_only() {
    let rules = rule("hosts = ['**.a.test', '10.1.0.0/20']")
        + &rule("hosts = ['b.test']\nports = [22, 443, '2000-3000']");
    let policy =
        load(&format!("{KEY}{rules}[[allow]]\nprograms = ['*']\nhosts = ['c.test']\nports = [22]")).unwrap();
    let setup = policy.ssh_setup(|| "KEY".into()).unwrap();

    let places: Vec<_> = setup.known_hosts().lines().map(|line| line.replace(" KEY cellgate", "")).collect();
    assert_eq!(places, ["*.a.test", "10.1.*", "[b.test]:*", "b.test", "[b.test]:443"]);
    assert!(setup.covers("x.y.a.test") && !setup.covers("c.test"));
    assert!(load(KEY).unwrap().ssh_setup(String::new).is_none());
}
