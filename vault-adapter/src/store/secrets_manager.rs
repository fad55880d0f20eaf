//! `aws:SECRET_ID[#FIELD]`: AWS Secrets Manager, with the keys in the owner's environment.

use http::{HeaderValue, Request};
use jiff::Timestamp;
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;

use super::{Store, setting};
use crate::BoxFuture;
use crate::client::{self, Client, Reply};
use crate::error::Problem;
use crate::sigv4::{self, AwsKeys, Scope};

const KEY_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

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
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            let reply = self.client.send(self.request()?).await?;
            if !reply.status.is_success() {
                return Err(refusal(&reply));
            }
            let text = reply.json::<Answer>()?.text.ok_or(Problem::NotText)?;
            match self.field {
                Some(field) => {
                    super::field(&serde_json::from_str(&text).map_err(|_| Problem::NoSuchField)?, field)
                }
                None => super::line(text.as_bytes()),
            }
        })
    }

    fn private_variables(&self) -> Vec<String> {
        KEY_VARIABLES.map(Into::into).into()
    }
}

impl SecretsManager<'_> {
    fn request(&self) -> Result<Request<bytes::Bytes>, Problem> {
        let [id, key, token] = KEY_VARIABLES.map(|name| setting(name).ok_or(Problem::Unconfigured(name)));
        let keys = AwsKeys {
            access_key_id: id?.into(),
            secret_access_key: key?.into(),
            session_token: token.ok().map(Into::into),
        };
        let region = self.region().ok_or(Problem::Unconfigured("AWS_REGION"))?;
        let url = setting("AWS_ENDPOINT_URL_SECRETS_MANAGER").or_else(|| setting("AWS_ENDPOINT_URL"));
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = url.unwrap_or_else(|| format!("https://secretsmanager.{region}.{domain}/"));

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

fn refusal(reply: &Reply) -> Problem {
    match reply.json::<Answer>().map(|answer| answer.error).unwrap_or_default() {
        error if error.ends_with("ResourceNotFoundException") => Problem::NoSuchSecret,
        error if error.ends_with("ExpiredTokenException") => {
            reply.refusal("the AWS keys have expired; renew them")
        }
        _ => reply.refusal("check that the AWS keys are valid and may call secretsmanager:GetSecretValue"),
    }
}
