//! Reads ranges of records to their end, for a scan, an audit or a replay. The watcher has consumers of its own.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::mpsc;

use super::{ClusterClient, ClusterConnection, OffsetRanges, TICK, TIMEOUT, TopicPartition, unreadable};
use crate::sources::SourceError;
use crate::sources::kafka::native::EventKind;
use crate::sources::kafka::record::KafkaRecord;

/// A read fails when nothing comes for this long. It is long enough for a partition to get a new leader.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How much `stream` copies before it hands records over. Larger batches wake the caller less, and take more memory.
const STREAM_BATCH_BYTES: usize = 512 << 10;

type OnRecord<'a> = &'a mut dyn FnMut(KafkaRecord<'_>) -> Result<(), SourceError>;

/// What remains to be read of a partition.
struct Remainder {
    start: Offset,
    end: i64,
}

/// What one event says about the reading of its partition.
enum ReadEvent {
    Continues,
    Finished,
    /// The offset to read next is no longer in the log.
    OutOfRange,
}

impl ClusterClient {
    /// Like `ClusterConnection::read`, for a caller whose `each` cannot move to another thread.
    pub async fn stream(
        &self,
        ranges: OffsetRanges,
        mut each: impl FnMut(&KafkaRecord<'_>),
    ) -> Result<(), SourceError> {
        let (sender, mut batches) = mpsc::channel(2);
        let reading = self.call(move |connection| {
            let mut batch = Vec::new();
            let mut bytes = 0;
            connection.read(ranges, |record| {
                bytes += record.size();
                batch.push(record.into_owned());
                if bytes >= STREAM_BATCH_BYTES {
                    bytes = 0;
                    sender.blocking_send(mem::take(&mut batch)).map_err(|_| SourceError::Stopping)?;
                }
                Ok(())
            })?;
            sender.blocking_send(batch).map_err(|_| SourceError::Stopping)
        });
        while let Some(batch) = batches.recv().await {
            for record in &batch {
                each(record);
            }
        }
        reading.await
    }
}

impl ClusterConnection {
    /// Calls `each` with the committed records in the ranges, in order within each partition.
    pub fn read(
        &mut self,
        ranges: OffsetRanges,
        mut each: impl FnMut(KafkaRecord<'_>) -> Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        let wanted = ranges.into_iter().filter(|(_, range)| !range.is_empty());
        let unread = wanted.map(|(topic_partition, range)| {
            (topic_partition, Remainder { start: Offset::Offset(range.start), end: range.end })
        });
        self.read_all(unread.collect(), &mut each)
    }

    /// Fails unless the user may read the partitions.
    pub fn try_reading(&mut self, topic_partitions: Vec<TopicPartition>) -> Result<(), SourceError> {
        let unread = topic_partitions
            .into_iter()
            .map(|topic_partition| (topic_partition, Remainder { start: Offset::End, end: 0 }));
        self.read_all(unread.collect(), &mut |_| Ok(()))
    }

    fn read_all(&mut self, unread: BTreeMap<TopicPartition, Remainder>, each: OnRecord<'_>) -> Result<(), SourceError> {
        for ((topic, partition), remainder) in &unread {
            self.handle.fetch(topic, *partition, remainder.start);
        }
        let result = self.poll_until_read(unread, each);
        self.handle.stop_all();
        result
    }

    fn poll_until_read(
        &mut self,
        mut unread: BTreeMap<TopicPartition, Remainder>,
        each: OnRecord<'_>,
    ) -> Result<(), SourceError> {
        let mut last_event = Instant::now();
        // It is reused, so that a record costs no allocation.
        let mut topic_partition = TopicPartition::default();
        while let Some((topic, _)) = unread.keys().next() {
            self.check_cancelled()?;
            let Some(event) = self.next_event(&unread, &mut topic_partition, each)? else {
                if last_event.elapsed() > READ_TIMEOUT {
                    return Err(self.failed(&format!("reading {topic}"), "timed out"));
                }
                continue;
            };
            last_event = Instant::now();
            let is_finished = match event {
                ReadEvent::Continues => false,
                ReadEvent::Finished => true,
                ReadEvent::OutOfRange => match unread.get_mut(&topic_partition) {
                    Some(remainder) => !self.skip_deleted(&topic_partition, remainder)?,
                    None => false,
                },
            };
            if is_finished {
                self.handle.stop(&topic_partition.0, topic_partition.1);
                unread.remove(&topic_partition);
            }
        }
        Ok(())
    }

    /// Waits briefly for an event about a partition, and writes that partition to `topic_partition`.
    fn next_event(
        &self,
        unread: &BTreeMap<TopicPartition, Remainder>,
        topic_partition: &mut TopicPartition,
        each: OnRecord<'_>,
    ) -> Result<Option<ReadEvent>, SourceError> {
        let Some(event) = self.handle.poll(TICK) else { return Ok(None) };
        if let Some(record) = event.record() {
            (*record.topic).clone_into(&mut topic_partition.0);
            topic_partition.1 = record.partition;
            let end = unread.get(topic_partition).map_or(0, |remainder| remainder.end);
            let offset = record.offset;
            if offset < end {
                each(record)?;
            }
            return Ok(Some(if offset + 1 >= end { ReadEvent::Finished } else { ReadEvent::Continues }));
        }
        if !matches!(event.kind(), EventKind::Error) {
            return Ok(None);
        }
        let Some(place) = event.place() else { return Ok(None) };
        let meaning = match place.code {
            Code::PartitionEOF => ReadEvent::Finished,
            Code::AutoOffsetReset => ReadEvent::OutOfRange,
            _ => return Err(unreadable(&place)),
        };
        *topic_partition = (place.topic, place.partition);
        Ok(Some(meaning))
    }

    /// Goes on from the log's new start, if retention deleted the records that were next.
    /// Returns false if instead the log has become shorter, so that nothing is left to read.
    fn skip_deleted(
        &mut self,
        (topic, partition): &TopicPartition,
        remainder: &mut Remainder,
    ) -> Result<bool, SourceError> {
        // `bounds` cannot be used here, because it would discard the records that were fetched ahead.
        let watermarks = self.handle.consumer.fetch_watermarks(topic, *partition, TIMEOUT);
        let (first, _) = watermarks.map_err(|error| self.failed(&format!("reading {topic}"), error))?;
        if !matches!(remainder.start, Offset::Offset(start) if start < first) {
            return Ok(false);
        }
        remainder.start = Offset::Offset(first);
        self.handle.fetch(topic, *partition, remainder.start);
        Ok(true)
    }
}
