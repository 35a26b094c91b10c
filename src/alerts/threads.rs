//! Turns the changes of alerts into news about incidents, for Slack and PagerDuty.
//!
//! A *thread* is what one receiver has been told of one incident. It opens with the first alert of the incident that
//! passes the receiver's filters, and resolves with the last one. So each team hears only of its own queues.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::tracked_alert::{KeyedAlert, TrackedAlert};
use super::{IncidentChange, IncidentData, ReceiverKind, Routing};
use crate::incidents::title_of;
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Alert, AlertState, Name, Root, Severity, Span, Time};

/// The most alerts that a notification lists. More make it hard to read, and the incident's page has the rest.
const MAX_LISTED_ALERTS: usize = 12;

#[derive(Default)]
pub(super) struct IncidentThreads {
    open: BTreeMap<ThreadId, IncidentThread>,
    /// The threads in which something has happened since the last `take_news`.
    pending: BTreeMap<ThreadId, PendingNews>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ThreadId {
    incident: Name,
    receiver: Name,
}

#[derive(Serialize, Deserialize)]
struct IncidentThread {
    id: ThreadId,
    /// The incident's deduplication key.
    key: String,
    title: String,
    /// The highest severity that the receiver has been told of.
    severity: Severity,
    #[serde(default)]
    explanation: ThreadExplanation,
    last_notified: Time,
}

/// The root errors of a thread's alerts, and the deploys that they blame.
#[derive(Default, Serialize, Deserialize)]
struct ThreadExplanation {
    roots: BTreeSet<Root>,
    blamed: BTreeSet<String>,
}

struct PendingNews {
    /// Its place among the pending news, which are sent in the order in which they arose.
    order: usize,
    key: String,
    /// The most urgent of the changes. `Resolved` here means only that one alert has resolved.
    change: IncidentChange,
    acknowledged_by: Option<String>,
}

impl IncidentThreads {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let threads: Vec<IncidentThread> = ledger.records(Record::IncidentThread)?;
        Ok(Self { open: threads.into_iter().map(|thread| (thread.id.clone(), thread)).collect(), ..Self::default() })
    }

    /// Whether a receiver has an open thread about an alert's incident.
    pub fn is_open(&self, receiver: &Name, alert: &Alert) -> bool {
        ThreadId::new(receiver, alert).is_some_and(|id| self.open.contains_key(&id))
    }

    pub fn on_alert(&mut self, receiver: &Name, alert: &KeyedAlert, change: IncidentChange) {
        if let Some((id, key)) = ThreadId::new(receiver, &alert.alert).zip(alert.incident_key.as_ref()) {
            add_pending(&mut self.pending, id, key, change);
        }
    }

    pub fn on_acknowledged(&mut self, incident: &Name, by: &str) {
        for thread in self.open.values().filter(|thread| thread.id.incident == *incident) {
            let news = add_pending(&mut self.pending, thread.id.clone(), &thread.key, IncidentChange::Acknowledged);
            news.acknowledged_by = Some(by.into());
        }
    }

    /// Plans a reminder for each Slack thread that has been quiet for long. PagerDuty has its own way of reminding.
    pub fn plan_reminders(&mut self, routing: &Routing, is_acknowledged: impl Fn(&Name) -> bool, now: Time) {
        let every = routing.config.remind_every;
        for IncidentThread { id, key, last_notified, .. } in self.open.values() {
            let is_slack = routing.receivers.get(&id.receiver).is_some_and(|it| it.kind == ReceiverKind::Slack);
            if is_slack && every > Span::ZERO && now - *last_notified >= every && !is_acknowledged(&id.incident) {
                add_pending(&mut self.pending, id.clone(), key, IncidentChange::Reminder);
            }
        }
    }

