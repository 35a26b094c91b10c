//! Plans, sends and judges the replay of one queue of a list.
//!
//! The list moves a job only while it is still dead at the planned position. So sending an item twice is harmless, and
//! a crash never makes a job run twice. The outcome is read from the list too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::PolledSource;
use super::letter::{JOBS_PER_READ, PolledLetter, address_of, identity_of, is_sought};
use super::list::{DeadList, DeathRef, Fate, Moved, SentJob};
use super::pace::RequestPace;
use super::pager::Pager;
use super::replayed::ReplayedJobs;
use super::saved::ReplayFailureCount;
use crate::intake::DeadLetter;
use crate::model::{Name, Outcome, Span, Time};
use crate::sources::cursor::load_cursor;
use crate::sources::masked::PRIVATE;
use crate::sources::settle::SettleTimers;
use crate::sources::{Candidate, Delivery, Feed, Item, Pending, Replayer, Selector, SourceConfig, SourceError, Survey};

/// The pause after a look at the outcomes is this many times its cost. A higher factor spares the server, and delays
/// the next stage.
const OUTCOME_REST_FACTOR: u32 = 10;
/// How long the failed replays of a job are remembered after it has left the list. It may wait for a retry meanwhile.
const KEEP_FAILED_REPLAYS: Span = Span::from_days(30);

pub struct PolledReplayer {
    list: Arc<dyn DeadList>,
    config: Arc<SourceConfig>,
    feed: Feed,
    /// The queue, as the library names it.
    queue: Name,
    replayed: ReplayedJobs,
    settle_timers: SettleTimers,
    outcome_checks: RequestPace,
}

/// A job's locator, which is also its receipt. It holds the job's id, so it asks to be encrypted.
fn locator_of(job: &DeathRef) -> String {
    format!("{PRIVATE}{}", serde_json::json!([job.queue, job.id, job.position]))
}

fn sent_job(locator: &str, replay_id: &str) -> Result<SentJob, SourceError> {
    let job = locator.strip_prefix(PRIVATE).and_then(|text| serde_json::from_str(text).ok());
    let job =
        job.ok_or_else(|| SourceError::Refused("this plan was made for another library: make a new plan".into()))?;
    Ok(SentJob { job, replay_id: replay_id.to_owned() })
}

fn sent_jobs(items: &[Item]) -> Result<Vec<SentJob>, SourceError> {
    items.iter().map(|item| sent_job(&item.locator, &item.replay_id)).collect()
}

fn deliveries(items: &[Item], moves: Vec<Moved>) -> Vec<Delivery> {
    let delivery = |(item, moved): (&Item, Moved)| match moved {
        Moved::Done => Delivery::Done { receipt: item.locator.clone() },
        Moved::NotThere if item.resent => Delivery::Unconfirmed,
        Moved::NotThere => Delivery::Skipped { reason: "retried or removed since the plan was made".into() },
        Moved::Left(reason) => Delivery::Left { reason: reason.into() },
    };
    items.iter().zip(moves).map(delivery).collect()
}

impl PolledReplayer {
    pub fn new(source: &PolledSource, list: Arc<dyn DeadList>, feed: Feed, queue: Name) -> Self {
        Self {
            list,
            config: source.config.clone(),
            feed,
            queue,
            replayed: source.replayed.clone(),
            settle_timers: SettleTimers::default(),
            outcome_checks: RequestPace::new(),
        }
    }

    /// What the ledger's keys for the failed replays of this queue's jobs start with.
    fn failed_replays_prefix(&self) -> String {
        format!("failed-replays/{:x}/", self.feed.identity((&self.list.info().key, &*self.queue)).0)
    }

    fn failed_replays_key(&self, job: &DeathRef) -> String {
        format!("{}{:x}", self.failed_replays_prefix(), self.feed.identity(&job.id).0)
    }

    /// The saved failed replays of this queue's jobs, by their keys in the ledger.
    async fn failed_replays(&self) -> Result<BTreeMap<String, ReplayFailureCount>, SourceError> {
        let saved = self.feed.saved().await?;
        let prefix = self.failed_replays_prefix();
        let mut found = BTreeMap::new();
        for key in saved.keys().filter(|key| key.starts_with(&prefix)) {
            found.extend(load_cursor(&saved, key, "a job's failed replays")?.map(|failed| (key.clone(), failed)));
        }
        Ok(found)
    }

