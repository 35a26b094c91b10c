//! The HTTP interface: health, metrics and the JSON API.

pub mod access;
mod controls;
mod error;
mod events;
mod figures;
mod replays;
mod server;
pub mod throttles;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use tokio_util::sync::CancellationToken;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

pub use controls::{NewSilence, Silences};
pub use error::{ApiError, JsonBody, QueryParams};
pub use events::PushReply;
pub use figures::{CauseDetail, Causes};
pub use replays::{Approval, Replays};
pub use server::serve;

use crate::engine::EngineHandle;
use crate::metrics;

#[derive(Clone)]
pub struct App {
    pub engine: EngineHandle,
    /// Cancelled at shutdown, so that a long poll does not hold it up.
    pub stopping: CancellationToken,
    door: events::Door,
}

impl App {
    pub fn new(engine: EngineHandle, key: crate::intake::HashKey, stopping: CancellationToken) -> Self {
        Self { engine, stopping, door: events::Door::new(key) }
    }
}

pub fn routes() -> Router<App> {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/v1/openapi.json", get(async |_: access::CanRead| axum::Json(openapi())))
        .merge(events::routes())
        .merge(figures::routes())
        .merge(controls::routes())
        .merge(throttles::routes())
        .merge(replays::routes())
}

#[derive(OpenApi)]
#[openapi(info(title = "dlqd", description = "With no token configured, only direct loopback requests are served."))]
struct ApiDocument;

pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = ApiDocument::openapi();
    let parts = [
        events::EventsApi::openapi(),
        figures::FiguresApi::openapi(),
        controls::ControlsApi::openapi(),
        throttles::ThrottlesApi::openapi(),
        replays::ReplaysApi::openapi(),
    ];
    parts.into_iter().for_each(|part| document.merge(part));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    document
}

/// Ready once the engine answers. A source that is down does not make dlqd unready.
async fn ready(State(app): State<App>) -> Result<&'static str, ApiError> {
    Ok(app.engine.call(|_| "ok\n").await?)
}

async fn scrape(State(app): State<App>) -> Result<impl IntoResponse, ApiError> {
    let families = app.engine.call(|engine| metrics::gather(engine)).await?;
    let text = metrics::encode(&families).map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
