//! All series of one job type: one for all its dead letters, and one for each of its causes.
//!
//! A cause's series shows a small new problem among many usual dead letters. The series of the whole job type
//! shows a problem that is spread over many causes. The constants here are estimates.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ongoing::Anomaly;
use super::search::{find_anomaly, startup_burst};
use super::series::InflowSeries;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::memory::InflowMemory;
use crate::detect::inflow::versions::SeenVersions;
use crate::model::{Cause, Death, Name, Span, Time};

/// The most causes with a series of their own in one job type. More take memory and time for each dead letter.
/// With fewer, a rare cause is forgotten sooner.
const MAX_CAUSES: usize = 64;
/// A burst in the first moments of watching is an anomaly if this much quiet follows it. A shorter time would
/// alert on a steady flow that is delivered every five seconds.
const QUIET_AFTER_STARTUP_BURST: Span = Span::from_secs(6);
/// The longest time to die that counts towards the average, so that one delayed job does not distort it.
const MAX_TIME_TO_DIE: Span = Span::from_mins(5);

#[derive(Default, Serialize, Deserialize)]
pub struct JobSeries {
    /// The series of all its dead letters.
    pub all: InflowSeries,
    pub causes: Vec<CauseSeries>,
    /// A cause that is not in `causes` may have had dead letters up to this time.
    pub forgotten_until: Time,
    /// The queue that producers write to, if that is another one.
    pub origin: Option<Name>,
    pub versions: SeenVersions,
    /// A moving average of the time from publishing a job to its dead letter.
    pub time_to_die: Span,
}

#[derive(Serialize, Deserialize)]
pub struct CauseSeries {
    pub cause: Arc<Cause>,
    pub series: InflowSeries,
}

/// Which series must be searched for an anomaly after a dead letter was added.
#[derive(Clone, Copy)]
pub struct PendingSearch {
    all: bool,
    /// The index of the dead letter's cause, or `None` if there was no room for it.
    cause_index: Option<usize>,
    cause: bool,
}

impl JobSeries {
    pub fn new(known_since: Time) -> Self {
        Self { all: InflowSeries::new(known_since), forgotten_until: known_since, ..Self::default() }
    }

    pub fn add(&mut self, death: &Death, at: Time, now: Time, memory: &mut InflowMemory) -> PendingSearch {
        if self.origin != death.origin && (death.origin.is_some() || !death.backlog) {
            self.origin = death.origin.clone();
        }
        if !death.backlog
            && let Some(enqueued_at) = death.enqueued_at
        {
            let time_to_die = (at - enqueued_at).min(MAX_TIME_TO_DIE);
            self.time_to_die = Span::from_millis((3 * self.time_to_die.millis() + time_to_die.millis()) / 4);
        }
        self.versions.add(&death.version, at);
        let change = self.all.add(death, at, now);
        memory.slots += usize::from(change.added_slot);
        let cause_index = self.find_or_add_cause(&death.cause, at, memory);
        let mut pending = PendingSearch { all: change.needs_search, cause_index, cause: false };
        if let Some(index) = cause_index {
            let change = self.causes[index].series.add(death, at, now);
            memory.slots += usize::from(change.added_slot);
            pending.cause = change.needs_search;
        }
        pending
    }

    /// Searches the series that a dead letter was added to. `marked_resolved_at` is set if its cause is back after
    /// being marked as resolved. Returns whether an anomaly was found, or may be found in a later review.
    pub fn search(
        &mut self,
        pending: PendingSearch,
        marked_resolved_at: Option<Time>,
        context: &SeriesContext<'_>,
    ) -> bool {
        let began_waiting = |series: &InflowSeries| series.awaiting_report_since == Some(context.now);
        let mut needs_review = pending.all && find_anomaly(&mut self.all, None, context);
        needs_review |= began_waiting(&self.all);
        if let Some(index) = pending.cause_index {
            let series = &mut self.causes[index].series;
            if pending.cause {
                needs_review |= find_anomaly(series, Some(&self.all), context);
                needs_review |= began_waiting(series);
            }
            if marked_resolved_at.is_some() {
                let anomaly = series.declare_anomaly(Some(&self.all), series.last_death_at, 1.0, context);
                anomaly.marked_resolved_at = marked_resolved_at;
                needs_review = true;
            }
        }
        needs_review || startup_burst(&self.all, context).is_some()
    }

