//! Backpressure from outside: the routes, the command, and the clients with real producers and brokers.

mod api;
mod clients;
mod producers;

use serde_json::Value;

use crate::support::{Daemon, eventually};

/// Waits until producers are told of exactly `count` leases.
async fn leases(daemon: &Daemon, count: usize) -> Vec<Value> {
    eventually(&format!("{count} leases"), || async {
        let leases = daemon.get("/v1/throttles").await["throttles"].as_array().unwrap().clone();
        if leases.len() == count { Ok(leases) } else { Err(format!("{leases:?}")) }
    })
    .await
}

/// Runs `dlqd throttle` with words that are separated by spaces.
async fn throttle(daemon: &Daemon, words: &str) -> crate::support::Output {
    daemon.cli(&["throttle"].into_iter().chain(words.split_whitespace()).collect::<Vec<_>>()).await
}
