//! `dlqd backtest`: runs a file of past events through the daemon's own detector and grouping, and prints the alerts.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use serde::Serialize;

use super::output::{print_line, print_table};
use crate::causes::Classifier;
use crate::config::Config;
use crate::detect::{Detector, Sensitivity};
use crate::incidents::Incidents;
use crate::intake::{EventFile, Intake};
use crate::model::spelling::{counted, shorten};
use crate::model::{Alert, AlertState, Event, Fact, Name, Time};

/// The longest title of a cause in the table, in characters. The summary beside it needs the rest of the line.
const MAX_TITLE_LENGTH: usize = 60;

#[derive(clap::Args)]
pub struct BacktestArgs {
    /// A file of events, such as `dlqd export` prints. Give - to read standard input
    file: PathBuf,
    /// Print each change of an alert's state as a line of JSON
    #[arg(long)]
    json: bool,
    /// How readily alerts on spikes, regressions and failing replays fire [default: as in the config]
    #[arg(long, value_enum)]
    sensitivity: Option<Sensitivity>,
}

/// One change of an alert's state. `--json` prints each as a line.
#[derive(Serialize)]
struct AlertLine {
    #[serde(flatten)]
    alert: Alert,
    /// Whether it pages: it opens its incident, raises the severity of that, or is the return of a resolved cause.
    page: bool,
}

/// How many events were read, and the time that they cover.
#[derive(Default)]
struct HistorySize {
    events: usize,
    first_seen_at: Option<Time>,
    last_seen_at: Time,
}

impl HistorySize {
    fn add(&mut self, event: &Event) {
        self.events += 1;
        self.first_seen_at.get_or_insert(event.seen_at);
        self.last_seen_at = event.seen_at;
    }
}

pub fn run(args: &BacktestArgs, config: &Config) -> anyhow::Result<()> {
    let mut rules = config.detect.clone();
    rules.sensitivity = args.sensitivity.or(rules.sensitivity);
    let mut detector = Detector::new(&rules);
    let intake = Intake::new(Classifier::new(&config.causes)?);
    let file = EventFile::open(&args.file)?;
    let progress = file.progress();
    let mut incidents = Incidents::default();
    let mut changes = Vec::new();
    let mut alerts = Vec::new();
    let mut history = HistorySize::default();

    // Reading and classifying take as long as detecting, so they get a thread of their own.
    let (sender, batches) = mpsc::sync_channel::<Vec<Event>>(2);
    let reader = thread::spawn(move || file.history(intake, |batch| _ = sender.send(batch)));
    for mut batch in batches {
        for event in &mut batch {
            if let Fact::Deploy(deploy) = &mut event.fact {
                config.fill_in_deploy_queues(deploy);
            }
            detector.handle(event, &mut changes);
            for mut alert in changes.drain(..) {
                let page = incidents.group(&mut alert).is_page();
                alerts.push(AlertLine { alert, page });
            }
            history.add(event);
        }
        incidents.discard_old(history.last_seen_at);
        if args.json && !alerts.is_empty() {
            progress.suspend(|| print_json_lines(alerts.drain(..)))?;
        }
    }
    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    progress.finish_and_clear();
    if !args.json {
        print_report(&alerts, &history)?;
    }
    Ok(())
}

fn print_json_lines(alerts: impl Iterator<Item = AlertLine>) -> io::Result<()> {
    let mut lines = Vec::new();
    for alert in alerts {
        serde_json::to_writer(&mut lines, &alert)?;
        lines.push(b'\n');
    }
    io::stdout().write_all(&lines)
}

fn print_report(alerts: &[AlertLine], history: &HistorySize) -> io::Result<()> {
    let Some(first_seen_at) = history.first_seen_at else { return print_line("The history holds no events.") };
    print_table(
        ["TIME (UTC)", "STATE", "INCIDENT", "RULE", "QUEUE", "JOB TYPE", "CAUSE", "SUMMARY"],
        alerts.iter().map(table_row),
    )?;

    let count = |state| alerts.iter().filter(|line| line.alert.state == state).count();
    let fired = count(AlertState::Firing);
    let noun = if history.events == 1 { "event" } else { "events" };
    let read = format!("{} {noun} over {}", history.events, (history.last_seen_at - first_seen_at).rounded());
    if fired == 0 {
        return print_line(format!("No alerts in {read}."));
    }
    print_line("")?;
    print_line(format!("{fired} fired and {} resolved in {read}.", count(AlertState::Resolved)))?;
    let incidents: BTreeSet<_> = alerts.iter().map(|line| &line.alert.incident).collect();
    let pages = alerts.iter().filter(|line| line.page).count();
    print_line(format!(
        "That is {} and {}.",
        counted(incidents.len() as u64, "incident"),
        counted(pages as u64, "page")
    ))
}

fn table_row(AlertLine { alert, .. }: &AlertLine) -> [String; 8] {
    [
        alert.at.utc().format("%Y-%m-%d %H:%M:%S").to_string(),
        alert.state.as_str().into(),
        alert.incident.as_deref().unwrap_or_default().into(),
        alert.rule.as_str().into(),
        alert.queue.as_ref().map_or_else(|| format!("(source {})", alert.source), Name::to_string),
        alert.job_type.as_deref().unwrap_or("-").into(),
        shorten(alert.cause_title.as_deref().unwrap_or("-"), MAX_TITLE_LENGTH),
        alert.summary.clone(),
    ]
}