    /// Takes up the searches that were waiting for a throughput report, or for quiet after a burst at startup.
    /// If some must still wait, it returns when to call it again.
    pub fn resume_searches(&mut self, context: &SeriesContext<'_>) -> Option<Time> {
        if self.all.awaiting_report_since.is_some() {
            find_anomaly(&mut self.all, None, context);
        }
        for CauseSeries { series, .. } in &mut self.causes {
            if series.awaiting_report_since.is_some() {
                find_anomaly(series, Some(&self.all), context);
            }
        }
        let mut burst_decided_at = None;
        if let Some(burst) = startup_burst(&self.all, context) {
            if context.now - self.all.last_death_at >= QUIET_AFTER_STARTUP_BURST {
                self.all.declare_anomaly(None, burst.start, burst.deaths.into(), context);
            } else {
                burst_decided_at = Some(self.all.last_death_at + QUIET_AFTER_STARTUP_BURST);
            }
        }
        let is_awaiting_report = self.iter().any(|series| series.awaiting_report_since.is_some());
        let next_report_check = is_awaiting_report.then(|| context.now + Span::from_secs(1));
        burst_decided_at.into_iter().chain(next_report_check).min()
    }

    /// Every series, starting with that of the whole job type.
    pub fn iter(&self) -> impl Iterator<Item = &InflowSeries> {
        std::iter::once(&self.all).chain(self.causes.iter().map(|cause| &cause.series))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut InflowSeries> {
        std::iter::once(&mut self.all).chain(self.causes.iter_mut().map(|cause| &mut cause.series))
    }

    /// Forgets the causes, because errors are grouped differently from now on. The series of the whole job type
    /// keeps its past, and takes over the earliest anomaly of a cause.
    pub fn on_regrouped(&mut self, now: Time) {
        let anomalies = std::mem::take(&mut self.causes).into_iter().filter_map(|cause| cause.series.anomaly);
        if self.all.anomaly.is_none()
            && let Some(earliest) = anomalies.min_by_key(|anomaly| anomaly.onset)
            && let Some(baseline) = self.all.baseline.as_deref()
        {
            self.all.anomaly =
                Some(Box::new(Anomaly::declared(baseline, earliest.onset, earliest.found_at, earliest.deaths)));
        }
        self.forgotten_until = now;
    }

    /// The index of a cause in `causes`. If there is no room, a new cause replaces one that has no anomaly.
    fn find_or_add_cause(&mut self, cause: &Arc<Cause>, at: Time, memory: &mut InflowMemory) -> Option<usize> {
        // A source shares one copy of each cause, so comparing pointers is usually enough.
        let same_copy = self.causes.iter().position(|known| Arc::ptr_eq(&known.cause, cause));
        if let Some(index) = same_copy.or_else(|| self.causes.iter().position(|known| known.cause.id == cause.id)) {
            return Some(index);
        }
        if self.causes.len() < MAX_CAUSES && memory.has_room_for_series() {
            memory.series += 1;
            self.causes.reserve_exact(1);
        } else {
            // Errors that happened only once go first, so that a flood of them does not push out the known causes.
            let all_series = self.causes.iter().map(|known| &known.series).enumerate();
            let replaceable = all_series.filter(|(_, series)| series.anomaly.is_none());
            let Some((index, _)) =
                replaceable.min_by_key(|(_, series)| (series.history.len() > 1, series.last_death_at))
            else {
                self.forgotten_until = self.forgotten_until.max(at);
                return None;
            };
            let replaced = self.causes.swap_remove(index);
            self.forgotten_until = self.forgotten_until.max(replaced.series.last_death_at);
        }
        self.causes.push(CauseSeries { cause: cause.clone(), series: InflowSeries::new(self.forgotten_until) });
        Some(self.causes.len() - 1)
    }
}
