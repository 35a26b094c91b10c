//! Takes in the events that arrive at `POST /v1/events`.
//!
//! When the ledger cannot be written, a batch is counted in memory, so that alerts go on, but the sender gets an
//! error and sends it again. The engine remembers such batches, so that it does not count them a second time.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::ingest::{Pushed, Receipt};
use super::{Engine, setting};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Fact, Identity, Name, PUSH, Recent, Span, Time};

/// For how many of the latest pushed deaths the job type is remembered. A replay's outcome may name only the id.
const REMEMBERED_JOB_TYPES: usize = 50_000;
/// How long a batch is awaited after it was last refused. If its sender has given up, one new batch with exactly
/// the same bytes is dropped within this time. If it is sent again after this time, it may be counted twice.
const RETRY_WINDOW: Span = Span::from_hours(1);
/// The most refused batches that are awaited at once. They are stored as one record, at about 50 bytes each.
const MAX_REFUSED_BATCHES: usize = 10_000;

/// What the engine remembers of earlier pushes.
pub(super) struct PushState {
    /// By a hash of queue and id.
    job_types: Recent<Name>,
    refused: RefusedBatches,
}

/// The batches that were counted but not acknowledged. The ledger stores this together with their events.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct RefusedBatches {
    /// By a keyed hash of the request, when it was last refused.
    times: BTreeMap<u64, Time>,
    #[serde(skip)]
    changed: bool,
}

impl PushState {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let refused = ledger.record(Record::Setting, setting::REFUSED_BATCHES)?.unwrap_or_default();
        let mut state = Self { job_types: Recent::new(REMEMBERED_JOB_TYPES), refused };
        let mut loaded = 0;
        ledger.latest_events(PUSH, |events| {
            for event in &events {
                state.remember_job_type(&event.fact);
            }
            loaded += events.len();
            loaded < REMEMBERED_JOB_TYPES
        })?;
        Ok(state)
    }

    /// Adds the refused batches to the commit that is about to be tried, if they have changed.
    pub fn save(&mut self, writes: &mut Writes, now: Time) {
        if std::mem::take(&mut self.refused.changed) {
            self.refused.times.retain(|_, refused_at| now - *refused_at <= RETRY_WINDOW);
            writes.put(Record::Setting, setting::REFUSED_BATCHES, &self.refused);
        }
    }

    fn remember_job_type(&mut self, fact: &Fact) {
        if let Fact::DeadLetter(death) = fact
            && let Some(id) = &death.id
        {
            self.job_types.insert(job_key(&death.queue, id), death.job_type.clone());
        }
    }
}

impl Engine {
    /// Records pushed events. A batch that repeats an `idempotency_key` is dropped whole.
    pub fn push(&mut self, mut events: Vec<Pushed>, idempotency_key: Option<Identity>) -> Receipt {
        if events.is_empty() || idempotency_key.is_some_and(|key| !self.recent_deaths.insert_timed(key)) {
            return Receipt { accepted: 0, duplicates: events.len() };
        }
        for Pushed { fact, .. } in &mut events {
            self.pushes.remember_job_type(fact);
            match fact {
                Fact::Deploy(deploy) => self.config.fill_in_deploy_queues(deploy),
                Fact::Replay { queue, job_type: job_type @ None, id: Some(id), .. } => {
                    *job_type = self.pushes.job_types.get(job_key(queue, id)).cloned();
                }
                _ => {}
            }
        }
        self.record(&PUSH.into(), events, idempotency_key)
    }

    /// Notes that a batch was counted, but that its sender is being told to send it again.
    pub fn await_retry(&mut self, request: Identity) {
        let refused = &mut self.pushes.refused;
        if refused.times.len() >= MAX_REFUSED_BATCHES {
            refused.times.pop_first();
        }
        refused.times.insert(request.0, self.now);
        refused.changed = true;
    }

    /// Returns true if `await_retry` was called for this request, and stops waiting for it.
    pub fn take_awaited_retry(&mut self, request: Identity) -> bool {
        let refused = &mut self.pushes.refused;
        let Some(refused_at) = refused.times.remove(&request.0) else { return false };
        refused.changed = true;
        self.now - refused_at <= RETRY_WINDOW
    }
}

fn job_key(queue: &str, id: &str) -> u64 {
    FixedState::default().hash_one((queue, id))
}
