//! The dead letter queue (DLQ) of a replay within its vhost, and the work queue that each message goes back to.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::original::{HEADERS_TOO_LARGE, RestoredMessage};
use super::outgoing::MAX_ADDED_BYTES;
use crate::sources::rabbitmq::RabbitMq;
use crate::sources::rabbitmq::amqp::AmqpMessage;
use crate::sources::rabbitmq::letter::{ParsedLetter, RawLetter};
use crate::sources::rabbitmq::topology::{QueueRole, QueueType, RabbitQueue, Vhost};
use crate::sources::{SourceConfig, SourceError};

pub struct ReplayScope {
    pub vhost: Vhost,
    /// The queue that the user named, in place of the one that each message came from.
    pub target: Option<String>,
    dlq_name: String,
}

/// A dead letter, and what a replay would do with it. A plan and its run work this out in the same way.
pub struct ReplayableLetter<'a> {
    pub letter: ParsedLetter<'a>,
    /// The error says why it cannot be replayed.
    pub route: Result<ReplayRoute<'a>, &'static str>,
}

/// What is sent for a dead letter, and where it goes.
pub struct ReplayRoute<'a> {
    pub target: &'a RabbitQueue,
    pub message: RestoredMessage<'a>,
    /// The hash by which a second failure is recognised, if the application writes its dead letters itself.
    /// Such an application may drop dlqd's headers.
    pub content_hash: Option<u64>,
}

impl ReplayRoute<'_> {
    /// Returns a short keyed hash of an unwrapped body and its target. It is `None` when the dead letter's own body
    /// is sent. A plan stores it, so that a change of format cannot make the run send something else.
    pub fn checksum(&self, key: u64) -> Option<u32> {
        if !self.message.is_unwrapped {
            return None;
        }
        let mut hasher = SipHasher13::new_with_keys(key, key);
        hasher.write(self.target.name.as_bytes());
        hasher.write(&self.message.body);
        Some(hasher.finish() as u32)
    }
}

impl ReplayScope {
    /// Finds the DLQ with this label, and checks that it and the `target` can be used.
    pub async fn read(source: &RabbitMq, label: &str, target: Option<&str>) -> Result<Self, SourceError> {
        let refuse = |why: String| Err(SourceError::Refused(why));
        let mut vhosts = source.vhosts().await?.into_iter();
        let Some((dlq_name, vhost)) = vhosts.find_map(|vhost| Some((vhost.labelled(label)?.name.clone(), vhost)))
        else {
            return refuse(format!("the queue {label} does not exist"));
        };
        if !matches!(vhost.queues[&dlq_name].kind, QueueType::Classic | QueueType::Quorum) {
            return refuse(format!(
                "{label} is a stream, which cannot give up a replayed message: consume it from an offset instead"
            ));
        }
        let mut scope = Self { vhost, target: None, dlq_name };
        if let Some(name) = target {
            let found = scope.vhost.labelled(name).or_else(|| scope.vhost.queues.get(name));
            let Some(queue) = found.filter(|queue| scope.may_send_to(queue)) else {
                return refuse(format!("{name} is not another queue in the vhost {}", scope.vhost.name));
            };
            scope.target = Some(queue.name.clone());
        }
        Ok(scope)
    }

    pub fn dlq(&self) -> &RabbitQueue {
        &self.vhost.queues[&self.dlq_name]
    }

    /// Reads a message of the DLQ, and works out what a replay sends for it.
    /// `frame_limit` is the size of the largest frame that the broker accepts. All headers must fit in one frame.
    pub fn examine<'a>(
        &'a self,
        message: &'a AmqpMessage,
        config: &SourceConfig,
        frame_limit: usize,
    ) -> ReplayableLetter<'a> {
        let raw = RawLetter::new(message, &self.vhost, self.dlq());
        let reading = raw.reading();
        let letter = ParsedLetter::new(&raw, &reading, config);
        let route = RestoredMessage::new(&raw, &reading).and_then(|message| {
            if message.properties.len() + MAX_ADDED_BYTES > frame_limit {
                return Err(HEADERS_TOO_LARGE);
            }
            let content_hash = if raw.is_from_broker(&reading) { None } else { Some(reading.fingerprint()) };
            Ok(ReplayRoute { target: self.target_of(&letter)?, message, content_hash })
        });
        ReplayableLetter { letter, route }
    }

    /// Returns the queue that a dead letter goes to, or why there is none.
    fn target_of(&self, letter: &ParsedLetter<'_>) -> Result<&RabbitQueue, &'static str> {
        let name = self.target.as_deref().or(letter.origin.as_deref());
        let name = name.ok_or("it does not say which queue it came from: name a target")?;
        let target = self.vhost.queues.get(name).filter(|target| self.may_send_to(target));
        target.ok_or("the queue that it came from no longer exists: name a target")
    }

    /// Returns the queues that the DLQ's messages will go to, as far as that can be told without reading them.
    pub fn likely_targets(&self) -> Vec<&RabbitQueue> {
        let named = self.target.as_ref().and_then(|name| self.vhost.queues.get(name));
        match named.or_else(|| self.vhost.sole_origin(self.dlq())) {
            Some(only) => vec![only],
            None => {
                self.vhost.queues_named(&self.dlq().feeders).filter(|feeder| feeder.role == QueueRole::Work).collect()
            }
        }
    }

    fn may_send_to(&self, queue: &RabbitQueue) -> bool {
        queue.name != self.dlq_name && queue.role != QueueRole::Own
    }
}
