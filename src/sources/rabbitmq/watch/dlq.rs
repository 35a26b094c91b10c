//! Counts the deaths in one dead letter queue (DLQ), and reports its state.
//!
//! Deaths are seen in two ways. The DLQ's tap, a queue of dlqd's own, delivers a copy of each dead letter with its
//! job type and error. Deaths that no tap saw show only as a rise in the DLQ's depth. No death is counted both ways.
//! `peeking` can stand in for a tap.

use std::collections::BTreeMap;

use super::copies::CountedCopies;
use super::cursor::DlqCursor;
use super::peeking::{PeekProgress, peek_visibility};
use super::plan::{TapPlan, Visibility};
use super::steady::SteadyDepth;
use super::tap::{self, Tap, TapLifetime, TapStart};
use crate::intake::DeadLetter;
use crate::letters::LetterStatus;
use crate::model::{Outcome, QueueState, Span, Time};
use crate::sources::depth::TapLag;
use crate::sources::interval::Interval;
use crate::sources::rabbitmq::RabbitMq;
use crate::sources::rabbitmq::amqp::AmqpMessage;
use crate::sources::rabbitmq::letter::{ParsedLetter, RawLetter};
use crate::sources::rabbitmq::peeked::PeekedMessages;
use crate::sources::rabbitmq::topology::{QueueType, RabbitQueue, Vhost};
use crate::sources::{Feed, ReplayEnded, SourceError};

/// How long the broker's statistics may still show a depth from before dlqd first saw the queue.
const STATISTICS_LAG: Span = Span::from_secs(10);
/// How long dlqd waits for a tap that is out of reach but still collects. After that it counts from depth.
/// A longer wait would keep more job types and causes, but would delay alerts.
const TAP_GRACE: Span = Span::from_mins(1);
/// How long after a tap's return any uncounted deaths are dated to the time when the tap was away.
const GAP_MEMORY: Span = Span::from_mins(5);
/// A death's own time is used only if its copy arrives later than this. The broker writes whole seconds, so for a
/// prompt copy, dlqd's clock is more exact.
const LATE_DELIVERY: Span = Span::from_secs(2);
/// How long a tap's leader must have differed from its DLQ's before the tap is replaced. It lets elections finish.
const MOVE_DELAY: Span = Span::from_secs(20);
/// How long a tap must have been idle before it is replaced. Deaths during the replacement are counted from depth.
const MOVE_IDLE_TIME: Span = Span::from_secs(5);

pub struct Dlq {
    pub label: String,
    pub cursor: DlqCursor,
    pub tap: Option<Tap>,
    /// Why the planned tap is not being read.
    pub tap_failure: Option<TapFailure>,
    /// How many polls remain before a tap that the broker refused is tried again.
    pub polls_until_retry: u8,
    /// False if the broker ignored the leader that dlqd chose for the tap. Replacing the tap would then not help.
    pub can_choose_leader: bool,
    pub peek: PeekProgress,
    /// Since when the tap has had another leader than the DLQ.
    other_leader_since: Option<Time>,
    /// The exact depth when dlqd first saw the queue. It is reported until the statistics have caught up.
    first_depth: Option<u64>,
    steady_depth: SteadyDepth,
    /// The time up to which deaths have been counted from depth, or by reading the DLQ.
    pub counted_until: Time,
    /// The last period in which nobody read the tap.
    gap: Option<Interval>,
    copies: CountedCopies,
    /// Whether every arrival was being seen at the previous poll, or before the restart.
    was_followed: bool,
    last_saved: Option<DlqCursor>,
    last_reported: Option<QueueState>,
}

pub struct TapFailure {
    reason: String,
    since: Time,
}

/// What is needed to make sense of a tap's delivery.
pub struct DeliveryContext<'a> {
    pub vhost: &'a Vhost,
    pub source: &'a RabbitMq,
    pub fingerprint_key: u64,
}

