//! The notifications that wait for one receiver. Every change to the queue is also written to the ledger.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{DeliveryFailure, Message, Notification};
use crate::ledger::{Record, Writes};
use crate::model::Name;

/// The most notifications that wait for one receiver. More survive a longer outage, but take memory. The value is
/// an estimate of some weeks of constant incidents.
const MAX_WAITING: usize = 10_000;

/// How delivery to a receiver is going.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ReceiverHealth {
    pub name: Name,
    pub waiting: usize,
    /// The notifications that it has accepted since dlqd started.
    pub delivered: u64,
    /// The attempts since dlqd started that failed and will be made again.
    pub retried: u64,
    /// The notifications that were given up since dlqd started.
    pub refused: u64,
    /// Why the last attempt failed, if it did.
    pub error: Option<String>,
}

#[derive(Default)]
pub(super) struct ReceiverQueue {
    /// In the order in which to send them.
    pub notifications: VecDeque<Notification>,
    health: ReceiverHealth,
}

impl ReceiverQueue {
    /// Adds a notification, in place of a waiting update or reminder about the same subject. Returns false if it
    /// is a reminder that is not needed, because something about that subject is still waiting.
    pub fn push(&mut self, notification: Notification, writes: &mut Writes) -> bool {
        let previous = self.notifications.iter().rposition(|waiting| waiting.subject == notification.subject);
        if previous.is_some() && notification.message.is_reminder() {
            return false;
        }
        if let Some(index) = previous
            && self.notifications[index].message.is_replaceable()
        {
            self.remove(index, writes);
        } else if self.notifications.len() >= MAX_WAITING {
            let receiver = &notification.receiver;
            tracing::error!("{MAX_WAITING} notifications wait for the receiver {receiver}: the oldest is given up");
            self.health.refused += 1;
            self.remove(0, writes);
        }
        writes.put(Record::Notification, notification.number, &notification);
        self.notifications.push_back(notification);
        true
    }

    /// The next notifications that can share one call. A notice always has a call of its own.
    pub fn next_batch(&self, limit: usize) -> Vec<Notification> {
        let is_notice = |waiting: &Notification| matches!(waiting.message, Message::Notice(_));
        let before_notice = self.notifications.iter().take(limit).take_while(|waiting| !is_notice(waiting)).count();
        self.notifications.iter().take(before_notice.max(1)).cloned().collect()
    }

    /// Records an attempt to deliver `sent`. They stay in the queue only if the failure is worth a retry.
    pub fn record_attempt(&mut self, sent: &[Notification], failure: Option<&DeliveryFailure>, writes: &mut Writes) {
        self.health.error = failure.map(DeliveryFailure::to_string);
        match failure {
            None => self.health.delivered += sent.len() as u64,
            Some(DeliveryFailure::Refused(_) | DeliveryFailure::Gone) => self.health.refused += sent.len() as u64,
            Some(DeliveryFailure::Retry { .. }) => {
                self.health.retried += 1;
                // Other subjects go first next time, so that one notification that always fails blocks no other.
                if let [failed] = sent {
                    self.notifications.make_contiguous().sort_by_key(|waiting| waiting.subject == failed.subject);
                }
                return;
            }
        }
        self.notifications.retain(|waiting| sent.iter().all(|done| done.number != waiting.number));
        for notification in sent {
            writes.delete(Record::Notification, notification.number);
        }
    }

    pub fn health(&self) -> ReceiverHealth {
        ReceiverHealth { waiting: self.notifications.len(), ..self.health.clone() }
    }

    fn remove(&mut self, index: usize, writes: &mut Writes) {
        if let Some(removed) = self.notifications.remove(index) {
            writes.delete(Record::Notification, removed.number);
        }
    }
}
