//! Draws charts as inline SVG: the stacked bars of inflow, sparklines and meters.
//!
//! Shapes stretch with the page. Text is placed in percentages of the width, so that it keeps its size. Time that
//! dlqd did not observe is marked, so that it does not look like a time without dead letters.

use std::fmt::Write;

use maud::{Markup, html};

use super::chart_markers::{self, TimeAxis, percentage};
use super::format;
use super::layout;
use super::link::Link;
use super::timeline::Timeline;
use crate::engine::{Chart, Range};
use crate::measures::{Gap, GapReason};
use crate::model::Time;

/// How many colours the style sheet has for layers. All further layers share one grey.
const COLOURS: usize = 5;
/// The height of the bars' coordinate system. In it, each step of the chart is one unit wide.
const HEIGHT: f64 = 1000.0;
/// The least height of a bar, as a share of the chart's, so that one dead letter still shows beside thousands.
const THINNEST_BAR: f64 = 0.008;
/// The most grid lines above the zero line. More would crowd the labels on a phone.
const MAX_GRID_LINES: u64 = 4;
/// The most bars in a sparkline, which is about 100 pixels wide.
const SPARKLINE_BARS: usize = 30;
/// A sparkline's scale reaches at least this count, so that one stray dead letter does not look like a spike.
const SPARKLINE_LEAST_SCALE: u64 = 5;
/// The longest name in a tooltip, in characters.
const TOOLTIP_NAME_LENGTH: usize = 48;

/// One colour of the stacked bars, such as one job type.
pub struct BarLayer {
    pub name: String,
    pub link: Option<Link>,
    /// The dead letters in each step of the chart.
    pub counts: Vec<u64>,
}

/// The vertical scale of a chart.
#[derive(Debug, PartialEq)]
struct GridLines {
    /// The count between two grid lines: 1, 2 or 5 times a power of ten.
    spacing: u64,
    /// The number of lines above zero.
    lines: u64,
}

impl GridLines {
    fn reaching(highest: u64) -> Self {
        let mut round_numbers = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let spacing = round_numbers.find(|spacing| highest.div_ceil(*spacing) <= MAX_GRID_LINES).unwrap_or(highest);
        Self { spacing, lines: highest.div_ceil(spacing).max(2) }
    }

    /// The count at the top of the chart.
    fn top(&self) -> f64 {
        (self.spacing * self.lines) as f64
    }

    fn draw(&self) -> Markup {
        html! { @for line in 0..=self.lines {
            @let y = percentage(100.0 - 100.0 * line as f64 / self.lines as f64);
            line.grid x2="100%" y1=(y) y2=(y) {}
            text.level x="-8" y=(y) { (short_count(self.spacing * line)) }
        } }
    }
}

/// The links that switch a chart to another time range.
pub fn range_links(current: Range, here: &Link) -> Markup {
    html! { nav.segments aria-label="Time range" { @for range in Range::ALL {
        (layout::segment(range.as_str(), here.set("range", Some(range.as_str())), range == current))
    } } }
}

/// The shortest range that shows how an alert began or, with no alert, the latest dead letter.
pub fn fitting_range(onset: Option<Time>, last_seen: Option<Time>, now: Time) -> Range {
    match onset {
        Some(onset) => Range::holding(now - onset),
        None => Range::holding(now - last_seen.unwrap_or(now)).max(Range::Hour),
    }
}

/// The chart of dead letters over time, with alerts and deploys marked. `layers` must come busiest first.
pub fn inflow(chart: &Chart, layers: Vec<BarLayer>, timeline: &Timeline, now: Time) -> Markup {
    let layers = merge_small_layers(layers);
    let totals: Vec<u64> = (0..chart.steps).map(|step| layers.iter().map(|layer| layer.counts[step]).sum()).collect();
    let total: u64 = totals.iter().sum();
    let highest_usual = chart.usual.iter().flatten().map(|band| band.upper.ceil() as u64).max();
    let grid = GridLines::reaching(totals.iter().copied().chain(highest_usual).max().unwrap_or(0));
    let axis = TimeAxis::of(chart);
    let alert_shading = chart_markers::alerts(&axis, timeline, now);
    let deploy_lines = chart_markers::deploys(&axis, timeline);
    let has_gaps = !chart.unobserved.is_empty();

    let length = axis.length().rounded();
    let caveat = if has_gaps { ", some of which dlqd did not observe" } else { "" };
    let description = format!("{} in the last {length}{caveat}", format::counted(total, "dead letter"));
    html! { figure.chart {
        svg.plot role="img" aria-label=(description) {
            (chart_markers::gaps(&unobserved_steps(chart)))
            @if let Some(shading) = &alert_shading { (shading) }
            (grid.draw())
            svg viewBox={ "0 0 " (chart.steps) " " (HEIGHT) } preserveAspectRatio="none" {
                path.band d=(usual_area(chart, grid.top())) {}
                @for (index, bars) in stacked_bars(&layers, &totals, grid.top()).iter().enumerate() {
                    path class=(colour(index)) d=(bars) {}
                }
                path.expected d=(expected_line(chart, grid.top())) {}
                @for step in 0..chart.steps {
                    rect.step x=(step) width="1" height=(HEIGHT) data-from=(axis.start_of(step).millis())
                        data-tip=(tooltip(chart, &layers, step, totals[step])) {}
                }
            }
            (chart_markers::time_labels(&axis))
            @if let Some(lines) = &deploy_lines { (lines) }
            @if total == 0 { text.none x="50%" y="42%" {
                @if has_gaps { "None seen while dlqd was watching" } @else { "No dead letters in the last " (length) }
            } }
        }
        figcaption { ul.legend {
            @for (index, layer) in layers.iter().enumerate() { (legend_entry(layer, index)) }
            @if highest_usual.is_some() {
                li { i.band {} "Usual range" }
            } @else if !chart.usual.is_empty() {
                li.unknown { "Usual range not known yet" }
            }
            @if has_gaps { li { i.unobserved {} "Not observed" } }
            @if alert_shading.is_some() { li { i.alerting {} "Alert firing" } }
            @if deploy_lines.is_some() { li { i.deploy {} "Deploy" } }
            li.unit { "Bars of " (axis.step.rounded()) }
        } }
    } }
}

