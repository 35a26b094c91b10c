//! `dlqd silence`: lists, adds and ends a running daemon's silences.

use std::io;

use reqwest::Method;

use super::client::{DaemonClient, segment};
use super::output::{print_json, print_line, print_table};
use crate::alerts::{Matcher, Silence};
use crate::engine::EndedSilence;
use crate::http::{NewSilence, Silences};
use crate::model::{CauseId, Globs, Name, Rule, Severity, Span, Time};

#[derive(clap::Args)]
pub struct SilenceArgs {
    #[command(subcommand)]
    command: Option<SilenceSubcommand>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Subcommand)]
enum SilenceSubcommand {
    /// List the silences in force, and those that someone ended early (the default)
    List,
    /// Stop sending the alerts that match all of the given options
    Add(AddSilenceArgs),
    /// End a silence early
    Clear {
        /// The silence's id, as the list shows it
        id: String,
    },
}

#[derive(clap::Args)]
struct AddSilenceArgs {
    /// A source's name, or a pattern. '*' silences everything
    #[arg(long)]
    source: Vec<String>,
    /// A queue's name, or a pattern such as 'billing-*'
    #[arg(long)]
    queue: Vec<String>,
    /// A job type's name, or a pattern
    #[arg(long)]
    job_type: Vec<String>,
    /// A cause's id, as dlqd causes shows it. 'none' selects the alerts that name no cause
    #[arg(long)]
    cause: Option<CauseId>,
    /// The rule that raised the alert
    #[arg(long)]
    rule: Option<Rule>,
    /// An incident's id, as dlqd incidents shows it
    #[arg(long)]
    incident: Option<Name>,
    /// Let alerts above this severity through [default for --cause and --incident: the severity that fires now]
    #[arg(long, value_parser = parse_severity, value_name = "info|warning|critical")]
    max_severity: Option<Severity>,
    /// How long the silence lasts
    #[arg(long = "for", default_value = "2h")]
    duration: Span,
    /// Why, for the others on call
    #[arg(long, default_value = "")]
    reason: String,
}

fn parse_severity(text: &str) -> Result<Severity, &'static str> {
    Severity::ALL.into_iter().find(|severity| severity.as_str() == text).ok_or("choose info, warning or critical")
}

impl From<AddSilenceArgs> for NewSilence {
    fn from(args: AddSilenceArgs) -> Self {
        let matcher = Matcher {
            source: Globs::new(args.source),
            queue: Globs::new(args.queue),
            job_type: Globs::new(args.job_type),
            cause: args.cause,
            rule: args.rule,
            incident: args.incident,
            max_severity: args.max_severity,
        };
        Self { matcher, duration: args.duration, reason: args.reason }
    }
}

pub async fn run(SilenceArgs { command, json, server }: SilenceArgs) -> anyhow::Result<()> {
    let report = |silence: &Silence, change: &str| {
        if json { print_json(silence) } else { print_line(format!("Silence {} of {silence} {change}.", silence.id)) }
    };
    match command.unwrap_or(SilenceSubcommand::List) {
        SilenceSubcommand::List => {
            let found: Silences = server.get("/v1/silences").await?;
            if json {
                print_json(&found)?;
            } else {
                print_silences(&found)?;
            }
        }
        SilenceSubcommand::Add(args) => {
            let new = NewSilence::from(args);
            let added = server.post("/v1/silences", &new).await?;
            report(&added, &format!("lasts {}", new.duration))?;
        }
        SilenceSubcommand::Clear { id } => {
            let request = server.request(Method::DELETE, &format!("/v1/silences/{}", segment(&id)))?;
            report(&server.json(request).await?, "has ended")?;
        }
    }
    Ok(())
}

fn print_silences(found: &Silences) -> io::Result<()> {
    let now = Time::now();
    let matches = |silence: &Silence| {
        let title = silence.matcher.cause.as_ref().and_then(|cause| found.cause_titles.get(cause));
        match title {
            Some(title) => format!("{silence} ({title})"),
            None => silence.to_string(),
        }
    };
    let active_row = |silence: &Silence| {
        let ends_in = (silence.until - now).rounded();
        [silence.id.clone(), matches(silence), ends_in, silence.by.clone(), silence.reason.clone()]
    };
    let ended_row = |ended: &EndedSilence| {
        let when = format!("{} ago", (now - ended.ended_at).rounded());
        [ended.silence.id.clone(), matches(&ended.silence), when, ended.ended_by.clone()]
    };
    if found.silences.is_empty() {
        print_line("No silence is in force.")?;
    }
    print_table(["ID", "MATCHES", "ENDS IN", "BY", "REASON"], found.silences.iter().map(active_row))?;
    if !found.ended.is_empty() {
        print_line("")?;
        print_table(["ID", "MATCHED", "ENDED EARLY", "ENDED BY"], found.ended.iter().map(ended_row))?;
    }
    Ok(())
}
