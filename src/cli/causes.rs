//! `dlqd causes`: lists a running daemon's causes, shows one with its samples, or marks one as resolved.

use std::io;

use reqwest::Method;

use super::client::{DaemonClient, segment};
use super::output::{observed_count, or_dash, print_json, print_line, print_table};
use crate::engine::{CauseFilter, SampleView};
use crate::http::{CauseDetail, Causes};
use crate::measures::CauseView;
use crate::model::spelling::{percent, shorten};
use crate::model::{Name, NatureBasis, Time};

/// The longest title in the table, in characters. A longer one would wrap in a wide terminal.
const MAX_TITLE_LENGTH: usize = 110;

#[derive(clap::Args)]
pub struct CausesArgs {
    /// The id of one cause, to show with its samples
    cause: Option<String>,
    /// Mark the cause as resolved. If it comes back, dlqd reports a regression
    #[arg(long, requires = "cause")]
    resolve: bool,
    /// List only the causes on this source
    #[arg(long)]
    source: Option<Name>,
    /// List only the causes in this queue. It may be a pattern, such as 'billing-*'
    #[arg(long)]
    queue: Option<String>,
    /// List only the causes of this job type. It may be a pattern
    #[arg(long)]
    job_type: Option<String>,
    /// How many causes to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

pub async fn run(args: CausesArgs) -> anyhow::Result<()> {
    match &args.cause {
        Some(id) => show(id, &args).await,
        None => list(args).await,
    }
}

async fn list(args: CausesArgs) -> anyhow::Result<()> {
    let CausesArgs { source, queue, job_type, limit, json, server, .. } = args;
    let filter = CauseFilter { source, queue, job_type, cause: None, limit: Some(limit) };
    let found: Causes = server.json(server.request(Method::GET, "/v1/causes")?.query(&filter)).await?;
    if json {
        return Ok(print_json(&found)?);
    }
    print_unobserved(&found.unobserved_sources)?;
    let is_filtered = filter.source.is_some() || filter.queue.is_some() || filter.job_type.is_some();
    if !found.causes.is_empty() {
        print_causes(&found.causes, limit)?;
    } else if is_filtered {
        print_line("dlqd has seen no dead letter that matches. dlqd status lists the queues and job types.")?;
    } else {
        print_line("dlqd has seen no dead letter.")?;
    }
    Ok(())
}

async fn show(id: &str, args: &CausesArgs) -> anyhow::Result<()> {
    let server = &args.server;
    let path = format!("/v1/causes/{}", segment(id));
    if args.resolve {
        server.send(server.request(Method::POST, &format!("{path}/resolve"))?).await?;
    }
    let detail: CauseDetail = server.get(&path).await?;
    if args.json {
        print_json(&detail)?;
    } else {
        print_detail(&detail)?;
    }
    Ok(())
}

/// Prints the table of causes. `limit` is how many were asked for.
pub fn print_causes(causes: &[CauseView], limit: usize) -> io::Result<()> {
    let now = Time::now();
    let row = |cause: &CauseView| {
        [
            cause.cause.to_string(),
            (cause.dead_letters + cause.backlog).to_string(),
            percent(cause.share),
            observed_count(cause.last_hour, cause.last_hour_complete),
            format!("{} ago", (now - cause.last_seen).rounded()),
            cause.nature.as_str().into(),
            cause.nature_basis.map_or("-", NatureBasis::as_str).into(),
            or_dash(cause.replays.success_rate, percent),
            main_job_type(cause),
            shorten(&cause.title, MAX_TITLE_LENGTH),
        ]
    };
    let header = [
        "CAUSE",
        "TOTAL",
        "SHARE OF TOTAL",
        "LAST HOUR",
        "LAST SEEN",
        "NATURE",
        "BASIS",
        "REPLAY SUCCESS",
        "JOB TYPE",
        "TITLE",
    ];
    print_table(header, causes.iter().map(row))?;
    if causes.len() == limit {
        print_line(format!("These are the busiest {limit}. There may be more: raise --limit to list them."))?;
    }
    Ok(())
}

/// The job type in which the cause is busiest, and the number of other places, such as `charge +2`.
fn main_job_type(cause: &CauseView) -> String {
    match &cause.places[..] {
        [] => String::new(),
        [only] => only.job_type.to_string(),
        [busiest, others @ ..] => format!("{} +{}", busiest.job_type, others.len()),
    }
}

fn print_unobserved(sources: &[Name]) -> io::Result<()> {
    for source in sources {
        print_line(format!(
            "WARNING  dlqd cannot see {source} now, so these figures may be too low. See dlqd status."
        ))?;
    }
    Ok(())
}

fn print_detail(detail: &CauseDetail) -> io::Result<()> {
    let cause = &detail.cause;
    let places: Vec<_> = cause
        .places
        .iter()
        .map(|place| format!("{} in {} ({})", place.job_type, place.queue, place.dead_letters + place.backlog))
        .collect();
    let facts = [
        ("Nature", Some(cause.nature.as_str().into())),
        ("Based on", cause.nature_basis.map(|basis| basis.description().into())),
        ("Replays", cause.replay_summary()),
        ("Advice", Some(cause.retry_advice())),
        ("Function", cause.function.clone()),
        ("First seen", Some(cause.first_seen.to_string())),
        ("First version", cause.first_version.as_deref().map(Into::into)),
        ("Last seen", Some(cause.last_seen.to_string())),
        ("Resolved", describe_resolution(detail)),
        ("Where", Some(places.join(", "))),
    ];
    print_unobserved(&detail.unobserved_sources)?;
    print_line(&cause.title)?;
    for (label, value) in facts {
        if let Some(value) = value {
            print_line(format!("  {label:<14} {value}"))?;
        }
    }
    for (index, sample) in detail.samples.iter().enumerate() {
        // The stacks of one cause are nearly the same, so only the newest is printed.
        let text = match &sample.stack {
            Some(stack) if index == 0 => stack,
            _ => &sample.error,
        };
        print_sample(sample, text)?;
    }
    Ok(())
}

/// When the cause was marked as resolved, and by whom. Returns `None` if it never was.
fn describe_resolution(detail: &CauseDetail) -> Option<String> {
    let resolved_at = detail.cause.resolved_at?;
    let by = detail.resolved_by.as_ref().map(|name| format!(" by {name}")).unwrap_or_default();
    let returned = if detail.cause.last_seen > resolved_at { ", but it has returned" } else { "" };
    Some(format!("{resolved_at}{by}{returned}"))
}

fn print_sample(sample: &SampleView, text: &str) -> io::Result<()> {
    let id = sample.id.as_deref().unwrap_or_default();
    let fields: String = sample.fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
    print_line("")?;
    print_line(format!("{} {} in {} {id}{fields}", sample.at, sample.job_type, sample.queue))?;
    for line in text.lines() {
        print_line(format!("  {line}"))?;
    }
    Ok(())
}
