//! Watches every queue of one topology: polls, starts backfills, and commits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use redis::{Value, cmd, pipe};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::backfill::Backfill;
use super::bookmark::{Bookmark, Saved};
use super::follower::Follower;
use super::tally::{CALM_INTERVAL, Flush};
use super::{Committer, Context};
use crate::model::{Name, Span, Time};
use crate::sources::bullmq::contents::prove_access;
use crate::sources::bullmq::discover::Sighting;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::reply::Reply;
use crate::sources::bullmq::server::explain;
use crate::sources::{Feed, SourceError};

/// At 10,000 jobs a second, BullMQ's default stream lasts 250 ms.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// In a cluster each slot takes a command of its own, so many slots are probed less often.
const PROBE_TIME_PER_COMMAND: Duration = Duration::from_micros(300);
/// The first death is committed at once, and a flood this often.
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PENDING_FACTS: usize = 4000;
const VISITS_AT_ONCE: usize = 16;
const BACKFILLS_AT_ONCE: usize = 4;
/// A queue whose stream keeps overflowing is compared with the ledger for a tenth of the time at most.
const BACKFILL_DUTY: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// About 10 MB. Beyond it, names come from the jobs' hashes.
const MAX_TRACKED_JOBS: usize = 100_000;
const BOOKMARK_RETENTION: Span = Span::from_days(7);
/// Saved once every queue has been looked for, with a hash of the settings that chose them.
const SURVEYED_KEY: &str = "surveyed";

type Backfilled = Result<Option<Time>, SourceError>;

pub struct Session {
    cx: Arc<Context>,
    feed: Feed,
    followers: BTreeMap<Name, Follower>,
    departed: HashMap<Name, Bookmark>,
    /// A queue that is found from now on is new.
    surveyed: bool,
    patrol: JoinSet<SourceError>,
    sightings: UnboundedReceiver<Sighting>,
    backfills: JoinSet<Backfilled>,
    /// Each running backfill's queue, start, and the `blind_until` that it covers.
    running: HashMap<task::Id, (Name, Instant, Time)>,
    committer: Committer,
    wants_commit: bool,
    proven: bool,
    next_commit: Instant,
    next_probe: Instant,
    next_second: Instant,
    next_calm_report: Instant,
}

impl Session {
    pub async fn start(cx: Context) -> Result<Self, SourceError> {
        let feed = cx.feed.fork();
        let saved = feed.saved().await?;
        let now = Instant::now();
        let (found, sightings) = unbounded_channel();
        let mut session = Self {
            surveyed: saved.get(SURVEYED_KEY) == Some(&cx.selection()),
            cx: Arc::new(cx),
            feed,
            followers: BTreeMap::new(),
            departed: HashMap::default(),
            patrol: JoinSet::new(),
            sightings,
            backfills: JoinSet::new(),
            running: HashMap::default(),
            committer: Committer::default(),
            wants_commit: false,
            proven: false,
            next_commit: now,
            next_probe: now,
            next_second: now,
            next_calm_report: now + CALM_INTERVAL.duration(),
        };
        session.restore(&saved);
        let cx = session.cx.clone();
        session.patrol.spawn(async move { cx.directory.patrol(found).await });
        Ok(session)
    }

    /// A round that `stop` cuts short is not committed: its cursors are ahead of its facts.
    pub async fn run(&mut self, stop: &CancellationToken) -> Result<(), SourceError> {
        loop {
            let Some(result) = stop.run_until_cancelled(self.round()).await else { return Ok(()) };
            result?;
            let due = self.followers.values().map(|follower| follower.due);
            let wake = due.chain(self.wants_commit.then_some(self.next_commit)).fold(self.next_probe, Instant::min);
            tokio::select! {
                () = sleep_until(wake) => {}
                Some(sighting) = self.sightings.recv() => self.welcome(sighting),
                Some(Ok(error)) = self.patrol.join_next() => return Err(error),
                () = stop.cancelled() => break,
            }
        }
        self.followers.values_mut().for_each(|follower| follower.report_throughput(&mut self.feed, Flush::All));
        self.commit().await
    }

    /// Leaves nothing running, so that the next session starts from all that this one committed.
    pub async fn close(mut self) -> Result<(), SourceError> {
        self.backfills.shutdown().await;
        self.committer.finish().await
    }

