//! What dlqd knows of one dead letter queue.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::plan::sight;
use super::recent::Recent;
use super::tally::{Tally, TapLag};
use super::tap::{self, Tap};
use crate::intake::DeadLetter;
use crate::model::{Outcome, QueueState, Span, Time};
use crate::sources::rabbitmq::amqp::Message;
use crate::sources::rabbitmq::letter::Letter;
use crate::sources::rabbitmq::topology::{Kind, Queue, Vhost};
use crate::sources::{Feed, ReplayEnded, SourceConfig};

const KEY_PREFIX: &str = "queue/";
/// How long the statistics may show a depth from before the first sight.
const STATISTICS_LAG: Span = Span::from_secs(10);
/// How long a durable tap may be out of reach before its queue is counted from depth.
const DURABLE_GRACE: Span = Span::from_mins(1);
/// How long after a tap's return a shortfall is put down to its absence.
const GAP_MEMORY: Span = Span::from_mins(5);
/// A rise over a longer time is spread over it, so that catching up is not a burst.
const SPREAD_STEP: Span = Span::from_secs(20);
const MAX_SPREAD_STEPS: u64 = 500;
/// The broker's times are in whole seconds, so they are used only for a delivery that is later than this.
const LATE: Span = Span::from_secs(2);

/// Committed with the deaths that it accounts for.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub vhost: String,
    pub name: String,
    /// A work queue has dead-lettered into it, so it stays watched when that queue goes.
    pub fed: bool,
    /// The time in which a tap has seen every arrival.
    pub cover: Option<(Time, Time)>,
    /// What waits in its durable tap has not been counted from depth.
    pub tap_is_owed: bool,
    pub tally: Tally,
    tapped_count: usize,
}

impl Saved {
    pub fn all(saved: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, Self)> {
        saved.iter().filter_map(|(key, json)| Some((key.strip_prefix(KEY_PREFIX)?, serde_json::from_str(json).ok()?)))
    }

    pub fn of(saved: &BTreeMap<String, String>, label: &str) -> Option<Self> {
        serde_json::from_str(saved.get(&format!("{KEY_PREFIX}{label}"))?).ok()
    }
}

pub struct Dlq {
    pub label: String,
    pub saved: Saved,
    pub tap: Option<Tap>,
    /// Why the tap is not there, and since when.
    pub trouble: Option<(String, Time)>,
    /// How many polls to sit out before asking again for a tap that was refused.
    pub refused_for: u8,
    /// The exact depth at first sight.
    pub first_depth: Option<u64>,
    /// When depth was last read.
    read_at: Time,
    /// The last time without a consumer on the tap.
    gap: Option<(Time, Time)>,
    recent: Recent,
    committed: Option<Saved>,
    reported: Option<QueueState>,
}

impl Dlq {
    pub fn new(vhost: &Vhost, queue: &Queue, now: Time) -> Self {
        let saved = Saved { vhost: vhost.name.clone(), name: queue.name.clone(), ..Saved::default() };
        Self::resume(&queue.label, saved, &BTreeMap::new(), now)
    }

    pub fn resume(label: &str, saved: Saved, all: &BTreeMap<String, String>, read_at: Time) -> Self {
        let (label, recent) = (label.to_owned(), Recent::load(all, label));
        let (tap, trouble, refused_for, first_depth, gap, committed, reported) = Default::default();
        Self { label, saved, tap, trouble, refused_for, first_depth, read_at, gap, recent, committed, reported }
    }

    pub fn take_backlog(&mut self, depth: u64, feed: &mut Feed, now: Time) {
        self.saved.tally.take_backlog(depth, now);
        feed.backlog_read(&self.label, None);
    }

    /// `unbroken` says that the tap was there, and bound, while dlqd was away.
    pub fn tap_opened(&mut self, tap: Tap, unbroken: bool, now: Time) {
        let last_seen = self.saved.cover.map_or(self.read_at, |(_, until)| until);
        self.gap = Some((if unbroken { last_seen } else { self.read_at }.min(now), now));
        self.saved.cover = self.saved.cover.filter(|_| unbroken);
        self.saved.tap_is_owed = tap.durable;
        self.recent.expect_redeliveries();
        self.tap = Some(tap);
        self.trouble = None;
    }

    pub fn tap_failed(&mut self, reason: String, now: Time) {
        if self.trouble.as_ref().is_none_or(|(known, _)| *known != reason) {
            tracing::warn!("no tap on {}, so it is counted from depth: {reason}", self.label);
        }
        let since = self.trouble.take().map_or(now, |(_, since)| since);
        self.tap = None;
        self.trouble = Some((reason, since));
    }

    pub fn on_delivery(&mut self, message: &Message, vhost: &Vhost, config: &SourceConfig, feed: &mut Feed, key: u64) {
        let (Some(tap), now) = (&mut self.tap, Time::now()) else { return };
        tap.unacked = Some(message.tag);
        let waited = tap.next_place_in_backlog();
        let Some(queue) = vhost.queues.get(&self.saved.name) else { return };
        let counted = &mut self.saved.tapped_count;
        if tap.durable && !self.recent.admit(message.fingerprint(key), message.redelivered, counted) {
            return;
        }
        let letter = Letter::read(message, vhost, queue, config);
        let (gap_start, gap_end) = self.gap.unwrap_or((now, now));
        // A time from before the tap was last empty is of an earlier death, or from a clock that is off.
        let earliest = tap.empty_at.unwrap_or(gap_start).floor(Span::from_secs(1));
        let stated = letter.died_at.filter(|&at| at >= earliest && (waited.is_some() || now - at > LATE));
        let guessed = || Some(gap_start + Span::from_millis(((gap_end - gap_start).millis() as f64 * waited?) as i64));
        let at = stated.or_else(guessed).unwrap_or(now).min(now);

        let dead = letter.dead_letter(at);
        feed.died(&dead);
        self.saved.tally.arrived(1, at, at);
        if let Some(replay_id) = letter.replay_id.as_deref() {
            let DeadLetter { queue, job_type, id, .. } = dead;
            let outcome = Outcome::Failed;
            let replay_id = Some(replay_id);
            feed.replay_ended(&ReplayEnded { queue, at, job_type, id, outcome, replay_id });
        }
    }

