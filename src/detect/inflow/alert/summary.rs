//! Writes the summary of a spike or regression: what was seen, what is usual, and what began or ended it.

use crate::detect::inflow::anomaly::ongoing::Anomaly;
use crate::detect::inflow::anomaly::series::InflowSeries;
use crate::detect::inflow::baseline::history::slot_at;
use crate::detect::inflow::blame::{Blame, Remedy};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::words::{dead_letters, duration, number, percent};
use crate::model::{Deploy, Evidence, Span, Time};

/// The history that is needed to call an error new. With less, an error that is new to dlqd may be well known to
/// the team. The value is an estimate.
const HISTORY_TO_CALL_NEW: Span = Span::from_hours(1);
/// A deploy this soon after the onset is mentioned but not blamed, because it may have been announced late.
/// A longer time mentions more unrelated deploys. The value is an estimate.
const MENTION_DEPLOY_WITHIN: Span = Span::from_mins(5);

/// The series whose anomaly an alert describes.
#[derive(Clone, Copy)]
pub struct DescribedSeries<'a> {
    pub series: &'a InflowSeries,
    pub anomaly: &'a Anomaly,
    /// Whether it is the series of the cause that the alert names.
    pub is_named_cause: bool,
}

/// The summary of a firing alert.
pub fn firing(
    described: DescribedSeries<'_>,
    evidence: &Evidence,
    blame: Option<&Blame>,
    context: &SeriesContext<'_>,
) -> String {
    let onset = described.anomaly.onset;
    let mut sentences = vec![count_sentence(described, evidence, context)];
    if let Some(marked_at) = described.anomaly.marked_resolved_at {
        sentences.push(format!("It is back {} after it was marked as resolved.", duration(onset - marked_at)));
    }
    if let Some(share) = evidence.failure_share {
        sentences.push(format!("The share of jobs that fail is {}.", percent(share)));
    }
    sentences.extend(deploy_sentence(onset, blame, context));
    sentences.join(" ")
}

/// The summary of a resolved alert.
pub fn resolved(remedy: Option<&Remedy<'_>>, jobs_succeed: bool, deaths: f64, lasted: Span) -> String {
    let how = match remedy {
        Some(Remedy { deploy: Deploy { service, version, .. }, is_rollback: true }) => {
            format!("Ended with the rollback of {service} to {version}")
        }
        Some(Remedy { deploy: Deploy { service, version, .. }, is_rollback: false }) => {
            format!("Ended with the deploy of {service} {version}")
        }
        None if jobs_succeed => "Jobs succeed again".into(),
        None => "Back to the usual rate".into(),
    };
    format!("{how}, after {} in {}.", dead_letters(deaths), duration(lasted))
}

fn count_sentence(described: DescribedSeries<'_>, evidence: &Evidence, context: &SeriesContext<'_>) -> String {
    let DescribedSeries { series, anomaly, is_named_cause } = described;
    let count = dead_letters(evidence.observed);
    let window = duration(Span::from_millis((1000.0 * evidence.window_seconds.unwrap_or_default()) as i64));
    let never_seen = series.history.range(0, slot_at(anomaly.onset)).is_empty() && evidence.expected == 0.0;
    let known_for = anomaly.onset - context.known_since.max(series.known_since);
    if is_named_cause && never_seen && known_for >= HISTORY_TO_CALL_NEW {
        return format!("{count} with a new error in the last {window}.");
    }
    let of_cause = if is_named_cause { " with this error" } else { "" };
    let usual = match evidence.expected {
        expected if anomaly.batch_deaths > 0.0 => format!("the batch at this time usually brings {}", number(expected)),
        0.0 => "there are usually none".into(),
        ..0.95 => "less than 1 is usual".into(),
        expected => format!("about {} would be usual", number(expected)),
    };
    format!("{count}{of_cause} in the last {window}, where {usual}.")
}

fn deploy_sentence(onset: Time, blame: Option<&Blame>, context: &SeriesContext<'_>) -> Option<String> {
    Some(match blame {
        Some(Blame { service: None, version, .. }) => {
            format!("It began with version {version}, which is new on these dead letters.")
        }
        Some(Blame { service: Some(service), version, at, .. }) if *at > onset => {
            format!("It began as {service} {version} was rolled out.")
        }
        Some(Blame { service: Some(service), version, at, .. }) => {
            format!("It began {} after {service} {version} was deployed.", duration(onset - *at))
        }
        None => {
            // The newest deploy comes first, so the last one is the earliest.
            let first = context.deploys(onset, onset + MENTION_DEPLOY_WITHIN).last()?;
            let Deploy { service, version, .. } = &first.deploy;
            format!("It began {} before {service} {version} was announced.", duration(first.at - onset))
        }
    })
}
