//! Lists the deaths in a queue for a plan, oldest first, each with both its failed job and its envelope.
//!
//! The queues can be too large to hold in memory. So the matcher keeps a window on each: its oldest jobs that have not
//! been listed yet. It matches the windows with each other, lists their older part, and then reads further.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use futures_util::TryStreamExt;

use super::{BullMqReplayer, sought};
use crate::model::{Name, Time};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::envelope_match::{EnvelopeMatching, MatchClues, match_envelopes};
use crate::sources::bullmq::job::{FieldNames, JobHash};
use crate::sources::bullmq::listing::{CollectionMember, JobLister, fetch_listed};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::redis::concurrently;
use crate::sources::{SoughtLetters, SourceError};

/// The windows hold about this many failed jobs, and as many envelopes, at about 400 bytes each. Larger windows would
/// also match an envelope that was added much later than its job died, in the middle of a flood.
const JOBS_IN_WINDOWS: usize = 30_000;
/// The window's size when there is no envelope to match. More would save a few round trips, and take more memory.
const JOBS_WITHOUT_MATCHING: usize = 4000;
/// How many windows are filled at once. More would save round trips, and hold more payloads in memory.
const WINDOWS_AT_ONCE: usize = 8;
const FIELDS_FOR_MATCHING: FieldNames = &["name", "finishedOn", "timestamp", "failedReason", "data"];

/// A failed job or an envelope.
pub struct StoredJob {
    /// The base of the queue that holds it.
    pub queue: Name,
    pub id: Vec<u8>,
    pub stamp: i64,
    clues: MatchClues,
    /// For an envelope, the base of the queue that its job died in, if that is known.
    origin: Option<Name>,
}

/// One death. At least one of `original` and `envelope` is set.
pub struct MatchedDeath {
    /// The base of the queue that the job goes back to. `None` if that is unknown or does not exist.
    pub origin: Option<Name>,
    pub original: Option<StoredJob>,
    pub envelope: Option<StoredJob>,
}

pub struct DeathMatcher<'a> {
    replayer: &'a BullMqReplayer,
    envelopes: Vec<QueueWindow>,
    /// The windows on failed sets, by the queue's base.
    originals: BTreeMap<Name, QueueWindow>,
    /// The origins that have been looked for, whether or not they exist.
    checked_origins: BTreeSet<Name>,
    /// True once there is a window on every watched queue.
    has_opened_all_queues: bool,
}

struct QueueWindow {
    queue: BullQueue,
    lister: JobLister,
    /// In order of their time of death.
    jobs: Vec<StoredJob>,
    has_read_all: bool,
}

impl<'a> DeathMatcher<'a> {
    pub async fn new(replayer: &'a BullMqReplayer) -> Result<Self, SourceError> {
        let own_queue = &replayer.queue;
        let mut matcher = Self {
            replayer,
            envelopes: Vec::new(),
            originals: BTreeMap::new(),
            checked_origins: BTreeSet::new(),
            has_opened_all_queues: false,
        };
        let envelope_queues = if own_queue.holds_envelopes {
            vec![own_queue.clone()]
        } else {
            matcher.originals.insert(own_queue.base.clone(), QueueWindow::new(replayer, own_queue.clone()));
            replayer.discovery.all().await?.into_iter().filter(|queue| queue.holds_envelopes).collect()
        };
        // A name such as `shop.dlq.v1` can point to a queue that does not exist. Its envelopes may then be from any.
        let sources = envelope_queues.iter().flat_map(|queue| &queue.sources);
        let existing =
            replayer.discovery.existing(sources.map(|base| replayer.discovery.queue(base)).collect()).await?;
        for mut queue in envelope_queues {
            queue.sources.retain(|base| existing.iter().any(|source| source.base == *base));
            if own_queue.holds_envelopes || queue.sources.is_empty() || queue.sources.contains(&own_queue.base) {
                matcher.envelopes.push(QueueWindow::new(replayer, queue));
            }
        }
        Ok(matcher)
    }

