//! Works out what a queue's events mean: which jobs died or succeeded, and how replays ended.
//!
//! A follower passes each page of events to its `EventReader`, and then reports what the reader found.

use std::collections::BTreeMap;

use super::context::WatchContext;
use super::deaths::DeathEvent;
use super::names;
use super::saved::OpenReplay;
use super::statuses::{DepartureReporter, JobDeparture};
use super::throughput::{ReportScope, ThroughputCounter};
use super::tracker::{EndedJob, JobHistory, JobTracker};
use crate::model::{Identity, Name, Outcome, Time};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::{JobEvent, StreamEntry, StreamId, StreamInfo};
use crate::sources::{Feed, ReplayEnded, SourceError};

/// Remembers what one queue's events have said so far.
#[derive(Default)]
pub struct EventReader {
    pub tracker: JobTracker,
    throughput: ThroughputCounter,
    /// The time since which the tracker has seen every event. `None` until it has reread those before the cursor.
    complete_since: Option<Time>,
}

/// What one page of events amounts to.
#[derive(Default)]
pub struct PageSummary {
    pub deaths: Vec<DeathEvent>,
    /// How many jobs may have left the dead letter queue.
    pub departures: u64,
    /// Those of them that an event names.
    pub departed: Vec<JobDeparture>,
    successes: Vec<JobSuccess>,
    ended_replays: Vec<EndedReplay>,
}

struct JobSuccess {
    name: Option<Name>,
    at: Time,
}

struct EndedReplay {
    job: EndedJob,
    job_id: Option<String>,
    outcome: Outcome,
    at: Time,
    /// If it failed, its index in `PageSummary::deaths`.
    death_index: Option<usize>,
}

impl PageSummary {
    /// Summarizes a page of an envelope queue, where each added job is a death.
    pub fn of_envelopes(entries: Vec<StreamEntry>) -> Self {
        let added = entries.into_iter().filter(|entry| matches!(entry.event, JobEvent::Added { .. }));
        let deaths = added.map(|entry| DeathEvent { entry, history: JobHistory::default() });
        Self { deaths: deaths.collect(), ..Self::default() }
    }
}

impl EventReader {
    /// Summarizes a page of an ordinary queue. The page follows the event `after` in `stream`.
    pub async fn summarize(
        &mut self,
        context: &WatchContext,
        queue: &BullQueue,
        entries: Vec<StreamEntry>,
        stream: Option<StreamInfo>,
        after: StreamId,
    ) -> Result<PageSummary, SourceError> {
        let mut summary = PageSummary::default();
        let mut page = Vec::new();
        for entry in entries {
            if let JobEvent::Cleaned { count } = entry.event {
                summary.departures += count;
            } else if !entry.job_id.is_empty() {
                page.push((context.job_hash(queue, &entry.job_id), entry));
            }
        }
        if self.complete_since.is_none()
            && let Some(stream) = stream
            && names::needs_earlier_events(&self.tracker, &page)
        {
            self.complete_since = Some(names::reread_events(context, queue, &mut self.tracker, stream, after).await?);
        }
        names::read_hashes(context, queue, &mut self.tracker, &page, self.complete_since.unwrap_or_default()).await?;

        let master = context.redis.master(queue);
        for (job, entry) in page {
            let at = master.time_of(entry.id);
            if self.tracker.leaves_failed_set(job, &entry.event) {
                summary.departures += 1;
                summary.departed.push(JobDeparture::new(&entry, at, summary.deaths.len()));
            }
            let Some(ended) = self.tracker.handle(job, &entry.event, at) else { continue };
            let outcome = match entry.event {
                JobEvent::Completed { .. } => Outcome::Succeeded,
                JobEvent::Failed { .. } => Outcome::Failed,
                _ => Outcome::Unknown,
            };
            let history = ended.history.clone();
            if ended.replay.is_some() {
                let job_id = Some(String::from_utf8_lossy(&entry.job_id).into_owned());
                let death_index = (outcome == Outcome::Failed).then_some(summary.deaths.len());
                summary.ended_replays.push(EndedReplay { job: ended, job_id, outcome, at, death_index });
            }
            match outcome {
                Outcome::Succeeded => summary.successes.push(JobSuccess { name: history.name, at }),
                Outcome::Failed => summary.deaths.push(DeathEvent { entry, history }),
                Outcome::Unknown => {}
            }
        }
        Ok(summary)
    }

