//! Shows a queue's dead letters to a plan, each with the reason why it cannot be replayed, if there is one.
//!
//! It moves nothing. At the end it checks that the replay user may do what the plan needs.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{Value, pipe};

use super::locator::{DeathLocator, JobRef, hash_id};
use super::matcher::{DeathMatcher, MatchedDeath, StoredJob};
use super::scripts::CHILDREN_NOT_DONE;
use super::{BullMqReplayer, job_in_envelope, replay_count, scripts};
use crate::intake::DeadLetter;
use crate::model::{Name, Time};
use crate::sources::bullmq::dead_job::{DeadBullJob, is_failed_parent};
use crate::sources::bullmq::envelope::JobFromEnvelope;
use crate::sources::bullmq::job::JobHash;
use crate::sources::bullmq::listing::{JOBS_PER_PAGE, PAGES_AHEAD};
use crate::sources::bullmq::queue::{BullQueue, label_of};
use crate::sources::redis::{ReplyExt, command, concurrently};
use crate::sources::{Candidate, Selector, SourceError, Survey};

/// How many target queues are checked in one round trip.
const QUEUES_AT_ONCE: usize = 200;
/// How many sentences on envelopes' formats a plan shows. A queue rarely has more formats than this.
const MAX_FORMAT_NOTES: usize = 5;

const NO_ORIGIN: &str =
    "the envelope's queue is unknown or does not exist: name a target, or set origin or bullmq.envelope.sources";
const PAYLOAD_MAY_BE_INCOMPLETE: &str = "the original job is gone, and the envelope may hold only a part of its \
                                         payload: set bullmq.envelope.payload_complete if it holds all of it";
const QUEUE_IS_PAUSED: &str = "its queue is paused: resume the queue first";

/// A death, with the details that a plan selects by.
struct DetailedDeath<'a> {
    death: &'a MatchedDeath,
    job: DeadBullJob,
    replays: u32,
    obstacle: Option<&'static str>,
    /// The job that would be added, when only the envelope is left.
    new_job: Option<JobFromEnvelope>,
}

/// What the dead letters that a plan has taken will need.
#[derive(Default)]
struct PlanNeeds {
    has_taken_any: bool,
    /// The bases of the queues that jobs go to.
    targets: BTreeSet<Name>,
    /// The bases of the queues that envelopes are removed from.
    envelope_queues: BTreeSet<Name>,
    makes_new_jobs: bool,
    /// Sentences on which part of an envelope becomes the new job's payload.
    format_notes: BTreeSet<String>,
}

impl BullMqReplayer {
    pub(super) async fn list_candidates(&self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let mut matcher = DeathMatcher::new(self).await?;
        let mut needs = PlanNeeds::default();
        let mut paused = BTreeSet::new();
        let sought = selector.sought().cloned();
        if let Some(sought) = &sought {
            matcher.narrow_to(sought).await?;
        }
        while let Some(mut batch) = matcher.next_batch().await? {
            if let Some(sought) = &sought {
                batch.retain(|death| sought.contains(&death.id_in(&self.queue), &self.feed));
            }
            paused.extend(self.paused_origins(&batch).await?);
            let reads: Vec<_> = batch.chunks(JOBS_PER_PAGE).map(|page| self.read_details(page)).collect();
            let mut pages = stream::iter(reads).buffered(PAGES_AHEAD);
            while let Some(page) = pages.try_next().await? {
                for DetailedDeath { death, job, replays, obstacle, new_job } in page {
                    let is_paused = death.origin.as_ref().is_some_and(|origin| paused.contains(origin));
                    let address = death.id_in(&self.queue);
                    let candidate = Candidate {
                        letter: &DeadLetter { address: Some(&address), ..job.as_dead_letter(&self.queue) },
                        locator: &self.locator(death, new_job.as_ref()).encode(),
                        target: death.origin.as_deref().map_or("", label_of),
                        replays,
                        obstacle: obstacle.or(is_paused.then_some(QUEUE_IS_PAUSED)),
                    };
                    if selector.consider(&candidate) {
                        needs.add(death, new_job, candidate.obstacle.is_none());
                    }
                }
            }
        }
        // When a pause has left the plan empty, the check fails with a message that says so.
        if !needs.has_taken_any {
            needs.targets.extend(paused);
        }
        self.check_needs(needs).await
    }

