//! Counts each death once, though it can be met twice: as an event, and as a job in the queue.
//!
//! An event always counts, since the cursor passes it only once. It takes the identity (job id, stamp)
//! if the hash still has one. A job in the queue counts only if its identity is new after the cursor
//! has passed the moment at which it was listed.

use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Context;
use super::tracker::Life;
use crate::model::{Identity, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::job::Job;
use crate::sources::bullmq::letter::Letter;
use crate::sources::bullmq::link::Link;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::stream::{Entry, Event, StreamId};

/// Identities stay in memory at least this long, to cover what a reading of the ledger is too old for.
pub const RECENT: Duration = Duration::from_secs(30);

/// What a queue's follower shares with its backfill.
pub struct Deaths {
    pub queue: Queue,
    pub progress: watch::Sender<Progress>,
    recent: Mutex<Recent>,
}

#[derive(Clone, Copy)]
pub struct Progress {
    /// Every death up to this event has claimed its identity.
    pub passed: StreamId,
    pub blind_until: Time,
}

struct Recent {
    young: HashSet<Identity>,
    old: HashSet<Identity>,
    since: Instant,
}

/// A `failed` event, or the `added` of an envelope.
pub struct Death {
    pub entry: Entry,
    pub life: Life,
}

impl Deaths {
    pub fn new(queue: Queue, progress: Progress) -> Self {
        let recent = Recent { young: HashSet::default(), old: HashSet::default(), since: Instant::now() };
        Self { queue, progress: watch::Sender::new(progress), recent: Mutex::new(recent) }
    }

    /// Gives each death its details from the job's hash, where there still is one.
    pub async fn letters(&self, cx: &Context, link: &Link, deaths: Vec<Death>) -> Result<Vec<Letter>, SourceError> {
        let queue = &self.queue;
        let ids = deaths.iter().map(|death| death.entry.job.clone()).collect();
        let jobs = Job::fetch(link, queue, ids, Letter::fields(queue, &cx.config)).await?;
        let read = |(Death { entry, life }, mut job): (Death, Job)| {
            let at = link.master(queue).time_of(entry.id);
            let stamped = Letter::stamp(queue, &job).map(|stamp| self.identity(cx, &job.id, stamp));
            let reason = if let Event::Failed { reason } = entry.event { reason } else { None };
            let mut letter = Letter::read(queue, &cx.config, &mut job, reason);
            let own = stamped.filter(|&identity| self.claim(identity));
            letter.identity = Some(own.unwrap_or_else(|| cx.feed.identity(("event", &queue.base, entry.id))));
            letter.died_at(at);
            if !queue.holds_envelopes {
                letter.job_type = letter.job_type.take().or(life.name.as_deref().map(String::from));
                letter.enqueued_at = life.added_at.or(letter.enqueued_at);
            }
            // A job that delayed itself looks as if it was retried, but its hash counts one attempt.
            if life.whole && letter.first_failed_at.is_none() {
                letter.first_failed_at = life.first_failed_at.or(Some(at));
            }
            letter
        };
        Ok(deaths.into_iter().zip(jobs).map(read).collect())
    }

    pub fn identity(&self, cx: &Context, job: &[u8], stamp: i64) -> Identity {
        cx.feed.identity(("job", &self.queue.base, job, stamp))
    }

    pub fn is_recent(&self, identity: Identity) -> bool {
        let recent = self.recent.lock().unwrap();
        recent.young.contains(&identity) || recent.old.contains(&identity)
    }

    /// False if another death has the identity.
    pub fn claim(&self, identity: Identity) -> bool {
        let mut recent = self.recent.lock().unwrap();
        !recent.old.contains(&identity) && recent.young.insert(identity)
    }

    /// Not to be called during a backfill, whose reading of the ledger grows older meanwhile.
    pub fn forget_old(&self) {
        let mut recent = self.recent.lock().unwrap();
        if recent.since.elapsed() >= RECENT {
            *recent =
                Recent { old: std::mem::take(&mut recent.young), young: HashSet::default(), since: Instant::now() };
        }
    }
}
