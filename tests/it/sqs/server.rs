//! Starts ElasticMQ, and lets a test call it.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::support::{Process, eventually, free_port, http, tool};

static SHARED: OnceCell<(u16, Process)> = OnceCell::const_new();

/// A client of the ElasticMQ that all tests share. It accepts any signature, so these calls have none.
#[derive(Clone)]
pub struct ElasticMq {
    address: String,
    http: reqwest::Client,
}

impl ElasticMq {
    pub async fn shared() -> Self {
        let (port, _) = SHARED.get_or_init(|| async { start() }).await;
        let server = Self { address: format!("http://127.0.0.1:{port}"), http: http() };
        eventually("ElasticMQ to start", || server.try_call("ListQueues", json!({}))).await;
        server
    }

    /// Watches the queues whose names start with `prefix`. The key is in the URL, so dlqd looks for no other.
    pub fn source_url(&self, prefix: &str) -> String {
        format!("sqs://test:test@us-east-1?endpoint={}&prefix={prefix}&poll=200ms&settle=500ms&hold=2s", self.address)
    }

    /// Calls an action on a queue.
    pub async fn call(&self, action: &str, queue: &str, mut body: Value) -> Value {
        body["QueueUrl"] = format!("{}/000000000000/{queue}", self.address).into();
        self.try_call(action, body).await.unwrap()
    }

    /// Creates a queue. With a `dlq`, it moves a message there after one receive.
    pub async fn create(&self, name: &str, dlq: Option<&str>) {
        let mut attributes = json!({ "VisibilityTimeout": "600" });
        if name.ends_with(".fifo") {
            attributes["FifoQueue"] = "true".into();
        }
        if let Some(dlq) = dlq {
            let arn = format!("arn:aws:sqs:us-east-1:000000000000:{dlq}");
            attributes["RedrivePolicy"] =
                json!({ "deadLetterTargetArn": arn, "maxReceiveCount": 1 }).to_string().into();
        }
        self.try_call("CreateQueue", json!({ "QueueName": name, "Attributes": attributes })).await.unwrap();
    }

    /// Receives up to ten messages, and hides them for the queue's visibility timeout.
    pub async fn receive(&self, queue: &str, wait_seconds: u32) -> Vec<Value> {
        let request = json!({
            "MaxNumberOfMessages": 10,
            "WaitTimeSeconds": wait_seconds,
            "MessageAttributeNames": ["All"],
            "MessageSystemAttributeNames": ["All"],
        });
        let answer = self.call("ReceiveMessage", queue, request).await;
        answer["Messages"].as_array().cloned().unwrap_or_default()
    }

    /// Calls a batch action, in which every entry must succeed.
    pub async fn call_batch(&self, action: &str, queue: &str, mut entries: Vec<Value>) {
        for batch in entries.chunks_mut(10) {
            for (id, entry) in batch.iter_mut().enumerate() {
                entry["Id"] = id.to_string().into();
            }
            let answer = self.call(action, queue, json!({ "Entries": batch })).await;
            assert_eq!(answer["Successful"].as_array().map(Vec::len), Some(batch.len()), "{answer}");
        }
    }

    /// How many messages are visible, and how many are in flight.
    pub async fn counts(&self, queue: &str) -> [usize; 2] {
        let answer = self.call("GetQueueAttributes", queue, json!({ "AttributeNames": ["All"] })).await;
        ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
            .map(|name| answer["Attributes"][name].as_str().unwrap().parse().unwrap())
    }

    async fn try_call(&self, action: &str, body: Value) -> Result<Value, String> {
        let request = self.http.post(&self.address).header("x-amz-target", format!("AmazonSQS.{action}"));
        let sending = request.header("content-type", "application/x-amz-json-1.0").body(body.to_string()).send();
        let reply = sending.await.map_err(|error| error.to_string())?;
        let is_success = reply.status().is_success();
        let text = reply.text().await.unwrap();
        if is_success { Ok(serde_json::from_str(&text).unwrap_or_default()) } else { Err(text) }
    }
}

fn start() -> (u16, Process) {
    let port = free_port();
    let mut command = Command::new("java");
    command
        .args(["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp"])
        .arg(tool("elasticmq/lib").join("*"));
    command.args(["-Drest-sqs.bind-hostname=127.0.0.1", "-Dnode-address.host=127.0.0.1", "-Drest-stats.enabled=false"]);
    command.args([format!("-Drest-sqs.bind-port={port}"), format!("-Dnode-address.port={port}")]);
    command.args(["-Daws.region=us-east-1", "org.elasticmq.server.Main"]).stdout(Stdio::null());
    (port, Process::spawn(&mut command))
}
