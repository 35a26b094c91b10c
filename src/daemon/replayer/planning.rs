//! Makes the plan of a replay: reads each of its queues on the broker, and stores the chosen dead letters.

use super::ReplayDriver;
use crate::engine::LettersError;
use crate::letters::LetterView;
use crate::replay::{PlannedItems, Planner, RunQueue, RunView};
use crate::sources::SourceError;

impl ReplayDriver {
    /// Reads the queues and stores the plan. After a crash halfway, the plan is made again from the start.
    pub(super) async fn plan(&self, view: &RunView) -> Result<(), SourceError> {
        let selection = &view.request.selection;
        let queues = view.named_queues();
        let filter = self.engine.plan_filter(selection, &queues).await.map_err(as_source_error)?;
        let rows = self.engine.picked_rows(selection, &queues).await.map_err(as_source_error)?.unwrap_or_default();
        let mut planner = Planner::new(view.request.clone(), &self.engine.config().replay).with_filter(filter);
        let mut stored = 0;
        for queue in &view.queues {
            let items = match self.survey(view, queue, &rows, &mut planner).await {
                Ok(items) => items,
                Err(error) if view.queues.len() == 1 || matches!(error, SourceError::Stopping) => return Err(error),
                // One broker that is down or refuses must not keep the other queues from being replayed.
                Err(error) => {
                    planner.leave_out(queue, error.to_string());
                    continue;
                }
            };
            for chunk in items.into_chunks() {
                let id = self.id.clone();
                let first = stored;
                stored += chunk.len() as u64;
                self.call_durably(move |engine| engine.store_replay_items(&id, first, &chunk)).await?;
            }
        }
        let (plan, queues) = planner.finish();
        self.edit(move |run, now| run.on_planned(plan, queues, now)).await
    }

    /// Shows one queue to the planner, and returns the dead letters that it took.
    /// `rows` are those that the selection picks, in all queues.
    async fn survey(
        &self,
        view: &RunView,
        queue: &RunQueue,
        rows: &[LetterView],
        planner: &mut Planner,
    ) -> Result<PlannedItems, SourceError> {
        let open = self.open_source(&queue.source)?;
        let _lock = self.lock_queue(&queue.source, &queue.queue).await;
        let mut replayer = open.source.replayer(&queue.queue, view.request.target.as_deref(), open.feed.fork()).await?;
        let mut selector = planner.begin_queue(queue, open.intake.clone());
        selector
            .expect(&Vec::from_iter(rows.iter().filter(|row| row.source == queue.source && row.queue == queue.queue)));
        let survey = self.stop.run_until_cancelled(replayer.survey(&mut selector)).await;
        replayer.close().await;
        Ok(selector.end_queue(survey.ok_or(SourceError::Stopping)??))
    }
}

fn as_source_error(error: LettersError) -> SourceError {
    match error {
        LettersError::Stopped(stopped) => stopped.into(),
        error => SourceError::Refused(error.to_string()),
    }
}
