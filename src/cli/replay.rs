//! `dlqd replay`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::client::{DaemonClient, segment};
use super::deploy::moment;
use super::output::{plain, print_json, print_line, print_table, shorten};
use crate::http::{Approval, Replays};
use crate::model::{CauseId, Globs, Name, Time};
use crate::replay::{Action, Plan, Request, RunState, RunView};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(subcommand)]
    command: Option<ReplaySubcommand>,
    #[command(flatten)]
    selection: Selection,
    /// Approve the plan without asking
    #[arg(long, short)]
    yes: bool,
    /// Accept that this other Kafka consumer group gets the records again
    #[arg(long, global = true, value_name = "GROUP")]
    accept_group: Vec<String>,
    /// Return once the run has started, and do not follow it
    #[arg(long, global = true)]
    detach: bool,
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Args)]
struct Selection {
    /// The dead letter queue; not needed if the cause occurs in only one
    #[arg(long)]
    queue: Option<Name>,
    /// Needed only if several sources have the queue
    #[arg(long)]
    source: Option<Name>,
    /// A name or a pattern
    #[arg(long)]
    job_type: Vec<String>,
    /// An id from dlqd causes
    #[arg(long)]
    cause: Vec<CauseId>,
    /// Died since this time, or within this long, as in 2h
    #[arg(long, visible_alias = "newer-than", value_parser = moment)]
    since: Option<Time>,
    /// Died before this time, or more than this long ago
    #[arg(long, visible_alias = "older-than", value_parser = moment)]
    until: Option<Time>,
    /// Take no more than this many
    #[arg(long)]
    limit: Option<u64>,
    /// Send them to this queue or topic, and not where they came from
    #[arg(long)]
    target: Option<String>,
    /// Take them out of the queue for good, without running them
    #[arg(long, conflicts_with = "target")]
    dismiss: bool,
}

#[derive(clap::Subcommand)]
enum ReplaySubcommand {
    /// List the replays (the default when nothing is selected)
    List,
    /// Show a replay's plan, stages and record
    Show { id: String },
    /// Follow a running replay
    Watch { id: String },
    /// Approve a plan, and follow the run
    Approve { id: String },
    /// Stop sending, until resumed
    Pause { id: String },
    /// Go on with a paused or halted run. After failures it starts with a new sample
    Resume { id: String },
    /// End it. What was not sent stays in the queue
    Cancel { id: String },
}

pub async fn run(mut args: ReplayArgs) -> anyhow::Result<ExitCode> {
    let selects =
        args.selection.queue.is_some() || !args.selection.cause.is_empty() || !args.selection.job_type.is_empty();
    let mut view = match args.command.take() {
        None if selects || args.yes || args.selection.dismiss => match args.plan().await? {
            Some(view) => view,
            None => return Ok(ExitCode::SUCCESS),
        },
        None | Some(ReplaySubcommand::List) => return args.list().await,
        Some(ReplaySubcommand::Show { id }) => {
            let view = args.fetch(&id).await?;
            if args.json { print_json(&view) } else { print_plan(&view).and_then(|()| print_record(&view)) }?;
            return Ok(ExitCode::SUCCESS);
        }
        Some(ReplaySubcommand::Watch { id }) => args.fetch(&id).await?,
        Some(ReplaySubcommand::Approve { id }) => args.steer(&id, "approve").await?,
        Some(ReplaySubcommand::Pause { id }) => args.steer(&id, "pause").await?,
        Some(ReplaySubcommand::Resume { id }) => args.steer(&id, "resume").await?,
        Some(ReplaySubcommand::Cancel { id }) => args.steer(&id, "cancel").await?,
    };
    if !args.detach {
        view = args.follow(view).await?;
    }
    if args.json { print_json(&view) } else { print_record(&view) }?;
    Ok(ExitCode::from(u8::from(view.state == RunState::Halted)))
}

impl ReplayArgs {
    /// Shows the plan, and returns the run if it is approved here.
    async fn plan(&self) -> anyhow::Result<Option<RunView>> {
        let selection = &self.selection;
        let request = Request {
            action: if selection.dismiss { Action::Dismiss } else { Action::Replay },
            source: selection.source.clone(),
            queue: selection.queue.clone(),
            job_type: Globs::new(&selection.job_type),
            causes: selection.cause.clone(),
            since: selection.since,
            until: selection.until,
            limit: selection.limit,
            target: selection.target.clone(),
        };
        let view = self.follow(self.server.post("/v1/replays", &request).await?).await?;
        let is_planned = view.state == RunState::Planned;
        match self.json {
            true if self.yes && is_planned => {}
            true => print_json(&view)?,
            false => print_plan(&view)?,
        }
        if !is_planned {
            bail!("{}", view.reason.as_deref().unwrap_or("the plan was cancelled"));
        }
        if self.yes || (!self.json && io::stdin().is_terminal() && confirm()?) {
            return self.steer(&view.id, "approve").await.map(Some);
        }
        if !self.json {
            let groups = view.plan.iter().flat_map(|plan| &plan.other_groups).map(|_| " --accept-group GROUP").take(1);
            print_line(format!(
                "Nothing has moved. To go ahead: dlqd replay approve {}{}",
                view.id,
                groups.collect::<String>()
            ))?;
        }
        Ok(None)
    }

