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
use crate::net;
use crate::sources::{Inventory, Reach};

/// Slack accepts one message a second.
const SLACK_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    urls: BrokerUrls,
    #[command(flatten)]
    receivers: ReceiverArgs,
    /// Also send a test alert to each receiver, and then resolve it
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
    let client = net::client_for(receiver.url()).build()?;
    let fired_at = Time::now();
    for state in [AlertState::Firing, AlertState::Resolved] {
        let alert = Alert {
            at: Time::now(),
            state,
            queue: Some("dlqd-test".into()),
            summary: "This is a test. Nothing is wrong.".into(),
            link: Some(format!("{}/", config.http.base_url())),
            ..Alert::bare(Rule::Spike, Severity::Info, "dlqd check".into(), fired_at)
        };
        let data = AlertData { alert, reminder: false, owner: None, runbook: None, admit: None };
        let notification = Notification::new(name.clone(), String::new(), Message::Alert(Box::new(data)));
        alerts::send(&client, receiver, &[notification], Time::now()).await?;
        if receiver.kind == ReceiverKind::Slack && state == AlertState::Firing {
            tokio::time::sleep(SLACK_PAUSE).await;
        }
    }
    Ok("accepted the test alert".into())
}
