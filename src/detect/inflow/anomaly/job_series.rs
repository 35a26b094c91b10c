//! All series of one job type: one for all its dead letters, and one for each of its causes.
//!
//! A cause's series shows a small new problem among many usual dead letters. The series of the whole job type
//! shows a problem that is spread over many causes. The constants here are estimates.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bursts::find_gradual_rise;
use super::ongoing::{Anomaly, Comeback};
use super::search::{find_anomaly, startup_burst};
use super::series::{InflowSeries, SeriesChange};
use crate::detect::inflow::baseline::history::slot_at;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::memory::InflowMemory;
use crate::detect::inflow::versions::SeenVersions;
use crate::detect::roots::root_of;
use crate::model::{Cause, Death, Name, Root, Span, Time, layout};

/// The most causes with a series of their own in one job type. More take memory and time for each dead letter.
/// With fewer, a rare cause is forgotten sooner.
const MAX_CAUSES: usize = 64;
/// A burst in the first moments of watching is an anomaly if this much quiet follows it. A shorter time would
/// alert on a steady flow that is delivered every five seconds.
const QUIET_AFTER_STARTUP_BURST: Span = Span::from_secs(6);
/// The longest time to die that counts towards the average, so that one delayed job does not distort it.
const MAX_TIME_TO_DIE: Span = Span::from_mins(5);
/// A cause that comes back after this long begins anew. A shorter time takes more everyday errors for a new problem.
const INACTIVE_AFTER: Span = Span::from_hours(1);
/// A cause is rare if it had no dead letter in this long, apart from the last minutes. One dead letter of a rare
/// cause is evidence of an outage. A shorter time lets everyday errors clear a guilty deploy more often.
const RARE_IF_QUIET_FOR: Span = Span::from_hours(12);
const LAST_MINUTES: Span = Span::from_mins(5);
/// After a pause this long, the root of a failing server is found again. One cause may cover several addresses.
const ROOT_LIFETIME: Span = Span::from_mins(1);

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
    /// `None` if no error was recorded.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub root: Option<Root>,
    /// The time of its first dead letter after a long pause.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub active_since: Time,
}

/// How a dead letter has changed the series that it was added to.
#[derive(Clone, Copy)]
pub struct PendingSearch {
    all: SeriesChange,
    /// The index of the dead letter's cause, or `None` if there was no room for it.
    pub cause_index: Option<usize>,
    pub cause: SeriesChange,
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
        let mut pending = PendingSearch { all: change, cause_index, cause: SeriesChange::default() };
        if let Some(index) = cause_index {
            pending.cause = self.causes[index].add(death, at, now);
            memory.slots += usize::from(pending.cause.added_slot);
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
        let mut needs_review = search_series(&mut self.all, None, pending.all, context);
        if let Some(index) = pending.cause_index {
            let series = &mut self.causes[index].series;
            needs_review |= search_series(series, Some(&self.all), pending.cause, context);
            if let Some(marked_at) = marked_resolved_at {
                let at = series.last_death_at;
                let anomaly = series.declare_anomaly(Some(&self.all), at, 1.0, context);
                anomaly.marked_resolved_at = Some(marked_at);
                anomaly.comeback =
                    Some(Comeback { wall_time: context.rule.clock.to_wall(at), after_mark: at - marked_at });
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
    pub fn find_or_add_cause(&mut self, cause: &Arc<Cause>, at: Time, memory: &mut InflowMemory) -> Option<usize> {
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
        let series = InflowSeries::new(self.forgotten_until);
        self.causes.push(CauseSeries { cause: cause.clone(), series, root: None, active_since: at });
        Some(self.causes.len() - 1)
    }
}

/// Returns whether an anomaly was found, or the search has begun to wait for a throughput report.
fn search_series(
    series: &mut InflowSeries,
    job_type: Option<&InflowSeries>,
    change: SeriesChange,
    context: &SeriesContext<'_>,
) -> bool {
    (change.needs_search && find_anomaly(series, job_type, context))
        || (change.added_slot && find_gradual_rise(series, job_type, context))
        || series.awaiting_report_since == Some(context.now)
}

impl CauseSeries {
    pub fn has_matching_root(&self, other: Option<&Root>) -> bool {
        self.root.as_ref().zip(other).is_some_and(|(own, other)| own.matches(other))
    }

    /// The root, if it is a dependency and the latest dead letter is not an everyday one.
    pub fn unusually_failing_dependency(&self) -> Option<&Root> {
        let root = self.root.as_ref().filter(|root| root.is_dependency())?;
        let at = self.series.last_death_at;
        let earlier = self.series.history.range(slot_at(at - RARE_IF_QUIET_FOR), slot_at(at - LAST_MINUTES));
        (self.series.anomaly.is_some() || earlier.is_empty()).then_some(root)
    }

    fn add(&mut self, death: &Death, at: Time, now: Time) -> SeriesChange {
        let pause = at - self.series.last_death_at;
        if pause > INACTIVE_AFTER {
            self.active_since = at;
        }
        let may_have_changed = pause > ROOT_LIFETIME && self.series.anomaly.is_none();
        if self.root.as_ref().is_none_or(|root| may_have_changed && root.is_server_fault()) {
            self.root = root_of(&death.cause, &death.error);
        }
        self.series.add(death, at, now)
    }
}
