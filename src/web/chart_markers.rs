//! Draws what is placed along a chart's time axis: time labels, alerts, deploys, and time that was not observed.
//!
//! `chart.rs` puts these together with the bars. Every position here is in percent of the chart's width.

use maud::{Markup, html};

use super::format;
use super::timeline::Timeline;
use crate::engine::Chart;
use crate::model::{Span, Time};

/// The most alerts, and the most deploys, that one chart marks. More would hide the bars.
const MAX_MARKERS: usize = 60;
/// The least width of an alert's shading, so that a short alert still shows in a long range.
const THINNEST_SHADING: f64 = 0.3;
/// The width that a deploy's label needs on a phone. Closer labels would overlap.
const LABEL_WIDTH: f64 = 24.0;
/// The most time labels under a chart. A phone shows every second one.
const MAX_TIME_LABELS: i64 = 7;

/// Converts between times, steps and horizontal positions in a chart.
pub struct TimeAxis {
    from: Time,
    pub step: Span,
    steps: usize,
}

impl TimeAxis {
    pub fn of(chart: &Chart) -> Self {
        Self { from: chart.from, step: Span::from_secs(chart.step_seconds as i64), steps: chart.steps }
    }

    pub fn start_of(&self, step: usize) -> Time {
        self.from + Span::from_millis(self.step.millis() * step as i64)
    }

    pub fn length(&self) -> Span {
        self.start_of(self.steps) - self.from
    }

    /// The position of a time. A time outside the chart is placed at the nearest edge.
    fn position(&self, at: Time) -> f64 {
        (100.0 * (at - self.from).seconds() / self.length().seconds()).min(100.0)
    }
}

/// A position or a width as SVG writes it.
pub fn percentage(percent: f64) -> String {
    format!("{percent:.2}%")
}

/// Hatches the steps that were not observed. `unobserved` has one entry for each step.
pub fn gaps(unobserved: &[bool]) -> Markup {
    html! { @if unobserved.contains(&true) {
        pattern #hatching width="7" height="7" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" {
            line x1="1" x2="1" y2="7" {}
        }
        g fill="url(#hatching)" { (gap_rectangles(unobserved)) }
    } }
}

/// One rectangle for each run of steps that were not observed.
pub fn gap_rectangles(unobserved: &[bool]) -> Markup {
    let width = |steps: usize| percentage(100.0 * steps as f64 / unobserved.len() as f64);
    let mut runs = Vec::new();
    let mut start = 0;
    for run in unobserved.chunk_by(|one, next| one == next) {
        if run[0] {
            runs.push(start..start + run.len());
        }
        start += run.len();
    }
    html! { @for run in runs { rect.unobserved x=(width(run.start)) width=(width(run.len())) height="100%" {} } }
}

/// Shades the times during which an alert was firing. Returns `None` if there is none in the chart.
pub fn alerts(axis: &TimeAxis, timeline: &Timeline, now: Time) -> Option<Markup> {
    let periods: Vec<_> =
        timeline.alert_periods(now).filter(|period| period.end > axis.from).take(MAX_MARKERS).collect();
    if periods.is_empty() {
        return None;
    }
    Some(html! { @for period in periods {
        @let start = axis.position(period.start);
        @let width = (axis.position(period.end) - start).max(THINNEST_SHADING);
        rect.alerting x=(percentage(start)) width=(percentage(width)) height="100%" {}
    } })
}

/// Draws a line for each deploy, and labels those that have room. Returns `None` if there is none in the chart.
pub fn deploys(axis: &TimeAxis, timeline: &Timeline) -> Option<Markup> {
    let mut deploys: Vec<_> = timeline.deploys.iter().filter(|deploy| deploy.at >= axis.from).collect();
    if deploys.is_empty() {
        return None;
    }
    // A blamed deploy is labelled first. Otherwise its rollback, which is newer, would take the room.
    deploys.sort_by_cached_key(|deploy| !timeline.blames(deploy));
    deploys.truncate(MAX_MARKERS);
    let mut labels = PlacedLabels::default();
    Some(html! { @for view in deploys {
        @let position = axis.position(view.at);
        @let x = percentage(position);
        g.deploy {
            title { "Deploy of " (view.deploy.service) " " (view.deploy.version) }
            line x1=(x) x2=(x) y1="-4" y2="100%" {}
            circle cx=(x) cy="-4" r="3.5" {}
            @if let Some(anchor) = labels.place(position) {
                text x=(x) y="-13" text-anchor=(anchor) {
                    tspan.wide { (format::shorten(&view.deploy.service, 16)) " " }
                    (format::shorten(&view.deploy.version, 11))
                }
            }
        }
    } })
}

/// The labels under the chart, at round times. They are in UTC until the script rewrites them.
pub fn time_labels(axis: &TimeAxis) -> Markup {
    let is_sparse = |interval: &Span| axis.length().millis() / interval.millis() <= MAX_TIME_LABELS;
    let intervals = [3, 10, 60, 240, 1440].map(Span::from_mins);
    let interval = intervals.into_iter().find(is_sparse).unwrap_or(Span::from_days(5));
    let (style, pattern) = if interval < Span::from_days(1) { ("clock", "%H:%M") } else { ("day", "%b %-d") };
    let times = std::iter::successors(Some(axis.from.floor(interval) + interval), |at| Some(*at + interval));
    // A label at the very edge would stick out of the card.
    let fitting = times.take_while(|at| axis.position(*at) < 98.0);
    html! { @for at in fitting {
        @let is_hidden_on_phones = at.millis() / interval.millis() % 2 == 1;
        text.tick.wide[is_hidden_on_phones] x=(percentage(axis.position(at))) y="100%" dy="18" data-at=(at.millis())
            data-as=(style) { (at.utc().format(pattern)) }
    } }
}

/// The middles of the deploy labels that have been placed so far.
#[derive(Default)]
struct PlacedLabels(Vec<f64>);

impl PlacedLabels {
    /// Places a label, and returns its `text-anchor`. Returns `None` if it would overlap an earlier one.
    fn place(&mut self, position: f64) -> Option<&'static str> {
        // Near an edge, the label starts or ends at its line, so that it stays inside the chart.
        let (anchor, middle) = match position {
            ..8.0 => ("start", position + LABEL_WIDTH / 4.0),
            92.0.. => ("end", position - LABEL_WIDTH / 4.0),
            _ => ("middle", position),
        };
        if self.0.iter().any(|other| (other - middle).abs() < LABEL_WIDTH) {
            return None;
        }
        self.0.push(middle);
        Some(anchor)
    }
}