    /// Leaves the other failed jobs unread, unless there may be envelopes. An envelope is matched with the job that
    /// fits it best, so among fewer jobs it could be given to the wrong one.
    pub async fn narrow_to(&mut self, sought: &SoughtLetters) -> Result<(), SourceError> {
        let BullMqReplayer { reader, feed, queue, .. } = self.replayer;
        if self.envelopes.is_empty()
            && let Some(window) = self.originals.get_mut(&queue.base)
        {
            window.add_without_clues(sought::find(reader, feed, queue, sought).await?);
            window.has_read_all = true;
        }
        Ok(())
    }

    /// The next deaths in the replayer's queue, oldest first. Returns `None` after the last.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<MatchedDeath>>, SourceError> {
        let lists_envelopes = self.replayer.queue.holds_envelopes;
        fill_windows(self.replayer, self.envelopes.iter_mut().collect(), true).await?;
        let has_envelopes = self.envelopes.iter().any(|window| !window.jobs.is_empty());
        if lists_envelopes {
            if !has_envelopes {
                return Ok(None);
            }
            self.open_origins().await?;
        }
        fill_windows(self.replayer, self.originals.values_mut().collect(), has_envelopes).await?;
        if !lists_envelopes && self.originals.values().all(|window| window.jobs.is_empty()) {
            return Ok(None);
        }
        // All windows are matched up to the same time, near the end of the shortest. Only deaths well before that time
        // are listed, so that the partner of each has had its chance to be read.
        let (list_until, match_until) = if has_envelopes {
            (self.earliest_time_at(0.5), self.earliest_time_at(0.9))
        } else {
            (Time::MAX, Time::MAX)
        };
        let mut batch = Vec::new();
        for death in self.match_windows(match_until) {
            let is_in_own_queue = if lists_envelopes { death.envelope.is_some() } else { death.original.is_some() };
            if death.jobs().all(|job| job.clues.at > list_until) {
                self.put_back(death);
            } else if is_in_own_queue {
                batch.push(death);
            }
        }
        batch.sort_by_key(|death| death.shown().map(|job| job.stamp));
        Ok(Some(batch))
    }

    /// Opens a window on each existing queue that an envelope in the windows may have come from.
    async fn open_origins(&mut self) -> Result<(), SourceError> {
        let discovery = &self.replayer.discovery;
        let mut bases = BTreeSet::new();
        let mut has_unknown_origins = false;
        for window in &self.envelopes {
            for envelope in &window.jobs {
                let origins = envelope.possible_origins(&window.queue);
                has_unknown_origins |= origins.is_empty();
                bases.extend(origins.iter().cloned());
            }
        }
        if has_unknown_origins && !self.has_opened_all_queues {
            self.has_opened_all_queues = true;
            bases.extend(discovery.all().await?.into_iter().filter(|it| !it.holds_envelopes).map(|it| it.base));
        }
        bases.retain(|base| self.checked_origins.insert(base.clone()));
        let unchecked = bases.iter().map(|base| discovery.queue(base)).collect();
        for queue in discovery.existing(unchecked).await? {
            let mut window = QueueWindow::new(self.replayer, queue);
            // A target that holds envelopes itself has no failed jobs to match.
            window.has_read_all = window.queue.holds_envelopes;
            self.originals.insert(window.queue.base.clone(), window);
        }
        Ok(())
    }

    /// The earliest time that lies `share` of the way through a window, among the windows with more to read.
    fn earliest_time_at(&self, share: f64) -> Time {
        let unfinished = self.envelopes.iter().chain(self.originals.values()).filter(|window| !window.has_read_all);
        let jobs = unfinished.filter_map(|window| window.jobs.get((window.jobs.len() as f64 * share) as usize));
        jobs.map(|job| job.clues.at).min().unwrap_or(Time::MAX)
    }

    /// Takes the jobs that died until `until` out of the windows, and matches them.
    fn match_windows(&mut self, until: Time) -> Vec<MatchedDeath> {
        let mut deaths = Vec::new();
        // Each envelope starts as a death of its own. This maps each origin to the deaths that may belong to it.
        let mut candidates: BTreeMap<Name, Vec<usize>> = BTreeMap::new();
        let mut of_unknown_origin = Vec::new();
        for window in &mut self.envelopes {
            for envelope in window.take_until(until) {
                let origins = envelope.possible_origins(&window.queue);
                for base in origins {
                    candidates.entry(base.clone()).or_default().push(deaths.len());
                }
                if origins.is_empty() {
                    of_unknown_origin.push(deaths.len());
                }
                let origin = envelope.origin.clone().filter(|origin| self.originals.contains_key(origin));
                deaths.push(MatchedDeath { origin, original: None, envelope: Some(envelope) });
            }
        }
        let payload_complete = self.replayer.config.bullmq.envelope.payload_complete;
        let matching = if payload_complete { EnvelopeMatching::IdOrPayload } else { EnvelopeMatching::AnyClue };
        for (base, window) in &mut self.originals {
            let mut jobs = window.take_until(until);
            jobs = attach_jobs(&mut deaths, &candidates.remove(base).unwrap_or_default(), jobs, matching);
            jobs = attach_jobs(&mut deaths, &of_unknown_origin, jobs, EnvelopeMatching::AcrossQueues);
            for job in jobs {
                deaths.push(MatchedDeath { origin: Some(base.clone()), original: Some(job), envelope: None });
            }
        }
        deaths
    }

    /// Returns a death's jobs to their windows, to be matched again with the next batch.
    fn put_back(&mut self, death: MatchedDeath) {
        if let Some(job) = death.original
            && let Some(window) = self.originals.get_mut(&job.queue)
        {
            window.jobs.push(job);
        }
        if let Some(envelope) = death.envelope
            && let Some(window) = self.envelopes.iter_mut().find(|window| window.queue.base == envelope.queue)
        {
            window.jobs.push(envelope);
        }
    }
}

