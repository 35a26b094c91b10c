//! Moves failed Bull jobs back to their queue or deletes them, and finds out where replayed jobs are.

use redis::{Value, pipe};

use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::bullmq::BullQueue;
use crate::sources::polled::{Fate, Moved, SentJob};
use crate::sources::redis::{Connections, ReplyExt, command};

const SCRIPT: &str = include_str!("change.lua");

/// Runs the script once for each job. `action` is "retry" or "delete".
pub async fn change(
    writer: &Connections,
    queue: &BullQueue,
    action: &str,
    jobs: &[SentJob],
) -> Result<Vec<Moved>, SourceError> {
    let mut commands = pipe();
    for SentJob { job, replay_id } in jobs {
        let own_keys = ["", ":lock", ":logs"].map(|ending| queue.key(&format!("{}{ending}", job.id)));
        let queue_keys = ["failed", "wait", "paused", "meta-paused"].map(|name| queue.key(name));
        commands.cmd("EVAL").arg(SCRIPT).arg(own_keys.len() + queue_keys.len()).arg(&own_keys).arg(&queue_keys);
        commands.arg((action, &job.id, job.position, replay_id, Time::now().millis()));
    }
    let moved = |reply: &Value| match reply.text() {
        Some("done") => Moved::Done,
        Some("gone") => Moved::NotThere,
        Some("locked") => Moved::Left("a worker still holds its lock"),
        Some("empty") => Moved::Left("its data has been deleted"),
        _ => Moved::Left("one of its keys has the wrong type"),
    };
    Ok(writer.run(queue, &mut commands).await?.iter().map(moved).collect())
}

pub async fn fates(reader: &Connections, queue: &BullQueue, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
    let mut commands = pipe();
    for SentJob { job, .. } in jobs {
        commands.add_command(command("ZSCORE", queue.key("failed"), &job.id));
        commands.add_command(command("ZSCORE", queue.key("completed"), &job.id));
        // This comes last, so a job that ends between these commands is not taken for a missing one.
        commands.add_command(command("HMGET", queue.key(&job.id), "opts"));
    }
    let fate = |replies: &[Value]| {
        if replies[0] != Value::Nil {
            Fate::Failed
        } else if replies[1] != Value::Nil {
            Fate::Succeeded
        } else if *replies[2].item(0) == Value::Nil {
            Fate::Missing
        } else {
            Fate::Live
        }
    };
    Ok(reader.run(queue, &mut commands).await?.chunks_exact(3).map(fate).collect())
}
