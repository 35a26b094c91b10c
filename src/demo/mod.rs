//! `dlqd demo`: runs the real daemon on a simulated shop, and plays a bad deploy and a database outage.

mod history;
mod producers;
mod shop;
mod simulation;
mod source;
mod story;
mod terminal;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::net::TcpListener;

use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::config::Config;
use crate::daemon::{self, RunningDaemon, StopSignals};
use crate::engine::Pushed;
use crate::model::{Deploy, Fact, Globs};
use crate::replay::ReplayPolicy;
use crate::sources::SourceConfig;
use producers::obey_throttles;
use shop::JOB_TYPES;
use source::SimulatedBroker;
use story::Story;
use terminal::narrate;

const SOURCE: &str = "shop";
/// The name of the shop's replay policy.
const POLICY: &str = "after-outage";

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
    let mut source = SourceConfig::from_url("demo://shop?replay=on");
    source.keep = serde_json::from_value(serde_json::json!({ "order": "/order", "customer": "/customer" }))?;
    source.show_payloads = true;
    config.sources.insert(SOURCE.into(), source);

    let terminal = TcpListener::bind("127.0.0.1:0").await?;
    let hook = format!("http://{}/", terminal.local_addr()?);
    for (name, kind) in [("oncall", ReceiverKind::Webhook), ("producers", ReceiverKind::ThrottleWebhook)] {
        config.receivers.insert(name.into(), ReceiverConfig::new(kind, &hook));
    }
    tokio::spawn(axum::serve(terminal, terminal::routes()).into_future());

    let (engine, simulation) = history::simulate(&config).await?;
    // The policies are added after the history, in which the shop's staff retry dead letters themselves.
    add_policies(&mut config);
    let broker = SimulatedBroker(Arc::new(Mutex::new(simulation)));
    let page = config.http.base_url();
    let source = broker.clone();
    let daemon =
        RunningDaemon::start(engine, config, listener, Arc::new(move |_, _| Ok(Arc::new(source.clone())))).await?;
    narrate("DEMO", &format!("dlqd is watching a simulated shop, with a week of history. Open {page}/"));
    let story = Story { engine: &daemon.engine, broker: &broker, page: &page };
    tokio::select! {
        () = stop.wait() => {}
        _ = async { tokio::join!(story.play(), obey_throttles(&daemon.engine, &broker)) } => {}
    }
    daemon.stop().await;
    Ok(())
}

/// Lets dlqd replay the job types that use the database by itself.
/// They are exempt from throttles, which the first act shows, and which would only make the second one longer.
fn add_policies(config: &mut Config) {
    let job_types = Globs::new(JOB_TYPES.iter().filter(|job| job.database_error.is_some()).map(|job| job.name));
    config.replay.policies.insert(POLICY.into(), ReplayPolicy::new(Globs::new(["*"]), job_types.clone()));
    let exemption = config.throttle.policies.entry("exempt".into()).or_default();
    exemption.job_type = job_types;
    exemption.admit = Some(1.0);
}

/// A deploy event. Each of the shop's services works on the queue that has its name.
fn deploy(service: &str, version: &str) -> Pushed {
    let deploy = Deploy { service: service.into(), version: version.into(), queues: Globs::new([service]), url: None };
    Pushed { at: None, fact: Fact::Deploy(deploy) }
}
