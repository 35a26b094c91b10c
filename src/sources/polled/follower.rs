//! Follows one list, by comparing parts of it with a `Mirror` again and again.
//!
//! A position is assigned before its death is committed, so a death can appear behind newer ones. Four requests, from
//! cheap and frequent to costly and rare, make sure that each death is found:
//!
//! 1. A poll lists what is above the cursor, which is the highest position so far.
//! 2. The overlap lists what is above the cursor of a minute ago.
//! 3. A count of the whole list shows whether it still agrees with the mirror.
//! 4. A sweep lists everything. It runs when the count disagrees, and every few minutes.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::{Instant, sleep};

use super::PolledSource;
use super::letter::identity_of;
use super::list::{DeadList, ListOrder, ListSummary};
use super::mirror::{EntryKey, Mirror};
use super::pace::RequestPace;
use super::pager::Pager;
use super::report::{CountedBefore, ListReporter};
use super::saved::SavedList;
use crate::model::Time;
use crate::sources::{Feed, SourceError};

/// How far back the overlap reaches. A death that is committed later than this waits for the next count.
const OVERLAP: Duration = Duration::from_secs(60);
/// How many poll intervals pass at least between two overlaps, counts or sweeps.
const CHECK_INTERVAL: u32 = 4;
/// How many poll intervals pass at least between two readings of the queues' names and throughput.
const ROUTINE_INTERVAL: u32 = 20;
/// The pause after a poll is this many times its cost, so that polls take at most 0.5% of a core on the server.
const POLL_REST_FACTOR: u32 = 200;
/// The same for counts and for throughput, which are less urgent.
const CHECK_REST_FACTOR: u32 = 500;
/// What listing one entry may cost without slowing the polls. A flood must not delay its own alert.
const COST_OF_ENTRY: Duration = Duration::from_micros(50);
/// The pause after an overlap, for each entry that it listed. An entry costs a server about a microsecond.
const OVERLAP_REST_PER_ENTRY: Duration = Duration::from_micros(150);
/// The same after a sweep. A shorter pause shows departures sooner.
const SWEEP_REST_PER_ENTRY: Duration = Duration::from_micros(500);
/// The shortest time between sweeps while the count agrees. It can agree when one entry left and another came late.
const ROUTINE_SWEEP: Duration = Duration::from_secs(300);
/// How many entries the mirror keeps one by one, at about 70 bytes each.
const MAX_MIRRORED: usize = 500_000;
/// When the pause between polls is longer than this many poll intervals, users are told why.
const SLOW_POLLS: u32 = 8;

pub struct ListFollower {
    list: Arc<dyn DeadList>,
    reporter: ListReporter,
    mirror: Mirror,
    interval: Duration,
    /// The cursor at each poll of the last minute.
    cursors: VecDeque<(Instant, i64)>,
    /// The sweep that is running. It reads one page between two polls.
    sweep: Option<Pager>,
    /// True when the latest count disagreed with the mirror.
    is_out_of_step: bool,
    /// True when the latest count found the list at its limit.
    is_full: bool,
    polls: RequestPace,
    overlaps: RequestPace,
    counts: RequestPace,
    sweeps: RequestPace,
    routine_sweeps: RequestPace,
    routine: RequestPace,
}

/// What a comparison found.
#[derive(Default)]
struct Compared {
    listed: u32,
    /// How many deaths were reported for the first time.
    new: u64,
    /// How long the server took to list the entries.
    cost: Duration,
}

impl ListFollower {
    pub fn new(source: &PolledSource, list: Arc<dyn DeadList>, feed: Feed, saved: SavedList) -> Self {
        Self {
            reporter: ListReporter::new(source, list.clone(), feed, saved),
            list,
            mirror: Mirror::new(),
            interval: source.poll_interval,
            cursors: VecDeque::new(),
            sweep: None,
            is_out_of_step: false,
            is_full: false,
            polls: RequestPace::new(),
            overlaps: RequestPace::new(),
            counts: RequestPace::new(),
            sweeps: RequestPace::new(),
            routine_sweeps: RequestPace::new(),
            routine: RequestPace::new(),
        }
    }

