//! Decides which receivers are notified of an alert and when, and queues those notifications.
//!
//! It reads no clock and sends nothing. Its changes go into the ledger's `Writes`, so a notification is committed
//! together with the alert that caused it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::receiver_queue::ReceiverQueue;
use super::{AlertData, DeliveryFailure, Message, Notification, ReceiverHealth, ReceiverKind, Routing, Silence};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Alert, AlertState, Name, Span, Time};
use crate::throttle::Change;

/// How often an alert is sent to Alertmanager again. Alertmanager does not store alerts, and expects its clients
/// to repeat them. Prometheus uses the same interval by default.
const ALERTMANAGER_REPEAT: Span = Span::from_mins(1);
/// How long a resolved alert is still repeated to Alertmanager, in case it missed the resolution.
const REPEAT_RESOLVED_FOR: Span = Span::from_mins(5);

/// A firing alert, or a resolved one that is still repeated to Alertmanager.
#[derive(Serialize, Deserialize)]
struct TrackedAlert {
    alert: Alert,
    /// When each receiver was last notified of it.
    #[serde(rename = "told")]
    last_notified: BTreeMap<Name, Time>,
}

#[derive(Default)]
pub struct Outbox {
    routing: Routing,
    /// By the alert's key.
    alerts: BTreeMap<String, TrackedAlert>,
    /// By the silence's id.
    silences: BTreeMap<String, Silence>,
    /// By the receiver's name.
    queues: BTreeMap<Name, ReceiverQueue>,
    last_number: u64,
}

