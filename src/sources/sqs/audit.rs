//! `dlqd audit` on SQS: finds the settings that lose dead letters, or that make them hard to deal with.
//!
//! It looks only at the attributes in a `RegionListing`, and does no I/O.

use super::discovery::{RegionListing, judge_name};
use super::queue::{RedrivePolicy, SqsQueue};
use crate::model::{Finding, Span};
use crate::sources::SourceConfig;
use crate::sources::format::queue_names::NameVerdict;

/// The longest retention that SQS allows.
const LONGEST_RETENTION: Span = Span::from_days(14);

/// The audit of one region.
struct RegionAudit<'a> {
    listing: &'a RegionListing,
    source: &'a SourceConfig,
    findings: Vec<Finding>,
}

pub fn audit(listing: &RegionListing, source: &SourceConfig) -> Vec<Finding> {
    let mut audit = RegionAudit { listing, source, findings: Vec::new() };
    for queue in listing.queues.values().filter(|queue| is_in_scope(queue, source)) {
        if listing.holds_dead_letters(&queue.name, source) {
            audit.check_dead_letter_queue(queue);
        } else {
            audit.check_work_queue(queue);
        }
    }
    for (name, reason) in listing.forbidden.iter().filter(|(name, _)| source.watches(name)) {
        let problem = format!("It was not checked, because {reason}.");
        audit.advice(name, "not_audited", problem, "Grant that permission, or exclude the queue.".into());
    }
    audit.findings
}

/// A queue is audited when the source watches it, or watches the queue that it redrives to.
fn is_in_scope(queue: &SqsQueue, source: &SourceConfig) -> bool {
    let feeds_watched = queue.redrive.as_ref().is_some_and(|policy| source.watches(&policy.target));
    source.watches(&queue.name) || (feeds_watched && !source.exclude.matches(&queue.name))
}

impl RegionAudit<'_> {
    fn check_dead_letter_queue(&mut self, queue: &SqsQueue) {
        let listing = self.listing;
        let feeders: Vec<_> = listing.feeders(&queue.name).collect();
        self.check_retention(queue, &feeders);
        if let Some(policy) = &queue.redrive {
            let problem = format!(
                "It has a redrive policy of its own. Each look at a message counts as a receive, so looking can move \
                 it to {}. dlqd will not read or replay this queue.",
                policy.target
            );
            self.advice(&queue.name, "dlq_has_redrive_policy", problem, set_attribute(queue, "RedrivePolicy=''"));
        }
        if feeders.len() > 1 {
            let problem = format!("{} work queues share it, so its alerts cannot say which one fails.", feeders.len());
            self.advice(&queue.name, "shared_dlq", problem, "Give each work queue its own dead letter queue.".into());
        }
    }

    fn check_retention(&mut self, queue: &SqsQueue, feeders: &[&SqsQueue]) {
        let Some(retention) = queue.retention else { return };
        let kept = retention.rounded();
        let raise = set_attribute(queue, &format!("MessageRetentionPeriod={}", LONGEST_RETENTION.millis() / 1000));
        let longest_keeper = feeders.iter().max_by_key(|feeder| feeder.retention);
        match longest_keeper {
            Some(feeder) if feeder.retention >= Some(retention) && !queue.is_fifo() => {
                let work = &feeder.name;
                let problem = format!(
                    "It keeps a message for {kept} from the first send, which is no longer than {work} does. \
                     A message that waited long in {work} is deleted soon after it arrives."
                );
                let fix =
                    if retention < LONGEST_RETENTION { raise } else { format!("Shorten the retention of {work}.") };
                self.loss(&queue.name, "dlq_retention_not_longer", problem, fix);
            }
            _ if retention < LONGEST_RETENTION => {
                let problem =
                    format!("It deletes each dead letter after {kept}, although SQS could keep it for 14 days.");
                self.advice(&queue.name, "dlq_retention", problem, raise);
            }
            _ => {}
        }
    }

    fn check_work_queue(&mut self, queue: &SqsQueue) {
        let name = &queue.name;
        match &queue.redrive {
            Some(policy) => self.check_policy(name, policy),
            None if judge_name(name) == NameVerdict::Doubtful => {
                let problem = "Its name suggests dead letters, but no redrive policy points to it. It is not watched.";
                let fix = "If it holds dead letters, add it to sqs.queues. If not, give it a redrive policy.";
                self.advice(name, "not_watched", problem.into(), fix.into());
            }
            None => {
                let problem = "It has no redrive policy. A message that always fails is tried again until retention \
                               deletes it, unless the consumer moves it to a dead letter queue.";
                let fix = "Create a dead letter queue, and name it in this queue's RedrivePolicy.";
                self.loss(name, "no_redrive_policy", problem.into(), fix.into());
            }
        }
    }

    fn check_policy(&mut self, name: &str, policy: &RedrivePolicy) {
        let target = &policy.target;
        let is_listed = self.listing.queues.contains_key(target) || self.listing.forbidden.contains_key(target);
        let would_be_listed = self.source.sqs.prefix.as_ref().is_none_or(|prefix| target.starts_with(prefix));
        if !is_listed && would_be_listed {
            let problem = format!("Its redrive policy points to {target}, which does not exist.");
            self.loss(name, "missing_dlq", problem, format!("Create {target}, or change the policy."));
        } else if !is_listed {
            let problem = format!("Its dead letters go to {target}, which sqs.prefix leaves out.");
            self.advice(name, "not_watched", problem, "Shorten or remove sqs.prefix.".into());
        }
        if policy.max_receives == 1 {
            let problem = "Its maxReceiveCount is 1, so one timeout or one restart of a consumer makes a dead letter.";
            self.advice(name, "no_retries", problem.into(), "Raise maxReceiveCount to 3 or more.".into());
        }
    }

    fn loss(&mut self, queue: &str, check: &str, problem: String, fix: String) {
        self.findings.push(Finding { queue: queue.into(), check: check.into(), advice_only: false, problem, fix });
    }

    fn advice(&mut self, queue: &str, check: &str, problem: String, fix: String) {
        self.findings.push(Finding { queue: queue.into(), check: check.into(), advice_only: true, problem, fix });
    }
}

