//! Finds the windows of a series that hold far more dead letters than usual.
//!
//! Every window ends with the latest dead letter, and starts with one of the recent clumps. Its forecast comes from
//! the baseline, corrected by the recent dead letters before the window. *Weighted* seconds are seconds scaled by
//! the baseline's daily rhythm. A *surprise* of `s` is a probability of about `e^-s`.
//!
//! The constants here are estimates. They are checked on simulated histories, and not fitted to real traffic.

use super::gate::ScanGate;
use super::window::{InflowWindow, LONGEST_WINDOW};
use crate::detect::inflow::baseline::forecast::{Forecast, MIN_RATIO};
use crate::detect::inflow::baseline::model::{BURSTINESS_WEIGHT, Baseline, PRIOR_CLUMPS, burstiness_of};
use crate::detect::inflow::baseline::recent::{ClumpGroup, RECENT_LENGTH, RecentClumps};
use crate::detect::inflow::counts::{CLUMP, CLUMPS, Counts, DEATHS, UNITS, add, per_unit, subtract};
use crate::detect::periods::{Periods, TimeRange};
use crate::model::{Span, Time};

/// A window is taken to be at least this long. A shorter one would make a few dead letters with the same
/// timestamp look like an enormous rate.
const SHORTEST_WINDOW: Span = Span::from_millis(250);
/// The least time that must be known before a window. With less, a flood cannot be told from a steady flow.
/// With more, a flood just after the first start would be missed.
pub const MIN_KNOWN_SECONDS: f64 = 2.0;
/// For this long after an unobserved period, dead letters may be from that period although they are stamped as
/// new. A longer time prevents more false alerts after a reconnect, but hides real ones for longer.
const CATCH_UP_TIME: Span = Span::from_secs(15);
/// Recent dead letters can correct the rate of a mature baseline only within these factors. A wider range follows
/// slow changes better, but lets a slowly growing problem become usual.
const MIN_CORRECTION: f64 = 0.4;
const MAX_CORRECTION: f64 = 3.0;
/// The share of the baseline's drift that remains after that correction. A higher share alerts later on a busy
/// series, and a lower share alerts on its ordinary ups and downs.
const UNCORRECTED_DRIFT: f64 = 0.4;
/// How long the gate's settings stay valid. A longer time saves scans, but the usual rate may change meanwhile.
const GATE_LIFETIME: Span = Span::from_mins(20);

/// One scan of a series.
pub struct WindowScan<'a> {
    groups: &'a [ClumpGroup],
    prior: RatePrior<'a>,
    /// The source's unobserved periods, or `None` if none of them touches the scanned time.
    gaps: Option<&'a Periods>,
    /// The scanned time, which ends with the latest dead letter.
    since: Time,
    until: Time,
    weighted_since: Counts,
    weighted_until: Counts,
    report_delay: Span,
}

/// The unobserved time before a window.
#[derive(Default)]
struct UnobservedSeconds {
    total: f64,
    /// The part that ended just before the window. Its dead letters may arrive within the window.
    just_before: f64,
}

impl<'a> WindowScan<'a> {
    /// Prepares a scan, or returns `None` if there is no dead letter to scan. `recent` must hold every dead letter
    /// from `since` on. `report_delay` is how long before its timestamp a dead letter may have happened.
    pub fn new(
        recent: &'a RecentClumps,
        baseline: &'a Baseline,
        gaps: &'a Periods,
        since: Time,
        report_delay: Span,
    ) -> Option<Self> {
        let since = since.max(recent.complete_since);
        let groups = &recent.groups[recent.groups.partition_point(|group| group.end < since)..];
        let until = groups.last()?.end;
        let since = since.max(groups.first()?.start.min(until - RECENT_LENGTH));
        let has_gap = gaps.touching(since, until).next().is_some();
        Some(Self {
            groups,
            prior: RatePrior::of(baseline),
            gaps: has_gap.then_some(gaps),
            since,
            until,
            weighted_since: baseline.weighted_time(since),
            weighted_until: baseline.weighted_time(until),
            report_delay,
        })
    }

