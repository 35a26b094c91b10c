//! Inline SVG. Shapes stretch with the page, and text is placed in percentages so that it keeps its size.

use std::fmt::Write;

use maud::{Markup, html};

use super::format;
use super::link::Link;
use super::timeline::Timeline;
use crate::engine::{Chart, Range};
use crate::model::{Span, Time};

/// As many as the style sheet has colours for. The rest share a grey.
const COLOURS: usize = 5;
const MAX_MARKERS: usize = 60;
/// In percent of the width.
const LABEL_ROOM: f64 = 24.0;
/// A bar is at least this share of the height, so that one dead letter shows beside thousands.
const THINNEST: f64 = 0.008;
const HEIGHT: f64 = 1000.0;

/// One colour of the stacked bars.
pub struct Layer {
    pub name: String,
    pub link: Option<Link>,
    pub counts: Vec<u64>,
}

pub fn ranges(current: Range, here: &Link) -> Markup {
    html! { nav.segments aria-label="Time range" { @for range in Range::ALL {
        a href=(here.set("range", Some(range.as_str()))) aria-current=[(range == current).then_some("true")] {
            (range.as_str())
        }
    } } }
}

/// Wide enough to show how the trouble began or, with none, the latest dead letter.
pub fn fitting_range(onset: Option<Time>, last_seen: Option<Time>, now: Time) -> Range {
    match onset {
        Some(onset) => Range::holding(now - onset),
        None => Range::holding(now - last_seen.unwrap_or(now)).max(Range::Hour),
    }
}

/// `layers` come busiest first.
pub fn inflow(chart: &Chart, layers: Vec<Layer>, timeline: &Timeline, now: Time) -> Markup {
    let layers = fold(layers);
    let totals: Vec<u64> = (0..chart.steps).map(|step| layers.iter().map(|layer| layer.counts[step]).sum()).collect();
    let usual_most = chart.usual.iter().flatten().map(|band| band.upper.ceil() as u64).max();
    let (gap, lines) = scale(totals.iter().copied().chain(usual_most).max().unwrap_or(0));
    let top = (gap * lines) as f64;
    let step = Span::from_secs(chart.step_seconds as i64);
    let length = Span::from_millis(step.millis() * chart.steps as i64);
    let x = |at: Time| (100.0 * (at - chart.from).seconds() / length.seconds()).min(100.0);
    let total = totals.iter().sum();
    let spans: Vec<_> = timeline.alert_spans(now).filter(|(_, end)| *end > chart.from).take(MAX_MARKERS).collect();
    let mut deploys: Vec<_> = timeline.deploys.iter().filter(|deploy| deploy.at >= chart.from).collect();
    // A deploy that is blamed has the first claim to a label, ahead of its rollback.
    deploys.sort_by_cached_key(|deploy| !timeline.blames(deploy));
    deploys.truncate(MAX_MARKERS);
    let mut labels = Vec::new();
    let summary = format!("{} in the last {}", format::counted(total, "dead letter"), length.rounded());
    html! { figure.chart {
        svg.plot role="img" aria-label=(summary) {
            @for (start, end) in &spans {
                rect.alerting x=(share(x(*start))) width=(share((x(*end) - x(*start)).max(0.3))) height="100%" {}
            }
            @for line in 0..=lines {
                @let y = share(100.0 - 100.0 * line as f64 / lines as f64);
                line.grid x2="100%" y1=(y) y2=(y) {}
                text.level x="-8" y=(y) { (compact(gap * line)) }
            }
            svg viewBox={ "0 0 " (chart.steps) " " (HEIGHT) } preserveAspectRatio="none" {
                @let (band, expected) = usual(chart, top);
                path.band d=(band) {}
                @for (index, bars) in stack(&layers, &totals, top).iter().enumerate() {
                    path class=(colour(index)) d=(bars) {}
                }
                path.expected d=(expected) {}
                @for index in 0..chart.steps {
                    @let start = chart.from + Span::from_millis(step.millis() * index as i64);
                    rect.step x=(index) width="1" height=(HEIGHT) data-from=(start.millis())
                        data-tip=(tip(chart, &layers, index, totals[index])) {}
                }
            }
            (ticks(chart.from, length, x))
            @for view in &deploys {
                @let (at, deploy) = (x(view.at), &view.deploy);
                g.deploy {
                    title { "Deploy of " (deploy.service) " " (deploy.version) }
                    line x1=(share(at)) x2=(share(at)) y1="-4" y2="100%" {}
                    circle cx=(share(at)) cy="-4" r="3.5" {}
                    @if let Some(anchor) = label_anchor(at, &mut labels) {
                        text x=(share(at)) y="-13" text-anchor=(anchor) {
                            tspan.wide { (format::short(&deploy.service, 16)) " " } (format::short(&deploy.version, 10))
                        }
                    }
                }
            }
            @if total == 0 { text.none x="50%" y="42%" { "No dead letters in the last " (length.rounded()) } }
        }
        figcaption { ul.legend {
            @for (index, layer) in layers.iter().enumerate() { li {
                i class=(colour(index)) {}
                @if let Some(link) = &layer.link { a.cut href=(link) { (layer.name) } } @else { span.cut { (layer.name) } }
                b { (format::count(layer.counts.iter().sum())) }
            } }
            @if usual_most.is_some() {
                li { i.band {} "Usual range" }
            } @else if !chart.usual.is_empty() {
                li.unknown { "Usual range not known yet" }
            }
            @if !spans.is_empty() { li { i.alerting {} "Alert firing" } }
            @if !deploys.is_empty() { li { i.deploy {} "Deploy" } }
            li.unit { "Bars of " (step.rounded()) }
        } }
    } }
}

