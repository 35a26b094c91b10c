//! Sees new dead letters without a tap, by reading the dead letter queue (DLQ) itself. The `peek` setting allows it.
//!
//! AMQP reads only from the head, so each read takes the whole queue and then gives it back. A classic queue keeps its
//! order through that. `peeked` tells which messages are new. While a DLQ cannot be read, it is counted from depth.

use std::mem;
use std::time::Duration;

use tokio::time::timeout;

use super::dlq::Dlq;
use super::plan::{TapPlan, Visibility};
use super::vhost::{VhostState, VhostWatcher};
use crate::model::{LetterKey, Span, Time};
use crate::sources::SourceError;
use crate::sources::depth::SPREAD_STEP;
use crate::sources::rabbitmq::amqp::{AmqpConnection, AmqpMessage};
use crate::sources::rabbitmq::letter::{ParsedLetter, RawLetter};
use crate::sources::rabbitmq::peeked::{PeekedMessages, ReplayNews};
use crate::sources::rabbitmq::topology::{QueueType, RabbitQueue};
use crate::sources::rabbitmq::{RabbitMqConfig, peek, with_permission_hint};

/// How long a poll waits for a replay to finish its turn. After that the DLQ is left until the next poll.
const TURN_WAIT: Duration = Duration::from_secs(2);
/// The longest that one read may take. It bounds how long messages are hidden, and how long other queues wait.
const LONGEST_READ: Duration = Duration::from_secs(10);
/// How many polls may skip a DLQ whose depth has not changed. More would spare the broker, but a removal can hide an
/// arrival for that long.
const MAX_SKIPPED_POLLS: u8 = 5;
/// How many polls pass before a failed read is tried again. The broker logs each refusal as an error.
const POLLS_AFTER_FAILURE: u8 = 5;
/// A TTL must be this many polls long, so that every message is read before it expires.
const SHORTEST_TTL_IN_POLLS: i64 = 2 * (MAX_SKIPPED_POLLS as i64 + 1);

const HAS_CONSUMER: &str = "peek does not read a queue that has a consumer";

/// The watcher's progress in reading one DLQ.
#[derive(Default)]
pub struct PeekProgress {
    pub known: PeekedMessages,
    /// Whether `known` differs from what the ledger has.
    pub is_unsaved: bool,
    /// The time up to which every arrival has been read.
    pub read_until: Option<Time>,
    /// Why the DLQ is not being read, although the setting asks for it.
    pub obstacle: Option<String>,
    /// How many messages the last read found.
    last_count: Option<u64>,
    /// The keys of those messages, sorted.
    last_keys: Option<Vec<LetterKey>>,
    skipped_polls: u8,
    polls_until_retry: u8,
}

/// Returns what reading the DLQ would show, or why it must not be read.
pub fn peek_visibility(dlq: &RabbitQueue, config: &RabbitMqConfig) -> Result<Visibility, String> {
    if dlq.kind != QueueType::Classic {
        return Err("peek reads only classic queues".into());
    }
    if dlq.expires().is_some() || dlq.is_exclusive() {
        return Err("peek does not read a queue that is exclusive, or that expires when it is unused".into());
    }
    if dlq.has_consumers() {
        return Err(HAS_CONSUMER.into());
    }
    let may_drop_unread = dlq.limit("max-length").is_some_and(|length| length <= config.peek)
        || dlq.limit("max-length-bytes").is_some()
        || dlq.ttl().is_some_and(|ttl| ttl.millis() < config.poll.millis().saturating_mul(SHORTEST_TTL_IN_POLLS));
    Ok(if may_drop_unread { Visibility::Partial } else { Visibility::Peeked })
}

/// Returns why a DLQ of this depth is not read, if it is too deep.
pub fn depth_obstacle(depth: u64, config: &RabbitMqConfig) -> Option<String> {
    let most = config.peek;
    (depth > most).then(|| format!("peek reads at most {most} messages, and it holds more: raise peek, or empty it"))
}

