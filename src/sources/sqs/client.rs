//! Sends signed requests to SQS and CloudWatch, and turns their refusals into errors that name the cause.
//!
//! Every request goes to the configured address. A queue's URL is only ever a value in the body.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use chrono::DateTime;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::sleep;

use super::config::SqsSettings;
use crate::model::{Time, clip};
use crate::net;
use crate::sources::aws::AwsSigner;
use crate::sources::{Endpoint, SourceError};

/// How many calls run at the same time. More would be faster, but each may hold 10 MiB of messages.
pub const PARALLEL_CALLS: usize = 8;
/// How long one call may take. A shorter time finds a dead network sooner, but gives up on a large batch.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The pause before each further try of a call that only reads. AWS expects clients to try again after an error.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];
/// The longest error code that is shown. AWS's own are shorter.
const MAX_CODE_BYTES: usize = 80;

/// The error codes with which AWS refuses the credentials themselves.
const BAD_CREDENTIALS: [&str; 9] = [
    "ExpiredToken",
    "ExpiredTokenException",
    "IncompleteSignature",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidSignatureException",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
];

pub struct SqsClient {
    signer: AwsSigner,
    sqs: AwsService,
    cloudwatch: AwsService,
    /// The time in the `Date` header of the latest answer, in milliseconds. It is 0 before the first.
    server_millis: AtomicI64,
}

/// One service that speaks AWS's JSON protocol.
struct AwsService {
    /// The name that users see. In lower case it is the prefix of the service's permissions.
    title: &'static str,
    signing_name: &'static str,
    /// What stands before the action in the header `X-Amz-Target`.
    target: &'static str,
    address: url::Url,
    http: reqwest::Client,
}

/// A failed call, sorted by what a caller can do about it.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the queue {0} does not exist")]
    NoSuchQueue(String),
    /// The credentials are good, but lack a permission.
    #[error("{0}")]
    Forbidden(String),
    /// The service will never accept this request.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Other(#[from] SourceError),
}

impl From<CallError> for SourceError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::NoSuchQueue(_) | CallError::Invalid(_) => Self::Refused(error.to_string()),
            CallError::Forbidden(reason) => Self::Denied(reason),
            CallError::Other(error) => error,
        }
    }
}

impl SqsClient {
    /// Builds a client with the key in `endpoint`, or else with the credentials that it finds. It does not connect.
    pub fn new(settings: &SqsSettings, endpoint: &Endpoint, profile: Option<&str>) -> Result<Self, SourceError> {
        let cloudwatch = settings.cloudwatch_address();
        Ok(Self {
            signer: AwsSigner::new(&settings.region, endpoint, profile)?,
            sqs: AwsService::new("SQS", "sqs", "AmazonSQS", &settings.sqs_address())?,
            cloudwatch: AwsService::new("CloudWatch", "monitoring", "GraniteServiceVersion20100801", &cloudwatch)?,
            server_millis: AtomicI64::new(0),
        })
    }

    /// Calls an action of SQS that changes nothing, and tries again after a passing error.
    /// `queue` is for error messages, and is empty if the action concerns no queue.
    pub async fn read<T: DeserializeOwned>(&self, action: &str, queue: &str, body: &Value) -> Result<T, CallError> {
        for pause in RETRY_PAUSES {
            match self.post(&self.sqs, action, queue, body).await {
                Err(CallError::Other(SourceError::Unavailable(_))) => {}
                answer => return answer,
            }
            sleep(pause).await;
        }
        self.post(&self.sqs, action, queue, body).await
    }

    /// Calls an action of SQS once. After an error, it may still have taken effect.
    pub async fn change<T: DeserializeOwned>(&self, action: &str, queue: &str, body: &Value) -> Result<T, CallError> {
        self.post(&self.sqs, action, queue, body).await
    }

    pub async fn cloudwatch<T: DeserializeOwned>(&self, action: &str, body: &Value) -> Result<T, CallError> {
        self.post(&self.cloudwatch, action, "", body).await
    }

    /// The time of the latest answer by the server's clock, rounded down to a second.
    pub fn server_time(&self) -> Time {
        match self.server_millis.load(Ordering::Relaxed) {
            0 => Time::now(),
            millis => Time::from_millis(millis),
        }
    }

