//! The totals of one queue. A queue has job types, and a job type has one series for each of its causes.
//!
//! The ledger stores each queue, job type and series as a record of its own, without the fields marked `skip`.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Histogram;
use super::limiter::QueueLabels;
use crate::ledger::Record;
use crate::model::{Cause, CauseId, Inflow, Name, QueueState, Span, Time};

const MINUTE: Span = Span::from_mins(1);

/// The totals of a dead letter queue, and what its source says about it now.
#[derive(Default, Serialize, Deserialize)]
pub struct QueueTotals {
    pub id: i64,
    pub source: Name,
    pub queue: Name,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<Name>,
    /// True when the queue is past the cap on labels, so that `/metrics` counts it under `other`.
    #[serde(default)]
    pub unlabelled: bool,
    /// The number of dead letters whose cause this queue had seen before.
    pub repeats: u64,
    /// The number of reports of a death that was already counted.
    pub duplicates: u64,
    /// The number of broker events that dlqd could not read.
    pub missed: u64,
    /// The number of dead letters that the broker's retention deleted.
    pub expired: u64,
    /// When the queue was deleted, or stopped being watched.
    pub gone_at: Option<Time>,
    /// What the source last said about the counts. It is stored, so that it also holds while the source is down.
    #[serde(default)]
    pub inflow: Inflow,
    /// When dlqd last found that it had missed events.
    #[serde(default)]
    pub last_missed_at: Option<Time>,
    /// When the source last came back after a time in which dlqd could not observe it.
    #[serde(default)]
    pub last_gap_ended_at: Option<Time>,
    /// True while dlqd cannot observe the source.
    #[serde(skip)]
    pub unobserved: bool,
    #[serde(skip)]
    pub audit: AuditProgress,
    /// The source's latest report. It is `None` before the first report, and for pushed events.
    #[serde(skip)]
    pub state: Option<QueueState>,
    #[serde(skip)]
    pub job_types: HashMap<Name, JobTypeTotals>,
    #[serde(skip)]
    pub(super) labels: QueueLabels,
    /// True when the queue or something in it has changed since it was saved.
    #[serde(skip)]
    pub(super) changed: bool,
    /// The records of job types and series that were merged into `other`. The next save deletes them.
    #[serde(skip)]
    pub(super) merged_records: Vec<(Record, i64)>,
}

/// Whether the source's latest audit covered a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AuditProgress {
    #[default]
    NotAudited,
    /// The queue was known when the audit that is now running began.
    Running,
    Audited,
}

/// The totals of one job type in one queue.
#[derive(Default, Serialize, Deserialize)]
pub struct JobTypeTotals {
    pub id: i64,
    pub queue_id: i64,
    pub job_type: Name,
    /// True when the job type is past a cap on labels, so that `/metrics` counts it under `other`.
    #[serde(default)]
    pub unlabelled: bool,
    /// The number of replays with each outcome, in the order of `Outcome::ALL`.
    pub replays: [u64; 3],
    pub since_first_failure: Histogram,
    pub since_enqueue: Histogram,
    /// The names of the fields in a recent payload. They are read only while the source keeps no field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub payload_fields: Vec<String>,
    #[serde(skip)]
    pub causes: HashMap<CauseId, Series>,
    #[serde(skip)]
    pub(super) changed: bool,
}

/// The totals of one cause in one job type.
#[derive(Serialize, Deserialize)]
pub struct Series {
    pub id: i64,
    pub job_id: i64,
    pub cause: Arc<Cause>,
    /// True when the cause is past a cap on labels, so that `/metrics` counts it under `other`.
    #[serde(default)]
    pub unlabelled: bool,
    /// The number of deaths since dlqd first watched the source.
    pub dead_letters: u64,
    /// The number of dead letters that were already there at that time.
    pub backlog: u64,
    pub first_seen: Time,
    pub last_seen: Time,
    pub first_version: Option<Name>,
    /// The number of dlqd's own replays with each outcome, in the order of `Outcome::ALL`.
    #[serde(default)]
    pub replays: [u64; 3],
    /// The start and the count of each minute of the last hour that had a death, oldest first.
    #[serde(skip)]
    minutes: VecDeque<(Time, u64)>,
    #[serde(skip)]
    pub(super) changed: bool,
}

impl QueueTotals {
    /// Marks the queue to be stored at the next save, and returns it for the change.
    pub(super) fn mark_changed(&mut self) -> &mut Self {
        self.changed = true;
        self
    }

    /// Takes in the source's latest report.
    pub fn set_state(&mut self, state: QueueState) {
        self.inflow = state.inflow;
        self.state = Some(state);
        self.gone_at = None;
    }

    /// Marks the queue as unobserved, and forgets the figures that may change while dlqd cannot see them.
    pub fn set_unobserved(&mut self) {
        self.unobserved = true;
        if let Some(state) = &mut self.state {
            state.depth = None;
            state.oldest_at = None;
            state.expires_at = None;
            state.cover_seconds = None;
        }
    }

