//! The audit trail: the record of who did what, and when.

use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use super::Engine;
use crate::ledger::History;
use crate::model::spelling::counted;
use crate::model::{QueuePatterns, Time, printable};
use crate::replay::{Action, Command, RunView};

/// One action of a person, a token or a replay policy.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TrailEntry {
    pub at: Time,
    pub by: String,
    pub action: TrailAction,
    /// The id of the replay, silence, cause, dead letter or incident. For a throttle it is the queue.
    pub subject: String,
    /// What was done, in a sentence.
    pub text: String,
    /// The queues that it concerns. The entry is shown to those who may read all of them.
    pub queues: QueuePatterns,
}

/// The kinds of action in the audit trail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrailAction {
    /// A replay was planned, approved, paused, resumed or cancelled.
    Replay,
    /// The same for a dismissal.
    Dismiss,
    /// A silence was added or ended.
    Silence,
    /// A throttle was set or lifted.
    Throttle,
    /// A cause was marked as resolved.
    Resolve,
    ViewPayload,
    /// An incident was acknowledged, or was given a note.
    Incident,
    /// The digest was sent before its usual time.
    Digest,
}

impl TrailAction {
    /// Each action with its name in the API and its label on the page.
    pub const ALL: [(Self, &str, &str); 8] = [
        (Self::Replay, "replay", "Replays"),
        (Self::Dismiss, "dismiss", "Dismissals"),
        (Self::Silence, "silence", "Silences"),
        (Self::Throttle, "throttle", "Throttles"),
        (Self::Resolve, "resolve", "Resolved causes"),
        (Self::ViewPayload, "view_payload", "Payloads"),
        (Self::Incident, "incident", "Incidents"),
        (Self::Digest, "digest", "Digests"),
    ];
}

impl Engine {
    /// Adds an entry to the audit trail. It is committed together with the action itself.
    pub fn record_action(&mut self, by: &str, action: TrailAction, subject: &str, text: &str, queues: QueuePatterns) {
        info!("{by:?}: {text:?}");
        let entry = TrailEntry {
            at: self.now,
            by: printable(by).into(),
            action,
            subject: subject.into(),
            text: printable(text).into(),
            queues,
        };
        self.ledger.writes.history(History::Action, subject, self.now, &entry);
    }

    /// Records a command on a replay or a dismissal. With no command, it records the request for the plan.
    pub(super) fn record_replay_action(&mut self, run: &RunView, command: Option<Command>, by: &str) {
        let (action, noun) = match run.request.action {
            Action::Replay => (TrailAction::Replay, "replay"),
            Action::Dismiss => (TrailAction::Dismiss, "dismissal"),
        };
        let verb = match command {
            None => "Planned",
            Some(Command::Approve) => "Approved",
            Some(Command::Pause) => "Paused",
            Some(Command::Resume) => "Resumed",
            Some(Command::Cancel) => "Cancelled",
        };
        let letters = run.plan.as_ref().map_or("dead letters".into(), |plan| counted(plan.count, "dead letter"));
        let target = run.request.target.as_ref().map(|target| format!(" to {target}")).unwrap_or_default();
        let text = format!("{verb} the {noun} {} of {letters} from {}{target}.", run.id, run.place());
        self.record_action(by, action, &run.id, &text, run.named_queues());
    }
}
