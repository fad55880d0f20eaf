//! The console's own files. They hold no data, so they need no token.

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use cellgate_gateway::ErrorKind;
use http::header::CONTENT_TYPE;

use crate::error::{Failure, Result};
use crate::input::Named;

pub(super) fn routes() -> Router {
    Router::new()
        .route("/", get(async || file("index.html")))
        .route("/console/{file}", get(async |Named(name): Named| file(&name)))
}

fn file(name: &str) -> Result<Response> {
    let absent = || Failure::of_kind(ErrorKind::NotFound, "the console has no such file");
    let (kind, text) = cellgate_console::file(name).ok_or_else(absent)?;
    Ok(([(CONTENT_TYPE, kind)], cellgate_console::HEADERS, text).into_response())
}
