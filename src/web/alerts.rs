//! Alerts, as the pages show them.

use maud::{Markup, html};

use super::link::{Link, Subject};
use super::session::Visitor;
use super::timeline::{self, Timeline};
use super::{controls, format, throttles};
use crate::engine::AlertView;
use crate::measures::CauseView;
use crate::model::{Alert, AlertState, Rule, Span, Time, UNKNOWN};
use crate::throttle::Throttle;

const MAX_LISTED: usize = 8;

/// What is known around an alert, beyond the alert itself.
pub struct AlertContext<'a> {
    pub visitor: &'a Visitor,
    pub timeline: &'a Timeline,
    pub causes: &'a [CauseView],
    pub throttles: &'a [Throttle],
    pub now: Time,
}

/// Answers the four questions of someone who has just been woken.
pub fn firing(view: &AlertView, context: &AlertContext<'_>) -> Markup {
    let alert = &view.alert;
    let applies = |Throttle { lease, .. }: &&Throttle| lease.job_type.is_none() || lease.job_type == alert.job_type;
    let id = format!("alert-{}", alert.key().replace(' ', "%20"));
    html! { section id=(id) class={ "card incident " (alert.severity.as_str()) } {
        div.lead {
            div {
                h2 { (badges(view)) bdi { (alert.headline()) } }
                p { (alert.summary) }
            }
            div.actions {
                @if let Some(url) = &view.runbook { span.button { (format::outside(Some(url), "Runbook")) } }
                (controls::silence(context.visitor, "Silence this alert", &Subject::of_alert(alert), Some(alert.rule)))
                @if let Some(cause) = &alert.cause { a.button.primary href={ (Link::cause(cause)) "#samples" } { "Stack trace" } }
            }
        }
        (answers(alert, context))
        @for throttle in context.throttles.iter().filter(applies) { (throttles::line(throttle, context.now)) }
    } }
}

/// For someone who follows a link after the trouble has ended.
pub fn ended(alert: &Alert, context: &AlertContext<'_>) -> Markup {
    html! { section #ended .card.incident.good {
        div.lead {
            div {
                h2 { span.badge.good { "resolved " (format::ago(alert.at, context.now)) } bdi { (alert.headline()) } }
                p { (alert.summary) }
            }
            @if let Some(cause) = &alert.cause { div.actions { a.button href=(Link::cause(cause)) { "Open the cause" } } }
        }
        (answers(alert, context))
    } }
}

pub fn list(alerts: &[AlertView], now: Time) -> Markup {
    html! {
        ul.alerts { @for view in alerts.iter().take(MAX_LISTED) { (item(&view.alert, badges(view), view.alert.fired_at, now)) } }
        @if alerts.len() > MAX_LISTED { p.more { "And " (format::count((alerts.len() - MAX_LISTED) as u64)) " more." } }
    }
}

pub fn resolved_list(alerts: &[&Alert], now: Time) -> Markup {
    html! { ul.alerts { @for alert in alerts { (item(alert, html! { span.badge.good { "resolved" } }, alert.at, now)) } } }
}

fn item(alert: &Alert, badges: Markup, at: Time, now: Time) -> Markup {
    html! { li data-key={ (alert.key()) (alert.fired_at) } {
        div.line {
            (badges)
            @if alert.queue.is_some() {
                a.name.covers href=(Subject::of_alert(alert).link("queue")) { (alert.headline()) }
            } @else {
                span.name { (alert.headline()) }
            }
            @if let Some(blamed) = alert.blamed() { span.tag.deploy { (blamed) } }
            small { (format::ago(at, now)) }
        }
        @if let Some(title) = &alert.cause_title { p.error.cut { (title) } }
        p.hint { (alert.summary) }
    } }
}

pub fn rule_name(rule: Rule) -> String {
    rule.as_str().replace('_', " ")
}

fn badges(view: &AlertView) -> Markup {
    let severity = view.alert.severity.as_str();
    html! {
        span class={ "badge " (severity) } { (severity) }
        @if view.silenced { a.badge href=(Link::to("silences")) { "silenced" } }
    }
}

