//! Sends commands on the keys of one queue, and converts between stream ids and times.
//!
//! BullMQ keeps all the keys of a queue in one hash slot, so each queue lives on one master.

use redis::{Cmd, Pipeline, Value, pipe};

use super::queue::BullQueue;
use super::stream::StreamId;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::redis::{Connections, Master, explain};

/// How often to try for a consistent read before the source counts as down. One try almost always succeeds.
const CONSISTENT_READ_TRIES: usize = 20;

impl Connections {
    pub fn master(&self, queue: &BullQueue) -> &Master {
        self.master_of(&queue.base)
    }

    /// Sends commands on one queue's keys in one round trip, and returns a reply for each.
    pub async fn run(&self, queue: &BullQueue, commands: &mut Pipeline) -> Result<Vec<Value>, SourceError> {
        self.master(queue).run(commands).await.map_err(|error| explain(&error, &format!("queue {}", queue.label)))
    }

    /// Sends one command on a queue's keys.
    pub async fn call(&self, queue: &BullQueue, command: Cmd) -> Result<Value, SourceError> {
        Ok(self.run(queue, pipe().add_command(command)).await?.pop().unwrap_or_default())
    }

    /// Runs `witness` and then `reads`, so that all their replies describe the same instant.
    ///
    /// The reply to `witness` must change whenever the others could. It is sent again after the reads, and two equal
    /// replies prove that nothing was written in between. A transaction is only the second choice, because Redis
    /// refuses every transaction while its memory is full.
    pub async fn read_consistently(
        &self,
        queue: &BullQueue,
        witness: Cmd,
        reads: Vec<Cmd>,
    ) -> Result<Vec<Value>, SourceError> {
        let pipeline = || {
            let mut commands = pipe();
            commands.add_command(witness.clone());
            for read in &reads {
                commands.add_command(read.clone());
            }
            commands
        };
        for _ in 0..CONSISTENT_READ_TRIES {
            let mut replies = self.run(queue, pipeline().add_command(witness.clone())).await?;
            let witness_afterwards = replies.pop();
            if replies.first() == witness_afterwards.as_ref() {
                return Ok(replies);
            }
            if let Ok(replies) = self.master(queue).run(pipeline().atomic()).await {
                return Ok(replies);
            }
        }
        Err(SourceError::Unavailable(format!(
            "queue {}: it changes too fast to be read without a transaction, and Redis refuses MULTI",
            queue.label
        )))
    }
}

impl Master {
    /// When the event with this id happened, by dlqd's clock.
    pub fn time_of(&self, id: StreamId) -> Time {
        let millis = i64::try_from(id.millis).unwrap_or(i64::MAX).saturating_add(self.clock_offset());
        Time::from_millis(millis).min(Time::now())
    }

    /// The highest id that an event before `time` can have.
    pub fn id_before(&self, time: Time) -> StreamId {
        let millis = time.millis() - self.clock_offset() - 1;
        StreamId { millis: millis.max(0) as u64, sequence: u64::MAX }
    }
}
