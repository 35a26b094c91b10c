//! Tests of the web page, over plain HTTP and in a real browser. This file holds what they share.

mod access;
mod browser;
mod forms;
mod letters;
mod oidc;
mod pages;
mod unknowns;

use reqwest::redirect::Policy;
use serde_json::{Value, json};

pub use browser::play;

use crate::support::{Daemon, PATIENCE, eventually};

/// A config in which every dead letter raises an alert at once.
const ALL_CRITICAL: &str = "[detect.rules.all]\nqueue = \"*\"\ncritical = true\n";
const ADMIN: &str = "admin-token-for-the-page";
const READ: &str = "read-token-for-the-page";
const PRODUCER: &str = "producer-token-for-the-page";

/// A config with one token of each scope.
fn tokens() -> String {
    let table = |(scope, token)| format!("[http.tokens.{scope}]\ntoken = \"{token}\"\nscope = \"{scope}\"\n");
    [("admin", ADMIN), ("read", READ), ("producer", PRODUCER)].map(table).concat()
}

/// A client that follows no redirect, so that a test sees where each leads.
fn client() -> reqwest::Client {
    dlqd::testing::client_for("http://127.0.0.1").redirect(Policy::none()).timeout(PATIENCE).build().unwrap()
}

/// A request that sends `form` to `path`, as a browser does.
fn post_form(daemon: &Daemon, path: &str, form: &str) -> reqwest::RequestBuilder {
    let request = client().post(format!("{}{path}", daemon.url)).body(form.to_owned());
    request.header("content-type", "application/x-www-form-urlencoded")
}

/// The text between the first `start` in a page and the next `end`.
#[track_caller]
fn between<'a>(page: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = page.split_once(start).unwrap_or_else(|| panic!("no {start} in {page}"));
    rest.split_once(end).unwrap().0
}

/// The path that the button "Stack trace" on an alert's card leads to.
fn stack_trace_link(page: &str) -> String {
    between(page, "<a class=\"button primary\" href=\".", "#samples").replace("&amp;", "&")
}

/// The id of the busiest cause.
async fn busiest_cause(daemon: &Daemon) -> String {
    daemon.get("/v1/causes").await["causes"][0]["cause"].as_str().unwrap().into()
}

/// Waits until exactly `count` alerts are firing, and returns them.
async fn wait_for_alerts(daemon: &Daemon, count: usize) -> Vec<Value> {
    eventually(&format!("{count} alerts"), || async {
        let alerts = daemon.get("/v1/alerts").await["alerts"].as_array().unwrap().clone();
        if alerts.len() == count { Ok(alerts) } else { Err(format!("there are {}", alerts.len())) }
    })
    .await
}

/// An event for one dead letter in `queue`.
fn death(queue: &str) -> Value {
    json!({"type": "dead_letter", "queue": queue, "job_type": "charge", "error": "TypeError: price is undefined"})
}
