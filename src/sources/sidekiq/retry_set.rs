//! Finds the jobs in Sidekiq's retry set that have just failed for the first time.
//!
//! By default a job dies about 20 days after its first failure, which is too late to notice a bad deploy. The set's
//! score is the time of the next run, and a first retry is due 15 to 25 seconds after the failure. So the jobs that are
//! due soon are read often. The others are read now and then, for jobs with a delay of their own.

use std::time::Duration;

use super::job::SidekiqJob;
use super::keys::SidekiqKeys;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::polled::{DeathRef, Entry, RequestPace};

/// How far ahead the frequent reading looks, in seconds. It leaves room for a worker's clock to be a little fast.
const SOON: f64 = 40.0;
/// The most members in one reading. It bounds the load on Redis when the set is huge.
const MAX_MEMBERS: usize = 5000;
const PAGE_SIZE: usize = 250;
/// The pause after a reading, for each member that it returned. A member costs Redis about a microsecond.
const REST_PER_MEMBER: Duration = Duration::from_micros(200);
/// A reading without the limit of `SOON` rests this many times as long.
const FAR_REST_FACTOR: u32 = 10;
const SHORTEST_FAR_REST: Duration = Duration::from_secs(3);

pub struct RetrySetReader {
    near: RequestPace,
    far: RequestPace,
}

impl RetrySetReader {
    pub fn new() -> Self {
        Self { near: RequestPace::new(), far: RequestPace::new() }
    }

    /// Returns the jobs that have failed exactly once, or nothing if no reading is due.
    pub async fn first_failures(&mut self, keys: &SidekiqKeys) -> Result<Vec<Entry>, SourceError> {
        let mut entries = Vec::new();
        if !self.near.is_due() {
            return Ok(entries);
        }
        let looks_far = self.far.is_due();
        let mut min = Time::now().millis() as f64 / 1000.0;
        let max = if looks_far { f64::INFINITY } else { min + SOON };
        let mut read = 0;
        while read < MAX_MEMBERS {
            let members = keys.range("retry", min, max, PAGE_SIZE).await?;
            let is_last_page = members.len() < PAGE_SIZE;
            read += members.len();
            for member in members {
                min = member.score.next_up();
                let job = SidekiqJob::parse(&member.bytes);
                if let Some(failed_at) = job.only_failure() {
                    let job = DeathRef { queue: job.queue(), id: job.id(), position: failed_at.millis() };
                    entries.push(Entry { job, died_at: failed_at, bytes: member.bytes });
                }
            }
            if is_last_page {
                break;
            }
        }
        let rest = REST_PER_MEMBER * read as u32;
        self.near.rest(rest);
        if looks_far {
            self.far.rest((rest * FAR_REST_FACTOR).max(SHORTEST_FAR_REST));
        }
        Ok(entries)
    }
}
