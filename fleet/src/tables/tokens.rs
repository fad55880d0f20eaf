//! The API's tokens, and the key that machines know the fleet by.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::database::{Database, Lane};

const PAIRING_KEY: &str = "the pairing key";

impl Database {
    /// By name: all, or only the one that is named.
    pub async fn tokens<T: DeserializeOwned>(&self, name: Option<&str>) -> Result<Vec<T>> {
        let select = "SELECT name, sealed FROM tokens WHERE $1::text IS NULL OR name = $1 ORDER BY name";
        let rows = self.work(Lane::General).await?.last(select, &[&name]).await?;
        rows.iter().map(|row| self.keys.open(&sealed_as(row.get(0)), row.get(1))).collect()
    }

    /// False if there is one of that name.
    pub async fn add_token(&self, name: &str, token: &impl Serialize) -> Result<bool> {
        let sealed = self.keys.seal(&sealed_as(name), token)?;
        let insert = "INSERT INTO tokens VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1";
        Ok(!self.work(Lane::General).await?.last(insert, &[&name, &sealed]).await?.is_empty())
    }

    /// One that is not there is no error.
    pub async fn remove_token(&self, name: &str) -> Result<()> {
        self.work(Lane::General).await?.last("DELETE FROM tokens WHERE name = $1", &[&name]).await.map(drop)
    }

    /// The fleet's pairing key. If it has none, it takes the one that is offered.
    pub async fn pairing_key(&self, offered: Option<&str>) -> Result<Option<String>> {
        let offered = offered.map(|key| self.keys.seal(PAIRING_KEY, &key)).transpose()?;
        let update = "UPDATE fleet SET sealed_pairing_key = coalesce(sealed_pairing_key, $1) RETURNING sealed_pairing_key";
        let rows = self.work(Lane::General).await?.last(update, &[&offered]).await?;
        rows.first().and_then(|row| row.get(0)).map(|sealed| self.keys.open(PAIRING_KEY, sealed)).transpose()
    }
}

fn sealed_as(name: &str) -> String {
    format!("token {name}")
}
