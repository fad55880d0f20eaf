//! The secrets of one cell.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use cellgate_policy_lang::{Grant, Host, Policy, Secret, SecretKind, Terms};
use http::request::Parts;
use http::{HeaderValue, Request};
use http_body::Body;
use jiff::Timestamp;
use parking_lot::Mutex;
use russh::client::{Handle, Handler};
use rustls::sign::CertifiedKey;

use crate::client::Client;
use crate::error::{ForeignCredential, Problem, VaultError};
use crate::issuer::{Credential, Issuer};
use crate::lease::Lease;
use crate::login::{Channel, Password, url};
use crate::owner::{Login, OwnerDialler};
use crate::scrub::{KnownValues, Scrubber, Speaker};
use crate::sigv4::Resigning;
use crate::slot::{self, Claim, Injection};
use crate::ssh::{self, ObjectSigner};
use crate::store::{Reach, Store, Stores, Supplied};
use crate::{BoxError, EmbeddedStore, KeyIssue, Outgoing, Surroundings};

/// The only way to put a vault's secrets in a request. Each vault has one, which the checkpoint keeps to itself.
#[derive(Debug)]
pub struct Injector(Arc<Vault>);

/// Holds the secrets of one policy.
pub struct Vault {
    policy: Arc<Policy>,
    /// By name. An optional secret that was absent at the start has none.
    leases: BTreeMap<String, Arc<Lease>>,
    parent_login: Option<Arc<Lease>>,
    /// Present if the cell may sign.
    commit_key: Option<Arc<Lease>>,
    stores: Arc<Stores>,
    ledger: Arc<KnownValues>,
    /// The vaults of the cell's earlier policies, which last while a request uses them.
    earlier: Mutex<Vec<Weak<Self>>>,
}

impl Vault {
    /// Fetches every secret once, so that one that is missing stops the cell from starting.
    pub async fn open(policy: Arc<Policy>, surroundings: Surroundings) -> Result<Injector, VaultError> {
        Self::open_with(policy, surroundings, &Supplied::default()).await
    }

    /// The same, for a cell that was given values.
    pub async fn open_with(
        policy: Arc<Policy>,
        surroundings: Surroundings,
        supplied: &Supplied,
    ) -> Result<Injector, VaultError> {
        let ledger = Arc::new(KnownValues::new(Arc::clone(&policy)));
        let (stores, parent_login) = open_stores(&policy, surroundings, supplied, &ledger).await?;
        let (leases, commit_key) = match open_leases(&policy, &stores, parent_login.clone(), &ledger).await {
            Ok(opened) => opened,
            Err(error) => {
                stores.close().await;
                return Err(error);
            }
        };
        Ok(Injector(Arc::new(Self {
            policy,
            leases,
            parent_login,
            commit_key,
            stores,
            ledger,
            earlier: Mutex::default(),
        })))
    }

    /// The owner's dialler under `policy`. Of its secrets, only the parent proxy's is fetched.
    pub async fn open_dialler(
        policy: Arc<Policy>,
        surroundings: Surroundings,
    ) -> Result<OwnerDialler, VaultError> {
        let ledger = Arc::new(KnownValues::new(Arc::clone(&policy)));
        Ok(open_stores(&policy, surroundings, &Supplied::default(), &ledger).await?.0.client.dialler.clone())
    }

    /// The owner's dialler under this vault's policy.
    pub fn dialler(&self) -> &OwnerDialler {
        &self.stores.client.dialler
    }

    /// Takes over from the vault of a cell's earlier policy, whose values must stay masked.
    pub fn succeed(&self, earlier: &Arc<Self>) {
        self.ledger.join(&earlier.ledger);
        let mut line = earlier.earlier.lock().clone();
        line.retain(|vault| vault.strong_count() > 0);
        line.push(Arc::downgrade(earlier));
        *self.earlier.lock() = line;
        for (name, lease) in &self.leases {
            if let Some(same) = earlier.leases.get(name).filter(|other| other.secret() == lease.secret()) {
                lease.sessions.inherit(&same.sessions);
            }
        }
    }

