//! The part of a recovery that concerns one queue: a series of attempts, each of which is an ordinary staged replay.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::incidents::IncidentPlace;
use crate::letters::Selection;
use crate::model::spelling::counted;
use crate::model::{Globs, Name, Time, UNKNOWN};
use crate::replay::{Command, PolicyOrigin, ReplayError, ReplayPolicy, Request, RunState, RunView, Runs};

/// The replays, as a policy uses them. The engine implements it.
///
/// It has no way to accept another consumer group or to include parked dead letters. Those are for a person to decide.
pub trait ReplayControl {
    fn runs(&self) -> &Runs;
    fn is_source_up(&self, source: &Name) -> bool;
    /// Whether dlqd learns of some of a queue's dead letters only from its depth.
    fn counts_by_depth(&self, source: &Name, queue: &Name) -> bool;
    /// Starts to plan a replay, and returns its id.
    fn plan(&mut self, request: Request, origin: PolicyOrigin) -> Result<String, ReplayError>;
    fn command(&mut self, run: &str, command: Command, policy: &Name) -> Result<(), ReplayError>;
}

/// The attempts to replay one queue's dead letters of an incident.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct QueueRecovery {
    pub source: Name,
    pub queue: Name,
    /// The job types and causes to replay. Each place names both.
    pub places: BTreeSet<IncidentPlace>,
    pub state: QueueRecoveryState,
    /// The time before which no attempt starts.
    pub not_before: Time,
    /// When the latest attempt ended.
    pub attempt_ended_at: Time,
    /// When dlqd learned of the latest dead letter in `places`.
    pub last_death_at: Time,
    /// True when the incident has had dead letters here that the latest plan may lack.
    pub has_unplanned_deaths: bool,
    pub failed_attempts: u32,
    /// The id of the latest attempt's replay.
    pub run: Option<String>,
    /// What went wrong with the latest attempt.
    pub problem: Option<String>,
    /// The results of the attempts before `run`.
    earlier: AttemptCounts,
    /// The results of `run`, as of when it last stopped.
    latest: AttemptCounts,
    /// How many dead letters `run` left in the queue. `None` when no plan could be made, so that it is unknown.
    left_by_latest: Option<u64>,
}

/// Where the recovery of a queue stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueRecoveryState {
    /// It waits for live jobs to succeed, or for the pause after a failed attempt to end.
    Waiting,
    Replaying,
    /// Every dead letter was sent, and none is known to have died of the incident's causes again.
    Done,
    /// The policy can do no more, and a person must look.
    GaveUp,
    /// A person cancelled the policy's replay, or replayed the queue after the policy gave up.
    TakenOver,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct AttemptCounts {
    succeeded: u64,
    /// Those that may have been sent, and whose outcome is unknown.
    unknown: u64,
    /// Those that died again of a cause which is not the incident's. No later attempt selects them.
    died_of_other_causes: u64,
}

impl QueueRecoveryState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Replaying)
    }
}

impl QueueRecovery {
    pub fn new(source: Name, queue: Name, places: BTreeSet<IncidentPlace>, now: Time) -> Self {
        Self {
            source,
            queue,
            places,
            state: QueueRecoveryState::Waiting,
            not_before: now,
            attempt_ended_at: Time::EPOCH,
            last_death_at: now,
            has_unplanned_deaths: true,
            failed_attempts: 0,
            run: None,
            problem: None,
            earlier: AttemptCounts::default(),
            latest: AttemptCounts::default(),
            left_by_latest: None,
        }
    }

    pub fn succeeded(&self) -> u64 {
        self.earlier.succeeded + self.latest.succeeded
    }

    pub fn unknown(&self) -> u64 {
        self.earlier.unknown + self.latest.unknown
    }

    /// How many replays died of a cause which is not the incident's.
    pub fn died_of_other_causes(&self) -> u64 {
        self.earlier.died_of_other_causes + self.latest.died_of_other_causes
    }

    /// How many of its dead letters the policy has left in the queue, where that is known.
    pub fn left(&self) -> Option<u64> {
        Some(self.left_by_latest? + self.earlier.died_of_other_causes)
    }

