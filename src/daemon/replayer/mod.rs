//! Drives replays: asks each run for its next step, carries that out on the broker, and reports back to the engine.

mod planning;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::engine::{Engine, EngineHandle};
use crate::letters::LetterStatus;
use crate::model::{Fact, Name, PUSH, Time};
use crate::replay::{Action, PendingReplay, PlannedItem, ReplayError, Run, RunState, RunView, Step};
use crate::sources::{Batch, Delivery, Item, OpenSource, OpenSources, Pending, Replayer, SourceError};

/// How often a run that is sending is asked for its next step. More often gives a smoother rate, but each is a commit.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often a run that only waits for outcomes is asked. Less often saves commits, but delays the next stage.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long after its latest send a run counts as idle. It is above the gap between sends at any usual rate.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// How often the broker is asked for outcomes and queue lengths. More often is quicker, but takes time from sending.
const BROKER_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The pause after an error. A shorter one recovers sooner, but presses on a broker that is in trouble.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A lock for each source and queue. On some brokers a run hides the messages that it has passed over, so only one
/// run at a time may read a queue.
type QueueLocks = Arc<Mutex<BTreeMap<(Name, Name), Arc<Mutex<()>>>>>;

/// Keeps one driver on each run that has work to do, until `stop`.
pub async fn drive_all(engine: EngineHandle, sources: OpenSources, stop: CancellationToken) {
    let mut active = engine.active_replays.clone();
    let mut drivers = JoinSet::new();
    let mut run_of_task = BTreeMap::new();
    let locks = QueueLocks::default();
    loop {
        for id in active.borrow_and_update().iter() {
            if run_of_task.values().any(|driven| driven == id) {
                continue;
            }
            let driver = ReplayDriver {
                engine: engine.clone(),
                sources: sources.clone(),
                locks: locks.clone(),
                id: id.clone(),
                stop: stop.clone(),
            };
            let task = drivers.spawn(driver.run());
            run_of_task.insert(task.id(), id.clone());
        }
        tokio::select! {
            () = stop.cancelled() => break,
            changed = active.changed() => if changed.is_err() { break },
            Some(ended) = drivers.join_next_with_id() => {
                let task = match ended {
                    Ok((task, ())) => task,
                    Err(panic) => {
                        sleep(RETRY_INTERVAL).await;
                        panic.id()
                    }
                };
                run_of_task.remove(&task);
            }
        }
    }
    while drivers.join_next().await.is_some() {}
}

/// The task that works on one run while it stays in one state, and at one queue.
struct ReplayDriver {
    engine: EngineHandle,
    sources: OpenSources,
    locks: QueueLocks,
    id: String,
    stop: CancellationToken,
}

impl ReplayDriver {
    /// Ends when the run changes state, so that a paused run holds nothing on the broker.
    /// `drive_all` starts another driver if there is more to do.
    async fn run(self) {
        let Err(error) = self.attempt().await else { return };
        let report = move |run: &mut Run, now: Time| match error {
            SourceError::Stopping => {}
            SourceError::Unavailable(reason) => run.on_unavailable(reason, now),
            error => run.on_refused(error.to_string(), now),
        };
        _ = self.edit(report).await;
        self.stop.run_until_cancelled(sleep(RETRY_INTERVAL)).await;
    }

    async fn attempt(&self) -> Result<(), SourceError> {
        let Some(view) = self.view_if_active().await? else { return Ok(()) };
        if view.state == RunState::Planning {
            return self.plan(&view).await;
        }
        let open = self.open_source(&view.source)?;
        let is_sending = view.state == RunState::Running;
        let _lock = if is_sending { Some(self.lock_queue(&view.source, &view.queue).await) } else { None };
        let mut replayer = open.source.replayer(&view.queue, view.request.target.as_deref(), open.feed.fork()).await?;
        let result = self.drive(&view, &open, &mut *replayer).await;
        replayer.close().await;
        result
    }

