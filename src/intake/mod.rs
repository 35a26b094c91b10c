//! The door: raw dead letters and event lines go in, masked events come out.

mod file;
mod line;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use siphasher::sip::SipHasher13;

pub use file::{EventFile, FileError};
pub use line::{Kind, Line, LineError, MAX_LINE_BYTES};

use crate::causes::{Classified, Classifier};
use crate::model::{Cause, CauseId, Death, Failure, Identity, Name, Sample, Span, Time, UNKNOWN, clip};

const MAX_NAME_BYTES: usize = 255;
const MAX_CACHED: usize = 4096;
const FIRST_SAMPLES: u32 = 3;
const SAMPLE_INTERVAL: Span = Span::from_mins(1);

/// A dead letter as its broker shows it. Unmasked: never store or log it.
#[derive(Clone, Default)]
pub struct DeadLetter<'a> {
    pub queue: &'a str,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<&'a str>,
    /// When it died, by dlqd's clock as far as the source can tell.
    pub at: Time,
    pub id: Option<&'a str>,
    /// A repeat of a recent identity is dropped as a duplicate. Without one it always counts.
    pub identity: Option<Identity>,
    pub job_type: Option<&'a str>,
    pub failure: Failure<'a>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    pub version: Option<&'a str>,
    /// Payload fields that the user named.
    pub fields: &'a [(String, String)],
    /// It died before dlqd first watched the source.
    pub backlog: bool,
}

/// The ledger's key for hashing ids, which may be personal data.
#[derive(Clone, Copy, Default)]
pub struct HashKey(pub [u8; 16]);

impl HashKey {
    /// Hashes coordinates such as (source, queue, job id, time). The result is stored, so it rests
    /// on postcard's stable encoding and not on `Hash`, which may differ between compilers.
    pub fn identity(&self, coordinates: impl serde::Serialize) -> Identity {
        let bytes = postcard::to_extend(&coordinates, Vec::with_capacity(128)).unwrap_or_default();
        Identity(SipHasher13::new_with_key(&self.0).hash(&bytes))
    }
}

/// Masks and classifies. Each task keeps its own, for the caches.
#[derive(Clone)]
pub struct Intake {
    classifier: Classifier,
    names: HashSet<Name>,
    masked_names: HashMap<Box<str>, Name>,
    /// For each cause and queue, how many samples were taken, and when the last one was.
    sampled: HashMap<(CauseId, Name), (u32, Time)>,
}

impl Intake {
    pub fn new(classifier: Classifier) -> Self {
        Self { classifier, names: HashSet::default(), masked_names: HashMap::default(), sampled: HashMap::default() }
    }

    pub fn classifier(&mut self) -> &mut Classifier {
        &mut self.classifier
    }

    pub fn death(&mut self, letter: &DeadLetter<'_>) -> Death {
        let Classified { cause, error } = self.classifier.classify(&letter.failure);
        self.death_of(letter, cause, error)
    }

    fn death_of(&mut self, letter: &DeadLetter<'_>, cause: Arc<Cause>, error: String) -> Death {
        let queue = self.name(letter.queue);
        let sample = self
            .wants_sample(&cause.id, &queue, letter.at)
            .then(|| Sample { stack: letter.failure.stack.map(|stack| self.classifier.mask_stack(stack)) });
        Death {
            queue,
            origin: letter.origin.filter(|origin| *origin != letter.queue).map(|origin| self.masked_name(origin)),
            job_type: self.masked_name(letter.job_type.filter(|name| !name.is_empty()).unwrap_or(UNKNOWN)),
            cause,
            id: letter.id.map(|id| self.masked(id)),
            error,
            count: 1,
            backlog: letter.backlog,
            attempts: letter.attempts,
            enqueued_at: letter.enqueued_at,
            first_failed_at: letter.first_failed_at,
            version: letter.version.map(|version| self.masked_name(version)),
            fields: letter.fields.iter().map(|(name, value)| (name.clone(), self.masked(value))).collect(),
            identity: letter.identity,
            sample,
        }
    }

    /// A shared copy of a queue's name, which operators chose and which is not masked.
    pub fn name(&mut self, text: &str) -> Name {
        if let Some(name) = self.names.get(text) {
            return name.clone();
        }
        if self.names.len() >= MAX_CACHED {
            self.names.clear();
        }
        let name = Name::from(text);
        self.names.insert(name.clone());
        name
    }

    /// A shared, masked copy of a job type or version.
    pub fn masked_name(&mut self, text: &str) -> Name {
        if let Some(name) = self.masked_names.get(text) {
            return name.clone();
        }
        let name = Name::from(self.masked(text));
        if self.masked_names.len() >= MAX_CACHED {
            self.masked_names.clear();
        }
        if text.len() <= MAX_NAME_BYTES {
            self.masked_names.insert(text.into(), name.clone());
        }
        name
    }

    /// Masks first, because a secret that is cut short no longer looks like one.
    pub fn masked(&self, text: &str) -> String {
        clip(&self.classifier.mask(text), MAX_NAME_BYTES).to_owned()
    }

    /// Masking a whole stack is costly, so only a few of each cause in each queue are kept.
    fn wants_sample(&mut self, cause: &CauseId, queue: &Name, at: Time) -> bool {
        let key = (cause.clone(), queue.clone());
        if let Some((taken, last)) = self.sampled.get_mut(&key) {
            let wanted = *taken < FIRST_SAMPLES || at - *last >= SAMPLE_INTERVAL;
            if wanted {
                *taken = taken.saturating_add(1);
                *last = at;
            }
            return wanted;
        }
        if self.sampled.len() >= MAX_CACHED {
            self.sampled.clear();
        }
        self.sampled.insert(key, (1, at));
        true
    }
}
