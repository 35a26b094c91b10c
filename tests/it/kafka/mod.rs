//! Kafka, on a real broker and with the real frameworks.

mod apps;
mod audit;
mod broker;
mod counts;
mod faults;
mod formats;
mod frameworks;
mod issuer;
mod records;
mod replay;
mod replayer;
mod security;
mod tokens;

use async_trait::async_trait;
use serde_json::Value;

use self::apps::{app, job};
pub use self::broker::Broker;
use crate::contract::{BrokerFixture, Job};
use crate::support::{Daemon, eventually, unique};

const PARTITIONS: i32 = 3;

/// A Spring Kafka listener with a `DeadLetterPublishingRecoverer`.
pub struct KafkaFixture {
    broker: &'static Broker,
    topic: String,
}

#[async_trait]
impl BrokerFixture for KafkaFixture {
    async fn new() -> Self {
        let fixture = Self { broker: Broker::shared().await, topic: unique("jobs") };
        fixture.broker.create(&fixture.topic, PARTITIONS, &[]).await;
        fixture.broker.create(&fixture.queue(), PARTITIONS, &SOUND).await;
        app(&["recoverer", &fixture.topic, &format!("{}-workers", fixture.topic)]).await;
        fixture
    }

    fn url(&self) -> String {
        self.broker.url(&self.queue())
    }

    fn queue(&self) -> String {
        format!("{}-dlt", self.topic)
    }

    fn replay_config(&self) -> String {
        "replay.allow = true\nkafka.settle = \"500ms\"\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        let expected = self.broker.written(&self.queue(), PARTITIONS) + jobs.len() as i64;
        let records = (0..PARTITIONS).cycle().zip(jobs).map(|(partition, Job { key, job_type, error })| {
            job(key, Some(error)).header("__TypeId__", &**job_type).on(partition)
        });
        self.broker.send(&self.topic, records);
        eventually("the jobs to be dead-lettered", || async {
            let written = self.broker.written(&self.queue(), PARTITIONS);
            if written >= expected { Ok(()) } else { Err(format!("{written} of {expected} are")) }
        })
        .await;
    }

    async fn fix(&self) {
        app(&["fix", &self.topic]).await;
    }

    async fn succeeded(&self) -> Vec<String> {
        app(&["report", &self.topic]).await.succeeded
    }

    async fn failures(&self) -> usize {
        app(&["report", &self.topic]).await.failures
    }
}

crate::contract::suite!(KafkaFixture, duplicates_per_crash = 100);

/// The settings of a dead letter topic whose origin has the defaults.
const SOUND: [(&str, &str); 2] = [("retention.ms", "2592000000"), ("max.message.bytes", "2000000")];

/// A new dead letter topic on the shared broker.
async fn dead_letter_topic(partitions: i32, settings: &[(&str, &str)]) -> (&'static Broker, String) {
    let broker = Broker::shared().await;
    let topic = unique("orders") + "-dlt";
    broker.create(&topic, partitions, settings).await;
    (broker, topic)
}

/// A daemon that has found a topic, so that whatever dies from now on is inflow.
async fn watching(url: &str) -> Daemon {
    let daemon = Daemon::start(&[url], "").await;
    eventually("a topic to be found", || async {
        daemon.metrics().await.sum("dlqd_depth", &[]).ok_or("there is none".into())
    })
    .await;
    daemon
}

/// Waits until the daemon shows this total inflow and this depth.
async fn expect_counts(daemon: &Daemon, inflow: usize, depth: usize) {
    daemon.wait_for_metric("dlqd_depth", &[], depth as f64).await;
    eventually(&format!("an inflow of {inflow}"), || async {
        let counted = daemon.metrics().await.sum("dlqd_dead_letters_total", &[]).unwrap_or(0.0);
        if counted == inflow as f64 { Ok(()) } else { Err(format!("it is {counted}")) }
    })
    .await;
}

/// The exported events of one type, once there are exactly `count`.
async fn events(daemon: &Daemon, kind: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} events of type {kind}"), || async {
        let export = daemon.text("/v1/export").await;
        let all = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let found: Vec<_> = all.filter(|event| event["type"] == kind).collect();
        if found.len() == count { Ok(found) } else { Err(format!("there are {}: {:?}", found.len(), found.last())) }
    })
    .await
}

fn millis(time: &Value) -> i64 {
    chrono::DateTime::parse_from_rfc3339(time.as_str().unwrap()).unwrap().timestamp_millis()
}