/// Gives the deaths at these `indices` their failed jobs, where their envelopes match one. Returns the other jobs.
fn attach_jobs(
    deaths: &mut [MatchedDeath],
    indices: &[usize],
    jobs: Vec<StoredJob>,
    matching: EnvelopeMatching,
) -> Vec<StoredJob> {
    if indices.is_empty() || jobs.is_empty() {
        return jobs;
    }
    let unmatched = indices.iter().copied().filter(|&index| deaths[index].original.is_none());
    let (unmatched, envelope_clues): (Vec<_>, Vec<_>) =
        unmatched.filter_map(|index| Some((index, deaths[index].envelope.as_ref()?.clues))).unzip();
    let job_clues: Vec<_> = jobs.iter().map(|job| job.clues).collect();
    let mut jobs: Vec<_> = jobs.into_iter().map(Some).collect();
    for (index, job_index) in unmatched.into_iter().zip(match_envelopes(&envelope_clues, &job_clues, matching)) {
        if let Some(job) = job_index.and_then(|job_index| jobs[job_index].take()) {
            deaths[index].origin = Some(job.queue.clone());
            deaths[index].original = Some(job);
        }
    }
    jobs.into_iter().flatten().collect()
}

/// Fills the windows, which share `JOBS_IN_WINDOWS` evenly. Without `needs_clues`, no job's hash is fetched.
async fn fill_windows(
    replayer: &BullMqReplayer,
    windows: Vec<&mut QueueWindow>,
    needs_clues: bool,
) -> Result<(), SourceError> {
    let size = if needs_clues { JOBS_IN_WINDOWS.div_ceil(windows.len().max(1)) } else { JOBS_WITHOUT_MATCHING };
    let fills: Vec<_> = windows.into_iter().map(|window| window.fill(replayer, size, needs_clues)).collect();
    concurrently(WINDOWS_AT_ONCE, fills).await?;
    Ok(())
}

