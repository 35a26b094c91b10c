//! `dlqd demo`: the real daemon on a simulated shop that has a bad deploy.

mod past;
mod producers;
mod shop;
mod source;
mod world;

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
use crate::daemon::{self, Daemon, StopSignals};
use crate::engine::{Engine, EngineHandle, Pushed, Stopped};
use crate::model::spelling::percent;
use crate::model::{Deploy, Fact, Globs, Time};
use crate::sources::SourceConfig;
use producers::obey_throttles;
use shop::{BUG, CHARGE, JOB_TYPES};
use source::Simulated;

const SOURCE: &str = "shop";
const BAD_VERSION: &str = "2.4.0";
const GOOD_VERSION: &str = "2.3.9";

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the page, the API and /metrics
    #[arg(long, env = "DLQD_LISTEN", default_value = "127.0.0.1:7857", value_name = "ADDR")]
    listen: SocketAddr,
}

/// Of `settings`, only `[http]` is used, so that a demo can be opened to others and never touches a real source or receiver.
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

    let (engine, world) = past::live(&config).await?;
    let broker = Simulated(Arc::new(Mutex::new(world)));
    let page = config.http.base_url();
    let source = broker.clone();
    let daemon = Daemon::start(engine, config, listener, Arc::new(move |_, _| Ok(Arc::new(source.clone())))).await?;
    say("DEMO", &format!("dlqd is watching a simulated shop, with a week of history. Open {page}/"));
    tokio::select! {
        () = stop.wait() => {}
        _ = async { tokio::join!(play(&daemon.engine, &broker, &page), obey_throttles(&daemon.engine, &broker)) } => {}
    }
    daemon.stop().await;
    Ok(())
}

async fn play(engine: &EngineHandle, broker: &Simulated, page: &str) -> Result<(), Stopped> {
    let job = &JOB_TYPES[CHARGE];
    let release = async |version: &'static str| {
        engine.call(move |engine| engine.push(vec![deploy(job.queue, version)], None)).await
    };
    let is_calm = |engine: &mut Engine| {
        engine.outbox().firing().next().is_none() && engine.throttles().leases(engine.now()).is_empty()
    };

    sleep(Duration::from_secs(3)).await;
    say("DEPLOY", &format!("{} {BAD_VERSION} goes out", job.queue));
    release(BAD_VERSION).await?;
    sleep(Duration::from_secs(1)).await;
    broker.world().trouble = Some((CHARGE, &BUG, 1.0));

    sleep(Duration::from_secs(14)).await;
    say("DEPLOY", &format!("{} is rolled back to {GOOD_VERSION}", job.queue));
    release(GOOD_VERSION).await?;
    broker.world().trouble = None;
    broker.world().retry_one();
    while !engine.call(is_calm).await? {
        sleep(Duration::from_millis(250)).await;
    }
    sleep(Duration::from_millis(500)).await;
    say(
        "DEMO",
        &format!("Recovered. The dead letters of the bad deploy wait for a staged replay: open their cause at {page}/"),
    );
    say("DEMO", "The demo goes on serving until Ctrl-C.");
    Ok(())
}

/// Each of the shop's services has the queue of its own name.
fn deploy(service: &str, version: &str) -> Pushed {
    let deploy = Deploy { service: service.into(), version: version.into(), queues: Globs::new([service]), url: None };
    Pushed { at: None, fact: Fact::Deploy(deploy) }
}

/// The terminal is the demo's webhook receiver.
async fn print_webhook(Json(call): Json<Value>) {
    let kind = call["type"].as_str().unwrap_or_default();
    let data = call["data"].clone();
    if let Ok(alert) = serde_json::from_value::<crate::model::Alert>(data.clone()) {
        say(&kind.trim_start_matches("alert.").to_uppercase(), &alert.headline());
        alert.cause_title.iter().chain([&alert.summary]).for_each(|detail| say("", detail));
    } else if let Ok(lease) = serde_json::from_value::<crate::throttle::Lease>(data)
        && kind != "throttle.renewed"
    {
        let job_type = lease.job_type.as_deref().unwrap_or("every job type");
        say("THROTTLE", &format!("{job_type} at {}: {}", percent(lease.admit), lease.reason));
    }
}

fn say(label: &str, text: &str) {
    let clock = if label.is_empty() { String::new() } else { Time::now().to_string()[11..19].to_owned() };
    _ = writeln!(std::io::stdout(), "{clock:<8}  {label:<8}  {text}");
}
