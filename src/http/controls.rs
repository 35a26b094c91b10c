//! The routes that list, add and end silences, and the route that marks a cause as resolved.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::{CanAdmin, CanRead};
use super::{ApiError, App, JsonBody};
use crate::alerts::{Matcher, Silence};
use crate::engine::{EndedSilence, Engine};
use crate::ledger::{History, Reader};
use crate::model::{CauseId, Span, Time};

/// A longer silence would probably be forgotten, and then hide a real problem.
const LONGEST_SILENCE: Span = Span::from_days(90);
/// Every alert is compared with every silence, so their number has a limit.
const MAX_SILENCES: usize = 1000;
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
    pub async fn load(app: &App) -> Result<Self, ApiError> {
        let read = |ledger: &Reader| ledger.history(History::EndedSilence, None, Time::EPOCH, MAX_ENDED_LISTED);
        let ended: Vec<EndedSilence> = app.engine.read(read).await?;
        let complete = move |engine: &mut Engine| {
            let silences: Vec<_> = engine.outbox().silences().cloned().collect();
            let all = silences.iter().chain(ended.iter().map(|ended| &ended.silence));
            let cause_titles = cause_titles(engine, all.filter_map(|silence| silence.matcher.cause.as_ref()).collect());
            Self { silences, ended, cause_titles }
        };
        Ok(app.engine.call(complete).await?)
    }
}

fn cause_titles(engine: &Engine, wanted: foldhash::HashSet<&CauseId>) -> BTreeMap<CauseId, String> {
    let mut titles = BTreeMap::new();
    for (_, _, series) in engine.totals().queues(engine.now()).flat_map(|queue| queue.series()) {
        if wanted.contains(&series.cause.id) {
            titles.insert(series.cause.id.clone(), series.cause.title.clone());
        }
    }
    titles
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
    /// Checks the silence and adds it. `by` is the name to record.
    pub async fn add(self, app: &App, by: String) -> Result<Silence, ApiError> {
        if self.matcher == Matcher::default() {
            return Err(ApiError::bad_request("say what to silence; the source * stands for everything"));
        }
        if self.duration == Span::ZERO || self.duration > LONGEST_SILENCE {
            return Err(ApiError::bad_request("a silence must last more than 0s, and at most 90d"));
        }
        let add = move |engine: &mut Engine| {
            if engine.outbox().silences().count() >= MAX_SILENCES {
                return Err(ApiError::new(StatusCode::CONFLICT, format!("there are {MAX_SILENCES} silences already")));
            }
            Ok(engine.silence(self.matcher, self.duration, by, self.reason))
        };
        app.engine.call(add).await?
    }
}

/// List the silences. Scope: read.
#[utoipa::path(get, path = "/v1/silences", responses((status = 200, body = Silences)))]
async fn silences(_: CanRead, State(app): State<App>) -> Result<Json<Silences>, ApiError> {
    Silences::load(&app).await.map(Json)
}

/// Add a silence. Scope: admin.
#[utoipa::path(
    post, path = "/v1/silences", request_body = NewSilence, responses((status = 200, body = Silence), (status = 400)),
)]
async fn silence(
    admin: CanAdmin,
    State(app): State<App>,
    JsonBody(new): JsonBody<NewSilence>,
) -> Result<Json<Silence>, ApiError> {
    new.add(&app, admin.0.name).await.map(Json)
}

/// End a silence. Scope: admin.
#[utoipa::path(
    delete, path = "/v1/silences/{id}", params(("id" = String, Path)),
    responses((status = 200, body = Silence), (status = 404)),
)]
async fn unsilence(admin: CanAdmin, State(app): State<App>, Path(id): Path<String>) -> Result<Json<Silence>, ApiError> {
    let not_found = ApiError::not_found(format!("there is no silence {id}"));
    let ended = app.engine.call(move |engine| engine.unsilence(&id, &admin.0.name)).await?;
    ended.map(Json).ok_or(not_found)
}

/// Mark a cause as resolved. If it comes back, dlqd reports a regression. Scope: admin.
#[utoipa::path(
    post, path = "/v1/causes/{id}/resolve", params(("id" = String, Path)), responses((status = 204), (status = 404)),
)]
async fn resolve(admin: CanAdmin, State(app): State<App>, Path(id): Path<CauseId>) -> Result<StatusCode, ApiError> {
    let not_found = ApiError::not_found(format!("there is no cause {id}"));
    let is_known = app.engine.call(move |engine| engine.resolve_cause(id, &admin.0.name)).await?;
    if is_known { Ok(StatusCode::NO_CONTENT) } else { Err(not_found) }
}
