//! Takes planned messages out of a dead letter queue. It sends their copies, notes that in the ledger, and then
//! deletes them.
//!
//! A crash before the note sends the copies again. After the note, only the deletion is repeated.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::fetch::{FifoLocator, StandardLocator};
use super::outcome::content_hash;
use super::route::SqsCopy;
use super::{DlqReader, SqsReplayer};
use crate::model::{Identity, Time};
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::sqs::client::{CallError, PARALLEL_CALLS};
use crate::sources::sqs::hold::{BATCH_SIZE, Received};
use crate::sources::sqs::letter::LetterReader;
use crate::sources::{Delivery, Item, SourceError};

/// The most messages that are sent between two notes in the ledger. More would save commits, but a crash repeats them.
pub const MOST_IN_DOUBT: usize = 40;

const GONE: &str = "it is no longer in the queue, or someone else holds it";
const CHANGED: &str = "the config has changed what would be sent: make a new plan";

#[derive(Clone, Copy, PartialEq)]
pub enum TakeOut {
    Send,
    Dismiss,
}

/// The items of the latest call that are done but for their deletion, by replay id.
#[derive(Default, Serialize, Deserialize)]
pub struct SentLog(BTreeMap<String, LoggedItem>);

#[derive(Serialize, Deserialize)]
struct LoggedItem {
    /// See `Received::key`.
    key: u64,
    /// The name of the target, or nothing if the outcome cannot be seen.
    receipt: String,
}

json_cursor!(SentLog);

/// An item and its message, if that was found.
struct FetchedItem<'a> {
    item: &'a Item,
    received: Option<Received>,
    /// What the plan showed of the copy. A FIFO plan shows nothing.
    checksum: Option<u64>,
}

/// A copy that is ready to be sent.
struct DueCopy<'a> {
    replay_id: &'a str,
    key: u64,
    content: Identity,
    copy: SqsCopy,
}

/// What kept the messages of one call from being sent.
#[derive(Default)]
struct SendObstacles {
    /// The reason for each item that stays in the queue, by replay id.
    reasons: BTreeMap<String, String>,
    /// A reason for which the whole run must halt, such as a missing permission.
    halt: Option<SourceError>,
}

impl SentLog {
    pub fn load(saved: &BTreeMap<String, String>, queue: &str) -> Result<Self, SourceError> {
        Ok(load_cursor(saved, &Self::key(queue), &format!("the last replays from {queue}"))?.unwrap_or_default())
    }

    pub fn has_message(&self, key: u64) -> bool {
        self.0.values().any(|logged| logged.key == key)
    }

    fn key(queue: &str) -> String {
        format!("sent/{queue}")
    }
}

