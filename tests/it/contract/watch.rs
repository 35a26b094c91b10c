//! The cases on watching and scanning that every broker must pass.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;

use super::{BrokerFixture, jobs, wait_for_depth, wait_for_inflow, watch};
use crate::support::{Daemon, Receiver, dlqd, eventually};

const EMAIL: &str = "mina.park@example.org";
const TOKEN: &str = "f9Qx7LmA2vRt5KpW8zYc3NbD";

fn count_of(rows: &Value, key: &str, part: &str) -> u64 {
    let matching = rows.as_array().unwrap().iter().filter(|row| row[key].as_str().unwrap().contains(part));
    matching.map(|row| row["dead_letters"].as_u64().unwrap()).sum()
}

/// Every death is either counted once or reported as missed.
async fn wait_until_all_accounted_for(daemon: &Daemon, truth: usize) {
    eventually("every death to be accounted for", || async {
        let metrics = daemon.metrics().await;
        let [counted, missed] =
            ["dlqd_dead_letters_total", "dlqd_missed_events_total"].map(|name| metrics.sum(name, &[]).unwrap_or(0.0));
        assert!(counted <= truth as f64, "{counted} counted of {truth}");
        if counted + missed == truth as f64 {
            Ok(())
        } else {
            Err(format!("{counted} counted and {missed} missed of {truth}"))
        }
    })
    .await;
}

pub async fn counts_equal_the_truth_across_a_crash<R: BrokerFixture>() {
    let fixture = R::new().await;
    fixture.fail(&jobs("old", 0..7, "order {n} is gone")).await;
    let mut daemon = watch(&fixture, &[], "", "", 7).await;

    fixture.fail(&jobs("charge", 0..20, &format!("no account {{n}} for {EMAIL}"))).await;
    fixture.fail(&jobs("charge", 20..25, &format!("gateway refused Authorization: Bearer {TOKEN}"))).await;
    fixture.fail(&jobs("ship", 0..9, "parcel {n} has no address")).await;
    wait_for_depth(&daemon, &fixture, 41).await;
    let metrics = daemon.metrics().await;
    assert!(metrics.sum("dlqd_oldest_message_age_seconds", &[]).is_some());
    if R::SEES_CONTENTS {
        expect_job_types_and_causes(&daemon, &fixture).await;
    }
    // The backlog is not inflow.
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 34.0).await;

    daemon.kill();
    fixture.fail(&jobs("ship", 9..20, "parcel {n} has no address")).await;
    daemon.restart().await;
    wait_for_inflow(&daemon, &fixture).await;
    fixture.fail(&jobs("charge", 25..30, "no account {n} for someone")).await;
    if R::SEES_CONTENTS {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("job_type", "charge")], 30.0).await;
    }
    wait_for_depth(&daemon, &fixture, 57).await;
    wait_until_all_accounted_for(&daemon, 50).await;
    for secret in [EMAIL, TOKEN] {
        daemon.assert_nowhere(secret).await;
    }
}

/// Checks how the first dead letters of the case above were counted.
async fn expect_job_types_and_causes(daemon: &Daemon, fixture: &impl BrokerFixture) {
    for (job_type, count) in [("charge", 25.0), ("ship", 9.0)] {
        let labels = [("source", "main"), ("queue", &fixture.queue()), ("job_type", job_type)];
        daemon.wait_for_metric("dlqd_dead_letters_total", &labels, count).await;
        daemon.wait_for_metric("dlqd_errors_total", &labels, count).await;
    }
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("dlqd_repeat_dead_letters_total", &[]), Some(31.0));

    let status = daemon.cli(&["status", "--json"]).await.ok().json();
    let queue = status["queues"].as_array().unwrap().iter().find(|queue| queue["queue"] == fixture.queue()).unwrap();
    assert_eq!((count_of(&queue["job_types"], "job_type", "charge"), queue["depth"].as_u64()), (25, Some(41)));
    let causes = daemon.cli(&["causes", "--json"]).await.ok().json();
    assert_eq!(
        ["no account", "gateway refused", "has no address"].map(|part| count_of(&causes["causes"], "title", part)),
        [20, 5, 9]
    );
}

