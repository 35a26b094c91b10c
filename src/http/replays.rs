//! The API routes that plan, show and steer replays.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::{Can, CanAdmin, CanRead};
use super::{ApiError, App, JsonBody};
use crate::replay::{Command, Request, RunView};

#[derive(OpenApi)]
#[openapi(paths(replays, plan, replay, steer), components(schemas(Command)))]
pub struct ReplaysApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/replays", get(replays).post(plan))
        .route("/v1/replays/{id}", get(replay))
        .route("/v1/replays/{id}/{command}", post(steer))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Replays)]
pub struct ReplayList {
    pub replays: Vec<RunView>,
}

/// The body of a command.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approval {
    /// For `approve`: the names in the plan's `other_groups`. All of them must be given.
    pub accept_groups: Vec<String>,
}

/// Every remembered replay, newest first. Scope: read.
#[utoipa::path(get, path = "/v1/replays", responses((status = 200, body = ReplayList)))]
async fn replays(Can(caller): CanRead) -> Result<Json<ReplayList>, ApiError> {
    Ok(Json(ReplayList { replays: caller.read(|view| view.replays()).await? }))
}

/// Begin a plan. Read the replay until it is `planned` or `refused`. Nothing moves. Scope: admin.
#[utoipa::path(post, path = "/v1/replays", request_body = Request, responses((status = 202, body = RunView), (status = 400), (status = 409)))]
async fn plan(
    Can(caller): CanAdmin,
    JsonBody(request): JsonBody<Request>,
) -> Result<(StatusCode, Json<RunView>), ApiError> {
    Ok((StatusCode::ACCEPTED, Json(caller.plan_replay(request).await?)))
}

/// One replay: its plan, stages and record. Scope: read.
#[utoipa::path(get, path = "/v1/replays/{id}", params(("id" = String, Path)), responses((status = 200, body = RunView), (status = 404)))]
async fn replay(Can(caller): CanRead, Path(id): Path<String>) -> Result<Json<RunView>, ApiError> {
    Ok(Json(caller.read(move |view| view.replay(&id).map(|run| run.view.clone())).await??))
}

/// Approve, pause, resume or cancel a replay. Scope: admin.
#[utoipa::path(
    post, path = "/v1/replays/{id}/{command}",
    params(("id" = String, Path), ("command" = Command, Path)),
    request_body = Option<Approval>,
    responses((status = 200, body = RunView), (status = 404), (status = 409)),
)]
async fn steer(
    Can(caller): CanAdmin,
    Path((id, command)): Path<(String, Command)>,
    JsonBody(approval): JsonBody<Approval>,
) -> Result<Json<RunView>, ApiError> {
    caller.steer_replay(id, command, approval.accept_groups).await.map(Json)
}
