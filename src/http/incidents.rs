//! The routes that list and show incidents, acknowledge them and add notes.

use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::access::{Caller, Can, CanAdmin, CanRead};
use super::{ApiError, App, JsonBody, QueryParams};
use crate::incidents::{IncidentReport, IncidentSummary, TimelineEntry};
use crate::model::Name;

pub const MARKDOWN: &str = "text/markdown; charset=utf-8";
/// The longest note, in characters. A timeline is for short facts, and a post-mortem has room for the rest.
pub const MAX_NOTE_LENGTH: usize = 2000;
const DEFAULT_LIMIT: u32 = 50;
/// The most incidents in one list. Each is read whole from the ledger.
const MAX_LIMIT: u32 = 1000;

#[derive(OpenApi)]
#[openapi(paths(incidents, incident, incident_markdown, acknowledge, add_note))]
pub struct IncidentsApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/incidents", get(incidents))
        .route("/v1/incidents/{id}", get(incident))
        .route("/v1/incidents/{id}/markdown", get(incident_markdown))
        .route("/v1/incidents/{id}/acknowledge", post(acknowledge))
        .route("/v1/incidents/{id}/notes", post(add_note))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct IncidentListQuery {
    /// List only the incidents that have not resolved.
    #[serde(default)]
    open: bool,
    /// The most incidents to list. The default is 50, and the highest is 1,000.
    limit: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct IncidentList {
    /// The open ones come first, the most severe first. The others follow, the latest first.
    pub incidents: Vec<IncidentSummary>,
}

/// A note for an incident's timeline.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewNote {
    /// Up to 2,000 characters. Personal data in it is masked.
    pub text: String,
}

impl NewNote {
    /// Checks the note and adds it.
    pub async fn add(self, caller: &Caller, id: Name) -> Result<TimelineEntry, ApiError> {
        let text = self.text.trim().to_owned();
        if text.is_empty() || text.chars().count() > MAX_NOTE_LENGTH {
            return Err(ApiError::bad_request(format!("a note must have from 1 to {MAX_NOTE_LENGTH} characters")));
        }
        caller.add_note(id, text).await
    }
}

/// List the incidents. Scope: read.
#[utoipa::path(get, path = "/v1/incidents", params(IncidentListQuery), responses((status = 200, body = IncidentList)))]
async fn incidents(
    Can(caller): CanRead,
    QueryParams(query): QueryParams<IncidentListQuery>,
) -> Result<Json<IncidentList>, ApiError> {
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if limit > MAX_LIMIT {
        return Err(ApiError::bad_request(format!("the limit can be at most {MAX_LIMIT}")));
    }
    let mut incidents = caller.incidents(limit).await?;
    if query.open {
        incidents.retain(|incident| incident.resolved_at.is_none());
    }
    Ok(Json(IncidentList { incidents }))
}

/// Show an incident with its timeline and its dead letters. Scope: read.
#[utoipa::path(
    get, path = "/v1/incidents/{id}", params(("id" = String, Path)),
    responses((status = 200, body = IncidentReport), (status = 404)),
)]
async fn incident(Can(caller): CanRead, Path(id): Path<Name>) -> Result<Json<IncidentReport>, ApiError> {
    caller.incident_report(id).await.map(Json)
}

/// Export an incident as Markdown. Scope: read.
#[utoipa::path(
    get, path = "/v1/incidents/{id}/markdown", params(("id" = String, Path)),
    responses((status = 200, body = String, content_type = "text/markdown"), (status = 404)),
)]
async fn incident_markdown(Can(caller): CanRead, Path(id): Path<Name>) -> Result<impl IntoResponse, ApiError> {
    Ok(([(CONTENT_TYPE, MARKDOWN)], caller.incident_report(id).await?.to_markdown()))
}

/// Say that you are dealing with an open incident. This stops its reminders. Scope: admin.
#[utoipa::path(
    post, path = "/v1/incidents/{id}/acknowledge", params(("id" = String, Path)),
    responses((status = 200, body = IncidentSummary), (status = 404), (status = 409)),
)]
async fn acknowledge(Can(caller): CanAdmin, Path(id): Path<Name>) -> Result<Json<IncidentSummary>, ApiError> {
    caller.acknowledge(id).await.map(Json)
}

/// Add a note to an incident's timeline. Scope: admin.
#[utoipa::path(
    post, path = "/v1/incidents/{id}/notes", params(("id" = String, Path)), request_body = NewNote,
    responses((status = 200, body = TimelineEntry), (status = 400), (status = 404)),
)]
async fn add_note(
    Can(caller): CanAdmin,
    Path(id): Path<Name>,
    JsonBody(note): JsonBody<NewNote>,
) -> Result<Json<TimelineEntry>, ApiError> {
    note.add(&caller, id).await.map(Json)
}
