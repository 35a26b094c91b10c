//! Carries out what replay runs ask for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Watched;
use crate::engine::{Engine, EngineHandle};
use crate::model::{Fact, Name, Time};
use crate::replay::{Action, PlannedItem, Planner, ReplayError, Run, RunState, RunView, Step};
use crate::sources::{Batch, Item, Replayer, SourceError};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Once a stage is sent, a run only waits for outcomes, and each poll is a commit.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const INFER_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

type Sources = watch::Receiver<BTreeMap<Name, Watched>>;

/// By source and queue. A run may hold messages that it passed over, and no other would see them until it lets go.
type Turns = Arc<Mutex<BTreeMap<(Name, Name), Arc<Mutex<()>>>>>;

/// Keeps one driver on each run that has work to do.
pub async fn drive_all(engine: EngineHandle, sources: Sources, stop: CancellationToken) {
    let mut active = engine.active_replays.clone();
    let mut drivers = JoinSet::new();
    let mut driven = BTreeMap::new();
    let turns = Turns::default();
    loop {
        for id in active.borrow_and_update().iter() {
            if !driven.values().any(|driven| driven == id) {
                let driver = Driver {
                    engine: engine.clone(),
                    sources: sources.clone(),
                    turns: turns.clone(),
                    id: id.clone(),
                    stop: stop.clone(),
                };
                driven.insert(drivers.spawn(driver.run()).id(), id.clone());
            }
        }
        tokio::select! {
            () = stop.cancelled() => break,
            changed = active.changed() => if changed.is_err() { break },
            Some(ended) = drivers.join_next_with_id() => {
                if ended.is_err() {
                    sleep(RETRY_INTERVAL).await;
                }
                driven.remove(&ended.map_or_else(|error| error.id(), |(task, ())| task));
            }
        }
    }
    while drivers.join_next().await.is_some() {}
}

struct Driver {
    engine: EngineHandle,
    sources: Sources,
    turns: Turns,
    id: String,
    stop: CancellationToken,
}

impl Driver {
    /// Ends when the run changes state, so that a paused one holds nothing on the broker.
    async fn run(self) {
        let Err(error) = self.attempt().await else { return };
        _ = self
            .edit(move |run, now| match error {
                SourceError::Stopping => {}
                SourceError::Unavailable(reason) if run.view.state == RunState::Running => {
                    run.view.reason = Some(reason)
                }
                error => run.on_refused(error.to_string(), now),
            })
            .await;
        self.stop.run_until_cancelled(sleep(RETRY_INTERVAL)).await;
    }

    async fn attempt(&self) -> Result<(), SourceError> {
        let (view, is_active) = self.poll_idle().await?;
        if !is_active {
            return Ok(());
        }
        let watched = self.sources.borrow().get(&view.source).cloned();
        let allowed = self.engine.config().sources.get(&view.source).map(|source| source.allows_replay());
        if allowed != Some(true) {
            return Err(SourceError::Refused(ReplayError::NotAllowed(view.source).to_string()));
        }
        let watched = watched.ok_or_else(|| SourceError::Unavailable("the source is being reloaded".into()))?;
        let turn = self.turns.lock().await.entry((view.source.clone(), view.queue.clone())).or_default().clone();
        let reads = matches!(view.state, RunState::Planning | RunState::Running);
        let _turn = if reads { Some(turn.lock().await) } else { None };
        let mut replayer =
            watched.source.replayer(&view.queue, view.request.target.as_deref(), watched.feed.fork()).await?;
        let result = match view.state {
            RunState::Planning => {
                self.stop.run_until_cancelled(self.plan(&view, &watched, &mut *replayer)).await.unwrap_or(Ok(()))
            }
            _ => self.drive(&view, &watched, &mut *replayer).await,
        };
        replayer.close().await;
        result
    }

    /// Lets a run that is not sending write off overdue outcomes, even while its broker cannot be opened.
    async fn poll_idle(&self) -> Result<(RunView, bool), SourceError> {
        let config = self.engine.config();
        self.edit(move |run, now| {
            if run.view.state != RunState::Running {
                run.poll(None, &config.replay, now);
            }
            (run.view.clone(), run.is_active())
        })
        .await
    }

    async fn plan(&self, view: &RunView, watched: &Watched, replayer: &mut dyn Replayer) -> Result<(), SourceError> {
        let mut planner = Planner::new(view.request.clone(), &self.engine.config().replay, watched.intake.clone());
        let survey = replayer.survey(&mut planner).await?;
        let (plan, items) = planner.finish(survey);
        let id = self.id.clone();
        let store = move |engine: &mut Engine| {
            engine.store_replay_items(&id, &items);
            let now = engine.now();
            _ = engine.edit_replay(&id).map(|run| run.on_planned(plan, now));
        };
        Ok(self.engine.call(store).await?)
    }

