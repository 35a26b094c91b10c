//! The routes under `/v1/throttles`. Producers poll the leases and report the jobs that they held back. Operators list,
//! set and clear throttles. The page's forms and `dlqd throttle` use the request types of this file too.

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::access::{Caller, Can, CanAdmin, CanPush, CanRead, CanReadThrottles, HistoryRange, Leases, View};
use super::{ApiError, App, JsonBody, QueryParams};
use crate::model::{Name, Span};
use crate::throttle::{Change, EndedThrottle, Lease, ProducerReport, Throttle, ThrottleSelection};

/// The header whose value changes whenever producers should be told something new.
const REVISION_HEADER: &str = "dlqd-revision";
/// The longest long poll. It is under the idle timeout of most proxies.
const LONGEST_WAIT: Span = Span::from_secs(55);
/// The longest throttle by hand, so that one which is forgotten still ends.
const LONGEST_THROTTLE: Span = Span::from_days(7);
/// How long a cleared automatic throttle stays off, unless the request says otherwise.
const DEFAULT_HOLD_OFF: Span = Span::from_mins(30);
const MAX_NAME_BYTES: usize = 255;
const MAX_PRODUCER_ID_BYTES: usize = 64;
const MAX_REASON_BYTES: usize = 1000;
const MAX_HISTORY: u32 = 10_000;

#[derive(OpenApi)]
#[openapi(paths(throttles, report_held_jobs, all_throttles, throttle_history, set_throttle, clear_throttles))]
pub struct ThrottlesApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/throttles", get(throttles).post(set_throttle))
        .route("/v1/throttles/report", post(report_held_jobs))
        .route("/v1/throttles/all", get(all_throttles))
        .route("/v1/throttles/history", get(throttle_history))
        .route("/v1/throttles/clear", post(clear_throttles))
}

/// The leases in force, as producers get them.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Throttles)]
pub struct LeaseList {
    pub throttles: Vec<Lease>,
}

/// The throttles that a request to clear has ended.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ThrottleList {
    pub throttles: Vec<Throttle>,
}

/// Everything that operators see of throttles.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ThrottleOverview {
    pub throttles: Vec<Throttle>,
    /// The throttles that ended in the last day and that a producer reported on, the latest first.
    pub ended: Vec<EndedThrottle>,
    /// The producers whose client has asked for throttles in the last minute.
    pub connected_producers: u64,
}

/// The recorded changes of throttles.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ThrottleHistory {
    /// Newest first.
    pub changes: Vec<Change>,
}

/// A request to set a throttle by hand. Unknown keys are refused, because a misspelt one would throttle more than was meant.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewThrottle {
    /// Needed only when several sources have such a queue.
    pub source: Option<Name>,
    /// The queue that producers write to.
    pub queue: Name,
    /// Null means all.
    pub job_type: Option<Name>,
    /// Null means all.
    pub version: Option<Name>,
    /// The share of jobs to let through: 0 pauses, and 1 exempts from automatic throttles.
    pub admit: f64,
    /// How long it lasts, up to 7d.
    pub duration: Span,
    #[serde(default)]
    pub reason: String,
}

/// A request to end throttles. A field that is left out matches everything.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ClearThrottle {
    pub source: Option<Name>,
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
    /// How long an automatic throttle stays off. The default is 30m.
    pub hold_off: Option<Span>,
    #[serde(default)]
    pub reason: String,
}

impl NewThrottle {
    /// Checks the request, and sets the throttle.
    pub async fn set(self, caller: &Caller) -> Result<Throttle, ApiError> {
        let Self { source, queue, job_type, version, admit, duration, reason } = self;
        check_request([source.as_ref(), Some(&queue), job_type.as_ref(), version.as_ref()], duration, &reason)?;
        if !(0.0..=1.0).contains(&admit) {
            return Err(ApiError::bad_request("admit is the share of jobs to let through, from 0 to 1"));
        }
        caller.set_throttle(ThrottleSelection { source, queue, job_type, version }, admit, duration, reason).await
    }
}

impl ClearThrottle {
    /// Checks the request, and ends the throttles. Returns those that it ended.
    pub async fn clear(self, caller: &Caller) -> Result<Vec<Throttle>, ApiError> {
        let Self { source, queue, job_type, version, hold_off, reason } = self;
        let hold_off = hold_off.unwrap_or(DEFAULT_HOLD_OFF);
        check_request([source.as_ref(), Some(&queue), job_type.as_ref(), version.as_ref()], hold_off, &reason)?;
        let missing =
            ApiError::not_found(format!("no such throttle is in force on {queue:?}; dlqd throttle lists them"));
        let which = ThrottleSelection { source, queue, job_type, version };
        let ended = caller.clear_throttles(which, hold_off, reason).await?;
        if ended.is_empty() { Err(missing) } else { Ok(ended) }
    }
}

/// Checks the names, the time and the reason of a request to set or to clear.
fn check_request(names: [Option<&Name>; 4], duration: Span, reason: &str) -> Result<(), ApiError> {
    for name in names.into_iter().flatten() {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(ApiError::bad_request(format!("a name has from 1 to {MAX_NAME_BYTES} bytes")));
        }
    }
    if duration == Span::ZERO || duration > LONGEST_THROTTLE {
        return Err(ApiError::bad_request("give a time of more than 0s, and up to 7d"));
    }
    if reason.len() > MAX_REASON_BYTES {
        return Err(ApiError::bad_request(format!("a reason has up to {MAX_REASON_BYTES} bytes")));
    }
    Ok(())
}