    /// False for an optional secret that was absent at the start. Its rules add nothing.
    pub fn holds(&self, secret: &Secret) -> bool {
        self.leases.contains_key(secret.name())
    }

    /// What the owner should know before the cell starts.
    pub fn warnings(&self) -> Vec<String> {
        let short = self.policy.secrets().iter().filter(|secret| self.ledger.has_short_value(secret));
        let warning = |secret: &Arc<Secret>| {
            format!(
                "secret `{}` is very short or a plain word, so unrelated text in responses may be masked too",
                secret.name()
            )
        };
        let lapsed = self.leases.values().filter_map(|lease| lease.failure());
        short.map(warning).chain(lapsed.map(|error| error.to_string())).collect()
    }

    /// Waits for any exchange of a refresh token to end. Call it before exit, or the successor is lost.
    pub async fn settle(&self) {
        for lease in self
            .leases
            .values()
            .filter(|lease| matches!(lease.secret().kind(), SecretKind::OAuth2(_) | SecretKind::SignIn(_)))
        {
            lease.settle().await;
        }
    }

    /// Settles, and gives back the logins and leases that the cell took out under any of its policies.
    pub async fn close(&self) {
        let earlier: Vec<_> = self.earlier.lock().iter().filter_map(Weak::upgrade).collect();
        for vault in earlier.iter().map(|vault| &**vault).chain([self]) {
            vault.settle().await;
            vault.stores.close().await;
            // Last, since the way to the other stores may need it.
            if let Some(login) = &vault.parent_login {
                login.stores().close().await;
            }
        }
    }

    /// The variables to set in the cell, with their placeholders.
    pub fn placeholder_variables(&self) -> Vec<(String, String)> {
        let secrets = self.leases.values().map(|lease| lease.secret());
        let value = |name: &str, secret: &Secret| {
            let url = self.ledger.stand_in_url(secret).filter(|_| url::belongs_in(name, secret));
            url.unwrap_or_else(|| secret.placeholder().into())
        };
        secrets
            .flat_map(|secret| secret.env().iter().map(|name| (name.clone(), value(name, secret))))
            .collect()
    }

