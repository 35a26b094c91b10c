//! The web page, over plain HTTP and in a real browser.

mod access;
mod browser;
mod pages;

use reqwest::redirect::Policy;
use serde_json::{Value, json};

use crate::support::PATIENCE;

const ADMIN: &str = "admin-token-for-the-page";
const READ: &str = "read-token-for-the-page";
const PRODUCER: &str = "producer-token-for-the-page";

fn tokens() -> String {
    let table = |(scope, token)| format!("[http.tokens.{scope}]\ntoken = \"{token}\"\nscope = \"{scope}\"\n");
    [("admin", ADMIN), ("read", READ), ("producer", PRODUCER)].map(table).concat()
}

/// It follows no redirect, so that a test sees where each leads.
fn client() -> reqwest::Client {
    dlqd::net::client_for("http://127.0.0.1").redirect(Policy::none()).timeout(PATIENCE).build().unwrap()
}

fn death(queue: &str) -> Value {
    json!({"type": "dead_letter", "queue": queue, "job_type": "charge", "error": "TypeError: price is undefined"})
}
