//! The watcher's thread. It polls both consumers, hands their records to the tracker, and commits one batch while it
//! fills the next.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::ReaderUpdate;
use super::lanes::{Lane, Lanes};
use super::tracker::TopicTracker;
use crate::model::{Span, Time};
use crate::sources::SourceError;
use crate::sources::kafka::connection::TICK;
use crate::sources::kafka::native::EventKind;

/// How many deaths one commit holds. Larger batches catch up faster, but other sources wait behind each.
const MAX_BATCH: usize = 2000;
/// How many records one lane may deliver before the other has its turn. More would delay live records during a
/// catch-up.
const TURN: usize = 250;
/// The least time between two commits that are not full. It delays an alert by that much, and saves a disk write for
/// each record.
const MIN_COMMIT_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for a record while other work is due.
const SHORT_WAIT: Duration = Duration::from_millis(10);
/// A pause this long means a suspended machine or a stuck ledger. The records that wait after it did not just arrive.
const LONG_PAUSE: Span = Span::from_secs(15);

pub struct RecordReader {
    tracker: TopicTracker,
    lanes: Lanes,
    runtime: runtime::Handle,
    cancel: CancellationToken,
    /// The commit that is under way.
    commit: Option<JoinHandle<Result<(), SourceError>>>,
    committed: Instant,
    /// When the loop last ran. It is by the wall clock, which goes on while the machine is suspended.
    awake: Time,
}

impl RecordReader {
    pub fn new(tracker: TopicTracker, lanes: Lanes, runtime: runtime::Handle, cancel: CancellationToken) -> Self {
        Self { tracker, lanes, runtime, cancel, commit: None, committed: Instant::now(), awake: Time::now() }
    }

    pub fn run(&mut self, updates: &Receiver<ReaderUpdate>) -> Result<(), SourceError> {
        let ended = self.follow(updates);
        ended.and(self.finish_commit())
    }

    fn follow(&mut self, updates: &Receiver<ReaderUpdate>) -> Result<(), SourceError> {
        while !self.cancel.is_cancelled() {
            let now = Time::now();
            if now - self.awake > LONG_PAUSE {
                self.tracker.on_pause(&mut self.lanes);
            }
            self.awake = now;
            let live = self.lanes.get(Lane::Live).is_some();
            let catching_up = self.lanes.get(Lane::CatchUp).is_some();
            let wait = if catching_up || self.tracker.has_news() { SHORT_WAIT } else { TICK };
            match updates.recv_timeout(if live || catching_up { Duration::ZERO } else { wait }) {
                Ok(ReaderUpdate::Snapshot(snapshot)) => self.tracker.on_snapshot(&snapshot, &mut self.lanes)?,
                Ok(ReaderUpdate::Recount { topic_partition, id, range, left }) => {
                    self.tracker.on_recount(&topic_partition, &id, range, &left)
                }
                Err(_) => {}
            }
            let busy = self.read(Lane::Live, if catching_up { Duration::ZERO } else { wait })?;
            self.read(Lane::CatchUp, if busy { Duration::ZERO } else { wait })?;

            if self.commit.as_ref().is_some_and(JoinHandle::is_finished) {
                self.finish_commit()?;
            }
            let is_due = self.commit.is_none() && self.committed.elapsed() >= MIN_COMMIT_INTERVAL;
            if self.tracker.pending() >= MAX_BATCH || (is_due && self.tracker.has_news()) {
                self.finish_commit()?;
                self.commit = Some(self.runtime.spawn(self.tracker.start_commit()));
                self.committed = Instant::now();
            }
        }
        Ok(())
    }

    /// Gives the lane one turn. Returns true if it delivered anything.
    fn read(&mut self, lane: Lane, wait: Duration) -> Result<bool, SourceError> {
        let Some(handle) = self.lanes.get(lane) else { return Ok(false) };
        let mut count = 0;
        let mut notice = None;
        let mut now = None;
        while count < TURN
            && notice.is_none()
            && let Some(event) = handle.poll(if count == 0 { wait } else { Duration::ZERO })
        {
            let now = *now.get_or_insert_with(Time::now);
            if now - self.awake > LONG_PAUSE {
                break;
            }
            count += 1;
            match event.kind() {
                EventKind::Record => {
                    if let Some(record) = event.record() {
                        self.tracker.on_record(&record, now);
                    }
                }
                // An error about a whole broker names no partition. librdkafka retries, and the snapshots report it.
                EventKind::Error => notice = event.place(),
                EventKind::Log | EventKind::Answer => {}
            }
        }
        if let Some(place) = notice {
            self.tracker.on_notice(&place, &mut self.lanes)?;
        }
        Ok(count > 0)
    }

    fn finish_commit(&mut self) -> Result<(), SourceError> {
        let Some(commit) = self.commit.take() else { return Ok(()) };
        self.runtime.block_on(commit).unwrap_or(Err(SourceError::Stopping))
    }
}
