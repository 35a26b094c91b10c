//! Two consumers, so that a live death never queues behind a backlog.

use rdkafka::{ClientConfig, Offset};

use crate::sources::SourceError;
use crate::sources::kafka::connection::handle;
use crate::sources::kafka::native::Handle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Live,
    CatchUp,
}

/// A lane has a consumer, with its threads and buffers, only while it has partitions.
pub struct Lanes {
    config: ClientConfig,
    handles: [Option<Handle>; 2],
}

impl Lanes {
    pub fn new(config: ClientConfig) -> Self {
        Self { config, handles: [None, None] }
    }

    pub fn get(&self, lane: Lane) -> Option<&Handle> {
        self.handles[lane as usize].as_ref()
    }

    /// Moves the partition to `lane`, from `offset` on.
    pub fn start(&mut self, lane: Lane, topic: &str, partition: i32, offset: i64) -> Result<(), SourceError> {
        self.stop(topic, partition);
        let consumer = match &mut self.handles[lane as usize] {
            Some(consumer) => consumer,
            vacant => vacant.insert(handle(&self.config)?),
        };
        let started = consumer.fetch(topic, partition, Offset::Offset(offset));
        started.then_some(()).ok_or_else(|| SourceError::Unavailable(format!("cannot start reading {topic}")))
    }

    pub fn stop(&mut self, topic: &str, partition: i32) {
        for place in &mut self.handles {
            place.iter_mut().for_each(|consumer| consumer.stop(topic, partition));
            place.take_if(|consumer| !consumer.is_fetching());
        }
    }

    /// A consumer remembers a topic's id and partitions, so a change to either takes new ones.
    pub fn clear(&mut self) {
        self.handles = [None, None];
    }
}
