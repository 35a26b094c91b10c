//! Reads the state of a dead letter queue: its depth, its oldest job, and when retention will delete a job.

use futures_util::future::try_join;
use redis::{Cmd, Value, pipe};

use super::job::{FieldNames, JobHash, plausible_time};
use super::listing::{Collection, StampRange, WAIT, failed_within, ids_in};
use super::queue::BullQueue;
use super::stream::{StreamEntry, StreamId, StreamInfo};
use crate::model::{Inflow, QueueState, Span, Time};
use crate::sources::SourceError;
use crate::sources::format::FormatReport;
use crate::sources::redis::{Connections, ReplyExt};

const OVERDUE_ADVICE: &str = "its dead letters are older than removeOnFail's age, so BullMQ deletes them when the \
                              next job fails: replay them before that";

/// A queue's depth and event stream at one instant.
pub struct QueueSnapshot {
    /// `None` when the queue has no event stream.
    pub stream: Option<StreamInfo>,
    pub depth: u64,
    /// The id of the first job in each collection that has one.
    first_ids: Vec<Vec<u8>>,
    /// False when some envelopes are ordered by priority or delay, so that the oldest may not be among the first.
    oldest_is_first: bool,
}

/// What is known of a queue's oldest dead letter. It is read again only when it may have changed.
#[derive(Default)]
pub struct OldestJob {
    /// The `first_ids` of the snapshot that this was read for.
    first_ids: Vec<Vec<u8>>,
    died_at: Option<Time>,
    is_estimate: bool,
    expiry: Expiry,
    /// How the oldest envelope was read. It is kept when the queue becomes empty.
    envelope_format: Option<FormatReport>,
}

/// What the `age` limit of `removeOnFail` will do next. BullMQ applies it only when another job fails.
#[derive(Clone, Copy, Default, PartialEq)]
enum Expiry {
    #[default]
    NoLimit,
    /// The next job passes the limit at this time.
    At(Time),
    /// Every job has passed the limit, and stays for as long as no other job fails.
    Overdue,
}

impl QueueSnapshot {
    /// Takes a snapshot. The reply to `extra`, which is returned too, describes the same instant.
    pub async fn read(
        redis: &Connections,
        queue: &BullQueue,
        extra: Option<Cmd>,
    ) -> Result<(Self, Value), SourceError> {
        let mut reads = Vec::new();
        for collection in Collection::of(queue) {
            reads.push(collection.size(queue));
            // Two, because the first may be BullMQ 4's marker.
            reads.push(collection.oldest(queue, 2));
        }
        reads.extend(extra);
        let mut replies = redis.read_consistently(queue, StreamInfo::command(queue), reads).await?.into_iter();
        let mut next_reply = || replies.next().unwrap_or_default();

        let stream = StreamInfo::parse(&next_reply());
        let mut snapshot = Self { stream, depth: 0, first_ids: Vec::new(), oldest_is_first: true };
        for collection in Collection::of(queue) {
            let size = next_reply().count().unwrap_or_default();
            let oldest = next_reply();
            let entries = oldest.items().len();
            let mut ids: Vec<_> = ids_in(vec![oldest]).collect();
            let markers = (entries - ids.len()) as u64;
            snapshot.depth += size.saturating_sub(markers);
            if let Collection::List(_) = collection {
                snapshot.first_ids.extend(ids.pop());
            } else {
                snapshot.first_ids.extend(ids.into_iter().next());
                if queue.holds_envelopes && size > 0 {
                    snapshot.oldest_is_first = false;
                }
            }
        }
        Ok((snapshot, next_reply()))
    }

    /// The state to report. `only_copies` says that the queue holds envelopes whose deaths are counted on other queues.
    pub fn state(&self, queue: &BullQueue, oldest: &OldestJob, only_copies: bool) -> QueueState {
        let format = oldest.envelope_format.as_ref();
        let mut advice = (oldest.expiry == Expiry::Overdue).then(|| OVERDUE_ADVICE.into());
        let sees = if !queue.holds_envelopes {
            "every dead letter, with its job type, error and replays".into()
        } else if only_copies {
            let fields = format.and_then(|format| format.taken.as_ref()).map(|taken| format!(" ({taken})"));
            format!("depth and age{}; its dead letters are counted on their own queue", fields.unwrap_or_default())
        } else {
            advice = format.and_then(|format| format.advice(&queue.label));
            format.map_or("every dead letter, with its cause".into(), FormatReport::sees)
        };
        QueueState {
            queue: queue.label.clone(),
            depth: Some(self.depth),
            oldest_at: oldest.died_at,
            oldest_estimated: oldest.died_at.is_some() && (oldest.is_estimate || !self.oldest_is_first),
            expires_at: if let Expiry::At(at) = oldest.expiry { Some(at) } else { None },
            inflow: if only_copies { Inflow::Elsewhere } else { Inflow::Exact },
            catches_up: true,
            cover_seconds: self.stream.and_then(|info| info.cover_seconds()),
            sees,
            advice,
            ..QueueState::default()
        }
    }
}

