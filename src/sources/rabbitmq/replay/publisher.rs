//! Publishes replayed messages, and waits for the broker to confirm them.
//!
//! Each target queue gets a private fanout exchange. Through it a message reaches no other queue, and keeps its
//! routing key, which it needs to find the dead letter queue if it fails again.
//!
//! The publisher has a connection of its own. During a memory or disk alarm the broker stops reading from a
//! connection that publishes, and the run could then not give back the dead letters that it holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, basic};
use serde_json::json;
use siphasher::sip::SipHasher13;

use crate::sources::SourceError;
use crate::sources::rabbitmq::amqp::{AmqpConnection, CONTROL, Channel, ChannelEvent, methods};
use crate::sources::rabbitmq::letter::REPLAY_ID;
use crate::sources::rabbitmq::settings::RabbitSettings;
use crate::sources::rabbitmq::topology::{Binding, NOWHERE, REPLAY_EXCHANGE_PREFIX};

const PUBLISHING: Channel = CONTROL + 1;

/// A message to publish.
pub struct Outgoing<'a> {
    pub replay_id: &'a str,
    /// The name of the queue that it goes to.
    pub target: &'a str,
    pub routing_key: &'a [u8],
    pub properties: Vec<u8>,
    pub body: &'a [u8],
    /// Whether its worker may publish to the exchange that it came by, even after the run has ended.
    pub needs_lasting_exchange: bool,
}

pub struct ReplayPublisher {
    settings: Arc<RabbitSettings>,
    vhost: String,
    /// The key from which the exchanges are named. It is the same for each run on a queue, so that a run takes over
    /// the exchanges of one that crashed.
    naming_key: u64,
    /// It is opened at the first use.
    connection: Option<AmqpConnection>,
    /// The exchanges that were declared, and whether each outlasts the run.
    exchanges: BTreeMap<String, bool>,
    /// How many messages were published on the channel. The broker numbers its confirms in the same way.
    published: u64,
}

impl ReplayPublisher {
    pub fn new(settings: Arc<RabbitSettings>, vhost: &str, naming_key: u64) -> Self {
        Self {
            settings,
            vhost: vhost.to_owned(),
            naming_key,
            connection: None,
            exchanges: BTreeMap::new(),
            published: 0,
        }
    }

    /// Declares and binds the exchange for a target. That also proves that the user has the permissions.
    pub async fn prepare(&mut self, target: &str, is_lasting: bool) -> Result<(), SourceError> {
        let name = self.exchange_name(target, is_lasting);
        if self.exchanges.contains_key(&name) {
            return Ok(());
        }
        // An alternate exchange from a user's policy would swallow a message whose target is gone.
        let declare = methods::declare_fanout(&name, is_lasting, &json!({ "alternate-exchange": NOWHERE }));
        let bind = methods::bind(target, &Binding::to_fanout(&name));
        let connection = self.connection().await?;
        let replies = connection.call_in_order(CONTROL, vec![declare, bind]).await?;
        if replies.refusal.is_some() && !replies.received.is_empty() {
            _ = connection.call(CONTROL, methods::delete_exchange(&name)).await;
        }
        replies.into_last()?;
        self.exchanges.insert(name, is_lasting);
        Ok(())
    }

    /// Publishes the messages, and says for each whether its target now has it. After an error that is unknown.
    pub async fn publish(&mut self, messages: &[Outgoing<'_>]) -> Result<Vec<bool>, SourceError> {
        let mut exchanges = Vec::new();
        for message in messages {
            self.prepare(message.target, message.needs_lasting_exchange).await?;
            exchanges.push(self.exchange_name(message.target, message.needs_lasting_exchange));
        }
        if !self.connection().await?.is_open(PUBLISHING) {
            self.connection().await?.call(PUBLISHING, methods::confirms()).await?;
            self.published = 0;
        }
        let first_tag = self.published + 1;
        self.published += messages.len() as u64;
        let connection = self.connection().await?;
        for (message, exchange) in messages.iter().zip(exchanges) {
            connection.publish(PUBLISHING, &exchange, message.routing_key, &message.properties, message.body);
        }
        await_confirms(connection, messages, first_tag).await
    }

    /// Whether the broker closed the channel over a message, as it does for one that is too large.
    pub fn was_refused(&self) -> bool {
        let has_lost_only_channel =
            |connection: &AmqpConnection| !connection.is_broken() && !connection.is_open(PUBLISHING);
        self.published > 0 && self.connection.as_ref().is_some_and(has_lost_only_channel)
    }

    /// Deletes the exchanges that are not lasting. It uses `other_connection`, because its own may be blocked.
    pub async fn close(&mut self, other_connection: &mut AmqpConnection) {
        for (name, is_lasting) in std::mem::take(&mut self.exchanges) {
            if !is_lasting {
                _ = other_connection.call(CONTROL, methods::delete_exchange(&name)).await;
            }
        }
        if let Some(mut connection) = self.connection.take() {
            connection.close().await;
        }
    }

    fn exchange_name(&self, target: &str, is_lasting: bool) -> String {
        let hash = SipHasher13::new_with_keys(self.naming_key, is_lasting.into()).hash(target.as_bytes());
        format!("{REPLAY_EXCHANGE_PREFIX}{hash:016x}")
    }

    async fn connection(&mut self) -> Result<&mut AmqpConnection, SourceError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => AmqpConnection::open(&self.settings.replayer, &self.vhost).await?,
        };
        Ok(self.connection.insert(connection))
    }
}

/// Waits until the broker has answered for each message. Their tags count up from `first_tag`.
async fn await_confirms(
    connection: &mut AmqpConnection,
    messages: &[Outgoing<'_>],
    first_tag: u64,
) -> Result<Vec<bool>, SourceError> {
    let mut is_answered = vec![false; messages.len()];
    let mut is_taken = vec![true; messages.len()];
    while is_answered.contains(&false) {
        let (last_tag, covers_earlier, is_ack) = match connection.expect().await? {
            (PUBLISHING, ChannelEvent::Reply(AMQPClass::Basic(basic::AMQPMethod::Ack(ack)))) => {
                (ack.delivery_tag, ack.multiple, true)
            }
            (PUBLISHING, ChannelEvent::Reply(AMQPClass::Basic(basic::AMQPMethod::Nack(nack)))) => {
                (nack.delivery_tag, nack.multiple, false)
            }
            // A message that reached no queue is returned first, and is then confirmed all the same.
            (PUBLISHING, ChannelEvent::Returned(returned)) => {
                let replay_id = returned.properties().headers().text(REPLAY_ID);
                for (message, is_taken) in messages.iter().zip(&mut is_taken) {
                    if messages.len() == 1 || replay_id.as_deref() == Some(message.replay_id) {
                        *is_taken = false;
                    }
                }
                continue;
            }
            (_, ChannelEvent::Ended(error)) => return Err(error),
            _ => continue,
        };
        for (index, tag) in (first_tag..).take(messages.len()).enumerate() {
            if !is_answered[index] && (tag == last_tag || (covers_earlier && tag < last_tag)) {
                is_answered[index] = true;
                is_taken[index] &= is_ack;
            }
        }
    }
    Ok(is_taken)
}
