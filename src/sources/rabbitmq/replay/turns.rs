//! Lets a replay share a classic dead letter queue (DLQ) with a watcher that reads it under the `peek` setting.
//!
//! The two take turns, and the replayer tells the watcher what it has done. The watcher's reads also set the
//! `redelivered` flag of new messages. So its record must tell a run which messages came after the plan.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::RabbitReplayer;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::rabbitmq::peeked::{PeekedMessages, ReplayNews};
use crate::sources::rabbitmq::topology::QueueType;

/// How long a run waits for the watcher to count the planned messages. It is three polls at the default setting.
const WATCHER_WAIT: Duration = Duration::from_secs(30);
const WATCHER_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The right to read the DLQ. It is `None` where the watcher never reads it.
pub type ReadingTurn = Option<OwnedMutexGuard<ReplayNews>>;

/// When the last plan read the DLQ.
#[derive(Serialize, Deserialize)]
struct PlannedAt(Time);

json_cursor!(PlannedAt);

fn planned_key(label: &str) -> String {
    format!("planned/{label}")
}

impl RabbitReplayer {
    /// Waits until the watcher is not reading the DLQ. It will not begin until the turn is dropped.
    pub(super) async fn take_turn(&mut self) -> ReadingTurn {
        let dlq = self.scope.dlq();
        if self.source.settings.config().peek == 0 || dlq.kind != QueueType::Classic {
            return None;
        }
        let mut news = self.source.turns.take(&dlq.label).await;
        news.is_active = true;
        Some(news)
    }

    /// Records, in the feed's next commit, that a plan has just read the whole DLQ.
    pub(super) fn note_plan(&mut self, news: &mut ReplayNews) {
        news.has_new_plan = true;
        self.feed.save_cursor(planned_key(&self.scope.dlq().label), &PlannedAt(Time::now()));
    }

    /// Takes a turn in which to remove messages. The watcher gets a turn after each plan first, because it could never
    /// count a message that was removed before it had read it.
    pub(super) async fn take_turn_to_remove(&mut self) -> Result<ReadingTurn, SourceError> {
        let started = Instant::now();
        let mut news = loop {
            let Some(news) = self.take_turn().await else { return Ok(None) };
            if !news.has_new_plan || started.elapsed() > WATCHER_WAIT {
                break news;
            }
            drop(news);
            tokio::time::sleep(WATCHER_CHECK_INTERVAL).await;
        };
        news.has_new_plan = false;

        let saved = self.feed.saved().await?;
        let label = &self.scope.dlq().label;
        let planned = load_cursor(&saved, &planned_key(label), &format!("the last plan for {label}"))?;
        let planned_at = planned.map_or(Time::EPOCH, |PlannedAt(time)| time);
        self.classic.add_newer(PeekedMessages::load(&saved, label)?.unread_at(planned_at));
        Ok(Some(news))
    }
}