    /// The windows that have at least the `needed` surprise, the most surprising first.
    pub fn surprising_windows(&self, needed: f64) -> Vec<InflowWindow> {
        let mut found = Vec::new();
        let mut inside = [0.0; 2];
        let mut before = self.counts_before(Time::MAX);
        for group in self.groups.iter().rev().take_while(|group| self.until - group.start <= LONGEST_WINDOW) {
            inside = add(inside, group.counts());
            if !group.in_batch {
                before = subtract(before, group.counts());
            }
            let Some(mut window) = self.window(group.start, inside, before, needed) else { continue };
            window.surprise = window.adjusted_surprise(inside);
            if window.surprise >= needed {
                found.push(window);
            }
        }
        found.sort_by(|a, b| b.surprise.total_cmp(&a.surprise));
        found
    }

    /// Configures the gate from the rate before the longest window, so that a growing anomaly cannot affect it.
    pub fn configure_gate(&self, gate: &mut ScanGate, needed: f64) {
        let baseline = self.prior.baseline;
        let known_millis = (self.until - self.since).millis();
        let start = self.until - LONGEST_WINDOW.min(Span::from_millis(known_millis / 2));
        // Only the forecast is needed. An infinite count keeps the window from being ruled out.
        let Some(mut window) = self.window(start, [f64::INFINITY; 2], self.counts_before(start), needed) else {
            return;
        };
        let weight_now = baseline.weighted_seconds(self.until, self.until + Span::from_secs(1));
        let usual_per_second = per_unit(|unit| window.evidence_share * window.usual_rate[unit] * weight_now[unit]);
        // The shortest window needs the fewest dead letters.
        window.from = self.until;
        window.forecast.mean = usual_per_second.map(|rate| rate * CLUMP.seconds());
        let lifetime =
            if baseline.is_mature() { GATE_LIFETIME } else { GATE_LIFETIME.min(Span::from_millis(known_millis / 4)) };
        gate.configure(&window, usual_per_second, needed, self.until + lifetime);
    }

    /// The counts before a time, without expected batches.
    fn counts_before(&self, time: Time) -> Counts {
        let groups = self.groups.iter().filter(|group| group.end < time && !group.in_batch);
        groups.map(ClumpGroup::counts).fold([0.0; 2], add)
    }

    /// The window from `start` to the latest dead letter, with the counts `inside` it and `before` it.
    /// It is `None` if it clearly lacks the `needed` surprise, or if too little is known before it.
    fn window(&self, start: Time, inside: Counts, before: Counts, needed: f64) -> Option<InflowWindow> {
        let baseline = self.prior.baseline;
        let until = self.until;
        let from = (start - self.report_delay).min(until - SHORTEST_WINDOW);
        let unobserved = self.gaps.map(|gaps| self.unobserved_before(gaps, start)).unwrap_or_default();
        let weighted_from = baseline.weighted_time(from);
        let weighted_before = subtract(subtract(weighted_from, self.weighted_since), [unobserved.total; 2]);
        let weighted_inside = subtract(self.weighted_until, weighted_from);
        if !self.prior.could_be_surprising(before, weighted_before, inside, weighted_inside, needed) {
            return None;
        }
        let per_second =
            self.prior.update(before, weighted_before, (from - self.since).seconds() - unobserved.total)?;
        let known_clumps = baseline.observed[CLUMPS] + before[CLUMPS];
        let evidence_share = known_clumps / (known_clumps + PRIOR_CLUMPS);
        // A usual flow may be delivered in bursts, so a short window may hold the dead letters of a longer time.
        let extra_seconds =
            evidence_share * ((CLUMP.seconds() - (until - from).seconds()).max(0.0) + unobserved.just_before);
        let usual_rate = per_second.mean;
        let mean = per_unit(|unit| usual_rate[unit] * (weighted_inside[unit] + extra_seconds));
        let forecast = Forecast { mean, ..per_second };
        Some(InflowWindow { from: start, until, observed: inside, forecast, usual_rate, evidence_share, surprise: 0.0 })
    }