impl OldestJob {
    /// Reads the oldest job if it may have changed.
    /// Set `may_have_died_again` after a retry, since the same id can then stand for a later death.
    pub async fn update(
        &mut self,
        redis: &Connections,
        queue: &BullQueue,
        snapshot: &QueueSnapshot,
        may_have_died_again: bool,
    ) -> Result<(), SourceError> {
        let has_same_ids = self.first_ids == snapshot.first_ids;
        let expiry_has_passed = matches!(self.expiry, Expiry::At(at) if at <= Time::now());
        if has_same_ids && !may_have_died_again && !expiry_has_passed {
            return Ok(());
        }
        let fields: FieldNames = if queue.holds_envelopes { &["timestamp", "data"] } else { &["finishedOn", "opts"] };
        let hashes = JobHash::fetch(redis, queue, snapshot.first_ids.clone(), fields).await?;
        let oldest = hashes.iter().filter(|hash| hash.stamp(queue).is_some()).min_by_key(|hash| hash.stamp(queue));
        let now = Time::now();
        let stamped_at = oldest.and_then(|hash| plausible_time(hash.stamp(queue)?)).filter(|&at| at <= now);
        let age_limit = oldest.and_then(|hash| hash.options()["removeOnFail"]["age"].as_i64()).map(Span::from_secs);

        self.expiry = match (stamped_at, age_limit) {
            (Some(at), Some(limit)) => next_expiry(redis, queue, at, limit).await?,
            _ => Expiry::NoLimit,
        };
        if queue.holds_envelopes
            && let Some(envelope) = oldest
        {
            self.envelope_format = Some(queue.format.read_envelope(None, envelope.bytes("data")).reading.report());
        }
        self.is_estimate = stamped_at.is_none();
        // Without a usable stamp, the job is at least as old as the moment when dlqd first saw it.
        let first_seen_at = if has_same_ids { self.died_at.unwrap_or(now) } else { now };
        self.died_at = (snapshot.depth > 0).then_some(stamped_at.unwrap_or(first_seen_at));
        // If the job left before it could be read, the next update must try again.
        self.first_ids = if oldest.is_some() || has_same_ids { snapshot.first_ids.clone() } else { Vec::new() };
        Ok(())
    }
}

/// When the next failed job passes the age limit. Jobs that have passed it already have no deadline left.
async fn next_expiry(redis: &Connections, queue: &BullQueue, oldest: Time, limit: Span) -> Result<Expiry, SourceError> {
    let now = Time::now();
    if oldest + limit > now {
        return Ok(Expiry::At(oldest + limit));
    }
    let within_limit = StampRange { from: (now - limit).millis() + 1, to: i64::MAX, skip: 0, limit: 1 };
    let found = failed_within(redis, queue, &[within_limit]).await?;
    Ok(match found.iter().flatten().find_map(|job| job.stamp) {
        Some(stamp) => Expiry::At(Time::from_millis(stamp) + limit),
        None => Expiry::Overdue,
    })
}

/// Tries each kind of read once, so that a missing permission is reported at the start and not during an incident.
pub async fn check_permissions(redis: &Connections, queue: &BullQueue) -> Result<(), SourceError> {
    let read_events = StreamEntry::command(queue, StreamId::default(), StreamId::default(), 1);
    let mut other_reads = pipe();
    other_reads.cmd("XREAD").arg(("STREAMS", queue.key("events"), "$"));
    other_reads.add_command(WAIT.oldest(queue, 1));
    try_join(QueueSnapshot::read(redis, queue, Some(read_events)), redis.run(queue, &mut other_reads)).await?;
    Ok(())
}
