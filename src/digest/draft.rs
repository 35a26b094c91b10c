//! Collects the figures of a digest, in steps, so that the engine's thread never waits for a long read of the ledger.
//!
//! Call `new`, `add_queue` and `add_bursts` on the engine. Then call `read_some` on another thread until it is done.
//! After that, `digest` gives the result for any set of queues.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;

use super::leaks::{Spread, is_leak};
use super::report::{Digest, DigestBursts, DigestCause, DigestQueue, OwnerDigest};
use crate::incidents::IncidentPlace;
use crate::ledger::{History, LedgerError, Reader, STEPS};
use crate::measures::QueueTotals;
use crate::model::{Alert, Event, Fact, Inflow, Name, OTHER, PUSH, Span, Time};

const HOUR: Span = Span::from_hours(1);
const DAY: Span = Span::from_days(1);
/// The longest period, for a digest after dlqd was stopped for days. A longer one would leave little to compare with.
const LONGEST_PERIOD: Span = Span::from_days(4);
/// How far ahead a deletion by the broker is announced. It lets the digest of a Friday cover the weekend.
const EXPIRING_WITHIN: Span = Span::from_days(3);
/// The most alerts that are read from the history, to tell which causes have had one. It only limits memory.
const MAX_ALERTS: u32 = 20_000;

/// The start of the period of a digest. It covers a day, or the time since the previous digest if that is longer.
pub fn period_start(previous: Option<Time>, now: Time) -> Time {
    let (step, _) = STEPS[1];
    previous.unwrap_or(now).clamp(now - LONGEST_PERIOD, now - DAY).floor(step)
}

/// The figures from which digests are made.
pub struct Draft {
    from: Time,
    until: Time,
    unobserved_sources: Vec<Name>,
    queues: Vec<DraftQueue>,
    /// The index in `queues` of each source and queue.
    indexes: HashMap<(Name, Name), usize>,
    /// The indexes in `queues` of the dead letter queues that each producers' queue feeds.
    fed_queues: HashMap<Name, Vec<usize>>,
    next_read: NextRead,
}

/// What `read_some` reads next.
#[derive(Clone, Copy)]
enum NextRead {
    /// The counts over time of the queue with this index.
    Counts(usize),
    /// The journal rows after the first number, up to the second.
    Journal(i64, i64),
}

struct DraftQueue {
    id: i64,
    contents: DigestQueue,
    origin: Option<Name>,
    owner: Option<String>,
    source_in_journal: Name,
    first_watched: Time,
    is_waiting: bool,
    /// The causes that had a dead letter in the period, by job type.
    causes: BTreeMap<Name, Vec<DraftCause>>,
    bursts: Vec<DigestBursts>,
}

struct DraftCause {
    series_id: i64,
    entry: DigestCause,
    spread: Spread,
    /// The start of the last hour that `spread` has counted.
    counted_hour: Option<Time>,
    /// The number of its dead letters before the period, as far back as the ledger has them.
    earlier: u64,
    journal: JournalCounts,
}

/// What the journal holds since a cause's first dead letter in the period. Retention may have cut the journal short,
/// so the dead letters and the jobs of a share are both counted there.
#[derive(Default)]
struct JournalCounts {
    dead_letters: u64,
    /// The jobs of its type that its own source reported.
    jobs: u64,
    /// The jobs of its type that were pushed. They count only if the source reports none.
    pushed_jobs: u64,
}

impl Draft {
    pub fn new(from: Time, until: Time, unobserved_sources: Vec<Name>) -> Self {
        Self {
            from,
            until,
            unobserved_sources,
            queues: Vec::new(),
            indexes: HashMap::default(),
            fed_queues: HashMap::default(),
            next_read: NextRead::Counts(0),
        }
    }

    /// The time up to which it has the figures.
    pub fn until(&self) -> Time {
        self.until
    }

