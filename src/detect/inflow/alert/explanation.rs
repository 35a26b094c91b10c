//! Chooses the cause and the deploy that an alert names, and builds the alert from them.
//!
//! Each change of the explanation sends an update to receivers. So the constants here trade naming the right cause
//! early against sending many updates. They are estimates, checked on simulated histories.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::scope::AlertScope;
use super::summary::{self, DescribedSeries, SuspectedDeploy};
use crate::detect::active_alerts::ActiveAlerts;
use crate::detect::alert_key::AlertKey;
use crate::detect::inflow::anomaly::job_series::{CauseSeries, JobSeries};
use crate::detect::inflow::anomaly::series::{InflowSeries, STALE_AFTER};
use crate::detect::inflow::blame::{self, Blame};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::DEATHS;
use crate::detect::inflow::evidence::{self, Doubt};
use crate::model::{Cause, CauseId, Evidence, Root, Rule, Span, Time, layout};

/// After an alert has been open for this long, a newly announced deploy no longer replaces the blamed one.
const BLAME_SETTLING_TIME: Span = Span::from_hours(1);
/// A cause without an anomaly of its own is named if its root brings this share of the job type's excess dead letters.
const MIN_CAUSE_SHARE: f64 = 0.3;
/// A cause replaces the named one if it has this many times as many excess dead letters.
const TAKEOVER_RATIO: f64 = 2.0;
/// After the named cause's anomaly has ended, another cause needs this many dead letters to replace it.
const MIN_SUCCESSOR_DEATHS: f64 = 20.0;

/// The times that describe how an alert began.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AlertStart {
    /// The time of the first anomaly's first dead letter.
    pub onset: Time,
    /// The time of the dead letter that made that anomaly certain.
    pub found_at: Time,
    /// When dlqd received that dead letter.
    pub opened_at: Time,
}

#[derive(Default, Serialize, Deserialize)]
pub struct InflowExplanation {
    /// The cause that the alert names.
    pub cause: Option<Arc<Cause>>,
    /// The time of the last dead letter that a named cause had during an anomaly of its own. It is `None` if only
    /// the whole job type has had an anomaly.
    last_anomalous_death_at: Option<Time>,
    pub blame: Option<Blame>,
    /// A deploy that the timing points to, but the other evidence does not.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    suspect: Option<SuspectedDeploy>,
    /// The most exact root among the causes that match the named one.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    root: Option<Root>,
}

impl InflowExplanation {
    pub fn names(&self, cause: &CauseId) -> bool {
        self.cause.as_ref().is_some_and(|named| named.id == *cause)
    }

    pub fn name(&mut self, cause: &Arc<Cause>) {
        self.cause = Some(cause.clone());
    }

    /// Whether the named cause no longer has a series, as after causes were regrouped.
    pub fn has_lost_its_cause(&self, job: &JobSeries) -> bool {
        self.cause.is_some() && self.named_cause(job).is_none()
    }

