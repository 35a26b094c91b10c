//! Decides which failed job an envelope is a copy of, so that one death is counted and replayed only once.
//!
//! An envelope need not name its job. So the two are compared by the best clue that the envelope has.

use std::hash::BuildHasher;
use std::num::NonZeroU64;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::dead_job::DeadBullJob;
use crate::model::{Span, Time};

/// How far apart a job and its envelope may be dated, when the id or the payload matches. They may be dated by two
/// machines. Longer would allow for worse clocks, and could match an envelope with a later death of the same job.
pub const SAME_JOB_WINDOW: Span = Span::from_mins(10);
/// How far apart they may be dated when only the error matches. Many jobs share an error, so this is short.
const SAME_ERROR_WINDOW: Span = Span::from_secs(5);
/// How many jobs with the same clue are tried for one envelope. It bounds the time when few of them fit otherwise.
const MAX_TRIED_JOBS: usize = 2000;

/// The hash of a clue, or `None` when it is not known.
type ClueHash = Option<NonZeroU64>;

/// What an envelope and its failed job have in common.
#[derive(Clone, Copy, Default)]
pub struct MatchClues {
    /// The time of death.
    pub at: Time,
    id: ClueHash,
    name: ClueHash,
    payload: ClueHash,
    error: ClueHash,
}

/// Which clues are enough for a match. Each kind accepts fewer matches than the one before.
#[derive(Clone, Copy, PartialEq)]
pub enum EnvelopeMatching {
    /// The id, the payload, or the error at the same moment.
    AnyClue,
    /// Envelopes hold whole payloads, so the error alone is not enough.
    IdOrPayload,
    /// The envelope's queue is unknown, and other queues have jobs with the same ids and errors. So it takes the
    /// payload, or the id together with the job's name.
    AcrossQueues,
}

/// The clue by which jobs are looked up in one round of matching.
#[derive(Clone, Copy, PartialEq)]
enum ClueKind {
    Id,
    Payload,
    Error,
    /// For an envelope that records no error.
    Name,
}

impl MatchClues {
    pub fn of_failed_job(job: &DeadBullJob, payload: Option<&[u8]>) -> Self {
        Self::new(job.at, Some(&job.id), job.name.as_deref(), payload, job.message.as_deref())
    }

    pub fn of_envelope(envelope: &DeadBullJob, payload: Option<&[u8]>) -> Self {
        let DeadBullJob { at, original_id, name, message, .. } = envelope;
        Self::new(*at, original_id.as_deref(), name.as_deref(), payload, message.as_deref())
    }

    /// Clues that hold only a time, for a job that there is no envelope to compare with.
    pub fn only_time(at: Time) -> Self {
        Self { at, ..Self::default() }
    }

    fn new(at: Time, id: Option<&str>, name: Option<&str>, payload: Option<&[u8]>, error: Option<&str>) -> Self {
        let hash = |text: Option<&str>| NonZeroU64::new(FixedState::default().hash_one(text?));
        // The payload is parsed, so that its spacing and the order of its keys do not matter.
        let payload = payload.and_then(|json| serde_json::from_slice::<serde_json::Value>(json).ok());
        let payload = payload.map(|payload| payload.to_string());
        Self { at, id: hash(id), name: hash(name), payload: hash(payload.as_deref()), error: hash(error) }
    }

    fn get(&self, kind: ClueKind) -> ClueHash {
        match kind {
            ClueKind::Id => self.id,
            ClueKind::Payload => self.payload,
            ClueKind::Error => self.error,
            ClueKind::Name => self.name,
        }
    }

    /// Whether this envelope is looked up by `kind`. One that gives an id is looked up by that alone.
    fn uses(&self, kind: ClueKind) -> bool {
        match kind {
            ClueKind::Id => true,
            ClueKind::Payload | ClueKind::Error => self.id.is_none(),
            ClueKind::Name => self.id.is_none() && self.error.is_none(),
        }
    }

    /// Whether the rest of this envelope agrees with a job that has the same clue of this `kind`.
    fn agrees_with(&self, job: &Self, kind: ClueKind, matching: EnvelopeMatching) -> bool {
        if self.name.is_some() && job.name.is_some() {
            return self.name == job.name;
        }
        // Every queue has a job 7, so an id without a name needs a second clue.
        let has_same_payload = self.payload.is_some() && self.payload == job.payload;
        let has_no_other_error = self.error.is_none() || self.error == job.error;
        kind != ClueKind::Id || has_same_payload || (matching != EnvelopeMatching::AcrossQueues && has_no_other_error)
    }
}

