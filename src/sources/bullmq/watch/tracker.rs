//! Follows each job of a queue through its events.
//!
//! Only the `added` event holds a job's name, and nothing in Redis records when it first failed. So the tracker
//! remembers both until the job ends. It also knows which jobs are being replayed. It reads no clock and does no I/O.

use foldhash::{HashMap, HashSet};

use crate::model::{Identity, Name, Span, Time};
use crate::sources::bullmq::stream::JobEvent;

/// How long to wait for the end of a replay. `drain` and `clean` can remove the job without an event of its own.
/// Longer would suit a slower queue, and keep more replays in the ledger.
const REPLAY_TIME_LIMIT: Span = Span::from_days(1);
/// How long to wait after a gap, when the event that ended a replay may have been missed.
const REPLAY_TIME_LIMIT_AFTER_GAP: Span = Span::from_mins(1);
/// Jobs with the same name share its text, for up to this many names. It bounds the memory when every name is unique.
const MAX_SHARED_NAMES: usize = 256;

/// Jobs are known here by a keyed hash of their id, which is safe to store.
#[derive(Default)]
pub struct JobTracker {
    jobs: HashMap<Identity, JobHistory>,
    replays: HashMap<Identity, TrackedReplay>,
    /// The jobs whose replay has begun or ended since `take_changed_replays`.
    changed_replays: HashSet<Identity>,
    names: HashSet<Name>,
    /// True once the workers are known to be of a version in which `Requeued` is never an automatic retry.
    requeued_is_always_replay: bool,
}

/// What the events have said about one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobHistory {
    pub name: Option<Name>,
    pub added_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    /// True when every event since the job was added or replayed has been seen.
    pub is_complete: bool,
    pub activity: JobActivity,
}

/// Whether a worker is running the job.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum JobActivity {
    #[default]
    Unknown,
    Running,
    NotRunning,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TrackedReplay {
    /// It is set when dlqd sent the replay.
    pub id: Option<String>,
    give_up_at: Time,
}

/// A job that has succeeded, died or been removed.
pub struct EndedJob {
    pub history: JobHistory,
    /// It is set when this run of the job was a replay.
    pub replay: Option<TrackedReplay>,
}

impl JobTracker {
    /// Takes the next event of a job. Returns the job if this event ended it.
    pub fn handle(&mut self, job: Identity, event: &JobEvent, at: Time) -> Option<EndedJob> {
        match event {
            JobEvent::Added { name, replay_id } => {
                let name = name.as_deref().map(|name| self.shared_name(name));
                self.jobs.insert(job, JobHistory { added_at: Some(at), ..JobHistory::waiting(name) });
                if replay_id.is_some() {
                    self.begin_replay(job, replay_id.clone(), at);
                }
            }
            JobEvent::Active => self.jobs.entry(job).or_default().activity = JobActivity::Running,
            JobEvent::Requeued { name, replay_id } if self.leaves_failed_set(job, event) => {
                self.learn(job, name.as_deref(), JobActivity::Unknown);
                let history = self.jobs.entry(job).or_default();
                *history = JobHistory::waiting(history.name.take());
                self.begin_replay(job, replay_id.clone(), at);
            }
            JobEvent::Requeued { .. } | JobEvent::Deferred | JobEvent::Stalled | JobEvent::AwaitsChildren => {
                let history = self.jobs.get_mut(&job)?;
                let is_retry = history.activity == JobActivity::Running && *event != JobEvent::AwaitsChildren;
                if is_retry || *event == JobEvent::Stalled {
                    history.first_failed_at.get_or_insert(at);
                }
                history.activity = JobActivity::NotRunning;
            }
            JobEvent::Completed { .. } | JobEvent::Failed { .. } | JobEvent::Removed { .. } => {
                return Some(self.end(job, event));
            }
            JobEvent::Cleaned { .. } | JobEvent::Other => {}
        }
        None
    }

