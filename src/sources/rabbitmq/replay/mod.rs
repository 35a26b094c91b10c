//! Sends dead letters back to their work queue. A message leaves the dead letter queue only after
//! the broker has confirmed its copy, so a crash can double a message and cannot lose one.

mod judge;
mod outgoing;
mod publisher;
mod sending;
mod survey;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use foldhash::HashMap;

pub use publisher::EXCHANGE_PREFIX;

use self::judge::{Case, Judge, Progress, Receipt};
use self::publisher::Publisher;
use self::sending::Action;
use super::RabbitMq;
use super::amqp::{Connection, Message};
use super::inspect::Walk;
use super::letter::Letter;
use super::management::Traffic;
use super::topology::{Kind, Queue, Role, Vhost};
use super::watch::Saved;
use crate::model::{Outcome, Time};
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceError, Survey};

/// Messages that a run passed over are hidden while it holds them, so they go back once it is this idle.
const HOLD_WHILE_IDLE: Duration = Duration::from_secs(5);
/// Well within the half hour that the broker lets a message stay unacknowledged.
const REFRESH: Duration = Duration::from_mins(2);
const TRAFFIC_AGE: Duration = Duration::from_millis(500);

pub struct Replay {
    source: RabbitMq,
    feed: Feed,
    scope: Arc<Scope>,
    connection: Connection,
    walk: Walk,
    publisher: Publisher,
    judge: Judge,
    /// By target.
    traffic: HashMap<String, (Instant, Traffic)>,
    refreshed: Instant,
    last_sent: Instant,
}

/// The queue and its surroundings.
struct Scope {
    vhost: Vhost,
    queue: String,
    /// The queue that the user named instead of each message's own.
    target: Option<String>,
}

impl Scope {
    async fn read(source: &RabbitMq, label: &str, target: Option<&str>) -> Result<Self, SourceError> {
        let refuse = |why: String| Err(SourceError::Refused(why));
        let mut vhosts = source.vhosts().await?.into_iter();
        let Some((queue, vhost)) = vhosts.find_map(|vhost| Some((vhost.labelled(label)?.name.clone(), vhost))) else {
            return refuse(format!("the queue {label} does not exist"));
        };
        if !matches!(vhost.queues[&queue].kind, Kind::Classic | Kind::Quorum) {
            return refuse(format!(
                "{label} is a stream, which cannot give up a replayed message: consume it from an offset instead"
            ));
        }
        let target = match target.map(|name| (name, vhost.labelled(name).or_else(|| vhost.queues.get(name)))) {
            None => None,
            Some((_, Some(target))) if target.name != queue && target.role != Role::Own => Some(target.name.clone()),
            Some((name, _)) => return refuse(format!("{name} is not another queue in the vhost {}", vhost.name)),
        };
        Ok(Self { vhost, queue, target })
    }

    fn queue(&self) -> &Queue {
        &self.vhost.queues[&self.queue]
    }

    /// Where a message goes, or why it cannot.
    fn target_of(&self, message: &Message, letter: &Letter<'_>, frame_limit: usize) -> Result<&Queue, &'static str> {
        let name = self.target.as_deref().or(letter.origin.as_deref());
        let name = name.ok_or("it does not say which queue it came from: name a target")?;
        let target = self.vhost.queues.get(name).filter(|target| target.name != self.queue && target.role != Role::Own);
        if message.properties.len() + outgoing::MAX_ADDED_BYTES > frame_limit {
            return Err("its headers are larger than the broker accepts from a publisher");
        }
        target.ok_or("the queue that it came from no longer exists: name a target")
    }
}

impl Replay {
    pub async fn open(source: &RabbitMq, queue: &str, target: Option<&str>, feed: Feed) -> Result<Self, SourceError> {
        let scope = Arc::new(Scope::read(source, queue, target).await?);
        Ok(Self {
            connection: Connection::open(&source.settings.replayer, &scope.vhost.name).await?,
            walk: Walk::new(scope.queue()),
            publisher: Publisher::new(feed.identity(("replay", queue)).0),
            judge: Judge::new(source.settings.config().settle),
            source: source.clone(),
            traffic: HashMap::default(),
            refreshed: Instant::now(),
            last_sent: Instant::now(),
            scope,
            feed,
        })
    }

    async fn refresh(&mut self) -> Result<(), SourceError> {
        if self.refreshed.elapsed() > REFRESH {
            let scope = Scope::read(&self.source, &self.scope.queue().label, self.scope.target.as_deref()).await?;
            self.scope = Arc::new(scope);
            self.refreshed = Instant::now();
            self.walk.release(&mut self.connection).await?;
        }
        Ok(())
    }

    async fn release_if_idle(&mut self) -> Result<(), SourceError> {
        if self.last_sent.elapsed() > HOLD_WHILE_IDLE {
            self.walk.release(&mut self.connection).await?;
        }
        Ok(())
    }

    async fn traffic(&mut self, target: &str) -> Result<Traffic, SourceError> {
        if let Some((_, traffic)) = self.traffic.get(target).filter(|(read, _)| read.elapsed() < TRAFFIC_AGE) {
            return Ok(*traffic);
        }
        let traffic = self.source.management.traffic(&self.scope.vhost.name, target).await?;
        self.traffic.insert(target.to_owned(), (Instant::now(), traffic));
        Ok(traffic)
    }

    async fn progress(&mut self, target: &str) -> Result<Progress, SourceError> {
        let usage = self.connection.usage(target).await?;
        let traffic = self.traffic(target).await?;
        let finished = (usage.consumers > 0).then_some(traffic.finished);
        Ok(Progress { idle: usage.ready == 0 && traffic.in_progress == 0, finished })
    }

    fn name_permissions(&self, error: SourceError) -> SourceError {
        super::needing(error, || {
            format!(
                r"replay needs read on {}, write on the work queue, and configure, write and read on ^dlqd\.",
                self.scope.queue
            )
        })
    }
}

#[async_trait]
impl Replayer for Replay {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.show_candidates(selector).await.map_err(|error| self.name_permissions(error))
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.take_out(items, Action::Send).await.map_err(|error| self.name_permissions(error))
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.take_out(items, Action::Dismiss).await.map_err(|error| self.name_permissions(error))
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        self.release_if_idle().await?;
        let cover = Saved::of(&self.feed.saved().await?, &self.scope.queue().label).and_then(|saved| saved.cover);
        let mut targets = HashMap::default();
        let mut outcomes = Vec::new();
        for Pending { replay_id, receipt, sent_at } in pending {
            let Receipt { target, turn } = serde_json::from_str(receipt).unwrap_or_default();
            let mut progress = None;
            if let Some(target) = target.filter(|target| self.scope.vhost.queues.contains_key(target)) {
                progress = Some(match targets.get(&target) {
                    Some(&known) => known,
                    None => self.progress(&target).await?,
                });
                targets.extend(progress.map(|progress| (target, progress)));
            }
            let case = Case { replay_id, sent_at: *sent_at, turn, progress, cover };
            outcomes.push(self.judge.outcome(&case, Time::now()));
        }
        Ok(outcomes)
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        self.release_if_idle().await?;
        let Some(queue) = self.scope.vhost.labelled(target) else { return Ok(None) };
        Ok(Some(self.connection.usage(&queue.name).await?.ready))
    }

    async fn close(&mut self) {
        _ = self.walk.release(&mut self.connection).await;
        self.publisher.remove_exchanges(&mut self.connection).await;
        self.connection.close().await;
    }
}
