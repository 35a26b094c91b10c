//! Decides which failed job an envelope is a copy of, so that one death is replayed only once.
//!
//! An envelope need not name its job. So the two are compared by the best clue that the envelope has.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::model::{Span, Time};

/// How far apart a job and its envelope may be dated, when the id or the payload matches. They may be dated by two
/// machines. Longer would allow for worse clocks, and could match an envelope with a later death of the same job.
const SAME_JOB_WINDOW: Span = Span::from_mins(10);
/// How far apart they may be dated when only the error matches. Many jobs share an error, so this is short.
const SAME_ERROR_WINDOW: Span = Span::from_secs(5);

/// What an envelope and its failed job have in common. Each clue is a hash that includes the job's name.
#[derive(Clone, Copy, Default)]
pub struct MatchClues {
    /// The time of death.
    pub at: Time,
    /// `None` for an envelope that does not give its job's id.
    id: Option<u64>,
    payload: u64,
    error: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum ClueKind {
    Id,
    Payload,
    Error,
}

impl MatchClues {
    pub fn new(at: Time, id: Option<&str>, name: Option<&str>, data: &[u8], error: Option<&str>) -> Self {
        let hasher = FixedState::default();
        // The payload is parsed, so that its spacing and the order of its keys do not matter.
        let payload = serde_json::from_slice::<serde_json::Value>(data).ok();
        Self {
            at,
            id: id.map(|id| hasher.hash_one((name, id))),
            payload: hasher.hash_one((name, payload.map(|payload| payload.to_string()))),
            error: hasher.hash_one((name, error)),
        }
    }

    /// Clues that hold only a time, for a job that there is no envelope to compare with.
    pub fn only_time(at: Time) -> Self {
        Self { at, ..Self::default() }
    }

    fn get(&self, kind: ClueKind) -> Option<u64> {
        match kind {
            ClueKind::Id => self.id,
            ClueKind::Payload => Some(self.payload),
            ClueKind::Error => Some(self.error),
        }
    }
}

/// Returns, for each envelope, the index of its failed job. No job is matched twice.
/// `payload_complete` says that envelopes hold whole payloads, so that a different payload means a different job.
pub fn match_envelopes(envelopes: &[MatchClues], jobs: &[MatchClues], payload_complete: bool) -> Vec<Option<usize>> {
    let mut rounds = vec![(ClueKind::Id, SAME_JOB_WINDOW), (ClueKind::Payload, SAME_JOB_WINDOW)];
    if !payload_complete {
        rounds.push((ClueKind::Error, SAME_ERROR_WINDOW));
    }
    let mut matches = vec![None; envelopes.len()];
    let mut is_taken = vec![false; jobs.len()];
    for (kind, window) in rounds {
        let mut free_jobs: HashMap<_, Vec<usize>> = HashMap::default();
        for index in indices_by_time(jobs).into_iter().filter(|&index| !is_taken[index]) {
            free_jobs.entry(jobs[index].get(kind)).or_default().push(index);
        }
        // The newest go first, because retention and earlier replays leave the older envelopes without a job.
        for index in indices_by_time(envelopes).into_iter().rev() {
            let envelope = &envelopes[index];
            // An envelope that gives an id is matched by that alone.
            let uses_this_clue = envelope.id.is_some() == (kind == ClueKind::Id);
            if matches[index].is_some() || !uses_this_clue {
                continue;
            }
            let Some(alike) = free_jobs.get_mut(&envelope.get(kind)) else { continue };
            // A job that is too new for this envelope is too new for all the older ones as well.
            while alike.last().is_some_and(|&job| jobs[job].at - envelope.at > window) {
                alike.pop();
            }
            if let Some(job) = alike.pop_if(|&mut job| envelope.at - jobs[job].at <= window) {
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
    use super::*;

    fn clues(second: i64, id: Option<&str>, data: &str) -> MatchClues {
        MatchClues::new(Time::from_millis(second * 1000), id, Some("mail"), data.as_bytes(), Some("boom"))
    }

    #[test]
    fn an_envelope_finds_its_job_by_the_best_clue_that_it_has() {
        let jobs = [clues(100, Some("1"), "1"), clues(100, Some("2"), "2"), clues(100, Some("3"), "3")];
        let envelopes =
            [clues(101, None, "{}"), clues(101, None, " 1"), clues(101, Some("3"), "{}"), clues(50, None, "{}")];
        assert_eq!(match_envelopes(&envelopes, &jobs, false), [Some(1), Some(0), Some(2), None]);
        assert_eq!(match_envelopes(&envelopes, &jobs, true), [None, Some(0), Some(2), None]);
    }

    #[test]
    fn a_job_is_matched_once_and_never_by_an_envelope_with_another_id() {
        let jobs = [clues(100, Some("1"), "1")];
        let envelopes = [clues(90, None, "1"), clues(100, None, "1"), clues(100, Some("7"), "1")];
        assert_eq!(match_envelopes(&envelopes, &jobs, false), [None, Some(0), None]);
    }
}
