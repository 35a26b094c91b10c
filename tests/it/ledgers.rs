//! A ledger of each released format opens whole. Each fixture has what its own release answered.

use std::fs;

use serde_json::Value;

use crate::support::{Daemon, free_port, repository};

/// Later releases may add fields and rows, and must keep these.
fn holds(found: &Value, kept: &Value) -> bool {
    match (found, kept) {
        (Value::Object(found), Value::Object(kept)) => {
            kept.iter().all(|(key, value)| found.get(key).is_some_and(|found| holds(found, value)))
        }
        (Value::Array(found), Value::Array(kept)) => kept.iter().all(|it| found.iter().any(|found| holds(found, it))),
        _ => found == kept,
    }
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    let fixtures = fs::read_dir(repository().join("tests/fixtures/ledgers")).unwrap();
    let folders: Vec<_> = fixtures.map(|entry| entry.unwrap().path()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        let mut daemon = Daemon::start(&[], "").await;
        daemon.stop().await;
        fs::remove_dir_all(daemon.path("data")).unwrap();
        fs::create_dir(daemon.path("data")).unwrap();
        rusqlite::Connection::open(daemon.path("data/ledger.sqlite"))
            .unwrap()
            .execute_batch(&read("ledger.sql"))
            .unwrap();
        daemon.write_config(&read("dlqd.toml").replace("UNREACHABLE", &format!("127.0.0.1:{}", free_port())));
        daemon.restart().await;

        let answers: serde_json::Map<String, Value> = serde_json::from_str(&read("answers.json")).unwrap();
        for (path, kept) in answers {
            let text = daemon.text(&path).await;
            let found = serde_json::from_str(&text)
                .unwrap_or_else(|_| text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect());
            assert!(holds(&found, &kept), "{folder:?} {path}: {found:#}");
        }
    }
}
