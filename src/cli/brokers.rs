//! The commands that go straight to a broker: `audit`, `check` and `cleanup`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::json;

use super::ReceiverArgs;
use super::output::{print_json, print_line};
use crate::alerts::{self, AlertData, Message, Notification, ReceiverConfig, ReceiverKind};
use crate::config::{Config, Overrides};
use crate::intake::DeadLetter;
use crate::model::{Alert, AlertState, Name, QueueState, Rule, Severity, Time};
use crate::net;
use crate::sources::{self, Inventory, Reach, Source};

#[derive(clap::Args)]
pub struct Urls {
    /// Brokers, such as redis://127.0.0.1, amqp://guest:guest@127.0.0.1 or kafka://127.0.0.1:9092
    #[arg(value_name = "URL")]
    pub urls: Vec<String>,
}

#[derive(clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    urls: Urls,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    urls: Urls,
    #[command(flatten)]
    receivers: ReceiverArgs,
    /// Also send a test alert to each receiver, and resolve it
    #[arg(long)]
    send_test_alert: bool,
    /// Only validate the config, and call nothing
    #[arg(long, conflicts_with = "send_test_alert")]
    offline: bool,
    #[arg(long)]
    json: bool,
}

type Opened = Vec<(Name, Arc<dyn Source>)>;

impl Urls {
    /// The brokers on the command line or, with none, those in the config.
    pub fn open(self, overrides: Overrides) -> anyhow::Result<(Config, Opened)> {
        let mut config = Overrides { urls: self.urls.clone(), ..overrides }.load()?;
        config
            .sources
            .retain(|_, source| self.urls.is_empty() || self.urls.iter().any(|url| url == source.url.expose()));
        ensure!(!config.sources.is_empty(), "give a broker's URL, or a config that has sources");
        let opened = open_all(&config)?;
        Ok((config, opened))
    }
}

fn open_all(config: &Config) -> anyhow::Result<Opened> {
    config.sources.iter().map(|(name, source)| Ok((name.clone(), sources::open(name, source)?))).collect()
}

pub async fn audit(args: AuditArgs, overrides: Overrides) -> anyhow::Result<ExitCode> {
    let mut found = Vec::new();
    for (name, source) in args.urls.open(overrides)?.1 {
        let findings = source.audit().await.with_context(|| format!("cannot audit {name}"))?;
        found.extend(findings.into_iter().map(|finding| (name.clone(), finding)));
    }
    found.sort_by_key(|(_, finding)| finding.advice_only);
    let losses = found.iter().filter(|(_, finding)| !finding.advice_only).count();
    if args.json {
        let with_source = |(source, finding): &(Name, _)| {
            let mut finding = json!(finding);
            finding["source"] = json!(source);
            finding
        };
        print_json(&json!({ "findings": found.iter().map(with_source).collect::<Vec<_>>() }))?;
    } else {
        for (source, finding) in &found {
            let level = if finding.advice_only { "ADVICE" } else { "LOSS" };
            print_line(format!("{level}  {} on {source} [{}]", finding.queue, finding.check))?;
            [format!("  {}", finding.problem), format!("  Fix: {}", finding.fix), String::new()]
                .iter()
                .try_for_each(print_line)?;
        }
        print_line(match losses {
            0 => "No setting that loses dead letters was found.".into(),
            1 => "1 setting can lose dead letters.".into(),
            _ => format!("{losses} settings can lose dead letters."),
        })?;
    }
    Ok(ExitCode::from(u8::from(losses > 0)))
}

pub async fn cleanup(urls: Urls, overrides: Overrides) -> anyhow::Result<()> {
    for (name, source) in urls.open(overrides)?.1 {
        let removed = source.cleanup().await.with_context(|| format!("cannot clean up {name}"))?;
        removed.iter().try_for_each(|thing| print_line(format!("Removed {thing}")))?;
        if removed.is_empty() {
            print_line(format!("Nothing of dlqd's was left on {name}."))?;
        }
    }
    Ok(())
}

struct QueueCount(usize);

impl Inventory for QueueCount {
    fn queue(&mut self, _: QueueState) {
        self.0 += 1;
    }

    fn dead_letter(&mut self, _: &DeadLetter<'_>) {}
}

pub async fn check(args: CheckArgs, overrides: Overrides) -> anyhow::Result<ExitCode> {
    let config = args.receivers.over(Overrides { urls: args.urls.urls, ..overrides }).load()?;
    let mut results = vec![("config".to_owned(), Ok("valid".to_owned()))];
    for (name, source) in open_all(&config)?.into_iter().filter(|_| !args.offline) {
        let mut queues = QueueCount(0);
        let scanned = source.scan(Reach::Queues, &mut queues).await.map_err(|error| error.to_string());
        results.push((
            format!("source {name}"),
            scanned.map(|()| format!("{}, dead letter queues: {}", source.broker(), queues.0)),
        ));
    }
    // A made-up throttle could slow real producers.
    let tested = |receiver: &ReceiverConfig| args.send_test_alert && receiver.kind != ReceiverKind::ThrottleWebhook;
    for (name, receiver) in config.receivers.iter().filter(|(_, receiver)| tested(receiver)) {
        let sent = send_test(name, receiver, &config).await.map_err(|error| error.to_string());
        results.push((format!("receiver {name}"), sent.map(|()| "took the test".into())));
    }
    if args.json {
        let row = |(what, result): &(String, Result<String, String>)| json!({ "checked": what, "ok": result.is_ok(), "detail": result.as_ref().unwrap_or_else(|error| error) });
        print_json(&json!({ "checks": results.iter().map(row).collect::<Vec<_>>() }))?;
    } else {
        for (what, result) in &results {
            print_line(
                result
                    .as_ref()
                    .map_or_else(|error| format!("FAILED  {what}: {error}"), |ok| format!("ok      {what}: {ok}")),
            )?;
        }
    }
    Ok(ExitCode::from(u8::from(results.iter().any(|(_, result)| result.is_err()))))
}

async fn send_test(name: &Name, receiver: &ReceiverConfig, config: &Config) -> anyhow::Result<()> {
    let client = net::client_for(receiver.url()).build()?;
    let now = Time::now();
    for state in [AlertState::Firing, AlertState::Resolved] {
        let alert = Alert {
            at: Time::now(),
            state,
            queue: Some("dlqd-test".into()),
            summary: "This is a test. Nothing is wrong.".into(),
            link: Some(format!("{}/", config.http.base_url())),
            ..Alert::bare(Rule::Spike, Severity::Info, "dlqd check".into(), now)
        };
        let data = AlertData { alert, reminder: false, owner: None, runbook: None, admit: None };
        let notification = Notification::new(name.clone(), String::new(), Message::Alert(Box::new(data)));
        alerts::send(&client, receiver, &[notification], Time::now()).await?;
        if (receiver.kind, state) == (ReceiverKind::Slack, AlertState::Firing) {
            // Slack takes one message a second.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }
    Ok(())
}