    /// Adds a queue. `first_watched` is when dlqd began to watch its source.
    pub fn add_queue(
        &mut self,
        queue: &QueueTotals,
        owner: Option<String>,
        source_in_journal: Name,
        first_watched: Time,
    ) {
        let state = queue.state.clone().unwrap_or_default();
        let is_waiting = match state.depth {
            Some(depth) => depth > state.copies,
            // No depth is ever known of a queue whose events are pushed.
            None => queue.gone_at.is_none() && queue.source != PUSH,
        };
        let contents = DigestQueue {
            source: queue.source.clone(),
            queue: queue.queue.clone(),
            depth: state.depth,
            depth_estimated: state.depth_estimated,
            oldest_at: state.oldest_at,
            expires_at: state.expires_at,
        };
        // Pushed events may be older than their source.
        let without_backlog = queue.series().filter(|(_, _, series)| series.backlog == 0);
        let first_watched = without_backlog.map(|(_, _, series)| series.first_seen).fold(first_watched, Time::min);
        let index = self.queues.len();
        self.indexes.insert((queue.source.clone(), queue.queue.clone()), index);
        self.fed_queues.entry(queue.origin.as_ref().unwrap_or(&queue.queue).clone()).or_default().push(index);
        self.queues.push(DraftQueue {
            id: queue.id,
            contents,
            origin: queue.origin.clone(),
            owner,
            source_in_journal,
            first_watched,
            is_waiting,
            causes: active_causes(queue, self.from, first_watched),
            bursts: Vec::new(),
        });
    }

    /// Adds bursts to a queue that was added before.
    pub fn add_bursts(&mut self, bursts: DigestBursts) {
        if let Some(&index) = self.indexes.get(&(bursts.source.clone(), bursts.queue.clone())) {
            self.queues[index].bursts.push(bursts);
        }
    }

    /// Reads the next small part of what it needs from the ledger. Returns true when it has everything.
    pub fn read_some(&mut self, ledger: &Reader) -> Result<bool, LedgerError> {
        match self.next_read {
            NextRead::Counts(first) => {
                if let Some(index) = (first..self.queues.len()).find(|&index| !self.queues[index].causes.is_empty()) {
                    self.queues[index].read_counts(ledger, self.from, self.until)?;
                    self.next_read = NextRead::Counts(index + 1);
                    return Ok(false);
                }
                self.read_alerts(ledger)?;
                self.next_read = NextRead::Journal(ledger.last_seq_before(self.from)?, ledger.last_seq()?);
                Ok(self.queues.iter().all(|queue| queue.causes.is_empty()))
            }
            NextRead::Journal(mut after, last) => {
                let events = ledger.events(&mut after, last)?;
                for event in &events {
                    self.count_event(event);
                }
                self.next_read = NextRead::Journal(after, last);
                Ok(events.is_empty())
            }
        }
    }

    /// The digest of the queues and job types that `wants` accepts.
    pub fn digest(&self, wants: impl Fn(&IncidentPlace) -> bool) -> Digest {
        let mut by_owner: BTreeMap<&Option<String>, Vec<&DraftQueue>> = BTreeMap::new();
        for queue in &self.queues {
            by_owner.entry(&queue.owner).or_default().push(queue);
        }
        let mut owners = Vec::new();
        for (owner, queues) in by_owner {
            let mut digest = OwnerDigest { owner: owner.clone(), ..OwnerDigest::default() };
            self.list_causes(&mut digest, &queues, &wants);
            list_bursts(&mut digest, &queues, &wants);
            self.list_queues(&mut digest, &queues, &wants);
            if digest.entry_count() > 0 {
                owners.push(digest);
            }
        }
        owners.sort_by_key(|digest| digest.owner.is_none());
        Digest { from: self.from, until: self.until, unobserved_sources: self.unobserved_sources.clone(), owners }
    }

