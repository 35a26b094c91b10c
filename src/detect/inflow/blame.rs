//! Stage 3 of the inflow pipeline: finds the deploy or version that started an anomaly, and the deploy that ended it.
//!
//! The constants here trade missing the guilty deploy against blaming an innocent one. They are estimates. They
//! are checked on simulated histories, and not fitted to real traffic.

use serde::{Deserialize, Serialize};

use super::anomaly::ongoing::{Anomaly, CLOCK_TOLERANCE};
use super::anomaly::series::InflowSeries;
use super::context::SeriesContext;
use super::counts::{CLUMP, add};
use super::versions::SeenVersions;
use crate::detect::deploys::TimedDeploy;
use crate::detect::periods::TimeRange;
use crate::model::{Deploy, Name, Span, Time};

/// How long a deploy may take to cause failures, and how long its announcement may follow them.
const BLAME_WINDOW: Span = Span::from_mins(30);
/// How long after a deploy the last failures of the old version may still come.
const ROLLOUT_TIME: Span = Span::from_mins(10);
/// A deploy that is announced this soon after the last failure can still be what ended the anomaly.
const MIN_ANNOUNCEMENT_DELAY: Span = Span::from_secs(30);
/// A deploy is innocent if the dead letters before it already had this surprise, a chance of about 1 in 12.
const ALREADY_BEGUN_SURPRISE: f64 = 2.5;

/// The deploy or version that is blamed for an anomaly.
#[derive(Clone, Serialize, Deserialize)]
pub struct Blame {
    /// `None` if no deploy was announced, and the version is known only from the dead letters.
    pub service: Option<Name>,
    pub version: Name,
    pub url: Option<String>,
    pub at: Time,
}

/// The deploy that ended an anomaly.
pub struct Remedy<'a> {
    pub deploy: &'a Deploy,
    /// Whether it went back to a version from before the anomaly.
    pub is_rollback: bool,
}

/// Whether a version first appeared together with an anomaly.
#[derive(Clone, Copy, PartialEq)]
enum VersionAge {
    New,
    Old,
    /// No earlier dead letter is known to compare with.
    Unknown,
}

/// Finds what to blame for a series' anomaly. In order of preference, that is:
///
/// 1. the deploy of the version that the dead letters carry;
/// 2. a deploy shortly before the onset;
/// 3. a new version on the dead letters, whose deploy was not announced.
///
/// By `known_at` the job type was already known to have this problem, so a later deploy cannot be the second kind.
pub fn find_culprit(
    series: &InflowSeries,
    anomaly: &Anomaly,
    known_at: Time,
    job_versions: &SeenVersions,
    context: &SeriesContext<'_>,
) -> Option<Blame> {
    let blame = |TimedDeploy { at, deploy }: &TimedDeploy| Blame {
        service: Some(deploy.service.clone()),
        version: deploy.version.clone(),
        url: deploy.url.clone(),
        at: *at,
    };
    let by_time = || deploy_before_onset(series, anomaly, known_at, context).map(blame);
    let Some(version) = &anomaly.version else { return by_time() };

    let onset = anomaly.onset;
    let age = match version_age(job_versions, version, onset) {
        VersionAge::Unknown => version_age(context.queue_versions, version, onset),
        known => known,
    };
    let first_deploy = context.deploys(Time::EPOCH, context.now).filter(|it| it.deploy.version == *version).last();
    let Some(deploy) = first_deploy else {
        let at = job_versions.first_seen(version).unwrap_or(onset);
        let unannounced =
            || (age == VersionAge::New).then(|| Blame { service: None, version: version.clone(), url: None, at });
        return by_time().or_else(unannounced);
    };
    let is_guilty = if deploy.at <= onset {
        onset - deploy.at <= BLAME_WINDOW
    } else {
        // The announcement may come after the rollout began. But a later deploy of an old version is a rollback.
        deploy.at - anomaly.found_at <= BLAME_WINDOW && age != VersionAge::Old
    };
    if is_guilty { Some(blame(deploy)) } else { by_time() }
}