    async fn list(&self) -> anyhow::Result<ExitCode> {
        let found: Replays = self.server.get("/v1/replays").await?;
        let row = |view: &RunView| {
            let when = format!("{} ago", (Time::now() - view.changed_at()).rounded());
            let by = view.approved_by.clone();
            [
                view.id.clone(),
                view.queue.to_string(),
                view.state.as_str().into(),
                when,
                outcomes(view),
                by.unwrap_or_default(),
            ]
        };
        match &found.replays[..] {
            _ if self.json => print_json(&found),
            [] => print_line("No replay yet. Plan one with dlqd replay --cause ID, or --queue NAME."),
            replays => {
                print_table(["ID", "QUEUE", "STATE", "SINCE", "PROGRESS", "APPROVED BY"], replays.iter().map(row))
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }

    async fn fetch(&self, id: &str) -> anyhow::Result<RunView> {
        self.server.get(&format!("/v1/replays/{}", segment(id))).await
    }

    async fn steer(&self, id: &str, command: &str) -> anyhow::Result<RunView> {
        let approval = Approval { accept_groups: self.accept_group.clone() };
        self.server.post(&format!("/v1/replays/{}/{command}", segment(id)), &approval).await
    }

    /// Shows a progress bar for as long as the replay is being planned or run.
    async fn follow(&self, mut view: RunView) -> anyhow::Result<RunView> {
        let template =
            if view.state == RunState::Planning { "{spinner} reading the queue" } else { "{bar:30} {wide_msg}" };
        let bar = ProgressBar::new(view.planned())
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear);
        while matches!(view.state, RunState::Planning | RunState::Running) {
            let stage = view.stages.last().map(|stage| format!("{}: ", stage.name())).unwrap_or_default();
            let held = view.reason.iter().map(|reason| format!(" ({})", plain(reason))).collect::<String>();
            bar.set_message(format!("{stage}{}{held}", outcomes(&view)));
            bar.set_position(view.settled());
            tokio::time::sleep(POLL_INTERVAL).await;
            view = self.fetch(&view.id).await?;
        }
        Ok(view)
    }
}

fn confirm() -> io::Result<bool> {
    eprint!("Approve? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

fn outcomes(view: &RunView) -> String {
    let progress = &view.progress;
    let planned = view.planned();
    if view.request.action == Action::Dismiss {
        return format!("{} of {planned} dismissed", progress.sent);
    }
    let inferred = if view.plan.as_ref().is_some_and(|plan| plan.inferred) { " (inferred)" } else { "" };
    let unknown = if progress.unknown > 0 { format!(", {} unknown", progress.unknown) } else { String::new() };
    format!(
        "{} of {planned} sent, {} succeeded{inferred}, {} failed{unknown}",
        progress.sent, progress.succeeded, progress.failed
    )
}

fn print_counts(heading: &str, counts: &BTreeMap<String, u64>) -> io::Result<()> {
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let headings = std::iter::once(heading).chain(std::iter::repeat(""));
    headings.zip(rows).try_for_each(|(heading, (name, count))| {
        print_line(format!("  {heading:<10} {count:>7}  {}", shorten(name, 300)))
    })
}

fn print_plan(view: &RunView) -> io::Result<()> {
    let Some(Plan { count, targets, job_types, causes, skipped, unselected, inferred, other_groups, warnings }) =
        &view.plan
    else {
        return Ok(());
    };
    let verb = if view.request.action == Action::Dismiss { "dismiss" } else { "replay" };
    print_line(format!(
        "Plan {}: {verb} {count} dead letters of {} on {}; {unselected} others do not match",
        view.id, view.queue, view.source
    ))?;
    [("To", targets), ("Job types", job_types), ("Causes", causes), ("Skipped", skipped)]
        .into_iter()
        .try_for_each(|(heading, counts)| print_counts(heading, counts))?;
    print_line("")?;
    let inferred =
        inferred.then(|| "Success cannot be seen here. It is inferred when a message does not come back.".to_owned());
    let groups = (!other_groups.is_empty())
        .then(|| format!("These consumer groups would get the records again: {}.", other_groups.join(", ")));
    groups.iter().chain(&inferred).chain(warnings).try_for_each(|warning| print_line(format!("  ! {warning}")))?;
    print_line("")
}

fn print_record(view: &RunView) -> io::Result<()> {
    print_table(
        ["STAGE", "SIZE", "RATE", "SENT", "SUCCEEDED", "FAILED", "UNKNOWN"],
        view.stages.iter().map(|stage| {
            let [size, sent, succeeded, failed, unknown] =
                [stage.size, stage.sent, stage.succeeded, stage.failed, stage.unknown].map(|count| count.to_string());
            [stage.name().into(), size, format!("{}/s", stage.rate), sent, succeeded, failed, unknown]
        }),
    )?;
    print_counts("Skipped", &view.progress.skipped)?;
    for entry in &view.log {
        let by = entry.by.iter().map(|by| format!(" by {by}"));
        let reason = entry.reason.iter().map(|reason| format!(": {reason}"));
        print_line(format!("{}  {}{}", entry.at, entry.state.as_str(), by.chain(reason).collect::<String>()))?;
    }
    print_line(format!("Replay {} is {}: {}.", view.id, view.state.as_str(), outcomes(view)))?;
    if matches!(view.state, RunState::Halted | RunState::Paused) {
        print_line(format!("Go on with dlqd replay resume {0}, or end it with dlqd replay cancel {0}", view.id))?;
    } else if view.state == RunState::Completed && view.progress.failed > 0 {
        print_line("Those that failed are dead letters again: plan another replay for them.")?;
    }
    Ok(())
}
