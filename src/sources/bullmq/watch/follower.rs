//! Follows one queue's events.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::bookmark::{Bookmark, replay_key};
use super::deaths::{Death, Deaths, Progress};
use super::tally::{Flush, Tally};
use super::tracker::{Ended, Life, Tracker};
use super::{Context, names};
use crate::model::{Inflow, Name, Outcome, QueueState, Span, Time};
use crate::sources::bullmq::contents::{Gauge, Oldest};
use crate::sources::bullmq::letter::Letter;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::stream::{Cursor, Entry, Event, Gap, PAGE, StreamId};
use crate::sources::{Feed, ReplayEnded, SourceError};

/// Some changes write no event, such as `obliterate` and `drain`, so a silent queue is still visited.
const IDLE_VISIT: Duration = Duration::from_secs(4);
/// A stream that fills a tenth of a page between visits is read again this soon.
const BUSY_VISIT: Duration = Duration::from_millis(40);
/// An obliterated queue usually comes back, and is then picked up without being discovered anew.
const GRACE: Duration = Duration::from_secs(15);

pub struct Follower {
    pub deaths: Arc<Deaths>,
    pub bookmark: Bookmark,
    pub tracker: Tracker,
    pub due: Instant,
    /// It holds copies of deaths that are counted on another queue.
    pub paired: bool,
    /// Its backfill would take no more than a few pages.
    pub small: bool,
    pub backfill: Option<AbortHandle>,
    /// `None` before the first visit.
    pub backfill_after: Option<Instant>,
    /// The bookmark has changed since it was saved.
    unsaved: bool,
    tally: Tally,
    /// Since when the tracker has seen every event. `None` until it has recalled those before the cursor.
    seen_since: Option<Time>,
    oldest: Oldest,
    reported: Option<QueueState>,
    /// The most that the depth can be, going by the events.
    explained_depth: Option<u64>,
    missing_since: Option<Instant>,
}

/// What one page of events amounts to.
#[derive(Default)]
struct News {
    deaths: Vec<Death>,
    replays: Vec<Verdict>,
}

/// How a replay ended.
struct Verdict {
    ended: Ended,
    outcome: Outcome,
    at: Time,
    job_id: Option<String>,
    /// Its place among the deaths, if it failed.
    death: Option<usize>,
}

impl Follower {
    pub fn new(queue: Queue, bookmark: Bookmark) -> Self {
        let progress = Progress { passed: bookmark.cursor.id, blind_until: bookmark.blind_until };
        Self {
            deaths: Arc::new(Deaths::new(queue, progress)),
            bookmark: Bookmark { gone_at: None, ..bookmark },
            tracker: Tracker::default(),
            due: Instant::now(),
            paired: false,
            backfill: None,
            backfill_after: None,
            unsaved: true,
            tally: Tally::default(),
            seen_since: None,
            oldest: Oldest::default(),
            reported: None,
            explained_depth: None,
            missing_since: None,
            small: false,
        }
    }

    /// Events after dlqd first watched the source are inflow, however late their queue is found.
    /// `newborn` says that the queue did not exist then.
    pub fn at_first_sight(cx: &Context, queue: Queue, newborn: bool) -> Self {
        let first_watched = cx.feed.first_watched();
        let start = cx.live.master(&queue).id_before(first_watched);
        let bookmark = Bookmark {
            cursor: if newborn { Cursor::before_creation(start) } else { Cursor::after(start) },
            history_end: Some(start),
            blind_until: first_watched - Span::from_millis(1),
            ..Bookmark::default()
        };
        Self::new(queue, bookmark)
    }

    pub fn queue(&self) -> &Queue {
        &self.deaths.queue
    }

    pub fn is_gone(&self) -> bool {
        self.missing_since.is_some_and(|since| since.elapsed() >= GRACE)
    }

