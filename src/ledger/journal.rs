//! The encoding of the journal, which is the ledger's log of events. One row holds one batch of events.
//!
//! The types in this file are the stored format, so changing one needs a migration. Each row has its own tables of
//! names and causes, so retention can delete any row without breaking another.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::LedgerError;
use crate::model::{Cause, Death, Event, Fact, Name, RowDetail, Time};

#[derive(Default, Serialize, Deserialize)]
struct StoredBatch<'a> {
    #[serde(borrow)]
    names: Vec<&'a str>,
    /// Each cause as JSON, so that fields can be added without a migration.
    causes: Vec<String>,
    /// Each fact, with the milliseconds from when it happened until the row's `seen_at`.
    #[serde(borrow)]
    entries: Vec<(i64, StoredFact<'a>)>,
}

/// Dead letters are most of the journal, so they have a compact form. Every other fact is JSON.
#[derive(Serialize, Deserialize)]
enum StoredFact<'a> {
    Death(#[serde(borrow)] StoredDeath<'a>),
    Json(String),
}

/// A dead letter. Its names and its cause are indexes into the batch's tables. `enqueued` and `first_failed` are
/// milliseconds before it was dead-lettered.
#[derive(Serialize, Deserialize)]
pub struct StoredDeath<'a> {
    pub queue: u32,
    pub origin: Option<u32>,
    pub job_type: u32,
    pub cause: u32,
    pub version: Option<u32>,
    pub id: Option<&'a str>,
    pub error: &'a str,
    pub count: u32,
    pub backlog: bool,
    pub attempts: Option<u32>,
    pub enqueued: Option<i64>,
    pub first_failed: Option<i64>,
    #[serde(borrow)]
    pub fields: Vec<(&'a str, &'a str)>,
}

/// Goes through the deaths of one row without copying their text, and tells where each starts.
pub struct StoredDeaths<'a> {
    names: Vec<Name>,
    causes: Vec<Arc<Cause>>,
    seen_at: Time,
    row_length: usize,
    unread: &'a [u8],
}

impl<'a> StoredDeaths<'a> {
    pub fn open(bytes: &'a [u8], seen_at: Time) -> Result<Self, LedgerError> {
        // These are the first fields of a `StoredBatch`, and the number of its entries.
        let ((names, causes, _), unread): ((Vec<&str>, Vec<&str>, usize), _) = take(bytes)?;
        let causes = causes.into_iter().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let names = names.into_iter().map(Name::from).collect();
        Ok(Self { names, causes, seen_at, row_length: bytes.len(), unread })
    }

    /// The offset of the next death in the row, its time, and the death.
    pub fn next_death(&mut self) -> Result<Option<(u32, Time, StoredDeath<'a>)>, LedgerError> {
        while !self.unread.is_empty() {
            let offset = (self.row_length - self.unread.len()) as u32;
            let ((age, fact), rest) = take(self.unread)?;
            self.unread = rest;
            if let StoredFact::Death(death) = fact {
                return Ok(Some((offset, earlier(self.seen_at, age), death)));
            }
        }
        Ok(None)
    }

    pub fn name(&self, index: u32) -> Result<&Name, LedgerError> {
        self.names.get(index as usize).ok_or(LedgerError::Journal)
    }

    pub fn cause(&self, index: u32) -> Result<&Arc<Cause>, LedgerError> {
        self.causes.get(index as usize).ok_or(LedgerError::Journal)
    }
}

/// Decodes the death that starts at `offset` in a row, and gives its time.
pub fn death_at(bytes: &[u8], offset: u32, seen_at: Time) -> Result<(Time, StoredDeath<'_>), LedgerError> {
    match take(bytes.get(offset as usize..).unwrap_or_default())?.0 {
        (age, StoredFact::Death(death)) => Ok((earlier(seen_at, age), death)),
        (_, StoredFact::Json(_)) => Err(LedgerError::Journal),
    }
}

