//! What has happened around some queues: deploys and alerts, for a chart's markers and a timeline.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::{format, layout};
use crate::engine::{AlertView, DeployView};
use crate::http::{ApiError, App};
use crate::ledger::History;
use crate::model::{Alert, AlertState, Name, Span, Time};

const MAX_READ: u32 = 1000;
const MAX_LISTED: usize = 7;
const RECENT: Span = Span::from_days(1);

/// Everything is newest first.
pub struct Timeline {
    pub deploys: Vec<DeployView>,
    /// False while dlqd has never been told of a deploy, to any queue.
    pub knows_deploys: bool,
    pub firing: Vec<AlertView>,
    /// Changes of state.
    pub alerts: Vec<Alert>,
}

impl Timeline {
    /// `queues` are dead letter queues, each with its origin. None stands for all.
    pub async fn load(
        app: &App,
        queues: Vec<(Name, Option<Name>)>,
        concerns: impl Fn(&Alert) -> bool,
    ) -> Result<Self, ApiError> {
        let mut firing = app.engine.call(|engine| engine.alerts()).await?;
        let only = (queues.len() == 1).then(|| queues[0].0.clone());
        let (mut deploys, mut alerts): (Vec<DeployView>, Vec<Alert>) = (app.engine)
            .read(move |ledger| {
                let deploys = ledger.history(History::Deploy, None, Time::EPOCH, MAX_READ)?;
                Ok((deploys, ledger.history(History::Alert, only.as_deref(), Time::EPOCH, MAX_READ)?))
            })
            .await?;
        let knows_deploys = !deploys.is_empty();
        let affects =
            |deploy: &DeployView| queues.iter().any(|(queue, origin)| deploy.affects(queue, origin.as_deref()));
        deploys.retain(|deploy| queues.is_empty() || affects(deploy));
        firing.retain(|view| concerns(&view.alert));
        alerts.retain(concerns);
        Ok(Self { deploys, knows_deploys, firing, alerts })
    }

    pub fn just_resolved(&self, now: Time) -> impl Iterator<Item = &Alert> {
        self.resolved().take_while(move |alert| now - alert.at < RECENT)
    }

    fn resolved(&self) -> impl Iterator<Item = &Alert> {
        self.alerts.iter().filter(|alert| alert.state == AlertState::Resolved)
    }

    pub fn alert_spans(&self, now: Time) -> impl Iterator<Item = (Time, Time)> {
        let firing = self.firing.iter().map(move |view| (view.alert.fired_at, now));
        firing.chain(self.resolved().map(|alert| (alert.fired_at, alert.at)))
    }

    pub fn blames(&self, view: &DeployView) -> bool {
        self.alerts.iter().any(|alert| is_blamed(view, alert))
    }

    pub fn deploy_before(&self, at: Time) -> Option<&DeployView> {
        self.deploys.iter().find(|deploy| deploy.at <= at)
    }

    pub fn card(&self, now: Time) -> Markup {
        let alerts = self.alerts.iter().take(MAX_LISTED).map(|alert| {
            let (tone, what) = match alert.state {
                AlertState::Firing => (alert.severity.as_str(), "Fired"),
                AlertState::Updated => (alert.severity.as_str(), "Updated"),
                AlertState::Resolved => ("good", "Resolved"),
            };
            let text = html! { span title=(alert.summary) { (alert.headline()) } };
            (alert.at, entry(tone, text, html! { (what) " " (format::ago(alert.at, now)) }))
        });
        let deploys = self.deploys.iter().take(MAX_LISTED).map(|view| (view.at, deploy_entry(view, now)));
        let mut entries: Vec<_> = alerts.chain(deploys).collect();
        entries.sort_by_key(|(at, _)| Reverse(*at));
        let content = html! {
            @if entries.is_empty() { p.hint.inset { "No alerts or deploys yet. Run " code { "dlqd deploy" } " from CI, and an alert can name the deploy behind it." } } @else {
                ol.timeline { @for (_, entry) in entries.iter().take(MAX_LISTED) { (entry) } }
            }
        };
        layout::card("activity", "Activity", "", content)
    }
}

pub fn is_blamed(DeployView { at, deploy }: &DeployView, alert: &Alert) -> bool {
    alert.version.as_ref() == Some(&deploy.version)
        && alert.service.as_ref() == Some(&deploy.service)
        && *at <= alert.at
}

/// When the trouble began, which is before the alert fired.
pub fn onset(alert: &Alert) -> Time {
    alert.evidence.as_ref().map_or(alert.fired_at, |evidence| evidence.since)
}

/// One item of an `ol.timeline`.
pub fn entry(tone: &str, text: Markup, note: Markup) -> Markup {
    html! { li class=(tone) { div { (text) } small { (note) } } }
}

fn deploy_entry(view: &DeployView, now: Time) -> Markup {
    entry("deploy", deploy_name(view), html! { "Deployed " (format::ago(view.at, now)) })
}

pub fn deploy_name(DeployView { deploy, .. }: &DeployView) -> Markup {
    format::outside(deploy.url.as_deref(), html! { bdi { (deploy.service) } " " code { (deploy.version) } })
}
