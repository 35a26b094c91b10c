//! Reads a few known records of a dead letter topic by their positions, for a plan or for the view of a payload.

use std::sync::Arc;

use super::connection::{ClusterClient, OffsetRanges};
use super::letter::KafkaLetter;
use super::native::LogEnd;
use super::record::KafkaRecord;
use super::shared::SharedState;
use super::snapshot::TopicLayout;
use crate::sources::{SoughtLetters, SourceConfig, SourceError};

/// For each partition, the shortest range that holds those sought records which retention has not deleted.
/// Returns `None` if the position of one is not known.
pub fn ranges_of(sought: &SoughtLetters, topic: &str, layout: &TopicLayout) -> Option<OffsetRanges> {
    let mut ranges = OffsetRanges::new();
    for key in &sought.keys {
        let (partition, offset) = key.position()?;
        layout.cover(&mut ranges, topic, partition.into(), offset as i64);
    }
    Some(ranges)
}

/// The payload of the one sought record, out of its wrapper if it has one. Returns `None` if the record is deleted.
pub async fn read_payload(
    client: &ClusterClient,
    source: &Arc<SourceConfig>,
    shared: &Arc<SharedState>,
    topic: &str,
    sought: &SoughtLetters,
) -> Result<Option<Vec<u8>>, SourceError> {
    let snapshot = client.snapshot(source, shared, Some(topic), LogEnd::Stable).await?;
    snapshot.require_whole()?;
    let Some(layout) = snapshot.topics.get(topic) else { return Ok(None) };
    let mut payload = None;
    let on_record = |record: &KafkaRecord<'_>| {
        payload = Some(match KafkaLetter::read(record, &layout.format).reading.unwrapped() {
            Ok(Some(unwrapped)) => unwrapped.bytes.into_owned(),
            _ => record.value.as_deref().unwrap_or_default().to_vec(),
        });
    };
    client.stream(ranges_of(sought, topic, layout).unwrap_or_default(), on_record).await?;
    Ok(payload)
}

impl TopicLayout {
    /// Widens `ranges` to include a record of this topic, unless its partition no longer has that offset.
    pub fn cover(&self, ranges: &mut OffsetRanges, topic: &str, partition: i32, offset: i64) {
        if self.bounds.get(&partition).is_some_and(|bounds| bounds.offsets.contains(&offset)) {
            let range = ranges.entry((topic.to_owned(), partition)).or_insert(offset..offset);
            *range = range.start.min(offset)..range.end.max(offset + 1);
        }
    }
}