    async fn post<T: DeserializeOwned>(
        &self,
        service: &AwsService,
        action: &str,
        queue: &str,
        body: &Value,
    ) -> Result<T, CallError> {
        let unavailable = |reason: String| SourceError::Unavailable(service.describe(action, queue, &reason));
        let request = http::Request::post(service.address.as_str())
            .header("content-type", "application/x-amz-json-1.0")
            .header("x-amz-target", format!("{}.{action}", service.target))
            .body(body.to_string());
        let (mut head, body) = request.map_err(|error| unavailable(error.to_string()))?.into_parts();
        self.signer.sign(service.signing_name, &mut head, body.as_bytes()).await?;

        let sending = service.http.post(service.address.clone()).headers(head.headers).body(body).send();
        let reply = sending.await.map_err(|error| unavailable(net::describe(error)))?;
        let date = reply.headers().get("date").and_then(|date| DateTime::parse_from_rfc2822(date.to_str().ok()?).ok());
        if let Some(date) = date {
            self.server_millis.store(date.timestamp_millis(), Ordering::Relaxed);
        }
        let status = reply.status().as_u16();
        let bytes = reply.bytes().await.map_err(|error| unavailable(net::describe(error)))?;
        if status != 200 {
            return Err(service.refusal(action, queue, status, &bytes));
        }
        // Serde's own message could quote a user's payload.
        serde_json::from_slice(&bytes)
            .map_err(|_| unavailable(format!("the answer is not one that {} gives", service.title)).into())
    }
}

impl AwsService {
    fn new(
        title: &'static str,
        signing_name: &'static str,
        target: &'static str,
        address: &str,
    ) -> Result<Self, SourceError> {
        let wrong = |reason: String| SourceError::Config(format!("cannot set up the client for {title}: {reason}"));
        let http = net::client_for(address).timeout(TIMEOUT).build().map_err(|error| wrong(net::describe(error)))?;
        let address = url::Url::parse(address).map_err(|error| wrong(error.to_string()))?;
        Ok(Self { title, signing_name, target, address, http })
    }

    fn describe(&self, action: &str, queue: &str, reason: &str) -> String {
        format!("{} at {}: {action}{}: {reason}", self.title, self.address.authority(), on(queue))
    }

    /// Only the error's code is passed on. AWS's messages can quote a session token or a message's attributes.
    fn refusal(&self, action: &str, queue: &str, status: u16, body: &[u8]) -> CallError {
        let code = error_code(body).unwrap_or_else(|| format!("HTTP {status}"));
        let described = self.describe(action, queue, &code);
        if BAD_CREDENTIALS.contains(&code.as_str()) {
            let problem = format!("AWS refused the credentials ({code}): check the key, the region and the clock");
            SourceError::Denied(problem).into()
        } else if code == "QueueDoesNotExist" || code.ends_with("NonExistentQueue") {
            CallError::NoSuchQueue(queue.to_owned())
        } else if status >= 500 || status == 429 || code.contains("Throttl") || code == "OverLimit" {
            SourceError::Unavailable(described).into()
        } else if code.to_ascii_lowercase().starts_with("kms") {
            CallError::Forbidden(format!(
                "{described}: dlqd needs kms:Decrypt for the keys of both the dead letter queue and its work queue, \
                 and kms:GenerateDataKey to send"
            ))
        } else if status == 403 || code.starts_with("AccessDenied") {
            // The permission for an action also covers its batch form.
            let permission = format!("{}:{}", self.title.to_ascii_lowercase(), action.trim_end_matches("Batch"));
            CallError::Forbidden(format!("the AWS identity lacks the permission {permission}{}", on(queue)))
        } else {
            CallError::Invalid(described)
        }
    }
}

fn on(queue: &str) -> String {
    if queue.is_empty() { String::new() } else { format!(" on {queue}") }
}

/// The code in an error's body. It is JSON, but an error about credentials or permissions may come as XML.
fn error_code(body: &[u8]) -> Option<String> {
    let text = str::from_utf8(body).ok()?;
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let code = match json["__type"].as_str() {
        Some(name) => name.rsplit('#').next()?,
        None => text.split_once("<Code>")?.1.split_once('<')?.0,
    };
    let is_plain = code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.');
    is_plain.then(|| clip(code, MAX_CODE_BYTES).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_sorted_by_its_code_and_never_quoted() {
        let service = AwsService::new("SQS", "sqs", "AmazonSQS", "http://127.0.0.1:1").unwrap();
        let json = |code: &str| format!(r#"{{"__type":"com.amazonaws.sqs#{code}","message":"hunter2"}}"#);
        for (status, body, expected) in [
            (
                400,
                json("AccessDeniedException"),
                "Denied(\"the AWS identity lacks the permission sqs:DeleteMessage on a",
            ),
            (403, "<Error><Code>SignatureDoesNotMatch</Code>hunter2".into(), "Denied(\"AWS refused the credentials"),
            (400, json("QueueDoesNotExist"), "Refused(\"the queue a does not exist"),
            (400, json("KmsAccessDenied"), "Denied("),
            (403, json("RequestThrottled"), "Unavailable("),
            (502, "hunter2".into(), "Unavailable("),
            (400, json("InvalidParameterValue"), "Refused("),
        ] {
            let error = SourceError::from(service.refusal("DeleteMessageBatch", "a", status, body.as_bytes()));
            let shown = format!("{error:?}");
            assert!(shown.starts_with(expected) && !shown.contains("hunter2"), "{shown}");
        }
    }
}
