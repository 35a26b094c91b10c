//! `dlqd scan` on SQS. It gives each queue's depth and age. With `--inspect` it also reads the messages, where that
//! is safe, and then lets them show again.

use std::ops::ControlFlow;

use super::client::SqsClient;
use super::discovery::{RegionListing, SqsDlq};
use super::hold::QueueHold;
use super::letter::LetterReader;
use super::status::{CloudWatchAge, forbidden_state, queue_state};
use crate::model::spelling::count;
use crate::model::{QueueState, Time};
use crate::sources::recent_format::RecentFormat;
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

/// How many messages of one queue are read. More would give closer counts, but hide the queue for longer.
const SAMPLE_SIZE: u64 = 10_000;

const HOW_TO_INSPECT: &str = "dlqd scan --inspect reads job types and errors. It hides the messages for a moment, \
    and after three reads CloudWatch leaves a message out of the queue's age";

/// What reading the messages of one queue showed.
#[derive(Default)]
struct Inspection {
    count: u64,
    oldest_at: Option<Time>,
    earliest_send: Option<Time>,
    format: RecentFormat,
}

pub async fn scan(
    client: &SqsClient,
    source: &SourceConfig,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let listing = RegionListing::read(client, source).await?;
    let is_wanted = |name: &str| source.watches(name) && listing.holds_dead_letters(name, source);
    for (name, reason) in listing.forbidden.iter().filter(|(name, _)| is_wanted(name)) {
        inventory.queue(forbidden_state(name, reason));
    }
    let mut age = CloudWatchAge::default();
    for dlq in listing.dead_letter_queues(client, &is_wanted).await? {
        if reach == Reach::Queues || dlq.queue.counts.total() == 0 {
            inventory.queue(queue_state(&dlq, None));
            continue;
        }
        let mut advice = HOW_TO_INSPECT.to_owned();
        if reach == Reach::Inspect {
            match begin_inspection(client, &dlq, source).await {
                Ok(hold) => {
                    let state = inspect(client, hold, &dlq, source, inventory).await?;
                    inventory.queue(state);
                    continue;
                }
                Err(SourceError::Refused(obstacle) | SourceError::Unavailable(obstacle)) => advice = obstacle,
                Err(error) => return Err(error),
            }
        }
        // After one failure, CloudWatch is not asked again: each try could take as long as the timeout.
        if !matches!(age, CloudWatchAge::Failed(_)) {
            age = CloudWatchAge::read(client, &dlq.queue.name).await;
        }
        let mut state = queue_state(&dlq, age.oldest_at());
        state.add_advice(age.problem());
        state.add_advice(Some(advice));
        inventory.queue(state);
    }
    Ok(())
}

async fn begin_inspection(client: &SqsClient, dlq: &SqsDlq, source: &SourceConfig) -> Result<QueueHold, SourceError> {
    if dlq.queue.is_fifo() {
        let problem = "it is a FIFO queue, which shows only the first messages of each group, so dlqd does not read it";
        return Err(SourceError::Refused(problem.into()));
    }
    // Reading the queues before this one has taken time, so its attributes are asked for again.
    QueueHold::begin(client, &client.describe(&dlq.queue.url).await?, &source.sqs, 0).await
}

/// Reports up to about `SAMPLE_SIZE` messages, and returns the state of the queue.
async fn inspect(
    client: &SqsClient,
    mut hold: QueueHold,
    dlq: &SqsDlq,
    source: &SourceConfig,
    inventory: &mut dyn Inventory,
) -> Result<QueueState, SourceError> {
    let reader = LetterReader::new(dlq, source);
    let mut found = Inspection::default();
    let sweep = hold.sweep(client, |received| {
        if received.is_new {
            reader.read(&received.message, |letter| {
                letter.with_dead_letter(|dead| inventory.dead_letter(dead));
                found.count += 1;
                found.oldest_at = found.oldest_at.into_iter().chain([letter.died_at()]).min();
                found.earliest_send = found.earliest_send.into_iter().chain(letter.message.sent_at()).min();
                // No config could find an error in a message that SQS moved.
                if letter.reading.has_error() || letter.message.redriven_from().is_none() {
                    found.format.observe(&letter.reading, Time::now());
                }
            });
        }
        if found.count < SAMPLE_SIZE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let swept = sweep.await;
    swept.and(hold.release_all(client).await)?;
    Ok(found.state(dlq))
}

impl Inspection {
    fn state(&self, dlq: &SqsDlq) -> QueueState {
        let mut state = queue_state(dlq, self.oldest_at);
        state.expires_at = self.earliest_send.zip(dlq.queue.retention).map(|(sent_at, retention)| sent_at + retention);
        let is_sample = self.count < dlq.queue.counts.total();
        state.sees = if is_sample { format!("a sample of {}", count(self.count)) } else { "every dead letter".into() };
        if self.format.report.is_none() {
            state.sees.push_str(", but SQS records no error when it moves a message");
        }
        self.format.describe(&mut state);
        state
    }
}
