//! The API routes that show the digest, and send it out of turn.

use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;

use super::access::{Can, CanAdmin, CanRead};
use super::{ApiError, App};
use crate::digest::Digest;

#[derive(OpenApi)]
#[openapi(paths(show_digest, send_digest))]
pub struct DigestApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/digest", get(show_digest).post(send_digest))
}

/// The digest of the last day. Nothing is sent. Scope: read.
#[utoipa::path(get, path = "/v1/digest", responses((status = 200, body = Digest)))]
async fn show_digest(Can(caller): CanRead) -> Result<Json<Digest>, ApiError> {
    Ok(Json(caller.digest().await?))
}

/// Send the digest to its receivers now. The daily one is still sent at its time. Scope: admin.
#[utoipa::path(post, path = "/v1/digest", responses((status = 200, body = Digest), (status = 400)))]
async fn send_digest(Can(caller): CanAdmin) -> Result<Json<Digest>, ApiError> {
    caller.send_digest().await.map(Json)
}
