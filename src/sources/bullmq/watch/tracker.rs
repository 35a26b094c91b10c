//! Follows jobs through a queue's events. Only `added` names a job, and no field stores its first
//! failure, so both are remembered until the job ends.

use std::collections::hash_map::Entry as Slot;

use foldhash::{HashMap, HashSet};

use crate::model::{Identity, Name, Span, Time};
use crate::sources::bullmq::stream::Event;

/// A replay can leave the queue without an event, by `drain` or `clean`.
const REPLAY_PATIENCE: Span = Span::from_days(1);
/// After a gap, the event that ends a replay may be among those lost.
const PATIENCE_AFTER_GAP: Span = Span::from_mins(1);
const MAX_SHARED_NAMES: usize = 256;

/// Jobs go by a keyed hash of their id, which is safe to store.
#[derive(Default)]
pub struct Tracker {
    jobs: HashMap<Identity, Life>,
    replays: HashMap<Identity, Replay>,
    /// Replays that have begun or ended since `take_changes`.
    changed: HashSet<Identity>,
    names: HashSet<Name>,
    /// This queue's workers never announce a retry the way that a replay is announced.
    pub retries_are_distinct: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Life {
    pub name: Option<Name>,
    pub added_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    /// Every event since it was added or replayed has been seen.
    pub whole: bool,
    /// `None` when no event has told.
    pub running: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replay {
    /// Set when dlqd sent it.
    pub id: Option<String>,
    give_up_at: Time,
}

pub struct Ended {
    pub life: Life,
    pub replay: Option<Replay>,
}

impl Tracker {
    /// Takes the next event of a job, and answers when that was its last.
    pub fn handle(&mut self, job: Identity, event: &Event, at: Time) -> Option<Ended> {
        match event {
            Event::Added { name, replay_id } => {
                let name = name.as_deref().map(|name| self.shared(name));
                let life = Life { name, added_at: Some(at), first_failed_at: None, whole: true, running: Some(false) };
                self.jobs.insert(job, life);
                if replay_id.is_some() {
                    self.begin_replay(job, replay_id.clone(), at);
                }
            }
            Event::Active => self.jobs.entry(job).or_default().running = Some(true),
            Event::Revived { name, replay_id } if replay_id.is_some() || !self.is_running(job) => {
                self.learn(job, name.as_deref(), false);
                let life = self.jobs.entry(job).or_default();
                *life = Life { name: life.name.take(), whole: true, running: Some(false), ..Life::default() };
                self.begin_replay(job, replay_id.clone(), at);
            }
            Event::Revived { .. } | Event::Deferred | Event::Stalled | Event::AwaitsChildren => {
                let life = self.jobs.get_mut(&job)?;
                if life.running.replace(false) == Some(true) && *event != Event::AwaitsChildren
                    || *event == Event::Stalled
                {
                    life.first_failed_at.get_or_insert(at);
                }
            }
            Event::Completed { .. } | Event::Failed { .. } | Event::Removed => {
                self.retries_are_distinct |= *event == Event::Completed { names_prev: true };
                let replay = self.replays.remove(&job);
                self.changed.extend(replay.is_some().then_some(job));
                let life = self.jobs.remove(&job).unwrap_or_default();
                // A replay by someone else can be over, and its job removed, before there is time to ask for the name.
                if matches!(event, Event::Failed { .. }) {
                    self.jobs.insert(job, Life { name: life.name.clone(), running: Some(false), ..Life::default() });
                }
                return Some(Ended { life, replay });
            }
            Event::Cleaned | Event::Other => {}
        }
        None
    }

    pub fn life(&self, job: Identity) -> Option<&Life> {
        self.jobs.get(&job)
    }

    /// Takes what a job's hash says, for a job whose `added` was not seen.
    pub fn learn(&mut self, job: Identity, name: Option<&str>, running: bool) {
        let name = name.map(|name| self.shared(name));
        let life = self.jobs.entry(job).or_default();
        life.name = life.name.take().or(name);
        life.running = life.running.or(running.then_some(true));
    }

    /// Takes over the jobs of a tracker that has read further back, up to the same event.
    pub fn adopt(&mut self, longer: Self) {
        self.retries_are_distinct |= longer.retries_are_distinct;
        for (job, life) in longer.jobs {
            match self.jobs.entry(job) {
                Slot::Occupied(mut own) if life.whole && life.name.is_some() => *own.get_mut() = life,
                Slot::Occupied(_) => {}
                Slot::Vacant(slot) => _ = slot.insert(life),
            }
        }
    }

    /// Events were lost. The replayer judges the replays that dlqd sent before a gap, so those are dropped.
    pub fn lose_track(&mut self, reset: bool, now: Time) {
        self.jobs.retain(|_, life| {
            *life = Life { name: life.name.take(), added_at: life.added_at, ..Life::default() };
            !reset && life.name.is_some()
        });
        self.changed.extend(self.replays.extract_if(|_, replay| replay.id.is_some()).map(|(job, _)| job));
        let give_up_at = if reset { now } else { now + PATIENCE_AFTER_GAP };
        self.replays.values_mut().for_each(|replay| replay.give_up_at = replay.give_up_at.min(give_up_at));
    }

    pub fn begin_replay(&mut self, job: Identity, id: Option<String>, at: Time) {
        self.replays.insert(job, Replay { id, give_up_at: at + REPLAY_PATIENCE });
        self.changed.insert(job);
    }

    pub fn has_replays(&self) -> bool {
        !self.replays.is_empty()
    }

    /// Ends the replays whose outcome will never be known.
    pub fn give_up(&mut self, now: Time) -> Vec<Ended> {
        let overdue = self.replays.extract_if(|_, replay| replay.give_up_at <= now).map(|(job, replay)| {
            self.changed.insert(job);
            Ended { life: self.jobs.get(&job).cloned().unwrap_or_default(), replay: Some(replay) }
        });
        overdue.collect()
    }

    /// Each changed replay, or `None` where it has ended.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Identity, Option<&Replay>)> {
        std::mem::take(&mut self.changed).into_iter().map(|job| (job, self.replays.get(&job)))
    }

    pub fn size(&self) -> usize {
        self.jobs.len()
    }

    /// Forgets the jobs that only wait or are dead, or all if that frees too little. Their hashes can name them again.
    pub fn shed(&mut self) {
        let before = self.jobs.len();
        self.jobs.retain(|_, life| life.running == Some(true) || life.first_failed_at.is_some());
        if self.jobs.len() > before / 2 {
            self.jobs.clear();
        }
    }

    /// Gives back the memory of a burst.
    pub fn tidy(&mut self) {
        self.jobs.shrink_to(self.jobs.len() * 2);
        self.replays.shrink_to(self.replays.len() * 2);
    }

    fn is_running(&self, job: Identity) -> bool {
        !self.retries_are_distinct && self.life(job).is_some_and(|life| life.running == Some(true))
    }

    fn shared(&mut self, name: &str) -> Name {
        self.names.get(name).cloned().unwrap_or_else(|| {
            let name = Name::from(name);
            if self.names.len() < MAX_SHARED_NAMES {
                self.names.insert(name.clone());
            }
            name
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: Identity = Identity(1);
    const REVIVED: Event = Event::Revived { name: None, replay_id: None };
    const FAILED: Event = Event::Failed { reason: None };

    /// Adds a job at second 0, and gives it one event each second after that.
    fn ends(events: &[Event]) -> Vec<Ended> {
        let mut tracker = Tracker::default();
        let added = [Event::Added { name: Some("mail".into()), replay_id: None }];
        let timed = added.iter().chain(events).zip(0..);
        timed.filter_map(|(event, second)| tracker.handle(JOB, event, Time::from_millis(second * 1000))).collect()
    }

    #[test]
    fn the_first_failure_is_the_first_retry_of_a_running_job() {
        for retry in [Event::Deferred, Event::Stalled, REVIVED] {
            let ended =
                ends(&[Event::Deferred, Event::Active, retry, Event::Active, Event::Deferred, FAILED]).remove(0);
            assert_eq!(ended.life.first_failed_at, Some(Time::from_millis(3000)));
            assert_eq!((ended.life.name, ended.replay), (Some("mail".into()), None));
        }
    }

    #[test]
    fn only_a_dead_job_is_replayed_and_its_retries_are_part_of_that_replay() {
        let ended = ends(&[Event::Active, FAILED, REVIVED, Event::Active, REVIVED, Event::Active, FAILED]);
        assert_eq!(ended.iter().map(|end| end.replay.is_some()).collect::<Vec<_>>(), [false, true]);
        assert_eq!(ended[1].life.first_failed_at, Some(Time::from_millis(5000)));
    }

    #[test]
    fn after_a_gap_a_strangers_replay_is_given_up_and_our_own_is_left_to_the_replayer() {
        let mut tracker = Tracker::default();
        let now = Time::EPOCH;
        tracker.begin_replay(Identity(1), None, now);
        tracker.begin_replay(Identity(2), Some("r-1".into()), now);
        tracker.lose_track(false, now);
        assert!(tracker.give_up(now).is_empty());
        assert_eq!(tracker.give_up(now + PATIENCE_AFTER_GAP).len(), 1);
        assert!(tracker.take_changes().all(|(_, replay)| replay.is_none()));
    }
}
