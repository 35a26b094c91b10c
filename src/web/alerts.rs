//! How the pages show alerts: as rows of a list, or as a card.
//!
//! The card answers four questions: what broke, why, since when, and whether a deploy did it.

use maud::{Markup, html};

use super::link::{Link, Subject};
use super::session::Visitor;
use super::timeline::{self, Timeline};
use super::{format, silences, throttle_controls};
use crate::engine::AlertView;
use crate::measures::CauseView;
use crate::model::{Alert, AlertState, NO_ERROR_TITLE, RETRYING, Rule, Span, Time, UNKNOWN};
use crate::throttle::Throttle;

/// How many alerts a page lists before it links to the page of all alerts. More would push its chart out of sight.
const MAX_IN_SHORT_LIST: usize = 8;
/// A cause that was first seen this long before its alert is not new, and the card says so.
const OLD_CAUSE_AGE: Span = Span::from_hours(1);

/// What an alert's card shows beyond the alert itself.
pub struct AlertContext<'a> {
    pub visitor: &'a Visitor,
    pub timeline: &'a Timeline,
    /// The causes in the alert's queue or job type, the most common first.
    pub causes: &'a [CauseView],
    /// The throttles on the alert's queue.
    pub throttles: &'a [Throttle],
    pub now: Time,
}

/// The card of an alert that is firing.
pub fn firing_card(view: &AlertView, context: &AlertContext<'_>) -> Markup {
    let alert = &view.alert;
    let id = format!("alert-{}", alert.key().replace(' ', "%20"));
    let applies = |throttle: &&Throttle| throttle.lease.job_type.is_none() || throttle.lease.job_type == alert.job_type;
    html! { section id=(id) class={ "card incident " (alert.severity.as_str()) } {
        div.lead {
            div {
                h2 { (badges(view)) bdi { (alert.headline()) } }
                p { (alert.summary) }
            }
            div.actions {
                @if let Some(url) = &view.runbook { span.button { (format::external_link(Some(url), "Runbook")) } }
                (incident_button(alert))
                (silences::alert_menu(context.visitor, "Silence this alert", alert))
                (stack_trace_button(alert))
            }
        }
        (answers(alert, context))
        @for throttle in context.throttles.iter().filter(applies) {
            (throttle_controls::line_with_lift(context.visitor, throttle, context.now))
        }
    } }
}

/// The card of an alert that has resolved, for someone who follows its link late.
pub fn resolved_card(alert: &Alert, context: &AlertContext<'_>) -> Markup {
    html! { section #ended .card.incident.good {
        div.lead {
            div {
                h2 { span.badge.good { "resolved " (format::ago(alert.at, context.now)) } bdi { (alert.headline()) } }
                p { (alert.summary) }
            }
            div.actions {
                (incident_button(alert))
                @if let Some(link) = cause_in_queue(alert) { a.button href=(link) { "Open the cause" } }
            }
        }
        (answers(alert, context))
    } }
}

/// The first few of `alerts`, with a link to the page of all alerts if there are more.
pub fn short_list(alerts: &[AlertView], visitor: &Visitor, now: Time) -> Markup {
    let (listed, rest) = alerts.split_at(alerts.len().min(MAX_IN_SHORT_LIST));
    html! {
        (firing_list(listed, visitor, now))
        @if !rest.is_empty() { p.more {
            span { "And " (format::count(rest.len() as u64)) " more." }
            a href=(Link::to("alerts")) { "Show all alerts" }
        } }
    }
}

pub fn firing_list(alerts: &[AlertView], visitor: &Visitor, now: Time) -> Markup {
    html! { ul.alerts { @for view in alerts {
        @let alert = &view.alert;
        li.with-control data-key={ (alert.key()) (alert.fired_at) } {
            (row_text(alert, badges(view), alert.fired_at, now))
            div.actions { (silences::alert_menu(visitor, "Silence", alert)) }
        }
    } } }
}

pub fn resolved_list(alerts: &[&Alert], now: Time) -> Markup {
    html! { ul.alerts { @for alert in alerts {
        li data-key={ (alert.key()) (alert.fired_at) } {
            (row_text(alert, html! { span.badge.good { "resolved" } }, alert.at, now))
        }
    } } }
}

/// A rule's name in words, such as "oldest age".
pub fn rule_name(rule: Rule) -> String {
    rule.as_str().replace('_', " ")
}

/// The link to an alert's cause, with only the samples from the alert's own queue.
pub fn cause_in_queue(alert: &Alert) -> Option<Link> {
    if is_about_retries(alert) {
        return None;
    }
    let link = Link::cause(alert.cause.as_ref()?);
    Some(link.with("source", &alert.source).with_optional("queue", alert.queue.as_deref()))
}

/// The link to the page of an alert's queue or job type. An alert on a whole source has none.
pub fn queue_link(alert: &Alert) -> Option<Link> {
    let queue = alert.queue.as_ref()?;
    Some(match queue.strip_suffix(RETRYING) {
        Some(own_queue) => Link::queue(&alert.source, own_queue),
        None => Subject::of_alert(alert).link("queue"),
    })
}

/// Whether an alert is about jobs that are still being retried. dlqd has no figures or samples of those.
fn is_about_retries(alert: &Alert) -> bool {
    alert.queue.as_ref().is_some_and(|queue| queue.ends_with(RETRYING))
}

/// The button that leads to the samples of an alert's cause. There is none if dlqd has read no error.
pub fn stack_trace_button(alert: &Alert) -> Markup {
    let link = cause_in_queue(alert).filter(|_| alert.cause_title.as_deref() != Some(NO_ERROR_TITLE));
    html! { @if let Some(link) = link { a.button.primary href={ (link) "#samples" } { "Stack trace" } } }
}