    /// The source of that name, if it allows replay.
    fn open_source(&self, name: &Name) -> Result<OpenSource, SourceError> {
        if !self.engine.config().sources.get(name).is_some_and(|source| source.allows_replay()) {
            let refusal = if *name == PUSH { ReplayError::Pushed } else { ReplayError::NotAllowed(name.clone()) };
            return Err(SourceError::Refused(refusal.to_string()));
        }
        let open = self.sources.borrow().get(name).cloned();
        open.ok_or_else(|| SourceError::Unavailable("the source is being reloaded".into()))
    }

    /// Waits until no other run reads the queue.
    async fn lock_queue(&self, source: &Name, queue: &Name) -> OwnedMutexGuard<()> {
        let lock = self.locks.lock().await.entry((source.clone(), queue.clone())).or_default().clone();
        lock.lock_owned().await
    }

    /// Returns the run if it has work to do.
    /// A run that is not sending first gives up on its overdue outcomes, since its broker may never answer again.
    async fn view_if_active(&self) -> Result<Option<RunView>, SourceError> {
        let config = self.engine.config();
        self.edit(move |run, now| {
            if run.view.state != RunState::Running {
                run.poll(None, &config.replay, now);
            }
            run.is_active().then(|| run.view.clone())
        })
        .await
    }

    /// Sends items and collects outcomes, until the run changes state or its source is reloaded.
    async fn drive(&self, view: &RunView, open: &OpenSource, replayer: &mut dyn Replayer) -> Result<(), SourceError> {
        // The number of messages in the longest target queue, as of the latest check.
        let mut waiting = None;
        let mut checked_at = None::<Instant>;
        let mut sent_at = Instant::now();
        while !self.stop.is_cancelled() && !self.was_reloaded(&view.source, open) {
            if checked_at.is_none_or(|at| at.elapsed() >= BROKER_CHECK_INTERVAL) {
                self.infer_outcomes(view, replayer).await?;
                waiting = longest_target(view, replayer).await?;
                checked_at = Some(Instant::now());
            }
            match self.next_step(view.state, waiting).await? {
                Step::Send { positions, resent } => {
                    self.send(view, positions, resent, replayer).await?;
                    sent_at = Instant::now();
                }
                Step::Wait if sent_at.elapsed() < IDLE_AFTER => sleep(BUSY_POLL_INTERVAL).await,
                Step::Wait => sleep(IDLE_POLL_INTERVAL).await,
                Step::Plan | Step::Stop => break,
            }
        }
        Ok(())
    }

    fn was_reloaded(&self, name: &Name, open: &OpenSource) -> bool {
        self.sources.borrow().get(name).is_none_or(|latest| !Arc::ptr_eq(&latest.feed, &open.feed))
    }

    /// Asks the run for its next step, which is `Stop` once it has left `state`.
    /// `waiting` is the result of `longest_target`.
    async fn next_step(&self, state: RunState, waiting: Option<u64>) -> Result<Step, SourceError> {
        let id = self.id.clone();
        let config = self.engine.config();
        self.call_durably(move |engine| {
            let now = engine.now();
            match engine.edit_replay(&id) {
                Ok(run) if run.view.state == state => run.poll(waiting, &config.replay, now),
                _ => Step::Stop,
            }
        })
        .await
    }

