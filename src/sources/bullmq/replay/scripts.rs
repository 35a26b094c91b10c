//! Runs dlqd's two Lua scripts in Redis: `send.lua` replays a job, and `remove.lua` deletes one.
//!
//! BullMQ's own scripts are not used. They differ between its versions, and they do not check that the job's latest
//! death is the one that was approved.

use redis::{Cmd, cmd};

use crate::model::{Span, Time};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::StreamId;
use crate::sources::redis::{Connections, ReplyExt};
use crate::sources::{Delivery, SourceError};

const SEND: &str = concat!(include_str!("common.lua"), include_str!("send.lua"));
const REMOVE: &str = concat!(include_str!("common.lua"), include_str!("remove.lua"));
/// How long a run can be interrupted and still learn what it had sent. Longer would keep more keys in Redis.
const RECEIPT_LIFE: Span = Span::from_days(7);

pub const CHILDREN_NOT_DONE: &str =
    "it is a flow's parent, and a child has not succeeded yet: replay the children first, and then the parent";

pub enum JobToSend<'a> {
    /// A job in the failed set, which goes back in line.
    Failed {
        id: &'a [u8],
        stamp: i64,
        /// True when the job goes to the front of the line.
        lifo: bool,
        /// True for a flow's parent that failed with its child. It is sent only if all its children have succeeded.
        needs_children: bool,
        options: String,
    },
    /// A new job, made from an envelope.
    New { name: String, data: Vec<u8>, options: String },
    /// A job that is no longer in the queue. The script still looks for a receipt, since dlqd may have sent it.
    Missing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScriptResult {
    /// The job was sent or removed. This is the event that announced it.
    Done(StreamId),
    Gone,
    SentByAnotherRun,
    /// The job was not removed, because its flow's parent depends on it.
    HasParent,
    /// The job was not sent, because one of its children has not succeeded.
    HasUnfinishedChildren,
}

impl ScriptResult {
    /// `receipt` is used only if the script did its work.
    pub fn into_delivery(self, receipt: String) -> Delivery {
        match self {
            Self::Done(_) => Delivery::Done { receipt },
            Self::Gone => Delivery::Skipped { reason: "it has been retried or removed since the plan was made".into() },
            Self::SentByAnotherRun => Delivery::Skipped { reason: "another run has replayed it".into() },
            Self::HasParent => {
                Delivery::Left { reason: "its flow's parent still exists: remove the flow with BullMQ".into() }
            }
            Self::HasUnfinishedChildren => Delivery::Left { reason: CHILDREN_NOT_DONE.into() },
        }
    }
}

/// Sends a job to `queue`, and leaves a receipt there under `receipt_key`. A second call finds the receipt.
pub async fn send(
    redis: &Connections,
    queue: &BullQueue,
    receipt_key: &str,
    replay_id: &str,
    job: JobToSend<'_>,
) -> Result<ScriptResult, SourceError> {
    run(redis, queue, send_command("run", queue, receipt_key, replay_id, job)).await
}

/// Deletes a failed job or an envelope, if it still has this stamp.
pub async fn remove(
    redis: &Connections,
    queue: &BullQueue,
    id: &[u8],
    stamp: i64,
) -> Result<ScriptResult, SourceError> {
    run(redis, queue, remove_command("run", queue, id, stamp)).await
}

/// Fails as `send` would for a missing permission or a paused queue. It changes nothing.
pub async fn check_send(redis: &Connections, queue: &BullQueue) -> Result<(), SourceError> {
    run(redis, queue, send_command("check", queue, "dlqd:check", "", JobToSend::Missing)).await?;
    Ok(())
}

/// Fails as `remove` would for a missing permission. It changes nothing.
pub async fn check_remove(redis: &Connections, queue: &BullQueue) -> Result<(), SourceError> {
    run(redis, queue, remove_command("check", queue, b"", 0)).await?;
    Ok(())
}

/// The order of the keys and arguments is that at the top of `send.lua`.
fn send_command(mode: &str, queue: &BullQueue, receipt_key: &str, replay_id: &str, job: JobToSend<'_>) -> Cmd {
    let start = |id: &[u8]| {
        let keys = [receipt_key, "meta", "events", "failed", "wait", "prioritized", "pc", "marker"];
        let mut command = eval(SEND, queue, id, &keys);
        command.arg((mode, replay_id, RECEIPT_LIFE.millis() / 1000)).arg(id);
        command
    };
    match job {
        JobToSend::Failed { id, stamp, lifo, needs_children, options } => {
            let mut command = start(id);
            command.arg(("retry", options, stamp, u8::from(lifo), u8::from(needs_children)));
            command
        }
        JobToSend::New { name, data, options } => {
            let mut command = start(format!("dlqd-{replay_id}").as_bytes());
            command.arg(("add", options, Time::now().millis(), name, data));
            command
        }
        JobToSend::Missing => start(b""),
    }
}

/// The order of the keys and arguments is that at the top of `remove.lua`.
fn remove_command(mode: &str, queue: &BullQueue, id: &[u8], stamp: i64) -> Cmd {
    let keys = ["meta", "events", "failed", "wait", "paused", "prioritized", "delayed"];
    let mut command = eval(REMOVE, queue, id, &keys);
    command.arg(mode).arg(id).arg((queue.stamp_field(), stamp));
    command
}

/// Starts an `EVAL` command. Its keys are the job's hash, and then the queue's keys with these `suffixes`.
fn eval(script: &str, queue: &BullQueue, job_id: &[u8], suffixes: &[&str]) -> Cmd {
    let mut command = cmd("EVAL");
    command.arg(script).arg(suffixes.len() + 1).arg(queue.job_key(job_id));
    for suffix in suffixes {
        command.arg(queue.key(suffix));
    }
    command
}

async fn run(redis: &Connections, queue: &BullQueue, script: Cmd) -> Result<ScriptResult, SourceError> {
    let reply = redis.call(queue, script).await?;
    let label = &queue.label;
    match reply.item(0).text().unwrap_or_default() {
        "done" | "ready" => Ok(ScriptResult::Done(StreamId::parse(reply.item(1)).unwrap_or_default())),
        "gone" => Ok(ScriptResult::Gone),
        "sent_by_another_run" => Ok(ScriptResult::SentByAnotherRun),
        "has_parent" => Ok(ScriptResult::HasParent),
        "has_unfinished_children" => Ok(ScriptResult::HasUnfinishedChildren),
        "paused" => Err(SourceError::Refused(format!(
            "queue {label} is paused, and BullMQ can lose a job that is retried into a paused queue: resume it first"
        ))),
        "denied" => Err(SourceError::Denied(format!(
            "queue {label}: the Redis user for replay lacks the permission +{}, or write access to the queue's keys",
            reply.item(1).text().unwrap_or_default()
        ))),
        _ => {
            Err(SourceError::Unavailable(format!("queue {label}: one of its keys is not of the type that BullMQ uses")))
        }
    }
}
