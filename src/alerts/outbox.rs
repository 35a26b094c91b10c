//! Decides which receivers are notified of an alert and when, and queues those notifications.
//!
//! It reads no clock and sends nothing. Its changes go into the ledger's `Writes`, so a notification is committed
//! together with the alert that caused it.

use std::collections::{BTreeMap, BTreeSet};

use super::receiver_queue::ReceiverQueue;
use super::receivers::alertmanager_labels;
use super::threads::IncidentThreads;
use super::tracked_alert::{KeyedAlert, TrackedAlert};
use super::{
    AlertData, Audience, DeliveryFailure, IncidentChange, Message, Notice, Notification, ReceiverHealth, ReceiverKind,
    Routing, Silence,
};
use crate::incidents::Incidents;
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Alert, AlertState, Name, Span, Time};
use crate::throttle::Change;

/// How often an alert is sent to Alertmanager again. Alertmanager does not store alerts, and expects its clients
/// to repeat them. Prometheus uses the same interval by default.
const ALERTMANAGER_REPEAT: Span = Span::from_mins(1);
/// How long a resolved alert is still repeated to Alertmanager, in case it missed the resolution.
const REPEAT_RESOLVED_FOR: Span = Span::from_mins(5);

/// Whether receivers may be reminded of an alert.
#[derive(Clone, Copy, PartialEq)]
enum Reminders {
    On,
    Off,
}

#[derive(Default)]
pub struct Outbox {
    routing: Routing,
    /// By the alert's key.
    alerts: BTreeMap<String, TrackedAlert>,
    threads: IncidentThreads,
    /// By the silence's id.
    silences: BTreeMap<String, Silence>,
    /// By the receiver's name.
    queues: BTreeMap<Name, ReceiverQueue>,
    last_number: u64,
}

impl Outbox {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let mut outbox = Self { threads: IncidentThreads::load(ledger)?, ..Self::default() };
        for tracked in ledger.records::<TrackedAlert>(Record::Alert)? {
            outbox.alerts.insert(tracked.latest.alert.key(), tracked);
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
        self.alerts.values().map(|tracked| &tracked.latest.alert).filter(|alert| alert.state != AlertState::Resolved)
    }

    /// Takes in an alert that has fired, been updated or resolved. Call `notify_of_incidents` after the last one.
    pub fn on_alert(&mut self, alert: Alert, incident_key: String, now: Time, writes: &mut Writes) {
        let key = alert.key();
        let latest = KeyedAlert { alert, incident_key: Some(incident_key) };
        let mut tracked = match self.alerts.remove(&key) {
            Some(previous) if latest.alert.state != AlertState::Firing => previous.changed_to(latest),
            _ => TrackedAlert::new(latest),
        };
        self.notify_receivers(&mut tracked, Reminders::Off, now, writes);
        writes.put(Record::Alert, &key, &tracked);
        self.alerts.insert(key, tracked);
    }

    /// Tells Slack and PagerDuty what has changed in each incident. Several changes become one notification.
    pub fn notify_of_incidents(&mut self, now: Time, writes: &mut Writes) {
        let is_silenced = |alert: &Alert| self.silences.values().any(|silence| silence.covers(alert, now));
        for (receiver, data) in self.threads.take_news(self.alerts.values(), &self.routing, is_silenced, now, writes) {
            // A later incident may have the same key, and must not overtake the end of this one.
            self.enqueue(&receiver, data.key.clone(), Message::Incident(Box::new(data)), writes);
        }
    }

    /// Tells the receivers that follow an incident who has acknowledged it.
    pub fn on_acknowledged(&mut self, incident: &Name, by: &str, now: Time, writes: &mut Writes) {
        self.threads.on_acknowledged(incident, by);
        self.notify_of_incidents(now, writes);
    }

    /// Gives an alert that fired before dlqd had incidents its incident. Receivers go on knowing it by its old key.
    pub fn on_adopted(&mut self, alert: Alert, writes: &mut Writes) {
        if let Some(tracked) = self.alerts.get_mut(&alert.key()) {
            tracked.latest.alert = alert;
            writes.put(Record::Alert, tracked.latest.alert.key(), tracked);
        }
    }

    /// Moves the alerts of a source to its new name.
    ///
    /// A receiver of single alerts knows them by that name, so for it each resolves and fires again. One that follows
    /// incidents notices nothing.
    pub fn rename_source(&mut self, old: &Name, new: &Name, now: Time, writes: &mut Writes) {
        let moved: Vec<_> = self.alerts.extract_if(.., |_, tracked| tracked.latest.alert.source == *old).collect();
        for (old_key, mut tracked) in moved {
            writes.delete(Record::Alert, old_key);
            let mut ending = tracked.known().clone();
            tracked.rename_source(new);
            if ending.alert.state != AlertState::Resolved {
                ending.resolve(format!("The source is now named {new}. The alert continues under that name."), now);
                let mut renewed = tracked.known().clone();
                renewed.alert.state = AlertState::Firing;
                renewed.alert.at = now;
                for receiver in tracked.last_notified.keys() {
                    if !self.follows_incident(receiver, &ending) {
                        self.notify(receiver, &ending, false, writes);
                        self.notify(receiver, &renewed, false, writes);
                    }
                }
            }
            let key = tracked.latest.alert.key();
            writes.put(Record::Alert, &key, &tracked);
            self.alerts.insert(key, tracked);
        }
    }

