//! Watches the work queues that a replay sends to: how much waits in each, and whether it has room for more.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::judge::TargetProgress;
use crate::sources::SourceError;
use crate::sources::rabbitmq::amqp::{AmqpConnection, QueueCounts};
use crate::sources::rabbitmq::management::{Management, QueueTraffic};
use crate::sources::rabbitmq::topology::RabbitQueue;

/// How long a reading of a queue is used again. A run asks several times in a row, and each reading is a round trip.
const READING_LIFETIME: Duration = Duration::from_millis(300);
/// How long a reading serves to work out turns. A turn does not change as workers make progress, and the run adds its
/// own messages to it. Only the messages of other publishers make an old reading wrong.
const TURN_READING_LIFETIME: Duration = Duration::from_secs(2);
/// How long the answer that the broker has no alarm is used again.
const ALARM_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a run waits for room in a full queue before it reports that.
const ROOM_WAIT: Duration = Duration::from_secs(20);
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct TargetMonitor {
    management: Arc<Management>,
    vhost: String,
    /// The last reading of each queue, by name.
    readings: HashMap<String, TimedReading>,
    /// The queues that the user may not count over AMQP. RabbitMQ 4.2.6 and 4.3.0 want the configure permission for it.
    uncountable: HashSet<String>,
    alarm_checked_at: Option<Instant>,
}

struct TimedReading {
    at: Instant,
    traffic: QueueTraffic,
}

/// How much more a queue can take. Beyond that it would refuse a message, or drop another one to take it.
#[derive(Clone, Copy)]
pub struct Room {
    pub messages: u64,
    bytes: u64,
}

impl TargetMonitor {
    pub fn new(management: Arc<Management>, vhost: &str) -> Self {
        Self {
            management,
            vhost: vhost.to_owned(),
            readings: HashMap::default(),
            uncountable: HashSet::default(),
            alarm_checked_at: None,
        }
    }

    /// Fails while the broker has a memory or disk alarm. A message that was published then would stay in doubt.
    pub async fn require_no_alarm(&mut self) -> Result<(), SourceError> {
        if self.alarm_checked_at.is_some_and(|at| at.elapsed() < ALARM_CHECK_INTERVAL) {
            return Ok(());
        }
        if self.management.reports_alarm().await {
            let problem = "the broker has a memory or disk alarm and blocks all publishers: the run waits for its end";
            return Err(SourceError::Unavailable(problem.into()));
        }
        self.alarm_checked_at = Some(Instant::now());
        Ok(())
    }

    /// Returns a queue's statistics, with the exact counts of this moment where AMQP gives them.
    pub async fn read(&mut self, connection: &mut AmqpConnection, queue: &str) -> Result<QueueTraffic, SourceError> {
        if let Some(last) = self.readings.get(queue).filter(|last| last.at.elapsed() < READING_LIFETIME) {
            return Ok(last.traffic);
        }
        let management = self.management.clone();
        let vhost = self.vhost.clone();
        let (traffic, counts) = tokio::join!(management.traffic(&vhost, queue), self.exact_counts(connection, queue));
        let mut traffic = traffic?;
        if let Some(counts) = counts? {
            traffic.ready = Some(counts.ready);
            traffic.consumers = Some(counts.consumers.into());
        }
        self.readings.insert(queue.to_owned(), TimedReading { at: Instant::now(), traffic });
        Ok(traffic)
    }

    /// Returns a queue's counts at this moment, or `None` if the user may not ask for them.
    pub async fn exact_counts(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &str,
    ) -> Result<Option<QueueCounts>, SourceError> {
        if self.uncountable.contains(queue) {
            return Ok(None);
        }
        match connection.counts(queue).await {
            Err(SourceError::Denied(_)) if !connection.is_broken() => {
                self.uncountable.insert(queue.to_owned());
                Ok(None)
            }
            counts => counts.map(Some),
        }
    }

    pub async fn progress(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &str,
    ) -> Result<TargetProgress, SourceError> {
        let traffic = self.read(connection, queue).await?;
        // Statistics that show an empty queue may be from before the replay, so only an exact count proves it idle.
        let is_idle = !self.uncountable.contains(queue) && traffic.ready == Some(0) && traffic.in_progress == 0;
        let finished = if traffic.consumers > Some(0) { Some(traffic.finished) } else { None };
        Ok(TargetProgress { is_idle, finished })
    }

    /// Returns the total of finished messages that the queue will show once everything now in it is done.
    pub async fn last_turn(&mut self, connection: &mut AmqpConnection, queue: &str) -> Result<u64, SourceError> {
        let traffic = match self.readings.get(queue) {
            Some(last) if last.at.elapsed() < TURN_READING_LIFETIME => last.traffic,
            _ => self.read(connection, queue).await?,
        };
        Ok(traffic.finished.saturating_add(traffic.in_progress).saturating_add(traffic.ready.unwrap_or(0)))
    }

    /// Adds a message that was just sent to the last reading of its queue.
    pub fn note_sent(&mut self, queue: &str) {
        if let Some(TimedReading { traffic: QueueTraffic { ready: Some(ready), .. }, .. }) =
            self.readings.get_mut(queue)
        {
            *ready += 1;
        }
    }

    /// Waits until the queue has room for a message of this size, and returns all the room that it then has.
    pub async fn wait_for_room(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &RabbitQueue,
        message_bytes: u64,
    ) -> Result<Room, SourceError> {
        let started = Instant::now();
        loop {
            let room = self.room(connection, queue, message_bytes).await?;
            if room.holds(message_bytes) {
                return Ok(room);
            }
            if started.elapsed() > ROOM_WAIT {
                return Err(SourceError::Unavailable(format!("{} is at its length limit", queue.label)));
            }
            tokio::time::sleep(ROOM_POLL_INTERVAL).await;
        }
    }

    /// Returns the room that the queue has now. `message_bytes` is the size of the message that is to be sent.
    pub async fn room(
        &mut self,
        connection: &mut AmqpConnection,
        queue: &RabbitQueue,
        message_bytes: u64,
    ) -> Result<Room, SourceError> {
        let mut room = Room { messages: u64::MAX, bytes: u64::MAX };
        if !queue.is_bounded() {
            return Ok(room);
        }
        // The statistics are too old for this. A wrong guess would make the queue drop a message.
        let Some(counts) = self.exact_counts(connection, &queue.name).await? else {
            return Err(SourceError::Refused(format!(
                "{0} has a length limit, and this RabbitMQ shows its exact length only to a user \
                 who has configure on {0}",
                queue.label
            )));
        };
        if let Some(limit) = queue.limit("max-length") {
            room.messages = limit.saturating_sub(counts.ready);
        }
        if let Some(limit) = queue.limit("max-length-bytes") {
            // The statistics lag, so each ready message is assumed to be at least as large as this one.
            let shown = self.read(connection, &queue.name).await?.ready_bytes;
            room.bytes = limit.saturating_sub(shown.max(counts.ready.saturating_mul(message_bytes)));
        }
        Ok(room)
    }
}

impl Room {
    fn holds(self, message_bytes: u64) -> bool {
        self.messages > 0 && self.bytes >= message_bytes
    }

    /// Uses up the room for one message. Returns false if there is not enough.
    pub fn take(&mut self, message_bytes: u64) -> bool {
        let fits = self.holds(message_bytes);
        if fits {
            self.messages -= 1;
            self.bytes -= message_bytes;
        }
        fits
    }
}
