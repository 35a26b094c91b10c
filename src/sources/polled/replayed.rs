//! The jobs that dlqd has lately replayed. The replayer notes them, so that the watcher knows one that dies again.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::quality::FixedState;

use super::list::DeathRef;
use crate::model::{Recent, Span, Time};

/// How many jobs are remembered. A replay halts long before it has this many without an outcome.
const REMEMBERED_JOBS: usize = 20_000;
/// For how long a job's death is put down to its replay. A longer time covers a slower worker, but may take a new job
/// with the same id for the replayed one.
const WINDOW: Span = Span::from_mins(15);

/// When each job was last replayed. All clones share one memory, which a restart loses.
#[derive(Clone)]
pub struct ReplayedJobs(Arc<Mutex<Recent<Time>>>);

impl Default for ReplayedJobs {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Recent::new(REMEMBERED_JOBS))))
    }
}

impl ReplayedJobs {
    pub fn add(&self, list_key: &str, job: &DeathRef) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(key_of(list_key, job), Time::now());
    }

    pub fn has(&self, list_key: &str, job: &DeathRef) -> bool {
        let jobs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        jobs.get(key_of(list_key, job)).is_some_and(|replayed_at| Time::now() - *replayed_at <= WINDOW)
    }
}

fn key_of(list_key: &str, job: &DeathRef) -> u64 {
    FixedState::default().hash_one((list_key, &job.queue, &job.id))
}
