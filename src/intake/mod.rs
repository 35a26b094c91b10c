//! Where users' text enters dlqd. Raw dead letters and event lines go in, and masked events come out.
//!
//! Whatever leaves this module has its personal data masked and its control characters replaced, so it is safe to
//! store, log and show.

mod field_names;
mod file;
mod keys;
mod line;
mod log;
mod masked_value;
mod payload;
mod queue_mask;
mod stacks;
mod values;

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

pub use file::EventFile;
pub use keys::{HashKey, SealKey};
pub use line::{Kind, Line, LineError, MAX_LINE_BYTES, MAX_URL_BYTES};
pub use log::MaskedStderr;
pub use masked_value::{SHORTEST_CUT_VALUE, comparable_value, is_masked_value};
pub use queue_mask::{QueueMask, without_ledger_hash};
use stacks::StackCache;
pub use stacks::restore_message;

use crate::causes::{Classified, Classifier};
use crate::model::{
    Cause, CauseId, Death, Failure, Identity, Name, RowDetail, Sample, Span, Time, UNKNOWN, clip, printable,
    printable_lines,
};

/// The longest job type, id, version or kept field. Longer ones are cut.
const MAX_NAME_BYTES: usize = 255;
/// The most entries in each cache. A full cache is emptied. A larger one masks less often, and takes more memory.
const MAX_CACHED: usize = 4096;
/// The most pairs of cause and queue whose samples are counted, at about 60 bytes each. With more pairs than this,
/// the counts are forgotten so often that nearly every death becomes a sample, which is slow.
const MAX_SAMPLED_PAIRS: usize = 50_000;
/// A sample is stored with a stack trace of its own, which is slow to mask. So only the first few deaths of a cause in a queue become samples, and after
/// those one death in each interval.
const FIRST_SAMPLES: u32 = 3;
const SAMPLE_INTERVAL: Span = Span::from_mins(1);

/// A dead letter as its broker shows it. It is not masked, so never store or log it.
#[derive(Clone, Default)]
pub struct DeadLetter<'a> {
    /// The dead letter queue.
    pub queue: &'a str,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<&'a str>,
    /// When it died. The source converts this to dlqd's clock as well as it can.
    pub at: Time,
    pub id: Option<&'a str>,
    /// What names it within its queue, where that is not `id`. A position in a log is written `PARTITION@OFFSET`.
    /// The watcher and a replay's survey must give the same one.
    pub address: Option<&'a str>,
    /// A death with the identity of a recent one is dropped as a duplicate. A death with none always counts.
    pub identity: Option<Identity>,
    pub job_type: Option<&'a str>,
    pub failure: Failure<'a>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    /// The version of its producer or its schema.
    pub version: Option<&'a str>,
    /// The name and value of each payload field that the source's `keep` setting names.
    pub fields: &'a [(String, String)],
    /// True when it died before dlqd first watched the source.
    pub backlog: bool,
}

/// Masks dead letters and finds their causes. It has caches, so each task keeps its own clone.
#[derive(Clone)]
pub struct Intake {
    classifier: Classifier,
    queue_mask: QueueMask,
    /// The results of `queue_name`, by real name.
    queue_names: HashMap<Box<str>, Name>,
    /// The results of `masked_name`, by real name.
    other_names: HashMap<Box<str>, Name>,
    /// By cause and queue.
    samples_taken: HashMap<(CauseId, Name), SamplesTaken>,
    stacks: StackCache,
}

#[derive(Clone, Default)]
struct SamplesTaken {
    count: u32,
    last_at: Time,
}

impl Intake {
    /// An intake for a command that has no ledger, and so no key for masking queue names.
    pub fn new(classifier: Classifier) -> Self {
        let queue_mask = QueueMask::new(classifier.clone(), HashKey::default());
        Self::with_queue_mask(classifier, queue_mask)
    }

    pub fn with_queue_mask(classifier: Classifier, queue_mask: QueueMask) -> Self {
        Self {
            classifier,
            queue_mask,
            queue_names: HashMap::default(),
            other_names: HashMap::default(),
            samples_taken: HashMap::default(),
            stacks: StackCache::default(),
        }
    }

    pub fn classifier(&mut self) -> &mut Classifier {
        &mut self.classifier
    }

    pub fn queue_mask(&self) -> &QueueMask {
        &self.queue_mask
    }

    /// Masks a dead letter, and finds its cause.
    pub fn death(&mut self, letter: &DeadLetter<'_>) -> Death {
        let Classified { cause, error } = self.classifier.classify(&letter.failure);
        self.death_with_cause(letter, cause, error)
    }

    /// The name under which dlqd stores and shows a queue. See [`QueueMask::name`].
    pub fn queue_name(&mut self, real_name: &str) -> Name {
        if let Some(name) = self.queue_names.get(real_name) {
            return name.clone();
        }
        let name = self.queue_mask.name(real_name);
        cache_name(&mut self.queue_names, real_name, &name);
        name
    }

