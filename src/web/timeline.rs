//! The deploys and alerts around some queues. They become the markers on a chart, and the card "Activity".

use std::cmp::Reverse;
use std::ops::Range;

use maud::{Markup, html};

use super::{format, layout};
use crate::engine::{AlertView, DeployView};
use crate::http::ApiError;
use crate::http::access::{Caller, HistoryRange};
use crate::model::{Alert, AlertState, Name, Span, Time};

/// How many deploys, and how many changes of alerts, are read. More reach further back, and slow down each page.
const MAX_READ: u32 = 1000;
/// How many entries the card "Activity" lists.
const MAX_LISTED: usize = 7;
/// How long a resolved alert stays on the pages, for someone who reads it the next morning.
const RESOLVED_SHOWN_FOR: Span = Span::from_days(1);

/// The two names by which a deploy can refer to a dead letter queue.
pub struct QueueNames {
    pub queue: Name,
    /// The queue that producers write to, if that is another.
    pub origin: Option<Name>,
}

/// The deploys and alerts that concern one page.
pub struct Timeline {
    /// Newest first.
    pub deploys: Vec<DeployView>,
    /// False if dlqd has never been told of a deploy, to any queue.
    pub knows_deploys: bool,
    /// The most severe first, and then the newest.
    pub firing: Vec<AlertView>,
    /// Each time that an alert fired, was updated or resolved. Newest first.
    pub alert_changes: Vec<Alert>,
}

impl Timeline {
    /// Loads the deploys that affect any of `queues`, and the alerts for which `is_relevant` is true.
    /// With no `queues`, it loads every deploy.
    pub async fn load(
        caller: &Caller,
        queues: Vec<QueueNames>,
        is_relevant: impl Fn(&Alert) -> bool,
    ) -> Result<Self, ApiError> {
        let (mut firing, knows_deploys) = caller.read(|view| (view.alerts(), view.knows_deploys())).await?;
        firing.retain(|view| is_relevant(&view.alert));

        let only_queue = match &queues[..] {
            [only] => Some(only.queue.clone()),
            _ => None,
        };
        let mut alert_changes =
            caller.alert_history(HistoryRange::latest(MAX_READ).about(only_queue.as_deref())).await?;
        alert_changes.retain(is_relevant);

        let mut deploys = caller.deploys(HistoryRange::latest(MAX_READ)).await?;
        if !queues.is_empty() {
            deploys.retain(|deploy| queues.iter().any(|names| deploy.affects(&names.queue, names.origin.as_deref())));
        }
        Ok(Self { deploys, knows_deploys, firing, alert_changes })
    }

    /// The alerts that resolved in the last day, newest first.
    pub fn recently_resolved(&self, now: Time) -> impl Iterator<Item = &Alert> {
        self.resolved().take_while(move |alert| now - alert.at < RESOLVED_SHOWN_FOR)
    }

    /// The times during which each alert was firing.
    pub fn alert_periods(&self, now: Time) -> impl Iterator<Item = Range<Time>> {
        let firing = self.firing.iter().map(move |view| view.alert.fired_at..now);
        firing.chain(self.resolved().map(|alert| alert.fired_at..alert.at))
    }

    /// Whether any alert blames this deploy.
    pub fn blames(&self, deploy: &DeployView) -> bool {
        self.alert_changes.iter().any(|alert| deploy.is_blamed_by(alert))
    }

    /// The last deploy at or before a time.
    pub fn deploy_before(&self, at: Time) -> Option<&DeployView> {
        self.deploys.iter().find(|deploy| deploy.at <= at)
    }

    /// The card "Activity", with the latest alerts and deploys.
    pub fn card(&self, now: Time) -> Markup {
        let alerts = self.alert_changes.iter().take(MAX_LISTED).map(|alert| (alert.at, alert_entry(alert, now)));
        let deploys = self.deploys.iter().take(MAX_LISTED).map(|deploy| (deploy.at, deploy_entry(deploy, now)));
        let mut entries: Vec<_> = alerts.chain(deploys).collect();
        entries.sort_by_key(|(at, _)| Reverse(*at));
        let content = html! {
            @if entries.is_empty() {
                p.hint.inset {
                    "No alerts or deploys yet. If CI runs " code { "dlqd deploy" } ", an alert can name the deploy behind it."
                }
            } @else {
                ol.timeline { @for (_, entry) in entries.iter().take(MAX_LISTED) { (entry) } }
            }
        };
        layout::card("activity", "Activity", "", content)
    }

    fn resolved(&self) -> impl Iterator<Item = &Alert> {
        self.alert_changes.iter().filter(|alert| alert.state == AlertState::Resolved)
    }
}

/// When the problem began, which is earlier than when its alert fired.
pub fn onset(alert: &Alert) -> Time {
    alert.evidence.as_ref().map_or(alert.fired_at, |evidence| evidence.since)
}

/// One item of an `ol.timeline`. `tone` is the CSS class that colours its dot.
pub fn entry(tone: &str, text: Markup, note: Markup) -> Markup {
    html! { li class=(tone) { div { (text) } small { (note) } } }
}

/// A deploy's service and version, linked to its URL if it has one.
pub fn deploy_name(DeployView { deploy, .. }: &DeployView) -> Markup {
    format::external_link(deploy.url.as_deref(), html! { bdi { (deploy.service) } " " code { (deploy.version) } })
}

fn alert_entry(alert: &Alert, now: Time) -> Markup {
    let (tone, change) = match alert.state {
        AlertState::Firing => (alert.severity.as_str(), "Fired"),
        AlertState::Updated => (alert.severity.as_str(), "Updated"),
        AlertState::Resolved => ("good", "Resolved"),
    };
    let text = html! { span title=(alert.summary) { (alert.headline()) } };
    entry(tone, text, html! { (change) " " (format::ago(alert.at, now)) })
}

fn deploy_entry(deploy: &DeployView, now: Time) -> Markup {
    entry("deploy", deploy_name(deploy), html! { "Deployed " (format::ago(deploy.at, now)) })
}
