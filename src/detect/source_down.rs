//! The `source_down` rule. It fires when a source has been unreachable for `source_grace`, and resolves when the
//! source is observed again.

use super::alert_key::AlertKey;
use super::context::{RuleContext, RuleOutput};
use super::words;
use crate::model::{Evidence, Rule};

pub fn review(key: &AlertKey, context: RuleContext<'_>, output: &mut RuleOutput) {
    let now = context.now();
    let settings = key.settings(context.config, None);
    let grace = context.config.source_grace();
    // An outage starts anew when dlqd restarts, but a firing alert keeps its first start.
    let alert_start = output.alerts.problem_start(key, context.clock);
    if !settings.is_on(Rule::SourceDown) {
        output.alerts.resolve_as_disabled(key, context.clock);
    } else if let Some(outage) = &context.observation.outage {
        let since = alert_start.unwrap_or(outage.since);
        let down_for = now - since;
        if down_for < grace && !output.alerts.is_firing(key) {
            output.scheduler.schedule(key, since + grace, now);
            return;
        }
        let reason = outage.reason.as_ref().map(|why| format!(": {}", why.trim_end_matches('.'))).unwrap_or_default();
        let summary = format!("Out of reach for {}{reason}. Its dead letters go unwatched.", words::duration(down_for));
        let mut alert = key.new_alert(Rule::SourceDown, settings, summary);
        alert.evidence = Some(Evidence::of_limit(down_for.seconds(), grace.seconds(), since));
        output.alerts.raise(key, alert, context.clock);
    } else if context.observation.is_observed() {
        let after = alert_start.map(|since| format!(" after {}", words::duration(now - since))).unwrap_or_default();
        output.alerts.resolve(key, format!("Back in reach{after}."), context.clock);
    }
}
