//! The routes that take the deployment webhooks of GitHub and GitLab.
//!
//! `github` and `gitlab` check who sent a call, and read it into a `Rollout`. `rollout` turns that into deploy events,
//! which then take the same path as those that are pushed to `/v1/events`.

mod github;
mod gitlab;
mod rollout;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

use self::rollout::Rollout;
use super::events::push_batch;
use super::{ApiError, App, PushReply, ReceivedBody};
use crate::config::Config;
use crate::model::Time;

/// The limit on a call's body. A deployment is far smaller, but a webhook may also send other events, such as a push.
const MAX_HOOK_BYTES: usize = 1 << 20;

#[derive(OpenApi)]
#[openapi(paths(github_deployment, gitlab_deployment))]
pub struct DeployHooksApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/deploys/github", post(github_deployment))
        .route("/v1/deploys/gitlab", post(gitlab_deployment))
}

/// The answer to a genuine call that announces no deploy.
#[derive(Debug, Serialize, ToSchema)]
struct IgnoredCall {
    /// Why the call was ignored.
    ignored: String,
}

/// Why a call announces no deploy.
#[derive(Debug)]
enum HookError {
    /// The call is of no interest. It is answered with success, because GitLab disables a webhook that gets errors.
    Ignored(String),
    /// The call is not known to come from a configured webhook.
    Refused(&'static str),
    /// The call is genuine, but its body cannot be read.
    Malformed(String),
}

impl IntoResponse for HookError {
    fn into_response(self) -> Response {
        match self {
            Self::Ignored(reason) => (StatusCode::ACCEPTED, Json(IgnoredCall { ignored: reason })).into_response(),
            Self::Refused(reason) => ApiError::forbidden(reason).into_response(),
            Self::Malformed(problem) => ApiError::bad_request(problem).into_response(),
        }
    }
}

/// Take a call of a GitHub webhook. It needs no token, but must be signed with a secret from `[deploys.github]`.
#[utoipa::path(
    post, path = "/v1/deploys/github", security(()),
    params(
        ("X-GitHub-Event" = String, Header, description = "Any event but deployment_status is ignored"),
        ("X-Hub-Signature-256" = String, Header),
    ),
    request_body(content = Object, description = "GitHub's payload, as JSON or in the form field `payload`"),
    responses(
        (status = 200, description = "The deploy was announced, now or before", body = PushReply),
        (status = 202, description = "The call announces no deploy", body = IgnoredCall),
        (status = 400, description = "The payload cannot be read"),
        (status = 403, description = "No secret is configured, or the signature is missing or wrong"),
        (status = 413, description = "Over 1 MiB"),
        (status = 503, description = "The ledger cannot be written. Send the same request again", body = PushReply),
    ),
)]
async fn github_deployment(State(app): State<App>, headers: HeaderMap, body: Body) -> axum::response::Result<Response> {
    let config = app.config();
    let hooks = &config.deploys.github;
    if hooks.is_empty() {
        return Err(HookError::Refused("to accept GitHub's webhooks, add [deploys.github.NAME] to the config").into());
    }
    let body = ReceivedBody::read(body, MAX_HOOK_BYTES).await?;
    github::authenticate(hooks, &headers, &body)?;
    let rollout = github::read(&headers, &body)?;
    announce(&app, &config, &rollout).await
}

/// Take a call of a GitLab webhook. It needs no token of the API, but one from `[deploys.gitlab]`.
#[utoipa::path(
    post, path = "/v1/deploys/gitlab", security(()),
    params(
        ("X-Gitlab-Event" = String, Header, description = "Any event but Deployment Hook is ignored"),
        ("X-Gitlab-Token" = Option<String>, Header, description = "The secret token"),
        ("webhook-signature" = Option<String>, Header, description = "The signature made with the signing token"),
        ("webhook-id" = Option<String>, Header, description = "Needed with a signature"),
        ("webhook-timestamp" = Option<String>, Header, description = "Needed with a signature"),
    ),
    request_body(content = Object, description = "GitLab's payload"),
    responses(
        (status = 200, description = "The deploy was announced, now or before", body = PushReply),
        (status = 202, description = "The call announces no deploy", body = IgnoredCall),
        (status = 400, description = "The payload cannot be read"),
        (status = 403, description = "No token is configured, or the token or signature is missing or wrong"),
        (status = 413, description = "Over 1 MiB"),
        (status = 503, description = "The ledger cannot be written. Send the same request again", body = PushReply),
    ),
)]
async fn gitlab_deployment(State(app): State<App>, headers: HeaderMap, body: Body) -> axum::response::Result<Response> {
    let config = app.config();
    let hooks = &config.deploys.gitlab;
    if hooks.is_empty() {
        return Err(HookError::Refused("to accept GitLab's webhooks, add [deploys.gitlab.NAME] to the config").into());
    }
    let body = ReceivedBody::read(body, MAX_HOOK_BYTES).await?;
    gitlab::authenticate(hooks, &headers, &body, Time::now())?;
    let rollout = gitlab::read(&headers, &body)?;
    announce(&app, &config, &rollout).await
}

/// Pushes the deploy events of a rollout. All calls about one deployment have the same idempotency key, so only the
/// first one counts. Otherwise a late success of an older deployment would look like a rollback.
async fn announce(app: &App, config: &Config, rollout: &Rollout) -> axum::response::Result<Response> {
    let events = rollout.deploy_events(config)?;
    let batch = serde_json::to_vec(&events).map_err(ApiError::internal)?;
    Ok(push_batch(app, app.verified_webhook(), batch, Some(rollout.key.as_bytes())).await?)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}