fn answers(alert: &Alert, context: &AlertContext<'_>) -> Markup {
    let since = timeline::onset(alert);
    let cause = context.causes.iter().find(|cause| Some(&cause.cause) == alert.cause.as_ref());
    html! { dl.answers {
        div {
            dt { "What broke" }
            dd.answer { @match alert.job_type.as_ref().filter(|job_type| **job_type != UNKNOWN) {
                Some(job_type) => (job_type),
                None => (alert.queue.as_ref().unwrap_or(&alert.source)),
            } }
            dd { @if alert.state == AlertState::Resolved { "For " (format::age(alert.at - since)) } @else { (extent(alert)) } }
        }
        div.why {
            dt { "Why" }
            @if let Some((id, title)) = alert.cause.as_ref().zip(alert.cause_title.as_ref()) {
                dd.answer { a href=(Link::cause(id)) { (title) } }
                dd { @if let Some(nature) = alert.nature { (format::nature(nature)) " " (cause.map_or(nature.meaning().into(), CauseView::retry_advice)) } }
            } @else if let Some(commonest) = context.causes.first() {
                dd.answer { a href=(Link::cause(&commonest.cause)) { (commonest.title) } }
                dd { "The alert names no single cause. This is the commonest here." }
            } @else {
                dd.answer { (format::unknown("dlqd has seen no error here")) }
            }
        }
        div {
            dt { "Since when" }
            dd.answer { (format::ago(since, context.now)) }
            dd {
                (format::moment(since))
                @if let Some(cause) = cause.filter(|cause| since - cause.first_seen > Span::from_hours(1)) {
                    br; "Cause first seen " (format::ago(cause.first_seen, context.now))
                }
            }
        }
        div { dt { "Was it a deploy?" } (blame(alert, since, context.timeline)) }
    } }
}

/// The evidence, in the rule's own unit.
fn extent(alert: &Alert) -> String {
    let Some(evidence) = &alert.evidence else { return String::new() };
    let observed = evidence.observed;
    let expected = evidence.expected;
    let letters = format::counted(observed.round() as u64, "dead letter");
    match (alert.rule, evidence.failure_share, evidence.window_seconds) {
        (Rule::ReplayDrop, ..) => format!("{} of replays succeed", format::percent(observed)),
        (Rule::OldestAge, ..) => {
            format!("{} old; the limit is {}", format::seconds(observed), format::seconds(expected))
        }
        (Rule::Depth, ..) => format!("{letters}; the limit is {}", format::count(expected as u64)),
        (Rule::Expiring | Rule::SourceDown, ..) => String::new(),
        (_, Some(share), _) => format!("{} of these jobs fail", format::percent(share)),
        (_, None, Some(window)) => format!("{letters} in {}", format::seconds(window)),
        (_, None, None) => letters,
    }
}

fn blame(alert: &Alert, since: Time, timeline: &Timeline) -> Markup {
    if let Some(version) = &alert.version {
        let deployed = timeline.deploys.iter().find(|view| timeline::is_blamed(view, alert));
        let name = html! { bdi { (alert.service.as_deref().unwrap_or("version")) } " " code { (version) } };
        return html! {
            dd.answer { "Likely: " (format::outside(alert.deploy_url.as_deref(), name)) }
            dd { @match deployed {
                Some(view) if view.at <= since => { "Deployed " (format::age(since - view.at)) " before it began" }
                Some(_) => "It began during the rollout",
                None if alert.service.is_none() => "This version is new on the dead letters",
                None => {}
            } }
        };
    }
    html! { @match timeline.deploy_before(since) {
        Some(view) => {
            dd.answer { "None is blamed" }
            dd { "The last was " (timeline::deploy_name(view)) ", " (format::age(since - view.at)) " before it began" }
        }
        None if timeline.knows_deploys => {
            dd.answer { "None is blamed" }
            dd { "dlqd knows of no earlier deploy to this queue" }
        }
        None => {
            dd.answer { (format::unknown("dlqd has not been told of any deploy")) }
            dd { "Announce deploys with " code { "dlqd deploy" } }
        }
    } }
}
