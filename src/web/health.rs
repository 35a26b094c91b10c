//! Shows what dlqd itself cannot see or do, and the broker settings that its audit found to lose dead letters.

use maud::{Markup, html};

use super::{format, layout};
use crate::alerts::ReceiverHealth;
use crate::engine::{Health, SourceView};
use crate::model::{Finding, PUSH, SourceStatus};

/// A banner for each problem with the ledger, the config or a receiver.
pub fn warnings(health: &Health) -> Markup {
    html! {
        @if let Some(error) = &health.ledger_error {
            p.banner.critical { b { "The ledger cannot be written." } " " (error) }
        }
        @if let Some(error) = &health.config_error {
            p.banner.warning { b { "The new config was refused, so the old one still applies." } " " (error) }
        }
        @for receiver in &health.receivers { @if let Some(error) = &receiver.error {
            p.banner.critical { b { "Alerts are not reaching " (receiver.name) "." } " " (error) }
        } }
    }
}

/// A banner for each source that dlqd cannot see now. Every page with figures must show these.
pub fn unobserved_sources(sources: &[SourceView]) -> Markup {
    html! { @for source in sources.iter().filter(|source| source.sight != SourceStatus::Up) {
        @let is_starting = source.sight == SourceStatus::Starting;
        p class={ "banner " (if is_starting { "warning" } else { "critical" }) } {
            b { "dlqd cannot see " (source.name) @if is_starting { " yet" } "." }
            " Its depths are unknown, its recent counts may be too low, and new failures there raise no alert. "
            @if let Some(error) = &source.error { span.sentence { (error) } }
        }
    } }
}

/// The card that lists the sources and the receivers, each with its state.
pub fn sources_card(sources: &[SourceView], health: &Health) -> Markup {
    let rows = html! { ul.rows {
        @for source in sources { (source_row(source)) }
        @for receiver in &health.receivers { (receiver_row(receiver)) }
        @if health.receivers.is_empty() { li { small {
            "No receiver is set, so alerts show only here and in the log. Add one with "
            code { "--slack" } " or " code { "--webhook" } "."
        } } }
    } };
    layout::card("sources", "Sources and receivers", "", rows)
}

/// The card with a queue's audit findings. Without an audit of this queue, no findings does not mean that it is sound.
pub fn audit_card(findings: &[Finding], is_audited: bool) -> Markup {
    let content = html! {
        @if !findings.is_empty() {
            ul.findings { @for finding in findings { li {
                @if finding.advice_only { span.badge { "advice" } } @else { span.badge.warning { "can lose" } }
                div { p.sentence { (finding.problem) } p.hint { b { "Fix: " } (finding.fix) } }
            } } }
        } @else if is_audited {
            p.inset { span.state.good { "The latest audit found no setting of this queue that loses dead letters." } }
        } @else {
            p.hint.inset { "Unknown: dlqd has no current audit of this queue. " code { "dlqd audit" } " runs one now." }
        }
    };
    layout::card("audit", "Audit", "", content)
}

fn source_row(source: &SourceView) -> Markup {
    let losses = source.findings.iter().flatten().filter(|finding| !finding.advice_only).count();
    html! { li {
        div { b { (source.name) } small { @if source.name == PUSH { "Events sent over HTTP" } @else {
            (source.broker)
            @if source.allows_replay { " · replay on" }
            @if source.findings.is_none() { " · not audited" }
            @if losses > 0 { " · " (format::counted(losses as u64, "audit finding")) }
        } } }
        @match source.sight {
            SourceStatus::Up => span.state.good { "Up" },
            SourceStatus::Starting => span.state.warning { "Connecting" },
            SourceStatus::Down | SourceStatus::Removed => span.state.critical { "Down" },
        }
    } }
}

fn receiver_row(receiver: &ReceiverHealth) -> Markup {
    html! { li {
        div { b { (receiver.name) } small { "Receiver · " (receiver.delivered) " sent, " (receiver.waiting) " waiting" } }
        @if receiver.error.is_some() {
            span.state.critical { "Failing" }
        } @else if receiver.delivered > 0 {
            span.state.good { "Up" }
        } @else {
            span.state { "Idle" }
        }
    } }
}
