//! What dlqd itself cannot see or do, and broker settings that lose dead letters.

use maud::{Markup, html};

use super::layout;
use crate::engine::{Health, SourceView};
use crate::model::{Finding, PUSH, SourceStatus};

pub fn warnings(health: &Health) -> Markup {
    html! {
        @if let Some(error) = &health.ledger_error {
            p.banner.critical { b { "The ledger cannot be written." } " " (error) }
        }
        @if let Some(error) = &health.config_error {
            p.banner.warning { b { "The new config was refused, and the old one holds." } " " (error) }
        }
        @for receiver in &health.receivers { @if let Some(error) = &receiver.error {
            p.banner.critical { b { "Alerts are not reaching " (receiver.name) "." } " " (error) }
        } }
    }
}

pub fn blindness(source: &SourceView) -> Markup {
    html! { @if source.sight != SourceStatus::Up && source.name != PUSH {
        p class={ "banner " (if source.sight == SourceStatus::Down { "critical" } else { "warning" }) } {
            b { "dlqd cannot see " (source.name) @if source.sight == SourceStatus::Starting { " yet" } "." }
            " Its depths are unknown, and its recent counts may be short. "
            @if let Some(error) = &source.error { span.sentence { (error) } }
        }
    } }
}

pub fn sources(sources: &[SourceView], health: &Health) -> Markup {
    let rows = html! { ul.rows {
        @for source in sources {
            @let losses = source.findings.iter().flatten().filter(|finding| !finding.advice_only).count();
            li {
                div { b { (source.name) } small {
                    @if source.name == PUSH { "Events sent over HTTP" } @else { (source.broker) }
                    @if source.allows_replay { " · replay on" }
                    @if losses > 0 { " · " (super::format::counted(losses as u64, "audit finding")) }
                } }
                @match source.sight {
                    SourceStatus::Up => span.state.good { "Up" },
                    SourceStatus::Starting => span.state.warning { "Connecting" },
                    SourceStatus::Down | SourceStatus::Removed => span.state.critical { "Down" },
                }
            }
        }
        @for receiver in &health.receivers { li {
            div { b { (receiver.name) } small { "Receiver · " (receiver.delivered) " sent, " (receiver.waiting) " waiting" } }
            @if receiver.error.is_some() { span.state.critical { "Failing" } }
            @else if receiver.delivered > 0 { span.state.good { "Up" } }
            @else { span.state { "Idle" } }
        } }
        @if health.receivers.is_empty() { li { small {
            "No receiver is set, so alerts show only here and in the log. Add one with "
            code { "--slack" } " or " code { "--webhook" } "."
        } } }
    } };
    layout::card("sources", "Sources and receivers", "", rows)
}

/// `None` while no audit has succeeded.
pub fn audit(findings: Option<&[Finding]>) -> Markup {
    let content = html! { @match findings {
        None => p.hint.inset { "Unknown: no audit of this source has succeeded yet." },
        Some([]) => p.inset { span.state.good { "No setting of this queue was found to lose dead letters." } },
        Some(findings) => ul.findings { @for finding in findings { li {
            @if finding.advice_only { span.badge { "advice" } } @else { span.badge.warning { "can lose" } }
            div { p.sentence { (finding.problem) } p.hint { b { "Fix: " } (finding.fix) } }
        } } },
    } };
    layout::card("audit", "Audit", "", content)
}