/// The command that changes an attribute. It looks the URL up by name, because a URL holds the account's id.
fn set_attribute(queue: &SqsQueue, attribute: &str) -> String {
    let url = format!("$(aws sqs get-queue-url --queue-name {} --output text)", queue.name);
    format!("aws sqs set-queue-attributes --queue-url \"{url}\" --attributes {attribute}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(name: &str, retention_days: i64, redrives_to: Option<&str>) -> SqsQueue {
        let redrive = redrives_to.map(|target| RedrivePolicy { target: target.into(), max_receives: 5 });
        SqsQueue { name: name.into(), retention: Some(Span::from_days(retention_days)), redrive, ..SqsQueue::default() }
    }

    fn checks<const N: usize>(queues: [SqsQueue; N]) -> Vec<String> {
        let mut listing = RegionListing::default();
        for queue in queues {
            listing.add(queue);
        }
        let findings = audit(&listing, &SourceConfig::default());
        findings.iter().map(|finding| format!("{} {}", finding.queue, finding.check)).collect()
    }

    #[test]
    fn a_sound_pair_has_no_finding() {
        assert!(checks([queue("a", 4, Some("b")), queue("b", 14, None)]).is_empty());
    }

    #[test]
    fn equal_retention_loses_dead_letters_on_a_standard_queue_only() {
        assert_eq!(checks([queue("a", 4, Some("b")), queue("b", 4, None)]), ["b dlq_retention_not_longer"]);
        assert_eq!(checks([queue("a.fifo", 4, Some("b.fifo")), queue("b.fifo", 4, None)]), ["b.fifo dlq_retention"]);
    }

    #[test]
    fn a_queue_without_a_working_policy_is_named() {
        let found = checks([queue("a", 4, None), queue("b", 4, Some("gone")), queue("c-failed.fifo", 4, None)]);
        assert_eq!(found, ["a no_redrive_policy", "b missing_dlq", "c-failed.fifo not_watched"]);
    }

    #[test]
    fn a_shared_queue_and_one_that_redrives_get_advice() {
        let found = checks([queue("a", 4, Some("c")), queue("b", 4, Some("c")), queue("c", 14, Some("a-dlq"))]);
        assert_eq!(found, ["c dlq_has_redrive_policy", "c shared_dlq"]);
    }
}