impl VhostWatcher {
    /// Reads each DLQ that has no tap, where the setting allows it, and counts its new messages.
    pub(super) async fn peek_all(&mut self, plans: &[TapPlan<'_>]) -> Result<(), SourceError> {
        let source = self.source.clone();
        let config = source.settings.config();
        if config.peek == 0 {
            for dlq in self.state.dlqs.values_mut() {
                dlq.stop_peeking(None);
                dlq.remember_peeked(PeekedMessages::default());
            }
            return Ok(());
        }
        let mut connect_error = None;
        for plan in plans {
            let Ok(mut news) = timeout(TURN_WAIT, source.turns.take(&plan.dlq.label)).await else { continue };
            let Some(dlq) = self.state.dlqs.get_mut(&plan.dlq.name) else { continue };
            let taken_news = mem::take(&mut *news);
            if plan.tap.is_some() {
                dlq.stop_peeking(None);
            } else if let Err(obstacle) = peek_visibility(plan.dlq, config) {
                dlq.stop_peeking(Some(obstacle));
            } else if dlq.peek.polls_until_retry > 0 {
                dlq.peek.polls_until_retry -= 1;
            } else {
                self.peek_one(plan.dlq, &taken_news, &mut connect_error).await;
            }
            // The turn lasts until the commit, because a replayer looks in the ledger for what was read.
            if self.state.dlqs.get(&plan.dlq.name).is_some_and(|dlq| dlq.peek.is_unsaved) {
                self.commit().await?;
            }
        }
        Ok(())
    }

    /// `connect_error` is shared by the DLQs of one poll, so that a broker that is out of reach is tried only once.
    async fn peek_one(&mut self, queue: &RabbitQueue, news: &ReplayNews, connect_error: &mut Option<String>) {
        if self.peek_connection.is_none() && connect_error.is_none() {
            match AmqpConnection::open(&self.source.settings.watcher, &self.state.vhost.name).await {
                Ok(connection) => self.peek_connection = Some(connection),
                Err(error) => *connect_error = Some(error.to_string()),
            }
        }
        let problem = match &mut self.peek_connection {
            None => connect_error.clone(),
            Some(connection) => {
                let result = self.state.read_if_changed(connection, queue, news).await;
                let hint = format!("peek needs read on {}", queue.name);
                result.err().map(|error| with_permission_hint(error, &hint).to_string())
            }
        };
        let (Some(problem), Some(dlq)) = (problem, self.state.dlqs.get_mut(&queue.name)) else { return };
        // Ending the connection gives back whatever the failed read still holds.
        self.peek_connection = None;
        if dlq.peek.obstacle.as_ref() != Some(&problem) {
            tracing::warn!("cannot read {}, so it is counted from depth: {problem}", dlq.label);
        }
        dlq.stop_peeking(Some(problem));
        dlq.peek.polls_until_retry = POLLS_AFTER_FAILURE;
    }
}

impl VhostState {
    async fn read_if_changed(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &RabbitQueue,
        news: &ReplayNews,
    ) -> Result<(), SourceError> {
        let started = Time::now();
        let counts = connection.counts(&queue.name).await?;
        let Some(dlq) = self.dlqs.get_mut(&queue.name) else { return Ok(()) };
        let obstacle = match counts.consumers {
            0 => depth_obstacle(counts.ready, self.source.settings.config()),
            _ => Some(HAS_CONSUMER.to_owned()),
        };
        if obstacle.is_some() {
            dlq.stop_peeking(obstacle);
            return Ok(());
        }
        // The first read must see every message. One that another client holds would later pass for a new one.
        let may_be_incomplete = queue.unacknowledged() > 0 || queue.depth() > Some(counts.ready);
        if !dlq.cursor.is_peeked && (may_be_incomplete || dlq.cursor.account.first_seen().is_none()) {
            return Ok(());
        }
        let is_unchanged = dlq.peek.last_count == Some(counts.ready) && !news.is_active;
        if is_unchanged && dlq.peek.skipped_polls < MAX_SKIPPED_POLLS {
            dlq.peek.skipped_polls += 1;
            dlq.counted_until = started;
            return Ok(());
        }
        self.count_new_messages(connection, queue, &news.removed, started).await
    }

