//! The simulated broker, behind the same seam as a real one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::world::World;
use crate::model::{Finding, Outcome, Span, Time};
use crate::sources::{
    Candidate, Delivery, Feed, Inventory, Item, Pending, Reach, Replayer, Selector, Source, SourceError, Survey,
};

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_SECOND: u64 = 10;

#[derive(Clone)]
pub struct Simulated(pub Arc<Mutex<World>>);

struct SimulatedReplayer {
    broker: Simulated,
    queue: String,
}

impl Simulated {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Source for Simulated {
    fn broker(&self) -> &'static str {
        "a simulated broker"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        feed.up();
        for tick in 0.. {
            {
                let mut world = self.world();
                world.run(Time::now(), Span::from_secs(1), feed);
                if tick % TICKS_PER_SECOND == 0 {
                    world.tidy(feed);
                    world.queues().for_each(|state| feed.queue(state));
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
        let world = self.world();
        world.queues().for_each(|state| inventory.queue(state));
        world.dead.iter().for_each(|(id, dead)| dead.show(*id, |letter| inventory.dead_letter(letter)));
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

    async fn replayer(&self, queue: &str, target: Option<&str>, _: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        match target {
            Some(_) => Err(SourceError::Refused("the demo replays only to the original queue".into())),
            None => Ok(Box::new(SimulatedReplayer { broker: self.clone(), queue: queue.into() })),
        }
    }
}

impl SimulatedReplayer {
    fn take(&self, items: &[Item], run_again: bool) -> Vec<Delivery> {
        let mut world = self.broker.world();
        let take = |item: &Item| match item.locator.parse().ok().and_then(|id| world.dead.remove_entry(&id)) {
            Some((id, mut dead)) => {
                dead.replays += 1;
                world.replayed.extend(run_again.then(|| (id, dead, Some(item.replay_id.clone()))));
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
        for (id, dead) in self.broker.world().dead.iter().filter(|(_, dead)| dead.job.queue == self.queue) {
            let locator = &id.to_string();
            let target = &self.queue;
            let replays = dead.replays;
            dead.show(*id, |letter| selector.consider(&Candidate { letter, locator, target, replays, obstacle: None }));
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
        Ok(Some(self.broker.world().replayed.len() as u64))
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        Ok(self.take(items, false))
    }
}
