//! What SQS says about queues, and the calls that ask for it. None of these calls touches a message.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{CallError, SqsClient};
use crate::model::{Span, Time};

/// The most URLs in one page of a list. Without this number, SQS stops at the first page and does not say so.
const PAGE_SIZE: u32 = 1000;
/// How far back to look for CloudWatch's latest figure. It comes each minute, but can be 15 minutes late.
const METRIC_WINDOW: Span = Span::from_mins(15);

/// The attributes of one queue.
#[derive(Clone, Debug, Default)]
pub struct SqsQueue {
    pub name: String,
    pub url: String,
    pub arn: String,
    pub counts: MessageCounts,
    pub created_at: Option<Time>,
    /// How long it keeps a message. Not every emulator says.
    pub retention: Option<Span>,
    /// How long a consumer may hold a message before the next one gets it.
    pub visibility_timeout: Span,
    pub redrive: Option<RedrivePolicy>,
}

/// SQS's approximate counts. Each may lag by about a minute.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MessageCounts {
    /// The messages that no consumer holds, including delayed ones.
    pub waiting: u64,
    /// The messages that a consumer has received and not yet deleted.
    pub in_flight: u64,
}

/// The rule by which SQS moves a message that keeps failing to a dead letter queue.
#[derive(Clone, Debug)]
pub struct RedrivePolicy {
    /// The name of the dead letter queue.
    pub target: String,
    pub max_receives: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AttributesAnswer {
    attributes: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct UrlPage {
    /// The two actions that list queues spell it differently.
    #[serde(default, rename = "QueueUrls", alias = "queueUrls")]
    urls: Vec<String>,
    #[serde(rename = "NextToken")]
    next_token: Option<String>,
}

impl MessageCounts {
    pub fn total(self) -> u64 {
        self.waiting.saturating_add(self.in_flight)
    }
}

impl SqsQueue {
    pub fn is_fifo(&self) -> bool {
        is_fifo(&self.name)
    }

    /// About how long a message that always fails stays in this queue, once a consumer has first received it.
    pub fn retry_time(&self) -> Span {
        let receives = self.redrive.as_ref().map_or(1, |policy| policy.max_receives);
        Span::from_millis(self.visibility_timeout.millis().saturating_mul(receives.into()))
    }

    pub fn redrives_to(&self, queue: &str) -> bool {
        self.redrive.as_ref().is_some_and(|policy| policy.target == queue)
    }

    /// Returns `None` if the depth is missing.
    fn parse(url: &str, attributes: &BTreeMap<String, String>) -> Option<Self> {
        let number = |key: &str| attributes.get(key)?.parse::<u32>().ok();
        let seconds = |key: &str| Some(Span::from_secs(number(key)?.into()));
        let delayed = number("ApproximateNumberOfMessagesDelayed").unwrap_or(0);
        let counts = MessageCounts {
            waiting: u64::from(number("ApproximateNumberOfMessages")?) + u64::from(delayed),
            in_flight: number("ApproximateNumberOfMessagesNotVisible")?.into(),
        };
        Some(Self {
            name: last_part(url).to_owned(),
            url: url.to_owned(),
            arn: attributes.get("QueueArn").cloned().unwrap_or_default(),
            counts,
            created_at: attributes.get("CreatedTimestamp").and_then(|text| Time::from_epoch(text.parse().ok()?).ok()),
            retention: seconds("MessageRetentionPeriod"),
            visibility_timeout: seconds("VisibilityTimeout").unwrap_or_default(),
            redrive: attributes.get("RedrivePolicy").and_then(|text| RedrivePolicy::parse(text)),
        })
    }
}

impl RedrivePolicy {
    fn parse(text: &str) -> Option<Self> {
        let policy: Value = serde_json::from_str(text).ok()?;
        // The count is a number or a text, as whoever set the policy wrote it. AWS's default is 10.
        let max_receives = policy["maxReceiveCount"].to_string().trim_matches('"').parse().unwrap_or(10);
        Some(Self { target: last_part(policy["deadLetterTargetArn"].as_str()?).to_owned(), max_receives })
    }
}

/// The name of the queue in its URL or its ARN.
pub fn last_part(address: &str) -> &str {
    address.rsplit(['/', ':']).next().unwrap_or(address)
}

/// SQS demands this ending for a FIFO queue, and allows it for no other.
pub fn is_fifo(name: &str) -> bool {
    name.ends_with(".fifo")
}

impl SqsClient {
    /// The URLs of the region's queues, by name.
    pub async fn queue_urls(&self, prefix: Option<&str>) -> Result<BTreeMap<String, String>, CallError> {
        let filter = prefix.map_or_else(|| json!({}), |prefix| json!({ "QueueNamePrefix": prefix }));
        self.list("ListQueues", "", filter).await
    }

    /// The names of the queues whose redrive policy points to this one.
    pub async fn origins(&self, queue: &SqsQueue) -> Result<Vec<String>, CallError> {
        let urls = self.list("ListDeadLetterSourceQueues", &queue.name, json!({ "QueueUrl": queue.url })).await?;
        Ok(urls.into_keys().collect())
    }

    pub async fn describe(&self, url: &str) -> Result<SqsQueue, CallError> {
        let name = last_part(url);
        let request = json!({ "QueueUrl": url, "AttributeNames": ["All"] });
        let answer: AttributesAnswer = self.read("GetQueueAttributes", name, &request).await?;
        SqsQueue::parse(url, &answer.attributes)
            .ok_or_else(|| CallError::Invalid(format!("SQS did not give the depth of {name}")))
    }

    /// Whether a task that someone started with `StartMessageMoveTask` is taking messages out of the queue.
    pub async fn has_move_task(&self, queue: &SqsQueue) -> Result<bool, CallError> {
        let request = json!({ "SourceArn": queue.arn, "MaxResults": 1 });
        let answer: Value = self.read("ListMessageMoveTasks", &queue.name, &request).await?;
        Ok(matches!(answer["Results"][0]["Status"].as_str(), Some("RUNNING" | "CANCELLING")))
    }

    /// When the oldest message came to the queue, to within a minute. `None` if CloudWatch has no recent figure.
    pub async fn oldest_arrival(&self, queue: &str) -> Result<Option<Time>, CallError> {
        let now = Time::now();
        let request = json!({
            "Namespace": "AWS/SQS",
            "MetricName": "ApproximateAgeOfOldestMessage",
            "Dimensions": [{ "Name": "QueueName", "Value": queue }],
            "StartTime": (now - METRIC_WINDOW).millis() / 1000,
            "EndTime": now.millis() / 1000 + 1,
            "Period": 60,
            "Statistics": ["Maximum"],
        });
        let answer: Value = self.cloudwatch("GetMetricStatistics", &request).await?;
        let points = answer["Datapoints"].as_array().into_iter().flatten();
        let points = points.filter_map(|point| Some((point["Timestamp"].as_f64()?, point["Maximum"].as_f64()?)));
        // An age of zero stands for a queue that was empty, or whose messages have all left the metric.
        let latest = points.max_by(|(a, _), (b, _)| a.total_cmp(b)).filter(|(_, age)| *age > 0.0);
        Ok(latest.and_then(|(at, age)| Time::from_epoch(at - age).ok()))
    }

    async fn list(&self, action: &str, queue: &str, mut request: Value) -> Result<BTreeMap<String, String>, CallError> {
        request["MaxResults"] = PAGE_SIZE.into();
        let mut urls = BTreeMap::new();
        loop {
            let page: UrlPage = self.read(action, queue, &request).await?;
            urls.extend(page.urls.into_iter().map(|url| (last_part(&url).to_owned(), url)));
            match page.next_token {
                Some(token) if request["NextToken"] != token => request["NextToken"] = token.into(),
                _ => return Ok(urls),
            }
        }
    }
}
