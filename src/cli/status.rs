//! `dlqd status`: prints a running daemon's problems, alerts and throttles, and then its queues and job types.
//!
//! `dlqd scan` prints some of the same figures, with the public functions at the end of this file.

use std::collections::BTreeMap;
use std::io;

use super::client::DaemonClient;
use super::output::{UNKNOWN_FIGURE, observed_count, or_dash, print_json, print_line, print_table};
use crate::engine::{AlertView, Health, SourceView, Status};
use crate::measures::{JobTypeView, Quantiles, QueueView, TimeToDlq, with_distinct_names};
use crate::model::spelling::{counted, percent, precise_seconds, seconds};
use crate::model::{Inflow, OTHER, PUSH, SourceStatus, Time};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print JSON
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
    print_summary(&status)?;
    print_line("")?;
    if status.queues.is_empty() {
        return Ok(print_line("No dead letter queue has been found yet.")?);
    }
    print_queues(&status.queues)?;
    print_line("")?;
    print_job_types(&status.queues)?;
    Ok(print_what_dlqd_sees(&status.queues)?)
}

/// Prints what needs attention, one line for each thing, after a label in capitals.
fn print_summary(status: &Status) -> io::Result<()> {
    for source in &status.sources {
        print_source_problems(source, &status.queues)?;
    }
    print_own_problems(&status.health)?;
    for view in &status.alerts {
        print_alert(view, status.at)?;
    }
    for lease in &status.throttles {
        let job_type = lease.job_type.as_deref().unwrap_or("every job type");
        print_labelled(
            "THROTTLE",
            format!("{job_type} in {} at {}: {}", lease.queue, percent(lease.admit), lease.reason),
        )?;
    }
    if !status.alerts.is_empty() {
        Ok(())
    } else if status.sources.iter().all(|source| source.sight == SourceStatus::Up) {
        print_line("No alert is firing.")
    } else {
        print_line("No alert is firing, but dlqd raises none for failures on a source that it cannot see.")
    }
}

fn print_labelled(label: &str, text: impl AsRef<str>) -> io::Result<()> {
    print_line(format!("{label:10}{}", text.as_ref()))
}

fn print_source_problems(source: &SourceView, queues: &[QueueView]) -> io::Result<()> {
    let name = &source.name;
    if source.sight != SourceStatus::Up {
        match &source.error {
            Some(error) => print_labelled("DOWN", format!("{name}: {error}"))?,
            None => print_labelled("STARTING", &**name)?,
        }
    }
    if *name == PUSH {
        return Ok(());
    }
    let losses = source.findings.iter().flatten().filter(|finding| !finding.advice_only).count() as u64;
    if losses > 0 {
        print_labelled(
            "AUDIT",
            format!("{name}: {} can lose dead letters; see dlqd audit", counted(losses, "setting")),
        )?;
    }
    let is_unaudited = |queue: &&QueueView| queue.source == *name && !queue.audited && !queue.gone;
    let unaudited = queues.iter().filter(is_unaudited).count() as u64;
    if unaudited > 0 {
        print_labelled(
            "AUDIT",
            format!("{name}: no current audit of {}; see dlqd audit", counted(unaudited, "queue")),
        )?;
    }
    Ok(())
}

fn print_own_problems(health: &Health) -> io::Result<()> {
    for receiver in &health.receivers {
        if let Some(error) = &receiver.error {
            print_labelled("RECEIVER", format!("{}: {error}; {} waiting", receiver.name, receiver.waiting))?;
        }
    }
    if let Some(error) = &health.ledger_error {
        print_labelled("LEDGER", format!("cannot be written: {error}"))?;
    }
    if let Some(error) = &health.config_error {
        print_labelled("CONFIG", format!("not reloaded: {error}"))?;
    }
    Ok(())
}

fn print_alert(view: &AlertView, now: Time) -> io::Result<()> {
    let alert = &view.alert;
    let silenced = if view.silenced { ", silenced" } else { "" };
    print_labelled("FIRING", format!("{} (for {}{silenced})", alert.headline(), (now - alert.fired_at).rounded()))?;
    if let (Some(id), Some(title)) = (&alert.cause, &alert.cause_title) {
        print_labelled("", format!("{title} [{id}]"))?;
    }
    print_labelled("", &alert.summary)
}