    fn list_causes(&self, digest: &mut OwnerDigest, queues: &[&DraftQueue], wants: impl Fn(&IncidentPlace) -> bool) {
        let mut causes = Vec::new();
        for queue in queues {
            for (job_type, of_job_type) in &queue.causes {
                if wants(&queue.place(Some(job_type))) {
                    causes.extend(of_job_type.iter().map(|cause| (queue, cause)));
                }
            }
        }
        // What no alert has told anyone about comes first.
        causes.sort_by_key(|(_, cause)| (cause.entry.alerted, Reverse(cause.entry.dead_letters), cause.series_id));
        for (queue, cause) in causes {
            let entry = DigestCause { failure_share: cause.journal.failure_share(), ..cause.entry.clone() };
            if is_leak(&entry, &cause.spread, self.until) && !queue.has_bursts_of(&entry) {
                digest.slow_leaks.push(entry.clone());
            }
            if cause.spread.absent_for.is_some() && entry.first_seen >= self.from {
                digest.new_causes.push(entry);
            }
        }
    }

    fn list_queues(&self, digest: &mut OwnerDigest, queues: &[&DraftQueue], wants: impl Fn(&IncidentPlace) -> bool) {
        let wanted = queues.iter().filter(|queue| queue.is_waiting && wants(&queue.place(None)));
        let mut waiting: Vec<&DigestQueue> = wanted.map(|queue| &queue.contents).collect();
        waiting.sort_by_key(|queue| (Reverse(queue.depth), &queue.queue));
        for &queue in &waiting {
            digest.waiting.push(queue.clone());
        }
        waiting.retain(|queue| queue.expires_at.is_some_and(|at| at - self.until <= EXPIRING_WITHIN));
        waiting.sort_by_key(|queue| queue.expires_at);
        for queue in waiting {
            digest.expiring.push(queue.clone());
        }
    }

    /// Marks the causes that an alert has named in the period.
    fn read_alerts(&mut self, ledger: &Reader) -> Result<(), LedgerError> {
        for alert in ledger.history::<Alert>(History::Alert, None, self.from, MAX_ALERTS)? {
            let (Some(queue), Some(job_type)) = (alert.queue.clone(), &alert.job_type) else { continue };
            let Some(&index) = self.indexes.get(&(alert.source.clone(), queue)) else { continue };
            for cause in self.queues[index].causes.get_mut(job_type).into_iter().flatten() {
                cause.entry.alerted |= alert.causes.iter().chain(&alert.cause).any(|id| *id == cause.entry.cause);
            }
        }
        Ok(())
    }

    /// Counts a dead letter or a report of throughput, for the shares of the causes that it concerns.
    fn count_event(&mut self, event: &Event) {
        let (producer_queue, job_type) = match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => (death.producer_queue(), &death.job_type),
            Fact::Throughput { queue, job_type: Some(job_type), .. } => (queue, job_type),
            _ => return,
        };
        for &index in self.fed_queues.get(producer_queue).into_iter().flatten() {
            let queue = &mut self.queues[index];
            let is_own = event.source == queue.source_in_journal;
            for cause in queue.causes.get_mut(job_type).into_iter().flatten() {
                if event.at < cause.entry.first_seen.max(self.from) {
                    continue;
                }
                match &event.fact {
                    Fact::DeadLetter(death) if is_own && death.cause.id == cause.entry.cause => {
                        cause.journal.dead_letters += u64::from(death.count);
                    }
                    Fact::Throughput { count, .. } if is_own => add_jobs(&mut cause.journal.jobs, *count),
                    Fact::Throughput { count, .. } if event.source == PUSH => {
                        add_jobs(&mut cause.journal.pushed_jobs, *count);
                    }
                    _ => {}
                }
            }
        }
    }
}

impl DraftQueue {
    fn place(&self, job_type: Option<&Name>) -> IncidentPlace {
        IncidentPlace {
            source: self.contents.source.clone(),
            queue: self.contents.queue.clone(),
            origin: self.origin.clone(),
            job_type: job_type.cloned(),
            cause: None,
        }
    }

