//! The cards and lines that show throttles on the pages: what producers are told, and what they report back.

use maud::{Markup, html};

use super::{format, layout};
use crate::model::Time;
use crate::throttle::{EndedThrottle, Throttle, ThrottleScope};

/// A card shows this many throttles, so that it leaves room for the cards below it.
const MAX_LISTED: usize = 6;

/// A card that lists throttles. It is empty when there are none.
pub fn card(throttles: &[Throttle], now: Time) -> Markup {
    list_card("throttles", "Throttles", throttles, |throttle| line(throttle, now))
}

/// A card that lists the throttles that ended lately, with the jobs that each held back.
pub fn ended_card(ended: &[EndedThrottle], now: Time) -> Markup {
    list_card("ended-throttles", "Throttles that ended", ended, |throttle| ended_line(throttle, now))
}

/// One throttle or exemption: its state, the share that it lets through, its reason and its effect.
pub fn line(throttle: &Throttle, now: Time) -> Markup {
    let lease = &throttle.lease;
    let is_exemption = lease.admit >= 1.0;
    let is_ignored = throttle.effect.as_ref().is_some_and(|effect| effect.is_ignored());
    html! { p.held {
        @if is_exemption { span.badge.neutral { "exempt" } }
        @else if throttle.report_only { span.badge.neutral { "report only" } }
        @else if is_ignored { span.badge.warning { "not obeyed" } }
        @else if throttle.recovering { span.badge.info { "recovering" } }
        @else { span.badge.warning { "throttled" } }
        span {
            (producers_of(&lease.scope()))
            @if is_exemption { " are left alone. " } @else {
                (if throttle.report_only { " would be" } else { " are" })
                " told to let " b { (format::percent(lease.admit)) } " through. "
            }
            @if let Some(effect) = &throttle.effect {
                (effect.describe_producers()) " "
                @if let Some(jobs) = effect.describe_jobs() { (jobs) " " }
            }
            span.hint.sentence {
                (lease.reason)
                @if let Some(until) = throttle.until { " · for another " (format::age(until - now)) }
            }
        }
    } }
}

fn ended_line(throttle: &EndedThrottle, now: Time) -> Markup {
    html! { p.held {
        @if throttle.effect.still_deferred > Some(0) { span.badge.info { "releasing" } }
        @else { span.badge.neutral { "ended" } }
        span {
            (producers_of(&throttle.scope)) " were throttled until " (format::ago(throttle.ended_at, now)) ". "
            (throttle.effect.describe_jobs().unwrap_or_default())
        }
    } }
}

fn producers_of(scope: &ThrottleScope) -> Markup {
    html! {
        "Producers of "
        @if let Some(job_type) = &scope.job_type { b { (job_type) } " in " }
        bdi { (scope.queue) }
        @if let Some(version) = &scope.version { " at version " code { (version) } }
    }
}

fn list_card<T>(id: &str, title: &str, items: &[T], render: impl Fn(&T) -> Markup) -> Markup {
    if items.is_empty() {
        return html! {};
    }
    let content = html! {
        @for item in items.iter().take(MAX_LISTED) { (render(item)) }
        @if items.len() > MAX_LISTED {
            p.more { span { code { "dlqd throttle" } " lists all " (items.len()) "." } }
        }
    };
    layout::card(id, title, "", content)
}