    /// Checks the permissions for what the plan will do, and describes it for the person who approves.
    async fn check_needs(&self, needs: PlanNeeds) -> Result<Survey, SourceError> {
        let targets: Vec<_> = needs.targets.iter().map(|base| self.discovery.queue(base)).collect();
        let checks: Vec<_> = targets.iter().map(|queue| scripts::check_send(&self.writer, queue)).collect();
        concurrently(QUEUES_AT_ONCE, checks).await?;
        let mut notes = vec![String::from(
            "A failed job goes back with its id, payload and options, and gets one more try. A crash cannot send it twice.",
        )];
        for base in &needs.envelope_queues {
            let queue = self.discovery.queue(base);
            scripts::check_remove(&self.writer, &queue).await?;
            notes.push(format!("The envelope in {} is removed after its job has been sent.", queue.label));
        }
        if needs.makes_new_jobs {
            notes.push(
                "Where only an envelope is left, a new job is made from it, without the original's options.".into(),
            );
        }
        notes.extend(needs.format_notes);
        Ok(Survey { notes, ..Survey::default() })
    }

    /// The bases of the paused queues that these deaths would go to.
    async fn paused_origins(&self, deaths: &[MatchedDeath]) -> Result<Vec<Name>, SourceError> {
        let origins: BTreeSet<_> = deaths.iter().filter_map(|death| death.origin.as_ref()).collect();
        let queues: Vec<_> = origins.into_iter().map(|base| self.discovery.queue(base)).collect();
        let reads: Vec<_> =
            queues.iter().map(|queue| self.reader.call(queue, command("HMGET", queue.key("meta"), "paused"))).collect();
        let flags = concurrently(QUEUES_AT_ONCE, reads).await?;
        let paused = queues.into_iter().zip(flags).filter(|(_, flag)| flag.item(0).bytes().is_some());
        Ok(paused.map(|(queue, _)| queue.base).collect())
    }

