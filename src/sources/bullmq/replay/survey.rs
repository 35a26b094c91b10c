//! Lists a queue's dead letters for a plan, each with its twin if it is both a failed job and an envelope.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;

use super::twins::{Likeness, pair};
use super::{Locator, Replay, Spot, replays_of, scripts};
use crate::model::{Name, Time};
use crate::sources::bullmq::contents::{Member, all_members, jobs_of};
use crate::sources::bullmq::job::{Fields, Job};
use crate::sources::bullmq::letter::{Letter, is_failed_parent, raw_field};
use crate::sources::bullmq::link::on;
use crate::sources::bullmq::queue::{Queue, label_of};
use crate::sources::bullmq::reply::Reply;
use crate::sources::{Candidate, Selector, SourceError, Survey};

const READ_AT_ONCE: usize = 200;
const FOR_PAIRING: Fields = &["name", "finishedOn", "timestamp", "failedReason", "data"];

const NO_ORIGIN: &str =
    "the envelope's queue is unknown or does not exist: name a target, or set bullmq.envelope.sources";
const INCOMPLETE: &str = "the original job is gone, and the envelope may hold a sanitized payload: \
                          set bullmq.envelope.payload_complete if it is whole";
const MALFORMED: &str = "the envelope lacks the job's name or payload";
const PAUSED: &str = "its queue is paused: resume that first";
const PARENT: &str = "it is a flow's parent that failed with its child: retry it once the child has succeeded";

/// A job in a queue, with what is needed to find its twin.
struct Held {
    queue: Name,
    id: Vec<u8>,
    stamp: i64,
    likeness: Option<Likeness>,
}

/// One death. At least one of its two forms exists.
struct Case {
    origin: Option<Name>,
    original: Option<Held>,
    envelope: Option<Held>,
}

impl Replay {
    pub(super) async fn list(&self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let mut cases =
            if self.queue.holds_envelopes { self.envelope_cases().await? } else { self.failed_cases().await? };
        cases.sort_by_key(|case| case.shown().map(|held| held.stamp));
        let mut targets = BTreeSet::new();
        let mut envelope_queues = BTreeSet::new();
        let mut new_jobs = false;
        let paused = self.paused_origins(&cases).await?;
        let mut any_taken = false;
        for page in cases.chunks(READ_AT_ONCE) {
            let jobs = try_join_all(page.iter().map(|case| self.read(case)).collect::<Vec<_>>()).await?;
            for (case, (queue, mut job)) in page.iter().zip(jobs).filter_map(|(case, job)| Some((case, job?))) {
                let mut letter = Letter::read(&queue, &self.config, &mut job, None);
                letter.died_at(letter.at.min(Time::now()));
                let is_paused = case.origin.as_ref().is_some_and(|origin| paused.contains(origin));
                let obstacle = self.obstacle(case, &job, &letter).or(is_paused.then_some(PAUSED));
                let candidate = Candidate {
                    letter: &letter.view(&self.queue),
                    locator: &self.locator(case).encode(),
                    target: case.origin.as_deref().map_or("", label_of),
                    replays: replays_of(&job),
                    obstacle,
                };
                let taken = selector.consider(&candidate);
                any_taken |= taken;
                if taken && obstacle.is_none() {
                    targets.extend(case.origin.clone());
                    envelope_queues.extend(case.envelope.as_ref().map(|envelope| envelope.queue.clone()));
                    new_jobs |= case.original.is_none();
                }
            }
        }
        // A pause does not stand in the way of dismissing, so it refuses the plan only if it leaves nothing of it.
        for base in targets.iter().chain(paused.iter().filter(|_| !any_taken)) {
            scripts::check_send(&self.writer, &self.directory.queue(base)).await?;
        }
        let mut notes = vec![String::from(
            "A failed job goes back with its id, payload and options, and gets one more try. A crash cannot send it twice.",
        )];
        for queue in envelope_queues.iter().map(|base| self.directory.queue(base)) {
            scripts::check_remove(&self.writer, &queue).await?;
            notes.push(format!("The envelope in {} is removed once its job is on its way.", queue.label));
        }
        if new_jobs {
            notes.push(
                "Where only an envelope is left, a new job is made from it, without the original's options.".into(),
            );
        }
        Ok(Survey { notes, ..Survey::default() })
    }

    async fn paused_origins(&self, cases: &[Case]) -> Result<BTreeSet<Name>, SourceError> {
        let mut paused = BTreeSet::new();
        for base in cases.iter().filter_map(|case| case.origin.clone()).collect::<BTreeSet<_>>() {
            let queue = self.directory.queue(&base);
            let flag = self.reader.call(&queue, on(queue.key("meta"), "HMGET", "paused")).await?;
            paused.extend(flag.item(0).bytes().map(|_| base));
        }
        Ok(paused)
    }

    async fn failed_cases(&self) -> Result<Vec<Case>, SourceError> {
        let base = &self.queue.base;
        let mut envelopes = Vec::new();
        for queue in self.directory.all().await? {
            if queue.holds_envelopes && (queue.sources.is_empty() || queue.sources.contains(base)) {
                let is_ours =
                    |origin: &Option<Name>| origin.as_ref().map_or(queue.sources.contains(base), |it| it == base);
                envelopes.extend(
                    self.held_in(&queue).await?.into_iter().filter(|(_, origin)| is_ours(origin)).map(|it| it.0),
                );
            }
        }
        let (mut cases, _) = self.join(&self.queue, envelopes).await?;
        cases.retain(|case| case.original.is_some());
        Ok(cases)
    }

