//! Follows one queue: reads its events page by page, and reports its deaths, replays and state.
//!
//! Each follower is a task of its own. It reads a page, and then waits until the poller has seen new events or a
//! routine read is due. It starts a backfill when there are deaths that its events cannot show.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::backfill::{BackfillResult, BackfillRunner};
use super::context::WatchContext;
use super::copies::ReadBy;
use super::deaths::{DeathRegistry, FollowerProgress};
use super::depth::{DepthBalance, DepthCheck};
use super::events::{EventReader, PageSummary};
use super::output::PendingOutput;
use super::saved::{OpenReplay, QueueCursor, StatusProgress};
use super::schedule::{IDLE_READ_INTERVAL, ReadSchedule};
use super::statuses::{ListingRunner, QueueListing};
use super::throughput::{ROUTINE_REPORT_SECONDS, ReportScope};
use crate::letters::LetterStatus;
use crate::model::{Identity, Inflow, QueueState, Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::snapshot::{OldestJob, QueueSnapshot};
use crate::sources::bullmq::stream::{EVENTS_PER_PAGE, JobEvent, StreamEntry, StreamId};
use crate::sources::bullmq::stream_cursor::StreamGap;

/// How long a queue must be missing to count as gone. One that is obliterated usually comes back sooner.
const GONE_AFTER: Duration = Duration::from_secs(15);

pub struct Follower {
    context: Arc<WatchContext>,
    queue: BullQueue,
    cursor: QueueCursor,
    /// The cursor as it was last written to the output.
    written_cursor: Option<QueueCursor>,
    events: EventReader,
    deaths: Arc<DeathRegistry>,
    backfills: BackfillRunner,
    listings: ListingRunner,
    oldest: OldestJob,
    /// The state as it was last written to the output.
    written_state: Option<QueueState>,
    /// True for an envelope queue whose name or config points to a watched queue. Its envelopes are never read.
    has_watched_source: bool,
    missing_since: Option<Instant>,
    schedule: ReadSchedule,
    /// The session's count of seconds when the routine work was last done.
    last_second: u64,
    /// How many tracked jobs the session knows this follower to have.
    tracked_jobs: usize,
}

/// A queue that no longer exists, or is no longer selected.
pub struct GoneQueue {
    pub queue: BullQueue,
    pub cursor: QueueCursor,
}

impl Follower {
    pub fn new(context: Arc<WatchContext>, queue: BullQueue, cursor: QueueCursor) -> Self {
        let deaths = Arc::new(DeathRegistry::new(queue.clone(), &cursor));
        let has_shown_envelopes = queue.has_doubtful_name && queue.holds_envelopes;
        let follower = Self {
            backfills: BackfillRunner::new(context.clone(), deaths.clone()),
            schedule: ReadSchedule::new(context.config.bullmq.polls(1.0)),
            context,
            queue,
            cursor: QueueCursor { gone_at: None, has_shown_envelopes, ..cursor },
            written_cursor: None,
            listings: ListingRunner::default(),
            events: EventReader::default(),
            deaths,
            oldest: OldestJob::default(),
            written_state: None,
            has_watched_source: false,
            missing_since: None,
            last_second: 0,
            tracked_jobs: 0,
        };
        follower.share_progress();
        follower
    }

    pub fn restore_replays(&mut self, replays: BTreeMap<Identity, OpenReplay>) {
        self.events.restore_replays(replays);
    }

    /// Follows the queue until it is gone, which is then returned, or until `stop`. `seconds` ticks once a second.
    pub async fn run(
        mut self,
        mut seconds: watch::Receiver<u64>,
        stop: CancellationToken,
    ) -> Result<Option<GoneQueue>, SourceError> {
        if let Some(result) = stop.run_until_cancelled(self.follow(&mut seconds)).await {
            result?;
            return Ok(Some(self.report_gone()));
        }
        // The cursor is not written, because a read that was cut short has moved it past events that were not reported.
        self.context
            .output
            .write(|output| self.events.report_throughput(&self.queue, &mut output.feed, ReportScope::All));
        Ok(None)
    }

    /// Reports that the queue is gone, and gives up its open replays.
    pub fn report_gone(mut self) -> GoneQueue {
        self.cursor.gone_at = Some(Time::now());
        self.doubt_statuses();
        self.context.depths.lock().unwrap().remove(&self.context.queue_hash(&self.queue.base));
        self.context.update_tracked_jobs(self.tracked_jobs, 0);
        self.context.death_log.set_progress(&self.queue.base, false, false);
        self.write(|follower, output| {
            follower.events.give_up_replays(&follower.queue, &mut output.feed, Time::MAX);
            output.feed.queue_gone(&follower.queue.label);
        });
        GoneQueue { queue: self.queue, cursor: self.cursor }
    }

    /// Returns when the queue is gone.
    async fn follow(&mut self, seconds: &mut watch::Receiver<u64>) -> Result<(), SourceError> {
        while self.missing_since.is_none_or(|since| since.elapsed() < GONE_AFTER) {
            // The box keeps an idle follower small.
            Box::pin(self.read_page()).await?;
            let mut new_events = self.context.poller.wait_for_events(&self.queue.base, self.cursor.stream.id);
            loop {
                self.start_backfill_if_needed();
                self.start_listing_if_needed();
                tokio::select! {
                    biased;
                    result = self.backfills.finished() => self.on_backfill_finished(result?),
                    listing = self.listings.finished() => self.on_listed(listing?),
                    Ok(()) = seconds.changed() => {
                        let second = *seconds.borrow_and_update();
                        self.on_second(second);
                    }
                    _ = &mut new_events => break,
                    () = std::future::ready(()), if self.schedule.next_read <= Instant::now() => break,
                    () = sleep_until(self.schedule.next_read) => break,
                }
            }
        }
        Ok(())
    }

    /// Reads the queue's state and its next page of events, and reports both.
    async fn read_page(&mut self) -> Result<(), SourceError> {
        let context = self.context.clone();
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let permits = context.event_permits.acquire_many(self.schedule.page_size as u32).await;
        context.output.wait_for_room().await;

        let read_at = Instant::now();
        let after = self.cursor.stream.id;
        let read_events = StreamEntry::command(queue, after, StreamId::MAX, self.schedule.page_size);
        let (snapshot, page) = QueueSnapshot::read(&context.redis, queue, Some(read_events)).await?;
        let entries = StreamEntry::parse_all(&page);
        drop(page);
        if let Some(queue) = self.changed_queue(&entries).await? {
            // The cursor has not moved, so the new follower reads this page again.
            self.context.update_tracked_jobs(self.tracked_jobs, 0);
            *self = Self::new(
                context.clone(),
                queue,
                QueueCursor { balance: DepthBalance::default(), ..self.cursor.clone() },
            );
            return Ok(());
        }
        let event_count = entries.len();
        let gap = self.advance_cursor(&snapshot, &entries);
        let has_retries = entries.iter().any(|entry| matches!(entry.event, JobEvent::Requeued { .. }));

        if queue.holds_envelopes && !self.has_watched_source {
            let sources = queue.sources.iter().cloned().collect();
            self.has_watched_source = !context.discovery.counted_among(sources).await?.is_empty();
        }
        let mut summary = if !queue.holds_envelopes {
            self.events.summarize(&context, queue, entries, snapshot.stream, after).await?
        } else if self.has_watched_source {
            PageSummary::default()
        } else {
            PageSummary::of_envelopes(entries)
        };
        let (mut dead_jobs, ()) = tokio::try_join!(
            deaths.read_details(&context, &context.redis, std::mem::take(&mut summary.deaths)),
            self.oldest.update(&context.redis, queue, &snapshot, has_retries || gap.is_some()),
        )?;
        deaths.sample_data(&context, &context.redis, &mut dead_jobs).await?;
        self.listings.on_page(&context.feed, &dead_jobs, &summary.departed);
        self.cursor.balance.named_departures += summary.departed.len() as u64;
        self.cursor.balance.arrivals += dead_jobs.len() as u64;
        self.cursor.balance.departures += summary.departures;
        self.schedule.on_read(read_at, event_count, EVENTS_PER_PAGE * context.redis.master(queue).batch_scale());
        let deleted = if self.schedule.has_caught_up { self.check_depth(snapshot.depth) } else { 0 };
        // The next step may wait for other followers, which need permits.
        drop(permits);
        let had_copies = deaths.drop_copies(&context, &mut dead_jobs, ReadBy::Follower).await?;
        self.share_progress();
        deaths.progress.send_replace(FollowerProgress::of(&self.cursor));

        let is_missing = snapshot.stream.is_none() && snapshot.depth == 0 && !context.discovery.exists(queue).await?;
        self.missing_since = is_missing.then(|| self.missing_since.unwrap_or_else(Instant::now));
        self.backfills.queue_size = snapshot.depth + snapshot.stream.map_or(0, |stream| stream.length);
        context.depths.lock().unwrap().insert(context.queue_hash(&queue.base), snapshot.depth);

        // A queue that has held copies is taken to hold only copies, until an envelope comes that is not one.
        let held_only_copies = match &self.written_state {
            Some(state) => state.inflow == Inflow::Elsewhere,
            None => !self.cursor.origins.is_empty(),
        };
        let only_copies = self.has_watched_source || (dead_jobs.is_empty() && (had_copies || held_only_copies));
        let state = snapshot.state(queue, &self.oldest, only_copies);
        self.write(|follower, output| {
            output.is_urgent |= gap.is_some();
            if gap.is_some() {
                output.feed.set_status_of_all(&queue.label, LetterStatus::Unknown);
            }
            if let Some(gap) = gap
                && gap.missed > 0
            {
                output.feed.missed(&queue.label, gap.missed);
            }
            follower.events.report(queue, &mut output.feed, summary, dead_jobs);
            if deleted > 0 {
                output.feed.expired(&queue.label, deleted);
            }
            if snapshot.depth == 0 && follower.needs_listing() {
                follower.listings.cancel();
                follower.cursor.statuses = StatusProgress::UpToDate;
                output.feed.set_status_of_all(&queue.label, LetterStatus::Gone);
            }
            follower.write_state(output, state);
        });
        Ok(())
    }

    /// For a queue with a doubtful name, the queue as it must be described if these events change what it holds.
    async fn changed_queue(&self, entries: &[StreamEntry]) -> Result<Option<BullQueue>, SourceError> {
        if !self.queue.has_doubtful_name {
            return Ok(None);
        }
        let discovery = &self.context.discovery;
        let has_worker = entries.iter().any(|entry| entry.event == JobEvent::Active);
        let has_new_jobs = entries.iter().any(|entry| matches!(entry.event, JobEvent::Added { .. }));
        if has_worker {
            discovery.set_holds_envelopes(&self.queue.base, false);
        } else if has_new_jobs {
            discovery.resolve_doubts(vec![self.queue.clone()]).await?;
        }
        Ok(Some(discovery.queue(&self.queue.base)).filter(|queue| queue.holds_envelopes != self.queue.holds_envelopes))
    }

    /// Tells the followers of envelope queues whether this queue has deaths left to read.
    fn share_progress(&self) {
        let is_ordinary = !self.queue.holds_envelopes;
        let is_lagging = !self.schedule.has_caught_up || self.cursor.unobserved_since.is_some();
        let has_unread_backlog = self.cursor.backlog_end.is_some();
        self.context.death_log.set_progress(
            &self.queue.base,
            is_ordinary && is_lagging,
            is_ordinary && has_unread_backlog,
        );
    }

    /// Moves the cursor past a page, and takes note of any events that were missed before it.
    fn advance_cursor(&mut self, snapshot: &QueueSnapshot, entries: &[StreamEntry]) -> Option<StreamGap> {
        let context = self.context.clone();
        let master = context.redis.master(&self.queue);
        let last_seen = self.cursor.stream.id;
        let cut_off_at = entries.get(self.schedule.page_size - 1).map(|entry| entry.id);
        let Some(gap) = self.cursor.stream.advance(snapshot.stream, entries.len(), cut_off_at) else {
            // When a busy queue is first read, its stream may already have lost some events since dlqd's start.
            if self.written_state.is_none()
                && let Some(stream) = snapshot.stream
                && !stream.is_untrimmed()
            {
                let oldest_event = master.time_of(stream.first.unwrap_or(stream.last));
                self.cursor.unobserved_until = self.cursor.unobserved_until.max(oldest_event);
            }
            return None;
        };
        let first_read = entries.first().map(|entry| entry.id);
        let resumed_at = match first_read {
            Some(id) if gap.missed > 0 => master.time_of(id),
            _ => Time::now(),
        };
        self.mark_unobserved(master.time_of(last_seen), resumed_at);
        self.cursor.no_gap_since = first_read.unwrap_or(last_seen.max(self.cursor.stream.id).next());
        self.cursor.balance = DepthBalance::default();
        self.events.on_gap(gap.was_reset, resumed_at);
        // A running backfill may be waiting for the cursor to reach an event that no longer exists.
        if gap.was_reset {
            self.cursor.statuses = StatusProgress::MayHaveReturned;
            self.backfills.cancel();
        }
        Some(gap)
    }

    /// Notes a time whose deaths may have been missed, so that a backfill looks for them.
    fn mark_unobserved(&mut self, since: Time, until: Time) {
        self.listings.cancel();
        self.doubt_statuses();
        self.cursor.unobserved_since.get_or_insert(since);
        // It always moves, so that a backfill which began earlier is not taken to cover this time.
        self.cursor.unobserved_until = until.max(self.cursor.unobserved_until + Span::from_millis(1));
    }

    /// Compares the depth with the events. Returns how many jobs `removeOnFail` has deleted.
    fn check_depth(&mut self, depth: u64) -> u64 {
        if !self.cursor.balance.predicts(depth) {
            self.doubt_statuses();
        }
        match self.cursor.balance.check(depth) {
            DepthCheck::Deleted(count) if !self.queue.holds_envelopes => return count,
            DepthCheck::Unannounced if !self.has_watched_source => {
                self.cursor.statuses = StatusProgress::MayHaveReturned;
                let now = Time::now();
                self.mark_unobserved(now - Span::from(self.context.config.bullmq.polls(IDLE_READ_INTERVAL)), now);
            }
            _ => {}
        }
        0
    }

    fn start_backfill_if_needed(&mut self) {
        if self.cursor.backlog_end.is_none() && self.cursor.unobserved_since.is_none() {
            return;
        }
        if self.has_watched_source {
            self.backfills.cancel();
            self.on_backfill_finished(BackfillResult::nothing_found(&self.cursor));
        } else {
            self.backfills.start_if_free(&self.cursor);
        }
    }

    /// Notes that jobs may have left the queue without an event.
    fn doubt_statuses(&mut self) {
        self.listings.on_unexplained_change();
        if self.cursor.statuses == StatusProgress::UpToDate {
            self.cursor.statuses = StatusProgress::MayHaveLeft;
        }
    }

    /// A listing waits until every death has its row, and every event that could explain a departure has been read.
    fn needs_listing(&self) -> bool {
        let has_all_deaths = self.cursor.backlog_end.is_none() && self.cursor.unobserved_since.is_none();
        has_all_deaths && self.schedule.has_caught_up && self.cursor.statuses != StatusProgress::UpToDate
    }

    fn start_listing_if_needed(&mut self) {
        if self.needs_listing() && !self.has_watched_source {
            self.listings.start_if_free(&self.context, &self.queue);
        }
    }

    fn on_listed(&mut self, listing: QueueListing) {
        let may_have_returned = self.cursor.statuses == StatusProgress::MayHaveReturned;
        self.cursor.statuses = if listing.is_outdated { StatusProgress::MayHaveLeft } else { StatusProgress::UpToDate };
        self.write(|follower, output| {
            if may_have_returned {
                output.feed.relisted(&follower.queue.label, listing.keys);
            } else {
                output.feed.listed(&follower.queue.label, listing.keys);
            }
        });
    }

    fn on_backfill_finished(&mut self, result: BackfillResult) {
        if self.cursor.unobserved_until == result.covers_until {
            self.cursor.unobserved_since = None;
        }
        let has_read_backlog = self.cursor.backlog_end.take().is_some();
        self.share_progress();
        self.write(|follower, output| {
            if has_read_backlog {
                output.feed.backlog_read(&follower.queue.label, result.backlog_complete_since);
            }
            if result.deleted > 0 {
                output.feed.expired(&follower.queue.label, result.deleted);
            }
            output.is_urgent = true;
        });
    }

    /// Does the routine work. `second` is the session's count of seconds.
    fn on_second(&mut self, second: u64) {
        let is_routine_report = second / ROUTINE_REPORT_SECONDS != self.last_second / ROUTINE_REPORT_SECONDS;
        self.last_second = second;
        self.write(|follower, output| {
            let scope = if is_routine_report { ReportScope::All } else { ReportScope::RecentDeaths };
            follower.events.report_throughput(&follower.queue, &mut output.feed, scope);
            follower.events.give_up_replays(&follower.queue, &mut output.feed, Time::now());
            // The number of copies also changes with the depths of other queues.
            if follower.queue.holds_envelopes
                && let Some(state) = follower.written_state.clone()
            {
                follower.write_state(output, state);
            }
        });
        if !self.backfills.is_running() {
            self.deaths.forget_old_identities();
        }
        let tracker = &mut self.events.tracker;
        if is_routine_report {
            tracker.shrink();
        }
        let tracked_before = std::mem::replace(&mut self.tracked_jobs, tracker.job_count());
        if self.context.update_tracked_jobs(tracked_before, self.tracked_jobs) {
            tracker.forget_some_jobs();
        }
    }

    /// Writes to the output, and adds the cursor and the open replays to the same commit.
    fn write(&mut self, add: impl FnOnce(&mut Self, &mut PendingOutput)) {
        self.context.clone().output.write(|output| {
            add(self, output);
            output.is_urgent |= self.events.save_replays(&self.queue, &mut output.feed);
            if self.written_cursor.as_ref() != Some(&self.cursor) {
                self.written_cursor = Some(self.cursor.clone());
                output.cursors.insert(self.queue.base.clone(), self.cursor.clone());
            }
        });
    }

    /// Writes the queue's state if it has changed.
    fn write_state(&mut self, output: &mut PendingOutput, mut state: QueueState) {
        if self.queue.holds_envelopes {
            self.cursor.origins = self.deaths.origins();
            state.copies = self.depth_of_origins().min(state.depth.unwrap_or(0));
        }
        // The time that the stream covers changes with every event. Only a change by about half is worth a commit.
        if let Some(before) = self.written_state.as_ref().and_then(|state| state.cover_seconds)
            && state.cover_seconds.is_some_and(|now| now <= before * 2.0 + 1.0 && before <= now * 2.0 + 1.0)
        {
            state.cover_seconds = Some(before);
        }
        if self.written_state.as_ref() != Some(&state) {
            self.written_state = Some(state.clone());
            output.feed.queue(state);
            output.is_urgent = true;
        }
    }

    /// How many failed jobs there are in the watched queues that this queue's envelopes come from.
    fn depth_of_origins(&self) -> u64 {
        let mut origins = self.cursor.origins.clone();
        origins.extend(self.queue.sources.iter().map(|base| self.context.queue_hash(base)));
        let depths = self.context.depths.lock().unwrap();
        origins.iter().filter_map(|origin| depths.get(origin)).sum()
    }
}
