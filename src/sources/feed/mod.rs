//! The feed through which a source reports what it sees.
//!
//! A feed masks each dead letter, collects facts and cursors in a batch, and commits the batch to the ledger.

mod rows;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;

use super::{Cursor, SourceError, cursor};
use crate::intake::{DeadLetter, HashKey, Intake};
use crate::letters::PlacedChange;
use crate::model::{CauseId, Fact, Failure, Identity, Name, Outcome, QueueState, Recent, SourceStatus, Span, Time};

/// A clock that seems to have moved by less than this was only read at a slightly different moment.
const SMALLEST_CLOCK_CHANGE: Span = Span::from_secs(5);
/// The most identities that are read into memory at once, at 8 bytes each.
const MAX_KNOWN: usize = 1 << 20;
/// For how many job types a feed remembers when it last read their field names.
const REMEMBERED_JOB_TYPES: usize = 2000;

/// What a source has reported since its last commit. It is stored together or not at all.
#[derive(Debug, Default)]
pub struct Batch {
    /// Each fact with the time at which it happened.
    pub facts: Vec<(Time, Fact)>,
    pub queues: Vec<QueueState>,
    /// Cursors and other state of the source. `None` deletes the key.
    pub saves: Vec<(String, Option<String>)>,
    /// Changes to the status of dead letters, in order.
    pub changes: Vec<PlacedChange>,
    pub field_names: Vec<PayloadNames>,
    /// The kind of broker, if the source has found it out only now.
    pub broker: Option<String>,
}

/// The names of the fields in one payload of a job type.
#[derive(Debug)]
pub struct PayloadNames {
    pub queue: Name,
    pub job_type: Name,
    pub names: Vec<String>,
}

impl Batch {
    fn is_empty(&self) -> bool {
        self.facts.is_empty()
            && self.queues.is_empty()
            && self.saves.is_empty()
            && self.changes.is_empty()
            && self.field_names.is_empty()
            && self.broker.is_none()
    }
}

/// The deaths that the ledger has already counted.
#[derive(Debug, Default)]
pub struct Known {
    /// Their identities, sorted. A sorted list takes less than half the memory of a hash set.
    identities: Vec<Identity>,
    /// Retention has deleted the identities of deaths seen before this. Take those as counted.
    pub horizon: Time,
}

impl Known {
    pub fn new(mut identities: Vec<Identity>, horizon: Time) -> Self {
        identities.sort_unstable();
        Self { identities, horizon }
    }

    pub fn contains(&self, identity: Identity) -> bool {
        self.identities.binary_search(&identity).is_ok()
    }
}

/// Where a feed's batches go. In the daemon this is the engine.
#[async_trait]
pub trait Store: Send + Sync {
    async fn commit(&self, source: &Name, batch: Batch) -> Result<(), SourceError>;
    async fn saved(&self, source: &Name) -> Result<BTreeMap<String, String>, SourceError>;
    async fn known(&self, source: &Name, since: Time) -> Result<Known, SourceError>;

    /// Like `known` for all time, but it gives up and returns `None` if there are more than `most`.
    async fn known_if_few(&self, source: &Name, _most: usize) -> Result<Option<Known>, SourceError> {
        self.known(source, Time::EPOCH).await.map(Some)
    }

    /// Like `known` for all time, but it may leave out the identities that are not `wanted`.
    async fn known_among(&self, source: &Name, _wanted: Vec<Identity>) -> Result<Known, SourceError> {
        self.known(source, Time::EPOCH).await
    }

    /// Whether the latest attempt to write the ledger succeeded.
    fn is_durable(&self) -> bool {
        true
    }
}

/// The outcome of a replay, whether dlqd or someone else sent it. Its text is not masked yet.
pub struct ReplayEnded<'a> {
    pub queue: &'a str,
    pub at: Time,
    pub job_type: Option<&'a str>,
    pub id: Option<&'a str>,
    pub outcome: Outcome,
    /// The `Item::replay_id` that the message carried, if dlqd sent it.
    pub replay_id: Option<&'a str>,
}

/// Collects what a source sees, masking it on the way in. Nothing takes effect before `commit`.
pub struct Feed {
    /// The source's name in the journal. It stays the same when the config renames the source.
    source: Name,
    store: Arc<dyn Store>,
    intake: Intake,
    key: HashKey,
    first_watched: Time,
    /// When this process began to watch the source, by a clock that cannot be set.
    created: Instant,
    batch: Batch,
    up: bool,
    /// When the field names of each job type were last asked for, by a hash of the queue and the job type.
    field_names_read: Recent<Time>,
}