    /// Whether this event, which `handle` has not seen yet, takes the job out of the failed set.
    pub fn leaves_failed_set(&self, job: Identity, event: &JobEvent) -> bool {
        match event {
            JobEvent::Requeued { replay_id, .. } => {
                let is_running = self.history(job).is_some_and(|history| history.activity == JobActivity::Running);
                replay_id.is_some() || self.requeued_is_always_replay || !is_running
            }
            JobEvent::Removed { from_failed_set } => *from_failed_set,
            _ => false,
        }
    }

    pub fn history(&self, job: Identity) -> Option<&JobHistory> {
        self.jobs.get(&job)
    }

    pub fn has_complete_history(&self, job: Identity) -> bool {
        self.history(job).is_some_and(|history| history.is_complete)
    }

    /// Fills in what the events have not said, from the job's hash.
    pub fn learn(&mut self, job: Identity, name: Option<&str>, activity: JobActivity) {
        let name = name.map(|name| self.shared_name(name));
        let history = self.jobs.entry(job).or_default();
        if history.name.is_none() {
            history.name = name;
        }
        if history.activity == JobActivity::Unknown {
            history.activity = activity;
        }
    }

    /// Takes over the jobs of a tracker that started at an earlier event and has read up to the same one.
    pub fn merge(&mut self, longer: Self) {
        self.requeued_is_always_replay |= longer.requeued_is_always_replay;
        for (job, history) in longer.jobs {
            if (history.is_complete && history.name.is_some()) || !self.jobs.contains_key(&job) {
                self.jobs.insert(job, history);
            }
        }
    }

    /// Notes that events were missed. After a reset of the stream, job ids may mean other jobs.
    pub fn on_gap(&mut self, was_reset: bool, now: Time) {
        self.jobs.retain(|_, history| !was_reset && history.name.is_some());
        for history in self.jobs.values_mut() {
            *history = JobHistory { name: history.name.take(), added_at: history.added_at, ..JobHistory::default() };
        }
        // The replayer works out how dlqd's own replays ended, if they were sent before a gap.
        for (job, _) in self.replays.extract_if(|_, replay| replay.id.is_some()) {
            self.changed_replays.insert(job);
        }
        let give_up_at = if was_reset { now } else { now + REPLAY_TIME_LIMIT_AFTER_GAP };
        for replay in self.replays.values_mut() {
            replay.give_up_at = replay.give_up_at.min(give_up_at);
        }
    }

    pub fn begin_replay(&mut self, job: Identity, id: Option<String>, at: Time) {
        self.replays.insert(job, TrackedReplay { id, give_up_at: at + REPLAY_TIME_LIMIT });
        self.changed_replays.insert(job);
    }

    pub fn has_replays(&self) -> bool {
        !self.replays.is_empty()
    }

    /// Ends the replays that are past their time limit at `now`. Their outcome will never be known.
    pub fn give_up_replays(&mut self, now: Time) -> Vec<EndedJob> {
        let mut ended = Vec::new();
        for (job, replay) in self.replays.extract_if(|_, replay| replay.give_up_at <= now) {
            self.changed_replays.insert(job);
            ended.push(EndedJob { history: self.jobs.get(&job).cloned().unwrap_or_default(), replay: Some(replay) });
        }
        ended
    }

