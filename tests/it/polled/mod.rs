//! Tests of the sources on the polled driver, against real servers and real job libraries.
//!
//! `app` runs a library's worker. `sidekiq` and `tables` have the fixtures for the contract suite, and their own cases.

mod app;
mod postgres;
mod sidekiq;
mod tables;

use serde_json::Value;

use crate::support::{Daemon, repository};

/// Starts a daemon, and returns once its source is up. `more` is added to the source's table in the config.
async fn watch(url: &str, more: &str) -> Daemon {
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = '{url}'\n{more}")).await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 1.0).await;
    daemon
}

fn manual(page: &str) -> String {
    std::fs::read_to_string(repository().join("docs").join(page)).unwrap()
}

/// The item of a JSON array that has this value under `key`.
#[track_caller]
fn item_with<'a>(items: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = items.as_array().unwrap().iter().find(|item| item[key] == value);
    found.unwrap_or_else(|| panic!("no {key} {value} in {items}"))
}

/// The dead letters that the daemon exports now.
async fn exported_deaths(daemon: &Daemon) -> Value {
    let export = daemon.text("/v1/export").await;
    let events = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["type"] == "dead_letter").collect()
}
