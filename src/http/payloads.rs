//! The route with which an admin views one dead letter's payload.

use axum::extract::Path;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::{Can, CanAdmin};
use super::{ApiError, App};

#[derive(OpenApi)]
#[openapi(paths(view))]
pub struct PayloadsApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/letters/{id}/payload", post(view))
}

/// The payload of one dead letter.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MaskedPayload {
    /// It is text for people to read. After masking, it may no longer be valid JSON.
    pub payload: String,
}

/// Read a dead letter's payload from its broker, masked. The view is recorded. Scope: admin.
#[utoipa::path(
    post, path = "/v1/letters/{id}/payload",
    params(("id" = String, Path, description = "The id of a row, such as dl_42")),
    responses((status = 200, body = MaskedPayload), (status = 404), (status = 409), (status = 503)),
)]
async fn view(Can(caller): CanAdmin, Path(id): Path<String>) -> Result<impl IntoResponse, ApiError> {
    let letter = caller.letter(id.parse()?).await?.letter;
    let payload = caller.view_payload(&letter).await?;
    Ok(([(CACHE_CONTROL, "no-store")], Json(MaskedPayload { payload })))
}
