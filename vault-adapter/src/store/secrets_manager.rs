//! `aws:SECRET_ID[#FIELD]`: AWS Secrets Manager, with the keys in the owner's environment.

use http::{HeaderValue, Request};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::{Store, Stored, login_setting, setting};
use crate::client::{self, Client, RETRIES, Reply};
use crate::error::Problem;
use crate::saved::without_blank_lines;
use crate::sigv4::{self, AwsKeys, Scope, TokenHeader};
use crate::{BoxFuture, Flaw};

const KEY_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// The partitions outside `amazonaws.com`: how their regions begin, their domain, and that for dual stack.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
];

pub(super) struct SecretsManager<'a> {
    pub(super) client: &'a Client,
    pub(super) id: &'a str,
    pub(super) field: Option<&'a str>,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "SecretString")]
    text: Option<String>,
    #[serde(rename = "__type", default)]
    error: String,
}

impl Store for SecretsManager<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            let is_passing =
                |reply: &Reply| reply.is_passing() || error_in(reply).ends_with("ThrottlingException");
            let reply = self.client.send_again_while(is_passing, RETRIES, self.request()?).await?;
            if !reply.status.is_success() {
                return Err(refusal(&reply));
            }
            let text = reply.json::<Answer>()?.text.ok_or(Flaw::NotText)?;
            let Some(field) = self.field else { return super::line(text.as_bytes()).map(Stored::from) };
            let fields =
                serde_json::from_str(without_blank_lines(&text)).map_err(|_| Problem::NoSuchField)?;
            super::field(&fields, field).map(Stored::from)
        })
    }

    fn private_variables(&self) -> Vec<String> {
        KEY_VARIABLES.map(Into::into).into()
    }
}

impl SecretsManager<'_> {
    fn request(&self) -> Result<Request<bytes::Bytes>, Problem> {
        let [id, key, token] = KEY_VARIABLES;
        let required = |name| login_setting(name)?.ok_or(Problem::Unconfigured(name));
        let keys = AwsKeys {
            access_key_id: required(id)?.into(),
            secret_access_key: required(key)?.into(),
            session_token: login_setting(token)?.map(|token| (TokenHeader::Security, token.into())),
        };
        let region = self.region().ok_or(Problem::Unconfigured("AWS_REGION"))?;
        let url = setting("AWS_ENDPOINT_URL_SECRETS_MANAGER").or_else(|| setting("AWS_ENDPOINT_URL"));
        let is_on = |name| setting(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let variant = (is_on("AWS_USE_FIPS_ENDPOINT"), is_on("AWS_USE_DUALSTACK_ENDPOINT"));
        let url = url.unwrap_or_else(|| endpoint(&region, variant));

        let body = json!({ "SecretId": self.id }).to_string();
        let (mut head, body) = client::post(&url, "application/x-amz-json-1.1", body)?.into_parts();
        head.headers.insert("x-amz-target", HeaderValue::from_static("secretsmanager.GetSecretValue"));
        let scope = Scope { region, service: "secretsmanager".into() };
        sigv4::sign(&mut head, &keys, &scope, &sigv4::sha256_hex(&body), &[], Timestamp::now())?;
        Ok(Request::from_parts(head, body))
    }

    /// It becomes part of a host name, so it must be a single label.
    fn region(&self) -> Option<String> {
        let in_arn = self.id.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2)).map(str::to_owned);
        let region = in_arn.or_else(|| setting("AWS_REGION")).or_else(|| setting("AWS_DEFAULT_REGION"));
        region.filter(|region| region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'))
    }
}

fn endpoint(region: &str, (is_fips, is_dual_stack): (bool, bool)) -> String {
    let partition = PARTITIONS.iter().find(|(regions, ..)| region.starts_with(regions));
    let domain = partition
        .map_or("amazonaws.com", |&(_, usual, dual_stack)| if is_dual_stack { dual_stack } else { usual });
    format!("https://secretsmanager{}.{region}.{domain}/", if is_fips { "-fips" } else { "" })
}

fn error_in(reply: &Reply) -> String {
    reply.json::<Answer>().map(|answer| answer.error).unwrap_or_default()
}

fn refusal(reply: &Reply) -> Problem {
    match error_in(reply) {
        error if error.ends_with("ThrottlingException") => {
            reply.refusal("it is limiting requests; raise `ttl`")
        }
        error if error.ends_with("ResourceNotFoundException") => Problem::NoSuchSecret,
        error if error.ends_with("ExpiredTokenException") => {
            reply.refusal("the AWS keys have expired; renew them")
        }
        _ => reply.refusal("check that the AWS keys are valid and may call secretsmanager:GetSecretValue"),
    }
}
