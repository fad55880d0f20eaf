//! What the cell is given, also when a secret is absent.

use crate::fixture::{Cell, KEY, Owner, PLACEHOLDER, values};

#[tokio::test]
async fn a_placeholder_takes_the_shape_that_a_client_checks_for() {
    for (written, expected) in [
        ("{ prefix = 'sk-ant-api03-' }", "sk-ant-api03-cellgateplaceholderapi"),
        ("{ prefix = 'ghp_', length = 40 }", "ghp_cellgateplaceholderapi00000000000000"),
        ("{ prefix = 'AKIA', length = 20 }", "AKIAcellgateplacehol"),
        ("'00000000-0000-0000'", "00000000-0000-0000"),
    ] {
        let cell = Cell::with(&format!("inject = 'bearer'\nenv = ['A', 'B']\nplaceholder = {written}")).await;
        let sent = cell.get("/", &[("authorization", &format!("Bearer {expected}"))]).await.unwrap();

        assert_eq!(cell.vault.placeholder_variables(), ["A", "B"].map(|name| (name.into(), expected.into())));
        assert_eq!(values(&sent, "authorization"), [format!("Bearer {KEY}")]);
    }
}

#[tokio::test]
async fn a_placeholder_can_be_delivered_in_a_file() {
    for (written, expected) in [
        ("'~/.tool/auth'", format!("{PLACEHOLDER}\n")),
        (
            r#"{ path = '.tool/auth', template = '{"key": "{placeholder}"}' }"#,
            format!(r#"{{"key": "{PLACEHOLDER}"}}"#),
        ),
    ] {
        let cell = Cell::with(&format!("inject = 'bearer'\nfile = {written}")).await;

        assert_eq!(cell.vault.placeholder_files(), [(".tool/auth".into(), expected.into_bytes())]);
    }
}

#[tokio::test]
async fn the_real_value_cannot_be_the_placeholder() {
    let error =
        Owner::new().failure(&format!("from = 'file:key'\ninject = 'bearer'\nplaceholder = '{KEY}'")).await;

    assert!(error.contains("same as the placeholder") && !error.contains(KEY), "{error}");
}

#[tokio::test]
async fn an_absent_optional_secret_adds_nothing_and_still_keeps_other_keys_out() {
    for source in ["env:NOT_SET_ANYWHERE", "file:nowhere", "store:nothing"] {
        let keys =
            format!("from = '{source}'\noptional = true\ninject = 'bearer'\nenv = 'KEY'\nfile = 'key'");
        let cell = Owner::new().open(&keys).await.unwrap();
        let replacing = Owner::new().open(&format!("{keys}\nforeign = 'replace'")).await.unwrap();
        let theirs = [("authorization", "Bearer theirs")];

        assert!(cell.vault.placeholder_variables().is_empty() && cell.vault.placeholder_files().is_empty());
        assert_eq!(values(&cell.get("/", &[]).await.unwrap(), "authorization"), [""; 0]);
        assert!(cell.get("/", &theirs).await.is_err());
        assert_eq!(values(&replacing.get("/", &theirs).await.unwrap(), "authorization"), [""; 0]);
    }
}

#[tokio::test]
async fn a_host_can_take_either_of_two_optional_secrets() {
    let token = "from = 'env:NOT_SET_ANYWHERE'\noptional = true\ninject = 'bearer'";
    let key = "[secret.key]\nfrom = 'file:key'\noptional = true\ninject = { header = 'x-api-key' }";
    let rule = "[[allow]]\nprograms = ['*']\nhosts = ['api.test']\nsecret = 'key'";
    let cell = Owner::new().open(&format!("{token}\n{key}\n{rule}")).await.unwrap();
    let sent = cell.get("/", &[("x-api-key", "cellgate-placeholder-key")]).await.unwrap();

    assert_eq!([values(&sent, "x-api-key"), values(&sent, "authorization")], [vec![KEY], vec![]]);
}

#[tokio::test]
async fn a_store_that_fails_is_not_mistaken_for_an_absent_secret() {
    let error = Owner::new().failure("from = 'command:false'\noptional = true\ninject = 'bearer'").await;

    assert!(error.contains("the command failed"), "{error}");
}

#[tokio::test]
async fn a_file_that_the_cell_could_create_is_never_optional() {
    let owner = Owner::new();
    std::fs::create_dir(owner.path("work")).unwrap();
    let error = owner.failure("from = 'file:work/keys/api'\noptional = true\ninject = 'bearer'").await;

    assert!(error.contains("cannot be optional"), "{error}");
}
