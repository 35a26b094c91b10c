//! A series: the dead letters of one job type, or of one cause within a job type.
//!
//! It holds their history, the baseline that was learned from it, and the current anomaly if there is one.
//! Where a method takes `job_type`, that is the series of the whole job type if this one is a cause's.
//!
//! The constants here are estimates. They are checked on simulated histories, and not fitted to real traffic.

use serde::{Deserialize, Serialize};

use super::gate::ScanGate;
use super::ongoing::Anomaly;
use super::window::LONGEST_WINDOW;
use crate::detect::inflow::baseline::batches::BatchFinder;
use crate::detect::inflow::baseline::history::{HISTORY_LENGTH, SLOT, SlotHistory};
use crate::detect::inflow::baseline::model::{Baseline, PRIOR_BURSTINESS};
use crate::detect::inflow::baseline::recent::RecentClumps;
use crate::detect::inflow::baseline::tail::{Tail, TailSource};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::periods::{Periods, TimeRange};
use crate::model::{Death, Name, Span, Time, layout};

/// A dead letter that arrives later than this is treated as part of the past. A longer time would alert on
/// anomalies that have already ended, and a shorter time would delay alerts from slow sources.
pub const STALE_AFTER: Span = Span::from_mins(2);
/// Some sources see only that a queue's depth rose. Those dead letters happened up to about this long before.
/// A longer time makes such a rise look slower.
pub const POLL_DELAY: Span = Span::from_secs(15);
/// A shorter unobserved period is not left out of the baseline, because that would cost a whole five-minute slot.
const MIN_GAP_TO_LEAVE_OUT: Span = Span::from_secs(30);
/// The longest time before a baseline is learned again. A shorter time follows changes sooner, but costs more work.
const MAX_BASELINE_AGE: Span = Span::from_hours(12);
/// The most burstiness that a cause takes over from its job type. More would hide a flood of a new cause.
const MAX_INHERITED_BURSTINESS: f64 = 5.0;
/// A cause with less history than this uses the batches of its job type. It covers one run of a weekly batch.
const OWN_BATCHES_AFTER: Span = Span::from_days(8);
/// The lead that a version needs to count as the series' version, and the most lead that it can build up.
const MIN_VERSION_LEAD: u8 = 2;
const MAX_VERSION_LEAD: u8 = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct InflowSeries {
    pub history: SlotHistory,
    pub recent: RecentClumps,
    pub baseline: Option<Box<Baseline>>,
    pub anomaly: Option<Box<Anomaly>>,
    /// Nothing is known of this series before this time, even if more is known of its queue.
    pub known_since: Time,
    /// The time of its latest dead letter.
    pub last_death_at: Time,
    /// When dlqd last received one of its dead letters, other than from the backlog.
    pub last_received_at: Time,
    /// The time of its latest dead letter from the backlog.
    pub(super) last_backlog_at: Option<Time>,
    pub(super) past_anomalies: Periods,
    /// The past anomalies that cannot have been a scheduled batch.
    non_batch_anomalies: Periods,
    /// Since when the decision about a surprising window has waited for a throughput report.
    pub awaiting_report_since: Option<Time>,
    pub(super) gate: ScanGate,
    /// When a dead letter last arrived far out of order, as happens in a catch-up over several partitions.
    pub(super) last_out_of_order_at: Time,
    /// Whether its dead letters are counted from rises in depth.
    is_polled: bool,
    /// The version on most of the latest dead letters, and its lead over the other versions.
    version: Option<Name>,
    version_lead: u8,
    /// The past anomalies that a deploy began and another deploy ended.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    fixed_anomalies: Periods,
}

/// The result of adding a dead letter to a series.
#[derive(Clone, Copy, Default)]
pub struct SeriesChange {
    /// Whether the history needed a new slot, which takes memory.
    pub added_slot: bool,
    /// Whether the series may now have an anomaly.
    pub needs_search: bool,
    pub is_new_clump: bool,
}

/// Whether an anomaly that has ended may turn out to have been the first run of a scheduled batch.
#[derive(Clone, Copy, PartialEq)]
pub enum PastAnomalyKind {
    PossibleBatch,
    NotBatch,
    /// It is no batch, and it did not recover by itself either.
    FixedByDeploy,
}

