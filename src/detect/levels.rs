//! The rules that compare what a queue holds with a limit: `depth`, `oldest_age` and `expiring`.
//!
//! The constants here are estimates. They are not fitted to real traffic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alert_key::AlertKey;
use super::config::RuleSettings;
use super::context::{RuleContext, RuleOutput};
use super::words;
use crate::model::{Evidence, Name, Rule, Span, Time};

const RULES: [Rule; 3] = [Rule::Depth, Rule::OldestAge, Rule::Expiring];
/// The most queues to check. It only limits memory.
const MAX_QUEUES: usize = 20_000;
/// How long a value must stay just within its limit before the alert resolves. A longer time delays the
/// resolution. A shorter time lets a value that hovers around the limit fire again and again.
const RESOLVE_DELAY: Span = Span::from_mins(1);
/// A value at or below this share of its limit resolves at once, with the same trade-off.
const CLEARLY_WITHIN: f64 = 0.8;
/// How long a source may take to report new values after it was unobserved. A longer time delays alerts. A shorter
/// time risks an alert from outdated values. It is also how often a value just within its limit is checked.
const REPORT_DELAY: Span = Span::from_secs(10);
/// The shortest time between rewrites of an alert about an age. A shorter time keeps its text more exact, but
/// runs more reviews.
const REWRITE_INTERVAL: Span = Span::from_mins(1);

/// The latest contents of each queue, by source and queue name.
#[derive(Default, Serialize, Deserialize)]
pub struct LevelRules(BTreeMap<(Name, Name), QueueLevel>);

/// What a source reports of a queue. `None` means unknown.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ReportedContents {
    pub depth: Option<u64>,
    pub oldest_at: Option<Time>,
    /// When retention or a TTL will delete the next dead letter. `None` with a known depth means never.
    pub expires_at: Option<Time>,
}

#[derive(Default, Serialize, Deserialize)]
struct QueueLevel {
    contents: ReportedContents,
    reported_at: Time,
    /// For each of `RULES`, since when the value of a firing alert has been back within its limit.
    within_since: [Option<Time>; 3],
    /// How many dead letters have expired since `expiring` last fired.
    expired: u64,
}

/// The result of comparing a value with its limit.
enum LimitCheck {
    /// The rule is turned off, or has no limit.
    Disabled,
    Unknown,
    Exceeded {
        summary: String,
        evidence: Evidence,
    },
    /// `exceeds_at` is when the value will pass the limit if no new report comes.
    Within {
        summary: String,
        clearly: bool,
        exceeds_at: Option<Time>,
    },
}

impl LevelRules {
    pub fn on_contents(
        &mut self,
        source: &Name,
        queue: &Name,
        contents: ReportedContents,
        context: RuleContext<'_>,
        output: &mut RuleOutput,
    ) {
        let names = (source.clone(), queue.clone());
        if self.0.len() >= MAX_QUEUES && !self.0.contains_key(&names) {
            return;
        }
        let level = self.0.entry(names).or_default();
        level.contents = contents;
        level.reported_at = context.now();
        for rule in RULES {
            self.review(&AlertKey::new(rule, source, Some(queue), None), context, output);
        }
    }

    pub fn on_expired(&mut self, source: &Name, queue: &Name, count: u64) {
        if let Some(level) = self.0.get_mut(&(source.clone(), queue.clone())) {
            level.expired = level.expired.saturating_add(count);
        }
    }

    /// The key of each rule on each queue.
    pub fn keys(&self) -> impl Iterator<Item = AlertKey> {
        self.0.keys().flat_map(|(source, queue)| RULES.map(|rule| AlertKey::new(rule, source, Some(queue), None)))
    }

    /// Forgets one queue, or all queues of the source.
    pub fn forget(&mut self, source: &Name, queue: Option<&Name>) {
        if let Some(queue) = queue {
            self.0.remove(&(source.clone(), queue.clone()));
        } else {
            self.0.retain(|(its_source, _), _| its_source != source);
        }
    }

