//! Connects RabbitMQ to the contract suite, the tests that every broker must pass.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::broker::Release;
use super::vhost::{TestVhost, persistent, text};
use crate::contract::{BrokerFixture, Job};
use crate::support::eventually;

/// What the worker has done, and whether its bug is fixed.
#[derive(Default)]
struct WorkerRuns {
    fixed: bool,
    succeeded: Vec<String>,
    failures: usize,
}

/// A tapped classic dead letter queue. The broker records no error text, so the worker republishes
/// a failed job with its error, as Spring's recoverer does.
pub struct RabbitFixture {
    pub vhost: TestVhost<'static>,
    runs: Arc<Mutex<WorkerRuns>>,
    _worker: AbortOnDropHandle<()>,
}

#[async_trait]
impl BrokerFixture for RabbitFixture {
    async fn new() -> Self {
        let vhost = TestVhost::with_orders(Release::V4).await;
        let (channel, mut consumer) = vhost.consume("orders").await;
        let runs = Arc::<Mutex<WorkerRuns>>::default();
        let record = runs.clone();
        let worker = tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let job: Value = serde_json::from_slice(&delivery.data).unwrap();
                if record.lock().unwrap().fixed {
                    record.lock().unwrap().succeeded.push(job["key"].as_str().unwrap().into());
                } else {
                    record.lock().unwrap().failures += 1;
                    let mut headers = delivery.properties.headers().clone().unwrap_or_default();
                    headers.insert("x-exception-message".into(), text(job["error"].as_str().unwrap()));
                    headers.insert("x-original-exchange".into(), text(delivery.exchange.as_str()));
                    headers.insert("x-original-routingKey".into(), text(delivery.routing_key.as_str()));
                    let key = delivery.routing_key.clone();
                    let properties = delivery.properties.clone().with_headers(headers);
                    let options = BasicPublishOptions::default();
                    channel.basic_publish("orders.dlx".into(), key, options, &delivery.data, properties).await.unwrap();
                }
                delivery.ack(BasicAckOptions::default()).await.unwrap();
            }
        });
        Self { vhost, runs, _worker: AbortOnDropHandle::new(worker) }
    }

    /// Durable, so that counts and outcomes stay exact across restarts.
    fn url(&self) -> String {
        self.vhost.url("&tap=durable")
    }

    fn queue(&self) -> String {
        self.vhost.label("orders.dlq")
    }

    fn replay_config(&self) -> String {
        "replay.allow = true\nrabbitmq.settle = \"2s\"\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        let expected = self.vhost.ready("orders.dlq").await + jobs.len();
        let message = |job: &Job| {
            let properties =
                persistent().with_type(job.job_type.as_str().into()).with_message_id(job.key.as_str().into());
            let properties = properties.with_timestamp(chrono::Utc::now().timestamp().unsigned_abs());
            (properties, json!({ "key": job.key, "error": job.error }).to_string().into_bytes())
        };
        self.vhost.publish("work", "orders.job", jobs.iter().map(message).collect::<Vec<_>>()).await;
        eventually("the jobs to be dead-lettered", || async {
            let ready = self.vhost.ready("orders.dlq").await;
            if ready >= expected { Ok(()) } else { Err(format!("{ready} of {expected}")) }
        })
        .await;
    }

    async fn fix(&self) {
        self.runs.lock().unwrap().fixed = true;
    }

    async fn succeeded(&self) -> Vec<String> {
        self.runs.lock().unwrap().succeeded.clone()
    }

    async fn failures(&self) -> usize {
        self.runs.lock().unwrap().failures
    }
}
