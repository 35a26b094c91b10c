//! A work queue with its dead letter queue, and a consumer that fails at every job until it is fixed.

use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::server::ElasticMq;
use crate::contract::Job;
use crate::support::{eventually, unique};

/// How many message groups a FIFO queue's jobs take turns in.
pub const GROUPS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    /// The consumer gives the message back, and SQS moves it.
    LeaveToRedrive,
    /// The consumer writes a wrapper to the dead letter queue, without the message's attributes.
    WriteWrapper,
}

#[derive(Default)]
pub struct WorkRecord {
    pub is_fixed: bool,
    /// The keys of the jobs that succeeded, in the order in which they ran.
    pub succeeded: Vec<String>,
    pub failures: usize,
}

pub struct WorkQueue {
    pub server: ElasticMq,
    pub name: String,
    pub dlq: String,
    stem: String,
    record: Arc<Mutex<WorkRecord>>,
    _consumer: AbortOnDropHandle<()>,
}

impl WorkQueue {
    /// `ending` is `.fifo` for a FIFO queue.
    pub async fn start(ending: &str, on_failure: OnFailure) -> Self {
        let server = ElasticMq::shared().await;
        let stem = unique("shop") + "-jobs";
        let name = format!("{stem}{ending}");
        let dlq = format!("{stem}-dlq{ending}");
        server.create(&dlq, None).await;
        server.create(&name, (on_failure == OnFailure::LeaveToRedrive).then_some(&dlq)).await;
        let record = Arc::<Mutex<WorkRecord>>::default();
        let consumer = tokio::spawn(consume(server.clone(), name.clone(), dlq.clone(), on_failure, record.clone()));
        Self { server, name, dlq, stem, record, _consumer: AbortOnDropHandle::new(consumer) }
    }

    pub fn source_url(&self) -> String {
        self.server.source_url(&self.stem)
    }

    pub fn record(&self) -> MutexGuard<'_, WorkRecord> {
        self.record.lock().unwrap()
    }

    /// Sends the jobs, and returns when they are all dead letters.
    pub async fn fail(&self, jobs: &[Job]) {
        let entry = |(number, Job { key, job_type, error }): (usize, &Job)| {
            let mut entry = json!({
                "MessageBody": json!({ "key": key, "jobType": job_type, "plan": { "throw": error } }).to_string(),
                // SQS records no error, so a cause can only come with the message.
                "MessageAttributes": { "error-message": { "DataType": "String", "StringValue": error } },
            });
            if self.name.ends_with(".fifo") {
                entry["MessageGroupId"] = format!("group{}", number % GROUPS).into();
                entry["MessageDeduplicationId"] = key.as_str().into();
            }
            entry
        };
        let expected = self.server.counts(&self.dlq).await.iter().sum::<usize>() + jobs.len();
        self.server.call_batch("SendMessageBatch", &self.name, jobs.iter().enumerate().map(entry).collect()).await;
        eventually("the jobs to be dead-lettered", || async {
            let depth: usize = self.server.counts(&self.dlq).await.iter().sum();
            if depth >= expected { Ok(()) } else { Err(format!("{depth} of {expected} are")) }
        })
        .await;
    }
}

async fn consume(server: ElasticMq, queue: String, dlq: String, on_failure: OnFailure, record: Arc<Mutex<WorkRecord>>) {
    let mut wait_seconds = 1;
    loop {
        let messages = server.receive(&queue, wait_seconds).await;
        // SQS moves a failed message at the next receive, so that one must not wait.
        wait_seconds = u32::from(messages.is_empty());
        let jobs: Vec<Value> = messages.iter().map(|it| it["Body"].as_str().unwrap().parse().unwrap()).collect();
        let is_fixed = {
            let mut record = record.lock().unwrap();
            if record.is_fixed {
                record.succeeded.extend(jobs.iter().map(|job| job["key"].as_str().unwrap().to_owned()));
            } else {
                record.failures += jobs.len();
            }
            record.is_fixed
        };
        let mut handles: Vec<_> = messages.iter().map(|it| json!({ "ReceiptHandle": it["ReceiptHandle"] })).collect();
        if !is_fixed && on_failure == OnFailure::LeaveToRedrive {
            for handle in &mut handles {
                handle["VisibilityTimeout"] = 0.into();
            }
            server.call_batch("ChangeMessageVisibilityBatch", &queue, handles).await;
            continue;
        }
        if !is_fixed {
            let wrapper = |job: &Value| json!({ "error": job["plan"]["throw"], "queue": queue, "payload": job });
            let entries = jobs.iter().map(|job| json!({ "MessageBody": wrapper(job).to_string() })).collect();
            server.call_batch("SendMessageBatch", &dlq, entries).await;
        }
        server.call_batch("DeleteMessageBatch", &queue, handles).await;
    }
}
