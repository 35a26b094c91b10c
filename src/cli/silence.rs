//! `dlqd silence`.

use reqwest::Method;

use super::client::{DaemonClient, segment};
use super::output::{print_json, print_line, print_table};
use crate::alerts::{Matcher, Silence};
use crate::http::{NewSilence, Silences};
use crate::model::{CauseId, Globs, Rule, Span, Time};

#[derive(clap::Args)]
pub struct SilenceArgs {
    #[command(subcommand)]
    command: Option<SilenceSubcommand>,
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Subcommand)]
enum SilenceSubcommand {
    /// List the silences in force (the default)
    List,
    /// Hold back the alerts that match everything given. Names may be patterns
    Add {
        #[arg(long)]
        source: Vec<String>,
        #[arg(long)]
        queue: Vec<String>,
        #[arg(long)]
        job_type: Vec<String>,
        #[arg(long)]
        cause: Option<CauseId>,
        #[arg(long)]
        rule: Option<Rule>,
        /// How long it lasts
        #[arg(long = "for", default_value = "2h")]
        duration: Span,
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// End a silence early
    Clear { id: String },
}

pub async fn run(SilenceArgs { command, json, server }: SilenceArgs) -> anyhow::Result<()> {
    let (silence, done): (Silence, _) = match command.unwrap_or(SilenceSubcommand::List) {
        SilenceSubcommand::List => {
            let found: Silences = server.get("/v1/silences").await?;
            let row =
                |it: &Silence| [it.id.clone(), it.matcher.to_string(), left(it), it.by.clone(), it.reason.clone()];
            return Ok(match &found.silences[..] {
                _ if json => print_json(&found),
                [] => print_line("No silence is in force."),
                silences => print_table(["ID", "MATCHES", "ENDS IN", "BY", "REASON"], silences.iter().map(row)),
            }?);
        }
        SilenceSubcommand::Add { source, queue, job_type, cause, rule, duration, reason } => {
            let matcher = Matcher {
                source: Globs::new(source),
                queue: Globs::new(queue),
                job_type: Globs::new(job_type),
                cause,
                rule,
            };
            (server.post("/v1/silences", &NewSilence { matcher, duration, reason }).await?, format!("lasts {duration}"))
        }
        SilenceSubcommand::Clear { id } => (
            server.json(server.request(Method::DELETE, &format!("/v1/silences/{}", segment(&id)))?).await?,
            "has ended".into(),
        ),
    };
    Ok(if json {
        print_json(&silence)
    } else {
        print_line(format!("Silence {} of {} {done}.", silence.id, silence.matcher))
    }?)
}

fn left(silence: &Silence) -> String {
    (silence.until - Time::now()).rounded()
}
