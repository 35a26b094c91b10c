//! A vhost that belongs to one test, with helpers to set up its queues, dead-letter messages, and check the results.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicNackOptions, BasicPublishOptions, ConfirmSelectOptions,
    QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, Consumer};
use serde_json::{Value, json};

use super::broker::{RabbitNode, Release};
use crate::support::{Daemon, PATIENCE, eventually, unique};

pub struct TestVhost<'b> {
    pub broker: &'b RabbitNode,
    pub name: String,
    pub connection: Connection,
    publishing: Channel,
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

fn number(delivery: &Delivery) -> usize {
    str::from_utf8(&delivery.data).unwrap().parse().unwrap()
}

pub fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

/// The arguments of a quorum queue that dead-letters at least once.
pub fn at_least_once() -> Value {
    json!({ "x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish" })
}

pub fn quorum() -> Value {
    json!({ "x-queue-type": "quorum" })
}

impl TestVhost<'static> {
    /// Creates an empty vhost on the shared node of this release.
    pub async fn new(release: Release) -> Self {
        let broker = RabbitNode::shared(release).await;
        let vhost = unique("v");
        broker.api("PUT", &format!("vhosts/{vhost}"), &json!({})).await;
        TestVhost::join(broker, &vhost).await
    }

    /// Creates a vhost with the classic queues `orders` and `orders.dlq`, as `pair` makes them.
    pub async fn with_orders(release: Release) -> Self {
        let vhost = Self::new(release).await;
        vhost.pair("orders", json!({}), json!({})).await;
        vhost
    }
}

impl<'b> TestVhost<'b> {
    /// Connects to a vhost that already exists.
    pub async fn join(broker: &'b RabbitNode, name: &str) -> Self {
        let url = format!("amqp://127.0.0.1:{}/{name}", broker.amqp);
        let connection = Connection::connect(&url, ConnectionProperties::default()).await.unwrap();
        let publishing = connection.create_channel().await.unwrap();
        publishing.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        Self { broker, name: name.into(), connection, publishing }
    }

