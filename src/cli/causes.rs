//! `dlqd causes`.

use std::io;

use reqwest::Method;

use super::client::{DaemonClient, segment};
use super::output::{percent, print_json, print_line, print_table, shorten};
use crate::engine::CauseFilter;
use crate::http::{CauseDetail, Causes};
use crate::measures::CauseView;
use crate::model::{Name, NatureBasis, Time};

#[derive(clap::Args)]
pub struct CausesArgs {
    /// Show this cause, with samples
    cause: Option<String>,
    /// Mark the cause as fixed, so that its return is a regression
    #[arg(long, requires = "cause")]
    resolve: bool,
    #[arg(long)]
    source: Option<Name>,
    /// A name or a pattern
    #[arg(long)]
    queue: Option<String>,
    /// A name or a pattern
    #[arg(long)]
    job_type: Option<String>,
    /// How many to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

pub async fn run(args: CausesArgs) -> anyhow::Result<()> {
    let server = &args.server;
    let Some(id) = &args.cause else {
        let filter = CauseFilter {
            source: args.source,
            queue: args.queue,
            job_type: args.job_type,
            cause: None,
            limit: Some(args.limit),
        };
        let found: Causes = server.json(server.request(Method::GET, "/v1/causes")?.query(&filter)).await?;
        return Ok(match &found.causes[..] {
            _ if args.json => print_json(&found),
            [] => print_line("No dead letters."),
            causes => print_causes(causes),
        }?);
    };
    let path = format!("/v1/causes/{}", segment(id));
    if args.resolve {
        server.send(server.request(Method::POST, &format!("{path}/resolve"))?).await?;
    }
    let detail: CauseDetail = server.get(&path).await?;
    Ok(if args.json { print_json(&detail) } else { print_detail(&detail) }?)
}

pub fn print_causes(causes: &[CauseView]) -> io::Result<()> {
    let now = Time::now();
    let row = |cause: &CauseView| {
        let first = cause.places.first().map_or("", |place| &place.job_type);
        [
            cause.cause.to_string(),
            (cause.dead_letters + cause.backlog).to_string(),
            percent(cause.share),
            cause.last_hour.to_string(),
            format!("{} ago", (now - cause.last_seen).rounded()),
            cause.nature.as_str().into(),
            cause.nature_basis.map_or("-", NatureBasis::as_str).into(),
            cause.replays.success_rate.map_or("-".into(), percent),
            if cause.places.len() > 1 { format!("{first} +{}", cause.places.len() - 1) } else { first.into() },
            shorten(&cause.title, 110),
        ]
    };
    print_table(
        ["CAUSE", "COUNT", "SHARE", "LAST HOUR", "LAST SEEN", "NATURE", "BASIS", "REPLAY SUCCESS", "JOB TYPE", "TITLE"],
        causes.iter().map(row),
    )
}

fn print_detail(CauseDetail { cause, samples }: &CauseDetail) -> io::Result<()> {
    let places = cause
        .places
        .iter()
        .map(|place| format!("{} in {} ({})", place.job_type, place.queue, place.dead_letters + place.backlog));
    let returned = |at| if cause.last_seen > at { format!("{at}, but it has returned") } else { format!("{at}") };
    print_line(&cause.title)?;
    for (name, value) in [
        ("Nature", Some(cause.nature.as_str().into())),
        ("Based on", cause.nature_basis.map(|basis| basis.description().into())),
        ("Replays", cause.replay_summary()),
        ("Advice", Some(cause.retry_advice())),
        ("Function", cause.function.clone()),
        ("First seen", Some(cause.first_seen.to_string())),
        ("First version", cause.first_version.as_deref().map(Into::into)),
        ("Last seen", Some(cause.last_seen.to_string())),
        ("Resolved", cause.resolved_at.map(returned)),
        ("Where", Some(places.collect::<Vec<_>>().join(", "))),
    ] {
        value.iter().try_for_each(|value| print_line(format!("  {name:<14} {value}")))?;
    }
    for (index, sample) in samples.iter().enumerate() {
        let fields: String = sample.fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        print_line("")?;
        print_line(format!("{} {} {}{fields}", sample.at, sample.job_type, sample.id.as_deref().unwrap_or_default()))?;
        let text = sample.stack.as_ref().filter(|_| index == 0).unwrap_or(&sample.error);
        text.lines().try_for_each(|line| print_line(format!("  {line}")))?;
    }
    Ok(())
}
