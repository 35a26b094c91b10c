//! `dlqd throttle`.

use super::client::Server;
use super::output::print_json;
use crate::http::throttles::Throttles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    Ok(print_json(&args.server.get::<Throttles>("/v1/throttles").await?)?)
}
