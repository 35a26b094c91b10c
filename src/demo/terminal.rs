//! The demo's receiver of alerts: a webhook that prints what dlqd sends it, between the lines of the story.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::State;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::Value;

use crate::alerts::Notice;
use crate::model::spelling::percent;
use crate::model::{Alert, AlertState, Name, Time};
use crate::throttle::Lease;

/// The incidents of which the terminal has shown an alert in full, each with that alert's state.
type ShownIncidents = Arc<Mutex<BTreeSet<(Option<Name>, &'static str)>>>;

pub fn routes() -> Router {
    Router::new().fallback(print_call).with_state(ShownIncidents::default())
}

/// Prints one line of the story. A line with no label continues the one before.
pub fn narrate(label: &str, text: &str) {
    let clock = if label.is_empty() { String::new() } else { Time::now().to_string()[11..19].to_owned() };
    _ = writeln!(std::io::stdout(), "{clock:<8}  {label:<8}  {text}");
}

async fn print_call(State(shown): State<ShownIncidents>, Json(call): Json<Value>) {
    let data = &call["data"];
    if let Ok(alert) = <Alert as Deserialize>::deserialize(data) {
        let key = (alert.incident.clone(), alert.state.as_str());
        let is_first = shown.lock().unwrap_or_else(PoisonError::into_inner).insert(key);
        print_alert(&alert, is_first);
    } else if let Ok(notice) = Notice::deserialize(data) {
        narrate("POLICY", &notice.title);
    } else if let Ok(lease) = Lease::deserialize(data)
        && call["type"] != "throttle.renewed"
    {
        let job_type = lease.job_type.as_deref().unwrap_or("every job type");
        narrate("THROTTLE", &format!("{job_type} at {}: {}", percent(lease.admit), lease.reason));
    }
}

/// Prints an alert in full if it is the first of its incident in this state, and otherwise in one line.
fn print_alert(alert: &Alert, is_first: bool) {
    match (alert.state, is_first) {
        (AlertState::Firing, true) => narrate("PAGE", &alert.headline()),
        (AlertState::Firing, false) => {
            narrate("JOINS", &format!("{}. The same incident, so no page", alert.headline()))
        }
        (state, _) => narrate(&state.as_str().to_uppercase(), &alert.headline()),
    }
    if is_first {
        if let Some(title) = &alert.cause_title {
            narrate("", title);
        }
        narrate("", &alert.summary);
    }
}
