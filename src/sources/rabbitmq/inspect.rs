//! Looks into queues for a scan or a replay.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, basic};
use serde_json::json;
use tokio::time::timeout;

use super::amqp::{CONTROL, Channel, Connection, Event, Message, ignore, methods};
use super::letter::Letter;
use super::settings::{Access, TapMode};
use super::topology::{Kind, Queue, Role, Vhost};
use super::{RabbitMq, watch};
use crate::model::{QueueState, Time};
use crate::sources::{Inventory, Reach, SourceError};

pub const READING: Channel = CONTROL + 1;

/// Gets are sent this many at a time, or fewer where messages are large.
const MAX_GETS: usize = 200;
const MAX_BYTES_AHEAD: usize = 8 << 20;
const STREAM_PREFETCH: u16 = 500;
/// A stream does not say where it ends.
const STREAM_SILENCE: Duration = Duration::from_secs(2);
const COUNTING: Duration = Duration::from_secs(10);

/// Goes through a queue from its head, and holds each message until it is acknowledged or the walk
/// is released. It uses gets, since the end of a consumer would delete an auto-delete queue.
pub struct Walk {
    queue: String,
    /// How many more were there when the walk began. Later arrivals are left alone.
    left: Option<usize>,
    ahead: VecDeque<Message>,
    stride: usize,
    largest: usize,
}

impl Walk {
    pub fn new(queue: &Queue) -> Self {
        // Each message that a quorum queue takes back is one delivery nearer to being dropped.
        let stride = if queue.kind == Kind::Classic { MAX_GETS } else { 1 };
        Self { queue: queue.name.clone(), left: None, ahead: VecDeque::new(), stride, largest: 1 }
    }

    pub fn has_begun(&self) -> bool {
        self.left.is_some()
    }

    pub async fn next(&mut self, connection: &mut Connection) -> Result<Option<Message>, SourceError> {
        if self.ahead.is_empty() && self.left != Some(0) {
            if !connection.is_open(READING) {
                connection.call(READING, methods::prefetch(0)).await?;
            }
            let gets = self.left.unwrap_or(1).min(self.stride).min((MAX_BYTES_AHEAD / self.largest).max(1));
            (0..gets).for_each(|_| connection.send(READING, &methods::get(&self.queue)));
            let mut answered = 0;
            while answered < gets {
                match connection.expect().await? {
                    (READING, Event::Message(message)) => {
                        self.left = Some(self.left.map_or(message.behind as usize, |left| left.saturating_sub(1)));
                        self.largest = self.largest.max(message.body.len() + message.properties.len());
                        self.ahead.push_back(message);
                    }
                    (READING, Event::Reply(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(_)))) => self.left = Some(0),
                    (READING, Event::Ended(error)) => return Err(error),
                    _ => continue,
                }
                answered += 1;
            }
        }
        Ok(self.ahead.pop_front())
    }

    /// A classic queue puts what was held back in its old order. The next message is the head again.
    pub async fn release(&mut self, connection: &mut Connection) -> Result<(), SourceError> {
        self.left = None;
        self.ahead.clear();
        connection.close_channel(READING, &mut ignore).await
    }
}

/// The depth of each queue at this moment, where AMQP gives it: the statistics are some seconds old.
pub async fn exact_depths(access: &Access, vhost: &Vhost, queues: &[&Queue]) -> Vec<Option<u64>> {
    // Asking would renew the lease of a queue that expires.
    let askable = |queue: &Queue| queue.expires().is_none() && !queue.exclusive && queue.kind != Kind::Stream;
    let mut depths = vec![None; queues.len()];
    let ask = async {
        queues.iter().find(|queue| askable(queue))?;
        let mut connection = Connection::open(access, &vhost.name).await.ok()?;
        for (depth, queue) in depths.iter_mut().zip(queues).filter(|(_, queue)| askable(queue)) {
            // Messages that the statistics show as held may be ready again by now.
            let with_held = |ready: u64| (ready + queue.unacknowledged()).min(ready.max(queue.depth().unwrap_or(0)));
            *depth = connection.usage(&queue.name).await.ok().map(|usage| with_held(usage.ready));
        }
        connection.close().await;
        Some(())
    };
    _ = timeout(COUNTING, ask).await;
    depths
}