    /// Queues a notice for each receiver in its audience that can carry it.
    pub fn on_notice(&mut self, notice: &Notice, audience: &Audience, writes: &mut Writes) {
        let receivers =
            self.routing.receivers.iter().filter(|(name, receiver)| notice.goes_to(name, receiver, audience));
        for receiver in receivers.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.enqueue(&receiver, notice.subject.clone(), Message::Notice(Box::new(notice.clone())), writes);
        }
    }

    /// Queues a notification for each throttle webhook that wants this change.
    pub fn on_throttle(&mut self, change: &Change, writes: &mut Writes) {
        let lease = &change.lease;
        let receivers: Vec<Name> = (self.routing.receivers.iter())
            .filter(|(_, receiver)| {
                receiver.kind == ReceiverKind::ThrottleWebhook
                    && receiver.source.admits(&lease.source)
                    && receiver.queue.admits(&lease.queue)
            })
            .filter(|(_, receiver)| lease.job_type.as_ref().is_none_or(|job_type| receiver.job_type.admits(job_type)))
            .map(|(name, _)| name.clone())
            .collect();
        let subject = format!("throttle {:?}", (&lease.source, &lease.queue, &lease.job_type, &lease.version));
        for receiver in receivers {
            self.enqueue(&receiver, subject.clone(), Message::Throttle(change.clone()), writes);
        }
    }

    /// Ends expired silences, and queues reminders and whatever a silence held back. Call it regularly.
    /// `current` holds the firing alerts with their latest evidence.
    pub fn poll(&mut self, current: &[Alert], incidents: &Incidents, now: Time, writes: &mut Writes) {
        for (id, _) in self.silences.extract_if(.., |_, silence| silence.until <= now) {
            writes.delete(Record::Silence, id);
        }
        for alert in current {
            if let Some(tracked) = self.alerts.get_mut(&alert.key()) {
                tracked.latest.alert.take_figures_of(alert);
            }
        }
        let is_acknowledged = |id: &Name| incidents.get(id).is_some_and(|incident| incident.acknowledged.is_some());
        for (key, mut tracked) in std::mem::take(&mut self.alerts) {
            let alert = &tracked.latest.alert;
            if alert.state == AlertState::Resolved && now - alert.at > REPEAT_RESOLVED_FOR {
                // The messages about an open incident still list it.
                if alert.incident.as_ref().and_then(|id| incidents.get(id)).is_some_and(|it| it.is_open()) {
                    self.alerts.insert(key, tracked);
                } else {
                    writes.delete(Record::Alert, key);
                }
                continue;
            }
            let reminders =
                if alert.incident.as_ref().is_some_and(is_acknowledged) { Reminders::Off } else { Reminders::On };
            if self.notify_receivers(&mut tracked, reminders, now, writes) {
                writes.put(Record::Alert, &key, &tracked);
            }
            self.alerts.insert(key, tracked);
        }
        self.threads.plan_reminders(&self.routing, is_acknowledged, now);
        self.notify_of_incidents(now, writes);
    }

    pub fn silences(&self) -> impl Iterator<Item = &Silence> {
        self.silences.values()
    }

    pub fn is_silenced(&self, alert: &Alert, now: Time) -> bool {
        self.silences().any(|silence| silence.covers(alert, now))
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
        let mut batch = queue.next_batch(limit);
        if self.kind_of(receiver) == Some(ReceiverKind::Alertmanager) {
            self.keep_shared_labels_firing(receiver, &mut batch);
        }
        batch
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

    /// Sends what is due about an alert: a change, a first notification, or a reminder. Returns whether anything was.
    fn notify_receivers(
        &mut self,
        tracked: &mut TrackedAlert,
        reminders: Reminders,
        now: Time,
        writes: &mut Writes,
    ) -> bool {
        let is_resolved = tracked.latest.alert.state == AlertState::Resolved;
        let is_active = !is_resolved && !self.is_silenced(&tracked.latest.alert, now);
        let mut has_changed = false;
        // A receiver that knows of an alert is always notified of its end, even during a silence.
        if (is_resolved || is_active)
            && let Some(before) = tracked.before_change.take()
        {
            self.notify_of_change(tracked, &before, now, writes);
            has_changed = true;
        }

        let remind_every = self.routing.config.remind_every;
        let may_remind = is_active && reminders == Reminders::On && remind_every > Span::ZERO;
        let mut due = Vec::new();
        for (name, receiver) in &self.routing.receivers {
            let is_due = match (tracked.last_notified.get(name), receiver.kind) {
                (None, _) => is_active && receiver.wants(&tracked.latest.alert),
                // A time in the future means that the clock was set back.
                (Some(&last), ReceiverKind::Alertmanager) => now - last >= ALERTMANAGER_REPEAT || last > now,
                (Some(_), ReceiverKind::Pagerduty) => false,
                (Some(&last), _) => {
                    may_remind && now - last >= remind_every && !self.follows_incident(name, &tracked.latest)
                }
            };
            if is_due {
                due.push(name.clone());
            }
        }
        for receiver in &due {
            let is_reminder = tracked.last_notified.insert(receiver.clone(), now).is_some();
            let mut known = tracked.known().clone();
            // An updated alert is sent as firing, because this receiver is not being told of a change.
            if !is_resolved {
                known.alert.state = AlertState::Firing;
            }
            if self.follows_incident(receiver, &known) {
                self.threads.on_alert(receiver, &known, change_of(None, &known.alert));
            } else {
                self.notify(receiver, &known, is_reminder, writes);
            }
        }
        has_changed || !due.is_empty()
    }

    /// Tells the receivers that know an alert as `before` of its latest state.
    fn notify_of_change(&mut self, tracked: &mut TrackedAlert, before: &KeyedAlert, now: Time, writes: &mut Writes) {
        let latest = &tracked.latest;
        for receiver in std::mem::take(&mut tracked.last_notified).into_keys() {
            if !self.follows_incident(&receiver, before) {
                if self.kind_of(&receiver) == Some(ReceiverKind::Alertmanager) && before.labels() != latest.labels() {
                    // Alertmanager takes other labels for another alert, so the one that it knows has to end.
                    let mut ending = before.clone();
                    ending.resolve("The alert continues with other labels.".into(), now);
                    self.notify(&receiver, &ending, false, writes);
                    if latest.alert.state == AlertState::Resolved {
                        continue;
                    }
                }
                self.notify(&receiver, latest, false, writes);
            } else if before.alert.incident == latest.alert.incident {
                self.threads.on_alert(&receiver, latest, change_of(Some(&before.alert), &latest.alert));
            } else {
                // It has left its incident. In the other one, the receiver has yet to hear of it.
                self.threads.on_alert(&receiver, before, IncidentChange::Resolved);
                continue;
            }
            tracked.last_notified.insert(receiver, now);
        }
    }

    /// Replaces each resolution in a batch for Alertmanager with a firing alert that has the same labels, if there is
    /// one. Two causes of one incident in one job type have the same labels, and so have queues that are masked alike.
    fn keep_shared_labels_firing(&self, receiver: &str, batch: &mut [Notification]) {
        let is_resolution = |data: &&mut AlertData| data.alert.state == AlertState::Resolved;
        let resolutions: Vec<_> =
            batch.iter_mut().flat_map(|it| it.message.alerts_mut()).filter(is_resolution).collect();
        let keys: BTreeSet<&Option<String>> = resolutions.iter().map(|data| &data.incident_key).collect();
        let notified = self.alerts.values().filter(|tracked| tracked.last_notified.contains_key(receiver));
        let firing = notified.map(TrackedAlert::known).filter(|known| known.alert.state != AlertState::Resolved);
        let by_labels: BTreeMap<_, _> =
            firing.filter(|known| keys.contains(&known.incident_key)).map(|known| (known.labels(), known)).collect();
        for data in resolutions {
            if let Some(firing) = by_labels.get(&alertmanager_labels(&data.alert, data.incident_key.as_deref())) {
                *data = firing.to_data(&self.routing);
            }
        }
    }

    fn kind_of(&self, receiver: &str) -> Option<ReceiverKind> {
        self.routing.receivers.get(receiver).map(|receiver| receiver.kind)
    }

    /// Whether a receiver hears of an alert as a part of its incident, and not by itself.
    fn follows_incident(&self, receiver: &Name, alert: &KeyedAlert) -> bool {
        match self.kind_of(receiver) {
            Some(kind) => kind.follows_incidents() && alert.incident_key.is_some(),
            None => self.threads.is_open(receiver, &alert.alert),
        }
    }

    fn notify(&mut self, receiver: &Name, alert: &KeyedAlert, reminder: bool, writes: &mut Writes) {
        let data = AlertData { reminder, ..alert.to_data(&self.routing) };
        self.enqueue(receiver, alert.alert.key(), Message::Alert(Box::new(data)), writes);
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

/// What a change of an alert means to a receiver that already follows its incident. A rise in severity is found later,
/// by comparing all of the incident's alerts.
fn change_of(before: Option<&Alert>, latest: &Alert) -> IncidentChange {
    if latest.state == AlertState::Resolved {
        IncidentChange::Resolved
    } else if latest.returned_at > before.and_then(|before| before.returned_at) {
        IncidentChange::Escalated
    } else {
        IncidentChange::Updated
    }
}
