//! `dlqd deploy`.

use serde_json::json;

use super::client::DaemonClient;
use super::output::{print_json, print_line};
use crate::http::PushReply;
use crate::model::{Span, Time};

#[derive(clap::Args)]
pub struct DeployArgs {
    service: String,
    /// A tag, a commit or a build number
    version: String,
    /// The queues that it can affect, as names or patterns [default: the service's queues in the config, or all]
    #[arg(long, alias = "queues", value_delimiter = ',')]
    queue: Vec<String>,
    /// When the rollout began: a time, or how long ago, as in 5m [default: now]
    #[arg(long, value_parser = moment)]
    at: Option<Time>,
    /// A link to the release or the pipeline
    #[arg(long)]
    url: Option<String>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

pub async fn run(args: DeployArgs) -> anyhow::Result<()> {
    let DeployArgs { service, version, queue, at, url, .. } = &args;
    let event =
        json!({ "type": "deploy", "service": service, "version": version, "queues": queue, "at": at, "url": url });
    let reply: PushReply = args.server.post("/v1/events", &event).await?;
    Ok(match reply.accepted {
        _ if args.json => print_json(&reply),
        0 => print_line(format!("{service} {version} was already announced.")),
        _ => print_line(format!("Announced {service} {version}.")),
    }?)
}

/// A time, or a length of time before now.
pub fn moment(text: &str) -> Result<Time, String> {
    let ago = text.parse::<Span>().map(|span| Time::now() - span);
    ago.or_else(|_| text.parse().map_err(|error| format!("{error}, or say how long ago, as in 5m")))
}
