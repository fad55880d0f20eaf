//! Invitations. `machines` takes their uses.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::database::{Database, Lane};

/// What the database enforces of an invitation, or finds it by.
pub struct Admission<'a> {
    /// Its id.
    pub id: &'a str,
    /// Whose OIDC tokens stand in for it.
    pub issuer: Option<&'a str>,
    /// `None` for any number.
    pub uses: Option<u32>,
    /// In milliseconds since 1970.
    pub expires: Option<i64>,
}

impl Database {
    /// One with the same id stays as it is.
    pub async fn add_invitation(&self, terms: &Admission<'_>, invitation: &impl Serialize) -> Result<()> {
        let Admission { id, issuer, uses, expires } = terms;
        let (sealed, uses) = (self.keys.seal(&sealed_as(id), invitation)?, uses.map(i64::from));
        let insert = "INSERT INTO invitations VALUES ($1, $2, $3, to_timestamp($4::bigint / 1000.0), $5)
            ON CONFLICT DO NOTHING";
        self.work(Lane::General).await?.last(insert, &[id, issuer, &uses, expires, &sealed]).await.map(drop)
    }

    /// Those that can still be used, with the uses that each has left: all, or only those of an id or an issuer.
    pub async fn invitations<T: DeserializeOwned>(
        &self,
        id: Option<&str>,
        issuer: Option<&str>,
    ) -> Result<Vec<(T, Option<u32>)>> {
        let select = match (id, issuer) {
            (Some(_), _) => "SELECT id, sealed, uses_left, expires < now() FROM invitations WHERE id = $1",
            (_, Some(_)) => {
                "SELECT id, sealed, uses_left, expires < now() FROM invitations WHERE issuer = $1"
            }
            _ => "SELECT id, sealed, uses_left, expires < now() FROM invitations WHERE $1::text IS NULL",
        };
        let mut found = Vec::new();
        for row in self.work(Lane::General).await?.last(select, &[&id.or(issuer)]).await? {
            let left = row.get::<_, Option<i64>>(2).map(|left| u32::try_from(left).unwrap_or(0));
            if left != Some(0) && row.get::<_, Option<bool>>(3) != Some(true) {
                found.push((self.keys.open(&sealed_as(row.get(0)), row.get(1))?, left));
            }
        }
        Ok(found)
    }

    /// One that is not there is no error.
    pub async fn remove_invitation(&self, id: &str) -> Result<()> {
        self.work(Lane::General).await?.last("DELETE FROM invitations WHERE id = $1", &[&id]).await.map(drop)
    }
}

fn sealed_as(id: &str) -> String {
    format!("invitation {id}")
}
