//! `dlqd status`.

use std::io;

use super::client::DaemonClient;
use super::output::{or_dash, percent, print_json, print_line, print_table, seconds};
use crate::engine::Status;
use crate::measures::{QueueView, TimeToDlq};
use crate::model::{Inflow, SourceStatus};

#[derive(clap::Args)]
pub struct StatusArgs {
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

pub async fn run(args: StatusArgs) -> anyhow::Result<()> {
    let status: Status = args.server.get("/v1/status").await?;
    if args.json {
        return Ok(print_json(&status)?);
    }
    print_troubles(&status)?;
    if status.queues.is_empty() {
        return Ok(print_line("No dead letter queue has been found yet.")?);
    }
    let inflow = |queue: &QueueView, count: u64| match queue.inflow {
        Inflow::Exact => count.to_string(),
        Inflow::LowerBound => format!("≥{count}"),
        Inflow::Elsewhere => "-".into(),
    };
    print_table(
        ["QUEUE", "SOURCE", "DEPTH", "OLDEST", "LAST HOUR", "TOTAL", "REPEAT CAUSES", "MISSED"],
        status.queues.iter().map(|queue| {
            [
                queue.queue.to_string(),
                queue.source.to_string(),
                depth(queue),
                oldest(queue),
                inflow(queue, queue.last_hour),
                inflow(queue, queue.dead_letters),
                or_dash(queue.repeat_cause_ratio, percent),
                queue.missed_events.to_string(),
            ]
        }),
    )?;
    print_line("")?;
    print_table(
        ["JOB TYPE", "QUEUE", "LAST HOUR", "TOTAL", "BACKLOG", "TIME TO DLQ (P50, P95)", "REPLAY SUCCESS"],
        status.queues.iter().flat_map(|queue| queue.job_types.iter().map(move |job| (queue, job))).map(
            |(queue, job)| {
                let replays = job.replays.succeeded + job.replays.failed;
                [
                    job.job_type.to_string(),
                    queue.queue.to_string(),
                    inflow(queue, job.last_hour),
                    inflow(queue, job.dead_letters),
                    job.backlog.to_string(),
                    time_to_dlq(&job.time_to_dlq),
                    or_dash(job.replays.success_rate, |rate| format!("{} of {replays}", percent(rate))),
                ]
            },
        ),
    )?;
    Ok(print_sight(&status.queues)?)
}

fn print_troubles(status: &Status) -> io::Result<()> {
    let mut lines = Vec::new();
    for source in &status.sources {
        let losses = source.findings.iter().flatten().filter(|finding| !finding.advice_only).count();
        lines.extend((losses > 0).then(|| {
            format!("AUDIT     {}: settings that can lose dead letters: {losses}; see dlqd audit", source.name)
        }));
        lines.extend(match (source.sight, &source.error) {
            (SourceStatus::Up, _) => None,
            (_, Some(error)) => Some(format!("DOWN      {}: {error}", source.name)),
            (_, None) => Some(format!("STARTING  {}", source.name)),
        });
    }
    for receiver in &status.health.receivers {
        lines.extend(
            receiver
                .error
                .iter()
                .map(|error| format!("RECEIVER  {}: {error}; {} waiting", receiver.name, receiver.waiting)),
        );
    }
    lines.extend(status.health.ledger_error.iter().map(|error| format!("LEDGER    cannot be written: {error}")));
    lines.extend(status.health.config_error.iter().map(|error| format!("CONFIG    not reloaded: {error}")));
    for view in &status.alerts {
        let alert = &view.alert;
        let silenced = if view.silenced { ", silenced" } else { "" };
        lines.push(format!(
            "FIRING    {} (for {}{silenced})",
            alert.headline(),
            (status.at - alert.fired_at).rounded()
        ));
        let cause = alert.cause.as_ref().zip(alert.cause_title.as_ref()).map(|(id, title)| format!("{title} [{id}]"));
        lines.extend(cause.iter().chain([&alert.summary]).map(|detail| format!("          {detail}")));
    }
    for lease in &status.throttles {
        let job_type = lease.job_type.as_deref().unwrap_or("every job type");
        lines.push(format!("THROTTLE  {job_type} in {} at {}: {}", lease.queue, percent(lease.admit), lease.reason));
    }
    if status.alerts.is_empty() {
        lines.push("No alert is firing.".into());
    }
    lines.iter().map(String::as_str).chain([""]).try_for_each(print_line)
}

/// What dlqd sees of each queue, with queues that are alike on one line.
pub fn print_sight(queues: &[QueueView]) -> io::Result<()> {
    let mut alike = std::collections::BTreeMap::<_, Vec<&str>>::new();
    for queue in queues {
        if let Some(sees) = &queue.sees {
            alike.entry((sees, &queue.advice)).or_default().push(&queue.queue);
        }
    }
    for ((sees, advice), names) in alike {
        let names =
            if names.len() == queues.len() && names.len() > 1 { "every queue".into() } else { names.join(", ") };
        print_line("")?;
        print_line(format!("In {names}, dlqd sees {sees}"))?;
        advice.iter().try_for_each(|advice| print_line(format!("  {advice}")))?;
    }
    Ok(())
}

pub fn depth(queue: &QueueView) -> String {
    or_dash(queue.depth, |depth| format!("{}{depth}", if queue.depth_estimated { "~" } else { "" }))
}

pub fn oldest(queue: &QueueView) -> String {
    or_dash(queue.oldest_age_seconds, |age| {
        format!("{}{}", if queue.oldest_estimated { "~" } else { "" }, seconds(age))
    })
}

pub fn time_to_dlq(time: &TimeToDlq) -> String {
    let known = time
        .since_first_failure
        .as_ref()
        .map(|it| (it, ""))
        .or(time.since_enqueue.as_ref().map(|it| (it, " since enqueue")));
    or_dash(known, |(quantiles, since)| {
        format!("{}, {}{since}", seconds(quantiles.p50_seconds), seconds(quantiles.p95_seconds))
    })
}