fn print_queues(queues: &[QueueView]) -> io::Result<()> {
    let row = |queue: &QueueView| {
        [
            queue.queue.to_string(),
            queue.source.to_string(),
            depth(queue),
            oldest(queue),
            inflow(queue, queue.last_hour, queue.last_hour_complete),
            inflow(queue, queue.dead_letters, queue.observed),
            or_dash(queue.repeat_cause_ratio, percent),
            observed_count(queue.missed_events, queue.observed),
        ]
    };
    let header = ["QUEUE", "SOURCE", "DEPTH", "OLDEST", "LAST HOUR", "TOTAL", "REPEAT CAUSES", "MISSED"];
    print_table(header, queues.iter().map(row))
}

fn print_job_types(queues: &[QueueView]) -> io::Result<()> {
    let row = |name: &str, queue: &QueueView, job: &JobTypeView| {
        let with_outcome = job.replays.succeeded + job.replays.failed;
        [
            job.job_type.to_string(),
            name.to_owned(),
            inflow(queue, job.last_hour, job.last_hour_complete),
            inflow(queue, job.dead_letters, queue.observed),
            job.backlog.to_string(),
            time_to_dlq(&job.time_to_dlq),
            or_dash(job.replays.success_rate, |rate| format!("{} of {with_outcome}", percent(rate))),
        ]
    };
    let rows = with_distinct_names(queues)
        .flat_map(|(name, queue)| queue.job_types.iter().map(move |job| row(&name, queue, job)));
    print_table(
        ["JOB TYPE", "QUEUE", "LAST HOUR", "TOTAL", "BACKLOG", "TIME TO DLQ (P50, P95)", "REPLAY SUCCESS"],
        rows,
    )?;
    if queues.iter().flat_map(|queue| &queue.job_types).any(|job| job.job_type == OTHER) {
        print_line(format!("The job type \"{OTHER}\" adds up the job types that are too many to keep apart."))?;
    }
    Ok(())
}

/// A count of a queue's dead letters, marked if it is only a lower bound.
fn inflow(queue: &QueueView, count: u64, is_complete: bool) -> String {
    match queue.inflow {
        Inflow::Elsewhere => "elsewhere".into(),
        Inflow::LowerBound if is_complete => format!("≥{count}"),
        Inflow::LowerBound | Inflow::Exact => observed_count(count, is_complete),
    }
}

/// Prints what dlqd can see in each queue, and how it could see more. Queues that are alike share a paragraph.
pub fn print_what_dlqd_sees(queues: &[QueueView]) -> io::Result<()> {
    let mut names_by_text = BTreeMap::<_, Vec<String>>::new();
    for (name, queue) in with_distinct_names(queues) {
        if queue.observed
            && let Some(sees) = &queue.sees
        {
            names_by_text.entry((sees, &queue.advice)).or_default().push(name);
        }
    }
    for ((sees, advice), names) in names_by_text {
        let is_every_queue = names.len() == queues.len() && names.len() > 1;
        let place = if is_every_queue { "every queue".into() } else { names.join(", ") };
        print_line("")?;
        print_line(format!("In {place}, dlqd sees {sees}"))?;
        if let Some(advice) = advice {
            print_line(format!("  {advice}"))?;
        }
    }
    Ok(())
}

pub fn depth(queue: &QueueView) -> String {
    match queue.depth {
        Some(depth) => estimate(depth.to_string(), queue.depth_estimated),
        None if queue.gone => "deleted".into(),
        None => UNKNOWN_FIGURE.into(),
    }
}

/// The age of the oldest dead letter in a queue.
pub fn oldest(queue: &QueueView) -> String {
    match queue.oldest_age_seconds {
        Some(age) => estimate(seconds(age), queue.oldest_estimated),
        None if queue.depth == Some(0) || queue.gone => "-".into(),
        None => UNKNOWN_FIGURE.into(),
    }
}

/// The median and the 95th percentile: from the first failure if that is known, and otherwise from the enqueue.
pub fn time_to_dlq(time: &TimeToDlq) -> String {
    let describe = |quantiles: &Quantiles| {
        let show = |length| estimate(precise_seconds(length), quantiles.estimated);
        format!("{}, {}", show(quantiles.p50_seconds), show(quantiles.p95_seconds))
    };
    match (&time.since_first_failure, &time.since_enqueue) {
        (Some(quantiles), _) => describe(quantiles),
        (None, Some(quantiles)) => format!("{} since enqueue", describe(quantiles)),
        (None, None) => UNKNOWN_FIGURE.into(),
    }
}

fn estimate(figure: String, is_estimated: bool) -> String {
    if is_estimated { format!("~{figure}") } else { figure }
}
