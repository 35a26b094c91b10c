//! The API routes that show the digest, and send it out of turn.

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;

use super::access::{CanAdmin, CanRead};
use super::{ApiError, App};
use crate::digest::{Digest, Draft};

#[derive(OpenApi)]
#[openapi(paths(show_digest, send_digest))]
pub struct DigestApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/digest", get(show_digest).post(send_digest))
}

/// The digest of the last day, for all queues. Nothing is sent. Scope: read.
#[utoipa::path(get, path = "/v1/digest", responses((status = 200, body = Digest)))]
async fn show_digest(_: CanRead, State(app): State<App>) -> Result<Json<Digest>, ApiError> {
    Ok(Json(complete_draft(&app).await?.digest(|_| true)))
}

/// Send the digest to its receivers now. The daily one is still sent at its time. Scope: admin.
#[utoipa::path(post, path = "/v1/digest", responses((status = 200, body = Digest), (status = 400)))]
async fn send_digest(_: CanAdmin, State(app): State<App>) -> Result<Json<Digest>, ApiError> {
    if app.engine.config().digest.receivers.is_empty() {
        return Err(ApiError::bad_request("the digest has no receiver: name one in digest.receivers in the config"));
    }
    let draft = complete_draft(&app).await?;
    let digest = draft.digest(|_| true);
    app.engine.call(move |engine| engine.send_digest(&draft)).await?;
    Ok(Json(digest))
}

async fn complete_draft(app: &App) -> Result<Draft, ApiError> {
    let draft = app.engine.call(|engine| engine.draft_digest()).await?;
    Ok(app.engine.complete_digest(draft).await?)
}
