//! `dlqd backtest`: the alerts that a history would have raised.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use super::output::{print_line, print_table};
use crate::causes::Classifier;
use crate::config::Config;
use crate::detect::{Detector, Sensitivity};
use crate::intake::{EventFile, Intake};
use crate::model::{Alert, AlertState, Event, Fact, Name, Time, clip};

const TITLE_BYTES: usize = 60;

#[derive(clap::Args)]
pub struct BacktestArgs {
    /// Events, one JSON object a line, such as `dlqd export` prints; - reads standard input
    file: PathBuf,
    /// Print each change of an alert's state as a line of JSON
    #[arg(long)]
    json: bool,
    /// How readily spikes, regressions and replay drops fire, in place of the config's
    #[arg(long, value_enum)]
    sensitivity: Option<Sensitivity>,
}

pub fn run(args: &BacktestArgs, config: &Config) -> anyhow::Result<()> {
    let mut rules = config.detect.clone();
    rules.sensitivity = args.sensitivity.or(rules.sensitivity);
    let mut detector = Detector::new(&rules);
    let intake = Intake::new(Classifier::new(&config.causes)?);
    let file = EventFile::open(&args.file)?;
    let progress = file.progress();
    let mut alerts = Vec::new();
    let mut events = 0;
    let mut extent = None::<(Time, Time)>;

    // Reading and classifying take as long as detecting, so they get a thread of their own.
    let (sender, batches) = mpsc::sync_channel::<Vec<Event>>(2);
    let reader = thread::spawn(move || file.history(intake, |batch| _ = sender.send(batch)));
    for mut batch in batches {
        for event in &mut batch {
            if let Fact::Deploy(deploy) = &mut event.fact {
                config.deploy_queues(deploy);
            }
            detector.handle(event, &mut alerts);
            extent = Some((extent.map_or(event.seen_at, |(first, _)| first), event.seen_at));
        }
        events += batch.len();
        if args.json && !alerts.is_empty() {
            progress.suspend(|| print_lines(alerts.drain(..)))?;
        }
    }
    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    progress.finish_and_clear();
    if !args.json {
        print_report(&alerts, events, extent)?;
    }
    Ok(())
}

fn print_lines(alerts: impl Iterator<Item = Alert>) -> io::Result<()> {
    let mut lines = Vec::new();
    for alert in alerts {
        serde_json::to_writer(&mut lines, &alert)?;
        lines.push(b'\n');
    }
    io::stdout().write_all(&lines)
}

fn print_report(alerts: &[Alert], events: usize, extent: Option<(Time, Time)>) -> io::Result<()> {
    let Some((first, last)) = extent else { return print_line("The history holds no events.") };
    let shown = |name: &Option<Name>| name.as_deref().unwrap_or("-").to_owned();
    let rows = alerts.iter().map(|alert| {
        let title = alert.cause_title.as_deref().unwrap_or("-");
        [
            alert.at.utc().naive_utc().to_string().chars().take("2027-01-02 15:04:05".len()).collect(),
            alert.state.as_str().into(),
            alert.rule.as_str().into(),
            alert.queue.as_ref().map_or_else(|| format!("(source {})", alert.source), Name::to_string),
            shown(&alert.job_type),
            if title.len() > TITLE_BYTES { format!("{}…", clip(title, TITLE_BYTES)) } else { title.into() },
            alert.summary.clone(),
        ]
    });
    print_table(["TIME (UTC)", "STATE", "RULE", "QUEUE", "JOB TYPE", "CAUSE", "SUMMARY"], rows)?;
    let count = |state| alerts.iter().filter(|alert| alert.state == state).count();
    let fired = count(AlertState::Firing);
    let resolved = count(AlertState::Resolved);
    let read = format!("{events} event{} over {}", if events == 1 { "" } else { "s" }, (last - first).rounded());
    match fired {
        0 => print_line(format!("No alerts in {read}.")),
        _ => print_line("").and(print_line(format!("{fired} fired and {resolved} resolved in {read}."))),
    }
}