impl Dlq {
    /// Starts on a queue that dlqd has not seen before. `polled_at` is the time of the previous poll.
    pub fn new(vhost: &Vhost, queue: &RabbitQueue, exact_depth: Option<u64>, polled_at: Time) -> Self {
        let cursor = DlqCursor { vhost: vhost.name.clone(), name: queue.name.clone(), ..DlqCursor::default() };
        Self { first_depth: exact_depth, ..Self::from_cursor(&queue.label, cursor, polled_at) }
    }

    /// Continues from what an earlier watch saved.
    pub fn resume(
        label: &str,
        cursor: DlqCursor,
        saved: &BTreeMap<String, String>,
        polled_at: Time,
    ) -> Result<Self, SourceError> {
        let mut dlq = Self::from_cursor(label, cursor, polled_at);
        dlq.copies = CountedCopies::load(saved, label)?;
        dlq.peek.known = PeekedMessages::load(saved, label)?;
        Ok(dlq)
    }

    fn from_cursor(label: &str, cursor: DlqCursor, polled_at: Time) -> Self {
        Self {
            label: label.to_owned(),
            was_followed: true,
            cursor,
            tap: None,
            tap_failure: None,
            polls_until_retry: 0,
            can_choose_leader: true,
            peek: PeekProgress::default(),
            other_leader_since: None,
            first_depth: None,
            steady_depth: SteadyDepth::default(),
            counted_until: polled_at,
            gap: None,
            copies: CountedCopies::default(),
            last_saved: None,
            last_reported: None,
        }
    }

    /// Records the messages that were in the queue before dlqd watched it. They are not inflow.
    pub fn take_backlog(&mut self, depth: u64, feed: &mut Feed, now: Time) {
        self.cursor.account.take_backlog(depth, now);
        self.cursor.removals.on_arrivals(depth, now);
        feed.backlog_read(&self.label, None);
    }

    pub fn on_tap_opened(&mut self, tap: Tap, feed: &mut Feed, now: Time) {
        if tap.start != TapStart::Resumed {
            // While there was no tap, arrivals may have hidden removals.
            feed.set_status_of_all(&self.label, LetterStatus::Unknown);
            self.cursor.fully_seen = None;
        }
        let last_read_at = self.cursor.fully_seen.map_or(self.counted_until, |seen| seen.until);
        self.gap = Some(Interval { from: last_read_at.min(now), until: now });
        self.cursor.tap_is_uncounted = tap.lifetime.outlives_connection();
        self.copies.expect_redeliveries();
        self.tap = Some(tap);
        self.tap_failure = None;
    }

    pub fn on_tap_failed(&mut self, reason: String, now: Time) {
        if self.tap_failure.as_ref().is_none_or(|known| known.reason != reason) {
            tracing::warn!("no tap on {}, so it is counted from depth: {reason}", self.label);
        }
        let since = self.tap_failure.as_ref().map_or(now, |known| known.since);
        self.tap = None;
        self.tap_failure = Some(TapFailure { reason, since });
    }

    /// Whether to replace the tap now, to give it the DLQ's leader. Call this at each poll.
    pub fn should_move_tap(&mut self, has_other_leader: bool, now: Time) -> bool {
        if !has_other_leader || !self.can_choose_leader {
            self.other_leader_since = None;
            return false;
        }
        let since = *self.other_leader_since.get_or_insert(now);
        let is_idle = |tap: &Tap| tap.last_delivery_at.is_none_or(|at| now - at >= MOVE_IDLE_TIME);
        now - since >= MOVE_DELAY && self.tap.as_ref().is_some_and(is_idle)
    }

