//! Judges the replays that the watcher will not: those into a queue that it does not watch, and those whose events it lost.

use foldhash::HashMap;
use futures_util::future::try_join_all;
use redis::{Value, pipe};

use super::{Receipt, Replay};
use crate::model::{Outcome, Span, Time};
use crate::sources::bullmq::link::on;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::reply::Reply;
use crate::sources::bullmq::stream::{Entry, Event, Info, StreamId};
use crate::sources::bullmq::watch::Bookmark;
use crate::sources::{Pending, SourceError};

/// Most outcomes come from the watcher sooner.
const HEAD_START: Span = Span::from_secs(1);
const MAX_SEARCHED_EVENTS: u64 = 100_000;
const ASKED_AT_ONCE: usize = 200;

enum Whereabouts {
    Ended(Outcome),
    UnderWay,
    /// Removed on completion or failure, so that only the stream can tell which.
    Removed(Vec<u8>),
}

impl Replay {
    pub(super) async fn judge(&self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        let mut outcomes = vec![None; pending.len()];
        let mut by_queue: HashMap<_, Vec<_>> = HashMap::default();
        for (index, item) in pending.iter().enumerate().filter(|(_, item)| Time::now() - item.sent_at >= HEAD_START) {
            match serde_json::from_str::<Receipt>(&item.receipt) {
                Ok(receipt) => by_queue.entry(receipt.queue.clone()).or_default().push((index, receipt)),
                Err(_) => outcomes[index] = Some(Outcome::Unknown),
            }
        }
        if by_queue.is_empty() {
            return Ok(outcomes);
        }
        let saved = self.feed.saved().await?;
        for (base, mut receipts) in by_queue {
            let queue = self.directory.queue(&base);
            if self.directory.admits(&queue) && !queue.holds_envelopes {
                let bookmark = saved.get(&Bookmark::key(&base)).and_then(|text| Bookmark::decode(text));
                receipts.retain(|(_, receipt)| bookmark.as_ref().is_some_and(|it| receipt.event < it.unbroken_from));
            }
            let mut removed = HashMap::default();
            let mut earliest = StreamId::MAX;
            for few in receipts.chunks(ASKED_AT_ONCE) {
                let asked: Vec<_> = few.iter().map(|(_, receipt)| self.whereabouts(&queue, receipt)).collect();
                for ((index, receipt), whereabouts) in few.iter().zip(try_join_all(asked).await?) {
                    match whereabouts {
                        Whereabouts::Ended(outcome) => outcomes[*index] = Some(outcome),
                        Whereabouts::UnderWay => {}
                        Whereabouts::Removed(id) => {
                            outcomes[*index] = Some(Outcome::Unknown);
                            removed.insert(id, (*index, receipt.event));
                            earliest = earliest.min(receipt.event);
                        }
                    }
                }
            }
            let Some(info) = Info::read(&self.reader, &queue).await? else { continue };
            let mut after = earliest.max(info.id_before_last(MAX_SEARCHED_EVENTS));
            while after < info.last && !removed.is_empty() {
                for entry in Entry::page(&self.reader, &queue, &mut after, info.last).await? {
                    let outcome = match entry.event {
                        Event::Completed { .. } => Outcome::Succeeded,
                        Event::Failed { .. } => Outcome::Failed,
                        _ => continue,
                    };
                    if let Some(&(index, _)) = removed.get(&entry.job).filter(|(_, sent)| entry.id > *sent) {
                        outcomes[index] = Some(outcome);
                        removed.remove(&entry.job);
                    }
                }
            }
        }
        Ok(outcomes)
    }

    async fn whereabouts(&self, queue: &Queue, receipt: &Receipt) -> Result<Whereabouts, SourceError> {
        let stored = self.reader.call(queue, on(queue.key(&receipt.key), "HMGET", "jobId")).await?;
        // Redis has lost the send itself.
        let Some(id) = stored.item(0).bytes() else { return Ok(Whereabouts::Ended(Outcome::Unknown)) };
        let mut commands = pipe();
        commands.atomic().add_command(on(queue.job_key(id), "HMGET", "timestamp"));
        commands.add_command(on(queue.key("completed"), "ZSCORE", id)).add_command(on(
            queue.key("failed"),
            "ZSCORE",
            id,
        ));
        let replies = self.reader.run(queue, &mut commands).await?;
        Ok(match [replies[0].item(0), &replies[1], &replies[2]].map(|reply| *reply != Value::Nil) {
            [_, true, _] => Whereabouts::Ended(Outcome::Succeeded),
            [_, _, true] => Whereabouts::Ended(Outcome::Failed),
            [true, _, _] => Whereabouts::UnderWay,
            _ => Whereabouts::Removed(id.to_vec()),
        })
    }
}
