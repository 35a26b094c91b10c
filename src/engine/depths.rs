//! Takes in what sources report about the contents of their queues.
//!
//! The views show each report at once. The journal, and so the detector, gets fewer of them as `Fact::Depth`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tracing::info;

use super::Engine;
use super::ingest::Pushed;
use crate::model::{Fact, Name, QueueState, Span, Time};

/// The least time between two `Fact::Depth` of one queue.
/// A shorter time makes alerts on depth and age a little faster, and makes the journal grow faster.
const JOURNAL_INTERVAL: Span = Span::from_secs(5);

/// For each source and queue, what the journal has been told.
#[derive(Default)]
pub(super) struct DepthLog(HashMap<(Name, Name), DepthEntry>);

#[derive(Default)]
struct DepthEntry {
    journalled: DepthReport,
    journalled_at: Time,
    /// A newer report that differs from `journalled`.
    waiting: Option<DepthReport>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct DepthReport {
    depth: Option<u64>,
    oldest_at: Option<Time>,
    expires_at: Option<Time>,
}

impl DepthLog {
    pub fn forget_queue(&mut self, source: &Name, queue: &Name) {
        self.0.remove(&(source.clone(), queue.clone()));
    }

    pub fn forget_source(&mut self, source: &Name) {
        self.0.retain(|(its_source, _), _| its_source != source);
    }
}

impl Engine {
    pub(super) fn set_queue_state(&mut self, source: &Name, state: QueueState) {
        let report = DepthReport { depth: state.depth, oldest_at: state.oldest_at, expires_at: state.expires_at };
        let entry = self.depths.0.entry((source.clone(), state.queue.clone())).or_default();
        entry.waiting = (report != entry.journalled).then_some(report);

        let queue = self.totals.queue(source, &state.queue);
        if queue.queue != state.queue {
            // The registry is full. The queue `other` stands for many queues, so this is not its state.
            return;
        }
        let is_news = |before: &QueueState| before.sees != state.sees || before.advice != state.advice;
        if queue.state.as_ref().is_none_or(is_news) {
            let advice = state.advice.as_ref().map(|advice| format!("; {advice}")).unwrap_or_default();
            info!("{:?} on {source}: sees {}{advice}", state.queue, state.sees);
        }
        queue.set_state(state);
    }

    /// Records each waiting report whose queue has had none recorded for long enough.
    pub(super) fn journal_depths(&mut self) {
        let mut facts_by_source: BTreeMap<Name, Vec<Pushed>> = BTreeMap::new();
        for ((source, queue), entry) in &mut self.depths.0 {
            let clock_was_set_back = entry.journalled_at > self.now;
            let is_due = self.now - entry.journalled_at >= JOURNAL_INTERVAL || clock_was_set_back;
            if is_due && let Some(report) = entry.waiting.take() {
                entry.journalled = report;
                entry.journalled_at = self.now;
                let DepthReport { depth, oldest_at, expires_at } = report;
                let fact = Fact::Depth { queue: queue.clone(), depth, oldest_at, expires_at };
                facts_by_source.entry(source.clone()).or_default().push(Pushed { at: None, fact });
            }
        }
        for (source, facts) in facts_by_source {
            self.record(&source, facts, None);
        }
    }
}