    pub fn amqp_url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/{}", self.broker.amqp, self.name)
    }

    /// Returns the URL for dlqd. `options` is empty or starts with `&`.
    pub fn url(&self, options: &str) -> String {
        format!("{}?management=http://127.0.0.1:{}&poll=300ms{options}", self.amqp_url(), self.broker.http)
    }

    /// Returns the name under which dlqd shows a queue of this vhost.
    pub fn label(&self, queue: &str) -> String {
        format!("{}/{queue}", self.name)
    }

    /// Starts a daemon on this vhost, and waits until its source is up. `keys` are added to the source's table.
    pub async fn watch(&self, options: &str, keys: &str) -> Daemon {
        let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = \"{}\"\n{keys}", self.url(options))).await;
        daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 1.0).await;
        daemon
    }

    /// Calls the management API. `path` leaves out the vhost, as in `queues/orders`.
    pub async fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let (kind, rest) = path.split_once('/').unwrap_or((path, ""));
        self.broker.api(method, format!("{kind}/{}/{rest}", self.name).trim_end_matches('/'), &body).await
    }

    pub async fn queue(&self, name: &str, arguments: Value) {
        self.api("PUT", &format!("queues/{name}"), json!({ "durable": true, "arguments": arguments })).await;
    }

    pub async fn exchange(&self, name: &str, kind: &str) {
        self.api("PUT", &format!("exchanges/{name}"), json!({ "type": kind, "durable": true })).await;
    }

    pub async fn bind(&self, exchange: &str, key: &str, queue: &str) {
        self.api("POST", &format!("bindings/e/{exchange}/q/{queue}"), json!({ "routing_key": key })).await;
    }

    pub async fn policy(&self, name: &str, pattern: &str, priority: u32, definition: Value) {
        let policy = json!({ "pattern": pattern, "priority": priority, "definition": definition, "apply-to": "all" });
        self.api("PUT", &format!("policies/{name}"), policy).await;
    }

    /// Creates a work queue NAME and its dead letter queue `NAME.dlq`, with the arguments `work` and `dead`.
    ///
    /// The topic exchange `work` sends the keys `NAME.*` to the work queue. It dead-letters with the same key through
    /// the topic exchange `NAME.dlx`.
    pub async fn pair(&self, name: &str, mut work: Value, dead: Value) {
        let dlx = format!("{name}.dlx");
        let dlq = format!("{name}.dlq");
        let key = format!("{name}.*");
        work["x-dead-letter-exchange"] = dlx.as_str().into();
        for (exchange, queue, arguments) in [(&*dlx, &*dlq, dead), ("work", name, work)] {
            self.exchange(exchange, "topic").await;
            self.queue(queue, arguments).await;
            self.bind(exchange, &key, queue).await;
        }
    }

    /// Creates a user with the monitoring tag and these permissions. Returns its name, which is also its password.
    pub async fn user(&self, [configure, write, read]: [&str; 3]) -> String {
        let name = unique("user");
        self.broker.api("PUT", &format!("users/{name}"), &json!({ "password": name, "tags": "monitoring" })).await;
        self.api(
            "PUT",
            &format!("permissions/{name}"),
            json!({ "configure": configure, "write": write, "read": read }),
        )
        .await;
        name
    }

    /// Publishes the messages, and asserts that the broker confirms each one.
    pub async fn publish(
        &self,
        exchange: &str,
        key: &str,
        messages: impl IntoIterator<Item = (BasicProperties, Vec<u8>)>,
    ) {
        let mut confirms = Vec::new();
        for (properties, body) in messages {
            let options = BasicPublishOptions::default();
            confirms.push(self.publishing.basic_publish(exchange.into(), key.into(), options, &body, properties).await);
        }
        for confirm in confirms {
            assert!(confirm.unwrap().await.unwrap().is_ack());
        }
    }

    pub async fn consume(&self, queue: &str) -> (Channel, Consumer) {
        let channel = self.connection.create_channel().await.unwrap();
        let consumer =
            channel.basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), FieldTable::default());
        let consumer = consumer.await.unwrap();
        (channel, consumer)
    }

    /// Takes the next messages of a queue, and acknowledges or rejects them in order.
    pub async fn take(&self, queue: &str, count: usize, succeed: bool) -> Vec<Delivery> {
        let (channel, mut consumer) = self.consume(queue).await;
        let mut taken = Vec::new();
        while taken.len() < count {
            let next = tokio::time::timeout(PATIENCE, consumer.next()).await;
            let delivery = next.unwrap_or_else(|_| panic!("{queue} holds fewer than {count}")).unwrap().unwrap();
            // They are settled many at once, because closing a channel drops what a quorum queue has not taken in.
            let still_to_come = count - taken.len() - 1;
            if still_to_come.is_multiple_of(1000) {
                if succeed {
                    delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
                } else {
                    delivery.nack(BasicNackOptions { multiple: true, requeue: false }).await.unwrap();
                }
            }
            taken.push(delivery);
        }
        channel.close(200, "".into()).await.unwrap();
        taken
    }

    /// Dead-letters one message for each number, with that number as its body. The key starts with the name of a `pair`.
    pub async fn fail(&self, key: &str, numbers: std::ops::Range<usize>) {
        let count = numbers.len();
        let messages: Vec<_> = numbers.map(|number| (persistent(), number.to_string().into_bytes())).collect();
        self.publish("work", key, messages).await;
        self.take(key.split('.').next().unwrap(), count, false).await;
    }

    /// Empties a queue that holds `count` messages from `fail`, and gives their numbers.
    pub async fn numbers(&self, queue: &str, count: usize) -> Vec<usize> {
        self.wait_for_ready(queue, count).await;
        let taken = self.take(queue, count, true).await;
        taken.iter().map(number).collect()
    }

    /// Acknowledges the next messages of a queue one by one, as a worker does, and gives their numbers.
    pub async fn work(&self, queue: &str, count: usize) -> Vec<usize> {
        let (_channel, consumer) = self.consume(queue).await;
        let finish = |delivery: lapin::Result<Delivery>| async move {
            let delivery = delivery.unwrap();
            delivery.ack(BasicAckOptions::default()).await.unwrap();
            number(&delivery)
        };
        tokio::time::timeout(PATIENCE, consumer.take(count).then(finish).collect()).await.unwrap()
    }

    /// Waits until `dlqd status` gives advice that contains `text`.
    pub async fn wait_for_advice(&self, daemon: &Daemon, text: &str) {
        eventually(text, || async {
            let status = daemon.text("/v1/status").await;
            if status.contains(text) { Ok(()) } else { Err(status) }
        })
        .await;
    }

    /// Returns how many messages wait in the queue at this moment.
    pub async fn ready(&self, queue: &str) -> usize {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        self.publishing.queue_declare(queue.into(), options, FieldTable::default()).await.unwrap().message_count()
            as usize
    }

    pub async fn wait_for_ready(&self, queue: &str, count: usize) {
        eventually(&format!("{count} in {queue}"), || async {
            let ready = self.ready(queue).await;
            if ready == count { Ok(()) } else { Err(format!("it has {ready}")) }
        })
        .await;
    }

    pub async fn wait_for_statistic(&self, queue: &str, name: &str, value: Value) {
        eventually(&format!("{name} of {queue} to be {value}"), || async {
            let found = self.api("GET", &format!("queues/{queue}"), Value::Null).await;
            if found[name] == value { Ok(()) } else { Err(format!("it is {}", found[name])) }
        })
        .await;
    }

    /// Returns the names of what dlqd has created in this vhost. `kind` is `queues` or `exchanges`.
    pub async fn own(&self, kind: &str) -> Vec<String> {
        let listed = self.api("GET", kind, Value::Null).await;
        let names = listed.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap().to_owned());
        names.filter(|name| name.starts_with("dlqd.")).collect()
    }

    pub async fn wait_for_taps(&self, count: usize) {
        eventually(&format!("{count} taps"), || async {
            let taps = self.own("queues").await;
            if taps.len() == count { Ok(()) } else { Err(format!("{taps:?}")) }
        })
        .await;
    }

    /// Waits for a queue's depth and then its inflow, and checks that later polls add nothing.
    pub async fn expect(&self, daemon: &Daemon, queue: &str, depth: usize, inflow: usize) {
        let labels = [("queue", &*self.label(queue))];
        daemon.wait_for_metric("dlqd_depth", &labels, depth as f64).await;
        if inflow > 0 {
            daemon.wait_for_metric("dlqd_dead_letters_total", &labels, inflow as f64).await;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &labels).unwrap_or(0.0), inflow as f64);
    }
}
