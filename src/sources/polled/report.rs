//! Tells the feed what a `ListFollower` finds: deaths, departures, first failures and the state of each queue.
//!
//! It decides which entries were counted before a restart, which are backlog, and when each died by dlqd's clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::PolledSource;
use super::letter::{JOBS_PER_READ, PolledLetter, address_of, identity_of};
use super::list::{DeadList, Entry, FinishedJobs};
use super::mirror::{EntryKey, EntryTally, Mirror, MirroredEntry};
use super::replayed::ReplayedJobs;
use super::saved::SavedList;
use crate::intake::DeadLetter;
use crate::letters::LetterStatus;
use crate::model::{LetterKey, Name, QueueState, RETRYING, Recent, Span, Time};
use crate::sources::{Feed, Known, SourceConfig, SourceError};

/// A time of death that is further than this from when the entry appeared comes from a wrong clock or time zone.
const CLOCK_SLACK: Span = Span::from_mins(1);
/// With this many facts waiting, they are committed. A larger batch holds up the engine longer.
const FACTS_PER_COMMIT: usize = 2000;
/// A first failure that is found later than this is of no use for an alert.
const OLDEST_FIRST_FAILURE: Span = Span::from_mins(5);
/// A job waits at least this long for its first retry, by Sidekiq's default. So if none waits, none has failed since.
const SHORTEST_FIRST_RETRY: Span = Span::from_secs(15);
/// How many first failures are remembered, so that each is reported once. It is above what one reading can return.
const REMEMBERED_FIRST_FAILURES: usize = 100_000;

const SLOW_ADVICE: &str =
    "the server is slow to list dead jobs, so dlqd asks less often. dlqd audit says if an index would help";

/// The deaths that the ledger had counted before this start.
#[derive(Clone)]
pub enum CountedBefore {
    All(Arc<Known>),
    /// They would take too much memory, so the ledger is asked about each page.
    TooMany,
}

pub struct ListReporter {
    pub feed: Feed,
    list: Arc<dyn DeadList>,
    config: Arc<SourceConfig>,
    replayed: ReplayedJobs,
    saved_key: String,
    saved: SavedList,
    /// It is set only until the whole list has been read once.
    counted_before: Option<CountedBefore>,
    /// When the latest poll ended. What the next one finds has died since about then.
    polled_at: Time,
    /// The latest state that was reported for each queue, by the library's name for it.
    reported: BTreeMap<Name, QueueState>,
    /// The first failures that have been seen. It is `None` before the first reading.
    first_failures: Option<Recent<()>>,
    /// The time since which every first failure is known. It is `None` if some were waiting at the first reading.
    first_failures_complete_since: Option<Time>,
}

/// The state of a queue of `list` that holds these entries.
pub fn queue_state(list: &dyn DeadList, queue: &str, contents: EntryTally) -> QueueState {
    let now = Time::now();
    QueueState {
        queue: list.label(queue),
        depth: Some(contents.depth),
        oldest_at: contents.oldest_at.map(|oldest| oldest.min(now)),
        oldest_estimated: contents.oldest_at.is_some_and(|oldest| oldest > now + CLOCK_SLACK),
        catches_up: true,
        sees: list.info().sees.clone(),
        ..QueueState::default()
    }
}

/// The name under which the detector follows a queue's first failures, apart from its deaths.
fn retrying(label: &str) -> String {
    format!("{label}{RETRYING}")
}

impl ListReporter {
    pub fn new(source: &PolledSource, list: Arc<dyn DeadList>, feed: Feed, saved: SavedList) -> Self {
        Self {
            feed,
            config: source.config.clone(),
            replayed: source.replayed.clone(),
            saved_key: SavedList::key(source.library.name(), &list.info().key),
            list,
            saved,
            counted_before: None,
            polled_at: Time::now(),
            reported: BTreeMap::new(),
            first_failures: None,
            first_failures_complete_since: None,
        }
    }

    /// Prepares for the first reading of the whole list. Returns true if its backlog was read before this start.
    pub fn start_catching_up(&mut self, counted: CountedBefore, mirror: &mut Mirror) -> bool {
        self.counted_before = Some(counted);
        let is_outdated =
            |label: &Name, queue: &mut Name| self.list.label(queue) != *label || !self.config.watches(label);
        for (label, _) in self.saved.queues.extract_if(.., is_outdated) {
            self.feed.queue_gone(&label);
        }
        for queue in self.saved.queues.values() {
            mirror.add_queue(queue);
        }
        // The record goes into the same commit as the first deaths. It tells the next start to look those up.
        self.feed.save_cursor(&self.saved_key, &self.saved);
        self.saved.complete_since.is_some()
    }

