//! Prometheus metrics. They are totals over all cells, and each label's values are a fixed set of words:
//! nothing that a cell or its name could add to. Every series is there from the start, since `increase()` cannot
//! see the step with which one begins.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Reason, Sign};
use cellgate_proxy::Counts;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::port;
use crate::service::Service;
use crate::status::{CellState, CellStatus};
use crate::webhook::Webhook;

const MAX_SCRAPES: usize = 16;
const SCRAPE_TIME: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labelled<M> = Family<Vec<(&'static str, &'static str)>, M>;

pub(super) async fn serve(listener: TcpListener, service: Arc<Service>, webhook: Option<Arc<Webhook>>) {
    let mut scrapes = JoinSet::new();
    loop {
        if scrapes.len() >= MAX_SCRAPES {
            scrapes.join_next().await;
        }
        let ((stream, _), service) = (port::accept(&listener).await, Arc::clone(&service));
        let alerts = webhook.as_ref().map_or(0, |webhook| webhook.waiting());
        let handler = service_fn(move |request| respond(request, Arc::clone(&service), alerts));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), handler);
        scrapes.spawn(tokio::time::timeout(SCRAPE_TIME, connection));
    }
}

async fn respond(
    request: Request<Incoming>,
    service: Arc<Service>,
    alerts: usize,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let mut text = String::new();
    if request.uri().path() != "/metrics"
        || prometheus_client::encoding::text::encode(&mut text, &gather(service.totals().await, alerts))
            .is_err()
    {
        let mut response = Response::new(Full::from("The metrics are at /metrics.\n"));
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    }
    let mut response = Response::new(Full::from(text));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
    Ok(response)
}

fn gather((mut counts, cells): (Counts, Vec<CellStatus>), waiting_alerts: usize) -> Registry {
    let (states, connections, questions) =
        (Labelled::<Gauge>::default(), Gauge::<i64>::default(), Gauge::<i64>::default());
    for state in [CellState::Running, CellState::Revoked, CellState::Closed] {
        let count = cells.iter().filter(|cell| cell.state == state).count();
        states.get_or_create(&vec![("state", state.as_str())]).set(count.try_into().unwrap_or(i64::MAX));
    }
    for cell in &cells {
        counts += &cell.counts;
        connections.inc_by(cell.connections.try_into().unwrap_or(i64::MAX));
        questions.inc_by(cell.pending.try_into().unwrap_or(i64::MAX));
    }

    let (decisions, bytes, scrubbed) =
        (Labelled::<Counter>::default(), Labelled::<Counter>::default(), Counter::<u64>::default());
    decisions.get_or_create(&vec![("decision", "allow")]).inc_by(counts.allowed);
    for reason in Reason::ALL {
        let count = counts.refused.get(&reason).copied().unwrap_or(0);
        let decision = if reason.is_error() { "error" } else { "deny" };
        decisions.get_or_create(&vec![("decision", decision), ("reason", reason.as_str())]).inc_by(count);
    }
    bytes.get_or_create(&vec![("direction", "out")]).inc_by(counts.bytes_out);
    bytes.get_or_create(&vec![("direction", "in")]).inc_by(counts.bytes_in);
    scrubbed.inc_by(counts.scrubbed);
    let (signs, alerts) = (Labelled::<Counter>::default(), Gauge::<i64>::default());
    for sign in Sign::ALL {
        signs
            .get_or_create(&vec![("sign", sign.as_str())])
            .inc_by(counts.signs.get(&sign).copied().unwrap_or(0));
    }
    alerts.set(waiting_alerts.try_into().unwrap_or(i64::MAX));

    let mut registry = Registry::with_prefix("cellgate");
    registry.register("cells", "Cells of this gateway", states);
    registry.register("open_connections", "Connections that cells have open", connections);
    registry.register("pending_questions", "Questions that await the owner", questions);
    registry.register("decisions", "Connections and requests, by what became of them", decisions);
    registry.register("transferred_bytes", "Bodies and relayed streams, counted when they end", bytes);
    registry.register("scrubbed_echoes", "Secrets that were masked in responses", scrubbed);
    registry.register("signs", "Signs of attack", signs);
    registry.register("waiting_alerts", "Messages that the webhook has yet to take", alerts);
    registry
}