    /// The replay of the latest attempt, unless the history has dropped it.
    pub fn latest_run<'a>(&self, runs: &'a Runs) -> Option<&'a RunView> {
        Some(&runs.get(self.run.as_ref()?).ok()?.view)
    }

    /// Plans the next attempt, for the dead letters since `since`. Nothing changes if the queue is busy for now.
    pub fn start_attempt(&mut self, origin: PolicyOrigin, since: Time, control: &mut impl ReplayControl, now: Time) {
        let mut job_types: BTreeSet<_> = self.places.iter().filter_map(|place| place.job_type.as_deref()).collect();
        let mut causes: BTreeSet<_> = self.places.iter().filter_map(|place| place.cause.clone()).collect();
        // The plan reads the messages, and finds job types and causes that the incident never learned.
        // Only a policy for every job type covers such a queue.
        if job_types.contains(UNKNOWN) && control.counts_by_depth(&self.source, &self.queue) {
            job_types.clear();
            causes.clear();
        }
        // There is no end time, because a replay that fails dies again after the incident.
        let selection = Selection {
            source: Some(self.source.clone()),
            queue: Globs::literal([&*self.queue]),
            job_type: Globs::literal(job_types),
            causes: causes.into_iter().collect(),
            since: Some(since),
            ..Selection::default()
        };
        let request = Request { selection, ..Request::default() };
        let policy = origin.name.clone();
        match control.plan(request, origin) {
            Ok(run) => {
                self.cancel_run(&policy, control);
                self.earlier.add(std::mem::take(&mut self.latest));
                self.run = Some(run);
                self.has_unplanned_deaths = false;
                self.state = QueueRecoveryState::Replaying;
            }
            Err(ReplayError::Busy { .. } | ReplayError::TooMany) => {}
            Err(problem) => self.end_attempt(QueueRecoveryState::GaveUp, Some(problem.to_string()), now),
        }
    }

    /// Follows the latest attempt's replay: approves its plan, and judges it when it stops.
    pub fn follow_run(&mut self, name: &Name, policy: &ReplayPolicy, control: &mut impl ReplayControl, now: Time) {
        let run = self.latest_run(control.runs());
        match (self.state, run) {
            (QueueRecoveryState::Replaying, Some(run)) => {
                if let Some(id) = self.judge(run, policy, now) {
                    // If a person's replay has started on the queue meanwhile, the next call tries again.
                    _ = control.command(&id, Command::Approve, name);
                }
            }
            (QueueRecoveryState::Replaying, None) => self.fail("its replay is no longer known".into(), policy, now),
            (QueueRecoveryState::Waiting | QueueRecoveryState::GaveUp, _) => self.follow_people(name, control, now),
            (QueueRecoveryState::Done, _) if self.has_unplanned_deaths => self.state = QueueRecoveryState::Waiting,
            (QueueRecoveryState::Done | QueueRecoveryState::TakenOver, _) => {}
        }
    }

    /// Cancels the latest attempt's replay, if it has not ended.
    pub fn cancel_run(&self, policy: &Name, control: &mut impl ReplayControl) {
        if let Some(run) = &self.run {
            // The only errors say that it has ended already.
            _ = control.command(run, Command::Cancel, policy);
        }
    }

    /// Ends the attempt if its replay has stopped. Returns the replay's id if it should be approved.
    fn judge(&mut self, run: &RunView, policy: &ReplayPolicy, now: Time) -> Option<String> {
        let other_consumers = run.plan.as_ref().map(|plan| plan.other_consumers.join(", ")).unwrap_or_default();
        let reason = run.reason.clone().unwrap_or_default();
        match run.state {
            RunState::Planning | RunState::Running | RunState::Paused => return None,
            RunState::Planned if other_consumers.is_empty() => return Some(run.id.clone()),
            // The outcomes that are still to come belong in the counts, and say what the replays died of.
            RunState::Halted if run.awaiting_outcome() > 0 => return None,
            _ => self.count(run),
        }
        match run.state {
            RunState::Planned => {
                let problem =
                    format!("a person must accept that these would get the messages again: {other_consumers}");
                self.end_attempt(QueueRecoveryState::GaveUp, Some(problem), now);
            }
            RunState::Cancelled if was_cancelled_by_person(run) => {
                self.end_attempt(QueueRecoveryState::TakenOver, Some("a person cancelled the replay".into()), now);
            }
            RunState::Completed
                if run.progress.failed + run.progress.left_in_queue > self.latest.died_of_other_causes =>
            {
                self.fail(format!("it has {}", run.status()), policy, now);
            }
            // A plan with nothing to send is refused too, but that is no failure.
            RunState::Completed | RunState::Refused if run.plan.is_some() => self.finish(run, policy, now),
            _ => self.fail(reason, policy, now),
        }
        None
    }

    /// Ends an attempt that left nothing to try again. Its plan may still have left some dead letters out.
    fn finish(&mut self, run: &RunView, policy: &ReplayPolicy, now: Time) {
        let skipped = run.plan.iter().flat_map(|plan| &plan.skipped);
        let mut problems: Vec<_> = skipped.map(|(reason, count)| format!("{count} skipped: {reason}")).collect();
        // A few replays die of everyday errors, as live jobs do. That is reported, but needs nobody at once.
        if self.died_of_other_causes() > self.succeeded() {
            problems.push(format!("{} died of another cause", counted(self.died_of_other_causes(), "replay")));
        }
        if problems.is_empty() {
            self.not_before = now + policy.backoff;
            self.end_attempt(QueueRecoveryState::Done, None, now);
        } else if run.progress.succeeded > 0 {
            // The plan may only have been full. The next one is empty if the rest really cannot be sent.
            self.end_attempt(QueueRecoveryState::Waiting, None, now);
        } else {
            self.end_attempt(QueueRecoveryState::GaveUp, Some(problems.join(", ")), now);
        }
    }

    fn fail(&mut self, problem: String, policy: &ReplayPolicy, now: Time) {
        self.failed_attempts += 1;
        self.not_before = now + policy.pause_after(self.failed_attempts);
        let is_last = self.failed_attempts >= policy.attempts;
        let state = if is_last { QueueRecoveryState::GaveUp } else { QueueRecoveryState::Waiting };
        self.end_attempt(state, Some(problem), now);
    }

    fn end_attempt(&mut self, state: QueueRecoveryState, problem: Option<String>, now: Time) {
        self.state = state;
        self.problem = problem;
        self.attempt_ended_at = now;
    }

    /// Notices when a person resumes, approves or cancels the replay that the policy left, or runs one of their own.
    fn follow_people(&mut self, name: &Name, control: &mut impl ReplayControl, now: Time) {
        let is_later = |run: &RunView| run.changed_at() > self.attempt_ended_at;
        if let Some(run) = self.latest_run(control.runs())
            && is_later(run)
            && (run.state != RunState::Cancelled || was_cancelled_by_person(run))
        {
            // That person believes in a fix, so the samples that failed before it deserve another attempt.
            self.failed_attempts = 0;
            self.state = QueueRecoveryState::Replaying;
            return;
        }
        let is_own_replay_of_person = |run: &RunView| {
            run.policy.is_none() && run.state == RunState::Completed && run.covers(&self.source, &self.queue)
        };
        if self.state == QueueRecoveryState::GaveUp
            && control.runs().all().any(|run| is_later(run) && is_own_replay_of_person(run))
        {
            self.cancel_run(name, control);
            self.left_by_latest = None;
            self.end_attempt(QueueRecoveryState::TakenOver, Some("a person ran a replay of the queue".into()), now);
        }
    }

    /// Takes the figures of the latest attempt's replay.
    fn count(&mut self, run: &RunView) {
        let progress = &run.progress;
        let is_own_cause = |id| self.places.iter().any(|place| place.cause.as_ref() == Some(id));
        let other_causes = progress.died_of.iter().filter(|(id, _)| !is_own_cause(id));
        let died_of_other_causes = other_causes.map(|(_, cause)| cause.count).sum();
        let unknown = progress.unknown + progress.unconfirmed;
        self.latest = AttemptCounts { succeeded: progress.succeeded, unknown, died_of_other_causes };
        let already_gone = progress.skipped_total() - progress.left_in_queue;
        let out_of_queue = progress.succeeded + unknown + already_gone + run.awaiting_outcome();
        let matching = run.plan.as_ref().map(|plan| plan.count + plan.skipped.values().sum::<u64>());
        self.left_by_latest = matching.map(|matching| matching.saturating_sub(out_of_queue));
    }
}

impl AttemptCounts {
    fn add(&mut self, other: Self) {
        self.succeeded += other.succeeded;
        self.unknown += other.unknown;
        self.died_of_other_causes += other.died_of_other_causes;
    }
}

/// dlqd itself cancels a replay that has waited too long, or whose room is needed.
fn was_cancelled_by_person(run: &RunView) -> bool {
    run.log.last().is_some_and(|change| change.by.is_some())
}
