//! Writes the summary of a spike or regression: what was seen, what is usual, and what began or ended it.

use serde::{Deserialize, Serialize};

use super::scope::AlertScope;
use crate::detect::inflow::anomaly::bursts::{self, BurstVerdict};
use crate::detect::inflow::anomaly::ongoing::Anomaly;
use crate::detect::inflow::anomaly::series::InflowSeries;
use crate::detect::inflow::baseline::history::slot_at;
use crate::detect::inflow::blame::{Blame, Remedy};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::evidence::Doubt;
use crate::detect::words::{dead_letters, duration, number, percent};
use crate::model::spelling::counted;
use crate::model::{Cause, Deploy, Evidence, Span, Time};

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

/// A deploy that an alert mentions, and the reason why it is not blamed.
#[derive(Serialize, Deserialize)]
pub struct SuspectedDeploy {
    pub deploy: Blame,
    pub doubt: Doubt,
}

/// The sentences that say what was seen, and how that differs from what is usual.
pub fn firing(
    described: DescribedSeries<'_>,
    cause: Option<&Cause>,
    evidence: &Evidence,
    context: &SeriesContext<'_>,
) -> Vec<String> {
    let DescribedSeries { series, anomaly, is_named_cause } = described;
    // Dead letters whose errors dlqd has not read share one cause, but they need not share an error.
    let is_one_error = is_named_cause && cause.is_some_and(Cause::has_error);
    let mut sentences = vec![count_sentence(described, is_one_error, evidence, context)];
    if let Some(marked_at) = anomaly.marked_resolved_at {
        let after = anomaly.comeback.map_or(anomaly.onset - marked_at, |comeback| comeback.after_mark);
        sentences.push(format!("It is back {} after it was marked as resolved.", duration(after)));
    }
    match bursts::judge(series, anomaly, context) {
        BurstVerdict::Larger => sentences.push("It often comes in bursts, but this one is larger than those.".into()),
        BurstVerdict::Longer => sentences.push("It often comes in bursts, but this one is longer than those.".into()),
        BurstVerdict::Usual | BurstVerdict::NotComparable | BurstVerdict::HighFailureShare => {}
    }
    if let Some(share) = evidence.failure_share {
        sentences.push(format!("The share of jobs that fail is {}.", percent(share)));
    }
    sentences
}

/// The sentence on the errors that the alert covers besides the one that it names.
pub fn other_errors(scope: &AlertScope, causes: usize) -> Option<String> {
    if scope.is_scattered {
        return Some("Many different errors began together.".into());
    }
    (causes > 1).then(|| format!("This alert also covers {}.", counted(causes as u64 - 1, "related error")))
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

fn count_sentence(
    described: DescribedSeries<'_>,
    is_one_error: bool,
    evidence: &Evidence,
    context: &SeriesContext<'_>,
) -> String {
    let DescribedSeries { series, anomaly, .. } = described;
    let count = dead_letters(evidence.observed);
    let window = duration(Span::from_millis((1000.0 * evidence.window_seconds.unwrap_or_default()) as i64));
    let never_seen = series.history.range(0, slot_at(anomaly.onset)).is_empty() && evidence.expected == 0.0;
    let known_for = anomaly.onset - context.known_since.max(series.known_since);
    if is_one_error && never_seen && known_for >= HISTORY_TO_CALL_NEW {
        return format!("{count} with a new error in the last {window}.");
    }
    let of_cause = if is_one_error { " with this error" } else { "" };
    let usual = match evidence.expected {
        expected if anomaly.batch_deaths > 0.0 => format!("the batch at this time usually brings {}", number(expected)),
        0.0 => "there are usually none".into(),
        ..0.95 => "less than 1 is usual".into(),
        expected => format!("about {} would be usual", number(expected)),
    };
    format!("{count}{of_cause} in the last {window}, where {usual}.")
}

/// The sentence on the deploy that is blamed, or on one that is only mentioned.
pub fn deploy(
    onset: Time,
    blame: Option<&Blame>,
    suspect: Option<&SuspectedDeploy>,
    context: &SeriesContext<'_>,
) -> Option<String> {
    if let Some(SuspectedDeploy { deploy: suspected, doubt }) = suspect {
        let reason = match doubt {
            Doubt::TooEarly => "yet, because a dependency may be failing",
            Doubt::ServerRestart => "because the server that fails is restarting",
            Doubt::FailsOutsideScope => "because queues that it does not affect fail in the same way",
            Doubt::FailsInSeveralQueues => "because several queues fail in the same way",
            Doubt::FailedBeforeDeploy => "because another queue failed in the same way before it",
        };
        let what = if suspected.service.is_some() { "deploy" } else { "version" };
        return Some(format!("{} That {what} is not blamed {reason}.", deploy(onset, Some(suspected), None, context)?));
    }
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