impl Feed {
    pub fn new(source: Name, store: Arc<dyn Store>, intake: Intake, key: HashKey, first_watched: Time) -> Self {
        Self {
            source,
            store,
            intake,
            key,
            first_watched,
            created: Instant::now(),
            batch: Batch::default(),
            up: false,
            field_names_read: Recent::new(REMEMBERED_JOB_TYPES),
        }
    }

    /// Another feed for the same source with an empty batch, for a task that runs beside this one.
    pub fn fork(&self) -> Self {
        let fork =
            Self::new(self.source.clone(), self.store.clone(), self.intake.clone(), self.key, self.first_watched);
        Self { created: self.created, ..fork }
    }

    /// When this ledger first watched the source. What died earlier is backlog.
    ///
    /// If the clock was fast at that time and has been corrected since, the stored time lies in the future. The start
    /// of this process is used then, so that new deaths are not taken for backlog.
    pub fn first_watched(&self) -> Time {
        let process_start = Time::now() - Span::from(self.created.elapsed());
        if self.first_watched - process_start > SMALLEST_CLOCK_CHANGE { process_start } else { self.first_watched }
    }

    /// The cause that `died` would give to a dead letter with this error.
    pub fn cause_of(&mut self, failure: &Failure<'_>) -> CauseId {
        self.intake.classifier().classify(failure).cause.id.clone()
    }

    /// A keyed hash of coordinates within this source, safe to store.
    pub fn identity(&self, coordinates: impl serde::Serialize) -> Identity {
        self.key.identity((&*self.source, coordinates))
    }

    /// Everything that this source has committed with `save_cursor`, by key.
    pub async fn saved(&self) -> Result<BTreeMap<String, String>, SourceError> {
        self.store.saved(&self.source).await
    }

    /// The identities of this source's deaths that dlqd saw at or after `since`.
    /// It reads the ledger, so call it sparingly.
    pub async fn known(&self, since: Time) -> Result<Known, SourceError> {
        self.store.known(&self.source, since).await
    }

    /// The identities of all this source's deaths, or `None` if they would take too much memory.
    pub async fn known_if_few(&self) -> Result<Option<Known>, SourceError> {
        self.store.known_if_few(&self.source, MAX_KNOWN).await
    }

    /// Those of these identities that the ledger has counted. It reads through all that the ledger has, so ask about
    /// thousands at once.
    pub async fn known_among(&self, identities: Vec<Identity>) -> Result<Known, SourceError> {
        self.store.known_among(&self.source, identities).await
    }

    /// Reports that the broker answers. Calling it again does nothing.
    pub fn up(&mut self) {
        if !mem::replace(&mut self.up, true) {
            self.push(Fact::SourceStatus { sight: SourceStatus::Up, reason: None });
        }
    }

    /// Reports the kind of broker as users see it, for a source that must connect to find that out.
    pub fn broker(&mut self, name: &str) {
        self.batch.broker = Some(name.into());
    }

    /// Reports that a job has failed for the first time, and will be tried again. The caller drops duplicates.
    pub fn failed_first(&mut self, letter: &DeadLetter<'_>) {
        let failure = self.intake.death(letter);
        self.batch.facts.push((letter.at, Fact::FirstFailure(failure)));
    }

    /// Reports one dead letter. Its row has the status `dead` until one of the methods in `rows` changes it.
    pub fn died(&mut self, letter: &DeadLetter<'_>) {
        let death = self.intake.death(letter);
        self.batch.facts.push((letter.at, Fact::DeadLetter(death)));
    }

    /// Like `died`, for a job that dlqd has just replayed and whose outcome is reported separately.
    pub fn died_again(&mut self, letter: &DeadLetter<'_>) {
        let death = self.intake.death(letter);
        let returned = Fact::ReplayReturned { queue: death.queue.clone(), job_type: death.job_type.clone() };
        self.batch.facts.push((letter.at, returned));
        self.batch.facts.push((letter.at, Fact::DeadLetter(death)));
    }

    /// Reports deaths that are known only by their number, as when the depth of a queue rises.
    pub fn died_many(&mut self, letter: &DeadLetter<'_>, count: u32) {
        let mut death = self.intake.death(letter);
        death.count = count;
        death.detail.is_count_only = true;
        self.batch.facts.push((letter.at, Fact::DeadLetter(death)));
    }

    /// Reports that the dead letters which were in a queue before dlqd watched it have all been read. Call it once for
    /// each queue, even an empty one. No death since `complete_since` is missing from them.
    pub fn backlog_read(&mut self, queue: &str, complete_since: Option<Time>) {
        let queue = self.intake.queue_name(queue);
        self.push(Fact::BacklogRead { queue, complete_since });
    }

