//! What producers ask for.

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::CanReadThrottles;
use super::{ApiError, App};
use crate::throttle::Lease;

#[derive(OpenApi)]
#[openapi(paths(throttles))]
pub struct Api;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/throttles", get(throttles))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Throttles {
    pub throttles: Vec<Lease>,
}

/// The leases in force. Scope: producer or read.
#[utoipa::path(get, path = "/v1/throttles", responses((status = 200, body = Throttles)))]
async fn throttles(_: CanReadThrottles, State(app): State<App>) -> Result<Json<Throttles>, ApiError> {
    Ok(Json(Throttles { throttles: app.engine.call(|engine| engine.throttles.leases(engine.now())).await? }))
}
