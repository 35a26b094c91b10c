//! The engine's side of delivery: silences, notices, and the notifications that the notifiers take and settle.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Engine;
use crate::alerts::{Audience, DeliveryFailure, Matcher, Message, Notice, Notification, ReceiverKind, Silence};
use crate::ledger::History;
use crate::model::{AlertState, Name, QueuePatterns, Span, Time, printable};

/// The record of a silence that someone ended before its time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EndedSilence {
    #[serde(flatten)]
    pub silence: Silence,
    pub ended_at: Time,
    pub ended_by: String,
}

impl Engine {
    /// Keeps the matching alerts from being sent for a time. The matcher's queues must already be masked.
    pub fn silence(
        &mut self,
        mut matcher: Matcher,
        limited_to: QueuePatterns,
        duration: Span,
        by: String,
        reason: String,
    ) -> Silence {
        // Whoever silences one problem does not mean a worse form of it.
        if matcher.names_a_problem() && matcher.max_severity.is_none() {
            let matching = self.outbox.firing().filter(|alert| matcher.matches(alert) && alert.is_within(&limited_to));
            matcher.max_severity = matching.map(|alert| alert.severity).max();
        }
        let silence = Silence {
            id: format!("{:08x}", fastrand::u32(..)),
            matcher,
            limited_to,
            since: Some(self.now),
            until: self.now + duration,
            by: printable(&by).into(),
            reason: printable(&reason).into(),
        };
        self.outbox.silence(silence.clone(), &mut self.ledger.writes);
        silence
    }

    /// Ends a silence early, and records who did so. Returns `None` if there is no such silence.
    pub fn unsilence(&mut self, id: &str, by: &str) -> Option<Silence> {
        let silence = self.outbox.unsilence(id, &mut self.ledger.writes)?;
        let ended = EndedSilence { silence: silence.clone(), ended_at: self.now, ended_by: printable(by).into() };
        self.ledger.writes.history(History::EndedSilence, id, self.now, &ended);
        Some(silence)
    }

    /// Queues a message that is not an alert. Silences do not apply to it.
    pub fn send_notice(&mut self, notice: Notice, audience: Audience) {
        self.outbox.on_notice(&notice, &audience, &mut self.ledger.writes);
    }

    /// Records the result of an attempt to deliver notifications to a receiver.
    pub fn record_delivery(&mut self, receiver: &Name, sent: &[Notification], failure: Option<&DeliveryFailure>) {
        self.outbox.settle(receiver, sent, failure, &mut self.ledger.writes);
    }

    /// The next notifications for a receiver, ready to send.
    pub fn waiting_notifications(&self, receiver: &str, limit: usize) -> Vec<Notification> {
        let mut notifications = self.outbox.waiting(receiver, limit);
        let leases = if notifications.is_empty() { Vec::new() } else { self.throttles.leases(self.now) };
        let is_producer =
            self.config.receivers.get(receiver).is_some_and(|it| it.kind == ReceiverKind::ThrottleWebhook);
        for Notification { message, .. } in &mut notifications {
            // An alert tells of the throttle that is in force now, which may be newer than the alert.
            for data in message.alerts_mut().iter_mut().filter(|data| data.alert.state != AlertState::Resolved) {
                let alert = &data.alert;
                let queue = alert.origin.as_ref().or(alert.queue.as_ref());
                let lease = leases.iter().find(|it| Some(&it.queue) == queue && it.job_type == alert.job_type);
                data.admit = lease.map(|lease| lease.admit);
            }
            if is_producer && let Message::Throttle(change) = message {
                self.unmask_lease(&mut change.lease);
            }
        }
        notifications
    }
}
