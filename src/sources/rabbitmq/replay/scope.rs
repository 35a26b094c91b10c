//! The dead letter queue (DLQ) of a replay within its vhost, and the work queue that each message goes back to.

use super::outgoing::MAX_ADDED_BYTES;
use crate::sources::SourceError;
use crate::sources::rabbitmq::RabbitMq;
use crate::sources::rabbitmq::amqp::AmqpMessage;
use crate::sources::rabbitmq::letter::ParsedLetter;
use crate::sources::rabbitmq::topology::{QueueRole, QueueType, RabbitQueue, Vhost};

pub struct ReplayScope {
    pub vhost: Vhost,
    /// The queue that the user named, in place of the one that each message came from.
    pub target: Option<String>,
    dlq_name: String,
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

    /// Returns the queue that a message goes to, or why it cannot be replayed.
    /// `frame_limit` is the size of the largest frame that the broker accepts. All headers must fit in one frame.
    pub fn target_of(
        &self,
        message: &AmqpMessage,
        letter: &ParsedLetter<'_>,
        frame_limit: usize,
    ) -> Result<&RabbitQueue, &'static str> {
        let name = self.target.as_deref().or(letter.origin.as_deref());
        let name = name.ok_or("it does not say which queue it came from: name a target")?;
        if message.properties.len() + MAX_ADDED_BYTES > frame_limit {
            return Err("its headers are larger than the broker accepts from a publisher");
        }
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