/// Returns, for each envelope, the index of its failed job. No job is matched twice.
pub fn match_envelopes(
    envelopes: &[MatchClues],
    jobs: &[MatchClues],
    matching: EnvelopeMatching,
) -> Vec<Option<usize>> {
    let mut rounds = vec![(ClueKind::Id, SAME_JOB_WINDOW), (ClueKind::Payload, SAME_JOB_WINDOW)];
    if matching == EnvelopeMatching::AnyClue {
        rounds.extend([(ClueKind::Error, SAME_ERROR_WINDOW), (ClueKind::Name, SAME_ERROR_WINDOW)]);
    }
    let mut matches = vec![None; envelopes.len()];
    let mut is_taken = vec![false; jobs.len()];
    let envelopes_by_time = indices_by_time(envelopes);
    let jobs_by_time = indices_by_time(jobs);
    // An envelope that gives a name fits fewer jobs, so it chooses before the others.
    let (named, nameless): (Vec<usize>, Vec<usize>) =
        envelopes_by_time.iter().partition(|&&index| envelopes[index].name.is_some());
    let turns = [named, nameless].into_iter().flat_map(|group| rounds.iter().map(move |&round| (group.clone(), round)));
    for (mut seekers, (kind, window)) in turns {
        seekers.retain(|&index| matches[index].is_none() && envelopes[index].uses(kind));
        if seekers.is_empty() {
            continue;
        }
        // For each clue that an envelope has, the free jobs that have it too, oldest first.
        let mut free_jobs: HashMap<NonZeroU64, Vec<usize>> =
            seekers.iter().filter_map(|&index| Some((envelopes[index].get(kind)?, Vec::new()))).collect();
        for &index in jobs_by_time.iter().filter(|&&index| !is_taken[index]) {
            if let Some(alike) = jobs[index].get(kind).and_then(|clue| free_jobs.get_mut(&clue)) {
                alike.push(index);
            }
        }
        // The newest go first, because retention and earlier replays leave the older envelopes without a job.
        for index in seekers.into_iter().rev() {
            let envelope = &envelopes[index];
            let Some(alike) = envelope.get(kind).and_then(|clue| free_jobs.get_mut(&clue)) else { continue };
            // A job that is too new for this envelope is too new for all the older ones as well.
            while alike.last().is_some_and(|&job| jobs[job].at - envelope.at > window) {
                alike.pop();
            }
            let newest_first = (0..alike.len()).rev().take(MAX_TRIED_JOBS);
            let in_window = newest_first.take_while(|&place| envelope.at - jobs[alike[place]].at <= window);
            let mut fitting = in_window.filter(|&place| envelope.agrees_with(&jobs[alike[place]], kind, matching));
            // Several queues can have a job with this id. The one that died nearest in time is the most likely.
            let chosen = match kind {
                ClueKind::Id => fitting.min_by_key(|&place| (envelope.at - jobs[alike[place]].at).millis().abs()),
                _ => fitting.next(),
            };
            if let Some(place) = chosen {
                let job = alike.remove(place);
                matches[index] = Some(job);
                is_taken[job] = true;
            }
        }
    }
    matches
}

fn indices_by_time(all: &[MatchClues]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..all.len()).collect();
    indices.sort_by_key(|&index| all[index].at);
    indices
}

#[cfg(test)]
mod tests {
    use super::EnvelopeMatching::{AcrossQueues, AnyClue, IdOrPayload};
    use super::*;

    fn clues(second: i64, id: Option<&str>, data: &str) -> MatchClues {
        MatchClues::new(Time::from_millis(second * 1000), id, Some("mail"), Some(data.as_bytes()), Some("boom"))
    }

    #[test]
    fn an_envelope_finds_its_job_by_the_best_clue_that_it_has() {
        let jobs = [clues(100, Some("1"), "1"), clues(100, Some("2"), "2"), clues(100, Some("3"), "3")];
        let envelopes =
            [clues(101, None, "{}"), clues(101, None, " 1"), clues(101, Some("3"), "{}"), clues(50, None, "{}")];
        assert_eq!(match_envelopes(&envelopes, &jobs, AnyClue), [Some(1), Some(0), Some(2), None]);
        assert_eq!(match_envelopes(&envelopes, &jobs, IdOrPayload), [None, Some(0), Some(2), None]);
    }

    #[test]
    fn a_job_is_matched_once_and_never_by_an_envelope_with_another_id() {
        let jobs = [clues(100, Some("1"), "1")];
        let envelopes = [clues(90, None, "1"), clues(100, None, "1"), clues(100, Some("7"), "1")];
        assert_eq!(match_envelopes(&envelopes, &jobs, AnyClue), [None, Some(0), None]);
    }

    #[test]
    fn across_queues_an_id_needs_the_name_or_the_payload_too() {
        let jobs = [clues(100, Some("7"), "1")];
        let nameless = |data| [MatchClues { name: None, ..clues(100, Some("7"), data) }];
        assert_eq!(match_envelopes(&nameless("2"), &jobs, AnyClue), [Some(0)]);
        assert_eq!(match_envelopes(&nameless("2"), &jobs, AcrossQueues), [None]);
        assert_eq!(match_envelopes(&nameless("1"), &jobs, AcrossQueues), [Some(0)]);
        assert_eq!(match_envelopes(&[clues(100, Some("7"), "2")], &jobs, AcrossQueues), [Some(0)]);
    }
}