    fn restore(&mut self, saved: &BTreeMap<String, String>) {
        // In key order, queues come before their replays.
        for (key, value) in saved {
            match Saved::parse(key, value) {
                Some(Saved::Queue { base, bookmark }) => match bookmark.gone_at {
                    Some(at) if Time::now() - at > BOOKMARK_RETENTION => self.feed.forget(key),
                    Some(_) => _ = self.departed.insert(base.into(), bookmark),
                    None => {
                        let queue = self.cx.directory.queue(base);
                        self.cx.directory.claim(&queue);
                        self.followers.insert(base.into(), Follower::new(queue, bookmark));
                    }
                },
                Some(Saved::Replay { base, job, id }) => match self.followers.get_mut(base) {
                    Some(follower) => follower.tracker.begin_replay(job, id, Time::now()),
                    None => self.feed.forget(key),
                },
                None => {}
            }
        }
        let cx = self.cx.clone();
        self.dismiss(|follower| !cx.directory.admits(follower.queue()));
    }

    fn welcome(&mut self, sighting: Sighting) {
        match sighting {
            Sighting::Queues(queues) => queues.into_iter().for_each(|queue| self.follow(queue)),
            Sighting::FirstPassDone => {
                self.feed.save(SURVEYED_KEY, self.cx.selection());
                self.surveyed = true;
                self.wants_commit = true;
                self.proven = self.proven || self.followers.is_empty();
            }
        }
    }

    fn follow(&mut self, queue: Queue) {
        let follower = match self.departed.remove(&queue.base) {
            Some(bookmark) => Follower::new(queue, bookmark),
            None => Follower::at_first_sight(&self.cx, queue, self.surveyed),
        };
        self.followers.insert(follower.queue().base.clone(), follower);
    }

    fn dismiss(&mut self, leaves: impl Fn(&Follower) -> bool) {
        for (base, mut follower) in self.followers.extract_if(.., |_, follower| leaves(follower)) {
            follower.backfill.take().inspect(|backfill| backfill.abort());
            follower.give_up_replays(&mut self.feed, Time::MAX);
            follower.bookmark.gone_at = Some(Time::now());
            self.feed.save(Bookmark::key(&base), follower.bookmark.encode());
            self.feed.queue_gone(&follower.queue().label);
            self.cx.directory.release(follower.queue());
            self.departed.insert(base, follower.bookmark);
        }
    }

