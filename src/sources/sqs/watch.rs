//! Watches the dead letter queues by their attributes. It never receives a message.
//!
//! Deaths are counted from rises in depth, so they have no cause. Their job type is the name of the work queue.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Sqs;
use super::client::{CallError, PARALLEL_CALLS, SqsClient};
use super::discovery::{RegionListing, SqsDlq};
use super::status::{CloudWatchAge, forbidden_state, queue_state};
use super::steady::SettledDepth;
use crate::intake::DeadLetter;
use crate::model::{QueueState, Span, Time};
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::depth::{DepthAccount, TapLag};
use crate::sources::interval::Interval;
use crate::sources::{Feed, SourceError};

/// How many polls pass between two searches for queues. A search makes a paid call for every queue in the region.
const POLLS_PER_DISCOVERY: u32 = 30;
/// How often CloudWatch is asked about a queue that is not empty. At this pace, 115 queues fit in its free calls.
const AGE_INTERVAL: Span = Span::from_mins(5);

const QUEUE_KEY_PREFIX: &str = "queue/";
const LAST_POLL_KEY: &str = "polled";

/// The saved state of one queue. It is committed together with the deaths that it accounts for.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct SqsCursor {
    account: DepthAccount,
    /// Whether a redrive policy has ever pointed to it. It then stays watched when that work queue is deleted.
    had_origin: bool,
}

/// When the depths were last read. Deaths that show after a restart happened since then.
#[derive(Serialize, Deserialize)]
struct LastPoll(Time);

json_cursor!(SqsCursor);
json_cursor!(LastPoll);

#[derive(Default)]
struct WatchedDlq {
    /// `None` until a search has found it, and while dlqd may not read it.
    dlq: Option<SqsDlq>,
    cursor: SqsCursor,
    saved: SqsCursor,
    /// `None` until the first reading after a start.
    depth: Option<SettledDepth>,
    age: CloudWatchAge,
    age_read_at: Time,
    /// When it was last known to be empty. No message in it is older.
    empty_at: Time,
    reported: Option<QueueState>,
}

struct SqsWatcher<'a> {
    source: &'a Sqs,
    client: SqsClient,
    feed: &'a mut Feed,
    queues: BTreeMap<String, WatchedDlq>,
    polled_at: Time,
}

pub async fn watch(source: &Sqs, feed: &mut Feed) -> Result<Infallible, SourceError> {
    let saved = feed.saved().await?;
    let mut queues = BTreeMap::new();
    for key in saved.keys() {
        if let Some(name) = key.strip_prefix(QUEUE_KEY_PREFIX)
            && let Some(cursor) = load_cursor::<SqsCursor>(&saved, key, &format!("the state of the queue {name}"))?
        {
            queues.insert(name.to_owned(), WatchedDlq { saved: cursor.clone(), cursor, ..WatchedDlq::default() });
        }
    }
    let polled_at = load_cursor(&saved, LAST_POLL_KEY, "the last poll")?.map_or_else(Time::now, |LastPoll(at)| at);
    let mut watcher = SqsWatcher { source, client: source.client()?, feed, queues, polled_at };
    loop {
        watcher.discover().await?;
        for _ in 0..POLLS_PER_DISCOVERY {
            watcher.read_ages().await;
            watcher.poll().await?;
            sleep(source.settings.source.sqs.poll.duration()).await;
        }
    }
}

