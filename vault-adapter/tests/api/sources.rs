//! Reading values from variables and files.

use crate::fixture::{Cell, KEY, Owner, PLACEHOLDER};

const FROM_FILE: &str = "from = 'file:key'\ninject = 'bearer'";

#[tokio::test]
async fn a_variable_is_read_and_withheld_from_the_cell() {
    let cell =
        Owner::new().open("from = 'env:CARGO_PKG_NAME'\ninject = 'bearer'\nenv = 'API_KEY'").await.unwrap();

    assert_eq!(cell.bearer().await.unwrap(), env!("CARGO_PKG_NAME"));
    assert_eq!(cell.vault.private_variables(), ["CARGO_PKG_NAME"]);
    assert_eq!(cell.vault.placeholder_variables(), [("API_KEY".into(), PLACEHOLDER.into())]);
}

#[tokio::test]
async fn a_file_is_read_however_it_was_saved_and_hidden_from_the_cell() {
    let owner = Owner::new();
    let endings = ["", "\n", "\r\n", "\r", "\n\n", "\r\n\r\n", "\n  \n"];
    for (start, ending) in
        ["", "\u{feff}", "\n"].into_iter().flat_map(|start| endings.map(|end| (start, end)))
    {
        owner.write("key", format!("{start}{KEY}{ending}"));
        let command = format!("from = 'command:cat {}'\ninject = 'bearer'", owner.path("key").display());
        assert_eq!(owner.open(&command).await.unwrap().bearer().await.unwrap(), KEY, "{start:?} {ending:?}");
        let cell = owner.open(FROM_FILE).await.unwrap();

        assert_eq!(cell.bearer().await.unwrap(), KEY);
        assert_eq!(cell.vault.private_paths(), [owner.path("key")]);
    }
}

#[tokio::test]
async fn a_missing_secret_is_an_error_that_names_its_source() {
    let owner = Owner::new();

    assert_eq!(
        owner.failure("from = 'env:NOT_SET_ANYWHERE'\ninject = 'bearer'").await,
        "secret `api` (env:NOT_SET_ANYWHERE): $NOT_SET_ANYWHERE is not set; export it where cellgate starts"
    );
    let missing = owner.failure("from = 'file:nowhere'\ninject = 'bearer'").await;
    assert!(missing.contains(owner.path("nowhere").to_str().unwrap()), "{missing}");
}

#[tokio::test]
async fn an_unusable_value_is_an_error_that_does_not_print_it() {
    let owner = Owner::new();
    for (contents, cause) in [
        (b"hunter2\r\nx-evil: 1".to_vec(), "line break"),
        (b"\"hunter2\"\n".to_vec(), "quotes around it"),
        (b" 'hunter2'".to_vec(), "quotes around it"),
        ("“hunter2”".into(), "quotes around it"),
        (b"hunter2 \n".to_vec(), "ends with a space"),
        (b"\thunter2".to_vec(), "ends with a space"),
        ("hunter2\u{a0}".into(), "ends with a space"),
        ("\u{200b}hunter2".into(), "invisible character"),
        (b"\xff\xfeh\0u\0".to_vec(), "UTF-16"),
        (b"hunter2\xff".to_vec(), "not UTF-8"),
        (b"hunter2".repeat(10_000), "larger than"),
        (b"\n".to_vec(), "empty"),
    ] {
        owner.write("key", contents);
        let error = owner.open(FROM_FILE).await.err().unwrap();
        let shown = format!("{error} {error:?}");

        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{shown}");
    }
}

#[tokio::test]
async fn what_an_earlier_release_stored_is_tidied_as_it_is_read() {
    let owner = Owner::new();
    let store = cellgate_vault_adapter::EmbeddedStore::new(&owner.path("state"));
    store.set("api", &format!("\u{feff}{KEY}\r\n").into()).unwrap();

    assert_eq!(
        owner.open("from = 'store:api'\ninject = 'bearer'").await.unwrap().bearer().await.unwrap(),
        KEY
    );
}

#[tokio::test]
async fn only_a_host_that_the_secret_is_bound_to_has_a_scrubber() {
    let cell = Cell::with("inject = 'bearer'").await;

    assert!(cell.masks(KEY));
    assert!(cell.vault.scrubber(&"other.test".parse().unwrap()).is_none());
}

#[tokio::test]
async fn a_secret_is_in_no_logged_path_and_no_debug_output() {
    let cell = Cell::with("inject = 'bearer'").await;

    assert_eq!(cell.vault.loggable_path(&format!("/a/{KEY}/b")), format!("/a/{}/b", "*".repeat(KEY.len())));
    assert_eq!(cell.vault.loggable_path("/v1/models"), "/v1/models");
    assert!(!format!("{:?} {:?}", cell.vault, cell.get("/", &[]).await).contains(KEY));
}

#[tokio::test]
async fn the_parent_proxy_gets_its_secret_as_basic() {
    let owner = Owner::new();
    owner.write("proxy", "Aladdin:open sesame");
    let parent = "[secret.parent]\nfrom = 'file:proxy'\n[upstream]\nproxy = 'http://proxy.test:3128'";
    let cell = owner.open(&format!("{FROM_FILE}\n{parent}\nproxy_secret = 'parent'")).await.unwrap();

    assert_eq!(
        cell.vault.parent_authorization().await.unwrap().unwrap(),
        "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="
    );
    let host = "other.test".parse().unwrap();
    assert_eq!(cell.vault.scrubber_via_parent(&host).unwrap().mask(b"open sesame").unwrap(), b"***********");
    assert!(cell.vault.scrubber(&host).is_none());
}

#[test]
fn every_example_in_the_manual_is_a_valid_policy() {
    let blocks = include_str!("../../../docs/secrets.md").split("```toml\n").skip(1);
    let examples: Vec<_> = blocks.map(|block| block.split_once("```").unwrap().0).collect();

    assert!(examples.len() > 10);
    for example in examples {
        let text = format!("version = 1\n{}", example.trim_start_matches("version = 1"));
        if let Err(mistakes) = cellgate_policy_lang::Policy::parse("example.toml".as_ref(), &text) {
            panic!("{mistakes}");
        }
    }
}
