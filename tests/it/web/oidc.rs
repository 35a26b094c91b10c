//! Tests of signing in with a real OpenID Connect provider, in a real browser.

use serde_json::json;

use super::{ADMIN, ALL_CRITICAL, play, tokens};
use crate::support::{Daemon, dlqd, free_port};

const CLIENT_SECRET: &str = "the client's secret+/&";
const GRANTS: &str = r#"
[[http.oidc.grants]]
group = "billing-team"
scope = "admin"
queue = "billing*"

[[http.oidc.grants]]
group = "everyone"
scope = "read"

[queues.billing]
owner = "money"

[queues.payroll]
owner = "people"
"#;

/// Runs a scenario, which starts the provider itself. `settings` are added to the table `[http.oidc]`.
async fn play_with_provider(scenario: &str, settings: &str) {
    let mut daemon = Daemon::start(&[], "").await;
    // With another host name than dlqd's, the browser treats the provider as another site.
    let issuer = format!("http://localhost:{}", free_port());
    daemon.write_config(&format!(
        "{ALL_CRITICAL}[http]\npublic_url = {:?}\n{}\
         [http.oidc]\nissuer = {issuer:?}\nclient_id = 'dlqd'\nclient_secret = {CLIENT_SECRET:?}\n{settings}{GRANTS}",
        daemon.url,
        tokens(),
    ));
    daemon.restart().await;
    play(scenario, &daemon.url, json!({"admin": ADMIN, "issuer": issuer, "clientSecret": CLIENT_SECRET})).await;
    assert!(!daemon.log().contains(CLIENT_SECRET));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn groups_decide_what_people_see_and_change_and_signing_out_ends_the_session() {
    play_with_provider("teamsSignIn", "").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_wrong_state_a_used_code_and_an_expired_or_foreign_token_are_refused() {
    play_with_provider("forgedSignIns", "").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn only_signing_in_needs_the_provider_and_its_keys_may_rotate() {
    play_with_provider("providerOutage", "").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_sign_in_expires() {
    play_with_provider("signInExpires", "session_length = '1s'\n").await;
}

#[tokio::test]
async fn a_mistake_in_the_settings_is_named() {
    let public_url = "[http]\npublic_url = 'https://dlqd.example.com'\n";
    let oidc = |issuer: &str| format!("[http.oidc]\nissuer = '{issuer}'\nclient_id = 'dlqd'\n");
    let good = oidc("https://login.example.com");
    let cases = [
        (format!("{good}{GRANTS}"), "needs http.public_url"),
        (format!("{public_url}{}{GRANTS}", oidc("http://login.example.com")), "issuer must be an https:// URL"),
        (format!("{public_url}{good}grants = []"), "nobody could sign in"),
        (format!("{public_url}{good}session_length = '31d'\n{GRANTS}"), "at most 30d"),
        (format!("{public_url}{good}{}", GRANTS.replace("\"billing*\"", "[]")), "queue is an empty list"),
        (format!("{}source = []", tokens()), "http.tokens.producer.source is an empty list"),
    ];
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("dlqd.toml");
    for (config, problem) in cases {
        std::fs::write(&path, config).unwrap();
        let output = dlqd(&["check", "--config", path.to_str().unwrap()]).await;
        assert!(output.code != 0 && output.stderr.contains(problem), "{problem}: {output:?}");
    }
}