    async fn envelope_cases(&self) -> Result<Vec<Case>, SourceError> {
        let mut by_origin: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (envelope, origin) in self.held_in(&self.queue).await? {
            by_origin.entry(self.target.clone().or(origin)).or_default().push(envelope);
        }
        let mut cases = Vec::new();
        for (origin, mut envelopes) in by_origin {
            // An envelope of a queue that several share is looked for in each.
            for base in origin.as_ref().map_or(&self.queue.sources[..], std::slice::from_ref) {
                let source = self.directory.queue(base);
                if self.directory.exists(&source).await? {
                    let (paired, left) = self.join(&source, envelopes).await?;
                    cases.extend(paired.into_iter().filter(|case| case.envelope.is_some()));
                    envelopes = left;
                    if origin.is_some() {
                        cases.extend(envelopes.drain(..).map(|envelope| Case::alone(envelope, origin.clone())));
                    }
                }
            }
            cases.extend(envelopes.into_iter().map(|envelope| Case::alone(envelope, None)));
        }
        Ok(cases)
    }

    /// Every failed job of `source` with its envelope, if any, and the envelopes that are left over.
    async fn join(&self, source: &Queue, envelopes: Vec<Held>) -> Result<(Vec<Case>, Vec<Held>), SourceError> {
        let originals: Vec<_> = if envelopes.is_empty() {
            let held = |Member { id, stamp }| Held {
                queue: source.base.clone(),
                id,
                stamp: stamp.unwrap_or_default(),
                likeness: None,
            };
            all_members(&self.reader, source).await?.into_iter().map(held).collect()
        } else {
            self.held_in(source).await?.into_iter().map(|(held, _)| held).collect()
        };
        let likenesses = |all: &[Held]| all.iter().filter_map(|held| held.likeness).collect::<Vec<_>>();
        let pairs =
            pair(&likenesses(&envelopes), &likenesses(&originals), !self.config.bullmq.envelope.payload_complete);
        let case = |original| Case { origin: Some(source.base.clone()), original: Some(original), envelope: None };
        let mut cases = originals.into_iter().map(case).collect::<Vec<_>>();
        let mut left = Vec::new();
        for (envelope, original) in envelopes.into_iter().zip(pairs) {
            match original {
                Some(index) => cases[index].envelope = Some(envelope),
                None => left.push(envelope),
            }
        }
        Ok((cases, left))
    }

    /// Each dead letter of a queue, and for an envelope the queue that it came from.
    async fn held_in(&self, queue: &Queue) -> Result<Vec<(Held, Option<Name>)>, SourceError> {
        let mut pages = jobs_of(&self.reader, queue, all_members(&self.reader, queue).await?, FOR_PAIRING);
        let mut all = Vec::new();
        while let Some(jobs) = pages.try_next().await? {
            for mut job in jobs {
                let letter = Letter::read(queue, &self.config, &mut job, None);
                let data = job.get("data").bytes().unwrap_or_default();
                let (id, data) = match queue.holds_envelopes {
                    true => (letter.original_id.as_deref(), self.wrapped_payload(data).unwrap_or_default().as_bytes()),
                    false => (Some(&*letter.id), data),
                };
                let likeness =
                    Likeness::new(letter.at, id, letter.job_type.as_deref(), data, letter.message.as_deref());
                let stamp = letter.stamp.unwrap_or_default();
                all.push((
                    Held { queue: queue.base.clone(), id: job.id, stamp, likeness: Some(likeness) },
                    letter.origin,
                ));
            }
        }
        Ok(all)
    }

    /// `None` if it has left since it was listed.
    async fn read(&self, case: &Case) -> Result<Option<(Queue, Job)>, SourceError> {
        let Some(held) = case.shown() else { return Ok(None) };
        let queue = self.directory.queue(&held.queue);
        let fields = Letter::fields_with_options(&queue, &self.config);
        let job = Job::fetch(&self.reader, &queue, vec![held.id.clone()], fields).await?.pop();
        Ok(job.filter(|job| Letter::stamp(&queue, job) == Some(held.stamp)).map(|job| (queue, job)))
    }

    fn obstacle(&self, case: &Case, job: &Job, letter: &Letter) -> Option<&'static str> {
        match (&case.original, &case.origin) {
            (Some(_), _) => letter.message.as_deref().is_some_and(is_failed_parent).then_some(PARENT),
            (None, _) if !self.config.bullmq.envelope.payload_complete => Some(INCOMPLETE),
            (None, None) => Some(NO_ORIGIN),
            (None, Some(_)) => self.unwrap(job).is_none().then_some(MALFORMED),
        }
    }

    fn locator(&self, case: &Case) -> Locator {
        let spot = |held: &Held| Spot { queue: held.queue.clone(), key: self.key_of(&held.id), stamp: held.stamp };
        Locator {
            origin: case.origin.clone(),
            original: case.original.as_ref().map(spot),
            envelope: case.envelope.as_ref().map(spot),
        }
    }

    /// The name and payload of the job in an envelope.
    pub(super) fn unwrap<'a>(&self, envelope: &'a Job) -> Option<(String, &'a str)> {
        let data = envelope.get("data").bytes()?;
        let name = serde_json::from_str(raw_field(data, &self.config.bullmq.envelope.name)?).ok()?;
        Some((name, self.wrapped_payload(data)?))
    }

    fn wrapped_payload<'a>(&self, envelope: &'a [u8]) -> Option<&'a str> {
        raw_field(envelope, &self.config.bullmq.envelope.data)
    }
}

impl Case {
    fn alone(envelope: Held, origin: Option<Name>) -> Self {
        Self { origin, original: None, envelope: Some(envelope) }
    }

    /// The original has the stack, and so the same cause as the one that the watcher counted.
    fn shown(&self) -> Option<&Held> {
        self.original.as_ref().or(self.envelope.as_ref())
    }
}
