//! The embedded store.

use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use cellgate_vault_adapter::EmbeddedStore;

use crate::fixture::{KEY, Owner};

const FROM_STORE: &str = "from = 'store:api'\ninject = 'bearer'";

fn store(owner: &Owner) -> EmbeddedStore {
    EmbeddedStore::new(&owner.path("state"))
}

/// An owner whose store is the one checked in. Its key protects nothing else.
fn with_sample() -> Owner {
    let owner = Owner::new();
    fs::create_dir_all(owner.path("state/secrets")).unwrap();
    owner.write("state/secrets/key", include_bytes!("../samples/format-1/key"));
    owner.write("state/secrets/store.age", include_bytes!("../samples/format-1/store.age"));
    owner
}

#[tokio::test]
async fn a_stored_secret_is_injected_and_is_on_disk_only_encrypted() {
    let owner = Owner::new();
    store(&owner).set("api", &KEY.into()).unwrap();
    let cell = owner.open(FROM_STORE).await.unwrap();

    assert_eq!(cell.bearer().await.unwrap(), KEY);
    assert_eq!(cell.vault.private_paths(), [owner.path("state/secrets")]);
    for entry in fs::read_dir(owner.path("state/secrets")).unwrap().map(Result::unwrap) {
        assert!(!String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).contains(KEY));
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn a_removed_secret_is_an_error_that_says_how_to_add_it() {
    let owner = Owner::new();
    store(&owner).set("api", &KEY.into()).unwrap();

    assert_eq!([store(&owner).remove("api").unwrap(), store(&owner).remove("api").unwrap()], [true, false]);
    assert!(owner.failure(FROM_STORE).await.contains("run `cellgate secret set api`"));
}

#[tokio::test]
async fn a_store_in_format_1_stays_readable() {
    let owner = with_sample();

    assert_eq!(store(&owner).names().unwrap(), ["api", "other"]);
    assert_eq!(owner.open(FROM_STORE).await.unwrap().bearer().await.unwrap(), "sample-value-1");
}

#[test]
fn writers_at_the_same_time_lose_nothing() {
    let owner = Owner::new();
    let names = ["a", "b", "c", "d", "e", "f"];
    thread::scope(|scope| {
        for name in names {
            let store = store(&owner);
            scope.spawn(move || store.set(name, &KEY.into()).unwrap());
        }
    });

    assert_eq!(store(&owner).names().unwrap(), names);
}

#[test]
fn a_store_that_cannot_be_read_is_never_overwritten() {
    let key: age::pq::Identity = include_str!("../samples/format-1/key").trim().parse().unwrap();
    let newer = age::encrypt(&key.to_public(), br#"{"version": 2, "entries": []}"#).unwrap();

    for (file, contents, cause) in [
        ("store.age", Some(newer), "format 2"),
        ("store.age", Some(b"cut short".to_vec()), "damaged"),
        ("key", Some(b"not a key".to_vec()), "damaged"),
        ("key", None, "missing"),
    ] {
        let owner = with_sample();
        let path = owner.path("state/secrets").join(file);
        contents.map_or_else(|| fs::remove_file(&path), |contents| fs::write(&path, contents)).unwrap();
        let files = || ["key", "store.age"].map(|file| fs::read(owner.path("state/secrets").join(file)).ok());
        let before = files();

        let error = store(&owner).set("new", &KEY.into()).unwrap_err().to_string();

        assert!(error.contains(cause), "{error}");
        assert!(files() == before, "{cause}");
    }
}