    pub fn finish_catching_up(&mut self, mirror: &mut Mirror) {
        self.counted_before = None;
        self.report_contents(mirror);
        self.polled_at = Time::now();
        if self.saved.complete_since.is_none() {
            // Limits and retention delete the oldest entries first, so the list is complete since its oldest.
            let oldest_deaths = mirror.contents().into_iter().filter_map(|(_, contents)| contents.oldest_at);
            self.saved.complete_since = oldest_deaths.chain([self.feed.first_watched()]).min();
            self.feed.save_cursor(&self.saved_key, &self.saved);
        }
    }

    pub fn note_poll(&mut self) {
        self.polled_at = Time::now();
    }

    /// Reports the deaths among entries that are new to the mirror, and returns how many were not known.
    pub async fn report_arrivals(&mut self, mut entries: Vec<Entry>) -> Result<u64, SourceError> {
        entries.retain(|entry| self.config.watches(&self.list.label(&entry.job.queue)));
        self.drop_counted(&mut entries).await?;
        for chunk in entries.chunks(JOBS_PER_READ) {
            let letters = PolledLetter::read_all(&*self.list, &self.config, chunk).await?;
            for (entry, letter) in chunk.iter().zip(&letters) {
                let backlog = self.is_backlog(entry.died_at, &letter.label);
                let at = self.time_of_death(entry.died_at, backlog);
                let identity = identity_of(&self.feed, &*self.list, &entry.job);
                let address = address_of(identity);
                let dead_letter = DeadLetter {
                    identity: Some(identity),
                    address: Some(&address),
                    backlog,
                    ..letter.as_dead_letter(at)
                };
                if self.replayed.has(&self.list.info().key, &entry.job) {
                    self.feed.died_again(&dead_letter);
                } else {
                    self.feed.died(&dead_letter);
                }
                self.report_field_names(entry, letter).await?;
            }
            self.commit_if_large().await?;
        }
        Ok(entries.len() as u64)
    }

    /// Now and then, reads a payload to tell the user which fields `keep` could name.
    async fn report_field_names(&mut self, entry: &Entry, letter: &PolledLetter) -> Result<(), SourceError> {
        let job_type = letter.job.job_type.as_deref();
        if self.config.keep.is_empty()
            && self.feed.wants_field_names(&letter.label, job_type)
            && let Some(Some(job)) = self.list.read(std::slice::from_ref(entry), true).await?.first()
        {
            self.feed.field_names(&letter.label, job_type, &job.payload);
        }
        Ok(())
    }

    /// Reports entries that have left the list. Those below the position `trimmed_below` were deleted by its limit.
    pub async fn report_departures(
        &mut self,
        departed: &[(EntryKey, MirroredEntry)],
        trimmed_below: i64,
    ) -> Result<(), SourceError> {
        let mut expired = BTreeMap::<Name, u64>::new();
        let now = Time::now();
        for (key, entry) in departed {
            let Some(label) = self.watched_label(&entry.queue) else { continue };
            self.feed.left(&label, &address_of(key.identity), LetterStatus::Gone, now);
            if key.position < trimmed_below {
                *expired.entry(label).or_default() += 1;
            }
            self.commit_if_large().await?;
        }
        for (label, count) in expired {
            self.feed.expired(&label, count);
        }
        Ok(())
    }

    /// Reports that deaths may have come and gone unseen. Their number and their queues cannot be known, so it counts
    /// as one event on the queue of the oldest entry.
    pub fn report_gap(&mut self, mirror: &Mirror) {
        if let Some(label) = mirror.iter().find_map(|(_, entry)| self.watched_label(&entry.queue)) {
            self.feed.missed(&label, 1);
        }
    }

    pub fn report_throughput(&mut self, finished: &[FinishedJobs]) {
        for jobs in finished {
            if let Some(label) = self.watched_label(&jobs.queue) {
                // The list knows only the library's own job types.
                let has_own_types = self.config.fields.job_type.is_some() || !self.config.formats.is_empty();
                let job_type = if has_own_types { None } else { jobs.job_type.as_deref() };
                self.feed.throughput(&label, job_type, Time::now(), jobs.count);
            }
        }
    }

