//! Offers the simulated shop to the daemon through the same traits as a real broker.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::simulation::{ReplayedJob, Simulation, payload_fields};
use crate::model::{Finding, Outcome, Span, Time};
use crate::sources::{
    Candidate, Delivery, Feed, Inventory, Item, Pending, Reach, Replayer, Selector, SoughtLetters, Source, SourceError,
    Survey,
};

/// The time between steps of the simulation. It is short enough that the demo looks live.
const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_SECOND: u64 = 10;

/// A handle on the simulation, shared by the watcher, replays and the story.
#[derive(Clone)]
pub struct SimulatedBroker(pub Arc<Mutex<Simulation>>);

struct SimulatedReplayer {
    broker: SimulatedBroker,
    queue: String,
}

impl SimulatedBroker {
    pub fn simulation(&self) -> MutexGuard<'_, Simulation> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Source for SimulatedBroker {
    fn broker(&self) -> &'static str {
        "a simulated broker"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        feed.up();
        for tick in 0.. {
            {
                let mut simulation = self.simulation();
                simulation.run(Time::now(), Span::from_secs(1), feed);
                if tick % TICKS_PER_SECOND == 0 {
                    simulation.staff_round(feed);
                    simulation.queues().for_each(|state| feed.queue(state));
                }
            }
            feed.commit().await?;
            if stop.run_until_cancelled(tokio::time::sleep(TICK)).await.is_none() {
                break;
            }
        }
        Ok(())
    }

    async fn scan(&self, _: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        let simulation = self.simulation();
        simulation.queues().for_each(|state| inventory.queue(state));
        simulation.dead.iter().for_each(|(id, dead)| dead.with_letter(*id, |letter| inventory.dead_letter(letter)));
        Ok(())
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        Ok(vec![Finding {
            queue: "notifications".into(),
            check: "remove_on_fail".into(),
            advice_only: false,
            problem: "Jobs are added with removeOnFail: { age: 604800 }, so a dead letter is deleted after a week."
                .into(),
            fix: "Set removeOnFail: false, and dismiss dead letters once they are dealt with.".into(),
        }])
    }

    async fn payload(&self, _: &str, sought: &SoughtLetters, feed: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        let found = self.simulation().dead.keys().copied().find(|id| sought.contains(&id.to_string(), feed));
        Ok(found.map(|id| serde_json::json!(BTreeMap::from(payload_fields(id))).to_string().into_bytes()))
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, _: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        match target {
            Some(_) => Err(SourceError::Refused("the demo replays only to the original queue".into())),
            None => Ok(Box::new(SimulatedReplayer { broker: self.clone(), queue: queue.into() })),
        }
    }
}

impl SimulatedReplayer {
    /// Takes the items out of the dead letter queue. With `run_again` they are replayed, and otherwise dismissed.
    fn take(&self, items: &[Item], run_again: bool) -> Vec<Delivery> {
        let mut simulation = self.broker.simulation();
        let take = |item: &Item| match item.locator.parse().ok().and_then(|id| simulation.dead.remove_entry(&id)) {
            Some((id, mut dead)) => {
                dead.replays += 1;
                if run_again {
                    simulation.replayed.push(ReplayedJob { id, dead, replay_id: Some(item.replay_id.clone()) });
                }
                Delivery::Done { receipt: String::new() }
            }
            None => Delivery::Skipped { reason: "no longer in the queue".into() },
        };
        items.iter().map(take).collect()
    }
}

#[async_trait]
impl Replayer for SimulatedReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        for (id, dead) in self.broker.simulation().dead.iter().filter(|(_, dead)| dead.job.queue == self.queue) {
            let locator = &id.to_string();
            let target = &self.queue;
            let replays = dead.replays;
            dead.with_letter(*id, |letter| {
                selector.consider(&Candidate { letter, locator, target, replays, obstacle: None })
            });
        }
        Ok(Survey::default())
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        Ok(self.take(items, true))
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        Ok(vec![None; pending.len()])
    }

    async fn waiting(&mut self, _: &str) -> Result<Option<u64>, SourceError> {
        Ok(Some(self.broker.simulation().replayed.len() as u64))
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        Ok(self.take(items, false))
    }
}