pub async fn scan(source: &RabbitMq, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
    let settings = &source.settings;
    for vhost in &source.vhosts().await? {
        let is_watched = |queue: &&Queue| queue.role == Role::DeadLetters && settings.source.watches(&queue.label);
        let queues: Vec<_> = vhost.queues.values().filter(is_watched).collect();
        let depths = exact_depths(&settings.watcher, vhost, &queues).await;
        let mode = settings.config().tap;
        let needs_amqp = reach == Reach::Inspect || (reach == Reach::Queues && mode != TapMode::Off);
        let mut connection = None;
        if needs_amqp && !queues.is_empty() {
            connection = Some(Connection::open(&settings.watcher, &vhost.name).await?);
        }
        let at_least_once = watch::at_least_once_exchanges(vhost);
        for (queue, exact) in queues.into_iter().zip(depths) {
            let depth = exact.or(queue.depth());
            let published = queue.head_published_at().filter(|_| depth > Some(0)).map(|at| at.min(Time::now()));
            let (sees, inflow) = watch::sight(false, false);
            let mut state = QueueState { sees: sees.into(), inflow, ..watch::state(queue, depth, published) };
            match (reach, queue.kind, &mut connection) {
                (Reach::Queues, ..) => {
                    let plan = watch::Plan::new(vhost, queue, mode, &at_least_once, watch::DURABLE_PREFIX);
                    let (sees, inflow) = watch::sight(!plan.bindings.is_empty(), plan.shortfall.is_none());
                    state.sees = sees.into();
                    state.inflow = inflow;
                    state.advice = plan.shortfall;
                }
                (_, Kind::Classic | Kind::Stream, Some(connection)) => {
                    state = inspect(source, vhost, queue, connection, inventory).await?;
                }
                (_, Kind::Classic | Kind::Stream, None) => {
                    state.advice = Some("add --inspect to read job types and causes".into());
                }
                _ => {
                    let why = "reading a quorum queue counts toward its delivery limit and can drop messages: \
                               a running dlqd with a tap sees new dead letters without harm";
                    state.advice = Some(why.into());
                }
            }
            inventory.queue(state);
        }
        if let Some(connection) = &mut connection {
            connection.close().await;
        }
    }
    Ok(())
}

async fn inspect(
    source: &RabbitMq,
    vhost: &Vhost,
    queue: &Queue,
    connection: &mut Connection,
    inventory: &mut dyn Inventory,
) -> Result<QueueState, SourceError> {
    let now = Time::now();
    let mut count = 0;
    let mut oldest = None;
    let mut take = |message: Message| {
        let letter = Letter::read(&message, vhost, queue, &source.settings.source);
        let at = letter.best_time(now);
        inventory.dead_letter(&crate::intake::DeadLetter { backlog: true, ..letter.dead_letter(at) });
        count += 1;
        if at < now && oldest.is_none_or(|(oldest, _)| at < oldest) {
            oldest = Some((at, letter.died_at.is_none()));
        }
    };
    let read = async {
        let mut walk = Walk::new(queue);
        if queue.kind == Kind::Stream {
            read_stream(queue, connection, &mut take).await?;
        } else {
            while let Some(message) = walk.next(connection).await? {
                take(message);
            }
        }
        walk.release(connection).await
    };
    read.await.map_err(|error| super::needing(error, || format!("--inspect needs read on {}", queue.name)))?;
    let held_by_others = if queue.has_consumers() && queue.kind != Kind::Stream { queue.unacknowledged() } else { 0 };
    Ok(QueueState {
        oldest_estimated: oldest.is_some_and(|(_, estimated)| estimated),
        sees: "job types and causes of the backlog".into(),
        inflow: watch::sight(false, false).1,
        ..watch::state(queue, Some(count + held_by_others), oldest.map(|(at, _)| at))
    })
}

async fn read_stream(
    queue: &Queue,
    connection: &mut Connection,
    take: &mut (dyn FnMut(Message) + Send),
) -> Result<(), SourceError> {
    connection.call(READING, methods::prefetch(STREAM_PREFETCH)).await?;
    connection.call(READING, methods::consume(&queue.name, false, &json!({ "x-stream-offset": "first" }))).await?;
    let started = Instant::now();
    let mut count = 0;
    // A stream that keeps growing is left once its known depth has been read.
    while count < queue.depth().unwrap_or(0) || started.elapsed() < 2 * STREAM_SILENCE {
        let Ok(event) = timeout(STREAM_SILENCE, connection.next()).await else { break };
        match event? {
            (READING, Event::Message(message)) => {
                connection.send(READING, &methods::ack(message.tag));
                take(message);
                count += 1;
            }
            (READING, Event::Ended(error)) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