/// For each step of the chart, whether dlqd missed any part of it.
pub fn unobserved_steps(chart: &Chart) -> Vec<bool> {
    (0..chart.steps).map(|step| gaps_in_step(chart, step).next().is_some()).collect()
}

/// Whether dlqd lost sight of a source in the chart's range. The time before it first watched does not count.
pub fn has_interruption(chart: &Chart) -> bool {
    chart.unobserved.iter().any(|gap| gap.reason != GapReason::NotWatchedYet)
}

/// A small bar chart for a table's row. `counts` is empty or as long as `unobserved`. `colour` is a CSS class.
pub fn sparkline(counts: &[u64], unobserved: &[bool], colour: &str) -> Markup {
    let steps_per_bar = unobserved.len().div_ceil(SPARKLINE_BARS).max(1);
    let sums: Vec<u64> = counts.chunks(steps_per_bar).map(|steps| steps.iter().sum()).collect();
    let highest = sums.iter().copied().fold(SPARKLINE_LEAST_SCALE, u64::max);
    // Each bar has a column that is 4 units wide and 24 high.
    let mut bars = String::new();
    for (index, sum) in sums.iter().enumerate() {
        if *sum > 0 {
            _ = write!(bars, "M{} 24v-{}", index * 4 + 2, (sum * 24 / highest).max(2));
        }
    }
    let width = unobserved.len().div_ceil(steps_per_bar).max(1) * 4;
    html! {
        svg class={ "spark " (colour) } viewBox={ "0 0 " (width) " 24" } preserveAspectRatio="none" aria-hidden="true" {
            (chart_markers::gap_rectangles(unobserved))
            path d=(bars) {}
        }
    }
}

/// A horizontal bar that shows parts of a whole side by side. Each part is a CSS class and a count.
pub fn meter(parts: &[(&str, u64)], whole: u64) -> Markup {
    let width = |count: u64| percentage(100.0 * count as f64 / whole.max(1) as f64);
    html! { svg.meter aria-hidden="true" { @for (index, (class, count)) in parts.iter().enumerate() {
        @let before: u64 = parts[..index].iter().map(|(_, count)| count).sum();
        rect class=(class) x=(width(before)) width=(width(*count)) height="100%" {}
    } } }
}

/// The CSS class that colours the layer at `index`.
pub fn colour(index: usize) -> String {
    format!("series{}", index.min(COLOURS))
}

fn gaps_in_step(chart: &Chart, step: usize) -> impl Iterator<Item = &Gap> {
    let axis = TimeAxis::of(chart);
    let start = axis.start_of(step);
    let end = axis.start_of(step + 1);
    chart.unobserved.iter().filter(move |gap| gap.from < end && gap.to > start)
}

/// Adds up the layers that have no colour of their own into one.
fn merge_small_layers(mut layers: Vec<BarLayer>) -> Vec<BarLayer> {
    if layers.len() > COLOURS + 1 {
        let small = layers.split_off(COLOURS);
        let steps = small[0].counts.len();
        let counts = (0..steps).map(|step| small.iter().map(|layer| layer.counts[step]).sum()).collect();
        layers.push(BarLayer { name: format!("{} more", small.len()), link: None, counts });
    }
    layers
}

