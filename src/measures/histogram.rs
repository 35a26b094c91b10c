//! The distribution of a length of time, such as the time from a job's first failure to its death.
//!
//! Each observation is counted twice: in a few wide buckets for Prometheus, and in narrow steps for percentiles.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Span;

/// The upper bounds of the buckets in seconds, from an instant failure to a week of backoff.
/// The ledger stores the counts by position, so changing a bound needs a migration.
const BUCKET_BOUNDS: [f64; 14] =
    [0.1, 0.5, 1.0, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 604_800.0];

/// The ratio between the two ends of a step. The middle of a step is then within 2.5% of any time in it.
/// A smaller ratio needs more steps: this one takes 47 for each factor of ten. Changing it needs a migration.
const STEP_RATIO: f64 = 1.05;

/// Counts of observed lengths of time. The ledger stores it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// The count in each bucket, and last the count above every bound. It is empty until the first observation.
    counts: Vec<u64>,
    /// The count in each step that has any. It lacks the observations of releases that kept only buckets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    steps: BTreeMap<u16, u64>,
    /// The sum of all observations, in seconds.
    pub sum: f64,
    #[serde(rename = "least")]
    shortest: f64,
    #[serde(rename = "most")]
    longest: f64,
}

impl Histogram {
    pub fn observe(&mut self, span: Span) {
        let seconds = span.seconds();
        self.extend_range(seconds, seconds);
        self.counts[BUCKET_BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
        *self.steps.entry(step_of(span)).or_default() += 1;
        self.sum += seconds;
    }

    /// Adds the observations of `other` to these.
    pub fn merge(&mut self, other: &Self) {
        if other.counts.is_empty() {
            return;
        }
        self.extend_range(other.shortest, other.longest);
        for (count, added) in self.counts.iter_mut().zip(&other.counts) {
            *count += added;
        }
        for (step, added) in &other.steps {
            *self.steps.entry(*step).or_default() += added;
        }
        self.sum += other.sum;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's upper bound, with the number of observations at or below it.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let running_totals = self.counts.iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        BUCKET_BOUNDS.into_iter().zip(running_totals)
    }

    /// Whether most observations are known only by their bucket, so that a quantile may be far off.
    pub fn is_coarse(&self) -> bool {
        self.count_in_steps() * 2 < self.count()
    }

    /// The time in seconds that this share of the observations did not exceed. `None` when there is no observation.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let seconds = if self.is_coarse() { self.quantile_of_buckets(share) } else { self.quantile_of_steps(share) }?;
        Some(seconds.max(self.shortest).min(self.longest))
    }

    fn count_in_steps(&self) -> u64 {
        self.steps.values().sum()
    }

    fn quantile_of_steps(&self, share: f64) -> Option<f64> {
        let rank = share * self.count_in_steps() as f64;
        let mut passed = 0;
        for (&step, count) in &self.steps {
            passed += count;
            if passed as f64 >= rank {
                return Some(middle_of_step(step));
            }
        }
        None
    }

    /// Interpolates within a bucket, as Prometheus does.
    fn quantile_of_buckets(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for (index, &count) in self.counts.iter().enumerate() {
            if count > 0 && rank <= count as f64 {
                let low = index.checked_sub(1).map_or(0.0, |before| BUCKET_BOUNDS[before]).max(self.shortest);
                let high = BUCKET_BOUNDS.get(index).map_or(self.longest, |bound| bound.min(self.longest));
                return Some(low + (high - low) * rank / count as f64);
            }
            rank -= count as f64;
        }
        None
    }

    fn extend_range(&mut self, shortest: f64, longest: f64) {
        if self.counts.is_empty() {
            self.counts = vec![0; BUCKET_BOUNDS.len() + 1];
            self.shortest = shortest;
            self.longest = longest;
        }
        self.shortest = self.shortest.min(shortest);
        self.longest = self.longest.max(longest);
    }
}

/// Step 0 holds a time of zero, and step 1 starts at one millisecond.
fn step_of(span: Span) -> u16 {
    match span.millis() {
        0 => 0,
        millis => 1 + (millis as f64).log(STEP_RATIO) as u16,
    }
}

/// The time in seconds that has the same relative distance to both ends of a step.
fn middle_of_step(step: u16) -> f64 {
    if step == 0 {
        return 0.0;
    }
    let end_millis = STEP_RATIO.powi(step.into());
    2.0 * end_millis / (1.0 + STEP_RATIO) / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn histogram_of(millis: &[i64]) -> Histogram {
        let mut histogram = Histogram::default();
        for time in millis {
            histogram.observe(Span::from_millis(*time));
        }
        histogram
    }

    #[test]
    fn a_quantile_stays_within_what_was_observed() {
        assert_eq!(Histogram::default().quantile(0.5), None);
        let mut histogram = histogram_of(&[70_000; 10]);
        assert_eq!(histogram.quantile(0.95), Some(70.0));
        histogram.observe(Span::from_days(30));
        assert!(histogram.quantile(1.0) <= Some(2_592_000.0));
        assert_eq!(histogram.cumulative().last(), Some((604_800.0, 10)));
    }

    #[test]
    fn a_quantile_is_within_two_and_a_half_percent_after_merging_and_storing() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cases = vec![[vec![0; 6], vec![3000; 65]].concat()];
        for size in 1..200 {
            cases.push((0..size).map(|_| 10f64.powf(random.f64() * 10.0) as i64).collect());
        }
        for mut millis in cases {
            let (first, second) = millis.split_at(millis.len() / 2);
            let mut merged = histogram_of(first);
            merged.merge(&histogram_of(second));
            let loaded: Histogram = serde_json::from_str(&serde_json::to_string(&merged).unwrap()).unwrap();
            millis.sort_unstable();
            for share in [0.5, 0.95] {
                let exact = millis[(share * millis.len() as f64).ceil() as usize - 1] as f64 / 1000.0;
                let found = loaded.quantile(share).unwrap();
                assert!((found - exact).abs() <= exact * 0.025, "{found} for {exact}");
            }
        }
    }

    #[test]
    fn a_stored_histogram_with_only_buckets_is_coarse_until_newer_observations_outnumber_it() {
        let stored = r#"{"counts":[0,0,0,2,0,0,0,0,0,0,0,0,0,0,0],"sum":6.0,"least":2.0,"most":4.0}"#;
        let mut histogram: Histogram = serde_json::from_str(stored).unwrap();
        assert_eq!((histogram.is_coarse(), histogram.quantile(0.5)), (true, Some(3.0)));
        histogram.merge(&histogram_of(&[3000; 3]));
        assert!(!histogram.is_coarse());
    }
}
