//! The sentences of a firing spike or regression.

use super::super::words::{dead_letters, length, number, percent};
use super::Scene;
use super::blame::Blame;
use super::history::slot_of;
use super::series::Series;
use super::trouble::Trouble;
use crate::model::{Evidence, Span};

/// With less history than this, a cause that is new to dlqd may be old to the team.
const KNOWS_THE_PAST: Span = Span::from_hours(1);
const SOON_AFTER: Span = Span::from_mins(5);

/// `of_cause` tells whether the series is the named cause's, or the whole job type's.
pub fn firing(
    series: &Series,
    trouble: &Trouble,
    of_cause: bool,
    evidence: &Evidence,
    blame: Option<&Blame>,
    scene: &Scene<'_>,
) -> String {
    let onset = trouble.onset;
    let unseen = series.history.range(0, slot_of(onset)).is_empty() && evidence.expected == 0.0;
    let new = of_cause && unseen && onset - scene.since.max(series.since) >= KNOWS_THE_PAST;
    let kind = if new {
        " with a new error"
    } else if of_cause {
        " with this error"
    } else {
        ""
    };
    let window = length(Span::from_millis((1000.0 * evidence.window_seconds.unwrap_or_default()) as i64));
    let usual = match evidence.expected {
        _ if new => String::new(),
        expected if trouble.batch > 0.0 => {
            format!(", where the batch at this time usually brings {}", number(expected))
        }
        0.0 => ", where there are usually none".into(),
        ..0.95 => ", where less than 1 is usual".into(),
        expected => format!(", where about {} would be usual", number(expected)),
    };
    let mut sentences = vec![format!("{}{kind} in the last {window}{usual}.", dead_letters(evidence.observed))];
    if let Some(fixed_at) = trouble.fixed_at {
        sentences.push(format!("It is back {} after it was marked as resolved.", length(onset - fixed_at)));
    }
    if let Some(share) = evidence.failure_share {
        sentences.push(format!("The share of jobs that fail is {}.", percent(share)));
    }
    match blame {
        Some(Blame { service: None, version, .. }) => {
            sentences.push(format!("It began with version {version}, which is new on these dead letters."));
        }
        Some(Blame { service: Some(service), version, at, .. }) if *at > onset => {
            sentences.push(format!("It began as {service} {version} was rolled out."));
        }
        Some(Blame { service: Some(service), version, at, .. }) => {
            sentences.push(format!("It began {} after {service} {version} was deployed.", length(onset - *at)));
        }
        None => sentences.extend(scene.deploys(onset, onset + SOON_AFTER).last().map(|(at, deploy)| {
            format!("It began {} before {} {} was announced.", length(at - onset), deploy.service, deploy.version)
        })),
    }
    sentences.join(" ")
}