    async fn round(&mut self) -> Result<(), SourceError> {
        if Instant::now() >= self.next_second {
            self.cx.live.compare_clocks().await?;
            self.every_second();
        }
        if Instant::now() >= self.next_probe {
            self.probe().await?;
        }
        if let Some(follower) = self.followers.values().next().filter(|_| !self.proven) {
            prove_access(&self.cx.live, follower.queue()).await?;
            self.proven = true;
        }
        self.visit_due().await?;
        self.tend_backfills()?;
        // Not sooner, or a missing permission would make the source flap between up and down.
        if self.proven {
            self.feed.up();
        }
        self.wants_commit |= self.feed.pending() > 0;
        let ready = Instant::now() >= self.next_commit && self.committer.is_idle();
        if (self.wants_commit && ready) || self.feed.pending() >= MAX_PENDING_FACTS {
            self.commit().await?;
        } else if self.wants_commit {
            self.next_commit = self.next_commit.max(Instant::now() + COMMIT_INTERVAL / 10);
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<(), SourceError> {
        self.followers.values_mut().for_each(|follower| follower.save(&mut self.feed));
        self.wants_commit = false;
        self.next_commit = Instant::now() + COMMIT_INTERVAL;
        self.committer.submit(&mut self.feed).await
    }

    /// Asks which streams have grown, with one command for each slot.
    async fn probe(&mut self) -> Result<(), SourceError> {
        let link = &self.cx.live;
        let now = Instant::now();
        let mut slots: HashMap<_, (Vec<_>, Vec<_>)> = HashMap::default();
        for follower in self.followers.values().filter(|follower| follower.due > now + PROBE_INTERVAL) {
            let (keys, ids) = slots.entry(link.slot(&follower.queue().base)).or_default();
            keys.push(follower.queue().key("events"));
            ids.push(follower.bookmark.cursor.id.to_string());
        }
        self.next_probe = now + PROBE_INTERVAL.max(PROBE_TIME_PER_COMMAND * slots.len() as u32);
        let mut pipelines = vec![pipe(); link.masters().len()];
        for (slot, (keys, ids)) in slots {
            let mut read = cmd("XREAD");
            read.arg(("COUNT", 1, "STREAMS")).arg(keys).arg(ids);
            pipelines[link.master_index(slot)].add_command(read);
        }
        let asked: Vec<_> =
            link.masters().iter().zip(&mut pipelines).map(|(master, reads)| master.run(reads)).collect();
        let replies = try_join_all(asked).await.map_err(|error| explain(&error, "reading the queues' events"))?;
        for stream in replies.iter().flatten().flat_map(Value::items) {
            let base = stream.item(0).text().and_then(|key| key.strip_suffix(":events"));
            if let Some(follower) = base.and_then(|base| self.followers.get_mut(base)) {
                follower.due = now;
            }
        }
        Ok(())
    }

    async fn visit_due(&mut self) -> Result<(), SourceError> {
        let now = Instant::now();
        let mut due: Vec<_> = self.followers.values_mut().filter(|follower| follower.due <= now).collect();
        due.sort_by_key(|follower| follower.due);
        due.truncate(VISITS_AT_ONCE);
        let feed = Mutex::new(&mut self.feed);
        let visits: Vec<_> = due.into_iter().map(|follower| follower.visit(&self.cx, &feed)).collect();
        let changes = try_join_all(visits).await?;

        self.wants_commit |= changes.contains(&true);
        Ok(())
    }

    fn tend_backfills(&mut self) -> Result<(), SourceError> {
        while let Some(joined) = self.backfills.try_join_next_with_id() {
            let (id, result) = match joined {
                Ok(finished) => finished,
                Err(error) if error.is_cancelled() => {
                    self.running.remove(&error.id());
                    continue;
                }
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            };
            let Some((base, started, blind_until)) = self.running.remove(&id) else { continue };
            let Some(follower) = self.followers.get_mut(&base) else { continue };
            if follower.backfill.as_ref().is_some_and(|backfill| backfill.id() == id) {
                if follower.bookmark.history_end.is_none() {
                    follower.backfill_after =
                        Some(Instant::now() + (started.elapsed() * BACKFILL_DUTY).max(SHORTEST_REST));
                }
                follower.backfilled(&mut self.feed, blind_until, result?);
                self.wants_commit = true;
            }
        }
        let now = Instant::now();
        for (base, follower) in &mut self.followers {
            let Bookmark { history_end, blind_since, blind_until, .. } = follower.bookmark;
            let ready = follower.backfill.is_none() && follower.backfill_after.is_some_and(|after| after <= now);
            if !ready || (history_end.is_none() && blind_since.is_none()) {
                continue;
            }
            if follower.paired {
                follower.backfilled(&mut self.feed, blind_until, None);
                continue;
            }
            // A queue with next to nothing in it, as a new one, does not wait behind long backfills.
            let limit = if follower.small { BACKFILLS_AT_ONCE * 4 } else { BACKFILLS_AT_ONCE };
            if self.running.len() < limit {
                let backfill = Backfill::new(self.cx.clone(), follower.deaths.clone());
                let task = match history_end {
                    Some(end) => self.backfills.spawn(backfill.first_sight(end)),
                    None => self.backfills.spawn(backfill.after_gap(blind_since.unwrap_or_default())),
                };
                self.running.insert(task.id(), (base.clone(), now, blind_until));
                follower.backfill = Some(task);
            }
        }
        Ok(())
    }

    fn every_second(&mut self) {
        let now = Instant::now();
        let calm_report = now >= self.next_calm_report;
        self.next_second = now + Duration::from_secs(1);
        if calm_report {
            self.next_calm_report = now + CALM_INTERVAL.duration() - PROBE_INTERVAL * 5;
        }
        self.dismiss(Follower::is_gone);
        self.cx.forget_old_reading();
        let mut tracked = 0;
        for follower in self.followers.values_mut() {
            follower.report_throughput(&mut self.feed, if calm_report { Flush::All } else { Flush::Alert });
            follower.give_up_replays(&mut self.feed, Time::now());
            if follower.backfill.is_none() {
                follower.deaths.forget_old();
            }
            if calm_report {
                follower.tracker.tidy();
                self.wants_commit |= follower.is_unsaved();
            }
            tracked += follower.tracker.size();
        }
        while tracked > MAX_TRACKED_JOBS
            && let Some(largest) = self.followers.values_mut().map(|f| &mut f.tracker).max_by_key(|t| t.size())
        {
            tracked -= largest.size();
            largest.shed();
            tracked += largest.size();
        }
    }
}
