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

use super::broker::{Broker, Release};
use crate::support::{Daemon, PATIENCE, eventually, unique};

/// A vhost of one test's own.
pub struct Site<'b> {
    pub broker: &'b Broker,
    pub vhost: String,
    pub connection: Connection,
    publishing: Channel,
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

pub fn at_least_once() -> Value {
    json!({ "x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish" })
}

pub fn quorum() -> Value {
    json!({ "x-queue-type": "quorum" })
}

impl Site<'static> {
    pub async fn new(release: Release) -> Self {
        let broker = Broker::shared(release).await;
        let vhost = unique("v");
        broker.api("PUT", &format!("vhosts/{vhost}"), &json!({})).await;
        Site::join(broker, &vhost).await
    }

    /// With the queues of `pair("orders")`, both classic.
    pub async fn with_orders(release: Release) -> Self {
        let site = Self::new(release).await;
        site.pair("orders", json!({}), json!({})).await;
        site
    }
}

impl<'b> Site<'b> {
    pub async fn join(broker: &'b Broker, vhost: &str) -> Self {
        let url = format!("amqp://127.0.0.1:{}/{vhost}", broker.amqp);
        let connection = Connection::connect(&url, ConnectionProperties::default()).await.unwrap();
        let publishing = connection.create_channel().await.unwrap();
        publishing.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        Self { broker, vhost: vhost.into(), connection, publishing }
    }

    pub fn amqp_url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/{}", self.broker.amqp, self.vhost)
    }

    /// `options` start with `&`.
    pub fn url(&self, options: &str) -> String {
        format!("{}?management=http://127.0.0.1:{}&poll=300ms{options}", self.amqp_url(), self.broker.http)
    }

    pub fn label(&self, queue: &str) -> String {
        format!("{}/{queue}", self.vhost)
    }

    /// Returns once the source is up. `keys` go in its table.
    pub async fn watch(&self, options: &str, keys: &str) -> Daemon {
        let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = \"{}\"\n{keys}", self.url(options))).await;
        daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 1.0).await;
        daemon
    }

    /// `path` is the kind of thing, then the rest of its address within the vhost.
    pub async fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let (kind, rest) = path.split_once('/').unwrap_or((path, ""));
        self.broker.api(method, format!("{kind}/{}/{rest}", self.vhost).trim_end_matches('/'), &body).await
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

    /// The topic exchange `work` sends `NAME.*` to the queue NAME, which dead-letters with the same
    /// key through the topic exchange `NAME.dlx` into `NAME.dlq`.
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

    /// A user with the monitoring tag and these permissions: configure, write and read. Its password is its name.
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
            // Many at once, since closing a channel drops what a quorum queue has not yet taken in.
            let settled = match succeed {
                _ if !(count - taken.len() - 1).is_multiple_of(1000) => Ok(true),
                true => delivery.ack(BasicAckOptions { multiple: true }).await,
                false => delivery.nack(BasicNackOptions { multiple: true, requeue: false }).await,
            };
            settled.unwrap();
            taken.push(delivery);
        }
        channel.close(200, "".into()).await.unwrap();
        taken
    }

    /// Dead-letters one message for each number, which is its body. The key names the queue, as in `pair`.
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
        taken.iter().map(|delivery| str::from_utf8(&delivery.data).unwrap().parse().unwrap()).collect()
    }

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

    /// The names of dlqd's `queues` or `exchanges`.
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