pub fn sparkline(counts: &[u64], tone: &str) -> Markup {
    let sums: Vec<u64> = counts.chunks(counts.len().div_ceil(30).max(1)).map(|chunk| chunk.iter().sum()).collect();
    // A stray dead letter must not look like a spike.
    let most = sums.iter().copied().fold(5, u64::max);
    let mut path = String::new();
    for (index, sum) in sums.iter().enumerate().filter(|(_, sum)| **sum > 0) {
        _ = write!(path, "M{} 24v-{}", index * 4 + 2, (sum * 24 / most).max(2));
    }
    html! {
        svg class={ "spark " (tone) } viewBox={ "0 0 " (sums.len().max(1) * 4) " 24" } preserveAspectRatio="none"
            aria-hidden="true" { path d=(path) {} }
    }
}

/// Parts of a whole side by side, each with its class.
pub fn meter(parts: &[(&str, u64)], whole: u64) -> Markup {
    let width = |part: u64| share(100.0 * part as f64 / whole.max(1) as f64);
    html! { svg.meter aria-hidden="true" { @for (index, (class, part)) in parts.iter().enumerate() {
        rect class=(class) x=(width(parts[..index].iter().map(|(_, part)| part).sum())) width=(width(*part))
            height="100%" {}
    } } }
}

/// The class of a layer, by its place.
pub fn colour(index: usize) -> String {
    format!("series{}", index.min(COLOURS))
}

fn fold(mut layers: Vec<Layer>) -> Vec<Layer> {
    if layers.len() > COLOURS + 1 {
        let rest = layers.split_off(COLOURS);
        let sum = |step| rest.iter().map(|layer| layer.counts[step]).sum();
        let counts = (0..rest[0].counts.len()).map(sum).collect();
        layers.push(Layer { name: format!("{} more", rest.len()), link: None, counts });
    }
    layers
}

/// A round distance between grid lines, and how many of them reach `most`.
fn scale(most: u64) -> (u64, u64) {
    let round = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    let gap = round.into_iter().find(|gap| most.div_ceil(*gap) <= 4).unwrap_or(most);
    (gap, most.div_ceil(gap).max(2))
}

