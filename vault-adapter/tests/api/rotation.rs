//! Values that change while a cell runs. The clock is tokio's, paused.

use std::time::Duration;

use tokio::time::advance;

use crate::fixture::{KEY, Owner};

const FROM_FILE: &str = "from = 'file:key'\ninject = 'bearer'";

#[tokio::test(start_paused = true)]
async fn a_value_is_cached_until_it_expires_and_the_old_one_stays_masked() {
    let owner = Owner::new();
    let cell = owner.open(FROM_FILE).await.unwrap();
    assert!(!cell.masks("the-second-key"));
    owner.write("key", "the-second-key");

    advance(Duration::from_secs(299)).await;
    assert_eq!(cell.bearer().await.unwrap(), KEY);
    advance(Duration::from_secs(1)).await;
    assert_eq!(cell.bearer().await.unwrap(), "the-second-key");
    assert!(cell.masks("the-second-key") && cell.masks(KEY));
}

#[tokio::test(start_paused = true)]
async fn a_rejection_drops_the_value_but_not_twice_in_a_row() {
    let owner = Owner::new();
    let cell = owner.open(FROM_FILE).await.unwrap();

    for (wait, written, expected) in
        [(0, "second-key", "second-key"), (9, "third-key", "second-key"), (1, "fourth-key", "fourth-key")]
    {
        advance(Duration::from_secs(wait)).await;
        owner.write("key", written);
        cell.vault.rejected(cell.permit().terms());

        assert_eq!(cell.bearer().await.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_value_is_not_used_while_its_store_is_down() {
    let owner = Owner::new();
    let cell = owner.open(FROM_FILE).await.unwrap();
    std::fs::remove_file(owner.path("key")).unwrap();
    advance(Duration::from_secs(300)).await;

    assert!(cell.bearer().await.unwrap_err().contains("cannot be read"));

    owner.write("key", "back-again");
    advance(Duration::from_secs(1)).await;
    assert_eq!(cell.bearer().await.unwrap(), "back-again");
}

#[tokio::test(start_paused = true)]
async fn ttl_says_how_long_a_value_is_cached() {
    let owner = Owner::new();
    let cell = owner.open(&format!("{FROM_FILE}\nttl = '2s'")).await.unwrap();
    owner.write("key", "the-second-key");

    assert_eq!(cell.bearer().await.unwrap(), KEY);
    advance(Duration::from_secs(2)).await;
    assert_eq!(cell.bearer().await.unwrap(), "the-second-key");
}
