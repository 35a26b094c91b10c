//! `dlqd scan`: reads a broker's dead letter queues once, and prints what is in them by job type and cause.
//!
//! It needs no daemon, and it stores nothing.

use std::io;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::brokers::{BrokerUrls, NamedSource, open_sources};
use super::causes::print_causes;
use super::output::{or_dash, print_json, print_line, print_table};
use super::status::{depth, oldest, print_what_dlqd_sees, time_to_dlq};
use crate::causes::Classifier;
use crate::config::Overrides;
use crate::intake::{DeadLetter, Intake};
use crate::measures::{self, CauseView, QueueView, Totals};
use crate::model::spelling::percent;
use crate::model::{Name, QueueState, Time};
use crate::sources::{Inventory, Reach};

#[derive(clap::Args)]
pub struct ScanArgs {
    #[command(flatten)]
    urls: BrokerUrls,
    /// On RabbitMQ, also read the messages of classic queues and streams, and on SQS those of standard queues. While
    /// dlqd reads such a queue, consumers cannot get its messages
    #[arg(long)]
    inspect: bool,
    /// How many causes to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Adds up the queues and dead letters that the sources report.
struct ScanTotals {
    /// The source that is being scanned.
    source: Name,
    intake: Intake,
    totals: Totals,
    /// The identities of the dead letters so far, because a broker may hold the same one twice.
    seen: foldhash::HashSet<u64>,
    progress: ProgressBar,
}

impl Inventory for ScanTotals {
    fn queue(&mut self, mut state: QueueState) {
        state.queue = self.intake.queue_name(&state.queue);
        let queue = self.totals.queue(&self.source, &state.queue);
        queue.set_state(state);
    }

    fn dead_letter(&mut self, letter: &DeadLetter<'_>) {
        if letter.identity.is_none_or(|identity| self.seen.insert(identity.0)) {
            let mut death = self.intake.death(letter);
            let now = Time::now();
            // A daemon keeps the backlog apart from what dies later. A scan has only the backlog, and counts all of it.
            death.backlog = false;
            self.totals.death(&self.source, &death, letter.at.min(now), now, || death.version.clone());
            self.progress.inc(1);
        }
    }
}

pub async fn run(args: ScanArgs, overrides: Overrides) -> anyhow::Result<()> {
    let config = args.urls.load_config(overrides)?;
    let sources = open_sources(&config)?;
    // A scan exports no metrics, so these limits only have to bound its memory.
    let limits =
        measures::MetricsConfig { max_job_types: 2000, max_causes: 20_000, max_total: 100_000, ..config.metrics };
    let style = ProgressStyle::with_template("{spinner} {human_pos} dead letters")?;
    let mut scan = ScanTotals {
        source: Name::default(),
        intake: Intake::new(Classifier::new(&config.causes)?),
        totals: Totals::without_folding(&limits),
        seen: foldhash::HashSet::default(),
        progress: ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear),
    };
    for NamedSource { name, source } in sources {
        scan.source = name.clone();
        let reach = if args.inspect { Reach::Inspect } else { Reach::Contents };
        source.scan(reach, &mut scan).await.with_context(|| format!("cannot scan {name}"))?;
    }
    drop(scan.progress);

    let now = Time::now();
    let queues = QueueView::list(scan.totals.queues(now), now);
    let causes = CauseView::list(scan.totals.queues(now).flat_map(|queue| queue.series()), None, args.limit, now);
    if args.json {
        print_json(&json!({ "queues": queues, "causes": causes }))?;
    } else if queues.is_empty() {
        print_line("No dead letter queue was found.")?;
    } else {
        print_queues(&queues)?;
        if !causes.is_empty() {
            print_line("")?;
            print_job_types(&queues)?;
            print_line("")?;
            print_causes(&causes, args.limit)?;
        }
        print_what_dlqd_sees(&queues)?;
    }
    Ok(())
}

fn print_queues(queues: &[QueueView]) -> io::Result<()> {
    let row = |queue: &QueueView| {
        let repeat_causes = or_dash(queue.repeat_cause_ratio, percent);
        [queue.queue.to_string(), depth(queue), oldest(queue), queue.dead_letters.to_string(), repeat_causes]
    };
    print_table(["QUEUE", "DEPTH", "OLDEST", "READ", "REPEAT CAUSES"], queues.iter().map(row))
}

fn print_job_types(queues: &[QueueView]) -> io::Result<()> {
    let mut rows = Vec::new();
    for queue in queues {
        for job in &queue.job_types {
            let count = job.dead_letters.to_string();
            rows.push([job.job_type.to_string(), queue.queue.to_string(), count, time_to_dlq(&job.time_to_dlq)]);
        }
    }
    print_table(["JOB TYPE", "QUEUE", "COUNT", "TIME TO DLQ (P50, P95)"], rows)
}