    /// The name under which dlqd stores and shows a job type.
    pub fn job_type(&mut self, real_name: Option<&str>) -> Name {
        self.masked_name(real_name.filter(|name| !name.is_empty()).unwrap_or(UNKNOWN))
    }

    /// Like `masked`, but with a cache. Use it for text that often repeats, such as a job type or a version.
    pub fn masked_name(&mut self, text: &str) -> Name {
        if let Some(name) = self.other_names.get(text) {
            return name.clone();
        }
        let name = Name::from(self.masked(text));
        cache_name(&mut self.other_names, text, &name);
        name
    }

    /// Masks an id or a kept value. If that changes it, it ends in a keyed hash, so that different ones stay apart.
    pub fn masked_value(&self, value: &str) -> String {
        masked_value::mask_value(&self.classifier, self.queue_mask.value_key, value)
    }

    /// The names of the fields in a JSON payload, without any that has something to mask.
    pub fn field_names(&self, payload: &[u8]) -> Vec<String> {
        let mut names = field_names::field_names(payload);
        names.retain(|name| self.masked(name) == *name);
        names
    }

    /// Masks a short text such as a job type, and cuts it to length.
    pub fn masked(&self, text: &str) -> String {
        // Masking comes first, because a secret that is cut short no longer looks like one.
        clip(&printable(&self.classifier.mask(text)), MAX_NAME_BYTES).to_owned()
    }

    /// `cause` and `error` must already be masked.
    fn death_with_cause(&mut self, letter: &DeadLetter<'_>, cause: Arc<Cause>, error: String) -> Death {
        let queue = self.queue_name(letter.queue);
        let mut sample = None;
        if self.take_sample(&cause.id, &queue, letter.at) {
            let stack = letter.failure.stack.map(|stack| into_printable_lines(self.classifier.mask_stack(stack)));
            sample = Some(Sample { stack });
        }
        Death {
            queue,
            origin: letter.origin.filter(|origin| *origin != letter.queue).map(|origin| self.queue_name(origin)),
            job_type: self.job_type(letter.job_type),
            cause: printable_cause(cause),
            id: letter.id.map(|id| self.masked_value(id)),
            error: into_printable_lines(error),
            count: 1,
            backlog: letter.backlog,
            attempts: letter.attempts,
            enqueued_at: letter.enqueued_at,
            first_failed_at: letter.first_failed_at,
            version: letter.version.map(|version| self.masked_name(version)),
            fields: letter.fields.iter().map(|(name, value)| (name.clone(), self.masked_value(value))).collect(),
            identity: letter.identity,
            sample,
            detail: RowDetail {
                key: letter.address.or(letter.id).map(|address| self.queue_mask.key.letter_key(address)),
                stack: self.stacks.mask(&self.classifier, &letter.failure, letter.at),
                is_count_only: false,
            },
        }
    }

    /// Returns true if this death should become a sample, and then counts it as one.
    fn take_sample(&mut self, cause: &CauseId, queue: &Name, at: Time) -> bool {
        if self.samples_taken.len() > MAX_SAMPLED_PAIRS {
            self.samples_taken.clear();
        }
        let taken = self.samples_taken.entry((cause.clone(), queue.clone())).or_default();
        let is_wanted = taken.count < FIRST_SAMPLES || at - taken.last_at >= SAMPLE_INTERVAL;
        if is_wanted {
            taken.count = taken.count.saturating_add(1);
            taken.last_at = at;
        }
        is_wanted
    }
}

fn cache_name(cache: &mut HashMap<Box<str>, Name>, real_name: &str, name: &Name) {
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    if real_name.len() <= MAX_NAME_BYTES {
        cache.insert(real_name.into(), name.clone());
    }
}

fn into_printable_lines(text: String) -> String {
    match printable_lines(&text) {
        Cow::Borrowed(_) => text,
        Cow::Owned(replaced) => replaced,
    }
}

/// Returns the same shared cause, unless it has a character to replace.
fn printable_cause(cause: Arc<Cause>) -> Arc<Cause> {
    let is_printable = |text: &String| matches!(printable(text), Cow::Borrowed(_));
    if is_printable(&cause.title) && cause.class.iter().chain(&cause.function).all(is_printable) {
        return cause;
    }
    Arc::new(Cause {
        title: printable(&cause.title).into(),
        class: cause.class.as_deref().map(|class| printable(class).into()),
        function: cause.function.as_deref().map(|function| printable(function).into()),
        ..Cause::clone(&cause)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_stay_few_with_thousands_of_queues() {
        let mut intake = Intake::new(Classifier::new(&Default::default()).unwrap());
        let queues: Vec<Name> = (0..10_000).map(|number| format!("queue-{number}").into()).collect();
        let cause = CauseId::from("3fbe8d025f9a");
        let deaths = queues.iter().cycle().take(10 * queues.len());
        let samples = deaths.filter(|queue| intake.take_sample(&cause, queue, Time::EPOCH)).count();
        assert_eq!(samples, FIRST_SAMPLES as usize * queues.len());
    }
}
