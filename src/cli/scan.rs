//! `dlqd scan`.

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::brokers::Urls;
use super::causes::print_causes;
use super::output::{or_dash, percent, print_json, print_line, print_table};
use super::status::{depth, oldest, print_sight, time_to_dlq};
use crate::causes::Classifier;
use crate::config::Overrides;
use crate::intake::{DeadLetter, Intake};
use crate::measures::{self, CauseView, QueueView, Totals};
use crate::model::{Name, QueueState, Time};
use crate::sources::{Inventory, Reach};

#[derive(clap::Args)]
pub struct ScanArgs {
    #[command(flatten)]
    urls: Urls,
    /// On RabbitMQ, also read the messages of classic and stream queues. A classic queue's are hidden from consumers meanwhile
    #[arg(long)]
    inspect: bool,
    /// How many causes to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
    #[arg(long)]
    json: bool,
}

struct Count {
    source: Name,
    intake: Intake,
    totals: Totals,
    /// Identities of the deaths so far, since a broker may hold one twice.
    seen: foldhash::HashSet<u64>,
    progress: ProgressBar,
}

impl Inventory for Count {
    fn queue(&mut self, mut state: QueueState) {
        state.queue = self.intake.queue_name(&state.queue);
        let queue = self.totals.queue(&self.source, &state.queue);
        queue.set_state(state);
    }

    fn dead_letter(&mut self, letter: &DeadLetter<'_>) {
        if letter.identity.is_none_or(|identity| self.seen.insert(identity.0)) {
            let mut death = self.intake.death(letter);
            let now = Time::now();
            death.backlog = false;
            self.totals.death(&self.source, &death, letter.at.min(now), now, || death.version.clone());
            self.progress.inc(1);
        }
    }
}

pub async fn run(args: ScanArgs, overrides: Overrides) -> anyhow::Result<()> {
    let (config, sources) = args.urls.open(overrides)?;
    // No series is exported, so the caps only have to bound memory.
    let limits =
        measures::MetricsConfig { max_job_types: 2000, max_causes: 20_000, max_total: 100_000, ..config.metrics };
    let style = ProgressStyle::with_template("{spinner} {human_pos} dead letters")?;
    let mut count = Count {
        source: Name::default(),
        intake: Intake::new(Classifier::new(&config.causes)?),
        totals: Totals::without_folding(&limits),
        seen: foldhash::HashSet::default(),
        progress: ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear),
    };
    for (name, source) in sources {
        count.source = name.clone();
        let reach = if args.inspect { Reach::Inspect } else { Reach::Contents };
        source.scan(reach, &mut count).await.with_context(|| format!("cannot scan {name}"))?;
    }
    drop(count.progress);

    let now = Time::now();
    let queues = QueueView::list(count.totals.queues(now), now);
    let causes = CauseView::list(count.totals.queues(now).flat_map(|queue| queue.series()), None, args.limit, now);
    if args.json {
        return Ok(print_json(&json!({ "queues": queues, "causes": causes }))?);
    }
    if queues.is_empty() {
        return Ok(print_line("No dead letter queue was found.")?);
    }
    let row = |queue: &QueueView| {
        [
            queue.queue.to_string(),
            depth(queue),
            oldest(queue),
            queue.dead_letters.to_string(),
            or_dash(queue.repeat_cause_ratio, percent),
        ]
    };
    print_table(["QUEUE", "DEPTH", "OLDEST", "READ", "REPEAT CAUSES"], queues.iter().map(row))?;
    if !causes.is_empty() {
        print_line("")?;
        print_table(
            ["JOB TYPE", "QUEUE", "COUNT", "TIME TO DLQ (P50, P95)"],
            queues.iter().flat_map(|queue| {
                let name = &queue.queue;
                queue.job_types.iter().map(|job| {
                    [
                        job.job_type.to_string(),
                        name.to_string(),
                        job.dead_letters.to_string(),
                        time_to_dlq(&job.time_to_dlq),
                    ]
                })
            }),
        )?;
        print_line("")?;
        print_causes(&causes)?;
    }
    Ok(print_sight(&queues)?)
}
