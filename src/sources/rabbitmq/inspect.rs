//! `dlqd scan`: reports the dead letter queues (DLQs) as they are now. With `--inspect` it also reads their messages,
//! where that does no harm: from classic queues and streams, but not from quorum queues.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::timeout;

use super::amqp::{AmqpConnection, AmqpMessage, ChannelEvent, methods};
use super::counts::exact_depths;
use super::letter::{ParsedLetter, RawLetter};
use super::peek::{self, READING};
use super::settings::TapMode;
use super::topology::{QueueRole, QueueType, RabbitQueue, Vhost};
use super::watch::{DURABLE_PREFIX, TapPlanner, Visibility, depth_obstacle, peek_visibility, queue_state};
use super::{RabbitMq, with_permission_hint};
use crate::intake::DeadLetter;
use crate::model::{QueueState, Time};
use crate::sources::recent_format::RecentFormat;
use crate::sources::{Inventory, Reach, SourceError};

/// How many messages of a stream are in flight at once. More would be faster on a slow link.
const STREAM_PREFETCH: u16 = 2000;
/// The silence that is taken for the end of a stream, which does not say where it ends.
const STREAM_SILENCE: Duration = Duration::from_secs(2);

pub async fn scan(source: &RabbitMq, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
    for vhost in &source.vhosts().await? {
        scan_vhost(source, vhost, reach, inventory).await?;
    }
    Ok(())
}

async fn scan_vhost(
    source: &RabbitMq,
    vhost: &Vhost,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let settings = &source.settings;
    let mode = settings.config().tap;
    let is_watched =
        |queue: &&RabbitQueue| queue.role == QueueRole::DeadLetters && settings.source.watches(&queue.label);
    let dlqs: Vec<_> = vhost.queues.values().filter(is_watched).collect();
    let depths = exact_depths(&settings.watcher, vhost, &dlqs).await;
    // `Reach::Queues` checks the settings, so it proves that a tap could connect.
    let needs_amqp = reach == Reach::Inspect || (reach == Reach::Queues && mode != TapMode::Off);
    let mut connection = None;
    if needs_amqp && !dlqs.is_empty() {
        connection = Some(AmqpConnection::open(&settings.watcher, &vhost.name).await?);
    }
    let planner = TapPlanner::new(vhost, mode);
    for (dlq, exact_depth) in dlqs.into_iter().zip(depths) {
        let depth = exact_depth.or(dlq.depth());
        let published_at = if depth > Some(0) { dlq.head_published_at() } else { None };
        let oldest_at = published_at.map(|at| at.min(Time::now()));
        let state = |visibility, advice| QueueState { advice, ..queue_state(dlq, visibility, depth, oldest_at) };
        let is_readable = matches!(dlq.kind, QueueType::Classic | QueueType::Stream);
        let state = if reach == Reach::Queues {
            let plan = planner.plan(dlq, DURABLE_PREFIX);
            let config = settings.config();
            if plan.tap.is_some() || config.peek == 0 {
                state(plan.visibility(), plan.advice)
            } else {
                match (peek_visibility(dlq, config), depth_obstacle(depth.unwrap_or(0), config)) {
                    (Ok(visibility), None) => state(visibility, None),
                    (Err(obstacle), _) | (_, Some(obstacle)) => state(Visibility::DepthOnly, Some(obstacle)),
                }
            }
        } else if !is_readable {
            let why = "reading a quorum queue counts toward its delivery limit and can drop messages: \
                       a running dlqd with a tap sees new dead letters without harm";
            state(Visibility::DepthOnly, Some(why.into()))
        } else if let Some(connection) = &mut connection {
            let inspected = inspect(source, vhost, dlq, exact_depth, connection, inventory).await;
            inspected.map_err(|error| with_permission_hint(error, &format!("--inspect needs read on {}", dlq.name)))?
        } else {
            state(Visibility::DepthOnly, Some("add --inspect to read job types and causes".into()))
        };
        inventory.queue(state);
    }
    if let Some(connection) = &mut connection {
        connection.close().await;
    }
    Ok(())
}

/// Passes every message of the DLQ to `inventory`, and leaves them all in the queue.
async fn inspect(
    source: &RabbitMq,
    vhost: &Vhost,
    dlq: &RabbitQueue,
    exact_depth: Option<u64>,
    connection: &mut AmqpConnection,
    inventory: &mut dyn Inventory,
) -> Result<QueueState, SourceError> {
    let now = Time::now();
    let mut count = 0;
    let mut oldest_at = None;
    let mut oldest_estimated = false;
    let mut format = RecentFormat::default();
    let mut visit = |message: AmqpMessage| {
        let raw = RawLetter::new(&message, vhost, dlq);
        let reading = raw.reading();
        raw.note_format(&reading, &mut format, now);
        let letter = ParsedLetter::new(&raw, &reading, &source.settings.source);
        let at = letter.best_time(now);
        inventory.dead_letter(&DeadLetter { backlog: true, ..letter.dead_letter(at) });
        count += 1;
        if at < oldest_at.unwrap_or(now) {
            oldest_at = Some(at);
            oldest_estimated = letter.died_at.is_none();
        }
    };
    let mut has_read_all = true;
    if dlq.kind == QueueType::Stream {
        has_read_all = read_stream(dlq, connection, &mut visit).await?;
    } else if exact_depth != Some(0) {
        peek::read_all(connection, &dlq.name, &mut visit).await?;
    }
    peek::release(connection).await?;
    let held_by_consumers = if dlq.has_consumers() && dlq.kind != QueueType::Stream { dlq.unacknowledged() } else { 0 };
    let depth = has_read_all.then_some(count + held_by_consumers);
    let mut state = QueueState {
        oldest_estimated,
        sees: "job types and causes of the backlog".into(),
        ..queue_state(dlq, Visibility::DepthOnly, depth, oldest_at)
    };
    if !has_read_all {
        state.sees = "job types and causes of the start of the backlog".into();
        state.advice = Some("the broker does not show this stream's length yet: scan it again later".into());
    }
    format.describe(&mut state);
    Ok(state)
}

/// Reads a stream from its start. Returns false if it stopped without knowing how much is left.
async fn read_stream(
    stream: &RabbitQueue,
    connection: &mut AmqpConnection,
    visit: &mut (dyn FnMut(AmqpMessage) + Send),
) -> Result<bool, SourceError> {
    let consume = methods::consume(&stream.name, false, &json!({ "x-stream-offset": "first" }));
    connection.call_in_order(READING, vec![methods::prefetch(STREAM_PREFETCH), consume]).await?.into_last()?;
    let started = Instant::now();
    let mut count = 0;
    // A stream that keeps growing is never silent, so reading also ends at its known depth.
    while count < stream.depth().unwrap_or(0) || started.elapsed() < 2 * STREAM_SILENCE {
        let Ok(event) = timeout(STREAM_SILENCE, connection.next()).await else { return Ok(true) };
        match event? {
            (READING, ChannelEvent::Message(message)) => {
                // On a stream, an acknowledgement removes nothing. It only asks for more.
                connection.send(READING, &methods::ack(message.tag));
                visit(message);
                count += 1;
            }
            (READING, ChannelEvent::Ended(error)) => return Err(error),
            _ => {}
        }
    }
    Ok(stream.depth().is_some())
}