    /// Marks the queue as deleted, or as no longer watched.
    pub fn set_gone(&mut self, now: Time) {
        self.state = None;
        self.audit = AuditProgress::NotAudited;
        self.gone_at.get_or_insert(now);
    }

    /// Whether every death of the last hour is known to have been counted.
    pub fn is_last_hour_complete(&self, now: Time) -> bool {
        self.is_complete_since(start_of_last_hour(now))
    }

    /// Whether every death since a time is known to have been counted.
    pub fn is_complete_since(&self, since: Time) -> bool {
        let is_recent = |time: Option<Time>| time.is_some_and(|time| time >= since);
        let catches_up = self.state.as_ref().is_some_and(|state| state.catches_up);
        let has_gap = self.unobserved || (is_recent(self.last_gap_ended_at) && !catches_up);
        !has_gap && !is_recent(self.last_missed_at) && self.inflow != Inflow::LowerBound
    }

    /// The number of dead letters that retention deleted. `None` when the source gives no sign that it would know.
    pub fn known_expired(&self) -> Option<u64> {
        let watches_expiry = self.state.as_ref().is_some_and(|state| state.expires_at.is_some());
        (self.expired > 0 || watches_expiry).then_some(self.expired)
    }

    /// Each series that has a dead letter, with its queue and job type.
    pub fn series(&self) -> impl Iterator<Item = (&Self, &JobTypeTotals, &Series)> {
        let all = self.job_types.values().flat_map(move |job| job.causes.values().map(move |it| (self, job, it)));
        all.filter(|(_, _, series)| series.total() > 0)
    }
}

impl JobTypeTotals {
    pub fn dead_letters(&self) -> u64 {
        self.causes.values().map(|series| series.dead_letters).sum()
    }

    /// Whether the job type has had a dead letter or a replay. Others are known only from their throughput.
    pub fn has_failed(&self) -> bool {
        self.causes.values().any(|series| series.total() > 0) || self.replays != [0; 3]
    }

    /// Adds the replays and times of `other` to these, but not its series.
    pub fn add_replays_and_times(&mut self, other: &Self) {
        add_outcomes(&mut self.replays, other.replays);
        self.since_first_failure.merge(&other.since_first_failure);
        self.since_enqueue.merge(&other.since_enqueue);
        self.changed = true;
    }
}

impl Series {
    pub(super) fn new(id: i64, job_id: i64, cause: Arc<Cause>) -> Self {
        Self {
            id,
            job_id,
            cause,
            unlabelled: false,
            dead_letters: 0,
            backlog: 0,
            first_seen: Time::MAX,
            last_seen: Time::EPOCH,
            first_version: None,
            replays: [0; 3],
            minutes: VecDeque::new(),
            changed: true,
        }
    }

    /// The number of dead letters, backlog included.
    pub(super) fn total(&self) -> u64 {
        self.dead_letters + self.backlog
    }

    /// Adds deaths to the counts by minute, if they happened in the last hour.
    pub(super) fn add_to_last_hour(&mut self, at: Time, count: u64, now: Time) {
        let oldest = start_of_last_hour(now);
        while self.minutes.pop_front_if(|(start, _)| *start < oldest).is_some() {}
        let minute = at.floor(MINUTE);
        if minute >= oldest {
            match self.minutes.binary_search_by_key(&minute, |(start, _)| *start) {
                Ok(index) => self.minutes[index].1 += count,
                Err(index) => self.minutes.insert(index, (minute, count)),
            }
        }
    }

    /// Each minute of the last hour that had a death: its index from 0 to 59, and its count.
    pub(super) fn last_hour_by_minute(&self, now: Time) -> impl Iterator<Item = (usize, u64)> {
        let oldest = start_of_last_hour(now);
        let recent = self.minutes.iter().filter(move |(start, _)| (oldest..=now).contains(start));
        recent.map(move |(start, count)| (((*start - oldest).millis() / MINUTE.millis()) as usize, *count))
    }

    pub(super) fn last_hour(&self, now: Time) -> u64 {
        self.last_hour_by_minute(now).map(|(_, count)| count).sum()
    }

    /// Adds the counts of `other` to these.
    pub(super) fn merge(&mut self, other: &Self, now: Time) {
        self.dead_letters += other.dead_letters;
        self.backlog += other.backlog;
        add_outcomes(&mut self.replays, other.replays);
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
        for (minute, count) in &other.minutes {
            self.add_to_last_hour(*minute, *count, now);
        }
        self.changed = true;
    }
}

/// Adds counts of replays to others, outcome by outcome.
pub(super) fn add_outcomes(counts: &mut [u64; 3], added: [u64; 3]) {
    for (count, added) in counts.iter_mut().zip(added) {
        *count += added;
    }
}

/// "The last hour" is the current minute and the 59 before it.
pub(super) fn start_of_last_hour(now: Time) -> Time {
    now.floor(MINUTE) - Span::from_mins(59)
}