    /// The unobserved time before `start`. A gap does not count if the source has since delivered dead letters from it.
    fn unobserved_before(&self, gaps: &Periods, start: Time) -> UnobservedSeconds {
        let is_filled =
            |gap: &TimeRange| self.groups.iter().any(|group| group.start > gap.start && group.start < gap.end);
        let mut seconds = UnobservedSeconds::default();
        for gap in gaps.touching(self.since, start).filter(|gap| !is_filled(gap)) {
            seconds.total += (gap.end.min(start) - gap.start.max(self.since)).seconds();
            if start - self.report_delay - gap.end <= CATCH_UP_TIME {
                seconds.just_before += gap.length().seconds();
            }
        }
        seconds
    }
}

/// The baseline as a gamma prior on the current rate. The dead letters before a window then update it.
struct RatePrior<'a> {
    baseline: &'a Baseline,
    /// The shape of the gamma distribution: how many independent events the prior is worth.
    shape: Counts,
    rate: Counts,
    /// How many seconds of observation the prior is worth.
    seconds: Counts,
}

impl<'a> RatePrior<'a> {
    fn of(baseline: &'a Baseline) -> Self {
        let shape = per_unit(|unit| 1.0 / baseline.uncertainty(unit));
        let rate = per_unit(|unit| baseline.rate(unit));
        let seconds = per_unit(|unit| baseline.burstiness[unit] * shape[unit] / rate[unit]);
        Self { baseline, shape, rate, seconds }
    }

    /// A cheap test that rules out most windows. It uses a normal distribution, whose tail is thinner than the
    /// real one, so it overestimates the surprise.
    fn could_be_surprising(
        &self,
        before: Counts,
        weighted_before: Counts,
        inside: Counts,
        weighted_inside: Counts,
        needed: f64,
    ) -> bool {
        UNITS.into_iter().any(|unit| {
            let burstiness = self.baseline.burstiness[unit];
            let rate = (self.shape[unit] * burstiness + before[unit]) / (self.seconds[unit] + weighted_before[unit]);
            let mean = rate.min(MAX_CORRECTION * self.rate[unit]) * weighted_inside[unit];
            let variance = mean * (burstiness + UNCORRECTED_DRIFT * self.baseline.drift[unit] * mean);
            let excess = inside[unit] - 1.0 - mean;
            excess >= (MIN_RATIO - 1.0) * mean && excess * excess >= 2.0 * needed * variance
        })
    }

    /// The forecast for one weighted second, given the counts `before` the window and the time in which they came.
    fn update(&self, before: Counts, weighted_before: Counts, seconds_before: f64) -> Option<Forecast> {
        let baseline = self.baseline;
        if baseline.observed_seconds + seconds_before < MIN_KNOWN_SECONDS {
            return None;
        }
        let mut burstiness = baseline.burstiness;
        // A young baseline knows little about the size of clumps, so recent large clumps raise its burstiness.
        if !baseline.is_mature() && before[CLUMPS] > 0.0 {
            let share_between_clumps = 1.0 - before[CLUMPS] * CLUMP.seconds() / seconds_before.max(1.0);
            let trust = before[CLUMPS] / (before[CLUMPS] + baseline.observed[CLUMPS] + BURSTINESS_WEIGHT);
            let recent_burstiness = burstiness_of(share_between_clumps * before[DEATHS] / before[CLUMPS]);
            burstiness[DEATHS] += trust * (recent_burstiness - burstiness[DEATHS]).max(0.0);
        }
        let shape = per_unit(|unit| self.shape[unit] + before[unit] / burstiness[unit]);
        let mean = per_unit(|unit| {
            let usual = self.rate[unit];
            let seconds = weighted_before[unit].max(0.0) / burstiness[unit];
            let rate = shape[unit] / (self.shape[unit] / usual + seconds).max(1e-3);
            if baseline.is_mature() { rate.clamp(MIN_CORRECTION * usual, MAX_CORRECTION * usual) } else { rate }
        });
        let uncertainty = per_unit(|unit| 1.0 / shape[unit] + UNCORRECTED_DRIFT * baseline.drift[unit]);
        Some(Forecast { mean, burstiness, uncertainty })
    }
}
