//! Everything that a caller can read. The engine's memory is read through a `View`, and the ledger through its rules.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use futures_util::Stream;
use serde::de::DeserializeOwned;

use super::visibility::Visibility;
use super::{Caller, View};
use crate::digest::Digest;
use crate::engine::{Chart, ChartQuery, DeployView, EndedSilence, Engine, SampleView, TrailAction, TrailEntry};
use crate::http::ApiError;
use crate::incidents::{IncidentReport, IncidentSummary};
use crate::ledger::{History, LedgerError, Reader};
use crate::letters::{Breakdown, BreakdownRequest, Filter, LetterDetail, LetterId, LetterPage, Selection};
use crate::model::{Alert, CauseId, Event, Fact, Name, PUSH, SourceStatus, Time};
use crate::throttle::Change;

/// Which rows of a history to read. The newest come first.
pub struct HistoryRange {
    /// What the rows are about. `ledger::History` says what that is for each kind.
    pub subject: Option<String>,
    pub period: RangeInclusive<Time>,
    pub limit: u32,
}

impl HistoryRange {
    pub fn latest(limit: u32) -> Self {
        Self { subject: None, period: Time::ALL, limit }
    }

    pub fn about(self, subject: Option<&str>) -> Self {
        Self { subject: subject.map(Into::into), ..self }
    }

    pub fn between(self, since: Option<Time>, until: Option<Time>) -> Self {
        Self { period: since.unwrap_or(Time::EPOCH)..=until.unwrap_or(Time::MAX), ..self }
    }
}

