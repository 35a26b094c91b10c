//! A builder of Prometheus metric families.
//!
//! The `prometheus` crate's own vectors are not used, because they hash label values with no separator.
//! That would merge the series ("ab", "c") and ("a", "bc").

use prometheus::proto::{self, Bucket, Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::measures::Histogram;

/// Pairs of a label's name and its value.
type Labels<'a> = &'a [(&'a str, &'a str)];

/// The families of one scrape. Start a family, then add its series.
#[derive(Default)]
pub struct Families(Vec<MetricFamily>);

impl Families {
    pub fn start_counter(&mut self, name: &str, help: &str) {
        self.start(name, MetricType::COUNTER, help);
    }

    pub fn start_gauge(&mut self, name: &str, help: &str) {
        self.start(name, MetricType::GAUGE, help);
    }

    pub fn start_histogram(&mut self, name: &str, help: &str) {
        self.start(name, MetricType::HISTOGRAM, help);
    }

    /// Adds a series to the current counter or gauge. It has the labels of both lists.
    pub fn add(&mut self, labels: Labels<'_>, more_labels: Labels<'_>, value: f64) {
        let Some(family) = self.0.last_mut() else { return };
        let mut metric = metric_with(labels, more_labels);
        if family.get_field_type() == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        family.mut_metric().push(metric);
    }

    /// Adds a series to the current histogram. One with no observation is left out, because its times are unknown.
    pub fn add_histogram(&mut self, labels: Labels<'_>, more_labels: Labels<'_>, histogram: &Histogram) {
        let Some(family) = self.0.last_mut() else { return };
        if histogram.count() == 0 {
            return;
        }
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut value = proto::Histogram::default();
        value.set_sample_count(histogram.count());
        value.set_sample_sum(histogram.sum);
        value.set_bucket(histogram.cumulative().map(bucket).collect());
        let mut metric = metric_with(labels, more_labels);
        metric.set_histogram(value);
        family.mut_metric().push(metric);
    }

    /// Returns the families that have a series. The encoder refuses an empty one.
    pub fn finish(mut self) -> Vec<MetricFamily> {
        self.0.retain(|family| !family.get_metric().is_empty());
        self.0
    }

    fn start(&mut self, name: &str, kind: MetricType, help: &str) {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        self.0.push(family);
    }
}

fn metric_with(labels: Labels<'_>, more_labels: Labels<'_>) -> Metric {
    let pair = |(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).into());
        pair.set_value((*value).into());
        pair
    };
    Metric::from_label(labels.iter().chain(more_labels).map(pair).collect())
}
