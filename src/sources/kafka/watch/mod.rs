//! Follows the dead letter topics.
//!
//! One thread, the `Reader`, reads records and owns all state. Beside it, one loop sends it snapshots of the
//! cluster, which also prove that the brokers answer, and another recounts the topics that are compacted.

mod lanes;
mod partition;
mod reader;
mod topic;
mod tracker;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use rdkafka::ClientConfig;
use tokio::runtime;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::lanes::Lanes;
pub use self::partition::saved_timeline;
use self::reader::Reader;
use self::tracker::Tracker;
use super::connection::{Client, Part};
use super::native::End;
use super::offsets::Offsets;
use super::shared::Shared;
use super::snapshot::Snapshot;
use super::worker::Worker;
use crate::sources::{Feed, SourceConfig, SourceError};

const REFRESHES_PER_RECOUNT: u32 = 12;
/// Recounting takes at most one part in this many of the time.
const RECOUNT_SHARE: u32 = 30;

enum Update {
    Snapshot(Arc<Snapshot>),
    /// Which offsets of `range` compaction has left.
    Recount {
        part: Part,
        id: String,
        range: Range<i64>,
        left: Offsets,
    },
}

pub async fn watch(
    source: &Arc<SourceConfig>,
    shared: &Arc<Shared>,
    feed: &mut Feed,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let config = source.kafka.consumer(&source.endpoint()?);
    let tracker = Tracker::restore(source.clone(), shared.clone(), feed.fork(), &feed.saved().await?)?;
    let (updates, inbox) = mpsc::channel();
    let lanes = config.clone();
    let runtime = runtime::Handle::current();
    let reader = Worker::start(move |cancel| Ok(Reader::new(tracker, Lanes::new(lanes), runtime, cancel))).await?;
    let client = Client::connect(config.clone()).await?;
    let (latest, snapshots) = watch::channel(None);
    let refresh = async {
        loop {
            let snapshot = Arc::new(client.snapshot(source, None, End::Written).await?);
            feed.up();
            feed.commit().await?;
            _ = updates.send(Update::Snapshot(snapshot.clone()));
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

/// Compaction removes records without moving any offset, so only reading a topic again shows it.
async fn recount(
    source: &SourceConfig,
    config: &ClientConfig,
    snapshots: watch::Receiver<Option<Arc<Snapshot>>>,
    updates: &mpsc::Sender<Update>,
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
        let (client, mut by_topic) = (Client::connect(config.clone()).await?, BTreeMap::<_, Vec<_>>::new());
        ranges.into_iter().for_each(|(part, range)| by_topic.entry(part.0.clone()).or_default().push((part, range)));
        for (topic, ranges) in by_topic {
            let read = client.call(move |connection| {
                let mut found = BTreeMap::<i32, (Offsets, i64)>::new();
                connection.read(ranges.into_iter().collect(), |record| {
                    let (left, end) = found.entry(record.partition).or_default();
                    left.insert(record.offset);
                    *end = record.offset + 1;
                    Ok(())
                })?;
                Ok(found)
            });
            // The reader meets the same trouble with a topic, and reports it.
            for (partition, (left, end)) in read.await.unwrap_or_default() {
                let part = (topic.clone(), partition);
                let id = snapshot.topics[&topic].id.clone();
                _ = updates.send(Update::Recount { part, id, range: 0..end, left });
            }
        }
        client.close().await;
        pause = interval.max(began.elapsed() * RECOUNT_SHARE);
    }
}
