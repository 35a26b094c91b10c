//! Measures of surprise, in nats: a result with surprise `s` has a chance of at most `e^-s`.

use statrs::distribution::{DiscreteCDF, Hypergeometric};

/// For a count on either side of `mean`, whose variance is `mean + spread × mean²`.
/// This is the Chernoff exponent of the negative binomial, which needs only two logarithms.
pub fn surprise(count: f64, mean: f64, spread: f64) -> f64 {
    let mean = mean.max(1e-12);
    let shape = 1.0 / spread.max(1e-6);
    gain(count, mean) - gain(count + shape, mean + shape)
}

/// For two samples of (hits, trials) having one proportion: half the G statistic.
pub fn proportions_differ(first: (f64, f64), second: (f64, f64)) -> f64 {
    let pooled = (first.0 + second.0) / (first.1 + second.1);
    let misfit =
        |(hits, trials): (f64, f64)| gain(hits, trials * pooled) + gain(trials - hits, trials * (1.0 - pooled));
    misfit(first) + misfit(second)
}

/// For the later of two samples of (hits, trials) having so few hits: Fisher's exact test, one-sided.
pub fn proportion_fell(earlier: (f64, f64), later: (f64, f64)) -> f64 {
    let [earlier_hits, earlier_trials, hits, trials] =
        [earlier.0, earlier.1, later.0, later.1].map(|it| it.round() as u64);
    Hypergeometric::new(earlier_trials + trials, earlier_hits + hits, trials).map_or(0.0, |draws| -draws.cdf(hits).ln())
}

fn gain(count: f64, mean: f64) -> f64 {
    if count > 0.0 && mean > 0.0 { count * (count / mean).ln() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use statrs::distribution::NegativeBinomial;

    use super::*;

    #[test]
    fn surprise_bounds_the_exact_tail_closely() {
        for (count, mean, shape) in [(3, 0.01, 0.5), (12, 1.0, 8.0), (400, 100.0, 10.0)] {
            let exact = -NegativeBinomial::new(shape, shape / (shape + mean)).unwrap().sf(count - 1).ln();
            let bound = surprise(count as f64, mean, 1.0 / shape);
            assert!(bound <= exact && exact < bound + 4.0, "{count} of {mean}: {bound} against {exact}");
        }
    }

    #[test]
    fn a_fall_matches_fishers_tea_tasting() {
        assert!((proportion_fell((4.0, 4.0), (0.0, 4.0)) - 70f64.ln()).abs() < 1e-9);
    }

    #[test]
    fn proportions_match_the_g_test() {
        assert!((proportions_differ((45.0, 50.0), (20.0, 50.0)) - 14.84).abs() < 0.01);
        assert_eq!(proportions_differ((10.0, 10.0), (5.0, 5.0)), 0.0);
    }
}
