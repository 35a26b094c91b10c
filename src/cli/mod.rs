//! The command line: it parses the arguments, starts logging and the async runtime, and runs one command.
//!
//! Each command has a file of its own. The doc comments on arguments are the text of `--help`.

mod audit;
mod backtest;
mod brokers;
mod causes;
mod check;
mod classify;
mod client;
mod deploy;
mod digest;
mod generate;
mod incidents;
mod letters;
mod output;
mod replay;
mod scan;
mod selection;
mod silence;
mod status;
mod throttle;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::Overrides;
use crate::intake::MaskedStderr;
use crate::model::printable;
use crate::{daemon, demo, net};

/// The most threads for async tasks. More would only cost memory, since the engine and heavy parsing have their own.
const MAX_WORKERS: usize = 4;

/// Watches dead letter queues: what broke, why, and which deploy did it
#[derive(Parser)]
#[command(name = "dlqd", version)]
pub struct Cli {
    /// The TOML config file
    #[arg(long, short, global = true, env = "DLQD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Show what dlqd does, on a simulated shop with a bad deploy. It needs no broker
    Demo(demo::Args),
    /// Run the daemon, which watches the brokers, sends alerts and serves the page
    Run(RunArgs),
    /// Show what is in a broker's dead letter queues now. It needs no daemon
    Scan(scan::ScanArgs),
    /// Find the broker settings that can lose dead letters. Exits with 1 if there are any
    Audit(audit::AuditArgs),
    /// Validate the config, and try to connect to each source
    Check(check::CheckArgs),
    /// Remove the durable taps that dlqd created on RabbitMQ
    Cleanup(brokers::BrokerUrls),
    /// Show a running daemon's queues, alerts and throttles
    Status(status::StatusArgs),
    /// List the incidents, show one, acknowledge one or add a note
    Incidents(incidents::IncidentsArgs),
    /// List the causes, show one, or mark one as resolved
    Causes(causes::CausesArgs),
    /// Find single dead letters, show one, or count who was affected
    Letters(letters::LettersArgs),
    /// Tell a running daemon about a deploy, so that an alert can name it
    Deploy(deploy::DeployArgs),
    /// List, add and end silences
    Silence(silence::SilenceArgs),
    /// List, set and clear throttles
    Throttle(throttle::ThrottleArgs),
    /// Send dead letters back in stages: plan a replay, approve it and follow it
    Replay(replay::ReplayArgs),
    /// Show the daily digest: new causes, slow leaks, and dead letters that wait
    Digest(digest::DigestArgs),
    /// Print the events that a running daemon has stored, in the form that backtest reads
    Export(client::DaemonClient),
    /// Exit with 0 if the daemon is ready
    Health(client::DaemonClient),
    /// Show the alerts that a file of past events would have raised
    Backtest(backtest::BacktestArgs),
    /// Show the cause, nature and masked error of each dead letter in a file
    Classify(classify::ClassifyArgs),
    /// Print shell completions, the config's JSON schema or the OpenAPI document
    #[command(subcommand)]
    Generate(generate::Document),
}

#[derive(clap::Args)]
struct RunArgs {
    #[command(flatten)]
    urls: brokers::BrokerUrls,
    #[command(flatten)]
    receivers: ReceiverArgs,
    /// Where to serve the page, the API and /metrics [default: 127.0.0.1:7857]
    #[arg(long, env = "DLQD_LISTEN", value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The folder for the ledger [default: dlqd-data]
    #[arg(long, env = "DLQD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
struct ReceiverArgs {
    /// Send alerts to this Slack incoming webhook
    #[arg(long, env = "DLQD_SLACK", hide_env_values = true, value_name = "URL")]
    slack: Option<String>,
    /// Send alerts to this webhook, signed with DLQD_WEBHOOK_SECRET if that is set
    #[arg(long, env = "DLQD_WEBHOOK", hide_env_values = true, value_name = "URL")]
    webhook: Option<String>,
}

impl ReceiverArgs {
    /// Adds these receivers to `overrides`.
    fn add_to(self, overrides: Overrides) -> Overrides {
        let webhook_secret = std::env::var("DLQD_WEBHOOK_SECRET").ok();
        Overrides { slack: self.slack, webhook: self.webhook, webhook_secret, ..overrides }
    }
}

/// Runs the program. It exits with 2 on an error. Commands use 1 for a bad result, such as an audit finding.
pub fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    match run(command, Overrides { file: config, ..Overrides::default() }) {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dlqd: {}", printable(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}

/// Whether the reader of the output went away, as `head` does. That is no failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut io_errors = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    io_errors.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Runs a command. Those that use the network get an async runtime.
fn run(command: CliCommand, overrides: Overrides) -> anyhow::Result<ExitCode> {
    match command {
        CliCommand::Backtest(args) => backtest::run(&args, &overrides.load()?)?,
        CliCommand::Classify(args) => classify::run(&args, &overrides.load()?)?,
        CliCommand::Generate(document) => generate::run(&document)?,
        command => return run_on_runtime(command, overrides),
    }
    Ok(ExitCode::SUCCESS)
}

fn run_on_runtime(command: CliCommand, overrides: Overrides) -> anyhow::Result<ExitCode> {
    net::install_tls();
    start_logging(match command {
        CliCommand::Run(_) => Level::INFO,
        CliCommand::Demo(_) => Level::ERROR,
        _ => Level::WARN,
    });
    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MAX_WORKERS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let result = runtime.block_on(run_async(command, overrides));
    // A blocking call to a broker that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn run_async(command: CliCommand, overrides: Overrides) -> anyhow::Result<ExitCode> {
    match command {
        CliCommand::Audit(args) => return audit::run(args, overrides).await,
        CliCommand::Check(args) => return check::run(args, overrides).await,
        CliCommand::Replay(args) => return replay::run(args).await,
        CliCommand::Demo(args) => demo::run(args, overrides.load()?).await?,
        CliCommand::Run(RunArgs { urls, receivers, listen, data_dir }) => {
            daemon::run(receivers.add_to(Overrides { urls: urls.urls, listen, data_dir, ..overrides })).await?;
        }
        CliCommand::Scan(args) => scan::run(args, overrides).await?,
        CliCommand::Cleanup(urls) => brokers::cleanup(urls, overrides).await?,
        CliCommand::Status(args) => status::run(args).await?,
        CliCommand::Incidents(args) => incidents::run(args).await?,
        CliCommand::Causes(args) => causes::run(args).await?,
        CliCommand::Letters(args) => letters::run(args).await?,
        CliCommand::Deploy(args) => deploy::run(args).await?,
        CliCommand::Silence(args) => silence::run(args).await?,
        CliCommand::Throttle(args) => throttle::run(args).await?,
        CliCommand::Digest(args) => digest::run(args).await?,
        CliCommand::Export(server) => server.copy_to_stdout("/v1/export").await?,
        CliCommand::Health(server) => server.copy_to_stdout("/readyz").await?,
        CliCommand::Backtest(_) | CliCommand::Classify(_) | CliCommand::Generate(_) => {
            unreachable!("they need no runtime")
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Logs to standard error. Only dlqd's own lines are logged, because a library's may hold a URL or a payload.
fn start_logging(default: Level) {
    let level = std::env::var("DLQD_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(default);
    // A log on a full disk is no reason to stop.
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(MaskedStderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("dlqd", level)).init();
}