impl InflowSeries {
    pub fn new(known_since: Time) -> Self {
        Self { known_since, ..Self::default() }
    }

    pub fn add(&mut self, death: &Death, at: Time, now: Time) -> SeriesChange {
        let added_slot = now - at < HISTORY_LENGTH && self.history.add(at, death.count);
        let since_previous = at - self.last_death_at;
        self.last_death_at = self.last_death_at.max(at);
        if death.backlog {
            self.last_backlog_at = self.last_backlog_at.max(Some(at));
            return SeriesChange { added_slot, needs_search: false, is_new_clump: false };
        }
        self.last_received_at = now;
        self.is_polled |= death.count > 1;
        if self.last_death_at - at > STALE_AFTER {
            self.last_out_of_order_at = now;
        }
        self.count_version(&death.version);
        let size_before = self.recent.add(at, death.count);
        let is_new_clump = size_before == 0;
        if let Some(anomaly) = &mut self.anomaly {
            anomaly.deaths += f64::from(death.count);
            return SeriesChange { added_slot, needs_search: false, is_new_clump };
        }
        self.gate.add([death.count.into(), f64::from(is_new_clump)], since_previous);
        // A large clump is searched again only each time that it has grown by about a sixteenth.
        let step_bits = (size_before / 16).max(1).ilog2();
        let has_grown = size_before.saturating_add(death.count) >> step_bits != size_before >> step_bits;
        SeriesChange { added_slot, needs_search: self.gate.is_open(at) && (is_new_clump || has_grown), is_new_clump }
    }

    /// The version on most of the latest dead letters, if one is clearly ahead.
    pub fn version(&self) -> Option<&Name> {
        if self.version_lead >= MIN_VERSION_LEAD { self.version.as_ref() } else { None }
    }

    /// How long before its timestamp one of the dead letters may have happened.
    pub fn report_delay(&self) -> Span {
        if self.is_polled { POLL_DELAY } else { Span::ZERO }
    }

    /// Since when `recent` has received every dead letter. Those from the backlog are not in it.
    pub fn live_since(&self, context: &SeriesContext<'_>) -> Time {
        let backlog_end = self.last_backlog_at.unwrap_or_default().min(context.watched_since);
        context.known_since.max(self.known_since).max(backlog_end)
    }

    /// Starts an anomaly that ends with the latest dead letter, without a search. If the series already has an
    /// anomaly, that one is returned unchanged.
    pub fn declare_anomaly(
        &mut self,
        job_type: Option<&InflowSeries>,
        onset: Time,
        deaths: f64,
        context: &SeriesContext<'_>,
    ) -> &mut Anomaly {
        let mut period = self.training_period(context.known_since, context.watched_since, context.now);
        period.end = period.end.min(onset).max(period.start);
        let baseline = self.learn(period, job_type, &context.rule.observation.gaps);
        self.anomaly.get_or_insert_with(|| {
            let anomaly = Anomaly::declared(&baseline, onset, self.last_death_at, deaths);
            self.baseline = Some(Box::new(baseline));
            Box::new(anomaly)
        })
    }

    /// Declares an anomaly that is known only from an alert. If its dead letters are not known, it is assumed to have
    /// gone on until now.
    pub fn assume_anomaly(&mut self, onset: Time, deaths: f64, context: &SeriesContext<'_>) -> &mut Anomaly {
        if self.last_death_at < onset {
            self.last_death_at = context.now;
            self.last_received_at = context.now;
        }
        self.declare_anomaly(None, onset, deaths, context)
    }

    /// Ends the anomaly. Its period is kept out of future baselines, and its dead letters are not searched again.
    pub fn end_anomaly(&mut self, ended_at: Time, kind: PastAnomalyKind) {
        let Some(anomaly) = self.anomaly.take() else { return };
        let ended_at = ended_at.max(anomaly.onset);
        self.past_anomalies.push(anomaly.onset, ended_at);
        if kind != PastAnomalyKind::PossibleBatch {
            self.non_batch_anomalies.push(anomaly.onset, ended_at);
        }
        if kind == PastAnomalyKind::FixedByDeploy {
            self.fixed_anomalies.push(anomaly.onset, ended_at);
        }
        self.recent.groups.retain(|group| group.start > ended_at);
        self.recent.complete_since = ended_at;
        self.gate = ScanGate::default();
    }