impl SqsReplayer {
    pub(super) async fn take_out(&mut self, items: &[Item], action: TakeOut) -> Result<Vec<Delivery>, SourceError> {
        let reader = self.reader.clone();
        let reader = &mut *reader.lock().await;
        self.log.0.retain(|replay_id, _| items.iter().any(|item| item.resent && item.replay_id == *replay_id));
        let is_fifo = self.dlq.queue.is_fifo();
        if is_fifo && action == TakeOut::Send && reader.balance.is_closed() {
            reader.balance.open(self.describe_dlq().await?.counts.total());
        }
        let is_recovery = !self.log.0.is_empty();
        let mut fetched =
            if is_fifo { self.fetch_fifo(reader, items).await? } else { self.fetch_standard(reader, items).await? };

        let mut obstacles = SendObstacles::default();
        let copies = self.prepare(&fetched, action, &mut obstacles);
        let sent = self.send_copies(reader, copies, &mut obstacles).await;
        // What was sent before an error is noted and deleted too.
        self.feed.save_cursor(SentLog::key(&self.dlq.queue.name), &self.log);
        self.feed.commit_durably().await?;
        self.delete_logged(reader, &fetched).await?;
        sent?;
        // A run that halts takes the call's items for unsent. So if some were sent, it halts only at the next call.
        if self.log.0.is_empty()
            && let Some(halt) = obstacles.halt
        {
            return Err(halt);
        }
        if is_fifo && (is_recovery || obstacles.halt.is_some()) {
            fetched.truncate(self.log.0.len());
            // What else was received would block its group.
            self.hold(&mut reader.hold).await?.release_all(&self.client).await?;
        }

        let deliver = |FetchedItem { item, .. }: &FetchedItem<'_>| {
            if let Some(logged) = self.log.0.get(&item.replay_id) {
                Delivery::Done { receipt: logged.receipt.clone() }
            } else if let Some(reason) = obstacles.reasons.remove(&item.replay_id) {
                Delivery::Left { reason }
            } else if item.resent {
                Delivery::Unconfirmed
            } else {
                Delivery::Skipped { reason: GONE.into() }
            }
        };
        Ok(fetched.iter().map(deliver).collect())
    }

    async fn fetch_standard<'a>(
        &mut self,
        reader: &mut DlqReader,
        items: &'a [Item],
    ) -> Result<Vec<FetchedItem<'a>>, SourceError> {
        let locators = items.iter().take(MOST_IN_DOUBT).map(|item| StandardLocator::parse(&item.locator));
        let locators = locators.collect::<Result<Vec<_>, _>>()?;
        let keys: Vec<_> = locators.iter().map(|locator| locator.key).collect();
        let mut found = self.fetch_by_key(reader, &keys).await?;
        let pair = |(item, locator): (&'a Item, StandardLocator)| FetchedItem {
            item,
            received: found.remove(&locator.key),
            checksum: Some(locator.checksum),
        };
        Ok(items.iter().zip(locators).map(pair).collect())
    }

    /// Finds the messages of the first items. Those in the log come first, and are dealt with in a call of their own.
    async fn fetch_fifo<'a>(
        &mut self,
        reader: &mut DlqReader,
        items: &'a [Item],
    ) -> Result<Vec<FetchedItem<'a>>, SourceError> {
        let Some(first) = items.first() else { return Ok(Vec::new()) };
        let logged: Vec<_> = items.iter().map_while(|item| Some(self.log.0.get(&item.replay_id)?.key)).collect();
        let messages: Vec<_> = if logged.is_empty() {
            let locator = FifoLocator::parse(&first.locator)?;
            let next = self.fetch_next(reader, &locator, items.len().min(BATCH_SIZE)).await?;
            if next.is_empty() { items.iter().map(|_| None).collect() } else { next.into_iter().map(Some).collect() }
        } else {
            let mut found = self.fetch_by_key(reader, &logged).await?;
            logged.iter().map(|key| found.remove(key)).collect()
        };
        Ok(items.iter().zip(messages).map(|(item, received)| FetchedItem { item, received, checksum: None }).collect())
    }

    /// Builds the copies that are still to be sent. A dismissed message needs none, and goes straight into the log.
    fn prepare<'a>(
        &mut self,
        fetched: &[FetchedItem<'a>],
        action: TakeOut,
        obstacles: &mut SendObstacles,
    ) -> Vec<DueCopy<'a>> {
        let letters = LetterReader::new(&self.dlq, &self.source.settings.source);
        let mut copies = Vec::new();
        for FetchedItem { item, received, checksum } in fetched {
            let replay_id = &item.replay_id;
            let Some(Received { key, message, .. }) = received else { continue };
            if self.log.0.contains_key(replay_id) {
                continue;
            }
            if action == TakeOut::Dismiss {
                self.log.0.insert(replay_id.clone(), LoggedItem { key: *key, receipt: String::new() });
                continue;
            }
            let due = letters.read(message, |letter| {
                let mut copy = self.router().copy_of(letter)?;
                if checksum.is_some_and(|planned| planned != self.feed.identity(copy.approved_parts()).0) {
                    return Err(CHANGED);
                }
                copy.mark(replay_id);
                Ok(DueCopy { replay_id, key: *key, content: content_hash(letter, &self.feed), copy })
            });
            match due {
                Ok(due) => copies.push(due),
                Err(obstacle) if self.dlq.queue.is_fifo() => {
                    let problem = format!("the next message of {} cannot be replayed: {obstacle}", self.dlq.queue.name);
                    obstacles.halt = Some(SourceError::Refused(problem));
                    break;
                }
                Err(obstacle) => _ = obstacles.reasons.insert(replay_id.clone(), obstacle.to_owned()),
            }
        }
        copies
    }

    /// Sends the copies, and adds those that SQS has confirmed to the log.
    /// From a FIFO queue they go one by one and stop at the first refusal, which keeps their order.
    async fn send_copies(
        &mut self,
        reader: &mut DlqReader,
        copies: Vec<DueCopy<'_>>,
        obstacles: &mut SendObstacles,
    ) -> Result<(), SourceError> {
        let is_fifo = self.dlq.queue.is_fifo();
        let mut failure = None;
        for round in copies.chunks(if is_fifo { 1 } else { PARALLEL_CALLS }) {
            let requests: Vec<_> = round.iter().map(|due| (due.copy.target.as_str(), json!(due.copy))).collect();
            self.last_sent_at = Time::now();
            let calls = requests.iter().map(|(target, body)| self.client.change::<Value>("SendMessage", target, body));
            let answers = join_all(calls).await;
            for (DueCopy { replay_id, key, content, copy }, answer) in round.iter().zip(answers) {
                match answer {
                    Ok(_) => {
                        let receipt = if copy.can_return { copy.target.clone() } else { String::new() };
                        self.log.0.insert((*replay_id).to_owned(), LoggedItem { key: *key, receipt });
                        if is_fifo {
                            reader.balance.add_replay(replay_id);
                        } else {
                            reader.returns.expect(*content, replay_id, self.last_sent_at, &mut self.feed);
                        }
                    }
                    Err(CallError::Other(error)) => failure = Some(error),
                    Err(refusal) if is_fifo => {
                        obstacles.halt = Some(refusal.into());
                        return Ok(());
                    }
                    Err(refusal) => {
                        obstacles.reasons.insert((*replay_id).to_owned(), refusal.to_string());
                        if !matches!(refusal, CallError::Invalid(_)) {
                            obstacles.halt = Some(refusal.into());
                        }
                    }
                }
            }
            if let Some(error) = failure {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn delete_logged(&self, reader: &mut DlqReader, fetched: &[FetchedItem<'_>]) -> Result<(), SourceError> {
        let found = fetched.iter().filter_map(|fetched| Some(fetched.received.as_ref()?.key));
        let keys: Vec<_> = found.filter(|key| self.log.has_message(*key)).collect();
        let hold = self.hold(&mut reader.hold).await?;
        self.source.deletions.start(&self.dlq.queue.name, Time::now());
        hold.delete(&self.client, &keys).await?;
        self.source.deletions.finish(&self.dlq.queue.name, keys.len() as u64, Time::now());
        reader.balance.remove_messages(keys.len() as u64);
        Ok(())
    }
}
