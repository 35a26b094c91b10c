//! Checks the signature of a call from GitHub, and reads its `deployment_status` event.

use std::borrow::Cow;
use std::collections::BTreeMap;

use axum::http::HeaderMap;
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use sha2::Sha256;

use super::{HookError, Rollout, header};
use crate::config::GitHubHookConfig;
use crate::model::{Secret, Span, Time};

/// The longest that a rollout is taken to have lasted, when only its success is reported. The deployment may have
/// waited for hours before it began. The value is an estimate: half of the time in which a deploy can be blamed.
const LONGEST_ASSUMED_ROLLOUT: Span = Span::from_mins(15);

#[derive(Deserialize)]
struct GitHubPayload {
    deployment: GitHubDeployment,
    deployment_status: GitHubStatus,
    repository: GitHubRepository,
}

#[derive(Deserialize)]
struct GitHubDeployment {
    id: u64,
    sha: String,
    environment: String,
    production_environment: Option<bool>,
    created_at: Time,
}

#[derive(Deserialize)]
struct GitHubStatus {
    state: String,
    created_at: Time,
    log_url: Option<String>,
    /// The older name of `log_url`.
    target_url: Option<String>,
}

#[derive(Deserialize)]
struct GitHubRepository {
    full_name: String,
    html_url: String,
}

/// Succeeds if the body was signed with the secret of one of the `hooks`.
pub fn authenticate(
    hooks: &BTreeMap<String, GitHubHookConfig>,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<(), HookError> {
    let Some(offered) = header(headers, "x-hub-signature-256") else {
        return Err(HookError::Refused("X-Hub-Signature-256 is missing: give the webhook a secret on GitHub"));
    };
    // Secrets are compared in constant time.
    let offered = Secret::from(offered);
    if hooks.values().any(|hook| signature(&hook.secret, body) == offered) {
        return Ok(());
    }
    Err(HookError::Refused("the signature matches no secret in [deploys.github]"))
}

fn signature(secret: &Secret, body: &[u8]) -> Secret {
    let mut mac = Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes()).expect("HMAC takes a key of any length");
    mac.update(body);
    let digits: String = mac.finalize().into_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    Secret::from(format!("sha256={digits}").as_str())
}

/// Reads a genuine call.
pub fn read(headers: &HeaderMap, body: &[u8]) -> Result<Rollout, HookError> {
    match header(headers, "x-github-event") {
        Some("deployment_status") => {}
        Some("ping") => return Err(HookError::Ignored("this is a ping, and its signature is right".into())),
        Some(other) => return Err(HookError::Ignored(format!("the event is {other}, and not deployment_status"))),
        None => return Err(HookError::Malformed("X-GitHub-Event is missing".into())),
    }
    let GitHubPayload { deployment, deployment_status: status, repository } = serde_json::from_slice(&json_of(body))
        .map_err(|error| HookError::Malformed(format!("the body is not a deployment_status event: {error}")))?;
    let began_at = match status.state.as_str() {
        "in_progress" => status.created_at,
        "success" => deployment.created_at.max(status.created_at - LONGEST_ASSUMED_ROLLOUT),
        // A failure alone does not show that anything was rolled out. If something was, `in_progress` has said so.
        other => return Err(HookError::Ignored(format!("the state is {other}, and not in_progress or success"))),
    };
    let commit_url = format!("{}/commit/{}", repository.html_url, deployment.sha);
    Ok(Rollout {
        key: format!("{} deployment {}", repository.html_url, deployment.id),
        repository: repository.full_name,
        environment: deployment.environment,
        is_marked_production: deployment.production_environment == Some(true),
        commit: deployment.sha,
        began_at,
        links: [status.log_url, status.target_url, Some(commit_url)].into_iter().flatten().collect(),
    })
}

/// The JSON in a body, which is either the whole body or the form field `payload`. The content type is not used,
/// because `curl -d` claims to send a form.
fn json_of(body: &[u8]) -> Cow<'_, [u8]> {
    if body.trim_ascii_start().starts_with(b"{") {
        return Cow::Borrowed(body);
    }
    match url::form_urlencoded::parse(body).find(|(name, _)| name == "payload") {
        Some((_, json)) => Cow::Owned(json.into_owned().into_bytes()),
        None => Cow::Borrowed(body),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// When the rollout began, for a status at 12:00 of a deployment that was created at `created`.
    fn began_at(state: &str, created: &str) -> Option<String> {
        let payload = json!({
            "deployment": {"id": 1, "sha": "4f2a91c", "environment": "prod", "created_at": format!("2026-03-01T{created}:00Z")},
            "deployment_status": {"state": state, "created_at": "2026-03-01T12:00:00Z", "log_url": null},
            "repository": {"full_name": "acme/shop", "html_url": "https://github.example.com/acme/shop"},
        });
        let mut headers = HeaderMap::new();
        headers.insert("x-github-event", "deployment_status".parse().unwrap());
        match read(&headers, payload.to_string().as_bytes()) {
            Ok(rollout) => Some(rollout.began_at.utc().to_rfc3339()[11..16].to_owned()),
            Err(HookError::Ignored(_)) => None,
            Err(other) => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_wait_for_approval_is_not_part_of_the_rollout() {
        assert_eq!(began_at("in_progress", "09:00").unwrap(), "12:00");
    }

    #[test]
    fn a_success_is_dated_back_to_the_deployment_but_not_too_far() {
        assert_eq!(began_at("success", "11:53").unwrap(), "11:53");
        assert_eq!(began_at("success", "09:00").unwrap(), "11:45");
    }

    #[test]
    fn other_states_announce_nothing() {
        for state in ["waiting", "queued", "pending", "failure", "error", "inactive"] {
            assert_eq!(began_at(state, "11:53"), None, "{state}");
        }
    }
}
