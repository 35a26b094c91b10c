//! Tests of the BullMQ source, against real Redis servers and real workers.
//!
//! `harness` starts those. This file has the helpers that start dlqd on them and check what it reports.

mod access;
mod audit;
mod envelopes;
mod faults;
mod fixture;
mod harness;
mod replay;
mod retention;
mod servers;
mod watch;

use serde_json::Value;

pub use fixture::BullFixture;
pub use harness::{NodeApp, Redis, VERSIONS};

use crate::support::{Daemon, eventually, repository};

crate::contract::suite!(BullFixture, duplicates_per_crash = 0);

/// Starts a daemon, and returns once its source is up. `more` is added to the source's table in the config.
async fn watch(redis: &Redis, more: &str) -> Daemon {
    watch_url(&redis.url(), more).await
}

async fn watch_url(url: &str, more: &str) -> Daemon {
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = '{url}'\n{more}")).await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 1.0).await;
    daemon
}

const REPLAY_USER: &str = "replay = { allow = true, username = 'dlqd-replay', password = 'PASSWORD' }";

/// Starts a daemon that watches and replays as the two Redis users from the manual.
async fn watch_with_replay(redis: &Redis, more: &str) -> Daemon {
    redis.call::<()>(&documented_acl("dlqd"));
    redis.call::<()>(&documented_acl("dlqd-replay"));
    watch_url(&format!("redis://dlqd:PASSWORD@127.0.0.1:{}", redis.port), &format!("{REPLAY_USER}\n{more}")).await
}

/// Runs a replay that must succeed, and returns its final state. `more` holds further arguments.
async fn replay(daemon: &Daemon, queue: &str, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", queue, "--yes", "--json"], more].concat()).await.ok().json()
}

async fn wait_for_depth(daemon: &Daemon, queue: &str, depth: u32) {
    daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth.into()).await;
}

/// Waits until dlqd has counted exactly the deaths that the application's workers saw, for each job type.
async fn wait_for_true_counts(daemon: &Daemon, app: &NodeApp, queue: &str) {
    let truth = app.run("return state.dead").await;
    let mut total = 0.0;
    for (job_type, count) in truth.as_object().unwrap() {
        let labels = [("queue", queue), ("job_type", job_type)];
        let count = count.as_f64().unwrap();
        daemon.wait_for_metric("dlqd_dead_letters_total", &labels, count).await;
        total += count;
    }
    daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], total).await;
}

/// The events of one type that the daemon exports now.
async fn exported_events(daemon: &Daemon, kind: &str) -> Vec<Value> {
    let export = daemon.text("/v1/export").await;
    let events = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["type"] == kind).collect()
}

/// Waits until the daemon exports exactly `count` events of one type, and returns them.
async fn wait_for_events(daemon: &Daemon, kind: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} {kind} events"), || async {
        let events = exported_events(daemon, kind).await;
        if events.len() == count { Ok(events) } else { Err(format!("there are {}", events.len())) }
    })
    .await
}

/// The command with which the manual creates this Redis user.
fn documented_acl(user: &str) -> String {
    let manual = std::fs::read_to_string(repository().join("docs/bullmq.md")).unwrap();
    manual.lines().find(|line| line.starts_with(&format!("ACL SETUSER {user} "))).unwrap().into()
}