    /// Reads one page and reports it. Answers whether there is something to commit soon.
    pub async fn visit(&mut self, cx: &Context, feed: &Mutex<&mut Feed>) -> Result<bool, SourceError> {
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let before = self.bookmark.cursor;
        let (gauge, page) = Gauge::read(&cx.live, queue, Some(Entry::command(queue, before.id, StreamId::MAX))).await?;
        let entries = Entry::parse_all(&page);
        drop(page);
        let read = entries.len();
        let first_read = entries.first().map(|entry| entry.id);
        let gap = self.bookmark.cursor.advance(gauge.stream, read, entries.last().map(|entry| entry.id));
        self.unsaved |= self.bookmark.cursor != before;
        if let Some(gap) = gap {
            self.lose_track(cx, gap, before.id, first_read);
        } else if let Some(info) = gauge.stream.filter(|info| self.reported.is_none() && !info.is_whole()) {
            // At first sight, a busy stream may already have dropped some of what came after the start.
            let oldest_event = cx.live.master(queue).time_of(info.first.unwrap_or(info.last));
            self.bookmark.blind_until = self.bookmark.blind_until.max(oldest_event);
        }

        self.paired = self.paired || cx.directory.is_paired(queue).await?;
        let touched = gap.is_some() || entries.iter().any(|entry| matches!(entry.event, Event::Revived { .. }));
        let News { deaths: found, replays } = match queue.holds_envelopes {
            true => self.arrivals(entries),
            false => self.track(cx, entries, &gauge, before.id).await?,
        };
        let mut letters = deaths.letters(cx, &cx.live, found).await?;
        self.check_depth(&gauge, letters.len(), read < PAGE);
        let copies = cx.directory.drop_copies(&mut letters).await?;
        // Envelopes that name their own queue pair a queue too, until one comes that does not.
        let paired = self.paired || (letters.is_empty() && (copies || self.reported_as_paired()));
        deaths
            .progress
            .send_replace(Progress { passed: self.bookmark.cursor.id, blind_until: self.bookmark.blind_until });
        self.oldest.update(&cx.live, queue, &gauge, touched).await?;
        let missing = gauge.stream.is_none() && gauge.depth == 0 && !cx.directory.exists(queue).await?;
        self.missing_since = missing.then(|| self.missing_since.unwrap_or_else(Instant::now));
        self.small = gauge.depth + gauge.stream.map_or(0, |info| info.length) < 3 * PAGE as u64;
        self.schedule(read);

        let feed = &mut **feed.lock().unwrap();
        if let Some(gap) = gap.filter(|gap| gap.missed > 0) {
            feed.missed(&queue.label, gap.missed);
        }
        self.report(cx, feed, letters, replays);
        let changed = self.report_state(feed, gauge.state(queue, &self.oldest, paired));
        Ok(self.save_replays(feed) | changed | gap.is_some())
    }

    pub fn report_throughput(&mut self, feed: &mut Feed, flush: Flush) {
        for report in self.tally.take(flush, Time::now()) {
            feed.throughput(&self.deaths.queue.label, report.job_type.as_deref(), report.at, report.count);
        }
    }

    /// Ends the replays whose outcome will not be known by `deadline`.
    pub fn give_up_replays(&mut self, feed: &mut Feed, deadline: Time) {
        for ended in self.tracker.give_up(deadline) {
            let verdict = Verdict { ended, outcome: Outcome::Unknown, at: Time::now(), job_id: None, death: None };
            self.report_replay(feed, &verdict, verdict.ended.life.name.as_deref());
        }
        self.save_replays(feed);
    }

    /// Takes note of a finished backfill. `blind_until` is what it was when that began.
    pub fn backfilled(&mut self, feed: &mut Feed, blind_until: Time, complete_since: Option<Time>) {
        if self.bookmark.history_end.take().is_some() {
            feed.backlog_read(&self.deaths.queue.label, complete_since);
        }
        if self.bookmark.blind_until == blind_until {
            self.bookmark.blind_since = None;
        }
        self.backfill = None;
        self.unsaved = true;
    }

    pub fn is_unsaved(&self) -> bool {
        self.unsaved
    }

    pub fn save(&mut self, feed: &mut Feed) {
        if std::mem::take(&mut self.unsaved) {
            feed.save(Bookmark::key(&self.queue().base), self.bookmark.encode());
        }
    }

    fn lose_track(&mut self, cx: &Context, gap: Gap, last_seen: StreamId, first_read: Option<StreamId>) {
        let master = cx.live.master(&self.deaths.queue);
        let resumed = first_read.unwrap_or(last_seen.max(self.bookmark.cursor.id).next());
        let until = first_read.filter(|_| gap.missed > 0).map_or_else(Time::now, |id| master.time_of(id));
        self.go_blind(master.time_of(last_seen), until);
        self.bookmark.unbroken_from = resumed;
        self.tracker.lose_track(gap.reset, Time::now());
        self.seen_since = Some(until);
        // It may be waiting for the cursor to reach an event that no longer exists.
        if let Some(backfill) = self.backfill.take_if(|_| gap.reset) {
            backfill.abort();
        }
    }

    fn go_blind(&mut self, since: Time, until: Time) {
        self.bookmark.blind_since.get_or_insert(since);
        self.bookmark.blind_until = until.max(self.bookmark.blind_until + Span::from_millis(1));
        self.unsaved = true;
    }

    /// Jobs can arrive without an event, as when keys are restored.
    fn check_depth(&mut self, gauge: &Gauge, deaths: usize, caught_up: bool) {
        self.explained_depth = self.explained_depth.map(|depth| depth + deaths as u64);
        if caught_up && self.explained_depth.replace(gauge.depth).is_some_and(|most| gauge.depth > most) && !self.paired
        {
            self.go_blind(Time::now() - Span::from(IDLE_VISIT), Time::now());
        }
    }

    fn arrivals(&self, entries: Vec<Entry>) -> News {
        let added = entries.into_iter().filter(|entry| !self.paired && matches!(entry.event, Event::Added { .. }));
        News { deaths: added.map(|entry| Death { entry, life: Life::default() }).collect(), ..News::default() }
    }