    /// Counts a copy that the tap delivered, unless it was counted before.
    pub fn on_delivery(&mut self, message: &AmqpMessage, context: &DeliveryContext<'_>, feed: &mut Feed) {
        let now = Time::now();
        let Some(tap) = &mut self.tap else { return };
        tap.unacked = Some(message.tag);
        tap.delivered += 1;
        tap.last_delivery_at = Some(now);
        let Some(queue) = context.vhost.queues.get(&self.cursor.name) else { return };
        if tap.lifetime.outlives_connection() {
            let fingerprint = message.fingerprint(context.fingerprint_key, tap.queue_type);
            // A purge misses the copies that a lost connection still holds. They were counted from depth too.
            if message.redelivered && (tap.start == TapStart::Purged || self.copies.take_expected(fingerprint)) {
                return;
            }
            self.copies.remember(fingerprint, self.cursor.copies_counted);
            self.cursor.copies_counted = self.cursor.copies_counted.wrapping_add(1);
        }
        let gap = self.gap.unwrap_or(Interval { from: now, until: now });
        let raw = RawLetter::new(message, context.vhost, queue);
        let date = |stated| time_of_death(stated, tap, gap, now);
        self.cursor.count_death(&raw, date, context.source, feed);
    }

    /// Counts the deaths that the depth shows and no tap did, and reports the queue's state.
    pub fn on_poll(&mut self, vhost: &Vhost, plan: &TapPlan<'_>, source: &RabbitMq, feed: &mut Feed, now: Time) {
        let config = source.settings.config();
        self.cursor.had_feeder |= !plan.dlq.feeders.is_empty();
        let visibility = match (&self.tap, self.cursor.is_peeked) {
            (Some(_), _) => plan.visibility(),
            (None, true) => peek_visibility(plan.dlq, config).unwrap_or(Visibility::Partial),
            (None, false) => Visibility::DepthOnly,
        };
        let lag = self.tap_lag(now);
        match (lag, visibility) {
            (_, Visibility::Peeked) => {
                if let Some(until) = self.peek.read_until {
                    self.extend_fully_seen(until);
                }
            }
            (TapLag::Behind, _) if !self.cursor.is_peeked => {}
            (TapLag::CaughtUp, Visibility::Full) => self.extend_fully_seen(now),
            _ => self.cursor.fully_seen = None,
        }
        if lag == TapLag::NoTap || self.cursor.is_peeked {
            self.cursor.tap_is_uncounted = false;
        }
        let depth = self.steady_depth.read(plan.dlq, self.cursor.account.believed_depth(), now);
        if let Some(depth) = depth {
            if self.cursor.account.first_seen().is_none() {
                self.take_backlog(depth, feed, now);
            }
            let uncounted = self.cursor.account.read(depth, lag, now);
            if uncounted > 0 {
                let period = self.period_of_unseen_deaths(visibility, now);
                self.count_unseen(vhost.sole_origin(plan.dlq), uncounted, period, feed);
            }
            let is_waiting_for_tap = lag == TapLag::Behind && self.tap.is_none();
            if !is_waiting_for_tap {
                self.counted_until = now;
            }
        }
        self.report_statuses(plan.dlq, depth, source, feed, now);
        self.report(plan, visibility, depth, feed, now);
    }

    /// Reports what the depth says about the dead letters that were seen. A read of the DLQ itself says more.
    fn report_statuses(
        &mut self,
        queue: &RabbitQueue,
        depth: Option<u64>,
        source: &RabbitMq,
        feed: &mut Feed,
        now: Time,
    ) {
        let Some(depth) = depth else { return };
        let own_removals = source.own_removals.take(&self.label);
        let mut status = self.cursor.removals.read(depth, own_removals, queue.limit("max-length"), now);
        // An arrival that dlqd does not see can hide a removal.
        let is_followed = self.tap.is_some() || self.cursor.is_peeked;
        if self.was_followed && !is_followed {
            status = status.or(Some(LetterStatus::Unknown));
        }
        self.was_followed = is_followed;
        if let Some(status) = status
            && !self.cursor.is_peeked
        {
            feed.set_status_of_all(&self.label, status);
        }
    }

    fn extend_fully_seen(&mut self, until: Time) {
        let from = self.cursor.fully_seen.map_or(until, |seen| seen.from);
        self.cursor.fully_seen = Some(Interval { from, until });
    }