    /// Reads the whole list, and then follows it. It returns only with an error.
    pub async fn run(mut self, counted: CountedBefore) -> Result<(), SourceError> {
        self.catch_up(counted).await?;
        loop {
            self.step().await?;
            if self.sweep.is_none() {
                sleep(self.interval).await;
            }
        }
    }

    async fn catch_up(&mut self, counted: CountedBefore) -> Result<(), SourceError> {
        let was_watched = self.reporter.start_catching_up(counted, &mut self.mirror);
        let mut pager = Pager::new(&*self.list, i64::MIN);
        let mut compared = Compared::default();
        while !pager.is_done() {
            self.compare_page(&mut pager, &mut compared).await?;
            self.mirror.shrink_to(MAX_MIRRORED);
        }
        if was_watched && compared.new > 0 {
            let summary = self.list.summary(i64::MAX).await?;
            self.check_for_gap(compared.new, &summary);
        }
        self.reporter.finish_catching_up(&mut self.mirror);
        self.rest_after_sweep();
        Ok(())
    }

    /// Makes the requests that are due, and commits what they found.
    async fn step(&mut self) -> Result<(), SourceError> {
        if self.routine.is_due() {
            self.read_queues_and_throughput().await?;
        }
        let mut new = 0;
        if self.polls.is_due() {
            new = self.poll().await?;
        }
        // In a full list each death deletes another, so the depth is right only after a count.
        if self.counts.is_due() || (self.is_full && new > 0) {
            self.count(new).await?;
        }
        if self.overlaps.is_due() {
            self.read_overlap().await?;
        }
        self.continue_sweep().await?;
        self.reporter.report_first_failures().await?;
        let is_slow = self.polls.pause() > self.interval * SLOW_POLLS;
        self.reporter.report_queues(&mut self.mirror, is_slow);
        self.reporter.feed.commit().await
    }

    /// The highest position so far. An entry from the future does not count, or polls would pass over all others.
    fn cursor(&self) -> i64 {
        self.mirror.highest_by(if self.list.info().order == ListOrder::Time { Time::now() } else { Time::MAX })
    }

    /// Reads what is above the cursor, and returns how many deaths that found.
    async fn poll(&mut self) -> Result<u64, SourceError> {
        let cursor = self.cursor();
        self.cursors.push_back((Instant::now(), cursor));
        while self.cursors.len() > 2 && self.cursors[1].0.elapsed() > OVERLAP {
            self.cursors.pop_front();
        }
        let compared = self.compare_above(cursor).await?;
        let cost = compared.cost.saturating_sub(COST_OF_ENTRY * compared.listed);
        self.polls.rest_after(cost, POLL_REST_FACTOR, self.interval);
        self.reporter.note_poll();
        Ok(compared.new)
    }

    async fn read_overlap(&mut self) -> Result<(), SourceError> {
        let earlier_cursor = self.cursors.iter().map(|(_, cursor)| *cursor).min().unwrap_or(i64::MAX);
        if earlier_cursor < self.cursor() {
            let compared = self.compare_above(earlier_cursor).await?;
            self.overlaps.rest((OVERLAP_REST_PER_ENTRY * compared.listed).max(self.check_pause()));
        }
        Ok(())
    }

    /// Compares the list's length with the mirror's. `new` is how many deaths the poll just before has found.
    async fn count(&mut self, new: u64) -> Result<(), SourceError> {
        // What is above the cursor may have come since the poll.
        let cursor = self.cursor();
        let started = Instant::now();
        let summary = self.list.summary(cursor).await?;
        self.counts.rest_after(self.cost_since(started), CHECK_REST_FACTOR, self.interval * CHECK_INTERVAL);

        // Limits and retention delete the oldest entries. That needs no sweep.
        self.is_full = summary.is_full;
        let last_gone = summary.lowest.map_or(cursor, |lowest| lowest.saturating_sub(1));
        self.remove(i64::MIN..=last_gone, |_| true).await?;
        self.is_out_of_step = summary.count != self.mirror.count_up_to(cursor);
        self.check_for_gap(new, &summary);
        Ok(())
    }

    /// When a full list holds nothing but deaths that were new at one reading, others may have come and gone unseen.
    fn check_for_gap(&mut self, new: u64, summary: &ListSummary) {
        if summary.is_full && new > 0 && new >= summary.count {
            self.reporter.report_gap(&self.mirror);
        }
    }

