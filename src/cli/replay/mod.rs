//! `dlqd replay`: asks a running daemon for a plan, approves it, and follows the run.

mod print;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::client::{DaemonClient, segment};
use super::output::{print_json, print_line};
use super::selection::SelectionArgs;
use crate::http::{Approval, ReplayList};
use crate::replay::{Action, Request, RunResult, RunState, RunView};

/// How often the progress bar is brought up to date. Each time is one request to the daemon.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The exit code of a run whose result is `unconfirmed`. A failed run gives 1, and an error in the command gives 2.
const EXIT_UNCONFIRMED: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 if the run succeeded, 3 if it is unconfirmed, and 1 if it failed or stopped.")]
pub struct ReplayArgs {
    #[command(subcommand)]
    command: Option<ReplaySubcommand>,
    #[command(flatten)]
    plan: PlanArgs,
    /// Approve the plan without asking
    #[arg(long, short)]
    yes: bool,
    /// Accept that this other Kafka consumer group gets the records again
    #[arg(long, global = true, value_name = "GROUP")]
    accept_group: Vec<String>,
    /// Return once the run has started, and do not follow it
    #[arg(long, global = true)]
    detach: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Args)]
struct PlanArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Take no more than this many
    #[arg(long)]
    limit: Option<u64>,
    /// Also take parked dead letters, which dlqd has already replayed replay.max_replays times
    #[arg(long)]
    include_parked: bool,
    /// Send them to this queue or topic, in place of the one that they came from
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
    /// Stop sending until the run is resumed
    Pause { id: String },
    /// Continue a paused or halted run. After failures it starts with a new sample
    Resume { id: String },
    /// End a replay. What was not sent stays in the queue
    Cancel { id: String },
}

pub async fn run(args: ReplayArgs) -> anyhow::Result<ExitCode> {
    let request = args.plan.request();
    let has_selection = request != Request::default();
    match &args.command {
        Some(_) if has_selection => {
            bail!("options such as --queue and --since make a new plan, so they cannot be used with a subcommand")
        }
        None if has_selection || args.yes => args.plan_and_run(&request).await,
        None | Some(ReplaySubcommand::List) => args.list().await,
        Some(ReplaySubcommand::Show { id }) => args.show(id).await,
        Some(ReplaySubcommand::Watch { id }) => args.follow_to_end(args.fetch(id).await?).await,
        Some(ReplaySubcommand::Approve { id }) => args.follow_to_end(args.steer(id, "approve").await?).await,
        Some(ReplaySubcommand::Resume { id }) => args.follow_to_end(args.steer(id, "resume").await?).await,
        Some(ReplaySubcommand::Pause { id }) => args.stop(id, "pause").await,
        Some(ReplaySubcommand::Cancel { id }) => args.stop(id, "cancel").await,
    }
}

impl PlanArgs {
    fn request(&self) -> Request {
        Request {
            action: if self.dismiss { Action::Dismiss } else { Action::Replay },
            selection: self.selection.selection(),
            limit: self.limit,
            target: self.target.clone(),
            include_parked: self.include_parked,
        }
    }
}

impl ReplayArgs {
    /// Makes a plan and shows it. If it is approved here, follows the run.
    async fn plan_and_run(&self, request: &Request) -> anyhow::Result<ExitCode> {
        let view = self.follow(self.server.post("/v1/replays", request).await?).await?;
        let is_planned = view.state == RunState::Planned;
        // With --json there is one document only: the run if it goes ahead, and otherwise the plan.
        if !self.json {
            print::plan(&view)?;
        } else if !(self.yes && is_planned) {
            print_json(&view)?;
        }
        if !is_planned {
            bail!("{}", view.reason.as_deref().unwrap_or("the plan was cancelled"));
        }
        if self.yes || (!self.json && io::stdin().is_terminal() && ask_for_approval()?) {
            return self.follow_to_end(self.steer(&view.id, "approve").await?).await;
        }
        if !self.json {
            let needs_acceptance = view.plan.as_ref().is_some_and(|plan| !plan.other_consumers.is_empty());
            let option = if needs_acceptance { " --accept-group GROUP" } else { "" };
            print_line(format!("Nothing has moved. To go ahead: dlqd replay approve {}{option}", view.id))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn list(&self) -> anyhow::Result<ExitCode> {
        let list: ReplayList = self.server.get("/v1/replays").await?;
        if self.json {
            print_json(&list)?;
        } else {
            print::list(&list.replays)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn show(&self, id: &str) -> anyhow::Result<ExitCode> {
        let view = self.fetch(id).await?;
        if !self.json {
            print::plan(&view)?;
        }
        self.print_run(&view)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Pauses or cancels a run.
    async fn stop(&self, id: &str, command: &str) -> anyhow::Result<ExitCode> {
        self.print_run(&self.steer(id, command).await?)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Follows the run unless `--detach` was given, prints it, and turns its state into the exit code.
    async fn follow_to_end(&self, view: RunView) -> anyhow::Result<ExitCode> {
        let view = if self.detach { view } else { self.follow(view).await? };
        self.print_run(&view)?;
        Ok(match view.result {
            Some(RunResult::Succeeded) => ExitCode::SUCCESS,
            Some(RunResult::Unconfirmed) => ExitCode::from(EXIT_UNCONFIRMED),
            None if matches!(view.state, RunState::Planning | RunState::Planned | RunState::Running) => {
                ExitCode::SUCCESS
            }
            _ => ExitCode::FAILURE,
        })
    }

    /// Shows a progress bar for as long as the replay is being planned or run.
    async fn follow(&self, mut view: RunView) -> anyhow::Result<RunView> {
        let template =
            if view.state == RunState::Planning { "{spinner} reading the broker" } else { "{bar:30} {wide_msg}" };
        let bar = ProgressBar::new(view.planned())
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear);
        while matches!(view.state, RunState::Planning | RunState::Running) {
            bar.set_message(print::progress_message(&view));
            bar.set_position(view.settled());
            tokio::time::sleep(POLL_INTERVAL).await;
            view = self.fetch(&view.id).await?;
        }
        Ok(view)
    }

    fn print_run(&self, view: &RunView) -> io::Result<()> {
        if self.json { print_json(view) } else { print::record(view) }
    }

    async fn fetch(&self, id: &str) -> anyhow::Result<RunView> {
        self.server.get(&format!("/v1/replays/{}", segment(id))).await
    }

    async fn steer(&self, id: &str, command: &str) -> anyhow::Result<RunView> {
        let approval = Approval { accept_groups: self.accept_group.clone() };
        self.server.post(&format!("/v1/replays/{}/{command}", segment(id)), &approval).await
    }
}

fn ask_for_approval() -> io::Result<bool> {
    eprint!("Approve? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
