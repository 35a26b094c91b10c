//! The `critical` rule, for job types that the config marks as critical.
//!
//! It fires when such a job type has `critical_threshold` dead letters within `critical_window`, however usual
//! that is. It resolves when the threshold has not been reached for one window.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alert_key::AlertKey;
use super::context::{RuleContext, RuleOutput};
use super::roots::root_of;
use super::running_total::RunningTotal;
use super::words;
use crate::model::{Alert, Death, Evidence, Name, OTHER, Rule, Span, Time};

/// The most job types with an alert of their own. It limits memory and the number of alerts. Further job types
/// share one alert for each source, under the name `other`.
const MAX_JOB_TYPES: usize = 1000;
/// The most causes that one alert reports as new. Each sends an update, so a flood of different errors must not.
const MAX_CAUSES: usize = 8;

/// The critical job types that have had a dead letter lately.
#[derive(Default, Serialize, Deserialize)]
pub struct CriticalRule(BTreeMap<AlertKey, CriticalJobType>);

#[derive(Default, Serialize, Deserialize)]
struct CriticalJobType {
    deaths: RunningTotal,
    /// When the threshold was last reached.
    threshold_reached: Option<Time>,
    /// When dlqd last saw one of its dead letters.
    last_seen: Time,
    /// The queue that producers write to, if that is another one.
    origin: Option<Name>,
}

impl CriticalRule {
    pub fn on_death(
        &mut self,
        source: &Name,
        death: &Death,
        at: Time,
        context: RuleContext<'_>,
        output: &mut RuleOutput,
    ) {
        let settings = context.config.settings(Some(&death.queue), death.origin.as_deref(), Some(&death.job_type));
        if !settings.critical() || !settings.is_on(Rule::Critical) {
            return;
        }
        let mut key = AlertKey::new(Rule::Critical, source, Some(&death.queue), Some(&death.job_type));
        if self.0.len() >= MAX_JOB_TYPES && !self.0.contains_key(&key) {
            key.queue = Some(OTHER.into());
            key.job_type = Some(OTHER.into());
        }
        let now = context.now();
        let window = settings.critical_window();
        let job_type = self.0.entry(key.clone()).or_default();
        job_type.last_seen = now;
        job_type.origin = death.origin.clone();
        // A dead letter that arrives out of order counts at the time of the latest one.
        let at = job_type.deaths.last_time().map_or(at, |last| at.max(last));
        job_type.deaths.add(at - Span::from_millis(1), at, death.count.into());
        output.scheduler.schedule(&key, now + window, now);

        let count = job_type.deaths.between(at - window, at).round();
        let threshold = settings.critical_threshold() as f64;
        // In a flood, the alert is rewritten once for each batch, and not for each dead letter.
        let is_known_cause = output.alerts.get(&key).is_some_and(|firing| !is_new_cause(firing, death));
        if count < threshold || (job_type.threshold_reached == Some(now) && is_known_cause) {
            return;
        }
        job_type.threshold_reached = Some(now);
        let since = output.alerts.problem_start(&key, context.clock).unwrap_or(at);
        let summary = if count == 1.0 {
            "A job of this critical type was dead-lettered.".into()
        } else {
            format!("{} of this critical job type within {}.", words::dead_letters(count), window.rounded())
        };
        let mut alert = key.new_alert(Rule::Critical, settings, summary);
        name_cause(&mut alert, output.alerts.get(&key), death);
        alert.origin = death.origin.clone();
        alert.evidence =
            Some(Evidence { window_seconds: Some(window.seconds()), ..Evidence::of_limit(count, threshold, since) });
        output.alerts.raise(&key, alert, context.clock);
    }

    /// Takes over an alert that fired before a restart and is missing from the restored state, so that it can resolve.
    pub fn adopt(&mut self, key: &AlertKey, origin: &Option<Name>, now: Time) {
        let new = || CriticalJobType { origin: origin.clone(), ..CriticalJobType::default() };
        let job_type = self.0.entry(key.clone()).or_insert_with(new);
        let threshold_reached = *job_type.threshold_reached.get_or_insert(now);
        job_type.last_seen = job_type.last_seen.max(threshold_reached);
    }

    pub fn forget(&mut self, should_forget: impl Fn(&AlertKey) -> bool) {
        self.0.retain(|key, _| !should_forget(key));
    }

    /// Resolves the alert and forgets the job type, each when its time has come.
    pub fn review(&mut self, key: &AlertKey, context: RuleContext<'_>, output: &mut RuleOutput) {
        let Some(job_type) = self.0.get_mut(key) else { return };
        let now = context.now();
        let settings = key.settings(context.config, job_type.origin.as_ref());
        let window = settings.critical_window();
        let is_shared_alert = key.job_type.as_deref() == Some(OTHER);
        if !is_shared_alert && (!settings.critical() || !settings.is_on(Rule::Critical)) {
            output.alerts.resolve_as_disabled(key, context.clock);
        }
        let is_firing = output.alerts.is_firing(key);
        let waited = match job_type.threshold_reached {
            Some(reached) if is_firing => context.observation.observed_between(reached, now),
            _ => now - job_type.last_seen,
        };
        if waited < window {
            // A firing alert of an unobserved source is reviewed when the source is back.
            if !is_firing || context.observation.is_observed() {
                output.scheduler.schedule(key, now + Span::from_millis(window.millis() - waited.millis()), now);
            }
        } else if now - job_type.last_seen >= window {
            output.alerts.resolve(key, format!("No more dead letters for {}.", window.rounded()), context.clock);
            self.0.remove(key);
        } else {
            output.alerts.resolve(key, format!("Under the threshold for {}.", window.rounded()), context.clock);
            output.scheduler.schedule(key, now + window, now);
        }
    }
}

/// Names the latest new cause in an alert. `firing` is the alert as it has been so far.
fn name_cause(alert: &mut Alert, firing: Option<&Alert>, death: &Death) {
    if let Some(firing) = firing {
        alert.cause = firing.cause.clone();
        alert.cause_title = firing.cause_title.clone();
        alert.nature = firing.nature;
        alert.root = firing.root.clone();
        alert.causes = firing.causes.clone();
    }
    if is_new_cause(alert, death) {
        alert.set_cause(&death.cause);
        alert.root = root_of(&death.cause, &death.error);
        alert.causes.push(death.cause.id.clone());
    }
}

fn is_new_cause(alert: &Alert, death: &Death) -> bool {
    alert.causes.len() < MAX_CAUSES && !alert.causes.contains(&death.cause.id)
}
