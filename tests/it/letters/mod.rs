//! Tests of single dead letters: the list and its search, who was affected, and statuses that follow real brokers.

mod brokers;
mod pushed;
mod upgrade;

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Daemon, eventually};

/// The rows that a query selects, newest first.
pub async fn rows(daemon: &Daemon, query: &str) -> Vec<Value> {
    let page = daemon.get(&format!("/v1/letters?limit=1000&{query}")).await;
    page["letters"].as_array().unwrap().clone()
}

/// Waits until exactly so many rows have each status, and none has another.
pub async fn wait_for_statuses(daemon: &Daemon, expected: &[(&str, u64)]) {
    eventually(&format!("the statuses {expected:?}"), || async {
        let found = daemon.get("/v1/letters/breakdown").await["statuses"].take();
        let wanted = |status: &str| expected.iter().find(|(name, _)| *name == status).map_or(0, |(_, count)| *count);
        let is_exact = found.as_object().unwrap().iter().all(|(status, count)| *count == wanted(status));
        if is_exact { Ok(()) } else { Err(found.to_string()) }
    })
    .await;
}

/// Waits until the rows with the status `dead` are exactly the jobs or messages with these ids, each once.
pub async fn wait_for_dead(daemon: &Daemon, truth: impl IntoIterator<Item = String>) {
    let truth = BTreeSet::from_iter(truth);
    eventually(&format!("the dead to be {truth:?}"), || async {
        let mut ids = texts(&rows(daemon, "status=dead").await, "job_id");
        ids.sort();
        if ids.iter().eq(&truth) { Ok(()) } else { Err(format!("they are {ids:?}")) }
    })
    .await;
}

/// One text field of each object.
pub fn texts(objects: &[Value], field: &str) -> Vec<String> {
    objects.iter().map(|object| object[field].as_str().unwrap().to_owned()).collect()
}

/// Waits until the history of the latest death of a job has these kinds of entry.
pub async fn wait_for_history(daemon: &Daemon, job_id: &str, expected: &[&str]) {
    eventually(&format!("the history {expected:?}"), || async {
        let detail = daemon.cli(&["letters", "show", job_id, "--json"]).await.ok().json();
        let found = texts(detail["history"].as_array().unwrap(), "what");
        if found == expected { Ok(()) } else { Err(detail.to_string()) }
    })
    .await;
}
