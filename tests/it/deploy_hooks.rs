//! Tests of the deployment webhooks of GitHub and GitLab. The payloads have the shape that both services document.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dlqd::testing::{Span, Time};
use serde_json::{Value, json};

use crate::support::{Daemon, eventually, http};

const GITHUB_SECRET: &str = "github-0123456789abcdef";
const GITLAB_TOKEN: &str = "gitlab-0123456789abcdef";
const GITLAB_KEY: &str = "a key of thirty-two characters..";
const COMMIT: &str = "4f2a91c07be35d18a6c9e0f4b7d2318c5a6e9f01";
const NEXT_COMMIT: &str = "b81d6e3a92c45f70d1e8a3b6c94f025e7d3a1c68";

fn config() -> String {
    format!(
        "deploys.github.other.secret = 'the secret of another webhook'
        deploys.github.acme.secret = '{GITHUB_SECRET}'
        deploys.gitlab.old.secret_token = '{GITLAB_TOKEN}'
        deploys.gitlab.new.signing_token = 'whsec_{}'
        services.billing = {{ repository = 'acme/payments', queues = 'billing*' }}\n",
        STANDARD.encode(GITLAB_KEY)
    )
}

fn minutes_ago(minutes: i64) -> Time {
    Time::now() - Span::from_mins(minutes)
}

fn hmac(key: &str, text: &str) -> Vec<u8> {
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, key.as_bytes());
    ring::hmac::sign(&key, text.as_bytes()).as_ref().to_vec()
}

async fn call(daemon: &Daemon, service: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
    let mut request = http().post(format!("{}/v1/deploys/{service}", daemon.url)).body(body.to_owned());
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let reply = request.send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

async fn call_as_github(daemon: &Daemon, secret: &str, event: &str, body: &str) -> (u16, Value) {
    let digits: String = hmac(secret, body).iter().map(|byte| format!("{byte:02x}")).collect();
    let signature = format!("sha256={digits}");
    call(daemon, "github", &[("x-github-event", event), ("x-hub-signature-256", &signature)], body).await
}

async fn call_with_gitlab_token(daemon: &Daemon, token: &str, event: &str, body: &str) -> (u16, Value) {
    call(daemon, "gitlab", &[("x-gitlab-event", event), ("x-gitlab-token", token)], body).await
}

async fn call_with_gitlab_signature(daemon: &Daemon, key: &str, signed_at: Time, body: &str) -> (u16, Value) {
    let timestamp = (signed_at.millis() / 1000).to_string();
    let signatures = format!("v1,b3RoZXI= v1,{}", STANDARD.encode(hmac(key, &format!("call-1.{timestamp}.{body}"))));
    let headers = [
        ("x-gitlab-event", "Deployment Hook"),
        ("webhook-id", "call-1"),
        ("webhook-timestamp", &timestamp),
        ("webhook-signature", &signatures),
    ];
    call(daemon, "gitlab", &headers, body).await
}

/// A status of a deployment that was created ten minutes ago.
fn github_status(id: u32, commit: &str, environment: &str, state: &str, at: Time) -> String {
    json!({
        "action": "created",
        "deployment": {"id": id, "sha": commit, "ref": "main", "environment": environment, "created_at": minutes_ago(10)},
        "deployment_status": {"state": state, "description": "Größe + 50% & more", "target_url": "", "created_at": at},
        "repository": {"full_name": "acme/payments", "html_url": "https://github.example.com/acme/payments"},
    })
    .to_string()
}

fn gitlab_status(tier: &str, status: &str, at: Time) -> String {
    json!({
        "object_kind": "deployment", "status": status, "status_changed_at": at, "deployment_id": 7,
        "deployable_url": "https://gitlab.example.com/acme/mail/-/jobs/812", "environment": "eu", "environment_tier": tier,
        "project": {"path_with_namespace": "acme/mail", "web_url": "https://gitlab.example.com/acme/mail"},
        "short_sha": &COMMIT[..8], "commit_url": format!("https://gitlab.example.com/acme/mail/-/commit/{COMMIT}"),
        "user": {"name": "Ann", "email": "ann@example.com"},
    })
    .to_string()
}

async fn deploys(daemon: &Daemon) -> Vec<Value> {
    daemon.get("/v1/deploys").await["deploys"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_github_deployment_counts_once_from_the_start_of_its_rollout() {
    let mut daemon = Daemon::start(&[], &config()).await;
    let began_at = minutes_ago(6);
    let start = github_status(1, COMMIT, "production", "in_progress", began_at);
    assert_eq!(call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &start).await.1["accepted"], 1);
    let next = github_status(2, NEXT_COMMIT, "production", "in_progress", minutes_ago(3));
    let form = url::form_urlencoded::Serializer::new(String::new()).append_pair("payload", &next).finish();
    assert_eq!(call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &form).await.1["accepted"], 1);

    // Neither a redelivery nor a late success of the first deployment is a rollback, even after a restart.
    daemon.restart().await;
    for body in [start, github_status(1, COMMIT, "production", "success", Time::now())] {
        let (status, reply) = call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &body).await;
        assert_eq!((status, &reply["duplicates"]), (200, &json!(1)), "{reply}");
    }
    let rollback = github_status(3, COMMIT, "production", "in_progress", Time::now());
    call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &rollback).await;

    let deploys = deploys(&daemon).await;
    assert_eq!(deploys.iter().map(|deploy| &deploy["version"]).collect::<Vec<_>>(), [COMMIT, NEXT_COMMIT, COMMIT]);
    let url = format!("https://github.example.com/acme/payments/commit/{COMMIT}");
    let first = json!({"at": began_at, "service": "billing", "version": COMMIT, "queues": ["billing*"], "url": url});
    assert_eq!(deploys[2], first);
    daemon.assert_nowhere(GITHUB_SECRET).await;
}

