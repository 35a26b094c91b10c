//! Reads a queue by receiving its messages and keeping them hidden.
//!
//! SQS cannot page through a queue or fetch a message by its id. But a received message is hidden for a time, so
//! receiving until nothing is left shows each message once. Only the handles are kept, and never the bodies. If dlqd
//! dies, the messages show again by themselves.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use siphasher::sip::SipHasher13;

use super::client::{CallError, PARALLEL_CALLS, SqsClient};
use super::config::SqsConfig;
use super::message::SqsMessage;
use super::queue::SqsQueue;
use crate::model::spelling::counted;
use crate::sources::SourceError;

/// The most messages that SQS takes or gives in one call.
pub const BATCH_SIZE: usize = 10;
/// The most messages that dlqd holds. SQS allows about 120,000, and each handle takes about half a KiB.
pub const MAX_HELD: usize = 100_000;
/// How much longer messages are hidden for each one in the queue. A sweep is several times faster than this, so it ends
/// before the first message shows again. A longer time would keep them hidden for longer after a crash.
const HOLD_PER_MESSAGE: Duration = Duration::from_millis(2);
/// The longest time for which SQS hides a message.
const LONGEST_HOLD: Duration = Duration::from_hours(12);
/// How much longer than usual a long poll must take, to show that the queue was empty until a new message came.
const CLEAR_WAIT: Duration = Duration::from_millis(100);

/// The messages that dlqd has received from one queue, and has neither deleted nor released.
pub struct QueueHold {
    name: String,
    url: String,
    /// The key of the hash by which messages are known. A message's id itself must not be stored.
    hash_key: u64,
    hold_time: Duration,
    /// The depth at the start, less what dlqd has deleted.
    expected: usize,
    /// The latest receipt handle of each message.
    handles: HashMap<u64, String>,
}

pub struct Received {
    /// A keyed hash of the message's id.
    pub key: u64,
    /// False if this hold has received the message before.
    pub is_new: bool,
    pub message: SqsMessage,
}

/// How hard one receive looks for messages.
#[derive(Clone, Copy, PartialEq)]
enum Polling {
    /// It asks only some of SQS's servers, so an empty answer proves nothing.
    Short,
    /// It asks all of them, and waits up to a second for a message.
    Long,
}

#[derive(Deserialize)]
struct ReceiveAnswer {
    #[serde(default, rename = "Messages")]
    messages: Vec<SqsMessage>,
}

impl QueueHold {
    /// Starts to hold the messages of a queue, whose attributes must be fresh. It fails if a receive could do harm.
    /// The error is `Unavailable` if the obstacle will pass by itself.
    pub async fn begin(
        client: &SqsClient,
        queue: &SqsQueue,
        config: &SqsConfig,
        hash_key: u64,
    ) -> Result<Self, SourceError> {
        let name = &queue.name;
        if let Some(policy) = &queue.redrive {
            return Err(SourceError::Refused(format!(
                "{name} has a redrive policy of its own, so reading it could move its messages to {}: remove that policy",
                policy.target
            )));
        }
        if queue.counts.in_flight > 0 {
            return Err(SourceError::Unavailable(format!(
                "{name} has {} in flight, so a consumer or an earlier read is using it: try again in a minute",
                counted(queue.counts.in_flight, "message")
            )));
        }
        let has_move_task = match client.has_move_task(queue).await {
            Ok(has_move_task) => has_move_task,
            // SQS refuses the question for a queue that cannot have such a task, and some emulators fail at it.
            Err(CallError::Invalid(_)) => false,
            Err(CallError::Other(SourceError::Unavailable(_))) if is_emulator(config) => false,
            Err(error) => return Err(error.into()),
        };
        if has_move_task {
            return Err(SourceError::Unavailable(format!("a move task is emptying {name}: wait for it, or cancel it")));
        }
        let expected = queue.counts.total().min(MAX_HELD as u64) as usize;
        Ok(Self {
            name: name.clone(),
            url: queue.url.clone(),
            hash_key,
            hold_time: config.hold.duration() + HOLD_PER_MESSAGE * expected as u32,
            expected,
            handles: HashMap::default(),
        })
    }

    /// Receives until the queue has nothing more to give, or until `each` has broken off and the calls under way have
    /// ended.
    pub async fn sweep(
        &mut self,
        client: &SqsClient,
        mut each: impl FnMut(Received) -> ControlFlow<()> + Send,
    ) -> Result<(), SourceError> {
        let began = Instant::now();
        let mut calls = 1;
        loop {
            if self.handles.len() > MAX_HELD {
                return Err(too_deep(&self.name));
            }
            // If messages showed again as fast as they were read, the sweep would never end.
            self.hold_time = self.hold_time.max(began.elapsed() * 2).min(LONGEST_HOLD);
            let asked_at = Instant::now();
            let mut batch = self.receive(client, calls, Polling::Short).await?;
            let mut is_over = false;
            if batch.is_empty() {
                let round_trip = asked_at.elapsed();
                batch = self.receive(client, 1, Polling::Long).await?;
                // While dead letters keep arriving, a long poll is never empty. But it has to wait for them.
                let had_to_wait = asked_at.elapsed() > round_trip * 3 + CLEAR_WAIT;
                is_over = batch.is_empty() || (had_to_wait && self.handles.len() >= self.expected);
            }
            let is_mostly_full = batch.len() * 2 > calls * BATCH_SIZE;
            calls = if is_mostly_full { (calls * 2).min(PARALLEL_CALLS) } else { 1 };
            for received in batch {
                is_over |= each(received).is_break();
            }
            if is_over {
                return Ok(());
            }
        }
    }

