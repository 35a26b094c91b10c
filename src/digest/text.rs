//! Puts a digest into words, for Slack and for the command line. The text is plain, and whoever shows it escapes it.

use super::report::{Digest, DigestBursts, DigestCause, DigestList, DigestQueue, OwnerDigest};
use crate::alerts::NoticeSection;
use crate::model::spelling::{count, counted, shorten};
use crate::model::{Name, Time, UNKNOWN};

/// The most lines under one heading. More would make the digest too long to read each day. The JSON has more.
const MAX_LINES: usize = 5;
/// The most characters of a cause's title, so that a line stays easy to scan.
const MAX_TITLE: usize = 120;

impl Digest {
    /// One line that says how much there is to read.
    pub fn title(&self) -> String {
        let total = |of_owner: fn(&OwnerDigest) -> usize| self.owners.iter().map(of_owner).sum::<usize>() as u64;
        let topics = [
            (total(|owner| owner.new_causes.total), "new cause", ""),
            (total(|owner| owner.slow_leaks.total), "slow leak", ""),
            (total(|owner| owner.recurring_bursts.total), "recurring burst", ""),
            (total(|owner| owner.expiring.total), "queue", " about to lose dead letters"),
            (total(|owner| owner.waiting.total), "queue", " to look at"),
            (self.unobserved_sources.len() as u64, "source", " out of sight"),
        ];
        let found = topics.into_iter().filter(|(total, ..)| *total > 0);
        let parts: Vec<_> = found.map(|(total, noun, rest)| format!("{}{rest}", counted(total, noun))).collect();
        let summary = if parts.is_empty() { "nothing to report".into() } else { parts.join(", ") };
        format!("Dead letter digest: {summary}")
    }

    /// The body: one section for each topic of each owner.
    pub fn sections(&self) -> Vec<NoticeSection> {
        let mut sections = Vec::new();
        if !self.unobserved_sources.is_empty() {
            let line = |source: &Name| format!("dlqd cannot see {source}, so this digest may be incomplete.");
            let lines = self.unobserved_sources.iter().map(line).collect();
            sections.push(NoticeSection { heading: "Sources out of sight".into(), lines });
        }
        let has_owners = self.owners.iter().any(|digest| digest.owner.is_some());
        let now = self.until;
        for digest in &self.owners {
            let topics = [
                ("About to expire", lines(&digest.expiring, |queue| expiring_line(queue, now))),
                ("Slow leaks", lines(&digest.slow_leaks, |cause| cause_line(cause, now))),
                ("New causes", lines(&digest.new_causes, |cause| cause_line(cause, now))),
                ("Recurring bursts", lines(&digest.recurring_bursts, bursts_line)),
                ("Waiting", lines(&digest.waiting, |queue| waiting_line(queue, now))),
            ];
            for (topic, lines) in topics.into_iter().filter(|(_, lines)| !lines.is_empty()) {
                let heading = match &digest.owner {
                    Some(owner) => format!("{owner} · {topic}"),
                    None if has_owners => format!("No owner · {topic}"),
                    None => topic.into(),
                };
                sections.push(NoticeSection { heading, lines });
            }
        }
        sections
    }
}

impl OwnerDigest {
    pub(super) fn entry_count(&self) -> usize {
        self.new_causes.total + self.slow_leaks.total + self.recurring_bursts.total + self.waiting.total
    }
}

fn lines<T>(list: &DigestList<T>, line: impl Fn(&T) -> String) -> Vec<String> {
    let mut lines: Vec<_> = list.entries.iter().take(MAX_LINES).map(line).collect();
    if list.total > lines.len() {
        lines.push(format!("And {} more.", list.total - lines.len()));
    }
    lines
}

fn cause_line(cause: &DigestCause, now: Time) -> String {
    let at_least = if cause.complete { "" } else { "at least " };
    let mut facts = vec![format!("{at_least}{}", counted(cause.dead_letters, "dead letter"))];
    match cause.failure_share {
        Some(share) if share < 0.001 => facts.push("under 0.1% of its jobs".into()),
        Some(share) => facts.push(format!("{:.1}% of its jobs", share * 100.0)),
        None => {}
    }
    match cause.usual {
        Some(usual) => facts.push(format!("usually {}", count(usual.round() as u64))),
        None => facts.push(format!("first seen {} ago", (now - cause.first_seen).rounded())),
    }
    if cause.alerted {
        facts.push("had an alert".into());
    }
    let title = shorten(&cause.title, MAX_TITLE);
    format!("{}: {}. {title} (cause {})", place(&cause.job_type, &cause.queue), facts.join(", "), cause.cause)
}

fn bursts_line(bursts: &DigestBursts) -> String {
    let title = bursts.title.as_ref().map(|title| format!(" {}", shorten(title, MAX_TITLE))).unwrap_or_default();
    format!(
        "{}: {} in {}, the largest with {}.{title}",
        place(&bursts.job_type, &bursts.queue),
        counted(bursts.dead_letters, "dead letter"),
        counted(bursts.bursts.into(), "burst"),
        count(bursts.largest),
    )
}

fn waiting_line(queue: &DigestQueue, now: Time) -> String {
    let oldest = queue.oldest_at.map(|at| format!(", the oldest for {}", (now - at).rounded())).unwrap_or_default();
    format!("{} on {}: {}{oldest}.", queue.queue, queue.source, depth(queue))
}

fn expiring_line(queue: &DigestQueue, now: Time) -> String {
    let when = match queue.expires_at {
        Some(at) if at > now => format!("in {}", (at - now).rounded()),
        _ => "at any moment".into(),
    };
    format!("{} on {}: {}. The broker starts to delete them {when}.", queue.queue, queue.source, depth(queue))
}

fn depth(queue: &DigestQueue) -> String {
    match queue.depth {
        Some(depth) if queue.depth_estimated => format!("about {}", counted(depth, "dead letter")),
        Some(depth) => counted(depth, "dead letter"),
        None => "the number of dead letters is unknown".into(),
    }
}

fn place(job_type: &Name, queue: &Name) -> String {
    if *job_type == UNKNOWN { queue.to_string() } else { format!("{job_type} in {queue}") }
}
