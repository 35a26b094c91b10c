use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Events, one JSON object a line; - reads standard input
    file: PathBuf,
}

pub fn run(args: &Args, _config: &crate::config::Config) -> anyhow::Result<()> {
    anyhow::bail!("this build cannot classify {}", args.file.display())
}