    /// Returns what to tell each receiver, in order. `alerts` are all that the outbox tracks.
    pub fn take_news<'a>(
        &mut self,
        alerts: impl Iterator<Item = &'a TrackedAlert>,
        routing: &Routing,
        is_silenced: impl Fn(&Alert) -> bool,
        now: Time,
        writes: &mut Writes,
    ) -> Vec<(Name, IncidentData)> {
        if self.pending.is_empty() {
            return Vec::new();
        }
        let mut alerts_by_thread = self.alerts_of_pending_threads(alerts);
        let mut pending: Vec<_> = std::mem::take(&mut self.pending).into_iter().collect();
        pending.sort_by_key(|(_, news)| news.order);
        let mut messages = Vec::new();
        for (id, news) in pending {
            let members = alerts_by_thread.remove(&id).unwrap_or_default();
            let changes = self.changes_to_tell(&id, &news, &members, &is_silenced);
            let explanation = ThreadExplanation::of(&members);
            // A trigger reopens an incident that a person has resolved in PagerDuty, so it needs more than another queue.
            let is_needless_trigger = changes == [IncidentChange::Updated]
                && routing.receivers.get(&id.receiver).is_some_and(|it| it.kind == ReceiverKind::Pagerduty)
                && self.open.get(&id).is_some_and(|thread| !explanation.is_news_after(&thread.explanation));
            if changes.is_empty() || is_needless_trigger {
                continue;
            }
            let data = self.describe(&id, news, members, routing);
            if changes.contains(&IncidentChange::Resolved) {
                self.open.remove(&id);
                writes.delete(Record::IncidentThread, id.record_key());
            } else {
                let IncidentData { key, title, severity, .. } = data.clone();
                let thread = IncidentThread { id: id.clone(), key, title, severity, explanation, last_notified: now };
                writes.put(Record::IncidentThread, id.record_key(), &thread);
                self.open.insert(id.clone(), thread);
            }
            for change in changes {
                messages.push((id.receiver.clone(), IncidentData { change, ..data.clone() }));
            }
        }
        messages
    }

    /// The alerts that the receiver of each pending thread knows of, oldest first.
    fn alerts_of_pending_threads<'a>(
        &self,
        alerts: impl Iterator<Item = &'a TrackedAlert>,
    ) -> BTreeMap<ThreadId, Vec<&'a KeyedAlert>> {
        let mut by_thread: BTreeMap<ThreadId, Vec<&KeyedAlert>> = BTreeMap::new();
        for tracked in alerts.filter(|tracked| tracked.latest.incident_key.is_some()) {
            let known = tracked.known();
            let ids = tracked.last_notified.keys().filter_map(|receiver| ThreadId::new(receiver, &known.alert));
            for id in ids.filter(|id| self.pending.contains_key(id)) {
                by_thread.entry(id).or_default().push(known);
            }
        }
        for members in by_thread.values_mut() {
            members.sort_by_key(|member| member.alert.fired_at);
        }
        by_thread
    }

    fn changes_to_tell(
        &self,
        id: &ThreadId,
        news: &PendingNews,
        members: &[&KeyedAlert],
        is_silenced: impl Fn(&Alert) -> bool,
    ) -> Vec<IncidentChange> {
        let mut firing = members.iter().map(|member| &member.alert).filter(|alert| alert.state != AlertState::Resolved);
        let highest = firing.clone().map(|alert| alert.severity).max();
        match (self.open.get(id), highest) {
            (None, None) if members.is_empty() => vec![],
            (None, None) => vec![IncidentChange::Opened, IncidentChange::Resolved],
            (None, Some(_)) => vec![IncidentChange::Opened],
            (Some(_), None) => vec![IncidentChange::Resolved],
            (Some(thread), Some(severity)) if severity > thread.severity => vec![IncidentChange::Escalated],
            // The end of one alert among several is not worth a message.
            _ if news.change == IncidentChange::Resolved => vec![],
            _ if news.change == IncidentChange::Reminder && firing.all(is_silenced) => vec![],
            _ => vec![news.change],
        }
    }

    fn describe(
        &self,
        id: &ThreadId,
        news: PendingNews,
        mut members: Vec<&KeyedAlert>,
        routing: &Routing,
    ) -> IncidentData {
        let thread = self.open.get(id);
        let alerts: Vec<&Alert> = members.iter().map(|member| &member.alert).collect();
        let title = match thread {
            Some(thread) if alerts.is_empty() => thread.title.clone(),
            _ => title_of(&alerts),
        };
        let severities = alerts.iter().map(|alert| alert.severity).chain(thread.map(|thread| thread.severity));
        let severity = severities.max().unwrap_or(Severity::Info);
        members.sort_by_key(|KeyedAlert { alert, .. }| {
            (alert.state == AlertState::Resolved, Reverse(alert.severity), Reverse(alert.at))
        });
        IncidentData {
            incident: Some(id.incident.clone()),
            key: news.key,
            change: news.change,
            title,
            severity,
            alerts: members.iter().take(MAX_LISTED_ALERTS).map(|member| member.to_data(routing)).collect(),
            alert_count: members.len(),
            acknowledged_by: news.acknowledged_by,
            remaining: None,
        }
    }
}

impl ThreadId {
    fn new(receiver: &Name, alert: &Alert) -> Option<Self> {
        Some(Self { incident: alert.incident.clone()?, receiver: receiver.clone() })
    }

    fn record_key(&self) -> String {
        format!("{} {}", self.incident, self.receiver)
    }
}

impl ThreadExplanation {
    fn of(members: &[&KeyedAlert]) -> Self {
        Self {
            roots: members.iter().filter_map(|member| member.alert.root.clone()).collect(),
            blamed: members.iter().filter_map(|member| member.alert.blamed()).collect(),
        }
    }

    /// Whether it blames other deploys than `known`, or has a further root error.
    fn is_news_after(&self, known: &Self) -> bool {
        let is_further = |root: &Root| !known.roots.iter().any(|other| other.matches(root));
        self.blamed != known.blamed || (!known.roots.is_empty() && self.roots.difference(&known.roots).any(is_further))
    }
}

fn add_pending<'a>(
    pending: &'a mut BTreeMap<ThreadId, PendingNews>,
    id: ThreadId,
    key: &str,
    change: IncidentChange,
) -> &'a mut PendingNews {
    let order = pending.len();
    let news =
        pending.entry(id).or_insert_with(|| PendingNews { order, key: key.into(), change, acknowledged_by: None });
    news.change = news.change.min(change);
    news
}