/// The SVG path of each layer's bars. `top` is the count at the top of the chart.
fn stacked_bars(layers: &[BarLayer], totals: &[u64], top: f64) -> Vec<String> {
    let mut paths = vec![String::new(); layers.len()];
    for (step, total) in totals.iter().enumerate() {
        let height_of_one = HEIGHT * (1.0 / top).max(THINNEST_BAR / *total as f64);
        let mut bottom = HEIGHT;
        for (layer, path) in layers.iter().zip(&mut paths) {
            if layer.counts[step] > 0 {
                let upper_edge = bottom - height_of_one * layer.counts[step] as f64;
                // The bar is 0.76 wide, which leaves 0.12 of its step free on each side.
                _ = write!(path, "M{step}.12 {bottom:.0}V{upper_edge:.0}h.76V{bottom:.0}z");
                bottom = upper_edge;
            }
        }
    }
    paths
}

/// The SVG path of the area from zero up to the highest count that is usual.
fn usual_area(chart: &Chart, top: f64) -> String {
    let mut path = String::new();
    for (step, band) in chart.usual.iter().enumerate() {
        if let Some(band) = band {
            _ = write!(path, "M{step} {HEIGHT}V{:.0}h1V{HEIGHT}z", y_of(band.upper, top));
        }
    }
    path
}

/// The SVG path of the expected count. It is interrupted where that count is not known.
fn expected_line(chart: &Chart, top: f64) -> String {
    let mut path = String::new();
    for (step, band) in chart.usual.iter().enumerate() {
        if let Some(band) = band {
            let continues = step > 0 && chart.usual[step - 1].is_some();
            let command = if continues { 'L' } else { 'M' };
            _ = write!(path, "{command}{step} {:.0}h1", y_of(band.expected, top));
        }
    }
    path
}

fn y_of(count: f64, top: f64) -> f64 {
    HEIGHT * (1.0 - count / top)
}

fn tooltip(chart: &Chart, layers: &[BarLayer], step: usize, total: u64) -> String {
    let dead_letters = format::counted(total, "dead letter");
    let mut lines = match gaps_in_step(chart, step).next() {
        None => vec![dead_letters],
        Some(gap) if total == 0 => vec![format!("Unknown: {}", gap_reason(gap))],
        Some(gap) => vec![format!("At least {dead_letters}: {}", gap_reason(gap))],
    };
    if layers.len() > 1 {
        for layer in layers.iter().filter(|layer| layer.counts[step] > 0) {
            let name = format::shorten(&layer.name, TOOLTIP_NAME_LENGTH);
            lines.push(format!("{} · {name}", format::count(layer.counts[step])));
        }
    }
    if let Some(Some(band)) = chart.usual.get(step) {
        lines.push(format!("Usually about {:.1}, and up to {:.0}", band.expected, band.upper));
    }
    lines.join("\n")
}

fn gap_reason(gap: &Gap) -> String {
    match gap.reason {
        GapReason::SourceDown => format!("dlqd could not see {}", gap.source),
        GapReason::NotRunning => "dlqd was not running".into(),
        GapReason::NotWatchedYet => format!("dlqd did not watch {} yet", gap.source),
    }
}

fn legend_entry(layer: &BarLayer, index: usize) -> Markup {
    html! { li {
        i class=(colour(index)) {}
        @match &layer.link {
            Some(link) => a.layer href=(link) { (layer.name) },
            None => span.layer { (layer.name) },
        }
        b { (format::count(layer.counts.iter().sum())) }
    } }
}

/// A count for the vertical axis, such as `1.5k`.
fn short_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        1000..1_000_000 => format!("{}k", count as f64 / 1e3),
        _ => format!("{}M", count as f64 / 1e6),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Span;

    #[test]
    fn the_scale_is_round_and_reaches_the_highest_bar() {
        for (highest, spacing, lines) in [(0, 1, 2), (4, 1, 4), (5, 2, 3), (81, 50, 2), (1500, 500, 3)] {
            assert_eq!(GridLines::reaching(highest), GridLines { spacing, lines });
        }
    }

    #[test]
    fn layers_beyond_the_colours_are_added_up() {
        let layers = (0..9).map(|_| BarLayer { name: String::new(), link: None, counts: vec![1, 2] });
        let merged = merge_small_layers(layers.collect());
        assert_eq!(merged.len(), 6);
        assert_eq!(merged[5].name, "4 more");
        assert_eq!(merged[5].counts, [4, 8]);
    }

    #[test]
    fn a_gap_marks_every_step_that_it_touches() {
        let mut chart = Chart::empty(Range::Hour, Time::now());
        let axis = TimeAxis::of(&chart);
        let from = axis.start_of(3) + Span::from_secs(59);
        chart.unobserved =
            vec![Gap { source: "main".into(), from, to: axis.start_of(6), reason: GapReason::SourceDown }];
        assert_eq!(unobserved_steps(&chart)[2..7], [false, true, true, true, false]);
        assert_eq!(tooltip(&chart, &[], 4, 0), "Unknown: dlqd could not see main");
    }
}
