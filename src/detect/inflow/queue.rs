//! One queue's job types, and how far back its quiet can be trusted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::super::sight::Watch;
use super::Usage;
use super::blame::Versions;
use super::history::RETENTION;
use super::job::Job;
use super::series::Series;
use crate::model::{Death, Name, OTHER, Span, Time};

const MAX_JOB_TYPES: usize = 1000;
/// Beyond this many job types, the first death of each new one goes to `other`, where a flood of them shows.
const MANY_JOB_TYPES: usize = 64;
/// A source takes up to this long to get round to all of its queues.
const SETTING_UP: Span = Span::from_secs(30);
/// The quiet that an empty queue is credited with. Its dead letters may be deleted as they come, so
/// the credit is small until they are seen to stay.
const EMPTY: Span = Span::from_secs(5);
const EMPTY_AND_KEEPING: Span = Span::from_mins(10);
/// Just enough for a flood to stand out.
const BEFORE_DEPLOY: Span = Span::from_millis(2500);
const KEPT_DEPTH: u64 = 10;
/// Late deaths from before watching began are its past, if they come this close to it.
const ADJOINING: Span = Span::from_mins(10);
/// Older late deaths are its past too, if the queue then stays quiet for this long. A flow that follows them
/// sooner was probably running all along, and is only missing from them.
const PAUSE_AFTER_HISTORY: Span = Span::from_secs(3);
const IDLE_NEWCOMER: Span = Span::from_mins(10);

#[derive(Default, Serialize, Deserialize)]
pub struct Queue {
    pub jobs: BTreeMap<Name, Box<Job>>,
    pub versions: Versions,
    /// Since when every death has been reported as inflow.
    pub watched: Time,
    complete_since: Option<Time>,
    /// The first and last death that was reported as inflow but happened before `watched`.
    early: Option<(Time, Time)>,
    /// `None` until the first report of its depth.
    credit: Option<Span>,
    /// A job type that is not in `jobs` may have had deaths up to this time.
    forgot: Time,
}

impl Queue {
    /// A queue that turns up on a source that was being watched had no deaths until now.
    pub fn new(watch: &Watch, by_inflow: bool, now: Time) -> Self {
        let since = watch.since.unwrap_or(now);
        Self { watched: if by_inflow || now - since > SETTING_UP { since } else { now }, ..Self::default() }
    }

    /// Deaths that begin only after a deploy were hardly flowing before it, however little was watched.
    pub fn after_deploy(self) -> Self {
        Self { credit: Some(BEFORE_DEPLOY), ..self }
    }

    /// Since when no death is missing.
    pub fn since(&self) -> Time {
        let early = self.early.filter(|&(_, last)| self.watched - last <= ADJOINING).map(|(first, _)| first);
        let credited = self.watched - self.credit.unwrap_or_default();
        self.complete_since.or(early).map_or(credited, |known| known.min(credited))
    }

    pub fn backlog_read(&mut self, complete_since: Option<Time>) {
        self.complete_since = complete_since;
        self.jobs.values_mut().flat_map(|job| job.series_mut()).for_each(|series| {
            series.baseline.take_if(|_| series.trouble.is_none());
        });
    }

    pub fn depth(&mut self, depth: Option<u64>) {
        self.credit = match (self.credit, depth) {
            (None, Some(0)) if self.jobs.is_empty() => Some(EMPTY),
            (None, Some(_)) => Some(Span::ZERO),
            (Some(EMPTY), Some(KEPT_DEPTH..)) => Some(EMPTY_AND_KEEPING),
            (credit, _) => credit,
        };
    }

    pub fn saw(&mut self, death: &Death, at: Time, watch: &Watch, now: Time) {
        self.versions.saw(&death.version, at);
        // A rise in depth is of dead letters that stay.
        if u64::from(death.count) >= KEPT_DEPTH && self.credit == Some(EMPTY) {
            self.credit = Some(EMPTY_AND_KEEPING);
        }
        if death.backlog {
            self.credit = Some(Span::ZERO);
        } else if at < self.watched {
            // The source sees further back than when it found the queue. Whole seconds prove nothing.
            if self.watched - at > Span::from_secs(1) {
                self.watched = self.watched.min(watch.since.unwrap_or(at));
            }
            if at < self.watched {
                self.early = Some(self.early.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
            }
        } else if self.complete_since.is_none()
            && let Some((first, _)) = self.early
            && self.has_paused_after_history(now)
        {
            self.complete_since = Some(first);
        }
    }

    /// Whether all its deaths so far are from before watching began, and none was reported in the last moments.
    fn has_paused_after_history(&self, now: Time) -> bool {
        let mut series = self.jobs.values().map(|job| &job.whole);
        series.all(|series| series.last < self.watched && now - series.last_heard >= PAUSE_AFTER_HISTORY)
    }

    /// The job type under which a death of one that is not in `jobs` counts.
    pub fn admit(&mut self, job_type: &Name, usage: &mut Usage) -> Name {
        let known = self.jobs.len();
        let room = known < MAX_JOB_TYPES && !usage.is_full();
        let counted = if room && known < MANY_JOB_TYPES { job_type.clone() } else { OTHER.into() };
        for (name, since) in [(&counted, Time::EPOCH), (job_type, self.forgot)].into_iter().rev() {
            if (room || *name == counted) && !self.jobs.contains_key(name) {
                self.jobs.insert(name.clone(), Box::new(Job::since(since)));
                usage.series += 1;
            }
        }
        counted
    }

    /// Drops what is too old to matter, and job types that came once when space is short.
    pub fn sweep(&mut self, now: Time, short_of_space: bool, max_slots: usize) {
        let crowded = short_of_space || self.jobs.len() >= MAX_JOB_TYPES / 2;
        self.jobs.retain(|_, job| {
            for series in job.series_mut().filter(|series| series.trouble.is_none()) {
                series.recent.expire(now);
                series.recent.runs.shrink_to_fit();
            }
            job.series_mut().for_each(|series| series.history.trim(now, max_slots));
            let is_spent = |series: &Series| {
                let one_off = crowded && series.history.len() <= 1 && now - series.last > IDLE_NEWCOMER;
                series.trouble.is_none() && (one_off || now - series.last > RETENTION)
            };
            for (_, spent) in job.causes.extract_if(.., |(_, series)| is_spent(series)) {
                job.forgot = job.forgot.max(spent.last);
            }
            let spent = job.incident.is_none() && job.causes.is_empty() && is_spent(&job.whole);
            if spent {
                self.forgot = self.forgot.max(job.whole.last);
            }
            !spent
        });
    }

    pub fn is_crowded(&self) -> bool {
        self.jobs.len() >= MAX_JOB_TYPES
    }
}
