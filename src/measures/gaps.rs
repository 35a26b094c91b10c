//! The times at which dlqd could not observe a source. Charts mark them, so that they do not look like quiet times.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Name, SourceStatus, Time};

/// The most ended gaps that are kept for a source. They are stored as one record, which is rewritten at each change.
/// Past this number the two closest gaps are joined, which marks too much time as unobserved but never too little.
const MAX_GAPS: usize = 200;

/// A period in which dlqd could not observe a source. Counts for that period may be too low.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gap {
    pub source: Name,
    pub from: Time,
    /// The present, if the gap has not ended.
    pub to: Time,
    pub reason: GapReason,
}

/// Why dlqd could not observe a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    /// dlqd could not reach the broker.
    SourceDown,
    /// dlqd was stopped, or the source was not in its config.
    NotRunning,
    /// dlqd had never connected to the source. Only the backlog that it found later tells of this time.
    NotWatchedYet,
}

/// The gaps of one source. The ledger stores it.
#[derive(Default, Serialize, Deserialize)]
pub struct GapLog {
    /// Oldest first.
    ended: Vec<Period>,
    /// The gap that has not ended. Its `to` has no meaning.
    open: Option<Period>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Period {
    from: Time,
    to: Time,
    reason: GapReason,
}

impl GapLog {
    /// The log of a source that dlqd has never connected to.
    pub fn never_watched() -> Self {
        let all_time = Period { from: Time::EPOCH, to: Time::MAX, reason: GapReason::NotWatchedYet };
        Self { ended: Vec::new(), open: Some(all_time) }
    }

    /// Why the source is unobserved now, or `None` if it is observed.
    pub fn current_reason(&self) -> Option<GapReason> {
        self.open.map(|gap| gap.reason)
    }

    /// Ends or begins a gap, according to the source's new status.
    pub fn on_status(&mut self, status: SourceStatus, now: Time) {
        let reason = match status {
            SourceStatus::Up => None,
            SourceStatus::Down => Some(GapReason::SourceDown),
            _ if self.current_reason() == Some(GapReason::NotWatchedYet) => return,
            SourceStatus::Starting | SourceStatus::Removed => Some(GapReason::NotRunning),
        };
        if reason == self.current_reason() {
            return;
        }
        if let Some(gap) = self.open
            && gap.from < now
        {
            self.ended.push(Period { to: now, ..gap });
        }
        self.open = reason.map(|reason| Period { from: now, to: Time::MAX, reason });
        if self.ended.len() > MAX_GAPS {
            self.join_closest_gaps();
        }
    }

    /// The parts of the gaps that lie between `from` and `now`, oldest first.
    pub fn since(&self, source: &Name, from: Time, now: Time) -> Vec<Gap> {
        let clip = |gap: &Period| Gap {
            source: source.clone(),
            from: gap.from.max(from),
            to: gap.to.min(now),
            reason: gap.reason,
        };
        self.ended.iter().chain(&self.open).map(clip).filter(|gap| gap.from < gap.to).collect()
    }

    fn join_closest_gaps(&mut self) {
        let distance = |later: &usize| self.ended[*later].from - self.ended[*later - 1].to;
        if let Some(later) = (1..self.ended.len()).min_by_key(distance) {
            let removed = self.ended.remove(later);
            self.ended[later - 1].to = removed.to;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Span;

    #[test]
    fn a_flapping_source_keeps_few_gaps_that_cover_every_outage() {
        let minute = |number| Time::EPOCH + Span::from_mins(number);
        let mut log = GapLog::default();
        for outage in 0..1000 {
            log.on_status(SourceStatus::Down, minute(outage * 3));
            log.on_status(SourceStatus::Up, minute(outage * 3 + 1));
        }
        let gaps = log.since(&"main".into(), Time::EPOCH, minute(3000));
        assert_eq!(gaps.len(), MAX_GAPS);
        for outage in 0..1000 {
            assert!(gaps.iter().any(|gap| gap.from <= minute(outage * 3) && minute(outage * 3 + 1) <= gap.to));
        }
    }
}
