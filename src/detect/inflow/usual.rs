//! The band of usual counts that a chart shows.

use super::super::Band;
use super::super::sight::Watch;
use super::schedule::Schedule;
use super::{DEATHS, Inflow, each};
use crate::model::{Span, Time};

const LEAST_KNOWN: Span = Span::from_hours(1);
const DEVIATIONS: f64 = 3.0;

impl Inflow {
    pub fn usual(
        &self,
        source: &str,
        queue: &str,
        job_type: Option<&str>,
        (from, to): (Time, Time),
        watch: &Watch,
        now: Time,
    ) -> Option<Band> {
        let queue = self.queues.get(source)?.get(queue)?;
        let since = queue.since();
        if to <= since || now - since < LEAST_KNOWN {
            return None;
        }
        let mut expected = 0.0;
        let mut variance = 0.0;
        let mut batches = 0.0;
        for (_, job) in queue.jobs.iter().filter(|(name, _)| job_type.is_none_or(|wanted| **name == wanted)) {
            let series = &job.whole;
            let learned;
            let baseline = match series.baseline.as_deref() {
                Some(baseline) if baseline.is_mature() => baseline,
                _ => {
                    let start = series.learnable(since, queue.watched, now).0;
                    learned = series.learn((start, now), None, &watch.blind);
                    &learned
                }
            };
            let rate = each(|unit| baseline.seen[unit] / baseline.watched.max(1.0));
            let mean = rate[DEATHS] * baseline.busy_between(from, to)[DEATHS];
            let batch = series.schedule(baseline, None, from).batch(from, to, rate).unwrap_or_default();
            // A batch may come a little early or late, so it widens the band wherever it may fall.
            batches += Schedule::allowance(batch)[DEATHS];
            expected += mean;
            variance += mean * (baseline.burstiness[DEATHS] + baseline.doubt(DEATHS) * mean);
        }
        Some(Band { expected, upper: expected + DEVIATIONS * f64::sqrt(variance) + batches })
    }
}
