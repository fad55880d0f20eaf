//! The database's URL. TLS is verified, or it is not used at all.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Roots;
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::Result;
use crate::error::{DatabaseError, explained};

const FORM: &str = "write postgres://USER@HOST:PORT/DATABASE, with any special character of a password percent-encoded. \
    Its parameters may be host, hostaddr, port, user, password, dbname, options, application_name, channel_binding, \
    connect_timeout, sslmode, sslrootcert, sslcert and sslkey";
/// For each host, so that the next is tried in time.
const CONNECT_TIME: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// Where the database is, and how to log in. It displays without the password.
#[derive(Clone)]
pub struct Address {
    config: Config,
    tls: MakeRustlsConnect,
}

/// The parameters that the driver does not know, or would take more lightly.
#[derive(Default)]
struct Tls {
    mode: Option<String>,
    roots: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Address {
    /// `password` is for a URL that has none.
    pub fn new(url: &str, password: Option<String>) -> Result<Self> {
        let (url, tls) = Tls::taken_from(url.trim()).ok_or_else(|| bad(FORM))?;
        // The driver's own message could quote a piece of the password.
        let mut config: Config = url.parse().map_err(|_| bad(FORM))?;
        if config.get_hosts().is_empty() {
            return Err(bad("it names no host. For a Unix socket, add ?host=/var/run/postgresql"));
        }
        if let (None, Some(password)) = (config.get_password(), password) {
            config.password(password);
        }
        let is_secured = match tls.mode.as_deref() {
            Some("disable") => false,
            Some("require" | "verify-ca" | "verify-full") => true,
            None | Some("allow" | "prefer") => tls.roots.is_some() || !is_local(&config),
            Some(_) => return Err(bad("sslmode is verify-full or disable")),
        };
        if config.get_application_name().is_none() {
            config.application_name("cellgate");
        }
        let connect_time = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIME);
        config
            .ssl_mode(if is_secured { SslMode::Require } else { SslMode::Disable })
            .connect_timeout(connect_time)
            // A standby could be behind by a revocation.
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .keepalives_idle(PROBE_INTERVAL)
            .keepalives_interval(PROBE_INTERVAL)
            .tcp_user_timeout(3 * PROBE_INTERVAL);
        Ok(Self { config, tls: MakeRustlsConnect::new(tls.client()?) })
    }

    /// How long it may take to try every host.
    pub(crate) fn connect_time(&self) -> Duration {
        let hosts = u32::try_from(self.config.get_hosts().len()).unwrap_or(1);
        self.config.get_connect_timeout().unwrap_or(&CONNECT_TIME).saturating_mul(hosts + 1)
    }

    /// The connection ends when the client is dropped.
    pub(crate) async fn connect(&self) -> Result<Client> {
        #[expect(
            clippy::disallowed_methods,
            reason = "the driver dials the database, and tries each of its hosts"
        )]
        let connected = self.config.connect(self.tls.clone()).await;
        let (client, connection) =
            connected.map_err(|error| DatabaseError::Unreachable(self.to_string(), explained(&error)))?;
        tokio::spawn(connection);
        Ok(client)
    }
}

impl Tls {
    /// Also gives the URL without them.
    fn taken_from(url: &str) -> Option<(String, Self)> {
        let is_url = ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        // After a second `@`, the end of a password would pass for the host, which errors name.
        (is_url && url.matches('@').count() <= 1).then_some(())?;
        let (login, rest) = url.split_at(url.find('@').unwrap_or(0));
        // The same goes for one in the parameters.
        (!login.contains("password=")).then_some(())?;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut tls, mut others) = (Self::default(), Vec::new());
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=')?;
            let field = match name {
                "sslmode" => &mut tls.mode,
                "sslrootcert" => &mut tls.roots,
                "sslcert" => &mut tls.certificate,
                "sslkey" => &mut tls.key,
                _ => {
                    others.push(parameter);
                    continue;
                }
            };
            *field = Some(percent_decode_str(value).decode_utf8().ok()?.into_owned());
        }
        Some((format!("{login}{place}?{}", others.join("&")), tls))
    }

    fn client(&self) -> Result<ClientConfig> {
        let roots = match self.roots.as_deref() {
            None | Some("system") => Roots::load(&[])?,
            Some(file) => Roots::only(Path::new(file))?,
        };
        let mut config = ClientConfig::clone(&roots.client());
        match (&self.certificate, &self.key) {
            (None, None) => {}
            (Some(certificate), Some(key)) => {
                let read = || {
                    let chain = CertificateDer::pem_file_iter(certificate).ok()?.flatten().collect();
                    CertifiedKey::from_der(
                        chain,
                        PrivateKeyDer::from_pem_file(key).ok()?,
                        config.crypto_provider(),
                    )
                    .ok()
                };
                let identity = read()
                    .ok_or_else(|| bad("sslcert and sslkey must be a certificate and its key, in PEM"))?;
                config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
            }
            _ => return Err(bad("give both sslcert and sslkey")),
        }
        Ok(config)
    }
}

fn is_local(config: &Config) -> bool {
    let is_own = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback()),
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_own) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn bad(why: &str) -> DatabaseError {
    DatabaseError::BadUrl(why.to_owned())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(folder) => folder.display().to_string(),
        };
        let hosts: Vec<_> = self.config.get_hosts().iter().map(name).collect();
        let database = self.config.get_dbname().or(self.config.get_user()).unwrap_or_default();
        write!(f, "`{database}` at {}", hosts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_or_a_plain_word_goes_without_tls() {
        for (rest, is_secured) in [
            ("127.0.0.1/a", false),
            ("[::1]:5433/a", false),
            ("localhost/a?sslmode=prefer", false),
            ("/a?host=/run/postgresql", false),
            ("db.test/a?sslmode=disable", false),
            ("localhost/a?sslmode=require", true),
            ("db.test/a", true),
            ("db.test/a?sslmode=prefer&application_name=b", true),
            ("db.test/a?sslmode=allow", true),
            ("localhost,db.test/a", true),
            ("localhost/a?host=db.test", true),
            ("localhost/a?hostaddr=10.0.0.1", true),
            ("localhost.test/a", true),
        ] {
            let address = Address::new(&format!("postgres://user:pass?word@{rest}"), None).unwrap();
            assert_eq!(address.config.get_ssl_mode() == SslMode::Require, is_secured, "{rest}");
        }
    }

    #[test]
    fn no_message_repeats_the_password() {
        for url in [
            "postgres://user:hunter2@db.test/a",
            "postgres://db.test/a?password=hunter2",
            "postgres://user:x@hunter2@db.test/a",
            "postgres://user:hunter2/a",
            "postgres://db.test/a?password=x&hunter2=y",
            "postgres://db.test/a?password=x&hunter2",
            "postgres://db.test/a?password=x@hunter2",
            "host=db.test password=hunter2",
        ] {
            let said = Address::new(url, None).map_or_else(|error| error.to_string(), |it| it.to_string());
            assert!(!said.contains("hunter2"), "{url}: {said}");
        }
    }
}
