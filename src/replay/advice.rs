//! Tells an operator what a replay's state means and what to do next. The page and the command line share these words.

use super::{Action, RunState, RunView};
use crate::model::spelling::counted;

impl RunView {
    /// Whole sentences on where the run stands. There are none while it runs.
    pub fn advice(&self) -> Vec<String> {
        let on_state = match self.state {
            RunState::Planning => "Nothing moves while the plan is made.",
            RunState::Planned => "Nothing moves until someone approves it.",
            RunState::Paused => "Nothing more is sent until it is resumed.",
            RunState::Halted => "What was not sent is still in the queue. Resume once the problem is fixed.",
            RunState::Cancelled => "What was not sent is still in the queue.",
            RunState::Completed => return [self.on_successes(), self.on_problems()].concat(),
            RunState::Running | RunState::Refused => return Vec::new(),
        };
        [vec![on_state.into()], self.on_problems()].concat()
    }

    fn on_successes(&self) -> Vec<String> {
        let successes = self.successes();
        if successes == 0 {
            return Vec::new();
        }
        let letters = counted(successes, "dead letter");
        let is_inferred = self.plan.as_ref().is_some_and(|plan| plan.inferred);
        vec![match self.request.action {
            Action::Dismiss => format!("dlqd dismissed {letters}."),
            Action::Replay if is_inferred => format!("{letters} went back to work and did not die again."),
            Action::Replay => format!("{letters} ran again and succeeded."),
        }]
    }

    /// One or two sentences for each way in which dead letters did not end well.
    fn on_problems(&self) -> Vec<String> {
        let progress = &self.progress;
        let letters = |count: u64| counted(count, "dead letter");
        let mut sentences = Vec::new();
        if progress.failed > 0 {
            let failed = letters(progress.failed);
            sentences.push(format!("{failed} failed again. Fix the cause first, and then plan another replay."));
        }
        if let Some(commonest) = progress.died_of.values().max_by_key(|cause| cause.count) {
            sentences.push(format!("{} died of: {}.", counted(commonest.count, "replay"), commonest.title));
        }
        if progress.left_in_queue > 0 {
            let left = letters(progress.left_in_queue);
            sentences.push(format!("dlqd had to leave {left} in the queue. The list of skipped ones says why."));
        }
        if progress.unknown > 0 {
            let unknown = letters(progress.unknown);
            sentences.push(format!("dlqd sent {unknown} and could not see the outcome. Check in your application."));
        }
        if progress.unconfirmed > 0 {
            let unconfirmed = letters(progress.unconfirmed);
            sentences.push(format!("For {unconfirmed}, the broker did not confirm the action. Check on the broker."));
        }
        let gone = progress.skipped_total() - progress.left_in_queue;
        if gone > 0 {
            sentences.push(format!("{} had already left the queue in some other way.", letters(gone)));
        }
        if let Some(plan) = self.plan.as_ref().filter(|plan| !plan.left_out.is_empty()) {
            sentences
                .push(format!("The plan leaves out {}, and says why.", counted(plan.left_out.len() as u64, "queue")));
        }
        sentences
    }
}