pub async fn a_flood_after_a_deploy_pages_once_and_names_it<R: BrokerFixture>() {
    let fixture = R::new().await;
    let hook = Receiver::start().await;
    let mut daemon = watch(&fixture, &["--webhook", &hook.url], "", "", 0).await;
    daemon.cli(&["deploy", "billing", "v42"]).await.ok();
    let job_type = fixture.watched_job_type("charge");
    let is_page =
        |call: &crate::support::Call| call.json["type"] == "alert.firing" && call.json["data"]["job_type"] == job_type;
    for round in 0..60 {
        fixture
            .fail(&jobs("charge", round * 50..(round + 1) * 50, &format!("invoice {{n}} of {EMAIL} has no currency")))
            .await;
        if hook.calls().iter().any(is_page) {
            break;
        }
    }
    let page = hook.wait_for("a page", is_page).await;
    let alert = &page.json["data"];
    assert_eq!([&alert["rule"], &alert["service"], &alert["version"]], ["regression", "billing", "v42"]);
    assert_eq!(alert["queue"], fixture.queue());
    let names_cause = alert["cause_title"].as_str().is_some_and(|title| title.contains("has no currency"));
    assert!(names_cause == R::SEES_CONTENTS && !page.body.contains(EMAIL), "{alert}");

    daemon.restart().await;
    wait_for_inflow(&daemon, &fixture).await;
    let history = daemon.get("/v1/alerts/history").await;
    let pages = history["alerts"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|alert| alert["state"] == "firing" && alert["job_type"] == job_type);
    assert_eq!(pages.count(), 1, "{history}");
}

pub async fn scan_shows_the_backlog_and_changes_nothing<R: BrokerFixture>() {
    let fixture = R::new().await;
    fixture.fail(&jobs("charge", 0..12, &format!("no account {{n}} for {EMAIL}"))).await;
    fixture.fail(&jobs("ship", 0..5, "parcel {n} has no address")).await;
    for _ in 0..2 {
        let output = dlqd(&["scan", &fixture.url(), "--inspect", "--json"]).await.ok();
        let found = output.json();
        let queue = found["queues"].as_array().unwrap().iter().find(|queue| queue["queue"] == fixture.queue()).unwrap();
        assert_eq!(
            ["charge", "ship"].map(|job_type| count_of(&queue["job_types"], "job_type", job_type)),
            [12, 5],
            "{found}"
        );
        assert_eq!(["no account", "has no address"].map(|part| count_of(&found["causes"], "title", part)), [12, 5]);
        assert!(!output.stdout.contains(EMAIL));
    }
    assert_eq!(fixture.failures().await, 17);
}

pub async fn counts_survive_a_hundred_crashes_under_load<R: BrokerFixture>() {
    let fixture = R::new().await;
    let hook = Receiver::start().await;
    let every_death_pages =
        "detect.rules.all = { critical = true, critical_window = '1s', off = ['spike', 'regression'] }";
    let mut daemon = watch(&fixture, &["--webhook", &hook.url], "", every_death_pages, 0).await;
    let done = AtomicBool::new(false);
    let load = async {
        let mut sent = 0;
        while !done.load(Ordering::Relaxed) {
            fixture
                .fail(&jobs(&format!("type{}", sent / 100 % 20), sent..sent + 25, "invoice {n} has no currency"))
                .await;
            sent += 25;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        sent
    };
    let crashes = async {
        let mut random = fastrand::Rng::with_seed(100);
        let mut counted = 0.0;
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(random.u64(0..1200))).await;
            daemon.restart().await;
            let now = daemon.metrics().await.sum("dlqd_dead_letters_total", &[]).unwrap_or(0.0);
            assert!(now >= std::mem::replace(&mut counted, now), "a counter fell");
        }
        done.store(true, Ordering::Relaxed);
    };
    let (sent, ()) = tokio::join!(load, crashes);
    wait_for_depth(&daemon, &fixture, sent).await;
    wait_until_all_accounted_for(&daemon, sent).await;
    daemon.wait_for_metric("dlqd_alerts_firing", &[], 0.0).await;
    daemon.wait_for_metric("dlqd_outbox_waiting", &[], 0.0).await;
    let summary = |alert: &Value| ["at", "state", "job_type"].map(|key| alert[key].to_string());
    let delivered: BTreeSet<_> = hook.calls().iter().map(|call| summary(&call.json["data"])).collect();
    let raised: BTreeSet<_> =
        daemon.get("/v1/alerts/history").await["alerts"].as_array().unwrap().iter().map(summary).collect();
    // Each job type has its own alert.
    assert!(raised.len() > if R::SEES_CONTENTS { 20 } else { 0 });
    assert_eq!(raised, delivered);
    daemon.stop().await;
    let ledger = rusqlite::Connection::open(daemon.path("data/ledger.sqlite")).unwrap();
    assert_eq!(ledger.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(), "ok");
}