    pub fn review(&mut self, key: &AlertKey, context: RuleContext<'_>, output: &mut RuleOutput) {
        let Some(level) = self.0.get_mut(&(key.source.clone(), key.queue.clone().unwrap_or_default())) else { return };
        let Some(rule_index) = RULES.iter().position(|rule| *rule == key.rule) else { return };
        if !context.observation.is_observed() {
            return;
        }
        let now = context.now();
        let gap_end = context.observation.last_gap_end();
        if level.reported_at < gap_end && now < gap_end + REPORT_DELAY {
            output.scheduler.schedule(key, gap_end + REPORT_DELAY, now);
            return;
        }
        let settings = key.settings(context.config, None);
        let check = match key.rule {
            Rule::Depth => level.check_depth(settings, now),
            Rule::OldestAge => level.check_oldest_age(settings, now),
            _ => level.check_expiring(settings, now),
        };
        match check {
            LimitCheck::Disabled => output.alerts.resolve_as_disabled(key, context.clock),
            LimitCheck::Unknown => {}
            LimitCheck::Exceeded { summary, mut evidence } => {
                level.within_since[rule_index] = None;
                if let Some(since) = output.alerts.problem_start(key, context.clock) {
                    evidence.since = since;
                } else if key.rule == Rule::Expiring {
                    level.expired = 0;
                }
                if key.rule != Rule::Depth {
                    // An age changes without a new report. The older the report, the less often it is rewritten.
                    let interval = REWRITE_INTERVAL.max(Span::from_millis((now - level.reported_at).millis() / 50));
                    output.scheduler.schedule(key, now + interval, now);
                }
                let mut alert = key.new_alert(key.rule, settings, summary);
                alert.evidence = Some(evidence);
                output.alerts.raise(key, alert, context.clock);
            }
            LimitCheck::Within { summary, clearly, exceeds_at } => {
                if output.alerts.is_firing(key) {
                    let since = *level.within_since[rule_index].get_or_insert(now);
                    if !clearly && context.observation.observed_between(since, now) < RESOLVE_DELAY {
                        output.scheduler.schedule(key, now + REPORT_DELAY, now);
                        return;
                    }
                    output.alerts.resolve(key, summary, context.clock);
                }
                if let Some(exceeds_at) = exceeds_at {
                    output.scheduler.schedule(key, exceeds_at, now);
                }
            }
        }
    }
}

impl QueueLevel {
    fn check_depth(&self, settings: RuleSettings<'_>, now: Time) -> LimitCheck {
        let Some(limit) = settings.depth() else { return LimitCheck::Disabled };
        let Some(depth) = self.contents.depth else { return LimitCheck::Unknown };
        let depth = depth as f64;
        let limit = limit as f64;
        let summary =
            |side| format!("Holds {}, {side} the limit of {}.", words::dead_letters(depth), words::number(limit));
        if depth > limit {
            LimitCheck::Exceeded { summary: summary("over"), evidence: Evidence::of_limit(depth, limit, now) }
        } else {
            LimitCheck::Within {
                summary: summary("within"),
                clearly: depth <= CLEARLY_WITHIN * limit,
                exceeds_at: None,
            }
        }
    }

    fn check_oldest_age(&self, settings: RuleSettings<'_>, now: Time) -> LimitCheck {
        let Some(limit) = settings.oldest_age() else { return LimitCheck::Disabled };
        if self.contents.depth == Some(0) {
            return LimitCheck::Within { summary: "The queue is empty.".into(), clearly: true, exceeds_at: None };
        }
        let Some(oldest) = self.contents.oldest_at else { return LimitCheck::Unknown };
        let age = now - oldest;
        let summary = |side| {
            format!(
                "The oldest dead letter has waited {}, {side} the limit of {}.",
                words::duration(age),
                limit.rounded()
            )
        };
        if age >= limit {
            let evidence = Evidence::of_limit(age.seconds(), limit.seconds(), oldest + limit);
            LimitCheck::Exceeded { summary: summary("past"), evidence }
        } else {
            let clearly = age.seconds() <= CLEARLY_WITHIN * limit.seconds();
            LimitCheck::Within { summary: summary("within"), clearly, exceeds_at: Some(oldest + limit) }
        }
    }

    fn check_expiring(&self, settings: RuleSettings<'_>, now: Time) -> LimitCheck {
        let Some(notice) = settings.expiring() else { return LimitCheck::Disabled };
        let expiry = if self.contents.depth == Some(0) { None } else { self.contents.expires_at };
        if expiry.is_none() && self.contents.depth.is_none() {
            return LimitCheck::Unknown;
        }
        if let Some(expiry) = expiry
            && expiry - now <= notice
        {
            let when = if expiry > now { format!("in {}", words::duration(expiry - now)) } else { "now".into() };
            return LimitCheck::Exceeded {
                summary: format!("Retention or a TTL starts deleting unresolved dead letters {when}."),
                evidence: Evidence::of_limit((expiry - now).seconds(), notice.seconds(), now),
            };
        }
        let deleted = match self.expired {
            0 => String::new(),
            count => format!(" It has deleted {} since this fired.", words::dead_letters(count as f64)),
        };
        LimitCheck::Within {
            summary: format!("Retention is no longer about to delete anything.{deleted}"),
            clearly: expiry.is_none_or(|expiry| CLEARLY_WITHIN * (expiry - now).seconds() >= notice.seconds()),
            exceeds_at: expiry.map(|expiry| expiry - notice),
        }
    }
}
