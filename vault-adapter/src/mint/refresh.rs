//! Spends OAuth 2.0 refresh tokens, which may be good only once, and keeps their successors.

use cellgate_policy_lang::OAuth2;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::{Minted, oauth2};
use crate::error::Problem;
use crate::sigv4::sha256_hex;
use crate::store::Stores;

/// The line of refresh tokens that descends from the one the owner supplied. Its latest member is in the
/// embedded store, under a digest of the first, so a new token from the owner starts a new line.
#[derive(Default)]
pub(crate) struct RefreshTokens {
    /// A successor that could not be written to the store, and the line it belongs to.
    unsaved: Mutex<Option<(String, SecretString)>>,
}

impl RefreshTokens {
    /// `remember` is told of each refresh token other than `supplied`.
    pub(crate) async fn mint(
        &self,
        stores: &Stores,
        settings: &OAuth2,
        supplied: SecretString,
        client_secret: Option<&SecretString>,
        remember: impl Fn(&SecretString),
    ) -> Result<Minted, Problem> {
        let line = sha256_hex([&settings.token_url, "\n", supplied.expose_secret()].concat().as_bytes());
        let id = line.clone();
        let (_claim, saved) = stores.embedded.off_thread(move |store| store.claim_refresh_token(&id)).await?;
        let unsaved = self.unsaved.lock().clone().filter(|(other, _)| *other == line).map(|(_, token)| token);
        let current =
            unsaved.as_ref().or(saved.as_ref()).inspect(|token| remember(token)).unwrap_or(&supplied);

        let mut answer = oauth2::exchange(&stores.client, settings, client_secret, Some(current)).await?;
        let issued = answer.refresh_token.take().filter(|token| !token.expose_secret().is_empty());
        if let Some(successor) = issued.or(unsaved) {
            remember(&successor);
            self.keep(stores, line, successor).await?;
        }
        answer.minted()
    }

    async fn keep(&self, stores: &Stores, line: String, successor: SecretString) -> Result<(), Problem> {
        let (id, token) = (line.clone(), successor.clone());
        let saved = stores.embedded.off_thread(move |store| store.keep_refresh_token(&id, &token)).await;
        *self.unsaved.lock() = saved.is_err().then_some((line, successor));
        saved.map_err(|problem| Problem::RefreshTokenUnsaved(problem.into()))
    }
}