    /// Reads one page of a sweep, after starting one if that is due.
    async fn continue_sweep(&mut self) -> Result<(), SourceError> {
        let is_due = self.routine_sweeps.is_due() || (self.is_out_of_step && self.sweeps.is_due());
        let mut pager = match self.sweep.take() {
            Some(pager) => pager,
            None if is_due => Pager::new(&*self.list, i64::MIN),
            None => {
                // The floor must not move during a sweep, which counts the entries below it again.
                self.mirror.shrink_to(MAX_MIRRORED);
                return Ok(());
            }
        };
        self.compare_page(&mut pager, &mut Compared::default()).await?;
        if pager.is_done() {
            self.mirror.finish_recount();
            self.is_out_of_step = false;
            self.rest_after_sweep();
        } else {
            self.sweep = Some(pager);
        }
        Ok(())
    }

    fn rest_after_sweep(&mut self) {
        let entries = u32::try_from(self.mirror.count_up_to(i64::MAX)).unwrap_or(u32::MAX);
        let pause = (SWEEP_REST_PER_ENTRY * entries).max(self.check_pause());
        self.sweeps.rest(pause);
        self.routine_sweeps.rest((pause.max(self.counts.pause()) * 10).max(ROUTINE_SWEEP));
    }

    /// The shortest pause after an overlap or a sweep. Where no index helps, each costs at least as much as a poll.
    fn check_pause(&self) -> Duration {
        self.polls.pause().max(self.interval) * CHECK_INTERVAL
    }

    async fn read_queues_and_throughput(&mut self) -> Result<(), SourceError> {
        let started = Instant::now();
        let (queues, finished) = tokio::try_join!(self.list.queues(), self.list.finished())?;
        self.routine.rest_after(self.cost_since(started), CHECK_REST_FACTOR, self.interval * ROUTINE_INTERVAL);
        for queue in queues.iter().chain(finished.iter().map(|jobs| &jobs.queue)) {
            self.mirror.add_queue(queue);
        }
        self.reporter.report_throughput(&finished);
        Ok(())
    }

    async fn compare_above(&mut self, position: i64) -> Result<Compared, SourceError> {
        let mut pager = Pager::new(&*self.list, position.saturating_add(1).max(self.mirror.floor()));
        let mut compared = Compared::default();
        while !pager.is_done() {
            self.compare_page(&mut pager, &mut compared).await?;
        }
        Ok(compared)
    }

    /// Reads the pager's next page, reports what differs from the mirror, and brings the mirror up to date.
    async fn compare_page(&mut self, pager: &mut Pager, compared: &mut Compared) -> Result<(), SourceError> {
        let started = Instant::now();
        let Some(page) = pager.next(&*self.list).await? else { return Ok(()) };
        compared.cost += self.cost_since(started);
        compared.listed = compared.listed.saturating_add(page.entries.len() as u32);

        let mut listed = HashSet::default();
        let mut arrivals = Vec::new();
        for entry in page.entries {
            if entry.job.position < self.mirror.floor() {
                self.mirror.recount(&entry.job.queue, entry.died_at);
                continue;
            }
            let identity = identity_of(&self.reporter.feed, &*self.list, &entry.job);
            let key = EntryKey { position: entry.job.position, identity };
            listed.insert(key);
            if !self.mirror.contains(&key) {
                self.mirror.insert(key, &entry.job.queue, entry.died_at);
                arrivals.push(entry);
            }
        }
        self.remove(page.covers, |key| !listed.contains(key)).await?;
        compared.new += self.reporter.report_arrivals(arrivals).await?;
        Ok(())
    }

    /// Takes the entries that have left out of the mirror, and reports them.
    async fn remove(
        &mut self,
        positions: RangeInclusive<i64>,
        has_left: impl Fn(&EntryKey) -> bool,
    ) -> Result<(), SourceError> {
        let departed = self.mirror.remove(positions, has_left);
        let trimmed_below = if self.is_full { self.mirror.lowest().unwrap_or(i64::MAX) } else { i64::MIN };
        self.reporter.report_departures(&departed, trimmed_below).await
    }

    /// The time that the server has spent on a request which began at `started`.
    fn cost_since(&self, started: Instant) -> Duration {
        started.elapsed().saturating_sub(self.list.info().round_trip)
    }
}
