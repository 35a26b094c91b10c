//! Silences, and marking a cause as fixed.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::{CanAdmin, CanRead};
use super::{ApiError, App, JsonBody};
use crate::alerts::{Matcher, Silence};
use crate::model::{CauseId, Span};

const LONGEST_SILENCE: Span = Span::from_days(90);
const MAX_SILENCES: usize = 1000;

#[derive(OpenApi)]
#[openapi(paths(silences, silence, unsilence, resolve))]
pub struct ControlsApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/silences", get(silences).post(silence))
        .route("/v1/silences/{id}", delete(unsilence))
        .route("/v1/causes/{id}/resolve", post(resolve))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Silences {
    pub silences: Vec<Silence>,
}

/// Unknown keys are refused, since a misspelt one would silence more than was meant.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSilence {
    #[serde(flatten)]
    pub matcher: Matcher,
    pub duration: Span,
    #[serde(default)]
    pub reason: String,
}

impl NewSilence {
    pub async fn add(self, app: &App, by: String) -> Result<Silence, ApiError> {
        if self.matcher == Matcher::default() {
            return Err(ApiError::bad_request("say what to silence; the source * stands for everything"));
        }
        if self.duration == Span::ZERO || self.duration > LONGEST_SILENCE {
            return Err(ApiError::bad_request("a silence lasts more than 0s, and up to 90d"));
        }
        let added = app.engine.call(move |engine| {
            (engine.outbox().silences().count() < MAX_SILENCES)
                .then(|| engine.silence(self.matcher, self.duration, by, self.reason))
        });
        added
            .await?
            .ok_or_else(|| ApiError::new(StatusCode::CONFLICT, format!("there are {MAX_SILENCES} silences already")))
    }
}

/// The silences in force. Scope: read.
#[utoipa::path(get, path = "/v1/silences", responses((status = 200, body = Silences)))]
async fn silences(_: CanRead, State(app): State<App>) -> Result<Json<Silences>, ApiError> {
    Ok(Json(Silences { silences: app.engine.call(|engine| engine.outbox().silences().cloned().collect()).await? }))
}

/// Add a silence. Scope: admin.
#[utoipa::path(post, path = "/v1/silences", request_body = NewSilence, responses((status = 200, body = Silence), (status = 400)))]
async fn silence(
    admin: CanAdmin,
    State(app): State<App>,
    JsonBody(new): JsonBody<NewSilence>,
) -> Result<Json<Silence>, ApiError> {
    new.add(&app, admin.0.name).await.map(Json)
}

/// End a silence. Scope: admin.
#[utoipa::path(delete, path = "/v1/silences/{id}", params(("id" = String, Path)), responses((status = 200, body = Silence), (status = 404)))]
async fn unsilence(admin: CanAdmin, State(app): State<App>, Path(id): Path<String>) -> Result<Json<Silence>, ApiError> {
    let missing = ApiError::not_found(format!("there is no silence {id}"));
    app.engine.call(move |engine| engine.unsilence(&id, &admin.0.name)).await?.map(Json).ok_or(missing)
}

/// Mark a cause as fixed, so that its return is a regression. Scope: admin.
#[utoipa::path(post, path = "/v1/causes/{id}/resolve", params(("id" = String, Path)), responses((status = 204), (status = 404)))]
async fn resolve(admin: CanAdmin, State(app): State<App>, Path(id): Path<CauseId>) -> Result<StatusCode, ApiError> {
    let missing = ApiError::not_found(format!("there is no cause {id}"));
    app.engine
        .call(move |engine| engine.resolve_cause(id, &admin.0.name))
        .await?
        .then_some(StatusCode::NO_CONTENT)
        .ok_or(missing)
}
