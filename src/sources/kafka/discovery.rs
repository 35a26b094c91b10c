//! Decides whether a topic with a doubtful name holds dead letters, by reading its latest records.
//!
//! `orders.failed` may be a dead letter topic, and `payment.failed` a topic of business events. Only the records can
//! tell.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::connection::{ClusterConnection, OffsetRanges};
use super::letter::KafkaLetter;
use super::snapshot::TopicLayout;

/// How many offsets are read from the end of each partition. Transaction markers take offsets too, so one is too few.
const SAMPLE_OFFSETS: i64 = 5;
/// How soon a topic whose records were not dead letters is read again. Sooner would cost reads of busy business topics.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(300);

/// What has been found out about each doubtful topic, by its name.
#[derive(Default)]
pub struct DoubtfulTopics(Mutex<HashMap<String, TopicEvidence>>);

/// When a topic was found to hold dead letters.
#[derive(Clone, Copy, PartialEq)]
pub enum Confirmed {
    /// The first time that it had records to read.
    AtOnce,
    /// After it had been passed over, so its records may be old.
    Later,
}

enum TopicEvidence {
    DeadLetters(Confirmed),
    /// Its records were something else, or could not be read, at this time.
    Other(Instant),
}

impl DoubtfulTopics {
    /// Returns those of the `topics` that hold dead letters. It reads the ones that have not been judged lately.
    pub fn confirm(
        &self,
        connection: &mut ClusterConnection,
        topics: &BTreeMap<String, TopicLayout>,
    ) -> BTreeMap<String, Confirmed> {
        let evidence = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = |name: &String| match evidence().get(name) {
            Some(TopicEvidence::DeadLetters(_)) => false,
            Some(TopicEvidence::Other(at)) => at.elapsed() >= READ_AGAIN_AFTER,
            None => true,
        };
        let has_records = |layout: &TopicLayout| layout.bounds.values().any(|bounds| !bounds.offsets.is_empty());
        let due: Vec<_> = topics.iter().filter(|(name, layout)| is_due(name) && has_records(layout)).collect();
        // One topic that the user may not read fails the whole read, so each is then read on its own.
        let found = read_latest(connection, &due)
            .unwrap_or_else(|| due.chunks(1).filter_map(|one| read_latest(connection, one)).flatten().collect());

        let mut evidence = evidence();
        for (name, _) in due {
            let verdict = match (found.contains(name), evidence.get(name)) {
                (false, _) => TopicEvidence::Other(Instant::now()),
                (true, Some(TopicEvidence::Other(_))) => TopicEvidence::DeadLetters(Confirmed::Later),
                (true, _) => TopicEvidence::DeadLetters(Confirmed::AtOnce),
            };
            evidence.insert(name.clone(), verdict);
        }
        let confirmed = |name: &String| match evidence.get(name)? {
            TopicEvidence::DeadLetters(when) => Some((name.clone(), *when)),
            TopicEvidence::Other(_) => None,
        };
        topics.keys().filter_map(confirmed).collect()
    }
}

/// The topics that have a dead letter among their latest records. `None` if the read failed.
fn read_latest(connection: &mut ClusterConnection, topics: &[(&String, &TopicLayout)]) -> Option<BTreeSet<String>> {
    let mut ranges = OffsetRanges::new();
    for (name, layout) in topics {
        for (&partition, bounds) in &layout.bounds {
            ranges.insert(((*name).clone(), partition), bounds.latest(SAMPLE_OFFSETS));
        }
    }
    let mut found = BTreeSet::new();
    let read = connection.read(ranges, |record| {
        if let Some((name, layout)) = topics.iter().find(|(name, _)| **name == record.topic)
            && KafkaLetter::read(&record, &layout.format).reading.is_surely_dead_letter()
        {
            found.insert((*name).clone());
        }
        Ok(())
    });
    read.ok().map(|()| found)
}
