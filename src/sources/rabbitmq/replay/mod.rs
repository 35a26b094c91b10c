//! Replays and dismisses the dead letters of one dead letter queue (DLQ).
//!
//! A message leaves the DLQ only after the broker has confirmed its copy in the work queue. So a crash can send a
//! message twice, but cannot lose one.
//!
//! AMQP cannot fetch a message by id, so a run must recognise the planned messages as it reads the DLQ. `classic` and
//! `quorum` each do that for one type of queue. `original` takes a message out of its wrapper, `sending` moves it,
//! and `judge` infers the outcome.

mod classic;
mod judge;
mod original;
mod outgoing;
mod publisher;
mod quorum;
mod quorum_plan;
mod scope;
mod sending;
mod survey;
mod targets;
mod turns;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use foldhash::HashMap;

use self::classic::ClassicReader;
use self::judge::{SendReceipt, SentMessage, SuccessJudge};
use self::publisher::ReplayPublisher;
use self::quorum_plan::QuorumPlans;
use self::scope::ReplayScope;
use self::sending::{Removal, RemovalLog};
use self::targets::TargetMonitor;
use super::amqp::{AmqpConnection, AmqpMessage};
use super::watch::DlqCursor;
use super::{RabbitMq, with_permission_hint};
use crate::model::{Outcome, Time};
use crate::sources::interval::Interval;
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceError, Survey};

/// How long an idle run keeps holding the messages that it passed over. They are hidden from consumers meanwhile, but
/// giving them back means reading them again for the next stage.
const HOLD_WHILE_IDLE: Duration = Duration::from_secs(5);
/// How often a run reads the vhost again, and gives back what it holds. By default, the broker closes a channel that
/// has held a message for 30 minutes.
const REFRESH_INTERVAL: Duration = Duration::from_mins(2);

pub struct RabbitReplayer {
    source: RabbitMq,
    feed: Feed,
    scope: Arc<ReplayScope>,
    /// The connection that reads the DLQ. The publisher has another.
    connection: AmqpConnection,
    publisher: ReplayPublisher,
    targets: TargetMonitor,
    judge: SuccessJudge,
    classic: ClassicReader,
    quorum_plans: QuorumPlans,
    log: RemovalLog,
    fingerprint_key: u64,
    refreshed_at: Instant,
    last_sent_at: Instant,
}

impl RabbitReplayer {
    /// Opens the DLQ with this label. `target` replaces the work queue that each message came from.
    pub async fn open(source: &RabbitMq, label: &str, target: Option<&str>, feed: Feed) -> Result<Self, SourceError> {
        let scope = Arc::new(ReplayScope::read(source, label, target).await?);
        let vhost = &scope.vhost.name;
        let saved = feed.saved().await?;
        source.awaited().restore(&saved)?;
        Ok(Self {
            connection: AmqpConnection::open(&source.settings.replayer, vhost).await?,
            publisher: ReplayPublisher::new(source.settings.clone(), vhost, feed.identity(("replay", label)).0),
            targets: TargetMonitor::new(source.management.clone(), vhost),
            judge: SuccessJudge::new(source.settings.config().settle),
            classic: ClassicReader::load(&saved, label)?,
            quorum_plans: QuorumPlans::load(&saved, label)?,
            log: RemovalLog::load(&saved, label)?,
            fingerprint_key: feed.identity("fingerprint").0,
            refreshed_at: Instant::now(),
            last_sent_at: Instant::now(),
            source: source.clone(),
            scope,
            feed,
        })
    }

    fn fingerprint(&self, message: &AmqpMessage) -> u64 {
        message.fingerprint(self.fingerprint_key, self.scope.dlq().kind)
    }

    async fn refresh_if_due(&mut self) -> Result<(), SourceError> {
        if self.refreshed_at.elapsed() > REFRESH_INTERVAL {
            let scope = ReplayScope::read(&self.source, &self.scope.dlq().label, self.scope.target.as_deref()).await?;
            self.scope = Arc::new(scope);
            self.refreshed_at = Instant::now();
            self.classic.release(&mut self.connection).await?;
        }
        Ok(())
    }

    async fn release_if_idle(&mut self) -> Result<(), SourceError> {
        let _turn = self.take_turn().await;
        if self.last_sent_at.elapsed() > HOLD_WHILE_IDLE {
            self.classic.release(&mut self.connection).await?;
        }
        Ok(())
    }

    /// Returns the period in which the watcher has seen every message that came to the DLQ.
    async fn fully_seen(&self) -> Result<Option<Interval>, SourceError> {
        let cursor = DlqCursor::load(&self.feed.saved().await?, &self.scope.dlq().label)?;
        Ok(cursor.and_then(|cursor| cursor.fully_seen))
    }

    /// Takes the items out of the DLQ, and tells the watcher that the fall in depth is dlqd's own doing.
    async fn remove(&mut self, items: &[Item], removal: Removal) -> Result<Vec<Delivery>, SourceError> {
        let label = self.scope.dlq().label.clone();
        self.source.own_removals.begin(&label, items.len());
        let result = self.take_out(items, removal).await;
        let removed = result.iter().flatten().filter(|delivery| matches!(delivery, Delivery::Done { .. })).count();
        self.source.own_removals.end(&label, removed);
        result.map_err(|error| self.name_permissions(error))
    }

    fn name_permissions(&self, error: SourceError) -> SourceError {
        let dlq = &self.scope.dlq().name;
        let hint =
            format!(r"replay needs read on {dlq}, write on the work queue, and configure, write and read on ^dlqd\.");
        with_permission_hint(error, &hint)
    }
}

#[async_trait]
impl Replayer for RabbitReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.show_candidates(selector).await.map_err(|error| self.name_permissions(error))
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.remove(items, Removal::Send).await
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.remove(items, Removal::Dismiss).await
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        self.release_if_idle().await?;
        let fully_seen = self.fully_seen().await?;
        let mut progress_by_target = HashMap::default();
        let mut outcomes = Vec::new();
        for Pending { replay_id, receipt, sent_at } in pending {
            // An unreadable receipt has no target, so its outcome is unknown.
            let SendReceipt { target, turn } = serde_json::from_str(receipt).unwrap_or_default();
            let mut progress = None;
            if let Some(target) = target.filter(|target| self.scope.vhost.queues.contains_key(target)) {
                if !progress_by_target.contains_key(&target) {
                    let read = self.targets.progress(&mut self.connection, &target).await?;
                    progress_by_target.insert(target.clone(), read);
                }
                progress = progress_by_target.get(&target).copied();
            }
            let sent = SentMessage { replay_id, sent_at: *sent_at, turn, progress, fully_seen };
            outcomes.push(self.judge.outcome(&sent, Time::now()));
        }
        let judged = pending.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_some());
        let ended = judged.map(|(pending, _)| pending.replay_id.as_str()).collect();
        self.source.awaited().remove(&mut self.feed, &ended, Time::now());
        self.feed.commit().await?;
        Ok(outcomes)
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        self.release_if_idle().await?;
        let Some(queue) = self.scope.vhost.labelled(target) else { return Ok(None) };
        Ok(self.targets.read(&mut self.connection, &queue.name).await?.ready)
    }

    async fn close(&mut self) {
        let turn = self.take_turn().await;
        _ = self.classic.release(&mut self.connection).await;
        drop(turn);
        self.publisher.close(&mut self.connection).await;
        self.connection.close().await;
    }
}