    /// The files to create in the cell, relative to its home, with their contents.
    pub fn placeholder_files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let files = self.leases.values().filter_map(|lease| lease.secret().file());
        files.map(|file| (file.path().into(), file.contents().into())).collect()
    }

    /// `text`, which the cell is to see, with placeholders for the secrets in it. `None` if it holds none.
    pub fn with_placeholders(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.ledger.with_placeholders(text)
    }

    /// If a secret's value ends with `ending`, as many of its placeholder's last characters.
    pub fn placeholder_ending(&self, ending: &str) -> Option<String> {
        let secret = self.policy.secrets().iter().find(|secret| self.ledger.has_ending(secret, ending))?;
        let placeholder = secret.placeholder();
        placeholder.get(placeholder.len().saturating_sub(ending.len())..).map(str::to_owned)
    }

    /// The files and folders that the cell must not read.
    pub fn private_paths(&self) -> Vec<PathBuf> {
        self.across_stores(|store| store.private_paths()).filter(|path| path.exists()).collect()
    }

    /// The owner's variables that must not be passed into the cell.
    pub fn private_variables(&self) -> Vec<String> {
        self.across_stores(|store| store.private_variables()).collect()
    }

    /// Refuses a request that brings someone else's credential. Fetches nothing.
    pub fn screen(&self, terms: &Terms, head: &Parts) -> Result<(), ForeignCredential> {
        if terms.grants().is_empty() {
            return Ok(());
        }
        Injection::new(&self.claims(terms, head), head).map(drop)
    }

    /// The origin answered 401, so the next request should fetch its secrets afresh.
    pub fn rejected(&self, terms: &Terms) {
        terms
            .grants()
            .iter()
            .flat_map(|grant| self.lease_of(grant.secret()))
            .for_each(|lease| lease.reject());
    }

    /// The `Proxy-Authorization` header for the parent proxy, if it takes one.
    pub async fn parent_authorization(&self) -> Result<Option<HeaderValue>, VaultError> {
        match &self.parent_login {
            Some(login) => login.proxy_authorization().await.map(Some),
            None => Ok(None),
        }
    }

    /// Masks every present or recent value of the secrets bound to `host`; `None` if it has none.
    /// It also masks the values that are fetched later.
    pub fn scrubber(&self, host: &Host) -> Option<Arc<Scrubber>> {
        self.ledger.scrubber_for(&Speaker::Host(host.clone()))
    }

    /// As [`Vault::scrubber`], and masks the parent proxy's credential too, which its error pages may echo.
    pub fn scrubber_via_parent(&self, host: &Host) -> Option<Arc<Scrubber>> {
        self.ledger.scrubber_for(&Speaker::HostViaParent(host.clone()))
    }

    /// `path` with any secret in it masked.
    pub fn loggable_path<'a>(&self, path: &'a str) -> Cow<'a, str> {
        match self.ledger.scrubber_for(&Speaker::Anyone).and_then(|scrubber| scrubber.mask(path.as_bytes())) {
            Some(masked) => String::from_utf8_lossy(&masked).into_owned().into(),
            None => path.into(),
        }
    }

    fn claims<'a>(&self, terms: &'a Terms, head: &Parts) -> Vec<Claim<'a>> {
        let claims = terms.grants().iter().map(|grant| Claim {
            secret: grant.secret(),
            inject: grant.inject(),
            is_absent: grant.secret().is_optional() && !self.holds(grant.secret()),
        });
        let mut claims: Vec<_> = claims.collect();
        slot::choose_one_account(&mut claims, head, |secret| {
            let mut sign_ins = self.policy.agents().flat_map(|agent| &agent.habits().sign_ins);
            secret.is_optional() || sign_ins.any(|sign_in| sign_in.secret == secret.name())
        });
        claims
    }

    /// `None` for an optional secret that is absent.
    async fn credential_of(&self, grant: &Grant) -> Result<Option<Arc<Credential>>, VaultError> {
        if grant.secret().is_optional() && !self.holds(grant.secret()) {
            return Ok(None);
        }
        self.lease_of(grant.secret())?.credential().await.map(Some)
    }

    /// A secret of the same name in another policy may be bound to other hosts, so a name is not enough.
    fn lease_of(&self, secret: &Secret) -> Result<&Arc<Lease>, VaultError> {
        let lease = self.leases.get(secret.name()).filter(|lease| std::ptr::eq(lease.secret(), secret));
        lease.ok_or_else(|| VaultError::new(secret, Problem::OtherPolicy))
    }

    fn across_stores<T: Ord>(&self, list: impl Fn(&dyn Store) -> Vec<T>) -> impl Iterator<Item = T> {
        let declared = self.policy.secrets().iter().map(|secret| &**secret);
        let sources =
            declared.chain(self.commit_key.as_ref().map(|key| key.secret())).flat_map(Secret::all_sources);
        sources.flat_map(|source| list(&*self.stores.open(source))).collect::<BTreeSet<_>>().into_iter()
    }
}

impl Injector {
    /// The rest of the vault, which gives no secret to any origin.
    pub fn vault(&self) -> &Arc<Vault> {
        &self.0
    }

    /// The password that `grant` logs in to a database with, over `channel`.
    pub async fn password(&self, grant: &Grant, channel: Channel) -> Result<Password, VaultError> {
        let value = match self.0.credential_of(grant).await? {
            Some(credential) => credential.token().map_err(|it| VaultError::new(grant.secret(), it))?.clone(),
            None => "".into(),
        };
        Ok(Password::new(value, channel))
    }