    /// Replays or dismisses the items at these positions in the plan, and tells the run what became of each.
    /// `resent` is true when an earlier attempt may already have sent them.
    async fn send(
        &self,
        view: &RunView,
        positions: Vec<u64>,
        resent: bool,
        replayer: &mut dyn Replayer,
    ) -> Result<(), SourceError> {
        let planned = self.planned_items(positions.clone()).await?;
        let causes: Vec<_> = positions.iter().copied().zip(planned.iter().map(|item| item.cause.clone())).collect();
        let sent_after = self
            .edit(move |run, now| {
                for (position, cause) in causes {
                    run.set_cause(position, cause);
                }
                // An earlier attempt may have sent them at any time since the run was approved.
                if resent { run.view.approved_at().unwrap_or(now) } else { now }
            })
            .await?;
        let to_item = |(position, item): (&u64, &PlannedItem)| Item {
            replay_id: Run::replay_id(&self.id, *position),
            locator: item.locator.clone(),
            resent,
        };
        let items: Vec<Item> = positions.iter().zip(&planned).map(to_item).collect();
        let (deliveries, status) = match view.request.action {
            Action::Replay => (replayer.send(&items).await?, LetterStatus::Replayed),
            Action::Dismiss => (replayer.dismiss(&items).await?, LetterStatus::Dismissed),
        };
        let RunView { id, source, queue, .. } = view.clone();
        let record = move |engine: &mut Engine| {
            for ((item, planned), delivery) in items.into_iter().zip(&planned).zip(&deliveries) {
                if matches!(delivery, Delivery::Done { .. }) {
                    engine.record_sent(&source, &queue, planned.key, status, item.replay_id, sent_after);
                }
            }
            let now = engine.now();
            let Ok(run) = engine.edit_replay(&id) else { return };
            // Items that were already in doubt stay in doubt, even if this attempt did not reach them.
            if !resent {
                run.on_not_tried(&positions[deliveries.len()..]);
            }
            for ((position, item), delivery) in positions.into_iter().zip(planned).zip(deliveries) {
                run.on_sent(position, item.job_type, delivery, now);
            }
        };
        Ok(self.engine.call(record).await?)
    }

    async fn planned_items(&self, positions: Vec<u64>) -> Result<Vec<PlannedItem>, SourceError> {
        let id = self.id.clone();
        let items = self.engine.read(move |ledger| ledger.replay_items(&id, &positions)).await;
        items.map_err(|error| SourceError::Refused(format!("cannot read the plan: {error}")))
    }

    /// Asks the source for the outcomes that its watcher cannot observe, and records them as events.
    async fn infer_outcomes(&self, view: &RunView, replayer: &mut dyn Replayer) -> Result<(), SourceError> {
        let id = self.id.clone();
        let list = move |engine: &mut Engine| engine.replays().get(&id).into_iter().flat_map(Run::pending).collect();
        let pending: Vec<PendingReplay> = self.engine.call(list).await?;
        if pending.is_empty() {
            return Ok(());
        }
        let items: Vec<Pending> = pending.iter().map(|replay| replay.item.clone()).collect();
        let outcomes = replayer.infer(&items).await?;
        let source = view.source.clone();
        let queue = view.queue.clone();
        let record = move |engine: &mut Engine| {
            let mut batch = Batch::default();
            for (replay, outcome) in pending.into_iter().zip(outcomes) {
                // The watcher may have reported an outcome in the meantime.
                if let Some(outcome) = outcome
                    && engine.replays().awaits(&replay.item.replay_id)
                {
                    let job_type = Some(replay.job_type);
                    let replay_id = Some(replay.item.replay_id);
                    let fact = Fact::Replay { queue: queue.clone(), job_type, id: None, outcome, replay_id };
                    batch.facts.push((engine.now(), fact));
                }
            }
            engine.ingest(&source, batch);
        };
        Ok(self.engine.call(record).await?)
    }

    /// Runs `job` on the engine, and fails unless the ledger has stored its changes.
    /// A replay must not act on anything that a crash could make dlqd forget.
    async fn call_durably<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, SourceError> {
        let (value, is_durable) = self.engine.call_checked(job).await?;
        if is_durable { Ok(value) } else { Err(SourceError::Unavailable("the ledger cannot be written".into())) }
    }

    /// Changes this driver's run on the engine's thread.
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

/// How many messages wait in the longest of the current queue's targets, where that can be known.
async fn longest_target(view: &RunView, replayer: &mut dyn Replayer) -> Result<Option<u64>, SourceError> {
    let mut longest = None;
    for target in view.current_queue().iter().flat_map(|queue| queue.targets.keys()) {
        longest = longest.max(replayer.waiting(target).await?);
    }
    Ok(longest)
}
