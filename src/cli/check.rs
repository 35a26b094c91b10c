//! `dlqd check`: validates the config, tries each source, and can send a test alert to each receiver.

use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::ReceiverArgs;
use super::brokers::{BrokerUrls, NamedSource, open_sources};
use super::output::{print_json, print_line};
use crate::alerts::{self, AlertData, Message, Notification, ReceiverConfig, ReceiverKind};
use crate::config::{Config, Overrides};
use crate::intake::DeadLetter;
use crate::model::{Alert, AlertState, Name, QueueState, Rule, Severity, Time};
use crate::sources::{Inventory, Reach};

/// Slack accepts one message a second.
const SLACK_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    urls: BrokerUrls,
    #[command(flatten)]
    receivers: ReceiverArgs,
    /// Also send a test alert to each receiver. It resolves by itself
    #[arg(long)]
    send_test_alert: bool,
    /// Only validate the config, and connect to nothing
    #[arg(long, conflicts_with = "send_test_alert")]
    offline: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One line of the command's output.
#[derive(Serialize)]
struct CheckResult {
    /// What was checked, such as `source main`.
    checked: String,
    ok: bool,
    /// What was found, or the error.
    detail: String,
}

impl CheckResult {
    fn new(checked: String, result: anyhow::Result<String>) -> Self {
        Self { checked, ok: result.is_ok(), detail: result.unwrap_or_else(|error| error.to_string()) }
    }
}

/// Exits with 1 if any check failed.
pub async fn run(args: CheckArgs, overrides: Overrides) -> anyhow::Result<ExitCode> {
    let config = args.receivers.add_to(Overrides { urls: args.urls.urls, ..overrides }).load()?;
    // Opening a source validates its settings, so it is done offline too.
    let sources = open_sources(&config)?;
    let mut results = vec![CheckResult::new("config".into(), Ok("valid".into()))];
    if !args.offline {
        for source in &sources {
            results.push(CheckResult::new(format!("source {}", source.name), try_source(source).await));
        }
    }
    if args.send_test_alert {
        // A throttle webhook is not tested, because a made-up throttle could slow real producers.
        for (name, receiver) in config.receivers.iter().filter(|(_, it)| it.kind != ReceiverKind::ThrottleWebhook) {
            results.push(CheckResult::new(format!("receiver {name}"), send_test_alert(name, receiver, &config).await));
        }
    }

    if args.json {
        print_json(&json!({ "checks": results }))?;
    } else {
        for CheckResult { checked, ok, detail } in &results {
            print_line(format!("{:8}{checked}: {detail}", if *ok { "ok" } else { "FAILED" }))?;
        }
    }
    Ok(if results.iter().all(|result| result.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Counts the queues that a scan reports.
struct QueueCount(usize);

impl Inventory for QueueCount {
    fn queue(&mut self, _: QueueState) {
        self.0 += 1;
    }

    fn dead_letter(&mut self, _: &DeadLetter<'_>) {}
}

async fn try_source(NamedSource { source, .. }: &NamedSource) -> anyhow::Result<String> {
    let mut queues = QueueCount(0);
    source.scan(Reach::Queues, &mut queues).await?;
    Ok(format!("{}, dead letter queues: {}", source.broker(), queues.0))
}

async fn send_test_alert(name: &Name, receiver: &ReceiverConfig, config: &Config) -> anyhow::Result<String> {
    let client = receiver.client()?;
    let mut alert = Alert {
        queue: Some("dlqd-test".into()),
        summary: "This is a test. Nothing is wrong.".into(),
        link: Some(format!("{}/", config.http.base_url())),
        ..Alert::bare(Rule::Spike, Severity::Info, "dlqd check".into(), Time::now())
    };
    alert.assign_id();
    // Each test has a key of its own, so that no receiver takes it for a duplicate of the last one.
    let incident_key = Some(format!("dlqd-test-{}", alert.id));
    let send = async |alert: Alert| {
        let data = AlertData { incident_key: incident_key.clone(), ..AlertData::new(alert) };
        let notification = Notification::new(name.clone(), String::new(), Message::Alert(Box::new(data)));
        alerts::send(&client, receiver, &[notification], Time::now()).await
    };
    send(alert.clone()).await?;
    match receiver.kind {
        // Alertmanager waits before it notifies anyone, and drops an alert that has resolved by then.
        ReceiverKind::Alertmanager => return Ok("accepted the test alert, which ends in 4 minutes".into()),
        ReceiverKind::Slack => tokio::time::sleep(SLACK_PAUSE).await,
        _ => {}
    }
    send(Alert { at: Time::now(), state: AlertState::Resolved, ..alert }).await?;
    Ok("accepted the test alert".into())
}
