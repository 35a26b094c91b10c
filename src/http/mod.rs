//! The HTTP interface: the server, access control, the health and metrics routes, and the JSON API under `/v1`.
//!
//! Each file of routes also describes them for the OpenAPI document. The HTML pages are in `web`.

pub mod access;
mod audit_trail;
mod body;
mod connection;
mod controls;
mod deploy_hooks;
mod digest;
mod error;
mod events;
mod extract;
mod figures;
pub mod incidents;
mod letters;
mod payloads;
mod replays;
mod server;
pub mod throttles;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

pub use access::App;
pub use audit_trail::{AuditTrail, TrailQuery};
pub use body::ReceivedBody;
pub use controls::{NewSilence, Silences};
pub use error::ApiError;
pub use events::PushReply;
pub use extract::{JsonBody, MAX_BODY_BYTES, QueryParams, explain_rejection};
pub use figures::{CauseDetail, Causes, SampleFilter};
pub use letters::MAX_LETTERS_PER_PAGE;
pub use payloads::MaskedPayload;
pub use replays::{Approval, ReplayList};
pub use server::serve;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/v1/openapi.json", get(async |_: access::CanRead| axum::Json(openapi())))
        .merge(events::routes())
        .merge(deploy_hooks::routes())
        .merge(figures::routes())
        .merge(letters::routes())
        .merge(controls::routes())
        .merge(incidents::routes())
        .merge(throttles::routes())
        .merge(replays::routes())
        .merge(payloads::routes())
        .merge(digest::routes())
        .merge(audit_trail::routes())
}

#[derive(OpenApi)]
#[openapi(info(title = "dlqd", description = "With no token configured, only direct loopback requests are served."))]
struct ApiDocument;

/// The OpenAPI document of the whole JSON API.
pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = ApiDocument::openapi();
    let parts = [
        events::EventsApi::openapi(),
        deploy_hooks::DeployHooksApi::openapi(),
        figures::FiguresApi::openapi(),
        letters::LettersApi::openapi(),
        controls::ControlsApi::openapi(),
        incidents::IncidentsApi::openapi(),
        throttles::ThrottlesApi::openapi(),
        replays::ReplaysApi::openapi(),
        payloads::PayloadsApi::openapi(),
        digest::DigestApi::openapi(),
        audit_trail::AuditTrailApi::openapi(),
    ];
    for part in parts {
        document.merge(part);
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    document
}

/// Answers with success once the engine does. A source that is down does not make dlqd unready.
async fn ready(State(app): State<App>) -> Result<&'static str, ApiError> {
    app.ping().await?;
    Ok("ok\n")
}

async fn scrape(allowed: access::CanScrape, State(app): State<App>) -> Result<impl IntoResponse, ApiError> {
    let text = app.metrics(allowed).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