    /// Makes several calls at once.
    async fn receive(
        &mut self,
        client: &SqsClient,
        calls: usize,
        polling: Polling,
    ) -> Result<Vec<Received>, SourceError> {
        let request = json!({
            "QueueUrl": self.url,
            "MaxNumberOfMessages": BATCH_SIZE,
            "VisibilityTimeout": self.hold_time.as_secs(),
            "WaitTimeSeconds": u8::from(polling == Polling::Long),
            "MessageSystemAttributeNames": ["All"],
            "MessageAttributeNames": ["All"],
        });
        let call = |_| client.change::<ReceiveAnswer>("ReceiveMessage", &self.name, &request);
        let answers = join_all((0..calls).map(call)).await;
        let mut received = Vec::new();
        let mut failure = None;
        // The handles of the calls that worked are kept even if another failed, so that they can be released.
        for answer in answers {
            match answer {
                Ok(answer) => received.extend(answer.messages.into_iter().map(|message| self.note(message))),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(received), |error| Err(error.into()))
    }

    /// Lets these messages show again, so that the next receive gets them.
    pub async fn uncover(&self, client: &SqsClient, keys: &[u64]) -> Result<(), SourceError> {
        // An entry fails if its message has already shown again, which is what was asked for.
        self.call_in_batches(client, "ChangeMessageVisibilityBatch", keys, json!({ "VisibilityTimeout": 0 })).await?;
        Ok(())
    }

    /// Deletes messages that were just received. A delete with an older handle may succeed without deleting.
    pub async fn delete(&mut self, client: &SqsClient, keys: &[u64]) -> Result<(), SourceError> {
        let failed = self.call_in_batches(client, "DeleteMessageBatch", keys, json!({})).await?;
        if failed > 0 {
            let what = counted(failed as u64, "message");
            return Err(SourceError::Unavailable(format!("SQS could not delete {what} from {}", self.name)));
        }
        for key in keys {
            self.handles.remove(key);
        }
        self.expected = self.expected.saturating_sub(keys.len());
        Ok(())
    }

    /// Lets every message show again. After an error, they do so when their time is up.
    pub async fn release_all(&mut self, client: &SqsClient) -> Result<(), SourceError> {
        let keys: Vec<_> = self.handles.keys().copied().collect();
        let released = self.uncover(client, &keys).await;
        self.handles = HashMap::default();
        released
    }

    fn note(&mut self, mut message: SqsMessage) -> Received {
        let key = SipHasher13::new_with_keys(self.hash_key, 0).hash(message.message_id.as_bytes());
        let is_new = self.handles.insert(key, std::mem::take(&mut message.receipt_handle)).is_none();
        Received { key, is_new, message }
    }

    /// Calls a batch action with one entry for each message, and returns how many entries failed.
    async fn call_in_batches(
        &self,
        client: &SqsClient,
        action: &str,
        keys: &[u64],
        template: Value,
    ) -> Result<usize, SourceError> {
        let handles: Vec<_> = keys.iter().filter_map(|key| self.handles.get(key)).collect();
        let request = |batch: &[&String]| {
            let mut entries = vec![template.clone(); batch.len()];
            for (index, entry) in entries.iter_mut().enumerate() {
                entry["Id"] = index.to_string().into();
                entry["ReceiptHandle"] = batch[index].as_str().into();
            }
            json!({ "QueueUrl": self.url, "Entries": entries })
        };
        let mut failed = 0;
        for round in handles.chunks(BATCH_SIZE * PARALLEL_CALLS) {
            let requests: Vec<_> = round.chunks(BATCH_SIZE).map(request).collect();
            for answer in join_all(requests.iter().map(|it| client.change::<Value>(action, &self.name, it))).await {
                failed += answer?["Failed"].as_array().map_or(0, Vec::len);
            }
        }
        Ok(failed)
    }
}

/// The error for a queue with more than `MAX_HELD` messages.
pub fn too_deep(queue: &str) -> SourceError {
    SourceError::Refused(format!(
        "{queue} has more than {}, and SQS cannot hide so many at once: move some back with aws sqs \
         start-message-move-task",
        counted(MAX_HELD as u64, "message")
    ))
}

/// AWS's own endpoints all use TLS.
fn is_emulator(config: &SqsConfig) -> bool {
    config.endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"))
}
