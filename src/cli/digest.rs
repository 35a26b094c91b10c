//! `dlqd digest`: shows what a running daemon's daily digest would say now, and can send it.

use super::client::DaemonClient;
use super::output::{print_json, print_line};
use crate::digest::Digest;

#[derive(clap::Args)]
pub struct DigestArgs {
    #[command(flatten)]
    server: DaemonClient,
    /// Also send it now to the receivers that the config names for the digest
    #[arg(long)]
    send: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: DigestArgs) -> anyhow::Result<()> {
    let digest: Digest =
        if args.send { args.server.post("/v1/digest", &()).await? } else { args.server.get("/v1/digest").await? };
    if args.json {
        return Ok(print_json(&digest)?);
    }
    print_line(digest.title())?;
    for section in digest.sections() {
        print_line("")?;
        print_line(section.heading)?;
        for line in section.lines {
            print_line(format!("  {line}"))?;
        }
    }
    Ok(())
}
