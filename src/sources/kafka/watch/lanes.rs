//! The watcher's two consumers, called lanes.
//!
//! Partitions with a long backlog are read in the catch-up lane, and all others in the live lane. So a new dead letter
//! never waits behind a backlog.

use rdkafka::Offset;

use crate::sources::SourceError;
use crate::sources::kafka::config::ClientSettings;
use crate::sources::kafka::connection::handle;
use crate::sources::kafka::native::NativeConsumer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Live,
    CatchUp,
}

/// The consumer of each lane. A lane has one, with its threads and buffers, only while it has partitions to read.
pub struct Lanes {
    config: ClientSettings,
    handles: [Option<NativeConsumer>; 2],
}

impl Lanes {
    pub fn new(config: ClientSettings) -> Self {
        Self { config, handles: [None, None] }
    }

    pub fn get(&self, lane: Lane) -> Option<&NativeConsumer> {
        self.handles[lane as usize].as_ref()
    }

    /// Moves the partition to `lane`, from `offset` on.
    pub fn start(&mut self, lane: Lane, topic: &str, partition: i32, offset: i64) -> Result<(), SourceError> {
        self.stop(topic, partition);
        let consumer = match &mut self.handles[lane as usize] {
            Some(consumer) => consumer,
            vacant => vacant.insert(handle(&self.config)?),
        };
        if !consumer.fetch(topic, partition, Offset::Offset(offset)) {
            return Err(SourceError::Unavailable(format!("cannot start reading {topic}")));
        }
        Ok(())
    }

    pub fn stop(&mut self, topic: &str, partition: i32) {
        for lane in &mut self.handles {
            let Some(consumer) = lane else { continue };
            consumer.stop(topic, partition);
            if !consumer.is_fetching() {
                *lane = None;
            }
        }
    }

    /// Drops both consumers. A consumer remembers each topic's id and partitions, so it must be replaced when they
    /// change.
    pub fn clear(&mut self) {
        self.handles = [None, None];
    }
}
