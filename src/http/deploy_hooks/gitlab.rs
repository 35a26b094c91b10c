//! Checks the token or signature of a call from GitLab, and reads its `Deployment Hook` event.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use serde::Deserialize;

use super::{HookError, Rollout, header};
use crate::config::GitLabHookConfig;
use crate::model::{Secret, SigningKey, Time};

/// How far the time of a signature may be from dlqd's clock. GitLab asks receivers to refuse an old call, which may be
/// a recorded one. Five minutes is the usual allowance for clocks that differ.
const MAX_SIGNATURE_AGE_SECONDS: u64 = 5 * 60;

#[derive(Deserialize)]
struct GitLabPayload {
    status: String,
    status_changed_at: Time,
    deployment_id: u64,
    /// The job that deploys. It is null for a deployment that the API or a trigger job made.
    deployable_url: Option<String>,
    environment: String,
    environment_tier: Option<String>,
    project: GitLabProject,
    short_sha: String,
    commit_url: Option<String>,
}

#[derive(Deserialize)]
struct GitLabProject {
    path_with_namespace: String,
    web_url: String,
}

/// Succeeds if the call has the secret token of one of the `hooks`, or was signed with the signing token of one.
pub fn authenticate(
    hooks: &BTreeMap<String, GitLabHookConfig>,
    headers: &HeaderMap,
    body: &[u8],
    now: Time,
) -> Result<(), HookError> {
    // Secrets are compared in constant time.
    let token = header(headers, "x-gitlab-token").map(Secret::from);
    if token.is_some() && hooks.values().any(|hook| hook.secret_token == token) {
        return Ok(());
    }
    match header(headers, "webhook-signature") {
        Some(signatures) => check_signatures(hooks, signatures, headers, body, now),
        None if token.is_some() => Err(HookError::Refused("X-Gitlab-Token is no secret_token in [deploys.gitlab]")),
        None => Err(HookError::Refused("the call has no token or signature: give the webhook a token on GitLab")),
    }
}

/// `signatures` are separated by spaces. One right signature is enough.
fn check_signatures(
    hooks: &BTreeMap<String, GitLabHookConfig>,
    signatures: &str,
    headers: &HeaderMap,
    body: &[u8],
    now: Time,
) -> Result<(), HookError> {
    let id = header(headers, "webhook-id").ok_or(HookError::Refused("webhook-id is missing"))?;
    let timestamp = header(headers, "webhook-timestamp").and_then(|text| text.parse::<i64>().ok());
    let timestamp = timestamp.ok_or(HookError::Refused("webhook-timestamp is missing, or is not a whole number"))?;
    if timestamp.abs_diff(now.millis() / 1000) > MAX_SIGNATURE_AGE_SECONDS {
        return Err(HookError::Refused("webhook-timestamp is over five minutes from dlqd's clock"));
    }
    for key in hooks.values().filter_map(|hook| SigningKey::parse(hook.signing_token.as_ref()?)) {
        let expected = Secret::from(key.sign(id, timestamp, body).as_str());
        if signatures.split(' ').any(|offered| Secret::from(offered) == expected) {
            return Ok(());
        }
    }
    Err(HookError::Refused("the signature matches no signing_token in [deploys.gitlab]"))
}

/// Reads a genuine call.
pub fn read(headers: &HeaderMap, body: &[u8]) -> Result<Rollout, HookError> {
    match header(headers, "x-gitlab-event") {
        Some("Deployment Hook") => {}
        Some(other) => return Err(HookError::Ignored(format!("the event is {other}, and not Deployment Hook"))),
        None => return Err(HookError::Malformed("X-Gitlab-Event is missing".into())),
    }
    let payload: GitLabPayload = serde_json::from_slice(body)
        .map_err(|error| HookError::Malformed(format!("the body is not a deployment event: {error}")))?;
    // A deployment that is rejected also fails, though it never ran. If it did run, `running` has said so.
    if !matches!(payload.status.as_str(), "running" | "success") {
        return Err(HookError::Ignored(format!("the status is {}, and not running or success", payload.status)));
    }
    Ok(Rollout {
        key: format!("{} deployment {}", payload.project.web_url, payload.deployment_id),
        commit: payload.commit().to_owned(),
        repository: payload.project.path_with_namespace,
        environment: payload.environment,
        is_marked_production: payload.environment_tier.as_deref() == Some("production"),
        began_at: payload.status_changed_at,
        links: [payload.deployable_url, payload.commit_url].into_iter().flatten().collect(),
    })
}

impl GitLabPayload {
    /// The commit's whole hash, so that it equals the version that CI would announce. Only the commit's URL has it.
    fn commit(&self) -> &str {
        match self.commit_url.as_deref().and_then(|url| url.rsplit('/').next()) {
            Some(hash) if hash.starts_with(&self.short_sha) => hash,
            _ => &self.short_sha,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_of_gitlabs_time_formats_are_read() {
        let mut headers = HeaderMap::new();
        headers.insert("x-gitlab-event", "Deployment Hook".parse().unwrap());
        for time in ["2026-03-01 14:00:00 +0200", "2026-03-01 12:00:00 UTC", "2026-03-01T14:00:00.000+02:00"] {
            let payload = json!({
                "status": "running", "status_changed_at": time, "deployment_id": 1, "deployable_url": null,
                "environment": "prod", "short_sha": "4f2a91c0",
                "project": {"path_with_namespace": "acme/shop", "web_url": "https://gitlab.example.com/acme/shop"},
            });
            let rollout = read(&headers, payload.to_string().as_bytes()).unwrap();
            assert_eq!(rollout.began_at.to_string(), "2026-03-01T12:00:00.000Z", "{time}");
            assert_eq!(rollout.commit, "4f2a91c0");
        }
    }
}