    fn tap_lag(&self, now: Time) -> TapLag {
        let may_return = |failure: &TapFailure| self.cursor.tap_is_uncounted && now - failure.since < TAP_GRACE;
        match &self.tap {
            Some(tap) if tap.empty_at >= Some(now) => TapLag::CaughtUp,
            Some(_) => TapLag::Behind,
            // The next read of the DLQ will count whatever the depth shows.
            None if self.cursor.is_peeked => TapLag::Behind,
            None if self.tap_failure.as_ref().is_some_and(may_return) => TapLag::Behind,
            None => TapLag::NoTap,
        }
    }

    /// A tap with all the bindings can have missed deaths only while it was away.
    fn period_of_unseen_deaths(&self, visibility: Visibility, now: Time) -> Interval {
        match (visibility, self.gap) {
            (Visibility::Full, Some(gap)) if now - gap.until < GAP_MEMORY => gap,
            _ => Interval { from: self.counted_until.min(now), until: now },
        }
    }

    /// Counts deaths of which only the number is known. `origin` is the work queue that they must have come from.
    fn count_unseen(&mut self, origin: Option<&RabbitQueue>, count: u64, period: Interval, feed: &mut Feed) {
        if let Some(seen) = &mut self.cursor.fully_seen {
            seen.from = seen.from.max(period.until);
        }
        let origin = origin.map(|origin| origin.label.as_str());
        let letter = DeadLetter { queue: &self.label, origin, ..DeadLetter::default() };
        self.cursor.removals.on_arrivals(count, Time::now());
        self.cursor.account.count_rise(count, period, letter, feed);
    }

    fn report(&mut self, plan: &TapPlan<'_>, visibility: Visibility, depth: Option<u64>, feed: &mut Feed, now: Time) {
        let account = &self.cursor.account;
        let statistics_caught_up = depth >= self.first_depth || account.first_seen() < Some(now - STATISTICS_LAG);
        if depth.is_some() && statistics_caught_up {
            self.first_depth = None;
        }
        let depth = self.first_depth.or(depth);
        let mut oldest_at = if depth > Some(0) { account.oldest_arrival() } else { None };
        // The backlog is older than dlqd's first sight of it. Its first message may say by how much.
        if oldest_at.is_some()
            && oldest_at == account.first_seen()
            && let Some(published_at) = plan.dlq.head_published_at()
        {
            oldest_at = oldest_at.min(Some(published_at));
        }
        let is_durable = self.tap.as_ref().is_some_and(|tap| tap.lifetime == TapLifetime::Durable);
        let mut state = QueueState {
            advice: self.advice(plan, visibility),
            cover_seconds: is_durable.then(|| tap::TTL.seconds()),
            catches_up: is_durable || visibility == Visibility::Peeked,
            ..queue_state(plan.dlq, visibility, depth, oldest_at)
        };
        if visibility != Visibility::DepthOnly {
            self.cursor.format.describe(&mut state);
        }
        if self.last_reported.as_ref() != Some(&state) {
            feed.queue(state.clone());
            self.last_reported = Some(state);
        }
    }

    /// Returns why dlqd does not see every dead letter.
    fn advice(&self, plan: &TapPlan<'_>, visibility: Visibility) -> Option<String> {
        if self.cursor.is_peeked {
            let problem = "a length limit or a short TTL can drop dead letters before peek reads them";
            return (visibility == Visibility::Partial).then(|| problem.to_owned());
        }
        let tap_failure = self.tap_failure.as_ref().map(|failure| &failure.reason);
        tap_failure.or(self.peek.obstacle.as_ref()).or(plan.advice.as_ref()).cloned()
    }

