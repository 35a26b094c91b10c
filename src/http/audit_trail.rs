//! The route that lists who did what, and when.

use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::access::{Caller, Can, CanRead, HistoryRange};
use super::{ApiError, App, QueryParams};
use crate::engine::{TrailAction, TrailEntry};
use crate::model::{Span, Time};

const DEFAULT_LIMIT: u32 = 100;
/// The most entries in one answer. `next` leads to the rest.
const MAX_LIMIT: u32 = 1000;

#[derive(OpenApi)]
#[openapi(paths(audit_trail))]
pub struct AuditTrailApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/audit-trail", get(audit_trail))
}

/// Selects entries. Each parameter that is given must match.
#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct TrailQuery {
    #[param(inline)]
    pub action: Option<TrailAction>,
    /// A part of the name of whoever acted. Case does not matter.
    pub by: Option<String>,
    /// The id of a replay, silence, cause, dead letter or incident, or the queue of a throttle.
    subject: Option<String>,
    /// Leave out what happened before this time.
    since: Option<Time>,
    /// Leave out what happened after this time. For the next page, give the value of `next`.
    until: Option<Time>,
    /// How many entries to list. The default is 100, and the highest is 1,000.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct AuditTrail {
    /// Newest first.
    pub entries: Vec<TrailEntry>,
    /// The value of `until` that gives the next page. Null on the last page.
    pub next: Option<Time>,
}

impl AuditTrail {
    pub async fn load(caller: &Caller, query: TrailQuery) -> Result<Self, ApiError> {
        let TrailQuery { action, by, subject, since, until, limit } = query;
        let limit = limit.unwrap_or(DEFAULT_LIMIT);
        if !(1..=MAX_LIMIT).contains(&limit) {
            return Err(ApiError::bad_request(format!("the limit must be from 1 to {MAX_LIMIT}")));
        }
        let by = by.unwrap_or_default().trim().to_lowercase();
        let is_wanted = move |entry: &TrailEntry| {
            action.is_none_or(|action| action == entry.action) && entry.by.to_lowercase().contains(&by)
        };
        let read = |since, until, limit| {
            let range = HistoryRange::latest(limit).about(subject.as_deref()).between(since, until);
            caller.audit_trail(range, is_wanted.clone())
        };
        let mut entries = read(since, until, limit + 1).await?;
        if entries.len() <= limit as usize {
            return Ok(Self { entries, next: None });
        }
        // A page ends between two times, so it takes all entries that share the time of its last one.
        let last = entries[limit as usize - 1].at;
        entries.retain(|entry| entry.at > last);
        entries.extend(read(Some(last), Some(last), u32::MAX).await?);
        Ok(Self { entries, next: Some(last - Span::from_millis(1)) })
    }
}

/// List who replayed, dismissed, silenced, throttled, resolved or viewed a payload, newest first. Scope: read.
#[utoipa::path(
    get, path = "/v1/audit-trail", params(TrailQuery), responses((status = 200, body = AuditTrail), (status = 400)),
)]
async fn audit_trail(
    Can(caller): CanRead,
    QueryParams(query): QueryParams<TrailQuery>,
) -> Result<Json<AuditTrail>, ApiError> {
    AuditTrail::load(&caller, query).await.map(Json)
}
