//! Works out the band of usual counts that a chart shows behind a queue's dead letters. No alert depends on it.

use super::baseline::batches::batch_allowance;
use super::counts::DEATHS;
use super::queue::QueueInflow;
use crate::detect::context::RuleContext;
use crate::detect::periods::TimeRange;
use crate::model::Span;

/// How long a queue must be known before it gets a band. An earlier band would be mostly noise. An estimate.
const MIN_KNOWN_TIME: Span = Span::from_hours(1);
/// The height of the band above the expected count, in standard deviations. Three is the convention of control charts.
const DEVIATIONS: f64 = 3.0;

/// The number of dead letters that is usual in an interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Band {
    pub expected: f64,
    /// The most that would still be ordinary.
    pub upper: f64,
}

/// The band of one job type, or of the whole queue. It is `None` if too little is known.
pub fn band(queue: &QueueInflow, job_type: Option<&str>, period: TimeRange, context: RuleContext<'_>) -> Option<Band> {
    let now = context.now();
    let known_since = queue.known_since();
    if period.end <= known_since || now - known_since < MIN_KNOWN_TIME {
        return None;
    }
    let mut expected = 0.0;
    let mut variance = 0.0;
    let mut batches = 0.0;
    for (_, job) in queue.job_types.iter().filter(|(name, _)| job_type.is_none_or(|wanted| **name == wanted)) {
        let series = &job.series.all;
        let temporary;
        let baseline = match series.baseline.as_deref() {
            Some(baseline) if baseline.is_mature() => baseline,
            // A young baseline lacks the latest dead letters, so a temporary one is learned up to now.
            _ => {
                let start = series.training_period(known_since, queue.watched_since, now).start;
                temporary = series.learn(TimeRange { start, end: now }, None, &context.observation.gaps);
                &temporary
            }
        };
        let rate = baseline.observed_rate();
        let mean = rate[DEATHS] * baseline.weighted_seconds(period.start, period.end)[DEATHS];
        // A batch may come a little early or late, so it raises the top of the band and not the expected count.
        let batch = series.batch_finder(baseline, None, period.start).expected_batch(period.start, period.end, rate);
        batches += batch_allowance(batch.unwrap_or_default())[DEATHS];
        expected += mean;
        variance += mean * (baseline.burstiness[DEATHS] + baseline.uncertainty(DEATHS) * mean);
    }
    Some(Band { expected, upper: expected + DEVIATIONS * f64::sqrt(variance) + batches })
}
