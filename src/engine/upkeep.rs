//! The passing of time, commits, checkpoints and retention.

use tracing::{error, info, warn};

use super::{Engine, setting};
use crate::ledger::{LedgerError, Record};
use crate::model::{Fact, PUSH, Span, Time};

/// These two bound what a start must replay.
const CHECKPOINT_EVENTS: usize = 300_000;
const CHECKPOINT_INTERVAL: Span = Span::from_mins(10);
const RETENTION_INTERVAL: Span = Span::from_mins(5);
/// After a crash, at most this much of watched time is taken for blind time.
const ALIVE_INTERVAL: Span = Span::from_secs(10);
const CHORE_INTERVAL: Span = Span::from_secs(1);
/// A clock that leapt ahead may be set right again; retention must not have believed it meanwhile.
const DISTRUST_AFTER_JUMP: Span = Span::from_hours(1);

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
    fn is_due(&mut self, now: Time) -> bool {
        let due = now >= self.next;
        if due {
            self.next = now + self.interval;
        }
        due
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
            retry: timer(CHORE_INTERVAL),
        }
    }
}

impl Engine {
    /// Moves the engine to `now`. `jump` is by how many milliseconds the clock was set, if it was.
    pub fn advance(&mut self, now: Time, jump: Option<i64>) {
        if let Some(by_millis) = jump {
            warn!("the clock was set by {} s", by_millis / 1000);
            self.upkeep = Upkeep { write_error: self.upkeep.write_error.take(), ..Upkeep::new(0, now) };
            self.upkeep.retention.next = now + DISTRUST_AFTER_JUMP;
            self.now = now;
            self.note(&PUSH.into(), Fact::ClockJumped { by_millis });
            self.checkpoint();
        }
        self.now = self.now.max(now);
        let mut changes = Vec::new();
        self.detector.advance(self.now, &mut changes);
        self.announce(changes);
        if self.upkeep.chores.is_due(self.now) {
            self.journal_depths();
            self.replays.expire(self.now);
            self.outbox.poll(self.detector.firing(), self.now, &mut self.ledger.writes);
        }
    }

    /// Makes everything since the last commit durable. When it cannot, dlqd carries on from memory and tries again.
    pub fn commit(&mut self) {
        self.apply_throttles();
        self.totals.save(&mut self.ledger.writes);
        self.replays.save(&mut self.ledger.writes);
        let events = self.upkeep.events_since_checkpoint;
        if !self.ledger.is_storing_checkpoint()
            && (events >= CHECKPOINT_EVENTS || (events > 0 && self.upkeep.checkpoint.is_due(self.now)))
        {
            self.checkpoint();
        }
        if self.upkeep.write_error.is_some() && !self.upkeep.retry.is_due(self.now) {
            return;
        }
        match self.write() {
            Ok(()) => {
                if self.upkeep.write_error.take().is_some() {
                    info!("the ledger can be written again, and has caught up");
                }
            }
            Err(problem) => {
                if self.upkeep.write_error.replace(problem.to_string()).is_none() {
                    let folder = self.config.ledger.data_dir.display();
                    error!(
                        "cannot write the ledger in {folder}: {problem}. Is the disk full? Counting and alerting go on from memory"
                    );
                }
                if let dropped @ 1.. = self.ledger.writes.shed() {
                    error!(
                        "{dropped} batches of events no longer fit in memory: they are counted, but export will lack them"
                    );
                }
            }
        }
    }

    pub fn is_durable(&self) -> bool {
        self.upkeep.write_error.is_none()
    }

    /// The last commit, with a checkpoint that makes the next start quick.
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

    fn checkpoint(&mut self) {
        self.ledger.writes.checkpoint(self.detector.checkpoint());
        self.upkeep.events_since_checkpoint = 0;
    }

    /// Commits the waiting changes, and then lets the ledger take one step of its background work.
    fn write(&mut self) -> Result<(), LedgerError> {
        if !self.ledger.writes.is_empty() || self.upkeep.alive.is_due(self.now) {
            self.ledger.writes.put(Record::Setting, setting::ALIVE_AT, &self.now);
            self.ledger.commit()?;
        } else if !self.ledger.has_maintenance_left() {
            return Ok(());
        }
        if self.upkeep.retention.is_due(self.now) {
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