    pub fn replay_ended(&mut self, replay: &ReplayEnded<'_>) {
        let fact = Fact::Replay {
            queue: self.intake.queue_name(replay.queue),
            job_type: replay.job_type.map(|name| self.intake.masked_name(name)),
            id: replay.id.map(|id| self.intake.masked_value(id)),
            outcome: replay.outcome,
            replay_id: replay.replay_id.map(|id| if is_replay_id(id) { id.into() } else { self.intake.masked(id) }),
        };
        self.batch.facts.push((replay.at, fact));
    }

    /// Reports how many jobs have finished, well or badly, since the last report for this job type.
    pub fn throughput(&mut self, queue: &str, job_type: Option<&str>, at: Time, count: u64) {
        let queue = self.intake.queue_name(queue);
        let job_type = job_type.map(|name| self.intake.masked_name(name));
        self.batch.facts.push((at, Fact::Throughput { queue, job_type, count }));
    }

    /// Reports broker events that dlqd could not read. Some may have been deaths.
    pub fn missed(&mut self, queue: &str, count: u64) {
        let queue = self.intake.queue_name(queue);
        self.push(Fact::Missed { queue, count });
    }

    /// Reports dead letters that the broker deleted because of its retention or a TTL.
    pub fn expired(&mut self, queue: &str, count: u64) {
        let queue = self.intake.queue_name(queue);
        self.push(Fact::Expired { queue, count });
    }

    /// Reports the state of a queue. Call it for each queue after connecting, and again when it changes.
    pub fn queue(&mut self, mut state: QueueState) {
        state.queue = self.intake.queue_name(&state.queue);
        state.advice = state.advice.map(|advice| self.intake.queue_mask().message(&advice));
        self.batch.queues.push(state);
    }

    pub fn queue_gone(&mut self, queue: &str) {
        let queue = self.intake.queue_name(queue);
        self.push(Fact::QueueGone { queue });
    }

    /// Saves a cursor together with its version. `read_cursor` reads it back.
    /// Neither key nor value may hold a user's id or payload. They may hold a queue's real name: if that name
    /// is masked, the engine encrypts the cursor before it stores it.
    pub fn save_cursor(&mut self, key: impl Into<String>, value: &impl Cursor) {
        self.batch.saves.push((key.into(), Some(cursor::with_version(value))));
    }

    /// Deletes a saved cursor.
    pub fn forget(&mut self, key: impl Into<String>) {
        self.batch.saves.push((key.into(), None));
    }

    /// How many facts and changes await `commit`. Keep it to a few thousand, since other sources wait behind a batch.
    pub fn pending(&self) -> usize {
        self.batch.facts.len() + self.batch.changes.len()
    }

    /// Hands over the batch, and returns once the engine has tried to write it. An empty batch costs nothing.
    ///
    /// It also succeeds when the disk is full. The batch then waits in memory, so that counting and alerting go on.
    /// Check `is_durable` before you acknowledge anything to the broker.
    pub async fn commit(&mut self) -> Result<(), SourceError> {
        self.start_commit().await
    }

    /// Whether every batch whose commit has returned is on disk.
    pub fn is_durable(&self) -> bool {
        self.store.is_durable()
    }

    /// Like `commit`, but fails unless the batch is on disk. Use it before a step that a crash must not forget.
    pub async fn commit_durably(&mut self) -> Result<(), SourceError> {
        self.commit().await?;
        if self.is_durable() { Ok(()) } else { Err(SourceError::Unavailable("the ledger cannot be written".into())) }
    }

    /// Takes the batch now and commits it when polled, so that the caller can fill the next one meanwhile.
    /// Finish one commit before starting the next.
    pub fn start_commit(&mut self) -> impl Future<Output = Result<(), SourceError>> + Send + use<> {
        let source = self.source.clone();
        let store = self.store.clone();
        let batch = mem::take(&mut self.batch);
        async move { if batch.is_empty() { Ok(()) } else { store.commit(&source, batch).await } }
    }

    fn push(&mut self, fact: Fact) {
        self.batch.facts.push((Time::now(), fact));
    }
}

/// Whether a text has the form of dlqd's own replay ids: the letters that name a run, a hyphen and a position. Those are not
/// masked, because a user's pattern for digits would keep the outcome from finding its run.
fn is_replay_id(text: &str) -> bool {
    let Some((run, position)) = text.split_once('-') else { return false };
    let is_run = run.len() <= 12 && run.bytes().all(|byte| byte.is_ascii_lowercase());
    is_run && position.len() <= 7 && position.parse::<u32>().is_ok()
}