/// A row's table of names.
pub fn names(bytes: &[u8]) -> Result<Vec<&str>, LedgerError> {
    Ok(take(bytes)?.0)
}

pub fn earlier(from: Time, millis: i64) -> Time {
    Time::from_millis(from.millis().saturating_sub(millis))
}

/// Decodes a value from the start of `bytes`, and returns it with the bytes after it.
fn take<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), LedgerError> {
    postcard::take_from_bytes(bytes).map_err(|_| LedgerError::Journal)
}

/// Encodes a batch of events that have the same source and the same `seen_at`.
pub fn encode<'a>(events: &'a [Event]) -> Vec<u8> {
    let mut row = StoredBatch { entries: Vec::with_capacity(events.len()), ..StoredBatch::default() };
    let mut name_index: HashMap<&str, u32> = HashMap::default();
    let mut cause_index: HashMap<*const Cause, u32> = HashMap::default();
    let mut name = |name: &'a Name| {
        *name_index.entry(name).or_insert_with(|| {
            row.names.push(name);
            row.names.len() as u32 - 1
        })
    };
    for event in events {
        let millis_before = |time: Time| event.at.millis() - time.millis();
        let entry = match &event.fact {
            Fact::DeadLetter(death) => StoredFact::Death(StoredDeath {
                queue: name(&death.queue),
                origin: death.origin.as_ref().map(&mut name),
                job_type: name(&death.job_type),
                cause: *cause_index.entry(Arc::as_ptr(&death.cause)).or_insert_with(|| {
                    row.causes.push(super::writes::json(&death.cause));
                    row.causes.len() as u32 - 1
                }),
                version: death.version.as_ref().map(&mut name),
                id: death.id.as_deref(),
                error: &death.error,
                count: death.count,
                backlog: death.backlog,
                attempts: death.attempts,
                enqueued: death.enqueued_at.map(millis_before),
                first_failed: death.first_failed_at.map(millis_before),
                fields: death.fields.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect(),
            }),
            fact => StoredFact::Json(super::writes::json(fact)),
        };
        row.entries.push((-millis_before(event.seen_at), entry));
    }
    postcard::to_stdvec(&row).expect("plain data always encodes")
}

/// Decodes one row. Its source and `seen_at` are stored in columns of their own.
pub fn decode(source: &Name, seen_at: Time, bytes: &[u8]) -> Result<Vec<Event>, LedgerError> {
    let row: StoredBatch<'_> = postcard::from_bytes(bytes).map_err(|_| LedgerError::Journal)?;
    let names: Vec<Name> = row.names.into_iter().map(Name::from).collect();
    let causes: Vec<Arc<Cause>> = row.causes.iter().map(|json| serde_json::from_str(json)).collect::<Result<_, _>>()?;
    let name = |index: u32| names.get(index as usize).cloned().ok_or(LedgerError::Journal);
    let event = |(age, entry)| {
        let at = earlier(seen_at, age);
        let fact = match entry {
            StoredFact::Json(json) => serde_json::from_str(&json)?,
            StoredFact::Death(death) => Fact::DeadLetter(Death {
                queue: name(death.queue)?,
                origin: death.origin.map(name).transpose()?,
                job_type: name(death.job_type)?,
                cause: causes.get(death.cause as usize).cloned().ok_or(LedgerError::Journal)?,
                id: death.id.map(String::from),
                error: death.error.into(),
                count: death.count,
                backlog: death.backlog,
                attempts: death.attempts,
                enqueued_at: death.enqueued.map(|millis| earlier(at, millis)),
                first_failed_at: death.first_failed.map(|millis| earlier(at, millis)),
                version: death.version.map(name).transpose()?,
                fields: death.fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
                identity: None,
                sample: None,
                detail: RowDetail::default(),
            }),
        };
        Ok(Event { fact, at, seen_at, source: source.clone() })
    };
    row.entries.into_iter().map(event).collect()
}
