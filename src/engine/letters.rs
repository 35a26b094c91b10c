//! The queries on single dead letters, and what the engine adds to their rows.
//!
//! The engine's thread only turns a selection into a `Filter`. The rows are read on another thread, so that no search
//! holds up the counting.

use std::collections::BTreeMap;

use super::{Engine, EngineHandle, SampleView, Stopped};
use crate::ledger::LedgerError;
use crate::letters::{
    Breakdown, BreakdownRequest, Filter, IncidentPart, IncidentScope, LetterDetail, LetterGroup, LetterId, LetterPage,
    LetterStatus, LetterTarget, PayloadFields, RowUpdate, Selection, SelectionError, StatusChange, StatusCounts,
};
use crate::measures::{CauseView, Place};
use crate::model::{LetterKey, Name, OTHER, QueuePatterns, SourceStatus, Span, Time};

/// The most names of payload fields that are shown for one source.
const MAX_FIELD_NAMES: usize = 60;
/// How many samples are searched for the stack trace of a row that has none.
const MAX_STACK_SAMPLES: u32 = 5;

/// Why a query on dead letters failed.
#[derive(Debug, thiserror::Error)]
pub enum LettersError {
    #[error(transparent)]
    Selection(#[from] SelectionError),
    #[error("cannot read the ledger: {0}")]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

impl EngineHandle {
    /// Checks and masks a selection, and looks up its incident. The filter admits no queue outside `allowed`.
    pub async fn letter_filter(&self, selection: &Selection, allowed: &QueuePatterns) -> Result<Filter, LettersError> {
        selection.validate()?;
        let selection = selection.clone();
        let allowed = allowed.clone();
        self.call(move |engine| engine.filter_for_rows(&selection, allowed)).await?
    }

    /// Up to `limit` matching dead letters that dlqd saw before the row `before`, newest first.
    pub async fn letters(
        &self,
        filter: Filter,
        before: Option<LetterId>,
        limit: usize,
    ) -> Result<LetterPage, LedgerError> {
        self.read(move |ledger| ledger.letters(&filter, before, limit)).await
    }

    /// One dead letter in full. `None` if `allowed` has no such row, or retention has deleted it.
    pub async fn letter(&self, id: LetterId, allowed: &QueuePatterns) -> Result<Option<LetterDetail>, LettersError> {
        let sources = self.letter_filter(&Selection::default(), allowed).await?;
        let detail = self.read(move |ledger| {
            let Some(mut detail) = ledger.letter(id, &sources)? else { return Ok(None) };
            if detail.stack.is_none() {
                let letter = &detail.letter;
                let is_useful =
                    |it: &SampleView| it.source == letter.source && it.queue == letter.queue && it.stack.is_some();
                let samples = ledger.samples(&letter.cause, MAX_STACK_SAMPLES, is_useful)?;
                let own = samples.iter().find(|sample| sample.id == letter.job_id && sample.at == letter.died_at);
                detail.stack_is_example = own.is_none() && !samples.is_empty();
                detail.stack = own.or(samples.first()).and_then(|sample| sample.stack.clone());
            }
            Ok(Some(detail))
        });
        Ok(detail.await?)
    }

    /// Who was affected: the values of the kept fields among the matching dead letters.
    pub async fn breakdown(&self, filter: Filter, request: BreakdownRequest) -> Result<Breakdown, LettersError> {
        let (payload_fields, filter) = self.call(move |engine| (engine.payload_fields(&filter), filter)).await?;
        let breakdown = self.read(move |ledger| ledger.breakdown(&filter, request)).await?;
        Ok(Breakdown { payload_fields, ..breakdown })
    }
}

impl Engine {
    /// Masks a selection, and looks up its incident. The result has no `named_rows`, which only a plan needs.
    pub fn filter_for_rows(&self, selection: &Selection, allowed: QueuePatterns) -> Result<Filter, LettersError> {
        let mut filter = Filter::new(selection.masked(&self.queue_mask));
        filter.allowed = allowed;
        if let Some(id) = &selection.incident {
            let unknown = || SelectionError("there is no such incident: dlqd incidents lists them".into());
            filter.incident = Some(self.incident_scope(id)?.ok_or_else(unknown)?);
        }
        for source in self.sources.values() {
            if let Some(journal_name) = &source.journal_name {
                filter.renamed_sources.insert(journal_name.clone(), source.name.clone());
            }
            if source.status != SourceStatus::Up {
                filter.unobserved_sources.insert(source.name.clone());
            }
        }
        Ok(filter)
    }

    /// Notes that a run has replayed or dismissed the dead letter with this key.
    /// `sent_after` is a time of the engine from before the send. A death that dlqd saw since then is a new one.
    pub fn record_sent(
        &mut self,
        source: &Name,
        queue: &Name,
        key: Option<LetterKey>,
        status: LetterStatus,
        replay_id: String,
        sent_after: Time,
    ) {
        let Some(key) = key else { return };
        let update = RowUpdate::Sent { status, replay_id, sent_after };
        let change = StatusChange::One { target: LetterTarget::Key(key), update, at: sent_after };
        self.ledger.writes.status_change(&self.journal_names.in_journal(source), queue, change);
    }

    /// Fills in how many of a cause's dead letters are still dead. They stay unknown if the ledger cannot be read.
    pub(super) fn count_still_dead(&self, cause: &mut CauseView) {
        let mut places: BTreeMap<(&Name, &Name), Vec<&Place>> = BTreeMap::new();
        for place in &cause.places {
            places.entry((&place.source, &place.queue)).or_default().push(place);
        }
        let mut counts = StatusCounts::default();
        _ = self.ledger.read().groups_of_cause(&cause.cause, |found| {
            let source = self.journal_names.in_config(&found.group.source);
            let has_job_type = |place: &&Place| place.job_type == found.group.job_type || place.job_type == OTHER;
            if !places.get(&(&source, &found.group.queue)).is_some_and(|places| places.iter().any(has_job_type)) {
                return;
            }
            let is_observed = self.sources.get(&source).is_some_and(|source| source.status == SourceStatus::Up);
            for (status, count) in found.counts().filter(|(status, _)| is_observed || !status.is_open()) {
                counts.add(status, count);
            }
        });
        // The rest includes the deaths that have no row, or none any more.
        let known = counts.total() - counts.unknown;
        cause.still_dead = counts.dead;
        cause.status_unknown = (cause.dead_letters + cause.backlog).saturating_sub(known);
    }

    /// What an incident covers, or `None` if there is no such incident.
    fn incident_scope(&self, id: &str) -> Result<Option<IncidentScope>, LedgerError> {
        let Some(incident) = self.incident(id)? else { return Ok(None) };
        let (since, last) = incident.period();
        let parts = incident.places.iter().map(|place| IncidentPart {
            source: place.source.clone(),
            queue: Some(place.queue.clone()),
            job_type: place.job_type.clone(),
            cause: place.cause.clone(),
        });
        Ok(Some(IncidentScope { parts: parts.collect(), since, until: last.map(|last| last + Span::from_millis(1)) }))
    }

    /// The names of the payload fields in the selected job types, for each source that keeps no field.
    fn payload_fields(&self, filter: &Filter) -> Vec<PayloadFields> {
        let mut names_by_source: BTreeMap<&Name, Vec<String>> = BTreeMap::new();
        for totals in self.totals.queues(self.now) {
            let keeps_nothing = self.config.sources.get(&totals.source).is_some_and(|source| source.keep.is_empty());
            if !keeps_nothing || !filter.admits_queue(&totals.source, &totals.queue) {
                continue;
            }
            for job in totals.job_types.values() {
                let group_of = |cause| LetterGroup {
                    source: totals.source.clone(),
                    queue: totals.queue.clone(),
                    job_type: job.job_type.clone(),
                    cause,
                };
                if job.causes.values().any(|series| filter.admits_group(&group_of(series.cause.clone()))) {
                    let names = names_by_source.entry(&totals.source).or_default();
                    for name in &job.payload_fields {
                        if names.len() < MAX_FIELD_NAMES && !names.contains(name) {
                            names.push(name.clone());
                        }
                    }
                }
            }
        }
        names_by_source.into_iter().filter_map(|(source, names)| PayloadFields::new(source.clone(), names)).collect()
    }
}
