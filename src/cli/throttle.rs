//! `dlqd throttle`.

use std::io;

use super::client::{DaemonClient, segment};
use super::output::{or_dash, print_json, print_line, print_table};
use crate::http::throttles::{ClearThrottle, NewThrottle, ThrottleHistory, ThrottleList, ThrottleOverview};
use crate::model::{Name, Span, Time};
use crate::throttle::{Change, Lease, Scope, Throttle};

#[derive(clap::Args)]
pub struct ThrottleArgs {
    #[command(subcommand)]
    command: Option<ThrottleSubcommand>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Subcommand)]
enum ThrottleSubcommand {
    /// List the throttles in force, with report-only ones and exemptions (the default)
    List,
    /// Throttle some jobs for a time, in place of any automatic throttle of the same jobs
    Set {
        #[command(flatten)]
        jobs: Jobs,
        /// The share to let through, as 0.25 or 25%. 0 pauses, and 1 exempts from automatic throttles
        #[arg(long, value_parser = share, value_name = "SHARE")]
        admit: f64,
        /// How long it lasts
        #[arg(long = "for", default_value = "30m")]
        duration: Span,
    },
    /// End the throttles or exemptions that match
    Clear {
        #[command(flatten)]
        jobs: Jobs,
        /// How long an automatic throttle stays off
        #[arg(long = "for", default_value = "30m")]
        duration: Span,
    },
    /// Show each change with its reason, the latest last
    History {
        queue: Option<String>,
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
}

#[derive(clap::Args)]
struct Jobs {
    /// The queue that producers write to
    queue: Name,
    /// [default: all]
    #[arg(long)]
    job_type: Option<Name>,
    /// The event version [default: all]
    #[arg(long)]
    version: Option<Name>,
    /// Needed only when several sources have such a queue
    #[arg(long)]
    source: Option<Name>,
    /// For the record, and for producers
    #[arg(long, default_value = "")]
    reason: String,
}

pub async fn run(ThrottleArgs { command, json, server }: ThrottleArgs) -> anyhow::Result<()> {
    match command.unwrap_or(ThrottleSubcommand::List) {
        ThrottleSubcommand::List => {
            let found: ThrottleOverview = server.get("/v1/throttles/all").await?;
            if json { print_json(&found) } else { print_overview(&found) }?;
        }
        ThrottleSubcommand::Set { jobs: Jobs { queue, job_type, version, source, reason }, admit, duration } => {
            let new = NewThrottle { source, queue, job_type, version, admit, duration, reason };
            let set: Throttle = server.post("/v1/throttles", &new).await?;
            let state = if admit < 1.0 { format!("throttled to {}", percent(admit)) } else { "exempt".into() };
            let line = format!("For {duration}, {} are {state}.", describe(&set.lease.scope()));
            if json { print_json(&set) } else { print_line(line) }?;
        }
        ThrottleSubcommand::Clear { jobs: Jobs { queue, job_type, version, source, reason }, duration } => {
            let which = ClearThrottle { source, queue, job_type, version, hold_off: Some(duration), reason };
            let ended: ThrottleList = server.post("/v1/throttles/clear", &which).await?;
            let print = |ended: &Throttle| {
                let kind = if ended.lease.admit < 1.0 { "throttle" } else { "exemption" };
                let more = if ended.by.is_none() { format!(" It stays off for {duration}.") } else { String::new() };
                print_line(format!("Ended the {kind} of {}.{more}", describe(&ended.lease.scope())))
            };
            if json { print_json(&ended) } else { ended.throttles.iter().try_for_each(print) }?;
        }
        ThrottleSubcommand::History { queue, limit } => {
            let queue = queue.iter().map(|queue| format!("&queue={}", segment(queue))).collect::<String>();
            let found: ThrottleHistory = server.get(&format!("/v1/throttles/history?limit={limit}{queue}")).await?;
            if json { print_json(&found) } else { print_history(&found.changes) }?;
        }
    }
    Ok(())
}

/// Prints the table of throttles, and under it what each one did.
fn print_overview(overview: &ThrottleOverview) -> io::Result<()> {
    print_throttles(&overview.throttles)?;
    let mut lines = Vec::new();
    for throttle in &overview.throttles {
        let Some(effect) = &throttle.effect else { continue };
        let jobs = effect.describe_jobs().unwrap_or_default();
        lines.push(format!("{}: {} {jobs}", describe(&throttle.lease.scope()), effect.describe_producers()));
    }
    for ended in &overview.ended {
        let ago = (Time::now() - ended.ended_at).rounded();
        let jobs = ended.effect.describe_jobs().unwrap_or_default();
        lines.push(format!("{}: The throttle ended {ago} ago. {jobs}", describe(&ended.scope)));
    }
    if overview.connected_producers > 0 {
        lines.push(format!("Producers connected to dlqd: {}.", overview.connected_producers));
    }
    if !lines.is_empty() {
        print_line("")?;
    }
    lines.iter().try_for_each(|line| print_line(line.trim_end()))
}

fn print_throttles(throttles: &[Throttle]) -> io::Result<()> {
    if throttles.is_empty() {
        return print_line("No throttle is in force.");
    }
    let row = |throttle: &Throttle| {
        let [source, queue, job_type, version, admit, reason] = cells(&throttle.lease, throttle.report_only);
        let age = (Time::now() - throttle.since).rounded();
        let left = or_dash(throttle.until, |until| (until - Time::now()).rounded());
        [source, queue, job_type, version, admit, age, left, reason]
    };
    let header = ["SOURCE", "QUEUE", "JOB TYPE", "VERSION", "ADMIT", "AGE", "ENDS IN", "REASON"];
    print_table(header, throttles.iter().map(row))
}

fn print_history(changes: &[Change]) -> io::Result<()> {
    if changes.is_empty() {
        return print_line("No throttle is on record.");
    }
    let row = |change: &Change| {
        let [source, queue, job_type, version, admit, reason] = cells(&change.lease, change.report_only);
        let transition = format!("{:?}", change.transition).to_lowercase();
        [change.at.to_string(), transition, source, queue, job_type, version, admit, reason]
    };
    let header = ["AT", "CHANGE", "SOURCE", "QUEUE", "JOB TYPE", "VERSION", "ADMIT", "REASON"];
    print_table(header, changes.iter().rev().map(row))
}

fn cells(lease: &Lease, report_only: bool) -> [String; 6] {
    let or_all = |name: &Option<Name>| name.as_deref().unwrap_or("*").to_owned();
    let admit = percent(lease.admit) + if report_only { " (report only)" } else { "" };
    let source = lease.source.to_string();
    let queue = lease.queue.to_string();
    [source, queue, or_all(&lease.job_type), or_all(&lease.version), admit, lease.reason.clone()]
}

/// Names some jobs, as in "charge jobs of version 2 in billing".
fn describe(scope: &Scope) -> String {
    let version = scope.version.as_ref().map(|version| format!(" of version {version}")).unwrap_or_default();
    format!("{} jobs{version} in {}", scope.job_type.as_deref().unwrap_or("all"), scope.queue)
}

/// A share of 0.1% must not read as a pause.
fn percent(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse().ok().map(|number: f64| number / whole).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("give a share from 0 to 1, or from 0% to 100%")
}