    /// The series that the alert describes: that of the named cause while it has an anomaly, or else any that has one.
    pub fn described_series<'a>(&self, scope: &AlertScope, job: &'a JobSeries) -> Option<DescribedSeries<'a>> {
        let describe = |series: &'a InflowSeries, is_named_cause| {
            Some(DescribedSeries { series, anomaly: series.anomaly.as_deref()?, is_named_cause })
        };
        let named = self.named_cause(job).and_then(|named| describe(&named.series, true));
        named.or_else(|| scope.series(job).find_map(|series| describe(series, false)))
    }

    /// The causes of the problem: those in the scope, and those with its root that are too rare for an anomaly.
    pub fn related_causes<'a>(
        &self,
        scope: &AlertScope,
        job: &'a JobSeries,
        onset: Time,
    ) -> impl Iterator<Item = &'a CauseSeries> {
        job.causes.iter().filter(move |known| {
            let is_straggler = known.series.anomaly.is_none() && known.series.last_death_at >= onset;
            scope.covers(known) || (is_straggler && known.has_matching_root(self.root.as_ref()))
        })
    }

    /// Brings the named cause, its root and the blame up to date.
    pub fn update(&mut self, scope: &AlertScope, job: &JobSeries, start: AlertStart, context: &SeriesContext<'_>) {
        let cause_changed = self.choose_cause(scope, job, start.onset);
        self.refine_root(scope, job, start.onset);
        let Some(described) = self.described_series(scope, job) else { return };
        let DescribedSeries { series, anomaly, is_named_cause } = described;
        // The anomaly that was explained has ended. What remains of the others does not change the blame.
        if self.last_anomalous_death_at.is_some() && !is_named_cause {
            return;
        }
        if cause_changed || self.blame.is_none() || context.now - start.opened_at < BLAME_SETTLING_TIME {
            // An anomaly that began after the alert's first one was found has a time of its own.
            let known_at = if anomaly.onset <= start.found_at { start.found_at } else { anomaly.found_at };
            let culprit = blame::find_culprit(series, anomaly, known_at, &job.versions, context);
            if let Some(culprit) = culprit {
                self.weigh(culprit, described, context);
            } else if cause_changed {
                self.blame = None;
                self.suspect = None;
            }
        }
    }

    /// Fires or updates the alert, or resolves it if the config has turned off the rule that would fire.
    pub fn raise(
        &self,
        scope: &AlertScope,
        job: &JobSeries,
        key: &AlertKey,
        context: &SeriesContext<'_>,
        alerts: &mut ActiveAlerts,
    ) {
        let Some(described) = self.described_series(scope, job) else { return };
        let DescribedSeries { series, anomaly, is_named_cause } = described;
        let is_explained = self.blame.is_some() || anomaly.marked_resolved_at.is_some();
        let rule =
            if is_explained && context.settings.is_on(Rule::Regression) { Rule::Regression } else { Rule::Spike };
        if !context.settings.is_on(rule) {
            alerts.resolve_as_disabled(key, context.rule.clock);
            return;
        }
        // The named cause has recovered. Its last figures stay, so that they never mix with those of other causes.
        if !is_named_cause && !scope.is_measured_by_total() && alerts.is_firing(key) {
            return;
        }
        let usual =
            anomaly.forecast(series.baseline.as_deref(), anomaly.onset - series.report_delay(), context.now, context);
        let evidence = Evidence {
            observed: anomaly.deaths,
            expected: anomaly.evidence_share * usual.mean[DEATHS] + anomaly.batch_deaths,
            window_seconds: Some((context.now - anomaly.onset).max(series.report_delay()).seconds()),
            since: anomaly.onset,
            failure_share: context.failure_share(anomaly.onset),
        };
        let blame = if rule == Rule::Regression { self.blame.as_ref() } else { None };
        let causes: Vec<CauseId> =
            self.related_causes(scope, job, anomaly.onset).map(|it| it.cause.id.clone()).collect();
        let mut sentences = summary::firing(described, self.cause.as_deref(), &evidence, context);
        sentences.extend(summary::other_errors(scope, causes.len()));
        sentences.extend(summary::deploy(anomaly.onset, blame, self.suspect.as_ref(), context));

        let mut alert = key.new_alert(rule, context.settings, sentences.join(" "));
        alert.origin = job.origin.clone();
        alert.evidence = Some(evidence);
        alert.root = self.root.clone();
        alert.returned_at = anomaly.comeback.map(|comeback| comeback.wall_time);
        if !scope.is_scattered {
            alert.causes = causes;
        }
        if let Some(cause) = &self.cause {
            alert.set_cause(cause);
        }
        if let Some(blame) = blame {
            alert.service = blame.service.clone();
            alert.version = Some(blame.version.clone());
            alert.deploy_url = blame.url.clone();
        }
        alerts.raise(key, alert, context.rule.clock);
    }

    /// Blames the deploy that the timing points to, unless there is a doubt. A deploy that was cleared stays cleared.
    fn weigh(&mut self, culprit: Blame, described: DescribedSeries<'_>, context: &SeriesContext<'_>) {
        let is_same = |known: &Blame| known.version == culprit.version;
        let earlier = self.suspect.take().filter(|it| is_same(&it.deploy) && it.doubt != Doubt::TooEarly);
        let found = || evidence::find_doubt(&culprit, self.root.as_ref()?, described.anomaly, context);
        let doubt = match earlier.map(|suspect| suspect.doubt).or_else(found) {
            // Blame that was given is taken back only for a real reason.
            Some(Doubt::TooEarly) if self.blame.as_ref().is_some_and(is_same) => None,
            doubt => doubt,
        };
        if let Some(doubt) = doubt {
            self.blame = None;
            self.suspect = Some(SuspectedDeploy { deploy: culprit, doubt });
        } else {
            self.blame = Some(culprit);
        }
    }

    /// Takes the named cause's root, or a more exact one that matches it.
    fn refine_root(&mut self, scope: &AlertScope, job: &JobSeries, onset: Time) {
        let Some(named) = self.named_cause(job) else { return };
        if !named.has_matching_root(self.root.as_ref()) {
            self.root = named.root.clone();
        }
        let Some(root) = &self.root else { return };
        // An everyday error that happens to match says nothing about this problem.
        let telling = self.related_causes(scope, job, onset).filter(|it| scope.covers(it) || it.active_since >= onset);
        let more_exact = telling.filter_map(|known| known.root.as_ref()).filter(|it| it.kind() < root.kind());
        if let Some(exact) = more_exact.filter(|exact| exact.matches(root)).min_by_key(|exact| exact.kind()) {
            self.root = Some(exact.clone());
        }
    }

    fn named_cause<'a>(&self, job: &'a JobSeries) -> Option<&'a CauseSeries> {
        let cause = self.cause.as_ref()?;
        job.causes.iter().find(|known| known.cause.id == cause.id)
    }

    /// Names the cause with the most excess dead letters, if it is clearly ahead of the one that is named now.
    /// Returns whether another cause is named, or the named cause has its first anomaly of its own.
    fn choose_cause(&mut self, scope: &AlertScope, job: &JobSeries, onset: Time) -> bool {
        // The dead letters beyond the usual number since the onset.
        let excess = |series: &InflowSeries| match &series.anomaly {
            Some(anomaly) => anomaly.deaths,
            None => {
                let usual_rate = series.baseline.as_ref().map_or(0.0, |baseline| baseline.observed_rate()[DEATHS]);
                series.recent.between(onset, Time::MAX)[DEATHS] - usual_rate * (job.all.last_death_at - onset).seconds()
            }
        };
        let came_back_at = |known: &CauseSeries| Some(known.series.anomaly.as_ref()?.comeback?.wall_time);
        let rank = |known: &CauseSeries| (came_back_at(known), known.series.anomaly.is_some(), excess(&known.series));
        // Until one of its causes has an anomaly, an alert may name any cause that is not another alert's.
        let candidates = job
            .causes
            .iter()
            .filter(|known| if scope.causes.is_empty() { known.series.anomaly.is_none() } else { scope.covers(known) });
        let Some(best) = candidates.clone().max_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
        else {
            return false;
        };
        let best_excess = excess(&best.series);
        let best_has_anomaly = best.series.anomaly.is_some();
        let named = self.named_cause(job);
        let had_anomaly = self.last_anomalous_death_at.is_some();
        let replaces = match named {
            Some(named) if named.cause.id == best.cause.id => false,
            // A cause that is back after it was marked as resolved is always named.
            _ if came_back_at(best).is_some() => true,
            Some(named) if named.series.anomaly.is_some() => best_excess > TAKEOVER_RATIO * excess(&named.series),
            // The named cause's anomaly has ended. A successor must have gone on well after that.
            _ if had_anomaly => {
                let outlasts = self.last_anomalous_death_at < Some(best.series.last_death_at - STALE_AFTER);
                best_has_anomaly && outlasts && best_excess >= MIN_SUCCESSOR_DEATHS
            }
            Some(named) => best_has_anomaly || best_excess > TAKEOVER_RATIO * excess(&named.series).max(1.0),
            None => {
                let is_main_cause = || {
                    let same_root = candidates.filter(|known| known.has_matching_root(best.root.as_ref()));
                    let root_excess = same_root.map(|known| excess(&known.series).max(0.0)).sum::<f64>();
                    root_excess.max(best_excess) >= (MIN_CAUSE_SHARE * excess(&job.all)).max(2.0)
                };
                best_has_anomaly || (self.cause.is_none() && is_main_cause())
            }
        };
        let chosen = if replaces { Some(best) } else { named };
        if let Some(CauseSeries { cause, series, .. }) = chosen {
            self.cause = Some(cause.clone());
            if series.anomaly.is_some() {
                self.last_anomalous_death_at = Some(series.last_death_at);
            }
        }
        replaces || had_anomaly != self.last_anomalous_death_at.is_some()
    }
}