    /// Whether a cause is already listed for its bursts.
    fn has_bursts_of(&self, cause: &DigestCause) -> bool {
        self.bursts.iter().any(|it| it.job_type == cause.job_type && it.cause.as_ref() == Some(&cause.cause))
    }

    /// Counts each cause's dead letters in the period and before it, from the stored charts.
    fn read_counts(&mut self, ledger: &Reader, from: Time, until: Time) -> Result<(), LedgerError> {
        let (step, kept) = STEPS[1];
        let earlier_from = (until - kept + HOUR).max(self.first_watched);
        let mut by_id: HashMap<i64, &mut DraftCause> =
            self.causes.values_mut().flatten().map(|cause| (cause.series_id, cause)).collect();
        ledger.inflow(step, self.id, earlier_from.floor(step).min(from), |bucket| {
            let Some(cause) = by_id.get_mut(&bucket.series) else { return };
            if bucket.start < from {
                cause.earlier += bucket.count;
                return;
            }
            cause.entry.dead_letters += bucket.count;
            let hour = Some(bucket.start.floor(HOUR));
            if cause.counted_hour != hour {
                cause.counted_hour = hour;
                cause.spread.active_hours += 1;
            }
        })?;
        let earlier_length = from - earlier_from;
        for cause in by_id.into_values() {
            if earlier_length >= DAY && cause.entry.first_seen < from {
                let per_second = cause.earlier as f64 / earlier_length.seconds();
                cause.entry.usual = Some(per_second * (until - from).seconds());
            }
        }
        Ok(())
    }
}

impl JournalCounts {
    fn failure_share(&self) -> Option<f64> {
        let jobs = if self.jobs > 0 { self.jobs } else { self.pushed_jobs };
        let is_known = self.dead_letters > 0 && jobs >= self.dead_letters;
        is_known.then(|| self.dead_letters as f64 / jobs as f64)
    }
}

/// Adds a count that a user may have pushed, and that can therefore be of any size.
fn add_jobs(jobs: &mut u64, count: u64) {
    *jobs = jobs.saturating_add(count);
}

fn list_bursts(digest: &mut OwnerDigest, queues: &[&DraftQueue], wants: impl Fn(&IncidentPlace) -> bool) {
    let mut all_bursts = Vec::new();
    for queue in queues {
        all_bursts.extend(queue.bursts.iter().filter(|bursts| wants(&queue.place(Some(&bursts.job_type)))));
    }
    all_bursts.sort_by_key(|bursts| Reverse(bursts.dead_letters));
    for bursts in all_bursts {
        digest.recurring_bursts.push(bursts.clone());
    }
}

/// The causes of a queue that have had a dead letter since `from`, by job type. Their counts are still zero.
fn active_causes(queue: &QueueTotals, from: Time, first_watched: Time) -> BTreeMap<Name, Vec<DraftCause>> {
    let mut causes: BTreeMap<Name, Vec<DraftCause>> = BTreeMap::new();
    if queue.inflow == Inflow::Elsewhere {
        return causes;
    }
    for (_, job, series) in queue.series() {
        if series.last_seen < from || series.dead_letters == 0 || series.cause.id == OTHER {
            continue;
        }
        let entry = DigestCause {
            source: queue.source.clone(),
            queue: queue.queue.clone(),
            job_type: job.job_type.clone(),
            cause: series.cause.id.clone(),
            title: series.cause.title.clone(),
            first_seen: series.first_seen,
            dead_letters: 0,
            complete: queue.is_complete_since(from),
            usual: None,
            failure_share: None,
            alerted: false,
        };
        let absent_for = (series.backlog == 0).then(|| series.first_seen - first_watched);
        causes.entry(job.job_type.clone()).or_default().push(DraftCause {
            series_id: series.id,
            entry,
            spread: Spread { active_hours: 0, absent_for },
            counted_hour: None,
            earlier: 0,
            journal: JournalCounts::default(),
        });
    }
    causes
}