fn incident_button(alert: &Alert) -> Markup {
    html! { @if let Some(id) = &alert.incident { a.button href=(Link::incident(id)) { "Open the incident" } } }
}

fn row_text(alert: &Alert, badges: Markup, at: Time, now: Time) -> Markup {
    html! { div.alert-text {
        div.line {
            (badges)
            @if let Some(link) = alert.incident.as_deref().map(Link::incident).or_else(|| queue_link(alert)) {
                a.name.covers href=(link) { (alert.headline()) }
            } @else {
                span.name { (alert.headline()) }
            }
            @if let Some(blamed) = alert.blamed() { span.tag.deploy { (blamed) } }
            small { (format::ago(at, now)) }
        }
        @if let Some(title) = &alert.cause_title { p.error { (title) } }
        p.hint { (alert.summary) }
    } }
}

fn badges(view: &AlertView) -> Markup {
    let severity = view.alert.severity.as_str();
    html! {
        span class={ "badge " (severity) } { (severity) }
        @if view.silenced { a.badge href=(Link::to("silences")) { "silenced" } }
    }
}

fn answers(alert: &Alert, context: &AlertContext<'_>) -> Markup {
    let onset = timeline::onset(alert);
    html! { dl.answers {
        div { dt { "What broke" } (what_broke(alert, onset)) }
        div.why { dt { "Why" } (why(alert, context.causes)) }
        div { dt { "Since when" } (since_when(alert, onset, context)) }
        div { dt { "Was it a deploy?" } (which_deploy(alert, onset, context.timeline)) }
    } }
}

pub fn what_broke(alert: &Alert, onset: Time) -> Markup {
    let name = match &alert.job_type {
        Some(job_type) if *job_type != UNKNOWN => job_type,
        _ => alert.queue.as_ref().unwrap_or(&alert.source),
    };
    html! {
        dd.answer { (name) }
        dd { @if alert.state == AlertState::Resolved { "For " (format::age(alert.at - onset)) } @else { (extent(alert)) } }
    }
}

/// How bad it is, in the unit of the alert's rule.
fn extent(alert: &Alert) -> String {
    let Some(evidence) = &alert.evidence else { return String::new() };
    let observed = evidence.observed;
    let limit = evidence.expected;
    let dead_letters = format::counted(observed.round() as u64, "dead letter");
    match alert.rule {
        Rule::ReplayDrop => format!("{} of replays succeed", format::percent(observed)),
        Rule::OldestAge => format!("{} old; the limit is {}", format::seconds(observed), format::seconds(limit)),
        Rule::Depth => format!("{dead_letters}; the limit is {}", format::count(limit as u64)),
        Rule::Expiring | Rule::SourceDown => String::new(),
        Rule::Spike | Rule::Regression | Rule::Critical => match (evidence.failure_share, evidence.window_seconds) {
            (Some(share), _) => format!("{} of these jobs fail", format::percent(share)),
            (None, Some(window)) => format!("{dead_letters} in {}", format::seconds(window)),
            (None, None) => dead_letters,
        },
    }
}

fn why(alert: &Alert, causes: &[CauseView]) -> Markup {
    html! {
        @if let (Some(link), Some(title)) = (cause_in_queue(alert), &alert.cause_title) {
            dd.answer { a href=(link) { (title) } }
            dd { @if let Some(nature) = alert.nature { (format::nature(nature)) " " (cause_of(alert, causes).map_or(nature.meaning().into(), CauseView::retry_advice)) } }
        } @else if let Some(most_common) = causes.first() {
            dd.answer { (format::cause_link(&most_common.cause, Some(&most_common.title))) }
            dd { "The alert names no single cause. This is the most common one here." }
        } @else {
            dd.answer { (format::unknown("dlqd has seen no error here")) }
        }
    }
}

fn cause_of<'a>(alert: &Alert, causes: &'a [CauseView]) -> Option<&'a CauseView> {
    causes.iter().find(|cause| Some(&cause.cause) == alert.cause.as_ref())
}

fn since_when(alert: &Alert, onset: Time, context: &AlertContext<'_>) -> Markup {
    let first_seen = cause_of(alert, context.causes).map_or(onset, |cause| cause.first_seen);
    html! {
        dd.answer { (format::ago(onset, context.now)) }
        dd {
            (format::date_time(onset))
            @if onset - first_seen > OLD_CAUSE_AGE { br; "Cause first seen " (format::ago(first_seen, context.now)) }
        }
    }
}

pub fn which_deploy(alert: &Alert, onset: Time, timeline: &Timeline) -> Markup {
    let Some(version) = &alert.version else { return no_deploy_blamed(onset, timeline) };
    let deploy = timeline.deploys.iter().find(|deploy| deploy.is_blamed_by(alert));
    let name = html! { bdi { (alert.service.as_deref().unwrap_or("version")) } " " code { (version) } };
    html! {
        dd.answer { "Likely: " (format::external_link(alert.deploy_url.as_deref(), name)) }
        dd { @match deploy {
            Some(deploy) if deploy.at <= onset => { "Deployed " (format::age(onset - deploy.at)) " before it began" }
            Some(_) => "It began during the rollout",
            None if alert.service.is_none() => "This version is new on the dead letters",
            None => {}
        } }
    }
}

fn no_deploy_blamed(onset: Time, timeline: &Timeline) -> Markup {
    html! { @match timeline.deploy_before(onset) {
        Some(deploy) => {
            dd.answer { "None is blamed" }
            dd { "The last was " (timeline::deploy_name(deploy)) ", " (format::age(onset - deploy.at)) " before it began" }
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
