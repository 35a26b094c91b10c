//! The web page. It is HTML that is rendered here, and that one small script (`live.js`) keeps up to date.
//!
//! Every route is one segment deep and every link is relative, so the page works under any sub-path of a proxy.
//! Every link and form also works without the script.

mod alerts;
mod alerts_page;
mod assets;
mod audit_trail;
mod cause;
mod cause_table;
mod chart;
mod chart_markers;
mod controls;
mod error_page;
mod focus;
mod format;
mod health;
mod incident;
mod incident_cards;
mod incident_list;
mod layout;
mod letters;
mod link;
mod oidc;
mod overview;
mod paging;
mod queue;
mod queue_figures;
mod replay;
mod replays;
mod session;
mod silences;
mod submission;
mod throttle_controls;
mod throttles;
mod timeline;

use std::sync::Arc;

use axum::http::{HeaderName, HeaderValue, header};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Router, middleware};

use crate::http::App;

/// The headers that every response gets, unless it has set them itself.
const DEFAULT_HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // With `no-referrer`, a browser would send a form's origin as null, and dlqd would refuse the form.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The routes of the page, and the answer to any path that has no route.
pub fn routes() -> Router<App> {
    Router::new()
        .route("/", get(overview::page))
        .route("/incidents", get(incident_list::page))
        .route("/incident", get(incident::page))
        .route("/incident.md", get(incident::export))
        .route("/acknowledge", post(incident::acknowledge))
        .route("/note", post(incident::add_note))
        .route("/alerts", get(alerts_page::page))
        .route("/queue", get(queue::page))
        .route("/causes", get(cause_table::page))
        .route("/cause", get(cause::page))
        .route("/letters", get(letters::page))
        .route("/search", post(letters::search))
        .route("/letter", get(letters::letter::page))
        .route("/payload", post(letters::payload::show))
        .route("/resolve", post(cause::resolve))
        .route("/throttles", get(throttle_controls::page).post(throttle_controls::set))
        .route("/unthrottle", post(throttle_controls::lift))
        .route("/replays", get(replays::page).post(replays::plan))
        .route("/replay-ticked", post(replays::plan_ticked))
        .route("/replay", get(replay::page).post(replay::steer))
        .route("/silences", get(silences::page).post(silences::add))
        .route("/unsilence", post(silences::end))
        .route("/audit-trail", get(audit_trail::page))
        .route("/oidc-start", get(oidc::start))
        .route("/oidc-callback", get(oidc::callback))
        .route("/sign-in", get(session::page).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .merge(assets::routes())
        .route_layer(middleware::from_fn_with_state(Arc::default(), submission::run_once))
        .route_layer(middleware::from_fn(error_page::as_page))
        .fallback(error_page::unknown_path)
        .layer(middleware::map_response(add_default_headers))
}

async fn add_default_headers(mut response: Response) -> Response {
    for (name, value) in DEFAULT_HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