    /// Reports the jobs that have failed for the first time since the previous call. They are not dead letters.
    pub async fn report_first_failures(&mut self) -> Result<(), SourceError> {
        if !self.list.info().shows_first_failures {
            return Ok(());
        }
        let mut entries = self.list.first_failures().await?;
        // What the first reading finds may have been reported before a restart.
        let is_first_reading = self.first_failures.is_none();
        if is_first_reading && entries.is_empty() {
            self.first_failures_complete_since = Some(Time::now() - SHORTEST_FIRST_RETRY);
        }
        let seen = self.first_failures.get_or_insert_with(|| Recent::new(REMEMBERED_FIRST_FAILURES));
        let now = Time::now();
        entries.retain(|entry| {
            let is_new = seen.insert(identity_of(&self.feed, &*self.list, &entry.job).0, ());
            is_new && !is_first_reading && now - entry.died_at < OLDEST_FIRST_FAILURE
        });
        entries.retain(|entry| self.watched_label(&entry.job.queue).is_some());
        entries.sort_by_key(|entry| entry.died_at);
        for chunk in entries.chunks(JOBS_PER_READ) {
            let letters = PolledLetter::read_all(&*self.list, &self.config, chunk).await?;
            for (entry, letter) in chunk.iter().zip(&letters) {
                let queue = &retrying(&letter.label);
                let origin = Some(&*letter.label);
                self.feed.failed_first(&DeadLetter { queue, origin, ..letter.as_dead_letter(entry.died_at.min(now)) });
            }
            self.feed.commit().await?;
        }
        Ok(())
    }

    /// Reports each queue whose state has changed. `is_slow` says that polls are further apart than they should be.
    pub fn report_queues(&mut self, mirror: &mut Mirror, is_slow: bool) {
        let queues_before = self.saved.queues.len();
        for (queue, contents) in mirror.contents() {
            let mut state = queue_state(&*self.list, &queue, contents);
            state.advice = is_slow.then(|| SLOW_ADVICE.into());
            if self.reported.get(&queue) == Some(&state) || !self.config.watches(&state.queue) {
                continue;
            }
            if self.saved.queues.insert(state.queue.clone(), queue.clone()).is_none() {
                self.feed.backlog_read(&state.queue, self.saved.complete_since);
                if self.list.info().shows_first_failures {
                    self.feed.backlog_read(&retrying(&state.queue), self.first_failures_complete_since);
                }
            }
            self.feed.queue(state.clone());
            self.reported.insert(queue, state);
        }
        if self.saved.queues.len() != queues_before {
            self.feed.save_cursor(&self.saved_key, &self.saved);
        }
    }

    async fn commit_if_large(&mut self) -> Result<(), SourceError> {
        if self.feed.pending() >= FACTS_PER_COMMIT { self.feed.commit().await } else { Ok(()) }
    }

    /// Says what each queue holds, so that the dead letters which left while dlqd was away are shown as gone.
    fn report_contents(&mut self, mirror: &Mirror) {
        if mirror.floor() != i64::MIN {
            // The mirror does not know the entries below its floor one by one.
            return;
        }
        let mut keys: BTreeMap<&Name, Vec<LetterKey>> = self.saved.queues.values().map(|it| (it, Vec::new())).collect();
        for (key, entry) in mirror.iter() {
            if let Some(of_queue) = keys.get_mut(&entry.queue) {
                of_queue.push(self.feed.key_of(&address_of(key.identity)));
            }
        }
        for (queue, keys) in keys {
            self.feed.listed(&self.list.label(queue), keys);
        }
    }

    fn watched_label(&self, queue: &str) -> Option<Name> {
        Some(self.list.label(queue)).filter(|label| self.config.watches(label))
    }

    /// Leaves out the entries whose deaths were counted before this start.
    async fn drop_counted(&self, entries: &mut Vec<Entry>) -> Result<(), SourceError> {
        let identity = |entry: &Entry| identity_of(&self.feed, &*self.list, &entry.job);
        let known = match &self.counted_before {
            None => return Ok(()),
            Some(CountedBefore::All(known)) => known.clone(),
            Some(CountedBefore::TooMany) => {
                let wanted = entries.iter().map(identity).collect();
                Arc::new(self.feed.known_among(wanted).await?)
            }
        };
        // Retention has deleted the identities of older deaths.
        let horizon = if self.saved.complete_since.is_some() { known.horizon } else { Time::EPOCH };
        entries.retain(|entry| entry.died_at >= horizon && !known.contains(identity(entry)));
        Ok(())
    }

    /// Only the first reading of a queue can find backlog. After that, a new entry is new whatever its clock says.
    fn is_backlog(&self, died_at: Time, label: &Name) -> bool {
        let is_first_reading = self.counted_before.is_some() && !self.saved.queues.contains_key(label);
        is_first_reading && (died_at < self.feed.first_watched() || died_at > Time::now() + CLOCK_SLACK)
    }

    /// When an entry with this recorded time died, by dlqd's clock.
    fn time_of_death(&self, recorded: Time, is_backlog: bool) -> Time {
        let now = Time::now();
        let earliest = match &self.counted_before {
            _ if is_backlog => Time::EPOCH,
            Some(_) => self.feed.first_watched(),
            None => self.polled_at,
        };
        if recorded < earliest - CLOCK_SLACK { now } else { recorded.min(now) }
    }
}