impl Outbox {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let mut outbox = Self::default();
        for tracked in ledger.records::<TrackedAlert>(Record::Alert)? {
            outbox.alerts.insert(tracked.alert.key(), tracked);
        }
        for silence in ledger.records::<Silence>(Record::Silence)? {
            outbox.silences.insert(silence.id.clone(), silence);
        }
        let mut notifications: Vec<Notification> = ledger.records(Record::Notification)?;
        notifications.sort_by_key(|notification| notification.number);
        for notification in notifications {
            outbox.last_number = notification.number;
            outbox.queues.entry(notification.receiver.clone()).or_default().notifications.push_back(notification);
        }
        Ok(outbox)
    }

    /// Applies a new config. The queue of a receiver that has left the config is kept, in case it comes back.
    pub fn reconfigure(&mut self, routing: Routing) {
        self.routing = routing;
    }

    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// The number of the newest notification. It rises whenever one is added.
    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub fn firing(&self) -> impl Iterator<Item = &Alert> {
        self.alerts.values().map(|tracked| &tracked.alert).filter(|alert| alert.state != AlertState::Resolved)
    }

    /// Queues the notifications for an alert that has fired, been updated or resolved.
    pub fn on_alert(&mut self, alert: Alert, now: Time, writes: &mut Writes) {
        let key = alert.key();
        let last_notified = match self.alerts.remove(&key) {
            Some(previous) if alert.state != AlertState::Firing => previous.last_notified,
            _ => BTreeMap::new(),
        };
        let mut tracked = TrackedAlert { alert, last_notified };
        // A receiver that knows of an alert is always notified of its end, even during a silence.
        if tracked.alert.state == AlertState::Resolved || !self.is_silenced(&tracked.alert, now) {
            for (receiver, last) in &mut tracked.last_notified {
                self.notify(receiver, &tracked.alert, false, writes);
                *last = now;
            }
        }
        self.notify_due_receivers(&mut tracked, now, writes);
        writes.put(Record::Alert, &key, &tracked);
        self.alerts.insert(key, tracked);
    }

    /// Queues a notification for each throttle webhook that wants this change.
    pub fn on_throttle(&mut self, change: &Change, writes: &mut Writes) {
        let lease = &change.lease;
        let receivers: Vec<Name> = (self.routing.receivers.iter())
            .filter(|(_, receiver)| {
                receiver.kind == ReceiverKind::ThrottleWebhook && receiver.queue.admits(&lease.queue)
            })
            .filter(|(_, receiver)| lease.job_type.as_ref().is_none_or(|job_type| receiver.job_type.admits(job_type)))
            .map(|(name, _)| name.clone())
            .collect();
        let subject = format!("throttle {:?}", (&lease.source, &lease.queue, &lease.job_type, &lease.version));
        for receiver in receivers {
            self.enqueue(&receiver, subject.clone(), Message::Throttle(change.clone()), writes);
        }
    }

    /// Ends expired silences, and queues reminders and the alerts that a silence held back. Call it regularly.
    /// `current` holds the firing alerts with their latest evidence.
    pub fn poll(&mut self, current: Vec<Alert>, now: Time, writes: &mut Writes) {
        for (id, _) in self.silences.extract_if(.., |_, silence| silence.until <= now) {
            writes.delete(Record::Silence, id);
        }
        for alert in current {
            if let Some(tracked) = self.alerts.get_mut(&alert.key()) {
                tracked.alert.summary = alert.summary;
                tracked.alert.evidence = alert.evidence;
            }
        }
        for (key, mut tracked) in std::mem::take(&mut self.alerts) {
            if tracked.alert.state == AlertState::Resolved && now - tracked.alert.at > REPEAT_RESOLVED_FOR {
                writes.delete(Record::Alert, key);
                continue;
            }
            if self.notify_due_receivers(&mut tracked, now, writes) {
                writes.put(Record::Alert, &key, &tracked);
            }
            self.alerts.insert(key, tracked);
        }
    }

    pub fn silences(&self) -> impl Iterator<Item = &Silence> {
        self.silences.values()
    }

    pub fn is_silenced(&self, alert: &Alert, now: Time) -> bool {
        self.silences().any(|silence| silence.until > now && silence.matcher.matches(alert))
    }

    pub fn silence(&mut self, silence: Silence, writes: &mut Writes) {
        writes.put(Record::Silence, &silence.id, &silence);
        self.silences.insert(silence.id.clone(), silence);
    }

    /// Ends a silence early, and returns it if it existed.
    pub fn unsilence(&mut self, id: &str, writes: &mut Writes) -> Option<Silence> {
        let silence = self.silences.remove(id)?;
        writes.delete(Record::Silence, id);
        Some(silence)
    }

    /// The next notifications to send to a receiver. They stay in its queue until `settle` is called.
    pub fn waiting(&self, receiver: &str, limit: usize) -> Vec<Notification> {
        let Some(queue) = self.queues.get(receiver) else { return Vec::new() };
        queue.notifications.iter().take(limit).cloned().collect()
    }

    /// Records an attempt to deliver `sent`. `failure` is `None` if the receiver accepted them.
    pub fn settle(
        &mut self,
        receiver: &Name,
        sent: &[Notification],
        failure: Option<&DeliveryFailure>,
        writes: &mut Writes,
    ) {
        self.queues.entry(receiver.clone()).or_default().record_attempt(sent, failure, writes);
    }

    /// The health of each receiver in the config.
    pub fn health(&self) -> Vec<ReceiverHealth> {
        let health = |name: &Name| {
            let health = self.queues.get(name).map(ReceiverQueue::health).unwrap_or_default();
            ReceiverHealth { name: name.clone(), ..health }
        };
        self.routing.receivers.keys().map(health).collect()
    }

    /// Notifies the receivers that do not know of the alert yet, or are due for a reminder. Returns whether there
    /// was any.
    fn notify_due_receivers(&mut self, tracked: &mut TrackedAlert, now: Time, writes: &mut Writes) -> bool {
        let is_resolved = tracked.alert.state == AlertState::Resolved;
        let is_active = !is_resolved && !self.is_silenced(&tracked.alert, now);
        let remind_every = self.routing.config.remind_every;
        let mut due = Vec::new();
        for (name, receiver) in &self.routing.receivers {
            let is_due = match (tracked.last_notified.get(name), receiver.kind) {
                (None, _) => is_active && receiver.wants(&tracked.alert),
                // A time in the future means that the clock was set back.
                (Some(&last), ReceiverKind::Alertmanager) => now - last >= ALERTMANAGER_REPEAT || last > now,
                (Some(_), ReceiverKind::Pagerduty) => false,
                (Some(&last), _) => is_active && remind_every > Span::ZERO && now - last >= remind_every,
            };
            if is_due {
                due.push(name.clone());
            }
        }
        // An updated alert is sent as firing, because these receivers are not being told of a change.
        let state = if is_resolved { AlertState::Resolved } else { AlertState::Firing };
        for receiver in &due {
            let is_reminder = tracked.last_notified.contains_key(receiver);
            tracked.last_notified.insert(receiver.clone(), now);
            self.notify(receiver, &Alert { state, ..tracked.alert.clone() }, is_reminder, writes);
        }
        !due.is_empty()
    }

    fn notify(&mut self, receiver: &Name, alert: &Alert, reminder: bool, writes: &mut Writes) {
        let info = alert.queue.as_ref().map(|queue| self.routing.queue_info(queue)).unwrap_or_default();
        let data = AlertData { alert: alert.clone(), reminder, owner: info.owner, runbook: info.runbook, admit: None };
        self.enqueue(receiver, alert.key(), Message::Alert(Box::new(data)), writes);
    }

    fn enqueue(&mut self, receiver: &Name, subject: String, message: Message, writes: &mut Writes) {
        let number = self.last_number + 1;
        let notification = Notification { number, ..Notification::new(receiver.clone(), subject, message) };
        let was_added = self.queues.entry(receiver.clone()).or_default().push(notification, writes);
        if was_added {
            self.last_number = number;
        }
    }
}