    /// Saves that these replays have failed, so that a job which keeps failing is parked.
    async fn count_failures(&mut self, failures: Vec<&SentJob>) -> Result<(), SourceError> {
        if failures.is_empty() {
            return Ok(());
        }
        let earlier = self.failed_replays().await?;
        for SentJob { job, replay_id } in failures {
            let key = self.failed_replays_key(job);
            let count = match earlier.get(&key) {
                Some(failed) if failed.replay_id == *replay_id => continue,
                Some(failed) => failed.count.saturating_add(1),
                None => 1,
            };
            self.feed.save_cursor(key, &ReplayFailureCount { count, replay_id: replay_id.clone(), at: Time::now() });
        }
        self.feed.commit().await
    }

    fn outcome_of(&mut self, replay_id: &str, fate: Fate, checked_at: Time) -> Option<Outcome> {
        let settle = self.list.info().settle;
        let outcome = match fate {
            Fate::Missing if !self.settle_timers.has_settled(replay_id, settle, checked_at, Time::now()) => {
                return None;
            }
            Fate::Missing | Fate::Succeeded => Some(Outcome::Succeeded),
            Fate::Failed => Some(Outcome::Failed),
            Fate::Unknown => Some(Outcome::Unknown),
            Fate::Live => None,
        };
        self.settle_timers.stop(replay_id);
        outcome
    }
}

#[async_trait]
impl Replayer for PolledReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let list = self.list.clone();
        let list_obstacle = list.replay_obstacle().await?;
        let mut failed_replays = self.failed_replays().await?;
        let mut pager = Pager::new(&*list, i64::MIN);
        while let Some(mut page) = pager.next(&*list).await? {
            page.entries.retain(|entry| self.queue == entry.job.queue.as_str());
            if let Some(sought) = selector.sought() {
                page.entries.retain(|entry| is_sought(sought, &self.feed, &*list, entry));
            }
            for chunk in page.entries.chunks(JOBS_PER_READ) {
                let letters = PolledLetter::read_all(&*list, &self.config, chunk).await?;
                for (entry, letter) in chunk.iter().zip(&letters).filter(|(_, letter)| !letter.has_left) {
                    let identity = identity_of(&self.feed, &*list, &entry.job);
                    let address = address_of(identity);
                    let failed = failed_replays.remove(&self.failed_replays_key(&entry.job));
                    selector.consider(&Candidate {
                        letter: &DeadLetter {
                            identity: Some(identity),
                            address: Some(&address),
                            ..letter.as_dead_letter(entry.died_at)
                        },
                        locator: &locator_of(&entry.job),
                        target: &letter.label,
                        replays: failed.map_or(0, |failed| failed.count),
                        obstacle: list_obstacle.as_deref().or(letter.job.obstacle),
                    });
                }
            }
        }
        if selector.sought().is_some() {
            failed_replays.clear();
        }
        // The records that are left belong to jobs that are not in the list.
        for (key, _) in failed_replays.into_iter().filter(|(_, it)| Time::now() - it.at > KEEP_FAILED_REPLAYS) {
            self.feed.forget(key);
        }
        self.feed.commit().await?;
        let info = list.info();
        Ok(Survey { inferred: !info.records_success, notes: info.replay_notes.clone(), ..Survey::default() })
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        // The library may have been upgraded since the plan was made.
        if let Some(obstacle) = self.list.replay_obstacle().await? {
            return Err(SourceError::Refused(obstacle));
        }
        let jobs = sent_jobs(items)?;
        for sent in &jobs {
            self.replayed.add(&self.list.info().key, &sent.job);
        }
        Ok(deliveries(items, self.list.retry(&jobs).await?))
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        if !self.outcome_checks.is_due() {
            return Ok(vec![None; pending.len()]);
        }
        let jobs: Vec<SentJob> =
            pending.iter().map(|item| sent_job(&item.receipt, &item.replay_id)).collect::<Result<_, _>>()?;
        let started = Instant::now();
        let checked_at = Time::now();
        let fates = self.list.fates(&jobs).await?;
        self.outcome_checks.rest_after(started.elapsed(), OUTCOME_REST_FACTOR, Duration::ZERO);

        let failures = jobs.iter().zip(&fates).filter(|(_, fate)| **fate == Fate::Failed).map(|(job, _)| job);
        self.count_failures(failures.collect()).await?;
        Ok(jobs.iter().zip(fates).map(|(job, fate)| self.outcome_of(&job.replay_id, fate, checked_at)).collect())
    }

    async fn waiting(&mut self, _target: &str) -> Result<Option<u64>, SourceError> {
        self.list.waiting(&self.queue).await
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        Ok(deliveries(items, self.list.delete(&sent_jobs(items)?).await?))
    }
}