/// Refuses a name that was probably meant as a pattern. The page skips this check, since its names are never typed.
fn refuse_patterns(names: [Option<&Name>; 4]) -> Result<(), ApiError> {
    if names.iter().flatten().any(|name| name.contains('*')) {
        let advice = "a throttle takes exact names, not patterns: leave out the job type or version to mean all";
        return Err(ApiError::bad_request(advice));
    }
    Ok(())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct LeasePollQuery {
    /// The `Dlqd-Revision` of the last answer. With any other, or an empty one, the answer comes at once.
    after: Option<String>,
    /// Seconds to wait for a change, up to 55. While a lease is in force, the answer comes in time to renew it.
    wait: Option<u32>,
    /// The id that this producer uses in `POST /v1/throttles/report`. Leave it out if it sends no reports.
    producer: Option<String>,
}

fn check_producer_id(id: &str) -> Result<(), ApiError> {
    if id.is_empty() || id.len() > MAX_PRODUCER_ID_BYTES {
        return Err(ApiError::bad_request(format!("a producer's id has from 1 to {MAX_PRODUCER_ID_BYTES} bytes")));
    }
    Ok(())
}

/// The leases in force. Scope: producer or read.
#[utoipa::path(
    get, path = "/v1/throttles", params(LeasePollQuery),
    responses((status = 200, body = LeaseList, headers(("Dlqd-Revision" = String, description = "For `after`")))),
)]
async fn throttles(
    Can(caller): CanReadThrottles,
    State(app): State<App>,
    QueryParams(poll): QueryParams<LeasePollQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let mut revisions = caller.lease_revisions();
    // The revision is read first. If the leases are newer than it, the next poll merely returns at once.
    let mut revision = *revisions.borrow_and_update();
    if let Some(id) = &poll.producer {
        check_producer_id(id)?;
    }
    let producer = poll.producer.as_deref().map(Name::from);
    let Leases { leases: mut throttles, renewal } = caller.poll_leases(producer).await?;

    let is_up_to_date = poll.after.is_none_or(|after| after == revision.to_string());
    if is_up_to_date && let Some(wait) = poll.wait {
        let wait = Span::from_secs(wait.into()).min(if throttles.is_empty() { LONGEST_WAIT } else { renewal });
        let changed = app.stopping.run_until_cancelled(tokio::time::timeout(wait.duration(), revisions.changed()));
        let is_stopping = changed.await.is_none();
        if !is_stopping {
            revision = *revisions.borrow();
            throttles = caller.leases().await?.leases;
        }
    }
    let headers = [(REVISION_HEADER, revision.to_string())];
    Ok((headers, [(CACHE_CONTROL, "no-store")], Json(LeaseList { throttles })))
}

/// Report the jobs that this producer held back. Entries for throttles that dlqd does not know are ignored.
/// Scope: producer.
#[utoipa::path(
    post, path = "/v1/throttles/report", request_body = ProducerReport, responses((status = 204), (status = 400)),
)]
async fn report_held_jobs(
    Can(caller): CanPush,
    JsonBody(report): JsonBody<ProducerReport>,
) -> Result<StatusCode, ApiError> {
    check_producer_id(&report.producer)?;
    caller.report_held_jobs(report).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The leases, report-only throttles and exemptions, with who or what set each, and what each did. Scope: read.
#[utoipa::path(get, path = "/v1/throttles/all", responses((status = 200, body = ThrottleOverview)))]
async fn all_throttles(Can(caller): CanRead) -> Result<Json<ThrottleOverview>, ApiError> {
    let read = |view: &View<'_>| ThrottleOverview {
        throttles: view.throttles(),
        ended: view.ended_throttles(),
        connected_producers: view.connected_producers(),
    };
    Ok(Json(caller.read(read).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct HistoryQuery {
    /// The queue that producers write to.
    queue: Option<String>,
    /// Up to 10,000. The default is 100.
    limit: Option<u32>,
}

/// Each time that a throttle engaged, changed or was released, with the reason. Scope: read.
#[utoipa::path(
    get, path = "/v1/throttles/history", params(HistoryQuery), responses((status = 200, body = ThrottleHistory)),
)]
async fn throttle_history(
    Can(caller): CanRead,
    QueryParams(HistoryQuery { queue, limit }): QueryParams<HistoryQuery>,
) -> Result<Json<ThrottleHistory>, ApiError> {
    let limit = limit.unwrap_or(100).min(MAX_HISTORY);
    let range = HistoryRange::latest(limit).about(queue.as_deref());
    Ok(Json(ThrottleHistory { changes: caller.throttle_history(range).await? }))
}

/// Set a throttle by hand. It replaces any other of the same queue, job type and version. Scope: admin.
#[utoipa::path(
    post, path = "/v1/throttles", request_body = NewThrottle, responses((status = 200, body = Throttle), (status = 400)),
)]
async fn set_throttle(Can(caller): CanAdmin, JsonBody(new): JsonBody<NewThrottle>) -> Result<Json<Throttle>, ApiError> {
    refuse_patterns([new.source.as_ref(), Some(&new.queue), new.job_type.as_ref(), new.version.as_ref()])?;
    new.set(&caller).await.map(Json)
}

/// End throttles, and keep automatic ones off for a time. Answers with those that it ended. Scope: admin.
#[utoipa::path(
    post, path = "/v1/throttles/clear", request_body = ClearThrottle,
    responses((status = 200, body = ThrottleList), (status = 400), (status = 404)),
)]
async fn clear_throttles(
    Can(caller): CanAdmin,
    JsonBody(which): JsonBody<ClearThrottle>,
) -> Result<Json<ThrottleList>, ApiError> {
    refuse_patterns([which.source.as_ref(), Some(&which.queue), which.job_type.as_ref(), which.version.as_ref()])?;
    Ok(Json(ThrottleList { throttles: which.clear(&caller).await? }))
}
