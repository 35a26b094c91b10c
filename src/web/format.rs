//! Writes figures, times and links the same way on every page.
//!
//! A figure that is unknown, estimated or only a lower bound always says so.

use maud::{Markup, Render, html};

use super::link::Link;
use crate::measures::{CauseView, QueueView, Replays};
pub use crate::model::spelling::{count, counted, percent, seconds, shorten};
use crate::model::{Inflow, Nature, Span, Time};

const NOT_ALL_OBSERVED: &str = "dlqd may have missed dead letters in this time";

/// A length of time. After the first minute it has no seconds, so that the page does not change at each update.
pub fn age(span: Span) -> String {
    let unit_millis = if span < Span::from_mins(1) { 1000 } else { 60_000 };
    let whole_units = (span.millis() / unit_millis).max(1);
    Span::from_millis(whole_units * unit_millis).rounded()
}

/// A date and time in UTC. The script rewrites it in the reader's time zone.
pub fn date_time(at: Time) -> Markup {
    html! { time datetime=(at) data-at=(at.millis()) data-as="full" { (at.utc().format("%b %-d, %H:%M:%S UTC")) } }
}

/// A time such as "5m ago", with the date and time in its tooltip.
pub fn ago(at: Time, now: Time) -> Markup {
    html! { time datetime=(at) title=(at) data-at=(at.millis()) data-as="title" { (age(now - at)) " ago" } }
}

/// The word "unknown", with the reason in its tooltip.
pub fn unknown(reason: &str) -> Markup {
    html! { span.unknown title=(reason) { "unknown" } }
}

/// A word in place of a figure that does not apply, such as "empty".
pub fn no_figure(word: &str) -> Markup {
    html! { span.unknown { (word) } }
}

/// A figure, with `~` before it if it is estimated.
pub fn estimate(figure: String, is_estimated: bool) -> Markup {
    html! { @if is_estimated { abbr title="Estimated" { "~" (figure) } } @else { (figure) } }
}

/// A count of dead letters over some time. If dlqd missed part of that time, it is a lower bound, and 0 is unknown.
pub fn observed_count(value: u64, is_complete: bool) -> Markup {
    if is_complete {
        html! { (count(value)) }
    } else if value == 0 {
        unknown(NOT_ALL_OBSERVED)
    } else {
        at_least(value, NOT_ALL_OBSERVED)
    }
}

/// Like `observed_count`, for a queue or job type whose inflow is measured in the way that `inflow` says.
pub fn inflow(value: u64, inflow: Inflow, is_complete: bool) -> Markup {
    match inflow {
        Inflow::Elsewhere => html! { span.unknown title="These are copies, counted on another queue" { "elsewhere" } },
        Inflow::LowerBound if is_complete => at_least(value, "it is taken from rises in depth"),
        Inflow::LowerBound | Inflow::Exact => observed_count(value, is_complete),
    }
}

pub fn at_least(value: u64, reason: &str) -> Markup {
    html! { abbr title={ "At least this many: " (reason) } { "≥" (count(value)) } }
}

pub fn depth(queue: &QueueView) -> Markup {
    match queue.depth {
        Some(depth) => estimate(count(depth), queue.depth_estimated),
        None if queue.gone => no_figure("deleted"),
        None => unknown("dlqd cannot see what is in this queue"),
    }
}

/// The age of the oldest dead letter in a queue.
pub fn oldest(queue: &QueueView) -> Markup {
    match queue.oldest_age_seconds {
        Some(seconds) => estimate(age(Span::from_secs(seconds as i64)), queue.oldest_estimated),
        None if queue.depth == Some(0) => no_figure("empty"),
        None if queue.gone => no_figure("deleted"),
        None => unknown("dlqd cannot see the oldest dead letter in this queue"),
    }
}

pub fn success_rate(replays: &Replays) -> Markup {
    match replays.success_rate {
        Some(rate) => html! { (percent(rate)) },
        None if replays.unknown > 0 => unknown("No replay has a known outcome"),
        None => no_figure("none yet"),
    }
}

/// The tag "transient", "persistent" or "nature unknown".
pub fn nature(nature: Nature) -> Markup {
    html! { span class={ "tag " (nature.as_str()) } title=(nature.meaning()) {
        @if nature == Nature::Unknown { "nature " } (nature.as_str())
    } }
}

/// A link to a cause, under its title. A cause that dlqd no longer knows has no title, so it shows as its id.
pub fn cause_link(id: &str, title: Option<&str>) -> Markup {
    html! { @match title {
        Some(title) => a href=(Link::cause(id)) { (title) },
        None => code { (id) },
    } }
}

/// A link to an address that a user supplied. Anything but a web address stays text, so that it cannot run a script.
pub fn external_link(url: Option<&str>, text: impl Render) -> Markup {
    html! { @match url {
        Some(url) if url.starts_with("https://") || url.starts_with("http://") => {
            a.outside href=(url) rel="noreferrer" { (text) }
        }
        _ => span title=[url] { (text) },
    } }
}

/// An error and its stack trace. The line with the number `failing_line` is marked.
pub fn trace(error: &str, stack: &str, failing_line: Option<usize>) -> Markup {
    html! { pre.trace {
        @if !stack.contains(error) { span { (error) "\n" } }
        @for (number, line) in stack.lines().enumerate() { span.failing[Some(number) == failing_line] { (line) "\n" } }
    } }
}

/// How many of a cause's dead letters are in their queues now.
pub fn still_dead(cause: &CauseView) -> Markup {
    let reason = format!("dlqd cannot tell the status of {}", counted(cause.status_unknown, "dead letter"));
    match (cause.still_dead, cause.status_unknown) {
        (dead, 0) => html! { (count(dead)) },
        (0, _) => unknown(&reason),
        (dead, _) => at_least(dead, &reason),
    }
}

/// One large figure in a `dl.figures`, with a label above it and a note below it.
pub fn figure(label: &str, value: impl Render, note: impl Render) -> Markup {
    html! { div { dt { (label) } dd.value { (value) } dd.note { (note) } } }
}

/// What a card shows in place of an empty list.
pub fn empty_state(title: &str, help: impl Render) -> Markup {
    html! { div.empty { h3 { (title) } p { (help) } } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_are_readable() {
        assert_eq!([400, 59_900, 61_000, 3_660_000].map(Span::from_millis).map(age), ["1s", "59s", "1m", "1h 1m"]);
    }

    #[test]
    fn only_a_web_address_becomes_a_link() {
        assert!(external_link(Some("https://example.com"), "x").0.contains("href"));
        assert!(!external_link(Some("javascript:alert(1)"), "x").0.contains("href"));
    }
}
