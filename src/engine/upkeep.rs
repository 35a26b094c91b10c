//! The engine's routine work: moving time forwards, committing, taking checkpoints and deleting old data.

use tracing::{error, info, warn};

use super::{Engine, setting};
use crate::ledger::{LedgerError, Record};
use crate::model::{Fact, PUSH, Span, Time};

/// A checkpoint of the detector is taken after this many events, or after this time. A start replays the events
/// since the last checkpoint. So smaller values make a start after a crash faster, and cost more writes.
const CHECKPOINT_EVENTS: usize = 300_000;
const CHECKPOINT_INTERVAL: Span = Span::from_mins(10);
/// How often old data is deleted. Data may outlive its retention by this long.
const RETENTION_INTERVAL: Span = Span::from_mins(5);
/// How often an idle engine writes down that it is running. After a crash, up to this much of the time in which it
/// did run is taken as unobserved.
const ALIVE_INTERVAL: Span = Span::from_secs(10);
/// How often reminders, silences and old plans are looked at. None of them needs to be more punctual.
const CHORE_INTERVAL: Span = Span::from_secs(1);
/// How often a failed commit is tried again. Each try writes everything that waits.
const RETRY_INTERVAL: Span = Span::from_secs(1);
/// How long retention pauses after the clock was set. If the clock leapt ahead by mistake, this is the time to set it
/// right before data that only looks old is deleted.
const RETENTION_PAUSE_AFTER_JUMP: Span = Span::from_hours(1);

/// When each piece of routine work is next due.
pub(super) struct Upkeep {
    pub events_since_checkpoint: usize,
    /// Why the ledger cannot be written, while it cannot.
    pub write_error: Option<String>,
    checkpoint: Timer,
    retention: Timer,
    alive: Timer,
    chores: Timer,
    retry: Timer,
}

struct Timer {
    next: Time,
    interval: Span,
}

impl Timer {
    /// Returns true if the timer is due, and then starts its next interval.
    fn fire(&mut self, now: Time) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.interval;
        }
        is_due
    }
}

impl Upkeep {
    pub fn new(events_since_checkpoint: usize, now: Time) -> Self {
        let timer = |interval| Timer { next: now + interval, interval };
        Self {
            events_since_checkpoint,
            write_error: None,
            checkpoint: timer(CHECKPOINT_INTERVAL),
            retention: timer(RETENTION_INTERVAL),
            alive: timer(ALIVE_INTERVAL),
            chores: timer(CHORE_INTERVAL),
            retry: timer(RETRY_INTERVAL),
        }
    }
}

impl Engine {
    /// Moves the engine to `now`, and runs what is due. `jump_millis` is by how much the clock was set, if it was.
    pub fn advance(&mut self, now: Time, jump_millis: Option<i64>) {
        if let Some(by_millis) = jump_millis {
            self.on_clock_jump(now, by_millis);
        }
        self.now = self.now.max(now);
        let mut changed_alerts = Vec::new();
        self.detector.advance(self.now, &mut changed_alerts);
        self.announce(changed_alerts);
        if self.upkeep.chores.fire(self.now) {
            self.journal_depths();
            self.copy_replays_to_timelines();
            self.replays.expire(self.now);
            let mut firing = self.detector.firing();
            self.journal_names.rename_alerts(&mut firing);
            self.incidents.poll(&firing, self.now);
            self.outbox.poll(&firing, &self.incidents, self.now, &mut self.ledger.writes);
            self.poll_recoveries();
            self.report_halted_replays();
        }
    }

    /// Writes every change since the last commit. If that fails, dlqd carries on from memory and tries again later.
    pub fn commit(&mut self) {
        self.apply_throttles();
        self.totals.save(&mut self.ledger.writes);
        self.save_incidents();
        self.replays.save(&mut self.ledger.writes);
        if self.is_checkpoint_due() {
            self.checkpoint();
        }
        if self.upkeep.write_error.is_some() && !self.upkeep.retry.fire(self.now) {
            return;
        }
        self.pushes.save(&mut self.ledger.writes, self.now);
        if let Err(problem) = self.write() {
            self.on_write_error(&problem);
        } else if self.upkeep.write_error.take().is_some() {
            info!("the ledger can be written again, and has caught up");
        }
    }

    /// Whether the latest commit succeeded, so that everything before it is on disk.
    pub fn is_durable(&self) -> bool {
        self.upkeep.write_error.is_none()
    }

    /// Makes the last commit, with a checkpoint that makes the next start quick.
    pub fn close(&mut self) {
        self.checkpoint();
        self.upkeep.retry.next = Time::EPOCH;
        self.commit();
        if let Err(problem) = self.ledger.finish_checkpoint() {
            warn!("cannot store the last checkpoint: {problem}. The next start will take longer");
        }
    }

    /// Whether `commit` should be called again soon, because the ledger has more small steps to take.
    pub(super) fn has_maintenance_left(&self) -> bool {
        self.upkeep.write_error.is_none() && self.ledger.has_maintenance_left()
    }

    fn on_clock_jump(&mut self, now: Time, by_millis: i64) {
        warn!("the clock was set by {} s", by_millis / 1000);
        let write_error = self.upkeep.write_error.take();
        self.upkeep = Upkeep { write_error, ..Upkeep::new(0, now) };
        self.upkeep.retention.next = now + RETENTION_PAUSE_AFTER_JUMP;
        self.now = now;
        self.note(&PUSH.into(), Fact::ClockJumped { by_millis });
        self.checkpoint();
    }

    fn on_write_error(&mut self, problem: &LedgerError) {
        if self.upkeep.write_error.is_none() {
            let folder = self.config.ledger.data_dir.display();
            error!(
                "cannot write the ledger in {folder}: {problem}. Is the disk full? Counting and alerting go on from memory"
            );
        }
        self.upkeep.write_error = Some(problem.to_string());
        let dropped = self.ledger.writes.shed();
        if dropped > 0 {
            error!("{dropped} batches of events no longer fit in memory: they are counted, but export will lack them");
        }
    }

    fn is_checkpoint_due(&mut self) -> bool {
        let events = self.upkeep.events_since_checkpoint;
        if events == 0 || self.ledger.is_storing_checkpoint() {
            return false;
        }
        events >= CHECKPOINT_EVENTS || self.upkeep.checkpoint.fire(self.now)
    }

    fn checkpoint(&mut self) {
        self.ledger.writes.checkpoint(self.detector.checkpoint());
        self.upkeep.events_since_checkpoint = 0;
    }

    /// Commits the waiting changes, and then lets the ledger take one step of its background work.
    fn write(&mut self) -> Result<(), LedgerError> {
        if !self.ledger.writes.is_empty() || self.upkeep.alive.fire(self.now) {
            self.ledger.writes.put(Record::Setting, setting::ALIVE_AT, &self.now);
            self.ledger.commit()?;
        } else if !self.ledger.has_maintenance_left() {
            return Ok(());
        }
        if self.upkeep.retention.fire(self.now) {
            self.ledger.expire(&self.config.ledger, self.now);
            self.totals.forget_long_gone(&mut self.ledger.writes, self.now);
        }
        if self.ledger.needs_checkpoint(&self.config.ledger)? {
            self.checkpoint();
            self.ledger.commit()?;
        }
        self.ledger.maintain(&self.config.ledger, self.now)
    }
}
