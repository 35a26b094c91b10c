use serde::{Deserialize, Serialize};

use crate::model::Span;

/// Upper bounds in seconds, from an instant failure to a week of backoff. Counts are stored by position.
pub const BOUNDS: [f64; 14] =
    [0.1, 0.5, 1.0, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 604_800.0];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// Not cumulative. Empty until the first observation; then the last is for what is above every bound.
    counts: Vec<u64>,
    pub sum: f64,
    least: f64,
    most: f64,
}

impl Histogram {
    pub fn observe(&mut self, span: Span) {
        let seconds = span.seconds();
        self.widen(seconds, seconds);
        self.counts[BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
        self.sum += seconds;
    }

    pub fn merge(&mut self, other: &Self) {
        if !other.counts.is_empty() {
            self.widen(other.least, other.most);
            self.counts.iter_mut().zip(&other.counts).for_each(|(mine, theirs)| *mine += theirs);
            self.sum += other.sum;
        }
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bound with how many observations are at or below it.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS.into_iter().zip(self.counts.iter().scan(0, |below, count| {
            *below += count;
            Some(*below)
        }))
    }

    /// Interpolates within a bucket, as Prometheus does, but never beyond what was observed.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for (index, &count) in self.counts.iter().enumerate() {
            if count > 0 && rank <= count as f64 {
                let low = index.checked_sub(1).map_or(0.0, |before| BOUNDS[before]).max(self.least);
                let high = BOUNDS.get(index).map_or(self.most, |bound| bound.min(self.most));
                return Some(low + (high - low) * rank / count as f64);
            }
            rank -= count as f64;
        }
        None
    }

    fn widen(&mut self, least: f64, most: f64) {
        if self.counts.is_empty() {
            *self = Self { counts: vec![0; BOUNDS.len() + 1], sum: 0.0, least, most };
        }
        self.least = self.least.min(least);
        self.most = self.most.max(most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_stays_within_what_was_observed() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(0.5), None);
        (0..10).for_each(|_| histogram.observe(Span::from_secs(70)));
        assert_eq!(histogram.quantile(0.95), Some(70.0));
        histogram.observe(Span::from_days(30));
        assert_eq!(histogram.quantile(1.0), Some(2_592_000.0));
        assert_eq!(histogram.cumulative().last(), Some((604_800.0, 10)));
    }
}
