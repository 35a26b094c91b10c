//! The statistical tests that the rules use.
//!
//! Each returns a *surprise*: minus the natural logarithm of a probability. A result with surprise `s` happens by
//! chance with a probability of about `e^-s` or less. A surprise of 7 is one in a thousand, and 14 is one in a million.

use serde::{Deserialize, Serialize};
use statrs::distribution::{DiscreteCDF, Hypergeometric};

/// How many trials had a certain result.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Proportion {
    pub hits: f64,
    pub trials: f64,
}

impl Proportion {
    pub fn rate(self) -> f64 {
        self.hits / self.trials
    }
}

/// The surprise of a count above or below `mean`, if its variance is `mean + dispersion × mean²`.
///
/// This is the Chernoff bound of the negative binomial distribution, which needs only two logarithms.
pub fn count_surprise(count: f64, mean: f64, dispersion: f64) -> f64 {
    let mean = mean.max(1e-12);
    let shape = 1.0 / dispersion.max(1e-6);
    log_ratio_term(count, mean) - log_ratio_term(count + shape, mean + shape)
}

/// The surprise of two samples, if both have the same true rate. This is half the statistic of the G-test.
pub fn proportions_differ(first: Proportion, second: Proportion) -> f64 {
    let pooled = (first.hits + second.hits) / (first.trials + second.trials);
    let misfit = |Proportion { hits, trials }| {
        log_ratio_term(hits, trials * pooled) + log_ratio_term(trials - hits, trials * (1.0 - pooled))
    };
    misfit(first) + misfit(second)
}

/// The surprise of the later sample having so few hits, if the rate has not changed. This is Fisher's exact test,
/// one-sided.
pub fn proportion_fell(earlier: Proportion, later: Proportion) -> f64 {
    let whole = |value: f64| value.round() as u64;
    let all_trials = whole(earlier.trials) + whole(later.trials);
    let all_hits = whole(earlier.hits) + whole(later.hits);
    Hypergeometric::new(all_trials, all_hits, whole(later.trials))
        .map_or(0.0, |draws| -draws.cdf(whole(later.hits)).ln())
}

fn log_ratio_term(count: f64, mean: f64) -> f64 {
    if count > 0.0 && mean > 0.0 { count * (count / mean).ln() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use statrs::distribution::NegativeBinomial;

    use super::*;

    fn of(hits: f64, trials: f64) -> Proportion {
        Proportion { hits, trials }
    }

    #[test]
    fn surprise_bounds_the_exact_tail_closely() {
        for (count, mean, shape) in [(3, 0.01, 0.5), (12, 1.0, 8.0), (400, 100.0, 10.0)] {
            let exact = -NegativeBinomial::new(shape, shape / (shape + mean)).unwrap().sf(count - 1).ln();
            let bound = count_surprise(count as f64, mean, 1.0 / shape);
            assert!(bound <= exact && exact < bound + 4.0, "{count} of {mean}: {bound} against {exact}");
        }
    }

    #[test]
    fn a_fall_matches_fishers_tea_tasting() {
        assert!((proportion_fell(of(4.0, 4.0), of(0.0, 4.0)) - 70f64.ln()).abs() < 1e-9);
    }

    #[test]
    fn proportions_match_the_g_test() {
        assert!((proportions_differ(of(45.0, 50.0), of(20.0, 50.0)) - 14.84).abs() < 0.01);
        assert_eq!(proportions_differ(of(10.0, 10.0), of(5.0, 5.0)), 0.0);
    }
}
