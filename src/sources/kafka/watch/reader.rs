//! The watcher's thread: polls the lanes, and commits one batch while it fills the next.

use std::mem;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::Update;
use super::lanes::{Lane, Lanes};
use super::tracker::Tracker;
use crate::model::{Span, Time};
use crate::sources::SourceError;
use crate::sources::kafka::connection::TICK;
use crate::sources::kafka::native::Kind;

const MAX_BATCH: usize = 2000;
/// How many records one lane may deliver before the other has its turn.
const TURN: usize = 250;
/// A batch that is not full waits this long after the last one, so that a trickle is not an fsync a record.
const MIN_COMMIT_INTERVAL: Duration = Duration::from_millis(50);
const SHORT_WAIT: Duration = Duration::from_millis(10);
/// A suspended machine or a stuck ledger, after which waiting records have not just arrived.
const LONG_PAUSE: Span = Span::from_secs(15);

pub struct Reader {
    tracker: Tracker,
    lanes: Lanes,
    runtime: runtime::Handle,
    cancel: CancellationToken,
    commit: Option<JoinHandle<Result<(), SourceError>>>,
    committed: Instant,
    /// By the wall clock, which goes on during a suspension.
    awake: Time,
}

impl Reader {
    pub fn new(tracker: Tracker, lanes: Lanes, runtime: runtime::Handle, cancel: CancellationToken) -> Self {
        Self { tracker, lanes, runtime, cancel, commit: None, committed: Instant::now(), awake: Time::now() }
    }

    pub fn run(&mut self, updates: &Receiver<Update>) -> Result<(), SourceError> {
        let ended = self.follow(updates);
        ended.and(self.finish_commit())
    }

    fn follow(&mut self, updates: &Receiver<Update>) -> Result<(), SourceError> {
        while !self.cancel.is_cancelled() {
            if Time::now() - mem::replace(&mut self.awake, Time::now()) > LONG_PAUSE {
                self.tracker.on_pause(&mut self.lanes);
            }
            let [live, catching_up] = [Lane::Live, Lane::CatchUp].map(|lane| self.lanes.get(lane).is_some());
            let wait = if catching_up || self.tracker.has_news() { SHORT_WAIT } else { TICK };
            match updates.recv_timeout(if live || catching_up { Duration::ZERO } else { wait }) {
                Ok(Update::Snapshot(snapshot)) => self.tracker.on_snapshot(&snapshot, &mut self.lanes)?,
                Ok(Update::Recount { part, id, range, left }) => self.tracker.on_recount(&part, &id, range, &left),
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

    /// Gives the lane one turn, and says whether it had anything.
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
                Kind::Record => event.record().into_iter().for_each(|it| self.tracker.on_record(&it, now)),
                // Trouble with a whole broker is for librdkafka to retry, and for the snapshots to report.
                Kind::Error => notice = event.place(),
                Kind::Log | Kind::Answer => {}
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
