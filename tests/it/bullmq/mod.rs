//! The BullMQ source, against real Redis servers and real workers.

mod access;
mod audit;
mod faults;
mod harness;
mod replay;
mod retention;
mod rig;
mod servers;
mod watch;

use serde_json::Value;

pub use harness::{App, Redis, VERSIONS};
pub use rig::BullRig;

use crate::support::{Daemon, eventually, repository};

crate::contract::suite!(BullRig, duplicates_per_crash = 0);

/// Returns once the source is up. `more` goes on from its table in the config.
async fn watch(redis: &Redis, more: &str) -> Daemon {
    watch_url(&redis.url(), more).await
}

async fn watch_url(url: &str, more: &str) -> Daemon {
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = '{url}'\n{more}")).await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 1.0).await;
    daemon
}

const REPLAY_USER: &str = "replay = { allow = true, username = 'dlqd-replay', password = 'PASSWORD' }";

/// Watches and replays as the two users in the manual.
async fn replaying(redis: &Redis, more: &str) -> Daemon {
    redis.call::<()>(&documented_acl("dlqd"));
    redis.call::<()>(&documented_acl("dlqd-replay"));
    watch_url(&format!("redis://dlqd:PASSWORD@127.0.0.1:{}", redis.port), &format!("{REPLAY_USER}\n{more}")).await
}

/// Runs a replay to its end, and gives the run.
async fn replay(daemon: &Daemon, queue: &str, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", queue, "--yes", "--json"], more].concat()).await.ok().json()
}

async fn wait_for_depth(daemon: &Daemon, queue: &str, depth: u32) {
    daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth.into()).await;
}

/// Waits until each job type's inflow is what the application's workers saw, and there is no other.
async fn assert_inflow_is_true(daemon: &Daemon, app: &App, queue: &str) {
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

/// The exported events of one type, once there are exactly `count`. Zero takes whatever there is.
async fn exported(daemon: &Daemon, kind: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} {kind} events"), || async {
        let history = daemon.text("/v1/export").await;
        let events = history.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let events: Vec<_> = events.filter(|event| event["type"] == kind).collect();
        if count == 0 || events.len() == count { Ok(events) } else { Err(format!("there are {}", events.len())) }
    })
    .await
}

/// The very command that the manual gives for this user.
fn documented_acl(user: &str) -> String {
    let manual = std::fs::read_to_string(repository().join("docs/bullmq.md")).unwrap();
    manual.lines().find(|line| line.starts_with(&format!("ACL SETUSER {user} "))).unwrap().into()
}
