//! Reads the jobs of listed entries, applies the user's lookups, and makes the dead letters that dlqd understands.

use std::borrow::Cow;

use super::list::{DeadList, DeathRef, Entry, ListedJob};
use super::pager::Pager;
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Name, Time};
use crate::sources::format::{Field, Format, Json};
use crate::sources::{Feed, Lookup, SoughtLetters, SourceConfig, SourceError};

/// How many jobs one request reads. More need fewer round trips, and hold more payloads in memory.
pub const JOBS_PER_READ: usize = 500;

/// One death, with the text that a `DeadLetter` borrows. It is not masked, so never store or log it.
pub struct PolledLetter {
    /// The queue's name as users see it.
    pub label: Name,
    pub job: ListedJob,
    /// True when the job left the list before it could be read, so that `job` is empty.
    pub has_left: bool,
    id: String,
    died_at: Time,
    version: Option<String>,
    kept_fields: Vec<(String, String)>,
}

/// The keyed hash that names this death.
pub fn identity_of(feed: &Feed, list: &dyn DeadList, job: &DeathRef) -> Identity {
    feed.identity((&list.info().key, &job.queue, &job.id, job.position))
}

/// The address of a death's row. The mirror holds no ids, so it is made from the identity.
pub fn address_of(identity: Identity) -> String {
    format!("{:x}", identity.0)
}

pub fn is_sought(sought: &SoughtLetters, feed: &Feed, list: &dyn DeadList, entry: &Entry) -> bool {
    sought.contains(&address_of(identity_of(feed, list, &entry.job)), feed)
}

/// Reads the payload of the sought dead letter, or returns `None` if it has left the list.
pub async fn read_payload(
    list: &dyn DeadList,
    sought: &SoughtLetters,
    feed: &Feed,
) -> Result<Option<Vec<u8>>, SourceError> {
    let mut pager = Pager::new(list, i64::MIN);
    while let Some(page) = pager.next(list).await? {
        let Some(entry) = page.entries.into_iter().find(|entry| is_sought(sought, feed, list, entry)) else { continue };
        let payload = list.read(&[entry], true).await?.pop().flatten().map(|job| job.payload);
        if payload.as_ref().is_some_and(Vec::is_empty) {
            return Err(SourceError::Refused(format!("{} shows no payload for this job", list.info().library)));
        }
        return Ok(payload);
    }
    Ok(None)
}

impl PolledLetter {
    /// Reads the job of each entry. Payloads are fetched only if the user has set a lookup.
    pub async fn read_all(
        list: &dyn DeadList,
        config: &SourceConfig,
        entries: &[Entry],
    ) -> Result<Vec<Self>, SourceError> {
        let has_lookups = config.lookups().next().is_some();
        let jobs = list.read(entries, has_lookups).await?;
        let mut letters = Vec::with_capacity(entries.len());
        for (entry, job) in entries.iter().zip(jobs) {
            let mut letter = Self {
                label: list.label(&entry.job.queue),
                has_left: job.is_none(),
                job: job.unwrap_or_default(),
                id: entry.job.id.clone(),
                died_at: entry.died_at,
                version: None,
                kept_fields: Vec::new(),
            };
            if has_lookups {
                letter.apply_lookups(config);
            }
            letters.push(letter);
        }
        Ok(letters)
    }

    /// The dead letter, with `at` as its time of death by dlqd's clock.
    pub fn as_dead_letter(&self, at: Time) -> DeadLetter<'_> {
        let job = &self.job;
        // The job's times come from other machines' clocks, so only the distance between them is trusted.
        let by_own_clock = |time: Time| at - (self.died_at - time);
        let only_failure = (job.attempts == Some(1)).then_some(at);
        DeadLetter {
            queue: &self.label,
            at,
            id: Some(&self.id),
            job_type: job.job_type.as_deref(),
            failure: Failure {
                class: job.error_class.as_deref(),
                message: job.message.as_deref(),
                stack: job.stack.as_deref(),
            },
            attempts: job.attempts,
            enqueued_at: job.enqueued_at.map(by_own_clock),
            first_failed_at: job.first_failed_at.map(by_own_clock).or(only_failure),
            version: self.version.as_deref(),
            fields: &self.kept_fields,
            ..DeadLetter::default()
        }
    }

    fn apply_lookups(&mut self, config: &SourceConfig) {
        let job = &mut self.job;
        let payload = Json::new(&job.payload);
        let find = |lookup: &Lookup| match lookup {
            Lookup::Pointer(pointer) => payload.at(pointer)?.scalar().map(Cow::into_owned),
            Lookup::Header(_) | Lookup::InHeader { .. } => None,
        };
        let format = Format::of_queue(config, &self.label);
        let find_field = |field| format.lookup(field).and_then(find);
        for (field, value) in [
            (Field::JobType, &mut job.job_type),
            (Field::ErrorClass, &mut job.error_class),
            (Field::Error, &mut job.message),
            (Field::Stack, &mut job.stack),
        ] {
            *value = find_field(field).or(value.take());
        }
        job.attempts = find_field(Field::Attempts).and_then(|text| text.parse().ok()).or(job.attempts);
        if let Some(id) = find_field(Field::Id) {
            self.id = id;
        }
        self.version = config.version.as_ref().and_then(find);
        self.kept_fields =
            config.keep.iter().filter_map(|(name, lookup)| Some((name.clone(), find(lookup)?))).collect();
    }
}