    /// Reads the details of a page of deaths, in order. Those that have left since they were listed are left out.
    async fn read_details<'a>(&self, page: &'a [MatchedDeath]) -> Result<Vec<DetailedDeath<'a>>, SourceError> {
        let mut by_queue: BTreeMap<&Name, Vec<usize>> = BTreeMap::new();
        for (index, death) in page.iter().enumerate() {
            if let Some(job) = death.shown() {
                by_queue.entry(&job.queue).or_default().push(index);
            }
        }
        let reads: Vec<_> =
            by_queue.into_iter().map(|(base, indices)| self.read_details_in(base, page, indices)).collect();
        let mut details: Vec<_> = try_join_all(reads).await?.into_iter().flatten().collect();
        details.sort_by_key(|(index, _)| *index);
        Ok(details.into_iter().map(|(_, details)| details).collect())
    }

    /// Reads the deaths at these `indices` of the page, whose jobs are all in the queue with this `base`.
    async fn read_details_in<'a>(
        &self,
        base: &Name,
        page: &'a [MatchedDeath],
        indices: Vec<usize>,
    ) -> Result<Vec<(usize, DetailedDeath<'a>)>, SourceError> {
        let queue = self.discovery.queue(base);
        let ids = indices.iter().filter_map(|&index| page[index].shown()).map(|job| job.id.clone()).collect();
        let hashes =
            JobHash::fetch(&self.reader, &queue, ids, DeadBullJob::fields_with_options(&queue, &self.config)).await?;
        let failed_parents = hashes.iter().filter(|hash| hash.get("failedReason").text().is_some_and(is_failed_parent));
        let blocked_parents = self.with_unfinished_children(&queue, failed_parents.collect()).await?;

        let now = Time::now();
        let mut details = Vec::with_capacity(indices.len());
        for (index, mut hash) in indices.into_iter().zip(hashes) {
            let death = &page[index];
            if hash.stamp(&queue) != death.shown().map(|job| job.stamp) {
                continue;
            }
            let (obstacle, new_job) = if death.original.is_some() {
                (blocked_parents.contains(&hash.id).then_some(CHILDREN_NOT_DONE), None)
            } else {
                match self.plan_new_job(death, &queue, &hash) {
                    Ok(job) => (None, Some(job)),
                    Err(obstacle) => (Some(obstacle), None),
                }
            };
            let mut job = DeadBullJob::read(&queue, &self.config, &mut hash, None);
            job.set_time_of_death(job.at.min(now));
            // A plan for both a queue and its envelope queue is shown this death twice, and must take it once.
            job.identity = Some(self.feed.identity((base, &hash.id, job.stamp)));
            details.push((index, DetailedDeath { death, job, replays: replay_count(&hash), obstacle, new_job }));
        }
        Ok(details)
    }

    /// The ids of those parents that have a child which has not succeeded.
    async fn with_unfinished_children(
        &self,
        queue: &BullQueue,
        parents: Vec<&JobHash>,
    ) -> Result<BTreeSet<Vec<u8>>, SourceError> {
        // A parent's children are in one of these two keys until they succeed, and Redis deletes a key that is empty.
        // `ZCARD` gives 0 only for a key that does not exist, whatever its type. So it needs no further permission.
        let suffixes = [":dependencies", ":unsuccessful"];
        let mut commands = pipe();
        for parent in &parents {
            for suffix in suffixes {
                commands.add_command(command(
                    "ZCARD",
                    [&queue.job_key(&parent.id), suffix.as_bytes()].concat(),
                    None::<u8>,
                ));
            }
        }
        let replies = self.reader.run(queue, &mut commands).await?;
        let with_sizes = parents.into_iter().zip(replies.chunks(suffixes.len()));
        let blocked = with_sizes.filter(|(_, sizes)| sizes.iter().any(|size| *size != Value::Int(0)));
        Ok(blocked.map(|(parent, _)| parent.id.clone()).collect())
    }

    /// The job to make from an envelope whose failed job is gone, or why none can be made.
    fn plan_new_job(
        &self,
        death: &MatchedDeath,
        queue: &BullQueue,
        envelope: &JobHash,
    ) -> Result<JobFromEnvelope, &'static str> {
        if !self.config.bullmq.envelope.payload_complete {
            return Err(PAYLOAD_MAY_BE_INCOMPLETE);
        }
        if death.origin.is_none() {
            return Err(NO_ORIGIN);
        }
        job_in_envelope(queue, envelope)
    }

    fn locator(&self, death: &MatchedDeath, new_job: Option<&JobFromEnvelope>) -> DeathLocator {
        let reference = |job: &StoredJob| JobRef {
            queue: job.queue.clone(),
            id_hash: hash_id(&self.feed, &job.id),
            stamp: job.stamp,
        };
        DeathLocator {
            origin: death.origin.clone(),
            original: death.original.as_ref().map(reference),
            envelope: death.envelope.as_ref().map(reference),
            new_job_hash: new_job.map(|job| self.hash_of(job)),
        }
    }
}

impl PlanNeeds {
    /// Notes a death that the plan has taken. A plan to dismiss also takes those that cannot be replayed.
    fn add(&mut self, death: &MatchedDeath, new_job: Option<JobFromEnvelope>, can_be_replayed: bool) {
        self.has_taken_any = true;
        if can_be_replayed {
            self.targets.extend(death.origin.clone());
            self.envelope_queues.extend(death.envelope.as_ref().map(|envelope| envelope.queue.clone()));
            self.makes_new_jobs |= new_job.is_some();
            if self.format_notes.len() < MAX_FORMAT_NOTES {
                self.format_notes.extend(new_job.and_then(|job| job.note));
            }
        }
    }
}