impl Caller {
    /// Runs `read` on the engine's thread.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View<'_>) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let caller = self.clone();
        Ok(self.engine.call(move |engine| read(&caller.view(engine))).await?)
    }

    pub async fn chart(&self, query: ChartQuery) -> Result<Chart, ApiError> {
        let plan = self.read(move |view| view.plan_chart(&query)).await?;
        Ok(self.engine.read(move |ledger| plan.read_counts(ledger)).await?)
    }

    /// The newest samples of a cause that pass `is_wanted`.
    pub async fn samples(
        &self,
        cause: CauseId,
        limit: u32,
        is_wanted: impl Fn(&SampleView) -> bool + Send + 'static,
    ) -> Result<Vec<SampleView>, ApiError> {
        let rights = self.rights.clone();
        let is_shown =
            move |sample: &SampleView| rights.read.has_queue(&sample.source, &sample.queue) && is_wanted(sample);
        Ok(self.engine.read(move |ledger| ledger.samples(&cause, limit, is_shown)).await?)
    }

    /// Each time that an alert fired, was updated or resolved.
    pub async fn alert_history(&self, range: HistoryRange) -> Result<Vec<Alert>, ApiError> {
        self.history(History::Alert, range, Visibility::alert).await
    }

    pub async fn deploys(&self, range: HistoryRange) -> Result<Vec<DeployView>, ApiError> {
        self.history(History::Deploy, range, Visibility::deploy_view).await
    }

    pub async fn throttle_history(&self, range: HistoryRange) -> Result<Vec<Change>, ApiError> {
        let select = |visible: &Visibility, change: Change| {
            visible.has_queue_or_origin(&change.lease.source, &change.lease.queue).then_some(change)
        };
        self.history(History::Throttle, range, select).await
    }

    /// The silences that someone ended before their time, among the latest `limit` of anyone's.
    pub async fn ended_silences(&self, limit: u32) -> Result<Vec<EndedSilence>, ApiError> {
        let read = move |ledger: &Reader| ledger.history(History::EndedSilence, None, Time::EPOCH, limit);
        let ended: Vec<EndedSilence> = self.engine.read(read).await?;
        self.read(move |view| {
            let visible = |ended: EndedSilence| Some(EndedSilence { silence: view.silence(ended.silence)?, ..ended });
            ended.into_iter().filter_map(visible).collect()
        })
        .await
    }

    /// The entries of the audit trail that pass `is_wanted`.
    pub async fn audit_trail(
        &self,
        range: HistoryRange,
        is_wanted: impl Fn(&TrailEntry) -> bool + Send + 'static,
    ) -> Result<Vec<TrailEntry>, ApiError> {
        let select = move |visible: &Visibility, entry: TrailEntry| {
            (visible.allowed().contains(&entry.queues) && is_wanted(&entry)).then_some(entry)
        };
        self.history(History::Action, range, select).await
    }

    /// The latest actions of one kind on one subject.
    pub async fn actions_on(
        &self,
        subject: &str,
        action: TrailAction,
        limit: u32,
    ) -> Result<Vec<TrailEntry>, ApiError> {
        self.audit_trail(HistoryRange::latest(limit).about(Some(subject)), move |entry| entry.action == action).await
    }

    /// The open incidents come first, the most severe first. The others follow, the latest first.
    pub async fn incidents(&self, limit: u32) -> Result<Vec<IncidentSummary>, ApiError> {
        let visible = self.visibility().await?;
        Ok(self.engine.incident_list(limit, move |incident| visible.incident(incident)).await?)
    }

    pub async fn incident_report(&self, id: Name) -> Result<IncidentReport, ApiError> {
        let (incident, visible) = self.read(move |view| (view.incident(&id), view.visible.clone())).await?;
        let mut report = self.engine.incident_report(incident?, visible.allowed()).await?;
        report.timeline.retain(|entry| visible.allowed().contains(&entry.queues));
        report.deploys.retain_mut(|near| match visible.deploy(near.deploy.clone()) {
            Some(deploy) => {
                near.deploy = deploy;
                true
            }
            None => false,
        });
        Ok(report)
    }

    /// The same selection with its personal data masked, so that it is safe to put into a link.
    pub async fn masked(&self, selection: &Selection) -> Result<Selection, ApiError> {
        Ok(self.letter_filter(selection).await?.selection)
    }

    /// Up to `limit` selected dead letters that dlqd saw before the row `before`, newest first.
    pub async fn letters(
        &self,
        selection: &Selection,
        before: Option<LetterId>,
        limit: usize,
    ) -> Result<LetterPage, ApiError> {
        Ok(self.engine.letters(self.letter_filter(selection).await?, before, limit).await?)
    }

    /// The names of the kept fields among the dead letters that `letters` would list.
    pub async fn kept_fields(
        &self,
        selection: &Selection,
        before: Option<LetterId>,
        limit: usize,
    ) -> Result<BTreeSet<String>, ApiError> {
        let filter = self.letter_filter(selection).await?;
        Ok(self.engine.read(move |ledger| ledger.kept_fields(&filter, before, limit)).await?)
    }

    /// Who was affected: the values of the kept fields among the selected dead letters.
    pub async fn breakdown(&self, selection: &Selection, request: BreakdownRequest) -> Result<Breakdown, ApiError> {
        Ok(self.engine.breakdown(self.letter_filter(selection).await?, request).await?)
    }

    /// One dead letter in full.
    pub async fn letter(&self, id: LetterId) -> Result<LetterDetail, ApiError> {
        let missing = || ApiError::not_found(format!("there is no dead letter {id}: retention may have deleted it"));
        self.engine.letter(id, &self.rights.read).await?.ok_or_else(missing)
    }

    /// The digest of the last day.
    pub async fn digest(&self) -> Result<Digest, ApiError> {
        let (draft, visible) = self.read(|view| (view.engine.draft_digest(), view.visible.clone())).await?;
        let draft = self.engine.complete_digest(draft).await?;
        let mut digest = draft.digest(|place| visible.has_queue(&place.source, &place.queue));
        digest.unobserved_sources.retain(|source| visible.has_source(source));
        Ok(digest)
    }

    /// Every stored event, oldest first, a page at a time.
    pub async fn export(&self) -> Result<impl Stream<Item = Result<Vec<Event>, LedgerError>> + use<>, ApiError> {
        let start =
            |view: &View<'_>| (view.engine.last_event_number(), view.engine.journal_names().clone(), view.now());
        let (last, names, now) = self.read(start).await?;
        let last = last?;
        let visible = self.visibility().await?;
        let engine = self.engine.clone();
        // The state is the journal row to continue after, or `None` at the end.
        Ok(futures_util::stream::try_unfold(Some(0), move |after: Option<i64>| {
            let engine = engine.clone();
            let names = names.clone();
            let visible = visible.clone();
            async move {
                let Some(mut after) = after else { return Ok(None) };
                let page = engine.read(move |ledger| {
                    let events = ledger.events(&mut after, last)?;
                    if events.is_empty() {
                        // A last event at the present time lets a backtest run the timers that have fallen due since.
                        let fact = Fact::SourceStatus { sight: SourceStatus::Starting, reason: None };
                        let source = PUSH.into();
                        return Ok(Some((vec![Event { fact, at: now, seen_at: now, source }], None)));
                    }
                    let select =
                        |event: Event| visible.event(Event { source: names.in_config(&event.source), ..event });
                    Ok(Some((events.into_iter().filter_map(select).collect(), Some(after))))
                });
                page.await
            }
        }))
    }

    pub(super) fn view<'a>(&self, engine: &'a Engine) -> View<'a> {
        View { engine, visible: Visibility::new(engine, &self.rights.read, &self.focus) }
    }

    async fn visibility(&self) -> Result<Visibility, ApiError> {
        self.read(|view| view.visible.clone()).await
    }

    async fn letter_filter(&self, selection: &Selection) -> Result<Filter, ApiError> {
        Ok(self.engine.letter_filter(selection, &self.rights.read).await?)
    }

    async fn history<T: DeserializeOwned + Send + 'static>(
        &self,
        kind: History,
        HistoryRange { subject, period, limit }: HistoryRange,
        select: impl Fn(&Visibility, T) -> Option<T> + Send + 'static,
    ) -> Result<Vec<T>, ApiError> {
        let visible = self.visibility().await?;
        let read = move |ledger: &Reader| {
            ledger.history_where(kind, subject.as_deref(), period, limit, |row| select(&visible, row))
        };
        Ok(self.engine.read(read).await?)
    }
}
