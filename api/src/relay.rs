//! The routes of `cellgate console`. Those that are about cells are passed on to each `run` and to `serve`, once the
//! caller's role has been checked here. No other route of theirs can be reached.

use std::path::Path;
use std::sync::Arc;

use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use cellgate_gateway::{ErrorKind, Labels};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::access::{Admin, Approver, Reader};
use crate::client::Control;
use crate::error::{Failure, Json, Result};
use crate::input::{Body, Named, Query};
use crate::routes::groups::RulesElsewhere;
use crate::routes::without_cells;

type Holders = Extension<Arc<Control>>;

pub(crate) fn router(state: &Path) -> Router {
    let (control, for_rules) = (Arc::new(Control::at(state)), Control::at(state));
    let rules = RulesElsewhere(Arc::new(move |cell, request| for_rules.try_rules(cell, request)));
    without_cells()
        .route("/v1/cells", get(list_cells))
        .route("/v1/limits", listing("limits"))
        .route("/v1/questions", listing("questions"))
        .route("/v1/cells/{name}/policy", get(policy))
        .route("/v1/cells/{name}/revoke", post(revoke))
        .route("/v1/questions/{id}/approve", answer("approve"))
        .route("/v1/questions/{id}/reject", answer("reject"))
        .fallback(async || {
            Failure::of_kind(
                ErrorKind::NotFound,
                "the console has no such route. `cellgate serve --api` has them all",
            )
        })
        .layer(Extension(control))
        .layer(Extension(rules))
}

async fn list_cells(_: Reader, holders: Holders, mut query: Query) -> Result<Json<Value>> {
    let wanted = Labels::parse(&query.all("label"))?;
    query.finish()?;
    let (mut cells, warnings) = block_in_place(|| holders.gather("cells"))?;
    let has = |cell: &Value, key: &str| cell.get("labels")?.get(key).cloned();
    cells.retain(|cell| wanted.iter().all(|(key, value)| has(cell, key).is_some_and(|it| it == *value)));
    cells.sort_by_cached_key(|cell| cell.get("name").map(Value::to_string));
    Ok(Json(json!({ "cells": cells, "warnings": warnings })))
}

fn listing(name: &'static str) -> MethodRouter {
    get(async move |_: Reader, holders: Holders| {
        let (items, warnings) = block_in_place(|| holders.gather(name))?;
        Ok::<_, Failure>(Json(json!({ name: items, "warnings": warnings })))
    })
}

async fn policy(reader: Reader, holders: Holders, Named(name): Named) -> Result<Json<Value>> {
    pass_on(&holders, "GET", ["cells", &name, "policy"], &json!({}), &reader.name())
}

async fn revoke(admin: Admin, holders: Holders, Named(name): Named) -> Result<Json<Value>> {
    pass_on(&holders, "POST", ["cells", &name, "revoke"], &json!({}), &admin.name())
}

fn answer(verb: &'static str) -> MethodRouter {
    post(async move |approver: Approver, holders: Holders, Named(id): Named, Body(reply): Body<Value>| {
        pass_on(&holders, "POST", ["questions", &id, verb], &reply, &approver.name())
    })
}

fn pass_on(
    holders: &Control,
    method: &'static str,
    path: [&str; 3],
    body: &Value,
    principal: &str,
) -> Result<Json<Value>> {
    Ok(Json(block_in_place(|| holders.pass_on(method, &path, body, principal))?))
}
