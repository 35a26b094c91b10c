//! Figures and times, spelt alike on every page. What is unknown or estimated says so.

use maud::{Markup, Render, html};

use crate::measures::{QueueView, Replays};
pub use crate::model::spelling::{count, counted, percent, seconds};
use crate::model::{Inflow, Nature, Span, Time};

/// Drops the seconds after a minute, so that a page does not flicker with them.
pub fn age(span: Span) -> String {
    let unit = if span < Span::from_mins(1) { 1000 } else { 60_000 };
    Span::from_millis((span.millis() / unit).max(1) * unit).rounded()
}

/// For an estimate, whose seconds would claim too much.
pub fn roughly(length: f64) -> String {
    seconds(if length < 120.0 { length } else { (length / 60.0).round() * 60.0 })
}

/// The script respells what carries `data-at` in the reader's time zone.
pub fn moment(at: Time) -> Markup {
    html! { time datetime=(at) data-at=(at.millis()) data-as="full" { (at.utc().format("%b %-d, %H:%M:%S UTC")) } }
}

pub fn ago(at: Time, now: Time) -> Markup {
    html! { time datetime=(at) title=(at) data-at=(at.millis()) data-as="title" { (age(now - at)) " ago" } }
}

pub fn unknown(why: &str) -> Markup {
    html! { span.unknown title=(why) { "unknown" } }
}

pub fn nothing(text: &str) -> Markup {
    html! { span.unknown { (text) } }
}

pub fn estimate(figure: String, is_estimated: bool) -> Markup {
    html! { @if is_estimated { abbr title="Estimated" { "~" (figure) } } @else { (figure) } }
}

pub fn depth(queue: &QueueView) -> Markup {
    match queue.depth {
        Some(depth) => estimate(count(depth), queue.depth_estimated),
        None => unknown("dlqd cannot see what is in this queue"),
    }
}

pub fn oldest(queue: &QueueView) -> Markup {
    match queue.oldest_age_seconds {
        Some(oldest) => estimate(age(Span::from_secs(oldest as i64)), queue.oldest_estimated),
        None if queue.depth == Some(0) => nothing("empty"),
        None => unknown("dlqd cannot see the oldest dead letter in this queue"),
    }
}

pub fn inflow(value: u64, trust: Inflow) -> Markup {
    match trust {
        Inflow::Exact => html! { (count(value)) },
        Inflow::LowerBound => html! { abbr title="At least: taken from rises in depth" { "≥" (count(value)) } },
        Inflow::Elsewhere => html! { span.unknown title="These are copies, counted on another queue" { "elsewhere" } },
    }
}

pub fn success_rate(replays: &Replays) -> Markup {
    match replays.success_rate {
        Some(rate) => html! { (percent(rate)) },
        None if replays.unknown > 0 => unknown("No replay has a known outcome"),
        None => nothing("none yet"),
    }
}

pub fn nature(nature: Nature) -> Markup {
    html! { span class={ "tag " (nature.as_str()) } title=(nature.meaning()) {
        @if nature == Nature::Unknown { "nature " } (nature.as_str())
    } }
}

/// A link that someone else supplied. Anything but a web address stays text.
pub fn outside(url: Option<&str>, text: impl Render) -> Markup {
    match url.filter(|url| url.starts_with("https://") || url.starts_with("http://")) {
        Some(url) => html! { a.outside href=(url) rel="noreferrer" { (text) } },
        None => html! { span title=[url] { (text) } },
    }
}

/// One figure of a `dl.figures`.
pub fn figure(label: &str, value: impl Render, note: impl Render) -> Markup {
    html! { div { dt { (label) } dd.value { (value) } dd.note { (note) } } }
}

pub fn empty(title: &str, help: impl Render) -> Markup {
    html! { div.empty { h3 { (title) } p { (help) } } }
}

/// Cuts text where CSS cannot.
pub fn short(text: &str, max_chars: usize) -> String {
    let kept: String = text.chars().take(max_chars).collect();
    if kept.len() < text.len() { kept + "…" } else { kept }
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
        assert!(outside(Some("https://example.com"), "x").0.contains("href"));
        assert!(!outside(Some("javascript:alert(1)"), "x").0.contains("href"));
    }
}