/// One path for each layer.
fn stack(layers: &[Layer], totals: &[u64], top: f64) -> Vec<String> {
    let mut paths = vec![String::new(); layers.len()];
    for (step, total) in totals.iter().enumerate() {
        let each = HEIGHT * (1.0 / top).max(THINNEST / *total as f64);
        let mut floor = HEIGHT;
        for (layer, path) in layers.iter().zip(&mut paths).filter(|(layer, _)| layer.counts[step] > 0) {
            let roof = floor - each * layer.counts[step] as f64;
            _ = write!(path, "M{step}.12 {floor:.0}V{roof:.0}h.76V{floor:.0}z");
            floor = roof;
        }
    }
    paths
}

/// The area up to the upper bound, and the line of what is expected.
fn usual(chart: &Chart, top: f64) -> (String, String) {
    let mut area = String::new();
    let mut line = String::new();
    for (step, band) in chart.usual.iter().enumerate() {
        let Some(band) = band else { continue };
        let y = |value: f64| HEIGHT * (1.0 - value / top);
        let is_joined = step > 0 && chart.usual[step - 1].is_some();
        _ = write!(area, "M{step} {HEIGHT}V{:.0}h1V{HEIGHT}z", y(band.upper));
        _ = write!(line, "{}{step} {:.0}h1", if is_joined { 'L' } else { 'M' }, y(band.expected));
    }
    (area, line)
}

fn tip(chart: &Chart, layers: &[Layer], step: usize, total: u64) -> String {
    let mut text = format::counted(total, "dead letter");
    for layer in layers.iter().filter(|layer| layers.len() > 1 && layer.counts[step] > 0) {
        _ = write!(text, "\n{} · {}", format::count(layer.counts[step]), format::short(&layer.name, 36));
    }
    if let Some(Some(band)) = chart.usual.get(step) {
        _ = write!(text, "\nUsually about {:.1}, and up to {:.0}", band.expected, band.upper);
    }
    text
}

fn ticks(from: Time, length: Span, x: impl Fn(Time) -> f64) -> Markup {
    let choices = [3, 10, 60, 240, 1440].map(Span::from_mins);
    let every = choices.into_iter().find(|every| length.millis() / every.millis() <= 7).unwrap_or(Span::from_days(5));
    let (style, format) = if every < Span::from_days(1) { ("clock", "%H:%M") } else { ("day", "%b %-d") };
    let moments = std::iter::successors(Some(from.floor(every) + every), |at| Some(*at + every));
    html! { @for at in moments.take_while(|at| x(*at) < 98.0) {
        text.tick.wide[at.millis() / every.millis() % 2 == 1] x=(share(x(at))) y="100%" dy="18" data-at=(at.millis())
            data-as=(style) { (at.utc().format(format)) }
    } }
}

/// `None` when the label would run into one of those placed so far.
fn label_anchor(at: f64, labels: &mut Vec<f64>) -> Option<&'static str> {
    let (anchor, middle) = match at {
        ..8.0 => ("start", at + 6.0),
        92.0.. => ("end", at - 6.0),
        _ => ("middle", at),
    };
    labels.iter().all(|other| (other - middle).abs() >= LABEL_ROOM).then(|| {
        labels.push(middle);
        anchor
    })
}

fn compact(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        1000..1_000_000 => format!("{}k", value as f64 / 1e3),
        _ => format!("{}M", value as f64 / 1e6),
    }
}

fn share(percent: f64) -> String {
    format!("{percent:.2}%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_is_round_and_reaches_the_highest_bar() {
        assert_eq!([0, 4, 5, 81, 1500].map(scale), [(1, 2), (1, 4), (2, 3), (50, 2), (500, 3)]);
    }

    #[test]
    fn layers_beyond_the_colours_are_added_up() {
        let folded = fold((0..9).map(|_| Layer { name: String::new(), link: None, counts: vec![1, 2] }).collect());
        let last = folded.last().unwrap();
        assert_eq!((folded.len(), &*last.name, &last.counts[..]), (6, "4 more", &[4, 8][..]));
    }
}