    /// Counts what depth shows and no tap did. `whole` says that the tap has all the queue's bindings.
    pub fn on_poll(&mut self, vhost: &Vhost, queue: &Queue, whole: bool, feed: &mut Feed, now: Time) {
        let awaited = |(_, since): &(_, Time)| self.saved.tap_is_owed && now - *since < DURABLE_GRACE;
        let lag = match &self.tap {
            Some(tap) if tap.empty_at >= Some(now) => TapLag::CaughtUp,
            Some(_) => TapLag::Behind,
            None if self.trouble.as_ref().is_some_and(awaited) => TapLag::Behind,
            None => TapLag::NoTap,
        };
        match lag {
            TapLag::CaughtUp => self.saved.cover = whole.then(|| (self.saved.cover.map_or(now, |cover| cover.0), now)),
            TapLag::NoTap => (self.saved.cover, self.saved.tap_is_owed) = (None, false),
            TapLag::Behind => {}
        }
        let Some(depth) = queue.depth() else { return };
        if self.saved.tally.first_seen().is_none() {
            self.take_backlog(depth, feed, now);
        }
        let uncounted = self.saved.tally.read(depth, lag, now);
        if uncounted > 0 {
            let gap = self.gap.filter(|(_, end)| whole && self.tap.is_some() && now - *end < GAP_MEMORY);
            let (from, to) = gap.unwrap_or((self.read_at.min(now), now));
            self.saved.cover = self.saved.cover.map(|(since, until)| (since.max(to), until));
            self.count_unseen(vhost.sole_origin(queue), uncounted, (from, to), feed);
        }
        if lag != TapLag::Behind || self.tap.is_some() {
            self.read_at = now;
        }
    }

    fn count_unseen(&mut self, origin: Option<&Queue>, count: u64, (from, to): (Time, Time), feed: &mut Feed) {
        let steps = ((to - from).millis() / SPREAD_STEP.millis()).unsigned_abs().clamp(1, count.min(MAX_SPREAD_STEPS));
        let origin = origin.map(|origin| origin.label.as_str());
        for step in 0..steps {
            let share = count / steps + u64::from(step < count % steps);
            let at = from + Span::from_millis((to - from).millis() * (2 * step as i64 + 1) / (2 * steps as i64));
            let at = if to - from < SPREAD_STEP { to } else { at };
            let letter = DeadLetter { queue: &self.label, origin, at, ..DeadLetter::default() };
            feed.died_many(&letter, share.try_into().unwrap_or(u32::MAX));
            self.saved.tally.arrived(share, at, at);
        }
    }

    pub fn report(&mut self, queue: &Queue, shortfall: Option<String>, feed: &mut Feed, now: Time) {
        let tally = &self.saved.tally;
        if queue.depth().is_some()
            && (queue.depth() >= self.first_depth || tally.first_seen() < Some(now - STATISTICS_LAG))
        {
            self.first_depth = None;
        }
        let depth = self.first_depth.or(queue.depth());
        let oldest_at = tally.oldest().filter(|_| depth.is_some_and(|depth| depth > 0)).map(|(at, backlog)| {
            queue.head_published_at().filter(|_| backlog).map_or(at, |published| published.min(at))
        });
        let (sees, inflow) = sight(self.tap.is_some(), shortfall.is_none());
        let state = QueueState {
            inflow,
            sees: sees.into(),
            advice: self.trouble.as_ref().map(|(reason, _)| reason.clone()).or(shortfall),
            cover_seconds: self.tap.as_ref().filter(|tap| tap.durable).map(|_| tap::TTL.seconds()),
            ..state(queue, depth, oldest_at)
        };
        if self.reported.as_ref() != Some(&state) {
            feed.queue(self.reported.insert(state).clone());
        }
    }

    pub fn save(&mut self, feed: &mut Feed) {
        self.recent.save(feed, &self.label);
        if self.committed.as_ref() != Some(&self.saved) {
            let json = serde_json::json!(self.committed.insert(self.saved.clone()));
            feed.save(format!("{KEY_PREFIX}{}", self.label), json.to_string());
        }
    }

    pub fn forget(self, feed: &mut Feed) {
        feed.queue_gone(&self.label);
        feed.forget(format!("{KEY_PREFIX}{}", self.label));
        self.recent.forget(feed, &self.label);
    }
}

/// What follows from a queue's depth and the estimated arrival of its oldest message.
pub fn state(queue: &Queue, depth: Option<u64>, oldest_at: Option<Time>) -> QueueState {
    let ttl = queue.ttl().filter(|_| queue.kind != Kind::Stream && queue.targets.iter().all(|to| *to == queue.name));
    QueueState {
        queue: queue.label.as_str().into(),
        depth,
        oldest_at,
        oldest_estimated: oldest_at.is_some(),
        expires_at: oldest_at.zip(ttl).map(|(oldest, ttl)| oldest + ttl),
        ..QueueState::default()
    }
}