impl QueueWindow {
    fn new(replayer: &BullMqReplayer, queue: BullQueue) -> Self {
        Self { lister: JobLister::new(&replayer.reader, &queue), queue, jobs: Vec::new(), has_read_all: false }
    }

    /// Reads on until the window holds `size` jobs, or the queue has no more.
    async fn fill(&mut self, replayer: &BullMqReplayer, size: usize, needs_clues: bool) -> Result<(), SourceError> {
        while !self.has_read_all && self.jobs.len() < size {
            let wanted = size - self.jobs.len();
            let listed = self.lister.next_jobs(wanted).await?;
            self.has_read_all = listed.len() < wanted;
            if !needs_clues {
                self.add_without_clues(listed);
                continue;
            }
            let mut pages = fetch_listed(&replayer.reader, &self.queue, listed, FIELDS_FOR_MATCHING);
            while let Some(page) = pages.try_next().await? {
                for hash in page {
                    let job = StoredJob::read(replayer, &self.queue, hash);
                    // A plan for a failed set has no use for the envelopes of other queues.
                    let origins = job.possible_origins(&self.queue);
                    let is_of_use =
                        replayer.queue.holds_envelopes || origins.is_empty() || origins.contains(&replayer.queue.base);
                    if is_of_use {
                        self.jobs.push(job);
                    }
                }
            }
        }
        self.jobs.sort_by_key(|job| job.clues.at);
        Ok(())
    }

    /// Adds jobs of which only the id and the time of death are known.
    fn add_without_clues(&mut self, listed: Vec<CollectionMember>) {
        for job in listed {
            let stamp = job.stamp.unwrap_or_default();
            let clues = MatchClues::only_time(Time::from_millis(stamp));
            self.jobs.push(StoredJob { queue: self.queue.base.clone(), id: job.id, stamp, clues, origin: None });
        }
    }

    fn take_until(&mut self, until: Time) -> Vec<StoredJob> {
        let count = self.jobs.partition_point(|job| job.clues.at <= until);
        self.jobs.drain(..count).collect()
    }
}

impl StoredJob {
    fn read(replayer: &BullMqReplayer, queue: &BullQueue, mut hash: JobHash) -> Self {
        let job = DeadBullJob::read(queue, &replayer.config, &mut hash, None);
        let clues = if queue.holds_envelopes {
            let envelope = queue.format.read_envelope(None, hash.bytes("data"));
            MatchClues::of_envelope(&job, envelope.payload().ok().as_deref())
        } else {
            MatchClues::of_failed_job(&job, Some(hash.bytes("data")))
        };
        // A target that the user chose for an envelope queue replaces the origin that its envelopes give.
        let origin = if replayer.queue.holds_envelopes { replayer.target.clone().or(job.origin) } else { job.origin };
        Self { queue: queue.base.clone(), id: hash.id, stamp: job.stamp.unwrap_or_default(), clues, origin }
    }

    /// The queues that this envelope may have come from. One that names none may be from any that feeds its queue.
    /// The list is empty when nothing is known.
    fn possible_origins<'a>(&'a self, queue: &'a BullQueue) -> &'a [Name] {
        self.origin.as_ref().map_or(&queue.sources[..], std::slice::from_ref)
    }
}

impl MatchedDeath {
    /// The job whose details a plan shows. The failed job comes first: it has the stack, and so the same cause as the
    /// death that the watcher counted.
    pub fn shown(&self) -> Option<&StoredJob> {
        self.jobs().next()
    }

    /// The id that it has in `queue`, as a failed job or as an envelope.
    pub fn id_in(&self, queue: &BullQueue) -> Cow<'_, str> {
        let job = self.jobs().find(|job| job.queue == queue.base);
        job.map(|job| String::from_utf8_lossy(&job.id)).unwrap_or_default()
    }

    fn jobs(&self) -> impl Iterator<Item = &StoredJob> {
        self.original.iter().chain(&self.envelope)
    }
}
