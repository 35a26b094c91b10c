//! What people and the daemon's tasks ask of the engine, other than to take in events.

use tracing::{info, warn};

use super::Engine;
use crate::alerts::{Matcher, Message, Notice, Silence};
use crate::ledger::Record;
use crate::measures::QueueTally;
use crate::model::{AlertState, CauseId, Fact, Finding, Name, PUSH, Span};
use crate::replay::{Command, ReplayError, Request, RunView};

impl Engine {
    pub fn silence(&mut self, matcher: Matcher, duration: Span, by: String, reason: String) -> Silence {
        let silence =
            Silence { id: format!("{:08x}", fastrand::u32(..)), matcher, until: self.now + duration, by, reason };
        info!("silence {} by {:?} until {}: {:?}", silence.id, silence.by, silence.until, silence.reason);
        self.outbox.silence(silence.clone(), &mut self.ledger.writes);
        silence
    }

    pub fn unsilence(&mut self, id: &str) -> Option<Silence> {
        self.outbox.unsilence(id, &mut self.ledger.writes)
    }

    /// False when no such cause is known.
    pub fn resolve_cause(&mut self, cause: CauseId, by: &str) -> bool {
        let known: foldhash::HashSet<&Name> = self
            .tally
            .queues(self.now)
            .flat_map(|queue| queue.series())
            .map(|(_, _, series)| &series.cause.id)
            .collect();
        for (forgotten, _) in self.resolved.extract_if(.., |id, _| !known.contains(id)) {
            self.ledger.writes.delete(Record::Resolved, forgotten);
        }
        let is_known = known.contains(&cause);
        if is_known {
            info!("cause {cause} marked as resolved by {by:?}");
            self.note(&PUSH.into(), Fact::CauseResolved { cause });
        }
        is_known
    }

    pub fn plan_replay(&mut self, request: Request, by: &str) -> Result<RunView, ReplayError> {
        let is = |wanted: &Option<Name>, name: &Name| wanted.as_ref().is_none_or(|wanted| wanted == name);
        let has_cause =
            |queue: &QueueTally| queue.series().any(|(_, _, series)| request.causes.contains(&series.cause.id));
        let queues: Vec<_> = (self.tally.queues(self.now))
            .filter(|queue| is(&request.source, &queue.source) && is(&request.queue, &queue.queue))
            .filter(|queue| request.queue.is_some() || has_cause(queue))
            .collect();
        let problem = match (&queues[..], &request.queue) {
            ([queue], _) if queue.source == PUSH => {
                "dlqd has no way to reach a queue whose events are pushed to it".into()
            }
            ([queue], _) if !self.config.sources.get(&queue.source).is_some_and(|source| source.allows_replay()) => {
                return Err(ReplayError::NotAllowed(queue.source.clone()));
            }
            ([queue], _) => {
                return self.replays.start(queue.source.clone(), queue.queue.clone(), request, by, self.now);
            }
            ([], Some(queue)) => format!("dlqd watches no queue named {queue:?}; dlqd status lists them"),
            ([], None) => "name a queue, or a cause that dlqd causes lists".into(),
            (several, _) => {
                let places: Vec<_> =
                    several.iter().map(|queue| format!("{} on {}", queue.queue, queue.source)).collect();
                format!("name the queue and the source: it could be {}", places.join(" or "))
            }
        };
        Err(ReplayError::Selection(problem))
    }

    pub fn steer_replay(
        &mut self,
        id: &str,
        command: Command,
        by: &str,
        groups: &[String],
    ) -> Result<RunView, ReplayError> {
        self.replays.command(id, command, by, groups, self.now)
    }

    pub fn set_findings(&mut self, name: &Name, findings: Option<Vec<Finding>>) {
        let Some(source) = self.sources.get_mut(name) else { return };
        let is_new = |finding: &&Finding| {
            !finding.advice_only && !source.findings.iter().flatten().any(|known| known == *finding)
        };
        if let count @ 1.. = findings.iter().flatten().filter(is_new).count() {
            warn!("{count} settings on {name} can lose dead letters: dlqd audit shows them, each with its fix");
        }
        source.findings = findings;
    }

    /// The next notices for a receiver, with the throttle that is in force by now.
    pub fn waiting_notices(&self, receiver: &str, limit: usize) -> Vec<Notice> {
        let mut notices = self.outbox.waiting(receiver, limit);
        let leases = if notices.is_empty() { Vec::new() } else { self.throttles.leases(self.now) };
        for notice in &mut notices {
            if let Message::Alert(data) = &mut notice.message
                && data.alert.state != AlertState::Resolved
            {
                let alert = &data.alert;
                let queue = alert.origin.as_ref().or(alert.queue.as_ref());
                let lease = leases.iter().find(|lease| Some(&lease.queue) == queue && lease.job_type == alert.job_type);
                data.admit = lease.map(|lease| lease.admit);
            }
        }
        notices
    }
}