    async fn drive(&self, view: &RunView, watched: &Watched, replayer: &mut dyn Replayer) -> Result<(), SourceError> {
        let mut waiting = None;
        let mut looked_at = None::<Instant>;
        let mut sent_at = Instant::now();
        let is_current =
            || self.sources.borrow().get(&view.source).is_some_and(|now| Arc::ptr_eq(&now.feed, &watched.feed));
        while !self.stop.is_cancelled() && is_current() {
            if looked_at.is_none_or(|at| at.elapsed() >= INFER_INTERVAL) {
                self.infer(view, replayer).await?;
                waiting = None;
                for target in view.plan.iter().flat_map(|plan| plan.targets.keys()) {
                    waiting = waiting.max(replayer.waiting(target).await?);
                }
                looked_at = Some(Instant::now());
            }
            let id = self.id.clone();
            let config = self.engine.config();
            let state = view.state;
            let poll = move |engine: &mut Engine| {
                let now = engine.now();
                let run = engine.edit_replay(&id).ok().filter(|run| run.view.state == state);
                run.map_or(Step::Stop, |run| run.poll(waiting, &config.replay, now))
            };
            match self.engine.call_checked(poll).await? {
                // A crash now could forget that these were ever sent.
                (Step::Send { .. }, false) => {
                    return Err(SourceError::Unavailable("the ledger cannot be written".into()));
                }
                (Step::Send { positions, resent }, true) => {
                    self.send(view.request.action, positions, resent, replayer).await?;
                    sent_at = Instant::now();
                }
                (Step::Wait, _) => {
                    sleep(if sent_at.elapsed() < RETRY_INTERVAL { POLL_INTERVAL } else { IDLE_INTERVAL }).await
                }
                (Step::Plan | Step::Stop, _) => break,
            }
        }
        Ok(())
    }

    async fn send(
        &self,
        action: Action,
        positions: Vec<u64>,
        resent: bool,
        replayer: &mut dyn Replayer,
    ) -> Result<(), SourceError> {
        let id = self.id.clone();
        let wanted = positions.clone();
        let planned = self.engine.read(move |ledger| ledger.replay_items::<PlannedItem>(&id, &wanted)).await;
        let planned = planned.map_err(|error| SourceError::Refused(format!("cannot read the plan: {error}")))?;
        let items: Vec<Item> = (positions.iter().zip(&planned))
            .map(|(position, item)| Item {
                replay_id: Run::replay_id(&self.id, *position),
                locator: item.locator.clone(),
                resent,
            })
            .collect();
        let deliveries = match action {
            Action::Replay => replayer.send(&items).await?,
            Action::Dismiss => replayer.dismiss(&items).await?,
        };
        self.edit(move |run, now| {
            if !resent {
                run.on_not_tried(positions.get(deliveries.len()..).unwrap_or_default());
            }
            for ((position, item), delivery) in positions.into_iter().zip(planned).zip(deliveries) {
                run.on_sent(position, item.job_type, delivery, now);
            }
        })
        .await
    }

    async fn infer(&self, view: &RunView, replayer: &mut dyn Replayer) -> Result<(), SourceError> {
        let id = self.id.clone();
        let pending = move |engine: &mut Engine| engine.replays().get(&id).into_iter().flat_map(Run::pending).unzip();
        let (pending, job_types): (Vec<_>, Vec<_>) = self.engine.call(pending).await?;
        if pending.is_empty() {
            return Ok(());
        }
        let outcomes = replayer.infer(&pending).await?;
        let source = view.source.clone();
        let queue = view.queue.clone();
        let record = move |engine: &mut Engine| {
            let facts = (pending.into_iter().zip(job_types).zip(outcomes))
                .filter(|((item, _), _)| engine.replays().awaits(&item.replay_id))
                .filter_map(|((item, job_type), outcome)| {
                    let job_type = Some(job_type);
                    let replay_id = Some(item.replay_id);
                    Some((
                        engine.now(),
                        Fact::Replay { queue: queue.clone(), job_type, id: None, outcome: outcome?, replay_id },
                    ))
                })
                .collect();
            engine.ingest(&source, Batch { facts, ..Batch::default() });
        };
        Ok(self.engine.call(record).await?)
    }

    async fn edit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Run, Time) -> T + Send + 'static,
    ) -> Result<T, SourceError> {
        let id = self.id.clone();
        let edit = move |engine: &mut Engine| {
            let now = engine.now();
            engine.edit_replay(&id).map(|run| change(run, now))
        };
        self.engine.call(edit).await?.map_err(|error| SourceError::Refused(error.to_string()))
    }
}
