//! Carries silences and resolved marks over to new cause ids.
//!
//! An upgrade or a change of the `[causes]` rules can give a known error another id. A silence or a mark names the old
//! id, and would silently stop working. The ledger keeps a few masked samples of each cause, and a cause depends only on
//! masked text. So classifying the samples again shows which new ids stand for an old one.

use std::collections::BTreeSet;

use tracing::info;

use super::{CauseFilter, Engine, SampleView, TrailAction, TrailEntry};
use crate::alerts::{Matcher, Silence};
use crate::causes::Classifier;
use crate::ledger::{History, LedgerError};
use crate::measures::CauseView;
use crate::model::{CauseId, Fact, Failure, PUSH, Time};

/// How many samples of a silenced or resolved cause are read. More can find more of the causes that it was split into.
const MAX_SAMPLES: u32 = 50;

impl Engine {
    /// Copies each silence and resolved mark to the ids that its cause has now. The old ones stay as they are.
    pub(super) fn carry_over_to_new_causes(&mut self) -> Result<(), LedgerError> {
        // The rules were checked when the config was loaded.
        let Ok(mut classifier) = Classifier::new(&self.config.causes) else { return Ok(()) };
        let causes = self
            .causes(self.totals.queues(self.now), &CauseFilter { limit: Some(usize::MAX), ..CauseFilter::default() });
        self.carry_over_silences(&causes, &mut classifier)?;
        self.carry_over_resolved_marks(&causes, &mut classifier)
    }

    fn carry_over_silences(&mut self, causes: &[CauseView], classifier: &mut Classifier) -> Result<(), LedgerError> {
        let silences: Vec<Silence> = self.outbox.silences().filter(|it| it.until > self.now).cloned().collect();
        for old in silences {
            let Some(cause) = causes.iter().find(|it| old.matcher.cause.as_ref() == Some(&it.cause)) else { continue };
            for new_id in self.current_ids(cause, MAX_SAMPLES, classifier)? {
                let matcher = Matcher { cause: Some(new_id), ..old.matcher.clone() };
                if !self
                    .outbox
                    .silences()
                    .any(|it| it.matcher == matcher && it.limited_to == old.limited_to && it.until >= old.until)
                {
                    self.silence(
                        matcher,
                        old.limited_to.clone(),
                        old.until - self.now,
                        old.by.clone(),
                        old.reason.clone(),
                    );
                }
            }
        }
        Ok(())
    }

    fn carry_over_resolved_marks(
        &mut self,
        causes: &[CauseView],
        classifier: &mut Classifier,
    ) -> Result<(), LedgerError> {
        // A cause that was seen after its mark has returned, and is no longer resolved.
        let (resolved, open): (Vec<_>, Vec<_>) =
            causes.iter().partition(|cause| cause.resolved_at.is_some_and(|at| at >= cause.last_seen));
        let mut moves = Vec::new();
        for cause in resolved {
            let new_ids = self.current_ids(cause, MAX_SAMPLES, classifier)?;
            moves.extend(new_ids.into_iter().filter(|id| *id != cause.cause).map(|id| (cause, id)));
        }
        let Some(earliest_mark) = moves.iter().filter_map(|(cause, _)| cause.resolved_at).min() else { return Ok(()) };

        // A resolved cause may now share its id with one that still occurs. Its next death would not be a return.
        let mut still_occurring = BTreeSet::new();
        for cause in open.into_iter().filter(|cause| cause.last_seen > earliest_mark) {
            still_occurring.extend(self.current_ids(cause, 1, classifier)?);
        }
        for (old, new_id) in moves {
            if still_occurring.contains(&new_id) {
                continue;
            }
            info!("the resolved cause {} is now {new_id}, which is marked as resolved too", old.cause);
            let marks: Vec<TrailEntry> =
                self.ledger.read().history(History::Action, Some(&old.cause), Time::EPOCH, 1)?;
            if let Some(mark) = marks.into_iter().next() {
                let text = format!("Had marked the cause {} as resolved. Its id is now {new_id}.", old.cause);
                self.record_action(&mark.by, TrailAction::Resolve, &new_id, &text, mark.queues);
            }
            self.note(&PUSH.into(), Fact::CauseResolved { cause: new_id, queues: None });
        }
        Ok(())
    }

    /// Returns the ids that the latest `limit` samples of a cause get now.
    fn current_ids(
        &self,
        cause: &CauseView,
        limit: u32,
        classifier: &mut Classifier,
    ) -> Result<BTreeSet<CauseId>, LedgerError> {
        let samples: Vec<SampleView> = self.ledger.read().samples(&cause.cause, limit, |_| true)?;
        let current_id = |sample: &SampleView| {
            let class = cause.class.as_deref();
            let failure = Failure { class, message: Some(&sample.error), stack: sample.stack.as_deref() };
            classifier.classify(&failure).cause.id.clone()
        };
        Ok(samples.iter().map(current_id).collect())
    }
}
