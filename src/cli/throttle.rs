//! `dlqd throttle`: lists, sets and clears the throttles of a running daemon, and shows their history.

use std::io;

use super::client::{DaemonClient, segment};
use super::output::{or_dash, print_json, print_line, print_table};
use crate::http::throttles::{ClearThrottle, NewThrottle, ThrottleHistory, ThrottleList, ThrottleOverview};
use crate::model::{Name, Span, Time};
use crate::throttle::{Change, Lease, Throttle, ThrottleScope};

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
    /// List the throttles and exemptions, with the jobs that each throttle held back (the default)
    List,
    /// Throttle some jobs for a time, in place of any automatic throttle of the same jobs
    Set {
        #[command(flatten)]
        jobs: ThrottleScopeArgs,
        /// The share to let through, as 0.25 or 25%. 0 pauses, and 1 exempts from automatic throttles
        #[arg(long, value_parser = parse_share, value_name = "SHARE")]
        admit: f64,
        /// How long it lasts
        #[arg(long = "for", default_value = "30m")]
        duration: Span,
    },
    /// End the throttles or exemptions that match
    Clear {
        #[command(flatten)]
        jobs: ThrottleScopeArgs,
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

// The options that say which jobs a throttle is for. A doc comment here would replace the subcommands' own help.
#[derive(clap::Args)]
struct ThrottleScopeArgs {
    /// The queue that producers write to
    queue: Name,
    /// The job type [default: all]
    #[arg(long)]
    job_type: Option<Name>,
    /// The event version [default: all]
    #[arg(long)]
    version: Option<Name>,
    /// Needed only when several sources have such a queue
    #[arg(long)]
    source: Option<Name>,
    /// Why. It is recorded, and producers are told
    #[arg(long, default_value = "")]
    reason: String,
}

pub async fn run(ThrottleArgs { command, json, server }: ThrottleArgs) -> anyhow::Result<()> {
    match command.unwrap_or(ThrottleSubcommand::List) {
        ThrottleSubcommand::List => {
            let overview: ThrottleOverview = server.get("/v1/throttles/all").await?;
            if json { print_json(&overview) } else { print_overview(&overview) }?;
        }
        ThrottleSubcommand::Set { jobs, admit, duration } => {
            let ThrottleScopeArgs { queue, job_type, version, source, reason } = jobs;
            let request = NewThrottle { source, queue, job_type, version, admit, duration, reason };
            let throttle: Throttle = server.post("/v1/throttles", &request).await?;
            if json { print_json(&throttle) } else { print_set(&throttle.lease, duration) }?;
        }
        ThrottleSubcommand::Clear { jobs, duration } => {
            let ThrottleScopeArgs { queue, job_type, version, source, reason } = jobs;
            let request = ClearThrottle { source, queue, job_type, version, hold_off: Some(duration), reason };
            let ended: ThrottleList = server.post("/v1/throttles/clear", &request).await?;
            if json { print_json(&ended) } else { print_cleared(&ended.throttles, duration) }?;
        }
        ThrottleSubcommand::History { queue, limit } => {
            let queue_filter = queue.map(|queue| format!("&queue={}", segment(&queue))).unwrap_or_default();
            let history: ThrottleHistory =
                server.get(&format!("/v1/throttles/history?limit={limit}{queue_filter}")).await?;
            if json { print_json(&history) } else { print_history(&history.changes) }?;
        }
    }
    Ok(())
}

fn print_set(lease: &Lease, duration: Span) -> io::Result<()> {
    let state =
        if lease.admit < 1.0 { format!("throttled to {}", exact_percent(lease.admit)) } else { "exempt".into() };
    print_line(format!("For {duration}, {} are {state}.", describe(&lease.scope())))
}

fn print_cleared(ended: &[Throttle], hold_off: Span) -> io::Result<()> {
    for throttle in ended {
        let kind = if throttle.lease.admit < 1.0 { "throttle" } else { "exemption" };
        let is_automatic = throttle.by.is_none();
        let note = if is_automatic { format!(" It stays off for {hold_off}.") } else { String::new() };
        print_line(format!("Ended the {kind} of {}.{note}", describe(&throttle.lease.scope())))?;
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

/// The cells that both tables have: source, queue, job type, version, share and reason.
fn cells(lease: &Lease, report_only: bool) -> [String; 6] {
    let or_all = |name: &Option<Name>| name.as_deref().unwrap_or("*").to_owned();
    let admit = exact_percent(lease.admit) + if report_only { " (report only)" } else { "" };
    let source = lease.source.to_string();
    let queue = lease.queue.to_string();
    [source, queue, or_all(&lease.job_type), or_all(&lease.version), admit, lease.reason.clone()]
}

/// Names some jobs, as in "charge jobs of version 2 in billing".
fn describe(scope: &ThrottleScope) -> String {
    let version = scope.version.as_ref().map(|version| format!(" of version {version}")).unwrap_or_default();
    format!("{} jobs{version} in {}", scope.job_type.as_deref().unwrap_or("all"), scope.queue)
}

/// A percentage with its decimals, so that a share of 0.1% does not read as a pause.
fn exact_percent(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

/// Reads a share that is written as "0.25" or as "25%".
fn parse_share(text: &str) -> Result<f64, &'static str> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    match share {
        Ok(share) if (0.0..=1.0).contains(&share) => Ok(share),
        _ => Err("give a share from 0 to 1, or from 0% to 100%"),
    }
}