#[tokio::test]
async fn failures_that_come_before_the_success_are_blamed_on_the_deploy() {
    let daemon = Daemon::start(&[], &config()).await;
    let failure = |error: &str, at: Time| json!({"type": "dead_letter", "queue": "billing", "job_type": "charge", "error": error, "at": at});
    // Failures were rare until a flood began 30 seconds ago, in a rollout that began ten minutes ago.
    let rare = [50, 8].map(|minutes| failure("timeout", minutes_ago(minutes)));
    let flood = (0..300).rev().map(|step| failure("no currency", Time::now() - Span::from_millis(100 * step)));
    daemon.push(rare.into_iter().chain(flood)).await;
    let success = github_status(1, COMMIT, "production", "success", Time::now());
    call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &success).await;
    eventually("the deploy to be blamed", || async {
        let alerts = daemon.get("/v1/status").await["alerts"].take();
        let is_blamed = alerts.as_array().unwrap().iter().any(|alert| alert["version"] == COMMIT);
        if is_blamed { Ok(()) } else { Err(alerts.to_string()) }
    })
    .await;
}

#[tokio::test]
async fn a_gitlab_deployment_is_taken_with_either_kind_of_token() {
    let daemon = Daemon::start(&[], &config()).await;
    let began_at = minutes_ago(6);
    let running = gitlab_status("production", "running", began_at);
    assert_eq!(call_with_gitlab_signature(&daemon, GITLAB_KEY, Time::now(), &running).await.1["accepted"], 1);
    let success = gitlab_status("production", "success", Time::now());
    assert_eq!(call_with_gitlab_token(&daemon, GITLAB_TOKEN, "Deployment Hook", &success).await.1["duplicates"], 1);

    let url = "https://gitlab.example.com/acme/mail/-/jobs/812";
    let expected = json!({"at": began_at, "service": "mail", "version": COMMIT, "queues": [], "url": url});
    assert_eq!(deploys(&daemon).await, [expected]);
    daemon.assert_nowhere(GITLAB_TOKEN).await;
    daemon.assert_nowhere("ann@example.com").await;
}

#[tokio::test]
async fn a_call_that_announces_nothing_is_told_why() {
    let daemon = Daemon::start(&[], &config()).await;
    let now = Time::now();
    let github = async |event: &str, body: &str| call_as_github(&daemon, GITHUB_SECRET, event, body).await;
    let gitlab = async |event: &str, body: &str| call_with_gitlab_token(&daemon, GITLAB_TOKEN, event, body).await;
    let cases = [
        (github("ping", "{}").await, 202, "ping"),
        (github("push", "{}").await, 202, "the event is push"),
        (github("deployment_status", &github_status(1, COMMIT, "staging", "success", now)).await, 202, "staging"),
        (github("deployment_status", &github_status(1, COMMIT, "prod", "failure", now)).await, 202, "failure"),
        (github("deployment_status", "{}").await, 400, "missing field `deployment`"),
        (gitlab("Push Hook", "{}").await, 202, "the event is Push Hook"),
        (gitlab("Deployment Hook", &gitlab_status("staging", "running", now)).await, 202, "does not count"),
        (gitlab("Deployment Hook", &gitlab_status("production", "failed", now)).await, 202, "failed"),
        (gitlab("Deployment Hook", "{}").await, 400, "missing field `status`"),
    ];
    for ((status, reply), expected, reason) in cases {
        assert!(status == expected && reply.to_string().contains(reason), "{reason}: {status} {reply}");
    }
    assert!(deploys(&daemon).await.is_empty());
}

#[tokio::test]
async fn only_the_webhooks_own_secret_lets_a_call_in() {
    let api_token = "http.tokens.ci = { token = 'admin-0123456789abcdef', scope = 'admin' }";
    let daemon = Daemon::start(&[], &format!("{}{api_token}", config())).await;
    let unconfigured = Daemon::start(&[], "").await;
    let now = Time::now();
    let github = github_status(1, COMMIT, "production", "success", now);
    let gitlab = gitlab_status("production", "success", now);
    let bearer = [("authorization", "Bearer admin-0123456789abcdef")];
    let cases = [
        (call_as_github(&unconfigured, "", "deployment_status", &github).await, "[deploys.github.NAME]"),
        (call_with_gitlab_token(&unconfigured, "", "Deployment Hook", &gitlab).await, "[deploys.gitlab.NAME]"),
        (call(&daemon, "github", &bearer, &github).await, "X-Hub-Signature-256 is missing"),
        (call(&daemon, "gitlab", &bearer, &gitlab).await, "no token or signature"),
        (call_as_github(&daemon, GITLAB_TOKEN, "deployment_status", &github).await, "matches no secret"),
        (call_with_gitlab_token(&daemon, "", "Deployment Hook", &gitlab).await, "is no secret_token"),
        (call_with_gitlab_token(&daemon, GITHUB_SECRET, "Deployment Hook", &gitlab).await, "is no secret_token"),
        (call_with_gitlab_signature(&daemon, "wrong", now, &gitlab).await, "matches no signing_token"),
        (call_with_gitlab_signature(&daemon, GITLAB_KEY, minutes_ago(6), &gitlab).await, "five minutes"),
    ];
    for ((status, reply), reason) in cases {
        assert!(status == 403 && reply.to_string().contains(reason), "{reason}: {status} {reply}");
    }
    assert_eq!(call_as_github(&daemon, GITHUB_SECRET, "deployment_status", &github).await.1["accepted"], 1);
}
