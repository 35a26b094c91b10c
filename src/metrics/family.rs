//! Fills metric families directly. The crate's own vectors hash label values with no separator,
//! which would merge the series ("ab", "c") and ("a", "bc").

use prometheus::proto::{self, Bucket, Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::measures::Histogram;

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Series go to the family that was begun last.
#[derive(Default)]
pub struct Families(Vec<MetricFamily>);

impl Families {
    pub fn begin(&mut self, name: &str, kind: MetricType, help: &str) {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        self.0.push(family);
    }

    pub fn add(&mut self, labels: Labels<'_>, more: Labels<'_>, value: f64) {
        self.push(labels, more, |metric, kind| {
            if kind == MetricType::COUNTER {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
            }
        });
    }

    /// A histogram with no observation is left out: the time is not known there.
    pub fn add_histogram(&mut self, labels: Labels<'_>, more: Labels<'_>, histogram: &Histogram) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        if histogram.count() > 0 {
            let mut value = proto::Histogram::default();
            value.set_sample_count(histogram.count());
            value.set_sample_sum(histogram.sum);
            value.set_bucket(histogram.cumulative().map(bucket).collect());
            self.push(labels, more, |metric, _| metric.set_histogram(value));
        }
    }

    /// The encoder refuses an empty family.
    pub fn finish(mut self) -> Vec<MetricFamily> {
        self.0.retain(|family| !family.get_metric().is_empty());
        self.0
    }

    fn push(&mut self, labels: Labels<'_>, more: Labels<'_>, fill: impl FnOnce(&mut Metric, MetricType)) {
        let Some(family) = self.0.last_mut() else { return };
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().chain(more).map(pair).collect());
        fill(&mut metric, family.get_field_type());
        family.mut_metric().push(metric);
    }
}
