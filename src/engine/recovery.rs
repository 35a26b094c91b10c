//! Connects replay policies to the incidents, the replays and the outbox, and reports the replays that halt.

use std::mem;

use tracing::info;

use super::{Engine, setting};
use crate::alerts::{Audience, ReceiverConfig};
use crate::incidents::{EntryKind, IncidentPlace, TimelineEntry};
use crate::ledger::Record;
use crate::model::{Event, Fact, Inflow, Name, Outcome, QueuePatterns, SourceStatus};
use crate::recovery::{Recoveries, ReplayControl};
use crate::replay::{Command, PolicyOrigin, ReplayError, Request, RunView, Runs};

impl Engine {
    pub fn recoveries(&self) -> &Recoveries {
        &self.recoveries
    }

    /// Lets the policies take their next steps, and sends what they have to report.
    /// A policy's step and the replay that it starts are in one commit, so a crash cannot start a replay twice.
    pub(super) fn poll_recoveries(&mut self) {
        let config = self.config.clone();
        let now = self.now;
        let mut recoveries = mem::take(&mut self.recoveries);
        recoveries.follow_incidents(self.incidents.iter(), &config.replay.policies, now);
        let all_news = recoveries.poll(&config.replay.policies, self, now);
        recoveries.save(&mut self.ledger.writes);
        self.recoveries = recoveries;
        for news in all_news {
            info!("incident {}: {:?}", news.incident, news.text);
            let queues = QueuePatterns::exactly(news.places.iter().map(|place| (&*place.source, &*place.queue)));
            self.add_to_timeline(&news.incident, TimelineEntry::new(EntryKind::Replay, news.text).about(queues));
            if let Some(mut notice) = news.notice {
                notice.link = Some(self.incident_link(&news.incident));
                let wants = |receiver: &ReceiverConfig| {
                    receiver.min_severity.is_none_or(|least| least <= news.severity)
                        && news.places.iter().any(|place| receiver.wants_place(place))
                };
                let receivers = config.receivers.iter().filter(|(_, receiver)| wants(receiver));
                self.send_notice(notice, Audience::Receivers(receivers.map(|(name, _)| name.clone()).collect()));
            }
        }
    }

    /// Tells the receivers of its queues when a person's replay has halted, or is no longer halted.
    pub(super) fn report_halted_replays(&mut self) {
        for (run, mut notice) in self.halted_replays.poll(&self.replays, self.now) {
            self.ledger.writes.put(Record::Setting, setting::HALTED_REPLAYS, &self.halted_replays);
            notice.link = Some(format!("{}/replay?id={}", self.config.http.base_url(), run.id));
            let places = self.places_of(&run);
            self.send_notice(notice, Audience::Places(places));
        }
    }

    /// If `event` says that one of dlqd's replays failed, tells that replay what it died of.
    /// `earlier` are the events before it in its batch. Every source reports the death there.
    pub(super) fn credit_failed_replay(&mut self, event: &Event, earlier: &[Event]) {
        let Fact::Replay { queue, id, outcome: Outcome::Failed, replay_id: Some(replay_id), .. } = &event.fact else {
            return;
        };
        if !self.replays.awaits(replay_id) {
            return;
        }
        let death = earlier.iter().rev().find_map(|earlier| match &earlier.fact {
            Fact::DeadLetter(death) if death.queue == *queue && death.id == *id => Some(death),
            _ => None,
        });
        if let Some(death) = death {
            self.replays.on_failed_with(replay_id, &death.cause);
        }
    }

    /// The queues and job types of a replay, by which its receivers are chosen.
    fn places_of(&self, run: &RunView) -> Vec<IncidentPlace> {
        let mut places = Vec::new();
        for queue in &run.queues {
            let origin = self.totals.find(&queue.source, &queue.queue).and_then(|totals| totals.origin.clone());
            places.extend(run.plan.iter().flat_map(|plan| plan.job_types.keys()).map(|job_type| IncidentPlace {
                source: queue.source.clone(),
                queue: queue.queue.clone(),
                origin: origin.clone(),
                job_type: Some(job_type.as_str().into()),
                cause: None,
            }));
        }
        places
    }
}

impl ReplayControl for Engine {
    fn runs(&self) -> &Runs {
        &self.replays
    }

    fn is_source_up(&self, source: &Name) -> bool {
        self.sources.get(source).is_some_and(|source| source.status == SourceStatus::Up)
    }

    fn counts_by_depth(&self, source: &Name, queue: &Name) -> bool {
        self.totals.find(source, queue).is_some_and(|queue| queue.inflow == Inflow::LowerBound)
    }

    fn plan(&mut self, request: Request, origin: PolicyOrigin) -> Result<String, ReplayError> {
        Ok(self.plan_replay_for_policy(request, origin)?.id)
    }

    fn command(&mut self, run: &str, command: Command, policy: &Name) -> Result<(), ReplayError> {
        self.steer_replay(run, command, &format!("policy {policy}"), &[])?;
        Ok(())
    }
}
