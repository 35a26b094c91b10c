//! Decides what a running replay sends next: how many items, in which stage, and from which queue.

use super::{InFlight, Run, Step};
use crate::model::{Span, Time};
use crate::replay::staging::{CurrentStage, StageVerdict};
use crate::replay::{Action, ReplayConfig, RunState, Stage};

/// How long a target queue may stay too long before the run halts. A shorter time would halt on every brief backlog.
const LONGEST_BACKLOG: Span = Span::from_mins(1);
/// How many dead letters one call dismisses. More would be faster, but leave more in doubt after a crash.
const DISMISS_CHUNK: u64 = 200;

impl Run {
    /// The step of a running replay: first whatever is in doubt, and then new items as far as the stage allows.
    pub(super) fn next_send(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> Step {
        self.view.reason = None;
        let in_doubt = self.positions(|item| item.receipt.is_none());
        if !in_doubt.is_empty() {
            return Step::Send { positions: in_doubt, resent: true };
        }
        let remaining = self.view.current_queue_end() - self.next;
        if remaining == 0 && self.in_flight.is_empty() {
            self.finish_queue(config, now);
            return Step::Stop;
        }
        let count = match self.view.request.action {
            _ if remaining == 0 => 0,
            Action::Dismiss => remaining.min(DISMISS_CHUNK),
            Action::Replay => self.allowance(waiting, config, now),
        };
        if count == 0 {
            return Step::Wait;
        }
        let positions: Vec<u64> = (self.next..self.next + count).collect();
        self.next += count;
        for position in &positions {
            self.in_flight.insert(*position, InFlight { sent_at: now, receipt: None, cause: None });
        }
        Step::Send { positions, resent: false }
    }

    /// Completes the run after its last queue. After any other, it goes on to the next, unless the last stage failed.
    fn finish_queue(&mut self, config: &ReplayConfig, now: Time) {
        if self.next == self.view.planned() {
            return self.enter(RunState::Completed, None, None, now);
        }
        if !self.current_stage.has_halted_run
            && let Some(stage) = self.view.stages.last()
            && let StageVerdict::Halt(reason) = self.current_stage.judge(stage, true, config)
        {
            return self.halt(reason, now);
        }
        self.view.move_to_queue_at(self.next);
        if self.view.request.action == Action::Replay {
            // Other workers serve the next queue, so the successes so far prove nothing about it.
            self.begin_stage(None, config);
        }
    }

    /// Halts the run because of the outcomes of its current stage.
    fn halt(&mut self, reason: String, now: Time) {
        self.current_stage.has_halted_run = true;
        self.enter(RunState::Halted, None, Some(reason), now);
    }

    /// How many items may be sent now. It begins the next stage, or halts the run, where the outcomes call for that.
    fn allowance(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> u64 {
        let Some(stage) = self.view.stages.last().cloned() else {
            self.begin_stage(None, config);
            return 0;
        };
        if self.current_stage.has_halted_run {
            // A person resumed the run. After failures it starts over with a sample.
            // If outcomes were only unknown, that person has vouched for them.
            let passed = if stage.failed == 0 { Some(&stage) } else { None };
            self.begin_stage(passed, config);
            return 0;
        }
        let is_over = self.next == stage.end() && self.in_flight.range(stage.first..).next().is_none();
        match self.current_stage.judge(&stage, is_over, config) {
            StageVerdict::Passed => self.begin_stage(Some(&stage), config),
            StageVerdict::Halt(reason) => self.halt(reason, now),
            StageVerdict::Undecided => {
                if self.next < stage.end() && self.target_has_room(waiting, config, now) {
                    return self.current_stage.take(stage.end() - self.next, stage.rate, now);
                }
            }
        }
        0
    }

    /// Holds the run while too many messages wait in a target queue, and halts it if that lasts.
    fn target_has_room(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> bool {
        let limit = config.max_waiting;
        let Some(waiting) = waiting.filter(|waiting| *waiting > limit) else {
            self.backed_up_since = None;
            return true;
        };
        let reason = Some(format!("the target queue has backed up: {waiting} wait, and the limit is {limit}"));
        let since = *self.backed_up_since.get_or_insert(now);
        if now - since >= LONGEST_BACKLOG {
            self.enter(RunState::Halted, None, reason, now);
        } else {
            self.view.reason = reason;
        }
        false
    }

    /// Begins the stage that follows `passed`, or a sample if there is none.
    fn begin_stage(&mut self, passed: Option<&Stage>, config: &ReplayConfig) {
        let stage = Stage::after(passed, self.next, self.view.current_queue_end() - self.next, config);
        // A stage that sent nothing is not worth showing.
        self.view.stages.pop_if(|previous| previous.sent == 0);
        self.view.stages.push(stage);
        self.current_stage = CurrentStage::default();
    }
}
