//! The routes that read what dlqd has measured: the status, causes, inflow, alerts and deploys.

use axum::extract::Path;
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::access::{Caller, Can, CanRead, Focus, HistoryRange, View};
use super::{ApiError, App, QueryParams};
use crate::engine::{AlertView, CauseFilter, Chart, ChartQuery, DeployView, Range, SampleView, Status, TrailAction};
use crate::measures::CauseView;
use crate::model::{Alert, CauseId, Name, SourceStatus, Time};

/// The most entries of history in one answer.
const MAX_HISTORY: u32 = 1000;
/// The most samples in one answer. Each may hold a long stack trace.
const MAX_SAMPLES: u32 = 5;

#[derive(OpenApi)]
#[openapi(paths(status, causes, cause, inflow, alerts, alert_history, deploys), components(schemas(Range)))]
pub struct FiguresApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/causes", get(causes))
        .route("/v1/causes/{id}", get(cause))
        .route("/v1/inflow", get(inflow))
        .route("/v1/alerts", get(alerts))
        .route("/v1/alerts/history", get(alert_history))
        .route("/v1/deploys", get(deploys))
}

/// A list of causes, busiest first.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Causes {
    pub causes: Vec<CauseView>,
    /// The sources that dlqd cannot see now. While there are any, causes may be missing and counts too low.
    pub unobserved_sources: Vec<Name>,
}

/// One cause, with its samples.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct CauseDetail {
    #[serde(flatten)]
    pub cause: CauseView,
    /// Who marked it as resolved. It is null if nobody did, or if that record is no longer kept.
    pub resolved_by: Option<String>,
    /// The latest five, newest first.
    pub samples: Vec<SampleView>,
    /// The sources that dlqd cannot see now. While there are any, the counts may be too low.
    pub unobserved_sources: Vec<Name>,
}

/// Limits a cause's samples to one place. It does not change the cause's counts.
#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SampleFilter {
    /// Give only the samples from this source.
    pub source: Option<Name>,
    /// Give only the samples from this queue.
    pub queue: Option<Name>,
}

#[derive(Serialize, ToSchema)]
struct FiringAlerts {
    alerts: Vec<AlertView>,
}

#[derive(Serialize, ToSchema)]
struct AlertHistory {
    alerts: Vec<Alert>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Deploys)]
struct DeployList {
    deploys: Vec<DeployView>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SinceQuery {
    /// Leave out what happened before this time.
    since: Option<Time>,
}

impl SinceQuery {
    fn range(&self) -> HistoryRange {
        HistoryRange::latest(MAX_HISTORY).between(self.since, None)
    }
}

impl Causes {
    fn read(view: &View<'_>, filter: &CauseFilter) -> Self {
        let unobserved = view.sources().into_iter().filter(|source| source.sight != SourceStatus::Up);
        Self { causes: view.causes(filter), unobserved_sources: unobserved.map(|source| source.name).collect() }
    }
}

impl CauseDetail {
    pub async fn load(caller: &Caller, id: CauseId, from: SampleFilter) -> Result<Self, ApiError> {
        let filter = CauseFilter { cause: Some(id.clone()), ..CauseFilter::default() };
        let Causes { mut causes, unobserved_sources } = caller.read(move |view| Causes::read(view, &filter)).await?;
        let cause = causes.pop().ok_or_else(|| ApiError::not_found(format!("dlqd knows no cause {id}")))?;
        let resolved_by = match cause.resolved_at {
            Some(_) => caller.actions_on(&id, TrailAction::Resolve, 1).await?.pop().map(|entry| entry.by),
            None => None,
        };
        let is_wanted = move |sample: &SampleView| {
            from.source.as_ref().is_none_or(|source| *source == sample.source)
                && from.queue.as_ref().is_none_or(|queue| *queue == sample.queue)
        };
        let samples = caller.samples(id, MAX_SAMPLES, is_wanted).await?;
        Ok(Self { cause, resolved_by, samples, unobserved_sources })
    }
}

/// Get the sources, the queues with every measure, the firing alerts, the throttles and dlqd's own health. Scope: read.
#[utoipa::path(get, path = "/v1/status", params(Focus), responses((status = 200, body = Status)))]
async fn status(Can(caller): CanRead, QueryParams(focus): QueryParams<Focus>) -> Result<Json<Status>, ApiError> {
    Ok(Json(caller.focused(focus).read(|view| view.status()).await?))
}

/// List the causes, busiest first. Scope: read.
#[utoipa::path(get, path = "/v1/causes", params(CauseFilter), responses((status = 200, body = Causes)))]
async fn causes(Can(caller): CanRead, QueryParams(filter): QueryParams<CauseFilter>) -> Result<Json<Causes>, ApiError> {
    Ok(Json(caller.read(move |view| Causes::read(view, &filter)).await?))
}

/// Get one cause, with masked samples. Scope: read.
#[utoipa::path(
    get, path = "/v1/causes/{id}", params(("id" = String, Path), SampleFilter),
    responses((status = 200, body = CauseDetail), (status = 404)),
)]
async fn cause(
    Can(caller): CanRead,
    Path(id): Path<CauseId>,
    QueryParams(filter): QueryParams<SampleFilter>,
) -> Result<Json<CauseDetail>, ApiError> {
    CauseDetail::load(&caller, id, filter).await.map(Json)
}

/// Get the dead letters over time, by job type. Scope: read.
#[utoipa::path(get, path = "/v1/inflow", params(ChartQuery), responses((status = 200, body = Chart)))]
async fn inflow(Can(caller): CanRead, QueryParams(query): QueryParams<ChartQuery>) -> Result<Json<Chart>, ApiError> {
    Ok(Json(caller.chart(query).await?))
}

/// List the alerts that are firing now. Scope: read.
#[utoipa::path(get, path = "/v1/alerts", responses((status = 200, body = FiringAlerts)))]
async fn alerts(Can(caller): CanRead) -> Result<Json<FiringAlerts>, ApiError> {
    Ok(Json(FiringAlerts { alerts: caller.read(|view| view.alerts()).await? }))
}

/// List the latest thousand times that an alert fired, was updated or resolved, newest first. Scope: read.
#[utoipa::path(get, path = "/v1/alerts/history", params(SinceQuery), responses((status = 200, body = AlertHistory)))]
async fn alert_history(
    Can(caller): CanRead,
    QueryParams(query): QueryParams<SinceQuery>,
) -> Result<Json<AlertHistory>, ApiError> {
    Ok(Json(AlertHistory { alerts: caller.alert_history(query.range()).await? }))
}

/// List the latest thousand deploys, newest first. Scope: read.
#[utoipa::path(get, path = "/v1/deploys", params(SinceQuery), responses((status = 200, body = DeployList)))]
async fn deploys(
    Can(caller): CanRead,
    QueryParams(query): QueryParams<SinceQuery>,
) -> Result<Json<DeployList>, ApiError> {
    Ok(Json(DeployList { deploys: caller.deploys(query.range()).await? }))
}
