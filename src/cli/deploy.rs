//! `dlqd deploy`: tells a running daemon about a deploy, so that an alert can name it.

use serde_json::json;

use super::client::DaemonClient;
use super::output::{print_json, print_line};
use crate::http::PushReply;
use crate::model::{Span, SpanError, Time};

#[derive(clap::Args)]
pub struct DeployArgs {
    /// The name of the service that is deployed
    service: String,
    /// Its new version: a tag, a commit or a build number
    version: String,
    /// The queues that it can affect, as names or patterns [default: the service's queues in the config, or all]
    #[arg(long, alias = "queues", value_delimiter = ',')]
    queue: Vec<String>,
    /// When the rollout began: a time, or how long ago, such as 5m [default: now]
    #[arg(long, value_parser = moment)]
    at: Option<Time>,
    /// A link to the release or the pipeline
    #[arg(long)]
    url: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

pub async fn run(args: DeployArgs) -> anyhow::Result<()> {
    let DeployArgs { service, version, queue, at, url, json, server } = args;
    let event =
        json!({ "type": "deploy", "service": service, "version": version, "queues": queue, "at": at, "url": url });
    let reply: PushReply = server.post("/v1/events", &event).await?;
    if json {
        print_json(&reply)?;
    } else if reply.accepted == 0 {
        print_line(format!("{service} {version} was already announced."))?;
    } else {
        print_line(format!("Announced {service} {version}."))?;
    }
    Ok(())
}

/// Parses an option that takes a time, or a length of time before now, such as `5m`.
pub fn moment(text: &str) -> Result<Time, String> {
    match text.parse::<Span>() {
        Ok(span) => Ok(Time::now() - span),
        Err(error @ SpanError::CapitalM(_)) => Err(error.to_string()),
        Err(SpanError::Malformed(_)) => text.parse().map_err(|error| format!("{error}, or say how long ago, as in 5m")),
    }
}
