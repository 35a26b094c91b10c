//! Asks over AMQP for the counts that the management API shows late or not at all.
//!
//! A passive declare returns a queue's ready messages and consumers at this moment, and changes nothing. From
//! RabbitMQ 4.2.6 on it needs a permission on the queue, which a watching user may lack. So any count may be unknown.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::amqp::{AmqpConnection, QueueCounts};
use super::settings::{AmqpAccess, RabbitSettings};
use super::topology::{QueueRole, QueueType, RabbitQueue, Vhost};

/// How long a poll or a scan waits for the counts before it goes on without them.
const COUNTING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a consumer count is used again. Asking more often would open an AMQP connection at every poll.
const CONSUMER_COUNT_LIFETIME: Duration = Duration::from_secs(30);

/// Returns the depth of each queue at this moment, or `None` where AMQP does not give it.
pub async fn exact_depths(access: &AmqpAccess, vhost: &Vhost, queues: &[&RabbitQueue]) -> Vec<Option<u64>> {
    let depth = |queue: &RabbitQueue, counts: QueueCounts| {
        // The statistics add the messages that consumers hold. Those may be ready again by now, so the sum is capped.
        let with_held = counts.ready + queue.unacknowledged();
        with_held.min(counts.ready.max(queue.depth().unwrap_or(0)))
    };
    let counts = ask_counts(access, vhost, queues).await;
    queues.iter().zip(counts).map(|(queue, counts)| Some(depth(queue, counts?))).collect()
}

/// Consumer counts for a broker whose management API shows none, because its metrics collector is off.
#[derive(Default)]
pub struct ConsumerCounts {
    by_vhost: Mutex<HashMap<String, AskedCounts>>,
}

/// The answers for one vhost.
struct AskedCounts {
    asked_at: Instant,
    /// By queue name. `None` means that the broker did not say.
    consumers: HashMap<String, Option<u32>>,
}

impl ConsumerCounts {
    /// Gives a consumer count to each queue that lacks one and needs it for its role, and works out the roles again.
    pub async fn fill_in(&self, vhost: &mut Vhost, settings: &RabbitSettings) {
        let queues = vhost.queues_that_need_a_consumer_count();
        if queues.is_empty() {
            return;
        }
        let mut by_vhost = self.by_vhost.lock().await;
        let is_usable = |asked: &AskedCounts| {
            asked.asked_at.elapsed() < CONSUMER_COUNT_LIFETIME
                && queues.iter().all(|queue| asked.consumers.contains_key(&queue.name))
        };
        if !by_vhost.get(&vhost.name).is_some_and(is_usable) {
            let counts = ask_counts(&settings.watcher, vhost, &queues).await;
            let names = queues.iter().map(|queue| queue.name.clone());
            let consumers = names.zip(counts.into_iter().map(|counts| Some(counts?.consumers))).collect();
            let asked = AskedCounts { asked_at: Instant::now(), consumers };
            asked.warn_of_undecided(vhost, &queues, by_vhost.get(&vhost.name));
            by_vhost.insert(vhost.name.clone(), asked);
        }
        vhost.set_consumer_counts(&by_vhost[&vhost.name].consumers, &settings.config().dead_letter_queues);
    }
}

impl AskedCounts {
    /// Warns, once for each, of the queues that may be dead letter queues but whose consumers could not be counted.
    fn warn_of_undecided(&self, vhost: &Vhost, queues: &[&RabbitQueue], previous: Option<&Self>) {
        for queue in queues {
            let is_uncounted = |asked: &Self| asked.consumers.get(&queue.name) == Some(&None);
            let is_undecided = queue.role != QueueRole::DeadLetters && vhost.may_hold_failures(queue);
            if is_undecided && is_uncounted(self) && !previous.is_some_and(is_uncounted) {
                tracing::warn!(
                    "cannot count the consumers of {}, so cannot tell whether it is a dead letter queue: \
                     if it is one, list it in rabbitmq.dead_letter_queues",
                    queue.label
                );
            }
        }
    }
}

/// Returns the counts of each queue, or `None` where it must not be asked or the broker did not answer.
async fn ask_counts(access: &AmqpAccess, vhost: &Vhost, queues: &[&RabbitQueue]) -> Vec<Option<QueueCounts>> {
    let names: Vec<_> = queues.iter().filter(|queue| may_ask(queue)).map(|queue| queue.name.as_str()).collect();
    let mut answers = Vec::new();
    if !names.is_empty() {
        let ask = async {
            if let Ok(mut connection) = AmqpConnection::open(access, &vhost.name).await {
                answers = connection.counts_of_all(&names).await;
                connection.close().await;
            }
        };
        _ = timeout(COUNTING_TIMEOUT, ask).await;
    }
    let mut answers = answers.into_iter();
    queues.iter().map(|queue| if may_ask(queue) { answers.next().flatten() } else { None }).collect()
}

/// A passive declare would keep an expiring queue alive. It cannot count an exclusive queue, a stream, or a queue
/// whose node is down.
fn may_ask(queue: &RabbitQueue) -> bool {
    queue.expires().is_none() && !queue.is_exclusive() && queue.kind != QueueType::Stream && queue.is_running()
}
