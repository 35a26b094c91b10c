//! Throttles, as the pages show them.

use maud::{Markup, html};

use super::link::Link;
use super::{format, layout};
use crate::model::Time;
use crate::throttle::Throttle;

const MAX_LISTED: usize = 6;

pub fn card(throttles: &[Throttle], now: Time) -> Markup {
    let content = html! {
        @for throttle in throttles.iter().take(MAX_LISTED) { (line(throttle, now)) }
        @if throttles.len() > MAX_LISTED {
            p.more { a href=(Link::to("throttles")) { "Show all " (throttles.len()) " throttles" } }
        }
    };
    let manage = html! { a href=(Link::to("throttles")) { "Manage" } };
    html! { @if !throttles.is_empty() { (layout::card("throttles", "Throttles", manage, content)) } }
}

pub fn line(throttle: &Throttle, now: Time) -> Markup {
    let lease = &throttle.lease;
    let is_exemption = lease.admit >= 1.0;
    html! { p.held {
        @if is_exemption { span.badge.neutral { "exempt" } }
        @else if throttle.report_only { span.badge.neutral { "report only" } }
        @else if throttle.recovering { span.badge.info { "recovering" } }
        @else { span.badge.warning { "throttled" } }
        span {
            "Producers of "
            @if let Some(job_type) = &lease.job_type { b { (job_type) } " in " }
            bdi { (lease.queue) }
            @if let Some(version) = &lease.version { " at version " code { (version) } }
            @if is_exemption { " are left alone. " } @else {
                (if throttle.report_only { " would be" } else { " are" })
                " told to let " b { (format::percent(lease.admit)) } " through. "
            }
            span.hint.sentence {
                (lease.reason)
                @if let Some(until) = throttle.until { " · for another " (format::age(until - now)) }
            }
        }
    } }
}
