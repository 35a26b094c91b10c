//! The `replay_drop` rule. It fires when the latest replays succeed much less often than the replays before them.
//!
//! Unless a comment says otherwise, the constants here are estimates. They are not fitted to real traffic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::active_alerts::ActiveAlerts;
use super::alert_key::AlertKey;
use super::context::{RuleContext, RuleOutput};
use super::stats::{Proportion, proportion_fell};
use super::words;
use crate::model::{Alert, Evidence, Rule, Span, Time};

/// The most queues and job types to track. It only limits memory.
const MAX_SERIES: usize = 4096;
/// The numbers of latest outcomes that are compared with the rest. Short windows find a steep drop early, and long
/// ones find a mild drop. Each further window is another chance of a false alert.
const WINDOWS: [u32; 8] = [10, 15, 20, 30, 40, 50, 75, 120];
/// The time of every fifth outcome is kept, to say when a drop began. Every window is a multiple of this.
const OUTCOMES_PER_TIMESTAMP: u64 = 5;
/// The fewest earlier outcomes that give a usual rate. Fewer would alert sooner, but against an unreliable rate.
const MIN_EARLIER_OUTCOMES: f64 = 10.0;
/// About how many outcomes the usual rate remembers. More make it steadier, but slower to follow a lasting change.
const REMEMBERED_OUTCOMES: f64 = 1000.0;
/// The smallest drop of the success rate that alerts. A smaller one would also alert on drops that matter little.
const MIN_DROP: f64 = 0.25;
/// The alert resolves when the rate is within this much of the usual rate. It is well below `MIN_DROP`, so that
/// the alert does not fire again at once.
const RECOVERED_WITHIN: f64 = MIN_DROP / 2.5;
/// The surprise that alerts at normal sensitivity: a chance of about 1 in 13,000. Less alerts sooner, and more
/// often by chance. It was raised from 8 during development, and equals the threshold for spikes.
const ALERT_SURPRISE: f64 = 9.5;
/// How many of the latest outcomes must show a recovery. Fewer would resolve sooner, and more often by luck.
const RECOVERY_WINDOW: u32 = 30;
/// The alert resolves after this long without a replay. A longer time keeps an outdated alert open.
const IDLE_TIMEOUT: Span = Span::from_hours(1);

/// The outcomes of each queue and job type that has had a replay.
#[derive(Default, Serialize, Deserialize)]
pub struct ReplayDropRule(BTreeMap<AlertKey, OutcomeSeries>);

#[derive(Default, Serialize, Deserialize)]
struct OutcomeSeries {
    /// One bit for each of the latest outcomes, set for a success. The lowest bit is the newest.
    latest: u128,
    /// How many bits of `latest` are in use.
    latest_count: u32,
    /// The successes among the outcomes that no longer fit into `latest`.
    older: Proportion,
    total_count: u64,
    /// The time of every `OUTCOMES_PER_TIMESTAMP`th outcome, oldest first.
    timestamps: Vec<Time>,
    last_outcome_at: Time,
    /// Set while the success rate is low.
    drop: Option<RateDrop>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct RateDrop {
    /// The success rate before the drop.
    usual_rate: f64,
    since: Time,
}

impl ReplayDropRule {
    /// Counts an outcome for its job type and for its whole queue, because pushed outcomes often name no job type.
    /// Only the first of the two to drop raises an alert.
    pub fn on_outcome(&mut self, key: AlertKey, succeeded: bool, context: RuleContext<'_>, output: &mut RuleOutput) {
        let queue_key = AlertKey { job_type: None, ..key.clone() };
        if key.job_type.is_some()
            && let Some(alert) = self.record(&key, succeeded, context, output)
            && !output.alerts.is_firing(&queue_key)
        {
            output.alerts.raise(&key, alert, context.clock);
        }
        if let Some(alert) = self.record(&queue_key, succeeded, context, output)
            && !is_firing_for_a_job_type(&queue_key, &output.alerts)
        {
            output.alerts.raise(&queue_key, alert, context.clock);
        }
    }

    /// Takes over an alert that fired before a restart and is missing from the restored state, so that it can resolve.
    pub fn adopt(&mut self, key: &AlertKey, alert: &Alert, context: RuleContext<'_>) {
        let new = || OutcomeSeries { last_outcome_at: context.now(), ..OutcomeSeries::default() };
        let drop = match &alert.evidence {
            Some(evidence) => {
                RateDrop { usual_rate: evidence.expected, since: context.clock.to_steady(evidence.since) }
            }
            None => RateDrop { usual_rate: 1.0, since: context.now() },
        };
        self.0.entry(key.clone()).or_insert_with(new).drop.get_or_insert(drop);
    }

    pub fn forget(&mut self, should_forget: impl Fn(&AlertKey) -> bool) {
        self.0.retain(|key, _| !should_forget(key));
    }

    /// Resolves the alert if its rule was turned off, or if there has been no replay for a long time.
    pub fn review(&mut self, key: &AlertKey, context: RuleContext<'_>, output: &mut RuleOutput) {
        let Some(series) = self.0.get_mut(key).filter(|series| series.drop.is_some()) else { return };
        if !key.settings(context.config, None).is_on(Rule::ReplayDrop) {
            output.alerts.resolve_as_disabled(key, context.clock);
        }
        let now = context.now();
        let idle = context.observation.observed_between(series.last_outcome_at, now);
        if idle >= IDLE_TIMEOUT {
            let summary =
                format!("No replay for {}, so whether they succeed again is unknown.", IDLE_TIMEOUT.rounded());
            output.alerts.resolve(key, summary, context.clock);
            series.end_drop();
        } else if context.observation.is_observed() {
            output.scheduler.schedule(key, now + Span::from_millis(IDLE_TIMEOUT.millis() - idle.millis()), now);
        }
    }

