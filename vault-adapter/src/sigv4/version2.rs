//! S3's Signature Version 2. It names no region, so a request that came with it gets version 4 only if
//! the region can be told.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, DATE, HOST};
use http::request::Parts;
use http::uri::Authority;
use jiff::Timestamp;
use secrecy::ExposeSecret;

use super::AwsKeys;
use crate::error::Problem;
use crate::slot::header;

/// The endpoints that serve the buckets of every region.
const GLOBAL: [&str; 3] =
    ["s3.amazonaws.com", "s3-accelerate.amazonaws.com", "s3-accelerate.dualstack.amazonaws.com"];

/// What other makers' stores take when they have no regions.
const USUAL_REGION: &str = "us-east-1";

/// The parameters that the signature covers, besides those that begin with `response-`.
const SUBRESOURCES: &str = "accelerate acl analytics cors defaultObjectAcl delete inventory lifecycle location \
    logging metrics notification object-lock partNumber policy replication requestPayment restore select \
    select-type storageClass tagging torrent uploadId uploads versionId versioning versions website";

/// What an S3 endpoint's name says.
#[derive(Debug, PartialEq)]
pub(super) enum Endpoint {
    Regional(String),
    /// With the bucket, if that is in the name and not in the path.
    Global(Option<String>),
}

impl Endpoint {
    pub(super) fn of(head: &Parts) -> Self {
        let authority = head.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        Self::named(&authority.map(|authority| authority.host().to_ascii_lowercase()).unwrap_or_default())
    }

    fn named(host: &str) -> Self {
        for before in GLOBAL.iter().filter_map(|global| host.strip_suffix(global)) {
            if before.is_empty() || before.ends_with('.') {
                return Self::Global(before.strip_suffix('.').map(str::to_owned));
            }
        }
        // From the right, and no further than the service's label: a bucket can have any name.
        let is_service = |label: &&str| *label == "s3" || label.starts_with("s3-");
        let service = host.rsplit('.').find(is_service).map(|label| label.trim_start_matches("s3-"));
        let labels = host.rsplit('.').take_while(|label| !is_service(label));
        let mut labels = labels.chain(service.map(|label| label.trim_start_matches("fips-")));
        let region = service.and_then(|_| labels.find(|label| is_region(label)));
        Self::Regional(region.unwrap_or(USUAL_REGION).to_owned())
    }
}

/// Like `eu-west-1` or `us-gov-east-1`.
fn is_region(label: &str) -> bool {
    label.rsplit_once('-').is_some_and(|(place, number)| place.contains('-') && number.parse::<u8>().is_ok())
}

/// Signs in the headers, so that a redirect cannot hand the cell a URL that works elsewhere.
#[expect(clippy::disallowed_methods, reason = "signing needs the keys")]
pub(super) fn sign(
    head: &mut Parts,
    keys: &AwsKeys,
    bucket: Option<&str>,
    now: Timestamp,
) -> Result<(), Problem> {
    head.headers.remove("x-amz-date");
    head.headers.insert(DATE, header::prefixed("", &now.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string())?);
    keys.add_token(head)?;

    let value = |name: &str| {
        let values = head.headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii());
        values.collect::<Vec<_>>().join(&b',')
    };
    let mut lines =
        vec![head.method.as_str().into(), value("content-md5"), value("content-type"), value("date")];
    let mut names: Vec<_> = head.headers.keys().map(|name| name.as_str()).collect();
    names.sort_unstable();
    let of_amazon = names.into_iter().filter(|name| name.starts_with("x-amz-"));
    lines.extend(of_amazon.map(|name| [name.as_bytes(), b":", &value(name)].concat()));
    lines.push(resource(head, bucket).into());

    let key = hmac::Key::new(
        hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
        keys.secret_access_key.expose_secret().as_bytes(),
    );
    let signature = STANDARD.encode(hmac::sign(&key, &lines.join(&b'\n')));
    let login = format!("{}:{signature}", keys.access_key_id.expose_secret());
    head.headers.insert(AUTHORIZATION, header::prefixed("AWS ", &login)?);
    Ok(())
}

fn resource(head: &Parts, bucket: Option<&str>) -> String {
    let is_covered = |pair: &&str| {
        let name = pair.split('=').next().unwrap_or_default();
        name.starts_with("response-") || SUBRESOURCES.split(' ').any(|known| known == name)
    };
    let mut covered: Vec<_> = head.uri.query().unwrap_or_default().split('&').filter(is_covered).collect();
    covered.sort_by_key(|pair| pair.split('=').next());
    let (bucket, query) = (bucket.map(|bucket| format!("/{bucket}")).unwrap_or_default(), covered.join("&"));
    let query = percent_encoding::percent_decode_str(&query).decode_utf8_lossy();
    format!("{bucket}{}{}{query}", head.uri.path(), if covered.is_empty() { "" } else { "?" })
}

#[cfg(test)]
mod tests {
    use super::Endpoint;

    #[test]
    fn the_region_is_read_from_the_endpoint_in_every_partition() {
        for (host, region) in [
            ("b.s3.eu-west-1.amazonaws.com", "eu-west-1"),
            ("s3-us-west-2.amazonaws.com", "us-west-2"),
            ("my-logs-1.s3.dualstack.sa-east-1.amazonaws.com", "sa-east-1"),
            ("b.s3-fips.us-gov-east-1.amazonaws.com", "us-gov-east-1"),
            ("s3-fips-us-gov-west-1.amazonaws.com", "us-gov-west-1"),
            ("s3.b.s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
            ("b.s3.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1"),
            ("my-logs-1.s3-external-1.amazonaws.com", "us-east-1"),
            ("minio-node-2.corp.test", "us-east-1"),
        ] {
            assert_eq!(Endpoint::named(host), Endpoint::Regional(region.into()), "{host}");
        }
        assert_eq!(Endpoint::named("a.b.s3.amazonaws.com"), Endpoint::Global(Some("a.b".into())));
        assert_eq!(Endpoint::named("s3.amazonaws.com"), Endpoint::Global(None));
    }
}