    async fn count_new_messages(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &RabbitQueue,
        removed: &[u64],
        started: Time,
    ) -> Result<(), SourceError> {
        let Self { vhost, feed, dlqs, source, fingerprint_key, .. } = self;
        let Some(dlq) = dlqs.get_mut(&queue.name) else { return Ok(()) };
        let mut comparison = dlq.peek.known.compare(removed);
        // After a time without reads, the first messages are backlog or were counted from depth.
        let already_counted = if dlq.cursor.is_peeked { 0 } else { dlq.cursor.account.accounted() };
        let since = dlq.counted_until.min(started);
        let mut count = 0;
        let mut new_count = 0;
        let mut keys = Vec::new();
        let mut visit = |message: AmqpMessage| {
            let fingerprint = message.fingerprint(*fingerprint_key, QueueType::Classic);
            count += 1;
            keys.push(feed.key_of(ParsedLetter::read(&message, vhost, queue, &source.settings.source).address()));
            if comparison.is_new(fingerprint, message.redelivered, Time::now()) && count > already_counted {
                new_count += 1;
                let share = (f64::from(new_count) - 0.5) / (f64::from(new_count) + f64::from(message.behind));
                let date = |stated| time_of_death(stated, since, share);
                dlq.cursor.count_death(&RawLetter::new(&message, vhost, queue), date, source, feed);
            }
        };
        let read = timeout(LONGEST_READ, peek::read_all(connection, &queue.name, &mut visit)).await;
        dlq.remember_peeked(comparison.finish(source.settings.config().peek as usize));
        read.map_err(|_| SourceError::Unavailable(format!("reading it took over {LONGEST_READ:?}: lower peek")))??;
        peek::release(connection).await?;

        keys.sort_unstable();
        if dlq.peek.last_keys.as_ref() != Some(&keys) || new_count > 0 {
            // A message that another client was holding was taken for gone, and may be back now.
            let last_keys = dlq.peek.last_keys.take();
            let added = last_keys.map(|last| keys.iter().filter(|key| last.binary_search(key).is_err()).count());
            if added.is_none_or(|added| added > new_count as usize) {
                feed.relisted(&dlq.label, keys.clone());
            } else {
                feed.listed(&dlq.label, keys.clone());
            }
            dlq.peek.last_keys = Some(keys);
        }

        if !dlq.cursor.is_peeked {
            dlq.cursor.fully_seen = None;
        }
        dlq.cursor.is_peeked = true;
        dlq.counted_until = started;
        dlq.peek.read_until = Some(started);
        dlq.peek.obstacle = None;
        dlq.peek.last_count = Some(count);
        dlq.peek.skipped_polls = 0;
        Ok(())
    }
}

impl Dlq {
    fn stop_peeking(&mut self, obstacle: Option<String>) {
        if self.cursor.is_peeked {
            self.cursor.fully_seen = None;
        }
        self.cursor.is_peeked = false;
        self.peek.read_until = None;
        self.peek.last_count = None;
        self.peek.last_keys = None;
        self.peek.obstacle = obstacle;
    }

    fn remember_peeked(&mut self, known: PeekedMessages) {
        self.peek.is_unsaved |= known != self.peek.known;
        self.peek.known = known;
    }
}

/// Dates a message that arrived after `since`. `stated` is the time that the message itself gives, and `share` says
/// how far it is through the new messages, from 0 to 1.
fn time_of_death(stated: Option<Time>, since: Time, share: f64) -> Time {
    let now = Time::now();
    match stated {
        Some(at) if at >= since.floor(Span::from_secs(1)) => at.min(now),
        _ if now - since < SPREAD_STEP => now,
        _ => since + Span::from_millis(((now - since).millis() as f64 * share) as i64),
    }
}