    /// Each job whose replay has changed since the last call. The replay is `None` if it has ended.
    pub fn take_changed_replays(&mut self) -> impl Iterator<Item = (Identity, Option<&TrackedReplay>)> {
        std::mem::take(&mut self.changed_replays).into_iter().map(|job| (job, self.replays.get(&job)))
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// Frees memory by forgetting the jobs that are waiting or dead, whose hashes can name them again.
    /// If that is less than half of the jobs, it forgets them all.
    pub fn forget_some_jobs(&mut self) {
        let count_before = self.jobs.len();
        self.jobs.retain(|_, history| history.activity == JobActivity::Running || history.first_failed_at.is_some());
        if self.jobs.len() > count_before / 2 {
            self.jobs.clear();
        }
    }

    /// Gives back the memory that a burst of jobs took.
    pub fn shrink(&mut self) {
        self.jobs.shrink_to(self.jobs.len() * 2);
        self.replays.shrink_to(self.replays.len() * 2);
    }

    fn end(&mut self, job: Identity, event: &JobEvent) -> EndedJob {
        if let JobEvent::Completed { names_previous_state: true } = event {
            self.requeued_is_always_replay = true;
        }
        let replay = self.replays.remove(&job);
        if replay.is_some() {
            self.changed_replays.insert(job);
        }
        let history = self.jobs.remove(&job).unwrap_or_default();
        // A dead job's name is kept. Someone may replay it, and it can succeed and be deleted before its hash is read.
        if let JobEvent::Failed { .. } = event {
            self.jobs.insert(job, JobHistory { is_complete: false, ..JobHistory::waiting(history.name.clone()) });
        }
        EndedJob { history, replay }
    }

    fn shared_name(&mut self, name: &str) -> Name {
        if let Some(shared) = self.names.get(name) {
            return shared.clone();
        }
        let name = Name::from(name);
        if self.names.len() < MAX_SHARED_NAMES {
            self.names.insert(name.clone());
        }
        name
    }
}

impl JobHistory {
    /// The history of a job that has just been put in line.
    fn waiting(name: Option<Name>) -> Self {
        Self { name, added_at: None, first_failed_at: None, is_complete: true, activity: JobActivity::NotRunning }
    }
}

#[cfg(test)]
mod tests {
    use super::JobEvent::{Active, Added, Deferred, Stalled};
    use super::*;

    const JOB: Identity = Identity(1);
    const REQUEUED: JobEvent = JobEvent::Requeued { name: None, replay_id: None };
    const FAILED: JobEvent = JobEvent::Failed { reason: None };

    /// Adds a job at second 0, gives it one event each second after that, and returns each time that it ended.
    fn endings(events: &[JobEvent]) -> Vec<EndedJob> {
        let mut tracker = JobTracker::default();
        let added = [Added { name: Some("mail".into()), replay_id: None }];
        let timed = added.iter().chain(events).zip(0..);
        timed.filter_map(|(event, second)| tracker.handle(JOB, event, Time::from_millis(second * 1000))).collect()
    }

    #[test]
    fn the_first_failure_is_the_first_retry_of_a_running_job() {
        for retry in [Deferred, Stalled, REQUEUED] {
            let ended = endings(&[Deferred, Active, retry, Active, Deferred, FAILED]).remove(0);
            assert_eq!(ended.history.first_failed_at, Some(Time::from_millis(3000)));
            assert_eq!((ended.history.name, ended.replay), (Some("mail".into()), None));
        }
    }

    #[test]
    fn only_a_dead_job_is_replayed_and_its_retries_are_part_of_that_replay() {
        let ended = endings(&[Active, FAILED, REQUEUED, Active, REQUEUED, Active, FAILED]);
        assert_eq!(ended.iter().map(|end| end.replay.is_some()).collect::<Vec<_>>(), [false, true]);
        assert_eq!(ended[1].history.first_failed_at, Some(Time::from_millis(5000)));
    }

    #[test]
    fn after_a_gap_someone_elses_replay_is_given_up_and_our_own_is_left_to_the_replayer() {
        let mut tracker = JobTracker::default();
        let now = Time::EPOCH;
        tracker.begin_replay(Identity(1), None, now);
        tracker.begin_replay(Identity(2), Some("r-1".into()), now);
        tracker.on_gap(false, now);
        assert!(tracker.give_up_replays(now).is_empty());
        assert_eq!(tracker.give_up_replays(now + REPLAY_TIME_LIMIT_AFTER_GAP).len(), 1);
        assert!(tracker.take_changed_replays().all(|(_, replay)| replay.is_none()));
    }
}