/// Finds the deploy that ended an anomaly. `death_interval` is the mean time between the anomaly's dead letters.
pub fn find_remedy<'a>(
    culprit: Option<&Blame>,
    anomaly: TimeRange,
    death_interval: Span,
    context: &'a SeriesContext<'_>,
) -> Option<Remedy<'a>> {
    // If dead letters were rare, the last one may have come well before the deploy.
    let delay = Span::from_millis(5 * death_interval.millis()).clamp(MIN_ANNOUNCEMENT_DELAY, ROLLOUT_TIME);
    let near_the_end = context.deploys((anomaly.end - ROLLOUT_TIME).max(anomaly.start), anomaly.end + delay);
    let is_culprit = |deploy: &Deploy| culprit.is_some_and(|culprit| culprit.version == deploy.version);
    let mut candidates = near_the_end.map(|it| &it.deploy).filter(|deploy| !is_culprit(deploy)).peekable();
    // A deploy of the blamed service is preferred to a later deploy of another service.
    let latest = candidates.peek().copied();
    let blamed_service = culprit.and_then(|culprit| culprit.service.as_ref());
    let deploy = candidates.find(|deploy| Some(&deploy.service) == blamed_service).or(latest)?;

    let mut earlier = context.deploys(Time::EPOCH, anomaly.start);
    let is_rollback = earlier.any(|old| old.deploy.service == deploy.service && old.deploy.version == deploy.version)
        || context.queue_versions.first_seen(&deploy.version).is_some_and(|first| first < anomaly.start);
    Some(Remedy { deploy, is_rollback })
}

/// The latest deploy before the anomaly began. One that names its queues is preferred to one that names none.
fn deploy_before_onset<'a>(
    series: &InflowSeries,
    anomaly: &Anomaly,
    known_at: Time,
    context: &'a SeriesContext<'_>,
) -> Option<&'a TimedDeploy> {
    let deploys = context.deploys(anomaly.onset - BLAME_WINDOW, known_at + CLOCK_TOLERANCE);
    let mut suspects = deploys.filter(|it| !had_begun_before(series, anomaly, it.at, context)).peekable();
    let latest = suspects.peek().copied();
    suspects.find(|it| !it.deploy.queues.is_empty()).or(latest)
}

/// Whether the dead letters before a deploy show that the anomaly had already begun.
fn had_begun_before(series: &InflowSeries, anomaly: &Anomaly, deployed_at: Time, context: &SeriesContext<'_>) -> bool {
    let deployed_at = deployed_at - CLOCK_TOLERANCE;
    if anomaly.found_at < deployed_at {
        return true;
    }
    let before_deploy = anomaly.first_groups.iter().rev().skip_while(|group| group.start >= deployed_at);
    let mut counts = [0.0; 2];
    for group in before_deploy.take_while(|group| group.start >= anomaly.onset) {
        // Of a group that spans the deploy, only the first dead letter is certain to be before it.
        counts = add(counts, if group.end < deployed_at { group.counts() } else { [1.0; 2] });
        let forecast = anomaly.forecast(series.baseline.as_deref(), group.start - CLUMP, deployed_at, context);
        if forecast.excess_surprise(counts) >= ALREADY_BEGUN_SURPRISE {
            return true;
        }
    }
    false
}

/// A version is new if it appeared shortly before the onset, and other versions were seen for longer before that.
fn version_age(versions: &SeenVersions, version: &Name, onset: Time) -> VersionAge {
    let Some(first_seen) = versions.first_seen(version) else { return VersionAge::Unknown };
    if onset - first_seen > BLAME_WINDOW {
        return VersionAge::Old;
    }
    match versions.earliest().filter(|earliest| *earliest < first_seen.min(onset)) {
        None => VersionAge::Unknown,
        Some(earliest) if onset - first_seen < first_seen - earliest => VersionAge::New,
        Some(_) => VersionAge::Old,
    }
}