    async fn track(
        &mut self,
        cx: &Context,
        entries: Vec<Entry>,
        gauge: &Gauge,
        after: StreamId,
    ) -> Result<News, SourceError> {
        let queue = &self.deaths.queue;
        let eventful = entries.iter().any(|entry| matches!(entry.event, Event::Failed { .. } | Event::Revived { .. }));
        if let Some(info) =
            gauge.stream.filter(|_| self.seen_since.is_none() && (eventful || self.tracker.has_replays()))
        {
            self.seen_since = Some(names::recall(cx, queue, &mut self.tracker, info, after).await?);
        }
        let of_jobs = entries.into_iter().filter(|entry| !entry.job.is_empty());
        let page: Vec<_> = of_jobs.map(|entry| (cx.job_key(queue, &entry.job), entry)).collect();
        names::look_up(cx, queue, &mut self.tracker, &page, self.seen_since.unwrap_or_default()).await?;

        let mut news = News::default();
        for (key, entry) in page {
            let at = cx.live.master(queue).time_of(entry.id);
            let Some(ended) = self.tracker.handle(key, &entry.event, at) else { continue };
            let outcome = match entry.event {
                Event::Completed { .. } => Outcome::Succeeded,
                Event::Failed { .. } => Outcome::Failed,
                _ => Outcome::Unknown,
            };
            let life = ended.life.clone();
            let died = outcome == Outcome::Failed;
            if outcome == Outcome::Succeeded {
                self.tally.add(life.name.clone().filter(|_| cx.config.job_type.is_none()), at, false);
            }
            if ended.replay.is_some() {
                let job_id = Some(String::from_utf8_lossy(&entry.job).into_owned());
                news.replays.push(Verdict { ended, outcome, at, job_id, death: died.then_some(news.deaths.len()) });
            }
            if died {
                news.deaths.push(Death { entry, life });
            }
        }
        Ok(news)
    }

    fn report(&mut self, cx: &Context, feed: &mut Feed, mut letters: Vec<Letter>, replays: Vec<Verdict>) {
        // Where the job type is in the payload, that of a completed job is not known, so the whole queue is counted as one.
        let by_name = cx.config.job_type.is_none();
        for letter in letters.iter().filter(|_| !self.deaths.queue.holds_envelopes) {
            self.tally.add(letter.job_type.as_deref().filter(|_| by_name).map(Name::from), letter.at, true);
        }
        self.report_throughput(feed, Flush::Dying);
        for letter in &mut letters {
            letter.at = letter.at.max(feed.first_watched());
            feed.died(&letter.view(&self.deaths.queue));
        }
        for verdict in replays {
            let job_type = match verdict.death.and_then(|index| letters.get(index)) {
                Some(letter) => letter.job_type.as_deref(),
                None => verdict.ended.life.name.as_deref().filter(|_| by_name),
            };
            self.report_replay(feed, &verdict, job_type);
        }
    }

    fn report_replay(&self, feed: &mut Feed, verdict: &Verdict, job_type: Option<&str>) {
        feed.replay_ended(&ReplayEnded {
            queue: &self.queue().label,
            at: verdict.at,
            job_type,
            id: verdict.job_id.as_deref(),
            outcome: verdict.outcome,
            replay_id: verdict.ended.replay.as_ref().and_then(|replay| replay.id.as_deref()),
        });
    }

    fn reported_as_paired(&self) -> bool {
        self.reported.as_ref().is_some_and(|state| state.inflow == Inflow::Elsewhere)
    }

    fn report_state(&mut self, feed: &mut Feed, mut state: QueueState) -> bool {
        // The cover changes with every event, which is not worth a commit.
        let earlier = self.reported.as_ref().and_then(|state| state.cover_seconds);
        if earlier.zip(state.cover_seconds).is_some_and(|(was, is)| is <= was * 2.0 + 1.0 && was <= is * 2.0 + 1.0) {
            state.cover_seconds = earlier;
        }
        let changed = self.reported.as_ref() != Some(&state);
        if changed {
            feed.queue(self.reported.insert(state).clone());
        }
        changed
    }

    fn save_replays(&mut self, feed: &mut Feed) -> bool {
        let mut changed = false;
        for (job, replay) in self.tracker.take_changes() {
            let key = replay_key(&self.deaths.queue.base, job);
            match replay {
                Some(replay) => feed.save(key, replay.id.clone().unwrap_or_default()),
                None => feed.forget(key),
            }
            changed = true;
        }
        changed
    }

    fn schedule(&mut self, read: usize) {
        let pause = match read {
            PAGE.. => Duration::ZERO,
            _ if read > PAGE / 10 => BUSY_VISIT,
            _ => IDLE_VISIT.mul_f64(0.75 + fastrand::f64() / 2.0),
        };
        self.due = Instant::now() + pause;
        self.backfill_after.get_or_insert_with(Instant::now);
    }
}
