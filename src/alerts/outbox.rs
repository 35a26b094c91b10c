//! What each receiver has been told and has yet to be told. It reads no clock and sends nothing.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AlertData, Failure, ReceiverKind, Routing, Silence};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Alert, AlertState, Name, Span, Time};
use crate::throttle::{Change, Transition};

/// Some weeks of a dead receiver under constant incidents.
const MAX_WAITING: usize = 10_000;
/// Alertmanager keeps no state of its own, and expects its clients to repeat themselves.
const ALERTMANAGER_REFRESH: Span = Span::from_mins(1);
const ALERTMANAGER_RESOLVED_FOR: Span = Span::from_mins(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    /// Orders the notifications.
    pub number: u64,
    /// Unique, and the same on each attempt.
    pub id: String,
    pub receiver: Name,
    /// Notices about one subject are delivered in order.
    pub subject: String,
    pub message: Message,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Alert(Box<AlertData>),
    Throttle(Change),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ReceiverHealth {
    pub name: Name,
    pub waiting: usize,
    /// Since dlqd started, like the two counts below.
    pub delivered: u64,
    /// Attempts that will be made again.
    pub retried: u64,
    /// Notices that were given up.
    pub refused: u64,
    /// Why the last attempt failed, if it did.
    pub error: Option<String>,
}

/// A firing alert, or a resolved one that Alertmanager is still being told of.
#[derive(Serialize, Deserialize)]
struct Tracked {
    alert: Alert,
    /// When each receiver was last told.
    told: BTreeMap<Name, Time>,
}

#[derive(Default)]
struct ReceiverQueue {
    notifications: VecDeque<Notification>,
    health: ReceiverHealth,
}

#[derive(Default)]
pub struct Outbox {
    routing: Routing,
    alerts: BTreeMap<String, Tracked>,
    silences: BTreeMap<String, Silence>,
    trays: BTreeMap<Name, ReceiverQueue>,
    last_number: u64,
}

impl Outbox {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let mut outbox = Self::default();
        outbox.alerts.extend(ledger.records(Record::Alert)?.into_iter().map(|it: Tracked| (it.alert.key(), it)));
        outbox.silences.extend(ledger.records(Record::Silence)?.into_iter().map(|it: Silence| (it.id.clone(), it)));
        let mut notifications: Vec<Notification> = ledger.records(Record::Notification)?;
        notifications.sort_by_key(|notification| notification.number);
        for notification in notifications {
            outbox.last_number = notification.number;
            outbox.trays.entry(notification.receiver.clone()).or_default().notifications.push_back(notification);
        }
        Ok(outbox)
    }

    /// What waits for a receiver that left the config stays, in case it comes back.
    pub fn reconfigure(&mut self, routing: Routing) {
        self.routing = routing;
    }

    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// Rises whenever a notification is added.
    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub fn firing(&self) -> impl Iterator<Item = &Alert> {
        self.alerts.values().map(|tracked| &tracked.alert).filter(|alert| alert.state != AlertState::Resolved)
    }

    pub fn on_alert(&mut self, alert: Alert, now: Time, writes: &mut Writes) {
        let key = alert.key();
        let before = self.alerts.remove(&key).filter(|_| alert.state != AlertState::Firing);
        let mut tracked = Tracked { alert, told: before.map(|before| before.told).unwrap_or_default() };
        // Whoever heard of an alert hears of its end, silenced or not.
        if tracked.alert.state == AlertState::Resolved || !self.is_silenced(&tracked.alert, now) {
            for (receiver, last) in &mut tracked.told {
                self.tell(receiver, &tracked.alert, false, writes);
                *last = now;
            }
        }
        self.follow_up(&mut tracked, now, writes);
        writes.put(Record::Alert, &key, &tracked);
        self.alerts.insert(key, tracked);
    }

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

    /// Sends reminders and what a silence held back. `current` has the firing alerts' latest evidence.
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
            if tracked.alert.state == AlertState::Resolved && now - tracked.alert.at > ALERTMANAGER_RESOLVED_FOR {
                writes.delete(Record::Alert, key);
                continue;
            }
            if self.follow_up(&mut tracked, now, writes) {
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

    pub fn unsilence(&mut self, id: &str, writes: &mut Writes) -> Option<Silence> {
        self.silences.remove(id).inspect(|_| writes.delete(Record::Silence, id))
    }

    pub fn waiting(&self, receiver: &str, limit: usize) -> Vec<Notification> {
        self.trays.get(receiver).into_iter().flat_map(|tray| &tray.notifications).take(limit).cloned().collect()
    }

    /// Records an attempt to deliver `sent`.
    pub fn settle(&mut self, receiver: &Name, sent: &[Notification], failure: Option<&Failure>, writes: &mut Writes) {
        let ReceiverQueue { notifications, health } = self.trays.entry(receiver.clone()).or_default();
        health.error = failure.map(Failure::to_string);
        if let Some(Failure::Retry { .. }) = failure {
            health.retried += 1;
            // Other subjects go first next time, so a notification that the receiver chokes on holds up no other.
            if let [only] = sent {
                notifications.make_contiguous().sort_by_key(|notification| notification.subject == only.subject);
            }
            return;
        }
        *(if failure.is_some() { &mut health.refused } else { &mut health.delivered }) += sent.len() as u64;
        notifications.retain(|notification| sent.iter().all(|done| done.number != notification.number));
        sent.iter().for_each(|notification| writes.delete(Record::Notification, notification.number));
    }

    pub fn health(&self) -> Vec<ReceiverHealth> {
        let health = |name: &Name| match self.trays.get(name) {
            Some(tray) => {
                ReceiverHealth { name: name.clone(), waiting: tray.notifications.len(), ..tray.health.clone() }
            }
            None => ReceiverHealth { name: name.clone(), ..ReceiverHealth::default() },
        };
        self.routing.receivers.keys().map(health).collect()
    }

    /// Tells the receivers that have yet to hear of the alert, or are due to hear again. True if there was one.
    fn follow_up(&mut self, tracked: &mut Tracked, now: Time, writes: &mut Writes) -> bool {
        let audible = tracked.alert.state != AlertState::Resolved && !self.is_silenced(&tracked.alert, now);
        let remind_every = self.routing.config.remind_every;
        // A time ahead of now means that the clock was set back.
        let passed = |last: Time, interval: Span| now - last >= interval || last > now;
        let due: Vec<Name> = (self.routing.receivers.iter())
            .filter(|(name, receiver)| match (tracked.told.get(*name), receiver.kind) {
                (None, _) => audible && receiver.wants(&tracked.alert),
                (Some(last), ReceiverKind::Alertmanager) => passed(*last, ALERTMANAGER_REFRESH),
                (Some(_), ReceiverKind::Pagerduty) => false,
                (Some(last), _) => audible && remind_every > Span::ZERO && now - *last >= remind_every,
            })
            .map(|(name, _)| name.clone())
            .collect();
        for receiver in &due {
            let reminder = tracked.told.insert(receiver.clone(), now).is_some();
            let state =
                if tracked.alert.state == AlertState::Resolved { AlertState::Resolved } else { AlertState::Firing };
            self.tell(receiver, &Alert { state, ..tracked.alert.clone() }, reminder, writes);
        }
        !due.is_empty()
    }

    fn tell(&mut self, receiver: &Name, alert: &Alert, reminder: bool, writes: &mut Writes) {
        let info = alert.queue.as_ref().map(|queue| self.routing.queue_info(queue)).unwrap_or_default();
        let data = AlertData { alert: alert.clone(), reminder, owner: info.owner, runbook: info.runbook, admit: None };
        self.enqueue(receiver, alert.key(), Message::Alert(Box::new(data)), writes);
    }

    fn enqueue(&mut self, receiver: &Name, subject: String, message: Message, writes: &mut Writes) {
        let tray = self.trays.entry(receiver.clone()).or_default();
        let last = tray.notifications.iter().rposition(|notification| notification.subject == subject);
        let mut dropped = None;
        match (last.map(|index| (index, &tray.notifications[index].message)), &message) {
            (Some(_), Message::Alert(new)) if new.reminder => return,
            (Some((index, old)), _) if old.is_outdated_by_next() => dropped = tray.notifications.remove(index),
            _ if tray.notifications.len() >= MAX_WAITING => {
                tracing::error!("{MAX_WAITING} notifications wait for the receiver {receiver}: the oldest is given up");
                tray.health.refused += 1;
                dropped = tray.notifications.pop_front();
            }
            _ => {}
        }
        dropped.inspect(|notification| writes.delete(Record::Notification, notification.number));
        self.last_number += 1;
        let notification =
            Notification { number: self.last_number, ..Notification::new(receiver.clone(), subject, message) };
        writes.put(Record::Notification, notification.number, &notification);
        tray.notifications.push_back(notification);
    }
}

impl Notification {
    pub fn new(receiver: Name, subject: String, message: Message) -> Self {
        Self { number: 0, id: format!("msg_{:032x}", fastrand::u128(..)), receiver, subject, message }
    }
}

impl Message {
    /// Only a beginning and an end must each be delivered. What lies between may be overtaken.
    fn is_outdated_by_next(&self) -> bool {
        match self {
            Self::Alert(data) => data.reminder || data.alert.state == AlertState::Updated,
            Self::Throttle(change) => matches!(change.transition, Transition::Changed | Transition::Renewed),
        }
    }
}