    /// Adds to the feed's next commit whatever has changed since the last one.
    pub fn save(&mut self, feed: &mut Feed) {
        self.copies.save(feed, &self.label);
        if std::mem::take(&mut self.peek.is_unsaved) {
            if self.peek.known.is_empty() {
                feed.forget(PeekedMessages::key(&self.label));
            } else {
                feed.save_cursor(PeekedMessages::key(&self.label), &self.peek.known);
            }
        }
        if self.last_saved.as_ref() != Some(&self.cursor) {
            feed.save_cursor(DlqCursor::key(&self.label), &self.cursor);
            self.last_saved = Some(self.cursor.clone());
        }
    }

    /// Reports that the queue is gone, and deletes what was saved about it.
    pub fn forget(self, feed: &mut Feed) {
        feed.queue_gone(&self.label);
        feed.forget(DlqCursor::key(&self.label));
        feed.forget(PeekedMessages::key(&self.label));
        self.copies.forget(feed, &self.label);
    }
}

impl DlqCursor {
    /// Counts a dead letter that dlqd has read, and reports the failure of the replay that it came back from.
    /// `date` is given the time of death that the message states, and returns the time to record.
    pub fn count_death(
        &mut self,
        raw: &RawLetter<'_>,
        date: impl FnOnce(Option<Time>) -> Time,
        source: &RabbitMq,
        feed: &mut Feed,
    ) {
        let now = Time::now();
        let reading = raw.reading();
        let letter = ParsedLetter::new(raw, &reading, &source.settings.source);
        let at = date(letter.died_at);
        let dead = letter.dead_letter(at);
        feed.died(&dead);
        if source.settings.source.keep.is_empty() && feed.wants_field_names(dead.queue, dead.job_type) {
            feed.field_names(dead.queue, dead.job_type, reading.payload_or_body());
        }
        self.account.add_arrivals(1, at);
        self.removals.on_arrivals(1, now);
        raw.note_format(&reading, &mut self.format, now);

        let mut replay_id = letter.replay_id.clone();
        let mut awaited = source.awaited();
        if !awaited.is_empty() {
            let hash = feed.identity(reading.fingerprint());
            replay_id = awaited.take(feed, hash, replay_id.as_deref(), now).or(replay_id);
        }
        if let Some(replay_id) = replay_id.as_deref() {
            let DeadLetter { queue, job_type, id, .. } = dead;
            let replay_id = Some(replay_id);
            feed.replay_ended(&ReplayEnded { queue, at, job_type, id, outcome: Outcome::Failed, replay_id });
        }
    }
}

/// Dates the copy that `tap` has just delivered. `stated` is the time of death that the message itself gives, and
/// `gap` is the last period in which nobody read the tap.
fn time_of_death(stated: Option<Time>, tap: &Tap, gap: Interval, now: Time) -> Time {
    let share_of_backlog = tap.share_of_backlog();
    // A time from before the tap was last empty is that of an earlier death, or comes from a clock that is wrong.
    let earliest = tap.empty_at.unwrap_or(gap.from).floor(Span::from_secs(1));
    let at = match (stated, share_of_backlog) {
        (Some(at), _) if at >= earliest && (share_of_backlog.is_some() || now - at > LATE_DELIVERY) => at,
        (_, Some(share)) => gap.from + Span::from_millis(((gap.until - gap.from).millis() as f64 * share) as i64),
        (_, None) => now,
    };
    at.min(now)
}

/// Builds a DLQ's state from its depth and from the estimated arrival of its oldest message.
pub fn queue_state(
    queue: &RabbitQueue,
    visibility: Visibility,
    depth: Option<u64>,
    oldest_at: Option<Time>,
) -> QueueState {
    // A message that expires into another queue is not lost.
    let drops_expired = queue.kind != QueueType::Stream && queue.targets.iter().all(|target| *target == queue.name);
    let ttl = if drops_expired { queue.ttl() } else { None };
    QueueState {
        queue: queue.label.as_str().into(),
        depth,
        oldest_at,
        oldest_estimated: oldest_at.is_some(),
        expires_at: oldest_at.zip(ttl).map(|(oldest, ttl)| oldest + ttl),
        inflow: visibility.inflow(),
        sees: visibility.describe(),
        ..QueueState::default()
    }
}