impl SqsWatcher<'_> {
    async fn discover(&mut self) -> Result<(), SourceError> {
        let config = &self.source.settings.source;
        let listing = RegionListing::read(&self.client, config).await?;
        let known = &self.queues;
        let is_wanted = |name: &str| {
            let had_origin = known.get(name).is_some_and(|watched| watched.cursor.had_origin);
            config.watches(name) && (had_origin || listing.holds_dead_letters(name, config))
        };
        let dlqs = listing.dead_letter_queues(&self.client, &is_wanted).await?;
        let forbidden: Vec<_> = listing.forbidden.iter().filter(|(name, _)| is_wanted(name)).collect();

        self.feed.up();
        let mut earlier = std::mem::take(&mut self.queues);
        for dlq in dlqs {
            let name = dlq.queue.name.clone();
            let mut watched = earlier.remove(&name).unwrap_or_default();
            watched.cursor.had_origin |= listing.redrive_targets.contains(&name);
            watched.dlq = Some(dlq);
            self.queues.insert(name, watched);
        }
        for (name, reason) in forbidden {
            let mut watched = earlier.remove(name).unwrap_or_default();
            watched.dlq = None;
            watched.report(forbidden_state(name, reason), self.feed);
            self.queues.insert(name.clone(), watched);
        }
        for name in earlier.keys() {
            self.forget(name);
        }
        Ok(())
    }

    /// Asks CloudWatch about the queues that are due. After one failure it spares the others the wait.
    async fn read_ages(&mut self) {
        let now = Time::now();
        let has_messages = |watched: &WatchedDlq| watched.dlq.as_ref().is_some_and(|dlq| dlq.queue.counts.total() > 0);
        let mut due = Vec::from_iter(&mut self.queues);
        due.retain(|(_, watched)| has_messages(watched) && now - watched.age_read_at >= AGE_INTERVAL);
        let mut failure = None;
        for chunk in due.chunks_mut(PARALLEL_CALLS) {
            let ages = match &failure {
                Some(failure) => vec![CloudWatchAge::clone(failure); chunk.len()],
                None => join_all(chunk.iter().map(|(name, _)| CloudWatchAge::read(&self.client, name))).await,
            };
            for ((_, watched), age) in chunk.iter_mut().zip(ages) {
                if matches!(age, CloudWatchAge::Failed(_)) {
                    failure = Some(age.clone());
                }
                watched.age = age;
                watched.age_read_at = now;
            }
        }
    }

    /// Reads every depth, and commits the deaths that they show.
    async fn poll(&mut self) -> Result<(), SourceError> {
        let readable = self.queues.values().filter_map(|watched| watched.dlq.as_ref());
        let urls: Vec<_> = readable.map(|dlq| dlq.queue.url.clone()).collect();
        // A reading can be trusted to show only what had settled before it was asked for.
        let began = Time::now();
        for chunk in urls.chunks(PARALLEL_CALLS) {
            for answer in join_all(chunk.iter().map(|url| self.client.describe(url))).await {
                match answer {
                    Ok(queue) => {
                        let Some(watched) = self.queues.get_mut(&queue.name) else { continue };
                        let Some(mut dlq) = watched.dlq.take() else { continue };
                        dlq.queue = queue;
                        let period = Interval { from: self.polled_at.min(began), until: began };
                        watched.count_deaths(&dlq, period, self.source, self.feed);
                        watched.report(watched.state(&dlq), self.feed);
                        watched.save(&dlq.queue.name, self.feed);
                        watched.dlq = Some(dlq);
                    }
                    Err(CallError::NoSuchQueue(name)) => self.forget(&name),
                    Err(error) => return Err(error.into()),
                }
            }
        }
        self.polled_at = began;
        self.feed.save_cursor(LAST_POLL_KEY, &LastPoll(began));
        self.feed.commit().await
    }

    fn forget(&mut self, name: &str) {
        self.queues.remove(name);
        self.feed.queue_gone(name);
        self.feed.forget(format!("{QUEUE_KEY_PREFIX}{name}"));
    }
}

impl WatchedDlq {
    /// Counts what has arrived in `period`, which is the time since the previous poll.
    fn count_deaths(&mut self, dlq: &SqsDlq, mut period: Interval, source: &Sqs, feed: &mut Feed) {
        let queue = &dlq.queue;
        let now = period.until;
        let account = &mut self.cursor.account;
        if account.first_seen().is_none() {
            // A queue that was created while dlqd watched the region has no backlog.
            let created_at = queue.created_at.filter(|created_at| *created_at >= feed.first_watched());
            let backlog = if created_at.is_some() { 0 } else { queue.counts.total() };
            account.take_backlog(backlog, created_at.unwrap_or(now).min(now));
            account.read(backlog, TapLag::NoTap, now);
            feed.backlog_read(&queue.name, None);
            period.from = created_at.unwrap_or(now).min(now);
        }
        let settle = source.settings.source.sqs.settle;
        let deletions = source.deletions.take(&queue.name, now - settle);
        let settled = self.depth.get_or_insert_with(|| SettledDepth::new(account.accounted(), settle, now));
        // The fall is taken first, so that it cannot hide a rise.
        account.read(settled.remove(deletions), TapLag::NoTap, now);
        let depth = settled.read(queue.counts, deletions, now);
        let rise = account.read(depth, TapLag::NoTap, now);
        let origin = dlq.sole_origin();
        let letter = DeadLetter { queue: &queue.name, origin, job_type: origin, ..DeadLetter::default() };
        account.count_rise(rise, period, letter, feed);
        if depth == 0 {
            self.empty_at = now;
        }
    }

    fn state(&self, dlq: &SqsDlq) -> QueueState {
        if dlq.queue.counts.total() == 0 {
            return queue_state(dlq, None);
        }
        let account = &self.cursor.account;
        let seen = account.oldest_arrival();
        // CloudWatch forgets a message that was received three times, and dlqd cannot see which messages leave.
        // Both mistakes make the queue look younger, so the earlier time is the better one.
        let measured = self.age.oldest_at().filter(|at| *at + AGE_INTERVAL > self.empty_at);
        let mut state = queue_state(dlq, seen.into_iter().chain(measured.map(|at| at.max(self.empty_at))).min());
        let is_backlog = seen.is_some() && seen == account.first_seen();
        if is_backlog && measured.is_none() {
            state.expires_at = None;
            state.add_advice(self.age.problem());
        }
        state
    }

    fn report(&mut self, state: QueueState, feed: &mut Feed) {
        if self.reported.as_ref() != Some(&state) {
            feed.queue(state.clone());
            self.reported = Some(state);
        }
    }

    fn save(&mut self, name: &str, feed: &mut Feed) {
        if self.saved != self.cursor {
            feed.save_cursor(format!("{QUEUE_KEY_PREFIX}{name}"), &self.cursor);
            self.saved = self.cursor.clone();
        }
    }
}
