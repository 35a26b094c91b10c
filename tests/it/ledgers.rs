//! Tests that a ledger of each released format opens with nothing lost.
//!
//! The README in `tests/fixtures/ledgers` says what each fixture holds.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Daemon, Receiver, free_port, repository};

fn fixtures() -> PathBuf {
    repository().join("tests/fixtures/ledgers")
}

/// Starts the daemon on the ledger in a fixture's folder. Its brokers and receivers are unreachable.
async fn start_on(folder: &Path) -> Daemon {
    start_with_config(folder, |config| config.replace("UNREACHABLE", &format!("127.0.0.1:{}", free_port()))).await
}

/// Like `start_on`, with the fixture's config as `adjust` changes it.
async fn start_with_config(folder: &Path, adjust: impl FnOnce(String) -> String) -> Daemon {
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    let mut daemon = Daemon::start(&[], "").await;
    daemon.stop().await;
    fs::remove_dir_all(daemon.path("data")).unwrap();
    fs::create_dir(daemon.path("data")).unwrap();
    rusqlite::Connection::open(daemon.path("data/ledger.sqlite")).unwrap().execute_batch(&read("ledger.sql")).unwrap();
    daemon.write_config(&adjust(read("dlqd.toml")));
    daemon.restart().await;
    daemon
}

/// Whether `found` has everything that `released` has. Later releases may add fields and rows.
fn contains(found: &Value, released: &Value) -> bool {
    match (found, released) {
        (Value::Object(found), Value::Object(released)) => {
            released.iter().all(|(key, value)| found.get(key).is_some_and(|found| contains(found, value)))
        }
        (Value::Array(found), Value::Array(released)) => {
            released.iter().all(|item| found.iter().any(|found| contains(found, item)))
        }
        _ => found == released,
    }
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    let entries = fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let daemon = start_on(&folder).await;
        let answers = fs::read_to_string(folder.join("answers.json")).unwrap();
        let answers: serde_json::Map<String, Value> = serde_json::from_str(&answers).unwrap();
        for (path, released) in answers {
            let text = daemon.text(&path).await;
            // The export has one JSON value on each line.
            let found = serde_json::from_str(&text)
                .unwrap_or_else(|_| text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect());
            assert!(contains(&found, &released), "{folder:?} {path}: {found:#}");
        }
    }
}

#[tokio::test]
async fn a_replay_that_halted_before_an_upgrade_is_shown_and_can_be_cancelled() {
    let daemon = start_on(&fixtures().join("1-kafka-rabbitmq")).await;
    let reason = "6 of the 6 replays in the sample failed";
    assert!(daemon.cli(&["replay", "show", "thqjvsjx"]).await.stdout.contains(reason));
    assert!(daemon.text("/replay?id=thqjvsjx").await.contains(reason));
    daemon.cli(&["replay", "cancel", "thqjvsjx"]).await;
    assert_eq!(daemon.get("/v1/replays/thqjvsjx").await["state"], "cancelled");
}

#[tokio::test]
async fn an_upgrade_keeps_what_was_learned_from_events_that_retention_has_deleted() {
    let mut daemon = start_on(&fixtures().join("1-kafka-rabbitmq")).await;
    assert!(!daemon.text("/v1/export").await.contains("template is missing"));
    // The second start reads the checkpoint that this release wrote.
    daemon.stop().await;
    daemon.restart().await;

    // Twelve steps of this chart are one day. The released binary expected 48.056 dead letters in a day.
    let chart = daemon.get("/v1/inflow?source=push&queue=mail&job_type=digest&range=7d").await;
    let last_day = chart["usual"].as_array().unwrap().iter().rev().take(12);
    let expected: f64 = last_day.map(|band| band["expected"].as_f64().unwrap()).sum();
    assert!((expected - 48.056).abs() < 0.001, "{expected}");

    // One dead letter is a regression only if the detector knows that its cause was marked as resolved.
    let error = "template is missing";
    daemon.push([json!({ "type": "dead_letter", "queue": "mail", "job_type": "welcome", "error": error })]).await;
    let alerts = daemon.get("/v1/alerts").await;
    assert!(contains(&alerts, &json!({ "alerts": [{ "rule": "regression", "cause_title": error }] })), "{alerts:#}");
}

#[tokio::test]
async fn alerts_from_before_an_upgrade_resolve_under_their_old_keys() {
    let receiver = Receiver::start().await;
    let rules_off = "[detect.rules.all]\nqueue = '*'\noff = ['spike', 'critical']\n";
    let adjust = |config: String| config.replace("http://UNREACHABLE", &receiver.url) + rules_off;
    let daemon = start_with_config(&fixtures().join("1-open-alerts"), adjust).await;

    // These are the keys and labels that the released binary sent. The first alert was delivered, and the second waited.
    let spike = ("dlqd-YjZuVZXGlugc3n-SFXiyxpswo3fKEkn-6riE3QvI9xA", "DlqInflow", "warning", "charge");
    let critical = ("dlqd-2XtehS34wjX9AsWSS3fpQC6bAKt8YGtMUmB4uoy2p0w", "DlqCritical", "critical", "refund");
    for (key, name, severity, job_type) in [spike, critical] {
        receiver
            .wait_for(key, |call| contains(&call.json, &json!({ "dedup_key": key, "event_action": "resolve" })))
            .await;
        let labels = json!({ "alertname": name, "severity": severity, "source": "push", "queue": "billing", "job_type": job_type });
        let is_its_end = |alert: &Value| alert["labels"] == labels && alert["annotations"]["remaining"].is_string();
        receiver.wait_for(name, |call| call.json.as_array().is_some_and(|alerts| alerts.iter().any(is_its_end))).await;
    }
    daemon.wait_for_metric("dlqd_outbox_waiting", &[], 0.0).await;
    let calls = receiver.calls();
    let triggers = calls.iter().filter(|call| call.json["event_action"] == "trigger");
    assert_eq!(triggers.map(|call| &call.json["dedup_key"]).collect::<Vec<_>>(), [critical.0]);
    assert!(calls.iter().any(|call| call.path == "/slack" && call.body.contains("refund")));
    assert_eq!(daemon.get("/v1/incidents").await["incidents"][0]["status"], "resolved");
}
