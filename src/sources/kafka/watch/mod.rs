//! Watches the dead letter topics, and reports each new record.
//!
//! One thread, the `RecordReader`, reads the records and owns all state. Two loops send it updates. One takes snapshots
//! of the cluster, which also prove that the brokers answer. The other counts the records of compacted topics again.

mod lanes;
mod partition;
mod reader;
mod statuses;
mod topic;
mod tracker;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use tokio::runtime;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::lanes::Lanes;
pub use self::partition::saved_timeline;
use self::reader::RecordReader;
use self::tracker::TopicTracker;
use super::config::ClientSettings;
use super::connection::{ClusterClient, TopicPartition};
use super::native::LogEnd;
use super::offsets::OffsetSet;
use super::shared::SharedState;
use super::snapshot::ClusterSnapshot;
use super::thread::BlockingThread;
use crate::sources::{Feed, SourceConfig, SourceError};

/// The number of `refresh` intervals between two counts of the compacted topics: a minute by default. Fewer keep the
/// depth more current, but each count reads the whole topic.
const REFRESHES_PER_RECOUNT: u32 = 12;
/// The pause after a count is at least this many times as long as the count, so that a large topic does not load the
/// broker.
const RECOUNT_PAUSE_FACTOR: u32 = 30;

/// What the two loops send to the reader.
enum ReaderUpdate {
    Snapshot(Arc<ClusterSnapshot>),
    /// The offsets in `range` that compaction has left. `id` is the id of the topic.
    Recount {
        topic_partition: TopicPartition,
        id: String,
        range: Range<i64>,
        left: OffsetSet,
    },
}

pub async fn watch(
    source: &Arc<SourceConfig>,
    shared: &Arc<SharedState>,
    feed: &mut Feed,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let config = source.kafka.consumer(&source.endpoint()?);
    let tracker = TopicTracker::restore(source.clone(), shared.clone(), feed.fork(), &feed.saved().await?)?;
    let (updates, inbox) = mpsc::channel();
    let lanes = config.clone();
    let runtime = runtime::Handle::current();
    let reader =
        BlockingThread::start(move |cancel| Ok(RecordReader::new(tracker, Lanes::new(lanes), runtime, cancel))).await?;
    let client = ClusterClient::connect(config.clone()).await?;
    let (latest, snapshots) = watch::channel(None);
    let refresh = async {
        loop {
            let snapshot = Arc::new(client.snapshot(source, shared, None, LogEnd::Written).await?);
            feed.up();
            feed.commit().await?;
            _ = updates.send(ReaderUpdate::Snapshot(snapshot.clone()));
            latest.send_replace(Some(snapshot));
            sleep(source.kafka.refresh.duration()).await;
        }
    };
    let ended = tokio::select! {
        ended = reader.call(move |reader| reader.run(&inbox)) => ended,
        ended = refresh => ended,
        Err(error) = recount(source, &config, snapshots, &updates) => Err(error),
        () = stop.cancelled() => Ok(()),
    };
    // The reader's last commit must not land after the next watch has read the cursors.
    tokio::join!(reader.close(), client.close());
    ended
}

/// Reads the compacted topics at intervals, and tells the reader which offsets remain. Compaction removes records
/// without moving a partition's start or end, so a snapshot does not show it.
async fn recount(
    source: &SourceConfig,
    config: &ClientSettings,
    snapshots: watch::Receiver<Option<Arc<ClusterSnapshot>>>,
    updates: &mpsc::Sender<ReaderUpdate>,
) -> Result<Infallible, SourceError> {
    let interval = source.kafka.refresh.duration().saturating_mul(REFRESHES_PER_RECOUNT);
    let mut pause = interval;
    loop {
        sleep(pause).await;
        let Some(snapshot) = snapshots.borrow().clone() else { continue };
        let began = Instant::now();
        let mut ranges = snapshot.ranges(|layout, bounds| match layout.cleanup {
            Some(cleanup) if cleanup.compacts => bounds.offsets.clone(),
            _ => 0..0,
        });
        ranges.retain(|_, range| !range.is_empty());
        if ranges.is_empty() {
            continue;
        }
        let client = ClusterClient::connect(config.clone()).await?;
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for (topic_partition, range) in ranges {
            by_topic.entry(topic_partition.0.clone()).or_default().push((topic_partition, range));
        }
        for (topic, ranges) in by_topic {
            let read = client.call(move |connection| {
                let mut found = BTreeMap::<i32, (OffsetSet, i64)>::new();
                connection.read(ranges.into_iter().collect(), |record| {
                    let (left, end) = found.entry(record.partition).or_default();
                    left.insert(record.offset);
                    *end = record.offset + 1;
                    Ok(())
                })?;
                Ok(found)
            });
            // An error is ignored here, because the reader gets the same one and reports it.
            for (partition, (left, end)) in read.await.unwrap_or_default() {
                let topic_partition = (topic.clone(), partition);
                let id = snapshot.topics[&topic].id.clone();
                _ = updates.send(ReaderUpdate::Recount { topic_partition, id, range: 0..end, left });
            }
        }
        client.close().await;
        pause = interval.max(began.elapsed() * RECOUNT_PAUSE_FACTOR);
    }
}