    /// Logs in on `session` with the key that `grant` gives, as its user. False if the server does not take it.
    pub async fn log_in_by_ssh<H: Handler>(
        &self,
        grant: &Grant,
        session: &mut Handle<H>,
    ) -> Result<bool, VaultError> {
        let blame = |problem| VaultError::new(grant.secret(), problem);
        let (_, user) = grant.inject().login().ok_or(Problem::WrongKind).map_err(blame)?;
        let credential = self.0.credential_of(grant).await?.ok_or(Problem::NoneHoldsIt).map_err(blame)?;
        let is_accepted = credential.ssh_key().map_err(blame)?.log_in(session, user).await.map_err(blame)?;
        if !is_accepted {
            self.0.lease_of(grant.secret())?.reject();
        }
        Ok(is_accepted)
    }

    /// `None` unless the cell may have git objects signed.
    pub async fn object_signer(&self) -> Result<Option<ObjectSigner>, VaultError> {
        let Some(lease) = &self.0.commit_key else { return Ok(None) };
        let (credential, blame) =
            (lease.credential().await?, |problem| VaultError::new(lease.secret(), problem));
        credential.ssh_key().map_err(blame)?.for_objects(lease.secret()).await.map(Some).map_err(blame)
    }

    /// The client certificate that `terms` grant, if any.
    pub async fn client_certificate(&self, terms: &Terms) -> Result<Option<Arc<CertifiedKey>>, VaultError> {
        let Some(grant) = terms.certificate_grant() else {
            return Ok(None);
        };
        match self.0.credential_of(grant).await?.as_deref() {
            None => Ok(None),
            Some(Credential::Certificate(key)) => Ok(Some(Arc::clone(key))),
            Some(_) => Err(VaultError::new(grant.secret(), Problem::WrongKind)),
        }
    }

    /// Adds the secrets that `terms` grant. The request must be in origin form, with a `Host` header,
    /// and must not be changed afterwards, since it may be signed. `reserve` is asked before any of a body is
    /// held for signing, and what it gives is kept for as long as that is. The request may get a [`KeyIssue`].
    pub async fn inject<B, F: Future<Output = Option<impl Send + 'static>>>(
        &self,
        terms: &Terms,
        request: Request<B>,
        reserve: impl FnOnce(usize) -> F,
    ) -> Result<Request<Outgoing<B>>, VaultError>
    where
        B: Body<Data = Bytes> + Send + Unpin + 'static,
        B::Error: Into<BoxError>,
    {
        let Some(first) = terms.grants().first() else { return Ok(request.map(Outgoing::unchanged)) };
        let blame = |secret| move |problem| VaultError::new(secret, problem);
        let (mut head, body) = request.into_parts();
        let claims = self.0.claims(terms, &head);
        let injection =
            Injection::new(&claims, &head).map_err(Problem::Foreign).map_err(blame(first.secret()))?;

        let mut signing = None;
        for (claim, grant) in claims.iter().zip(terms.grants()).filter(|(claim, _)| injection.fills(claim)) {
            let lease = self.0.lease_of(claim.secret)?;
            let credential = lease.credential().await?;
            if let SecretKind::Aws(settings) = claim.secret.kind() {
                let resigning = Resigning::begin(&mut head, settings, Timestamp::now());
                let resigning = resigning.map_err(blame(claim.secret))?;
                signing = resigning.map(|resigning| (resigning, credential, lease, grant.secret()));
            } else {
                let filled = credential.token().and_then(|token| slot::fill(&mut head, claim.inject, token));
                filled.map_err(blame(claim.secret))?;
            }
        }
        injection.clear(&mut head).map_err(blame(first.secret()))?;

        // A signature covers all of the above, so it comes last. Boxed, to keep every other request's future small.
        let body = match signing {
            None => Outgoing::unchanged(body),
            Some((resigning, credential, lease, shared)) => {
                let secret = &**shared;
                let session = lease.sessions.find(secret, &resigning.key_id).map_err(blame(secret))?;
                if let Some((_, token)) = session.as_ref().and_then(|keys| keys.session_token.as_ref()) {
                    self.0.ledger.remember_session(secret, token);
                }
                if let Some(token_header) = resigning.asks_for_keys(&head) {
                    let (secret, sessions) = (Arc::clone(shared), Arc::clone(&lease.sessions));
                    head.extensions.insert(KeyIssue { secret, sessions, token_header });
                }
                let keys =
                    session.as_deref().map_or_else(|| credential.aws_keys(), Ok).map_err(blame(secret))?;
                let signed = resigning.finish(&mut head, body, keys, reserve, Timestamp::now);
                Box::pin(signed).await.map_err(blame(secret))?
            }
        };
        Ok(Request::from_parts(head, body))
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Vault").field("secrets", &self.leases.keys()).finish_non_exhaustive()
    }
}

