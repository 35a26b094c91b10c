//! Some fields of a job's hash. Any may be missing, and so may the job.

use redis::{Cmd, Pipeline, Value};

use super::link::Link;
use super::queue::Queue;
use super::reply::Reply;
use crate::model::Time;
use crate::sources::SourceError;

pub type Fields = &'static [&'static str];

/// The start of 2015, before there was any BullMQ.
const EARLIEST_MILLIS: i64 = 1_420_070_400_000;

pub struct Job {
    pub id: Vec<u8>,
    fields: Fields,
    values: Vec<Value>,
}

impl Job {
    /// One job for each id, in order.
    pub async fn fetch(
        link: &Link,
        queue: &Queue,
        ids: Vec<Vec<u8>>,
        fields: Fields,
    ) -> Result<Vec<Self>, SourceError> {
        let mut commands = Pipeline::with_capacity(ids.len());
        for id in &ids {
            let mut command = Cmd::with_capacity(fields.len() + 2, 160);
            command.arg("HMGET").arg(queue.job_key(id)).arg(fields);
            commands.add_command(command);
        }
        let replies = link.run(queue, &mut commands).await?;
        Ok(ids.into_iter().zip(replies).map(|(id, reply)| Self { id, fields, values: reply.into_items() }).collect())
    }

    pub fn exists(&self) -> bool {
        self.values.iter().any(|value| *value != Value::Nil)
    }

    pub fn get(&self, field: &str) -> &Value {
        self.position(field).map_or(&Value::Nil, |index| &self.values[index])
    }

    pub fn take(&mut self, field: &str) -> Value {
        self.position(field).map_or(Value::Nil, |index| std::mem::take(&mut self.values[index]))
    }

    pub fn attempts(&self) -> Option<u32> {
        self.get("atm").number().or_else(|| self.get("attemptsMade").number())?.try_into().ok()
    }

    pub fn options(&self) -> serde_json::Value {
        serde_json::from_slice(self.get("opts").bytes().unwrap_or_default()).unwrap_or_default()
    }

    fn position(&self, field: &str) -> Option<usize> {
        self.fields.iter().take(self.values.len()).position(|&name| name == field)
    }
}

/// A time by a worker's or producer's clock, unless that clock was never set.
pub fn plausible(millis: i64) -> Option<Time> {
    (millis >= EARLIEST_MILLIS).then(|| Time::from_millis(millis))
}
