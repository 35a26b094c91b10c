//! Matches envelopes with the failed jobs that they are copies of, so that a death is replayed only once.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::model::{Span, Time};

/// An envelope and its original may be timed by two machines.
const SAME_JOB_WINDOW: Span = Span::from_mins(10);
/// Without an id or the same payload to go by, only a death at the same moment will do.
const SAME_ERROR_WINDOW: Span = Span::from_secs(5);

/// Hashes of what an envelope and its original have in common.
#[derive(Clone, Copy)]
pub struct Likeness {
    at: Time,
    id: Option<u64>,
    payload: u64,
    error: u64,
}

impl Likeness {
    pub fn new(at: Time, id: Option<&str>, name: Option<&str>, data: &[u8], error: Option<&str>) -> Self {
        let hasher = FixedState::default();
        let payload = serde_json::from_slice::<serde_json::Value>(data).ok();
        Self {
            at,
            id: id.map(|id| hasher.hash_one((name, id))),
            payload: hasher.hash_one((name, payload.map(|payload| payload.to_string()))),
            error: hasher.hash_one((name, error)),
        }
    }
}

/// For each envelope, the index of its original. `sanitized` says that payloads may differ.
pub fn pair(envelopes: &[Likeness], originals: &[Likeness], sanitized: bool) -> Vec<Option<usize>> {
    type Clue = fn(&Likeness) -> Option<u64>;
    let clues: [(Clue, Span); 3] = [
        (|it| it.id, SAME_JOB_WINDOW),
        (|it| Some(it.payload), SAME_JOB_WINDOW),
        (|it| Some(it.error), SAME_ERROR_WINDOW),
    ];
    let mut pairs = vec![None; envelopes.len()];
    let mut taken = vec![false; originals.len()];
    let by_time = |all: &[Likeness]| {
        let mut order: Vec<_> = (0..all.len()).collect();
        order.sort_by_key(|&index| all[index].at);
        order
    };
    for (round, (clue, window)) in clues.into_iter().take(if sanitized { 3 } else { 2 }).enumerate() {
        let mut free: HashMap<_, Vec<_>> = HashMap::default();
        for index in by_time(originals).into_iter().filter(|&index| !taken[index]) {
            free.entry(clue(&originals[index])).or_default().push(index);
        }
        // Newest first, because retention and earlier replays leave the older envelopes without an original.
        for index in by_time(envelopes).into_iter().rev() {
            let envelope = &envelopes[index];
            // An envelope that gives an id is matched by nothing else.
            if pairs[index].is_some() || envelope.id.is_some() != (round == 0) {
                continue;
            }
            let Some(alike) = free.get_mut(&clue(envelope)) else { continue };
            while alike.pop_if(|&mut original| originals[original].at - envelope.at > window).is_some() {}
            pairs[index] = alike.pop_if(|&mut original| envelope.at - originals[original].at <= window);
            pairs[index].into_iter().for_each(|original| taken[original] = true);
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(second: i64, id: Option<&str>, data: &str) -> Likeness {
        Likeness::new(Time::from_millis(second * 1000), id, Some("mail"), data.as_bytes(), Some("boom"))
    }

    #[test]
    fn an_envelope_finds_its_original_by_the_best_clue_that_it_has() {
        let originals = [job(100, Some("1"), "1"), job(100, Some("2"), "2"), job(100, Some("3"), "3")];
        let envelopes = [job(101, None, "{}"), job(101, None, " 1"), job(101, Some("3"), "{}"), job(50, None, "{}")];
        assert_eq!(pair(&envelopes, &originals, true), [Some(1), Some(0), Some(2), None]);
        assert_eq!(pair(&envelopes, &originals, false), [None, Some(0), Some(2), None]);
    }

    #[test]
    fn an_original_is_taken_once_and_never_by_an_envelope_with_another_id() {
        let originals = [job(100, Some("1"), "1")];
        let envelopes = [job(90, None, "1"), job(100, None, "1"), job(100, Some("7"), "1")];
        assert_eq!(pair(&envelopes, &originals, true), [None, Some(0), None]);
    }
}
