//! Finds the deaths that the follower did not see: the backlog at first sight, and those in a gap.
//! It runs beside the follower, on other connections, so that live deaths never wait for it.

use std::sync::Arc;

use futures_util::TryStreamExt;

use super::deaths::{Death, Deaths};
use super::tracker::Tracker;
use super::{Committer, Context};
use crate::model::{Identity, Span, Time};
use crate::sources::bullmq::contents::{Members, jobs_of};
use crate::sources::bullmq::job::plausible;
use crate::sources::bullmq::letter::Letter;
use crate::sources::bullmq::stream::{Entry, Event, Info, StreamId};
use crate::sources::{Feed, Known, SourceError};

/// How much of a long stream is read for deaths whose jobs are gone.
const MAX_HISTORY_EVENTS: u64 = 100_000;
const FACTS_PER_COMMIT: usize = 2000;

pub struct Backfill {
    cx: Arc<Context>,
    deaths: Arc<Deaths>,
    feed: Feed,
    committer: Committer,
    /// Read when first needed.
    known: Option<Arc<Known>>,
    /// The oldest job in the queue.
    oldest: Option<Time>,
    /// The latest death in the stream whose job is gone.
    last_vanished: Option<Time>,
}

impl Backfill {
    pub fn new(cx: Arc<Context>, deaths: Arc<Deaths>) -> Self {
        let feed = cx.feed.fork();
        Self { cx, deaths, feed, committer: Committer::default(), known: None, oldest: None, last_vanished: None }
    }

    /// Reports the backlog, and answers since when it is complete.
    pub async fn first_sight(mut self, history_end: StreamId) -> Result<Option<Time>, SourceError> {
        let info = Info::read(&self.cx.bulk, &self.deaths.queue).await?;
        let start = info.map(|info| info.id_before_last(MAX_HISTORY_EVENTS)).unwrap_or_default();
        let first_watched = self.feed.first_watched();
        let covered_since = match info.and_then(|info| info.first) {
            Some(first) => self.cx.bulk.master(&self.deaths.queue).time_of(first.max(start)),
            None => first_watched,
        };
        if info.and_then(|info| info.first).is_some_and(|first| first <= history_end) {
            self.read_history(start, history_end).await?;
        }
        self.read_members(Time::EPOCH).await?;
        // Retention removes the oldest first. If nothing else has removed a job, the queue reaches back further than the stream.
        let by_queue = self.oldest.filter(|&oldest| self.last_vanished.is_none_or(|vanished| vanished <= oldest));
        let since = by_queue.map_or(covered_since, |oldest| oldest.min(covered_since));
        let whole = info.is_none_or(|info| info.is_whole());
        Ok(Some(if whole { since.min(first_watched) } else { since }).filter(|&since| since <= first_watched))
    }

    pub async fn after_gap(mut self, blind_since: Time) -> Result<Option<Time>, SourceError> {
        self.read_members(blind_since.max(self.feed.first_watched())).await.map(|()| None)
    }

    async fn read_history(&mut self, mut after: StreamId, until: StreamId) -> Result<(), SourceError> {
        let cx = self.cx.clone();
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let mut tracker = Tracker::default();
        while after < until {
            let mut found = Vec::new();
            for entry in Entry::page(&cx.bulk, queue, &mut after, until).await? {
                let at = cx.bulk.master(queue).time_of(entry.id);
                let life = match (queue.holds_envelopes, &entry.event) {
                    (true, Event::Added { .. }) => Some(Default::default()),
                    (true, _) | (_, Event::Other) => None,
                    (false, event) => (tracker.handle(cx.job_key(queue, &entry.job), event, at))
                        .filter(|_| matches!(event, Event::Failed { .. }))
                        .map(|ended| ended.life),
                };
                found.extend(life.map(|life| Death { entry, life }));
            }
            let mut letters = deaths.letters(&cx, &cx.bulk, found).await?;
            for letter in &mut letters {
                letter.backlog = true;
                if letter.stamp.is_none() {
                    self.last_vanished = Some(letter.at);
                }
            }
            self.report(letters).await?;
        }
        Ok(())
    }

    /// Workers' clocks can be wrong, but a death whose event was not read happened between `earliest` and the end of the blind time.
    async fn read_members(&mut self, earliest: Time) -> Result<(), SourceError> {
        let cx = self.cx.clone();
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let link = &cx.bulk;
        let mut members = Members::new(link, queue);
        let mut progress = deaths.progress.subscribe();
        while let Some(chunk) = members.next_chunk().await? {
            let listed_at = Info::read(link, queue).await?.map(|info| info.last).unwrap_or_default();
            let passed = progress.wait_for(|progress| progress.passed >= listed_at).await.map(|progress| *progress);
            let latest = passed.map_err(|_| SourceError::Stopping)?.blind_until.max(earliest);
            let mut strangers = Vec::new();
            for member in chunk {
                if let Some(stamp) = member.stamp {
                    self.note_present(stamp);
                    let identity = deaths.identity(&cx, &member.id, stamp);
                    if deaths.is_recent(identity) || self.is_in_ledger(identity, Time::from_millis(stamp)).await? {
                        continue;
                    }
                }
                strangers.push(member);
            }
            let mut pages = jobs_of(link, queue, strangers, Letter::fields(queue, &cx.config));
            while let Some(jobs) = pages.try_next().await? {
                let mut letters = Vec::with_capacity(jobs.len());
                for mut job in jobs {
                    let stamp = Letter::stamp(queue, &job).unwrap_or_default();
                    let identity = deaths.identity(&cx, &job.id, stamp);
                    self.note_present(stamp);
                    if deaths.claim(identity) {
                        let mut letter = Letter::read(queue, &cx.config, &mut job, None);
                        letter.died_at(letter.at.clamp(earliest, latest));
                        letter.identity = Some(identity);
                        letter.backlog = letter.at < self.feed.first_watched();
                        letters.push(letter);
                    }
                }
                self.report(letters).await?;
            }
        }
        self.committer.submit(&mut self.feed).await?;
        self.committer.finish().await
    }

    async fn report(&mut self, mut letters: Vec<Letter>) -> Result<(), SourceError> {
        self.cx.directory.drop_copies(&mut letters).await?;
        for letter in letters {
            if !self
                .is_in_ledger(letter.identity.unwrap_or(Identity(0)), letter.stamp.map_or(letter.at, Time::from_millis))
                .await?
            {
                self.feed.died(&letter.view(&self.deaths.queue));
            }
        }
        if self.feed.pending() >= FACTS_PER_COMMIT {
            self.committer.submit(&mut self.feed).await?;
        }
        Ok(())
    }

    async fn is_in_ledger(&mut self, identity: Identity, stamped_at: Time) -> Result<bool, SourceError> {
        let known = match &self.known {
            Some(known) => known,
            None => self.known.insert(self.cx.known().await?),
        };
        // A stamp from the future says nothing of when the death was first seen.
        let stamped_at = if stamped_at > Time::now() + Span::from_days(1) { Time::EPOCH } else { stamped_at };
        Ok(known.identities.contains(&identity) || stamped_at.max(self.feed.first_watched()) < known.horizon)
    }

    fn note_present(&mut self, stamp: i64) {
        self.oldest = self.oldest.into_iter().chain(plausible(stamp)).min();
    }
}
