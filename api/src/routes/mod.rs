//! The routes. To add one, write its function with a `utoipa::path`, and list it in [`routes`].

mod board;
pub(crate) mod cells;
mod events;
pub(crate) mod groups;
mod here;
pub(crate) mod invitations;
pub(crate) mod owner;
mod page;
pub(crate) mod questions;
mod system;
mod terms;
pub(crate) mod tokens;
mod usage;

use std::sync::LazyLock;

use axum::Router;
use cellgate_gateway::ErrorKind;
use http::StatusCode;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ErrorBody, Failure, Json};

pub(crate) static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let (router, document) = routes().split_for_parts();
    let document = std::sync::Arc::new(with_failures(document));
    router
        .route("/openapi.json", axum::routing::get(async move || Json(document)))
        .merge(page::routes())
        .fallback(async || {
            Failure::of_kind(ErrorKind::NotFound, "there is no such route. /openapi.json lists them")
        })
        .method_not_allowed_fallback(async || {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this route has no such method",
            )
        })
});

#[derive(OpenApi)]
#[openapi(
    info(
        title = "cellgate",
        description = "Makes, watches and ends the cells of a gateway. A body can be at most 1 MiB. \
                       Routes tagged `owner` serve cellgate's own commands, and may change in any release."
    ),
    components(schemas(ErrorBody))
)]
struct Document;

fn routes() -> OpenApiRouter {
    OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(cells::list_cells))
        .routes(routes!(cells::put_cell, cells::get_cell, cells::delete_cell))
        .routes(routes!(cells::get_guest))
        .routes(routes!(cells::put_secret))
        .routes(routes!(cells::reload_cell))
        .routes(routes!(cells::revoke_cell))
        .routes(routes!(terms::get_policy))
        .routes(routes!(terms::list_limits))
        .routes(routes!(groups::try_rules))
        .merge(of_records())
        .routes(routes!(usage::usage))
        .routes(routes!(questions::list_questions))
        .routes(routes!(questions::approve))
        .routes(routes!(questions::reject))
        .routes(routes!(tokens::list_tokens, tokens::create_token))
        .routes(routes!(tokens::revoke_token))
        .routes(routes!(invitations::list_invitations, invitations::create_invitation))
        .routes(routes!(invitations::revoke_invitation))
        .routes(routes!(invitations::invite_as_owner))
        .routes(routes!(here::status_here))
        .routes(routes!(here::detach_here))
        .routes(routes!(system::status))
        .routes(routes!(system::health))
        .routes(routes!(system::readiness))
        .routes(routes!(owner::upgrade))
        .routes(routes!(owner::attach))
        .routes(routes!(owner::allow))
        .routes(routes!(owner::publish))
        .routes(routes!(owner::shell))
        .routes(routes!(owner::approve_machine))
}

/// Those that need no cell of this process.
fn of_records() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(events::stream_events))
        .routes(routes!(board::overview))
        .routes(routes!(board::story))
        .routes(routes!(board::chains))
        .routes(routes!(board::me))
        .routes(routes!(groups::get_group))
        .routes(routes!(groups::put_review, groups::delete_review))
        .routes(routes!(groups::rule))
}

/// What `cellgate console` answers by itself.
pub(crate) fn without_cells() -> Router {
    Router::from(of_records().routes(routes!(usage::usage))).merge(page::routes())
}

/// Adds what all routes have in common: the token, and the form of a failure.
fn with_failures(mut document: openapi::OpenApi) -> openapi::OpenApi {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    for (path, item) in &mut document.paths.paths {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten()
        {
            if path.starts_with("/v1/") {
                operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
            }
            for (statuses, description) in [("4XX", "The call was refused"), ("5XX", "The gateway failed")] {
                let body = Content::new(Some(Ref::from_schema_name("Error")));
                let response =
                    ResponseBuilder::new().description(description).content("application/json", body);
                operation.responses.responses.insert(statuses.to_owned(), response.build().into());
            }
        }
    }
    document
}
