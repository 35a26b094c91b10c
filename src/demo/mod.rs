//! `dlqd demo`: runs the real daemon on a simulated shop, and plays a bad deploy and its rollback.

mod history;
mod producers;
mod shop;
mod simulation;
mod source;

use std::io::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Json;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::config::Config;
use crate::daemon::{self, RunningDaemon, StopSignals};
use crate::engine::{Engine, EngineHandle, Pushed, Stopped};
use crate::model::spelling::percent;
use crate::model::{Deploy, Fact, Globs, Time};
use crate::sources::SourceConfig;
use producers::obey_throttles;
use shop::{BUG, CHARGE, JOB_TYPES};
use simulation::Breakage;
use source::SimulatedBroker;

const SOURCE: &str = "shop";
const BAD_VERSION: &str = "2.4.0";
const GOOD_VERSION: &str = "2.3.9";

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the page, the API and /metrics
    #[arg(long, env = "DLQD_LISTEN", default_value = "127.0.0.1:7857", value_name = "ADDR")]
    listen: SocketAddr,
}

/// Runs the demo until Ctrl-C. It uses only the `[http]` table of `settings`, so that the demo can be opened to
/// other people but never touches a real source or receiver.
pub async fn run(args: Args, settings: Config) -> anyhow::Result<()> {
    let stop = StopSignals::listen()?;
    let mut config = Config { http: settings.http, ..Config::default() };
    config.http.listen = args.listen;
    let listener = daemon::bind(&mut config).await?;
    let folder = tempfile::Builder::new().prefix("dlqd-demo-").tempdir()?;
    config.ledger.data_dir = folder.path().into();
    config.sources.insert(SOURCE.into(), SourceConfig::from_url("demo://shop?replay=on"));

    let terminal = TcpListener::bind("127.0.0.1:0").await?;
    let hook = format!("http://{}/", terminal.local_addr()?);
    for (name, kind) in [("oncall", ReceiverKind::Webhook), ("producers", ReceiverKind::ThrottleWebhook)] {
        config.receivers.insert(name.into(), ReceiverConfig::new(kind, &hook));
    }
    tokio::spawn(axum::serve(terminal, axum::Router::new().fallback(print_webhook)).into_future());

    let (engine, simulation) = history::simulate(&config).await?;
    let broker = SimulatedBroker(Arc::new(Mutex::new(simulation)));
    let page = config.http.base_url();
    let source = broker.clone();
    let daemon =
        RunningDaemon::start(engine, config, listener, Arc::new(move |_, _| Ok(Arc::new(source.clone())))).await?;
    narrate("DEMO", &format!("dlqd is watching a simulated shop, with a week of history. Open {page}/"));
    tokio::select! {
        () = stop.wait() => {}
        _ = async { tokio::join!(play(&daemon.engine, &broker, &page), obey_throttles(&daemon.engine, &broker)) } => {}
    }
    daemon.stop().await;
    Ok(())
}

/// Plays the story: a bad deploy, its rollback, and the recovery.
async fn play(engine: &EngineHandle, broker: &SimulatedBroker, page: &str) -> Result<(), Stopped> {
    let job = &JOB_TYPES[CHARGE];
    let release = async |version: &'static str| {
        engine.call(move |engine| engine.push(vec![deploy(job.queue, version)], None)).await
    };
    let has_recovered = |engine: &mut Engine| {
        engine.outbox().firing().next().is_none() && engine.throttles().leases(engine.now()).is_empty()
    };

    sleep(Duration::from_secs(3)).await;
    narrate("DEPLOY", &format!("{} {BAD_VERSION} goes out", job.queue));
    release(BAD_VERSION).await?;
    sleep(Duration::from_secs(1)).await;
    broker.simulation().breakage = Some(Breakage { job_type: CHARGE, error: &BUG, share: 1.0 });

    sleep(Duration::from_secs(14)).await;
    narrate("DEPLOY", &format!("{} is rolled back to {GOOD_VERSION}", job.queue));
    release(GOOD_VERSION).await?;
    broker.simulation().breakage = None;
    broker.simulation().retry_one();
    while !engine.call(has_recovered).await? {
        sleep(Duration::from_millis(250)).await;
    }
    sleep(Duration::from_millis(500)).await;
    narrate(
        "DEMO",
        &format!("Recovered. The dead letters of the bad deploy wait for a staged replay: open their cause at {page}/"),
    );
    narrate("DEMO", "The demo goes on serving until Ctrl-C.");
    Ok(())
}

/// A deploy event. Each of the shop's services works on the queue that has its name.
fn deploy(service: &str, version: &str) -> Pushed {
    let deploy = Deploy { service: service.into(), version: version.into(), queues: Globs::new([service]), url: None };
    Pushed { at: None, fact: Fact::Deploy(deploy) }
}

/// Prints a webhook call, so that the terminal acts as the demo's receiver of alerts.
async fn print_webhook(Json(call): Json<Value>) {
    let kind = call["type"].as_str().unwrap_or_default();
    let data = call["data"].clone();
    if let Ok(alert) = serde_json::from_value::<crate::model::Alert>(data.clone()) {
        narrate(&kind.trim_start_matches("alert.").to_uppercase(), &alert.headline());
        if let Some(title) = &alert.cause_title {
            narrate("", title);
        }
        narrate("", &alert.summary);
    } else if let Ok(lease) = serde_json::from_value::<crate::throttle::Lease>(data)
        && kind != "throttle.renewed"
    {
        let job_type = lease.job_type.as_deref().unwrap_or("every job type");
        narrate("THROTTLE", &format!("{job_type} at {}: {}", percent(lease.admit), lease.reason));
    }
}

/// Prints one line of the story. A line with no label continues the one before.
fn narrate(label: &str, text: &str) {
    let clock = if label.is_empty() { String::new() } else { Time::now().to_string()[11..19].to_owned() };
    _ = writeln!(std::io::stdout(), "{clock:<8}  {label:<8}  {text}");
}
