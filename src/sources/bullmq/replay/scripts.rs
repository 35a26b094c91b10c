//! Calls dlqd's own two scripts. BullMQ's differ between versions, and none checks which death it retries.

use redis::{Cmd, Value, cmd};

use crate::model::{Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::link::Link;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::reply::Reply;
use crate::sources::bullmq::stream::StreamId;

const SEND: &str = concat!(include_str!("common.lua"), include_str!("send.lua"));
const REMOVE: &str = concat!(include_str!("common.lua"), include_str!("remove.lua"));
/// How long a run can be interrupted and still learn what it had sent.
const RECEIPT_LIFE: Span = Span::from_days(7);

pub enum Sending<'a> {
    Retry {
        id: &'a [u8],
        stamp: i64,
        lifo: bool,
        options: String,
    },
    Add {
        name: &'a str,
        data: &'a str,
        options: String,
    },
    /// It is no longer in the queue, but an earlier call may be why.
    Absent,
}

pub enum Answer {
    /// With the event that announced it.
    Done(StreamId),
    Gone,
    /// Another run has sent it.
    Replayed,
    /// Its flow's parent depends on it.
    Child,
}

pub async fn send(
    link: &Link,
    queue: &Queue,
    receipt: &str,
    replay_id: &str,
    sending: Sending<'_>,
) -> Result<Answer, SourceError> {
    answer(link, queue, send_command("run", queue, receipt, replay_id, sending)).await
}

pub async fn remove(link: &Link, queue: &Queue, id: &[u8], stamp: i64) -> Result<Answer, SourceError> {
    answer(link, queue, remove_command("run", queue, id, stamp)).await
}

/// Fails as `send` would, for a missing permission or a paused queue, and changes nothing.
pub async fn check_send(link: &Link, queue: &Queue) -> Result<(), SourceError> {
    answer(link, queue, send_command("check", queue, "dlqd:check", "", Sending::Absent)).await.map(drop)
}

pub async fn check_remove(link: &Link, queue: &Queue) -> Result<(), SourceError> {
    answer(link, queue, remove_command("check", queue, b"", 0)).await.map(drop)
}

fn send_command(mode: &str, queue: &Queue, receipt: &str, replay_id: &str, sending: Sending<'_>) -> Cmd {
    let new_id = format!("dlqd-{replay_id}");
    let (id, options, how, stamp, name, data) = match sending {
        Sending::Retry { id, stamp, lifo, options } => (id, options, if lifo { "lifo" } else { "fifo" }, stamp, "", ""),
        Sending::Add { name, data, options } => (new_id.as_bytes(), options, "add", Time::now().millis(), name, data),
        Sending::Absent => (&[][..], String::new(), "", 0, "", ""),
    };
    let keys = [receipt, "meta", "events", "failed", "wait", "prioritized", "pc", "marker"];
    let mut command = eval(SEND, queue, id, &keys);
    command.arg((mode, replay_id, RECEIPT_LIFE.millis() / 1000)).arg(id).arg((options, how, stamp, name, data));
    command
}

fn remove_command(mode: &str, queue: &Queue, id: &[u8], stamp: i64) -> Cmd {
    let mut command =
        eval(REMOVE, queue, id, &["meta", "events", "failed", "wait", "paused", "prioritized", "delayed"]);
    command.arg(mode).arg(id).arg((queue.stamp_field(), stamp));
    command
}

fn eval(script: &str, queue: &Queue, id: &[u8], keys: &[&str]) -> Cmd {
    let mut command = cmd("EVAL");
    command.arg(script).arg(keys.len() + 1).arg(queue.job_key(id));
    command.arg(keys.iter().map(|suffix| queue.key(suffix)).collect::<Vec<_>>());
    command
}

async fn answer(link: &Link, queue: &Queue, script: Cmd) -> Result<Answer, SourceError> {
    let (reply, label): (Value, _) = (link.call(queue, script).await?, &queue.label);
    match reply.item(0).text().unwrap_or_default() {
        "done" | "ready" => Ok(Answer::Done(StreamId::parse(reply.item(1)).unwrap_or_default())),
        "gone" => Ok(Answer::Gone),
        "replayed" => Ok(Answer::Replayed),
        "child" => Ok(Answer::Child),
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
