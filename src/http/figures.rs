//! What dlqd has measured.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::access::CanRead;
use super::{ApiError, App, QueryParams};
use crate::engine::{AlertView, CauseFilter, Chart, ChartQuery, DeployView, Range, SampleView, Status};
use crate::ledger::History;
use crate::measures::CauseView;
use crate::model::{Alert, CauseId, Time};

const MAX_HISTORY: u32 = 1000;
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

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Causes {
    pub causes: Vec<CauseView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CauseDetail {
    #[serde(flatten)]
    pub cause: CauseView,
    /// Newest first.
    pub samples: Vec<SampleView>,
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
struct Deploys {
    deploys: Vec<DeployView>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    since: Option<Time>,
}

impl CauseDetail {
    pub async fn load(app: &App, id: CauseId) -> Result<Self, ApiError> {
        let filter = CauseFilter { cause: Some(id.clone()), ..CauseFilter::default() };
        let found = app.engine.call(move |engine| engine.causes(&filter).pop()).await?;
        let cause = found.ok_or_else(|| ApiError::not_found(format!("there is no cause {id}")))?;
        let samples = app.engine.read(move |ledger| ledger.samples(&id, None, None, MAX_SAMPLES)).await?;
        Ok(Self { cause, samples })
    }
}

/// Sources, queues with every measure, firing alerts, throttles and dlqd's own health. Scope: read.
#[utoipa::path(get, path = "/v1/status", responses((status = 200, body = Status)))]
async fn status(_: CanRead, State(app): State<App>) -> Result<Json<Status>, ApiError> {
    Ok(Json(app.engine.call(|engine| engine.status()).await?))
}

/// The error distribution, busiest first. Scope: read.
#[utoipa::path(get, path = "/v1/causes", params(CauseFilter), responses((status = 200, body = Causes)))]
async fn causes(
    _: CanRead,
    State(app): State<App>,
    QueryParams(filter): QueryParams<CauseFilter>,
) -> Result<Json<Causes>, ApiError> {
    Ok(Json(Causes { causes: app.engine.call(move |engine| engine.causes(&filter)).await? }))
}

/// One cause, with masked samples. Scope: read.
#[utoipa::path(get, path = "/v1/causes/{id}", params(("id" = String, Path)), responses((status = 200, body = CauseDetail), (status = 404)))]
async fn cause(_: CanRead, State(app): State<App>, Path(id): Path<CauseId>) -> Result<Json<CauseDetail>, ApiError> {
    CauseDetail::load(&app, id).await.map(Json)
}

/// Inflow over time, by job type. Scope: read.
#[utoipa::path(get, path = "/v1/inflow", params(ChartQuery), responses((status = 200, body = Chart)))]
async fn inflow(
    _: CanRead,
    State(app): State<App>,
    QueryParams(query): QueryParams<ChartQuery>,
) -> Result<Json<Chart>, ApiError> {
    Ok(Json(app.engine.chart(query).await??))
}

/// The alerts that fire now. Scope: read.
#[utoipa::path(get, path = "/v1/alerts", responses((status = 200, body = FiringAlerts)))]
async fn alerts(_: CanRead, State(app): State<App>) -> Result<Json<FiringAlerts>, ApiError> {
    Ok(Json(FiringAlerts { alerts: app.engine.call(|engine| engine.alerts()).await? }))
}

/// The latest thousand changes of state, newest first. Scope: read.
#[utoipa::path(get, path = "/v1/alerts/history", params(Since), responses((status = 200, body = AlertHistory)))]
async fn alert_history(
    _: CanRead,
    State(app): State<App>,
    QueryParams(query): QueryParams<Since>,
) -> Result<Json<AlertHistory>, ApiError> {
    let since = query.since.unwrap_or_default();
    Ok(Json(AlertHistory {
        alerts: app.engine.read(move |ledger| ledger.history(History::Alert, None, since, MAX_HISTORY)).await?,
    }))
}

/// The latest thousand deploys, newest first. Scope: read.
#[utoipa::path(get, path = "/v1/deploys", params(Since), responses((status = 200, body = Deploys)))]
async fn deploys(
    _: CanRead,
    State(app): State<App>,
    QueryParams(query): QueryParams<Since>,
) -> Result<Json<Deploys>, ApiError> {
    let since = query.since.unwrap_or_default();
    Ok(Json(Deploys {
        deploys: app.engine.read(move |ledger| ledger.history(History::Deploy, None, since, MAX_HISTORY)).await?,
    }))
}
