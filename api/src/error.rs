//! The one form of every failure.

use axum::response::{IntoResponse, Response};
use cellgate_gateway::{ErrorKind, GatewayError, Unaccepted};
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Why a call failed.
#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = Error)]
pub(crate) struct ErrorBody {
    /// A fixed word for programs, such as `not_found`.
    pub(crate) code: String,
    /// The cause and the remedy, for people.
    pub(crate) message: String,
    /// With `policy_not_accepted`: the change, and the fingerprint that accepts it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub(crate) unaccepted: Option<Unaccepted>,
}

pub(crate) struct Failure(StatusCode, Box<ErrorBody>);

/// A body of JSON.
pub(crate) struct Json<T>(pub(crate) T);

impl Failure {
    pub(crate) fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self(
            status,
            Box::new(ErrorBody { code: code.to_owned(), message: message.to_string(), unaccepted: None }),
        )
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::of_kind(ErrorKind::InvalidRequest, message)
    }

    pub(crate) fn of_kind(kind: ErrorKind, message: impl ToString) -> Self {
        let status = match kind {
            ErrorKind::InvalidRequest => StatusCode::BAD_REQUEST,
            ErrorKind::Forbidden | ErrorKind::PolicyNotPermitted => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict | ErrorKind::PolicyNotAccepted | ErrorKind::UpgradeFailed => {
                StatusCode::CONFLICT
            }
            ErrorKind::InvalidPolicy | ErrorKind::SecretUnavailable | ErrorKind::SourceUnusable => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            ErrorKind::Unavailable | ErrorKind::NoAnswer => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, serde_json::json!(kind).as_str().unwrap_or_default(), message)
    }
}

impl From<GatewayError> for Failure {
    fn from(error: GatewayError) -> Self {
        let mut failure = Self::of_kind(error.kind(), &error);
        failure.1.unaccepted = error.unaccepted().cloned();
        failure
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.0, Json(self.1)).into_response();
        if self.0 == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        match serde_json::to_string(&self.0) {
            Ok(text) => ([(CONTENT_TYPE, "application/json")], text + "\n").into_response(),
            Err(cause) => Failure::of_kind(ErrorKind::Failed, format!("cannot write the answer: {cause}"))
                .into_response(),
        }
    }
}
