//! Reads chosen fields from the Redis hashes in which BullMQ keeps its jobs.

use redis::{Cmd, Pipeline, Value};

use super::queue::BullQueue;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::redis::{Connections, ReplyExt};

pub type FieldNames = &'static [&'static str];

/// The start of 2015, before BullMQ existed. An earlier time comes from a clock that was never set.
const EARLIEST_MILLIS: i64 = 1_420_070_400_000;

/// Some fields of one job's hash. Any field may be missing, and so may the whole job.
pub struct JobHash {
    pub id: Vec<u8>,
    fields: FieldNames,
    values: Vec<Value>,
}

impl JobHash {
    /// Reads `fields` of each job in one round trip. It returns one hash for each id, in the same order.
    pub async fn fetch(
        redis: &Connections,
        queue: &BullQueue,
        ids: Vec<Vec<u8>>,
        fields: FieldNames,
    ) -> Result<Vec<Self>, SourceError> {
        let mut commands = Pipeline::with_capacity(ids.len());
        for id in &ids {
            let mut command = Cmd::with_capacity(fields.len() + 2, 160);
            command.arg("HMGET").arg(queue.job_key(id)).arg(fields);
            commands.add_command(command);
        }
        let replies = redis.run(queue, &mut commands).await?;
        Ok(ids.into_iter().zip(replies).map(|(id, reply)| Self { id, fields, values: reply.into_items() }).collect())
    }

    pub fn exists(&self) -> bool {
        self.values.iter().any(|value| *value != Value::Nil)
    }

    /// A field's value. It is `Nil` when the field is missing or was not fetched.
    pub fn get(&self, field: &str) -> &Value {
        self.position(field).map_or(&Value::Nil, |index| &self.values[index])
    }

    /// A field's bytes. They are empty when the field is missing.
    pub fn bytes(&self, field: &str) -> &[u8] {
        self.get(field).bytes().unwrap_or_default()
    }

    /// Moves a field's value out, which saves a copy.
    pub fn take(&mut self, field: &str) -> Value {
        self.position(field).map_or(Value::Nil, |index| std::mem::take(&mut self.values[index]))
    }

    /// When the job became a dead letter of `queue`, in milliseconds by a worker's clock.
    /// It tells this death from another death of the same job.
    pub fn stamp(&self, queue: &BullQueue) -> Option<i64> {
        self.get(queue.stamp_field()).number()
    }

    /// How often the job has run. BullMQ 5 renamed the field from `attemptsMade` to `atm`.
    pub fn attempts(&self) -> Option<u32> {
        self.get("atm").number().or_else(|| self.get("attemptsMade").number())?.try_into().ok()
    }

    pub fn options(&self) -> serde_json::Value {
        serde_json::from_slice(self.bytes("opts")).unwrap_or_default()
    }

    fn position(&self, field: &str) -> Option<usize> {
        self.fields.iter().take(self.values.len()).position(|&name| name == field)
    }
}

/// Converts a time that a worker or producer wrote. Returns `None` if its clock was clearly never set.
pub fn plausible_time(millis: i64) -> Option<Time> {
    (millis >= EARLIEST_MILLIS).then(|| Time::from_millis(millis))
}