    /// Adds an outcome to one series, and resolves its alert if the rate has recovered. If a drop begins with this
    /// outcome, it returns the alert to raise.
    fn record(
        &mut self,
        key: &AlertKey,
        succeeded: bool,
        context: RuleContext<'_>,
        output: &mut RuleOutput,
    ) -> Option<Alert> {
        if self.0.len() >= MAX_SERIES && !self.0.contains_key(key) {
            self.make_room();
        }
        let now = context.now();
        let series = self.0.entry(key.clone()).or_default();
        series.push(succeeded, now);
        if let Some(drop) = series.drop {
            let newest = series.newest(RECOVERY_WINDOW);
            if series.latest_count >= RECOVERY_WINDOW && newest.rate() >= drop.usual_rate - RECOVERED_WITHIN {
                let summary = format!("Replays succeed again: {} of the last {}.", newest.hits, newest.trials);
                output.alerts.resolve(key, summary, context.clock);
                series.end_drop();
            }
            return None;
        }

        let settings = key.settings(context.config, None);
        let window = series.find_drop(ALERT_SURPRISE * settings.threshold_factor())?;
        let newest = series.newest(window);
        let RateDrop { usual_rate, since } = series.begin_drop(window, now);
        output.scheduler.schedule(key, now + IDLE_TIMEOUT, now);
        if !settings.is_on(Rule::ReplayDrop) {
            return None;
        }
        let summary = format!(
            "Only {} of the last {} replays succeeded ({}), over {}. Before that, {} did.",
            newest.hits,
            newest.trials,
            words::percent(newest.rate()),
            words::duration(now - since),
            words::percent(usual_rate),
        );
        let mut alert = key.new_alert(Rule::ReplayDrop, settings, summary);
        let window_seconds = Some((now - since).seconds());
        alert.evidence = Some(Evidence { window_seconds, ..Evidence::of_limit(newest.rate(), usual_rate, since) });
        Some(alert)
    }

    /// Forgets the half of the series with the fewest outcomes, but none that is in a drop.
    fn make_room(&mut self) {
        let rank = |series: &OutcomeSeries| (series.total_count, series.last_outcome_at);
        let mut ranks: Vec<_> = self.0.values().map(rank).collect();
        let (_, &mut median, _) = ranks.select_nth_unstable(MAX_SERIES / 2);
        self.0.retain(|_, series| series.drop.is_some() || rank(series) > median);
    }
}

fn is_firing_for_a_job_type(queue_key: &AlertKey, alerts: &ActiveAlerts) -> bool {
    // The keys of a queue's job types sort directly after the queue's own key.
    let next = alerts.firing.range(queue_key..).map(|(key, _)| key).find(|key| key.job_type.is_some());
    next.is_some_and(|key| AlertKey { job_type: None, ..key.clone() } == *queue_key)
}

impl OutcomeSeries {
    fn push(&mut self, succeeded: bool, now: Time) {
        if self.latest_count < u128::BITS {
            self.latest_count += 1;
        } else if self.drop.is_none() {
            let oldest = self.latest >> (u128::BITS - 1);
            let decay = (REMEMBERED_OUTCOMES / self.older.trials.max(1.0)).min(1.0);
            self.older.hits = self.older.hits * decay + oldest as f64;
            self.older.trials = self.older.trials * decay + 1.0;
        }
        self.latest = self.latest << 1 | u128::from(succeeded);
        if self.total_count.is_multiple_of(OUTCOMES_PER_TIMESTAMP) {
            let needed = (u64::from(u128::BITS) / OUTCOMES_PER_TIMESTAMP) as usize;
            self.timestamps.drain(..self.timestamps.len().saturating_sub(needed));
            self.timestamps.push(now);
        }
        self.total_count += 1;
        self.last_outcome_at = now;
    }

    /// The successes among the newest `window` outcomes.
    fn newest(&self, window: u32) -> Proportion {
        let window = window.min(self.latest_count);
        Proportion { hits: self.latest.unbounded_shl(u128::BITS - window).count_ones().into(), trials: window.into() }
    }

    /// The successes among all outcomes before the newest `window`.
    fn before(&self, window: u32) -> Proportion {
        let latest = self.newest(self.latest_count);
        let newest = self.newest(window);
        Proportion {
            hits: self.older.hits + latest.hits - newest.hits,
            trials: self.older.trials + latest.trials - newest.trials,
        }
    }

    /// The window with the most surprising drop, if that has at least the `needed` surprise.
    fn find_drop(&self, needed: f64) -> Option<u32> {
        let has_dropped = |&window: &u32| {
            let before = self.before(window);
            window <= self.latest_count
                && before.trials >= MIN_EARLIER_OUTCOMES
                && before.rate() - self.newest(window).rate() >= MIN_DROP
        };
        let with_surprise = |window| (window, proportion_fell(self.before(window), self.newest(window)));
        let drops = WINDOWS.into_iter().filter(has_dropped).map(with_surprise);
        let (window, surprise) = drops.max_by(|(_, a), (_, b)| a.total_cmp(b))?;
        (surprise >= needed).then_some(window)
    }

    /// Starts a drop that covers the newest `window` outcomes. They are kept out of the usual rate.
    fn begin_drop(&mut self, window: u32, now: Time) -> RateDrop {
        let first_timestamp = self.timestamps.len().saturating_sub(window as usize / OUTCOMES_PER_TIMESTAMP as usize);
        let since = self.timestamps.get(first_timestamp).copied().unwrap_or(now);
        self.older = self.before(window);
        self.latest_count = window;
        *self.drop.insert(RateDrop { usual_rate: self.older.rate(), since })
    }

    fn end_drop(&mut self) {
        self.latest_count = 0;
        self.drop = None;
    }
}
