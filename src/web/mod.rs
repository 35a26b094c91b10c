//! The web page: HTML rendered here, which one script keeps up to date.
//!
//! Every route is one segment deep and every link is relative, so the page works under any sub-path.

mod alerts;
mod assets;
mod cause;
mod cause_table;
mod chart;
mod controls;
mod error_page;
mod format;
mod health;
mod layout;
mod link;
mod overview;
mod queue;
mod replay;
mod replays;
mod session;
mod silences;
mod submission;
mod throttles;
mod timeline;

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderName, HeaderValue, header};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Router, middleware};

use crate::http::App;

const MAX_FORM_BYTES: usize = 64 << 10;
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // With `no-referrer` a form's origin would be sent as null, and the form refused as another site's.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

pub fn routes() -> Router<App> {
    Router::new()
        .route("/", get(overview::page))
        .route("/queue", get(queue::page))
        .route("/causes", get(cause_table::page))
        .route("/cause", get(cause::page))
        .route("/resolve", post(cause::resolve))
        .route("/replays", get(replays::page).post(replays::plan))
        .route("/replay", get(replay::page).post(replay::steer))
        .route("/silences", get(silences::page).post(silences::add))
        .route("/unsilence", post(silences::end))
        .route("/sign-in", get(session::page).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .merge(assets::routes())
        .route_layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .route_layer(middleware::from_fn(error_page::as_page))
        .route_layer(middleware::map_response(protect))
}

async fn protect(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