    /// Reports a page to the feed. `dead_jobs` holds the details of the summary's deaths, in the same order.
    pub fn report(
        &mut self,
        queue: &BullQueue,
        feed: &mut Feed,
        summary: PageSummary,
        mut dead_jobs: Vec<DeadBullJob>,
    ) {
        // When the job type is in the payload, that of a completed job is unknown. The whole queue then counts as one.
        let type_is_name = queue.format.job_type.is_none();
        for success in summary.successes {
            self.throughput.add_success(if type_is_name { success.name } else { None }, success.at);
        }
        if !queue.holds_envelopes {
            for job in &dead_jobs {
                let job_type = if type_is_name { job.job_type.as_deref().map(Name::from) } else { None };
                self.throughput.add_death(job_type, job.at);
            }
        }
        self.report_throughput(queue, feed, ReportScope::NewDeaths);
        let first_watched = feed.first_watched();
        let mut failed_replays = summary.ended_replays.iter().filter(|replay| replay.death_index.is_some()).peekable();
        let mut departures = DepartureReporter { queue, unreported: &summary.departed };
        for (index, job) in dead_jobs.iter_mut().enumerate() {
            departures.report_before(index, feed);
            job.at = job.at.max(first_watched);
            job.report(queue, feed);
            // The detector expects the outcome of a failed replay right after its death.
            if let Some(replay) = failed_replays.next_if(|replay| replay.death_index == Some(index)) {
                replay.report(queue, feed, job.job_type.as_deref());
            }
        }
        departures.report_before(usize::MAX, feed);
        for replay in summary.ended_replays.iter().filter(|replay| replay.death_index.is_none()) {
            let job_type = if type_is_name { replay.job.history.name.as_deref() } else { None };
            replay.report(queue, feed, job_type);
        }
    }

    pub fn report_throughput(&mut self, queue: &BullQueue, feed: &mut Feed, scope: ReportScope) {
        for report in self.throughput.take_reports(scope, Time::now()) {
            feed.throughput(&queue.label, report.job_type.as_deref(), report.at, report.count);
        }
    }

    /// Reports the outcome `unknown` for each replay that is still open at `deadline`, and past its time limit.
    pub fn give_up_replays(&mut self, queue: &BullQueue, feed: &mut Feed, deadline: Time) {
        for job in self.tracker.give_up_replays(deadline) {
            let replay =
                EndedReplay { job, job_id: None, outcome: Outcome::Unknown, at: Time::now(), death_index: None };
            replay.report(queue, feed, replay.job.history.name.as_deref());
        }
    }

    /// Saves the replays that have begun, and forgets those that have ended. Returns true if there were any.
    pub fn save_replays(&mut self, queue: &BullQueue, feed: &mut Feed) -> bool {
        let mut has_changes = false;
        for (job, replay) in self.tracker.take_changed_replays() {
            let key = OpenReplay::key(&queue.base, job);
            match replay {
                Some(replay) => feed.save_cursor(key, &OpenReplay { replay_id: replay.id.clone() }),
                None => feed.forget(key),
            }
            has_changes = true;
        }
        has_changes
    }

    pub fn restore_replays(&mut self, replays: BTreeMap<Identity, OpenReplay>) {
        for (job, replay) in replays {
            self.tracker.begin_replay(job, replay.replay_id, Time::now());
        }
    }

    /// Notes that the events before `resumed_at` were missed.
    pub fn on_gap(&mut self, was_reset: bool, resumed_at: Time) {
        self.tracker.on_gap(was_reset, Time::now());
        self.complete_since = Some(resumed_at);
    }
}

impl EndedReplay {
    fn report(&self, queue: &BullQueue, feed: &mut Feed, job_type: Option<&str>) {
        feed.replay_ended(&ReplayEnded {
            queue: &queue.label,
            at: self.at,
            job_type,
            id: self.job_id.as_deref(),
            outcome: self.outcome,
            replay_id: self.job.replay.as_ref().and_then(|replay| replay.id.as_deref()),
        });
    }
}
