//! The routes that list, add and end silences, and the route that marks a cause as resolved.

use std::collections::BTreeMap;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::{Caller, Can, CanAdmin, CanRead, View};
use super::{ApiError, App, JsonBody};
use crate::alerts::{Matcher, Silence};
use crate::engine::EndedSilence;
use crate::model::{CauseId, Span};

/// A longer silence would probably be forgotten, and then hide a real problem.
const LONGEST_SILENCE: Span = Span::from_days(90);
/// How many of the silences that were ended early are listed.
const MAX_ENDED_LISTED: u32 = 20;

#[derive(OpenApi)]
#[openapi(paths(silences, silence, unsilence, resolve))]
pub struct ControlsApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/silences", get(silences).post(silence))
        .route("/v1/silences/{id}", delete(unsilence))
        .route("/v1/causes/{id}/resolve", post(resolve))
}

/// The silences in force, and those that were ended early.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Silences {
    pub silences: Vec<Silence>,
    /// The latest 20 silences that someone ended before their time, newest first.
    pub ended: Vec<EndedSilence>,
    /// The title of each cause that these silences name, by its id. A cause that dlqd does not know is left out.
    #[schema(value_type = BTreeMap<String, String>)]
    pub cause_titles: BTreeMap<CauseId, String>,
}

impl Silences {
    pub async fn load(caller: &Caller) -> Result<Self, ApiError> {
        let ended = caller.ended_silences(MAX_ENDED_LISTED).await?;
        let complete = move |view: &View<'_>| {
            let silences = view.silences();
            let all = silences.iter().chain(ended.iter().map(|ended| &ended.silence));
            let cause_titles = view.cause_titles(all.filter_map(|silence| silence.matcher.cause.as_ref()));
            Self { silences, ended, cause_titles }
        };
        caller.read(complete).await
    }
}

/// A silence to add. Unknown keys are refused, because a misspelt one would silence more than was meant.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSilence {
    #[serde(flatten)]
    pub matcher: Matcher,
    /// How long it lasts, up to 90d.
    pub duration: Span,
    #[serde(default)]
    pub reason: String,
}

impl NewSilence {
    /// Checks the silence and adds it.
    pub async fn add(self, caller: &Caller) -> Result<Silence, ApiError> {
        if self.matcher == Matcher::default() {
            return Err(ApiError::bad_request("say what to silence; the source * stands for everything"));
        }
        if self.duration == Span::ZERO || self.duration > LONGEST_SILENCE {
            return Err(ApiError::bad_request("a silence must last more than 0s, and at most 90d"));
        }
        caller.silence(self.matcher, self.duration, self.reason).await
    }
}

/// List the silences. Scope: read.
#[utoipa::path(get, path = "/v1/silences", responses((status = 200, body = Silences)))]
async fn silences(Can(caller): CanRead) -> Result<Json<Silences>, ApiError> {
    Silences::load(&caller).await.map(Json)
}

/// Add a silence. Scope: admin.
#[utoipa::path(
    post, path = "/v1/silences", request_body = NewSilence, responses((status = 200, body = Silence), (status = 400)),
)]
async fn silence(Can(caller): CanAdmin, JsonBody(new): JsonBody<NewSilence>) -> Result<Json<Silence>, ApiError> {
    new.add(&caller).await.map(Json)
}

/// End a silence. Scope: admin.
#[utoipa::path(
    delete, path = "/v1/silences/{id}", params(("id" = String, Path)),
    responses((status = 200, body = Silence), (status = 404)),
)]
async fn unsilence(Can(caller): CanAdmin, Path(id): Path<String>) -> Result<Json<Silence>, ApiError> {
    let not_found = ApiError::not_found(format!("there is no silence {id}"));
    caller.unsilence(id).await?.map(Json).ok_or(not_found)
}

/// Mark a cause as resolved. If it comes back, dlqd reports a regression. Scope: admin.
#[utoipa::path(
    post, path = "/v1/causes/{id}/resolve", params(("id" = String, Path)), responses((status = 204), (status = 404)),
)]
async fn resolve(Can(caller): CanAdmin, Path(id): Path<CauseId>) -> Result<StatusCode, ApiError> {
    caller.resolve_cause(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