    /// Learns a new baseline if there is none, or if the usable history has changed enough.
    pub fn refresh_baseline(&mut self, job_type: Option<&InflowSeries>, context: &SeriesContext<'_>) {
        let usable = self.training_period(context.known_since, context.watched_since, context.now);
        let is_fresh = self.baseline.as_deref().is_some_and(|baseline| {
            let learned = baseline.period;
            // A young baseline is learned again each time that the history has grown by a quarter.
            let max_age = Span::from_millis(learned.length().millis() / 4).clamp(SLOT, MAX_BASELINE_AGE);
            learned.start <= usable.start
                && usable.start - learned.start < MAX_BASELINE_AGE
                && usable.end - learned.end < max_age
        });
        if !is_fresh {
            self.baseline = Some(Box::new(self.learn(usable, job_type, &context.rule.observation.gaps)));
        }
    }

    /// The period that a baseline may be learned from. It is known completely, and it is too old for any window
    /// that is still tested for an anomaly. Time before the queue was watched is always old enough.
    pub fn training_period(&self, queue_known_since: Time, watched_since: Time, now: Time) -> TimeRange {
        let start = queue_known_since.max(self.known_since).max(self.history.trimmed_until).max(now - HISTORY_LENGTH);
        let latest = self.last_death_at.max(self.last_received_at - LONGEST_WINDOW).min(now);
        TimeRange { start, end: (latest - LONGEST_WINDOW).max(watched_since).max(start) }
    }

    /// Learns a baseline from a period, without its anomalies and the source's unobserved `gaps`.
    pub fn learn(&self, period: TimeRange, job_type: Option<&InflowSeries>, gaps: &Periods) -> Baseline {
        let gaps = gaps.touching(period.start, period.end).filter(|gap| gap.length() >= MIN_GAP_TO_LEAVE_OUT);
        let current_anomaly = self.anomaly.as_ref().map(|anomaly| TimeRange { start: anomaly.onset, end: period.end });
        let left_out = gaps.chain(self.past_anomalies.touching(period.start, period.end)).chain(current_anomaly);
        // Until more is known, a cause is assumed to come in clumps as large as those of its job type.
        let inherited = job_type.and_then(|series| series.baseline.as_ref()).map_or(0.0, |it| it.clump_burstiness);
        Baseline::learn(&self.history, period, left_out, inherited.clamp(PRIOR_BURSTINESS, MAX_INHERITED_BURSTINESS))
    }

    /// The finder for batches around `at`. A cause whose own past is unknown, as after causes were regrouped, may
    /// be any part of its job type's batches, so it uses those.
    pub fn batch_finder<'a>(
        &'a self,
        baseline: &'a Baseline,
        job_type: Option<&'a InflowSeries>,
        at: Time,
    ) -> BatchFinder<'a> {
        if let Some(job_type) = job_type
            && self.known_since > job_type.known_since
            && at - self.known_since < OWN_BATCHES_AFTER
            && let Some(baseline) = job_type.baseline.as_deref()
        {
            return job_type.batch_finder(baseline, None, at);
        }
        BatchFinder { history: &self.history, baseline, non_batch_anomalies: &self.non_batch_anomalies }
    }

    /// The tail of the history before `until`. It is `None` if the baseline has seen less than `min_history`.
    pub fn tail(&self, job_type: Option<&InflowSeries>, until: Time, min_history: Span) -> Option<Tail> {
        let baseline = self.baseline.as_deref().filter(|it| it.observed_seconds >= min_history.seconds())?;
        let source = TailSource {
            history: &self.history,
            baseline,
            batches: self.batch_finder(baseline, job_type, until),
            past_anomalies: &self.past_anomalies,
            fixed_anomalies: &self.fixed_anomalies,
        };
        Some(source.learn(until))
    }

    /// Tracks the most common version with a majority vote. Two other versions in a row replace the leader.
    fn count_version(&mut self, version: &Option<Name>) {
        if self.version == *version {
            self.version_lead = (self.version_lead + 1).min(MAX_VERSION_LEAD);
        } else {
            if self.version_lead <= 1 {
                self.version = version.clone();
            }
            self.version_lead = 1;
        }
    }
}
