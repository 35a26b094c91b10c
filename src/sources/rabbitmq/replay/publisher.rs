//! Publishes with confirms, through a private fanout for each target. That keeps a message's
//! routing key, which a second failure needs to find the dead letter queue, and reaches no other queue.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use amq_protocol::protocol::{AMQPClass, basic};
use serde_json::{Value, json};

use crate::sources::SourceError;
use crate::sources::rabbitmq::amqp::{CONTROL, Channel, Connection, Event, methods};
use crate::sources::rabbitmq::inspect::READING;
use crate::sources::rabbitmq::letter::REPLAY_ID;
use crate::sources::rabbitmq::topology::NOWHERE;

pub const EXCHANGE_PREFIX: &str = "dlqd.replay.";
const PUBLISHING: Channel = READING + 1;

pub struct Outgoing<'a> {
    pub replay_id: &'a str,
    pub target: &'a str,
    pub routing_key: &'a [u8],
    pub properties: Vec<u8>,
    pub body: &'a [u8],
    /// Its worker may publish to the exchange that it came by, even after the run.
    pub lasting: bool,
}

pub struct Publisher {
    /// The same for each run on a queue, so that a run takes over the exchanges of one that crashed.
    key: u64,
    /// By target, and whether it outlasts the run.
    exchanges: BTreeMap<(String, bool), String>,
    published: u64,
}

impl Publisher {
    pub fn new(key: u64) -> Self {
        Self { key, exchanges: BTreeMap::new(), published: 0 }
    }

    /// Proves the route and its permissions.
    pub async fn prepare(
        &mut self,
        connection: &mut Connection,
        target: &str,
        lasting: bool,
    ) -> Result<(), SourceError> {
        if let Entry::Vacant(entry) = self.exchanges.entry((target.to_owned(), lasting)) {
            let hash = siphasher::sip::SipHasher13::new_with_keys(self.key, lasting.into()).hash(target.as_bytes());
            let name = format!("{EXCHANGE_PREFIX}{hash:016x}");
            // An alternate exchange from a policy would swallow a message that has lost its target.
            let declare = methods::declare_fanout(&name, lasting, &json!({ "alternate-exchange": NOWHERE }));
            connection.call(CONTROL, declare).await?;
            if let Err(error) = connection.call(CONTROL, methods::bind(target, &name, "", &Value::Null)).await {
                _ = connection.call(CONTROL, methods::delete_exchange(&name)).await;
                return Err(error);
            }
            entry.insert(name);
        }
        Ok(())
    }

    /// Answers for each whether its target now has it.
    pub async fn publish(
        &mut self,
        connection: &mut Connection,
        messages: &[Outgoing<'_>],
    ) -> Result<Vec<bool>, SourceError> {
        for message in messages {
            self.prepare(connection, message.target, message.lasting).await?;
        }
        if !connection.is_open(PUBLISHING) {
            connection.call(PUBLISHING, methods::confirms()).await?;
            self.published = 0;
        }
        for Outgoing { target, routing_key, properties, body, lasting, .. } in messages {
            let exchange = &self.exchanges[&((*target).to_owned(), *lasting)];
            connection.publish(PUBLISHING, exchange, routing_key, properties, body);
        }
        let tags = self.published + 1..;
        self.published += messages.len() as u64;
        let mut answers = vec![None; messages.len()];
        let mut returned = Vec::new();
        while answers.contains(&None) {
            let (last, multiple, taken) = match connection.expect().await? {
                (PUBLISHING, Event::Reply(AMQPClass::Basic(basic::AMQPMethod::Ack(ack)))) => {
                    (ack.delivery_tag, ack.multiple, true)
                }
                (PUBLISHING, Event::Reply(AMQPClass::Basic(basic::AMQPMethod::Nack(nack)))) => {
                    (nack.delivery_tag, nack.multiple, false)
                }
                // It comes before its ack.
                (PUBLISHING, Event::Returned(message)) => {
                    returned.push(message.properties().headers().text(REPLAY_ID).map(String::from));
                    continue;
                }
                (_, Event::Ended(error)) => return Err(error),
                _ => continue,
            };
            for ((tag, answer), message) in tags.clone().zip(&mut answers).zip(messages) {
                if tag == last || (multiple && tag < last) {
                    let is_other = |id: &Option<String>| messages.len() > 1 && id.as_deref() != Some(message.replay_id);
                    answer.get_or_insert(taken && returned.iter().all(is_other));
                }
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    pub async fn remove_exchanges(&mut self, connection: &mut Connection) {
        for (_, name) in std::mem::take(&mut self.exchanges).into_iter().filter(|((_, lasting), _)| !lasting) {
            _ = connection.call(CONTROL, methods::delete_exchange(&name)).await;
        }
    }
}