/// The way to the stores may lead through the parent proxy, so its secret comes first, and is given too.
async fn open_stores(
    policy: &Policy,
    Surroundings { state_dir, cell_writable, tls }: Surroundings,
    supplied: &Supplied,
    ledger: &Arc<KnownValues>,
) -> Result<(Arc<Stores>, Option<Arc<Lease>>), VaultError> {
    let embedded = Arc::new(EmbeddedStore::new(&state_dir));
    let stores_with = |login: Option<Arc<Lease>>| {
        let login = login.map(|lease| -> Login {
            Arc::new(move || {
                let lease = Arc::clone(&lease);
                Box::pin(async move { Ok(lease.proxy_authorization().await?) })
            })
        });
        let client = Client {
            dialler: OwnerDialler::of_policy(policy.upstream().proxy(), login),
            tls: Arc::clone(&tls),
        };
        Arc::new(Stores::new(client, Arc::clone(&embedded), Reach::new(&cell_writable), supplied.clone()))
    };
    let login = match parent_secret(policy) {
        Some(secret) => lease(secret, stores_with(None), ledger).await?,
        None => None,
    };
    Ok((stores_with(login.clone()), login))
}

/// By name, and the one that signs commits.
async fn open_leases(
    policy: &Policy,
    stores: &Arc<Stores>,
    parent_login: Option<Arc<Lease>>,
    ledger: &Arc<KnownValues>,
) -> Result<(BTreeMap<String, Arc<Lease>>, Option<Arc<Lease>>), VaultError> {
    let named = |lease: Arc<Lease>| (lease.secret().name().to_owned(), lease);
    let mut leases: BTreeMap<_, _> = parent_login.map(named).into_iter().collect();
    for secret in policy.secrets().iter().filter(|secret| parent_secret(policy) != Some(secret)) {
        leases.extend(lease(secret, Arc::clone(stores), ledger).await?.map(named));
    }
    let commit_key = match ssh::commit_key(policy, stores).await? {
        Some(secret) if policy.secrets().contains(&secret) => leases.get(secret.name()).cloned(),
        Some(secret) => lease(&secret, Arc::clone(stores), ledger).await?,
        None => None,
    };
    Ok((leases, commit_key))
}

fn parent_secret(policy: &Policy) -> Option<&Arc<Secret>> {
    policy.upstream().proxy()?.secret()
}

/// `None` if the secret is optional and its source holds nothing. A store that fails is an error even then.
async fn lease(
    secret: &Arc<Secret>,
    stores: Arc<Stores>,
    ledger: &Arc<KnownValues>,
) -> Result<Option<Arc<Lease>>, VaultError> {
    let lease = Lease::new(Issuer::new(Arc::clone(secret), stores, Arc::clone(ledger)));
    match lease.credential().await {
        Err(error) if secret.is_optional() && error.is_absence() => Ok(None),
        // The cell may have another way to sign in, and the owner can renew this one while it runs.
        Err(error) if secret.is_optional() && error.is_lapsed_sign_in() => Ok(Some(lease)),
        outcome => outcome.map(|_| Some(lease)),
    }
}
