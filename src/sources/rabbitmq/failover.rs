//! Chooses among the addresses of a cluster's nodes. AMQP and the management API both use it.
//!
//! A node may refuse a connection, or accept it and then stay silent. Either way the next address is tried.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use crate::sources::SourceError;

/// Addresses that all lead to the same broker.
pub struct Addresses<T> {
    pub all: Vec<T>,
    /// The index of the address that answered last. It is tried first.
    preferred: AtomicUsize,
}

impl<T> Addresses<T> {
    pub fn new(all: Vec<T>) -> Self {
        Self { all, preferred: AtomicUsize::new(0) }
    }

    /// Runs `attempt` on one address after another, and returns the first answer.
    ///
    /// The next attempt starts when one fails, or when none has ended for `head_start`. Earlier attempts go on
    /// meanwhile. A refusal, such as a wrong password, is an answer, because every node would give the same.
    pub async fn first_answer<'a, R, F>(
        &'a self,
        head_start: Duration,
        attempt: impl Fn(&'a T) -> F,
    ) -> Result<R, SourceError>
    where
        F: Future<Output = Result<R, SourceError>>,
    {
        let preferred = self.preferred.load(Ordering::Relaxed);
        let mut untried = (preferred..self.all.len()).chain(0..preferred);
        let mut running = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            if let Some(index) = untried.next() {
                let answer = attempt(&self.all[index]);
                running.push(async move { (index, answer.await) });
            }
            match timeout(head_start, running.next()).await {
                Err(_still_waiting) => {}
                Ok(None) => return Err(SourceError::Unavailable(failures.join("; "))),
                Ok(Some((_, Err(SourceError::Unavailable(failure))))) => {
                    failures.push(failure);
                    failures.dedup();
                }
                Ok(Some((index, answer))) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return answer;
                }
            }
        }
    }
}
