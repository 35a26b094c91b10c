//! Builds the state of a dead letter queue that the watcher and `scan` report: depth, age, expiry and advice.

use super::client::SqsClient;
use super::discovery::SqsDlq;
use crate::model::{Inflow, QueueState, Time};

/// What CloudWatch said about the age of a queue's oldest message.
#[derive(Clone, Default)]
pub enum CloudWatchAge {
    /// It was not asked, or it had no recent figure.
    #[default]
    NoFigure,
    OldestAt(Time),
    /// It could not be asked, for this reason.
    Failed(String),
}

impl CloudWatchAge {
    /// Asks CloudWatch. A failure is no error, because everything but the age works without it.
    pub async fn read(client: &SqsClient, queue: &str) -> Self {
        match client.oldest_arrival(queue).await {
            Ok(Some(at)) => Self::OldestAt(at),
            Ok(None) => Self::NoFigure,
            Err(error) => Self::Failed(error.to_string()),
        }
    }

    pub fn oldest_at(&self) -> Option<Time> {
        if let Self::OldestAt(at) = self { Some(*at) } else { None }
    }

    /// Why the age of the messages that dlqd did not see arrive is unknown.
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::OldestAt(_) => None,
            Self::NoFigure => Some("CloudWatch has no age for it yet, so its real age and expiry are unknown".into()),
            Self::Failed(reason) => Some(format!("its real age and expiry are unknown: {reason}")),
        }
    }
}

/// The state of a queue whose oldest message came at about `oldest_at`.
pub fn queue_state(dlq: &SqsDlq, oldest_at: Option<Time>) -> QueueState {
    let queue = &dlq.queue;
    // The retention of a standard message counts from its first send. That of a FIFO message starts again at the move.
    let retained_from = oldest_at.map(|at| if queue.is_fifo() { at } else { at - dlq.time_in_origin });
    QueueState {
        queue: queue.name.as_str().into(),
        depth: Some(queue.counts.total()),
        depth_estimated: true,
        oldest_at,
        oldest_estimated: oldest_at.is_some(),
        expires_at: retained_from.zip(queue.retention).map(|(from, retention)| from + retention),
        inflow: Inflow::LowerBound,
        sees: "depth and age only".into(),
        advice: dlq.origins_error.clone(),
        ..QueueState::default()
    }
}

/// The state of a queue whose attributes dlqd may not read. `reason` names the permission.
pub fn forbidden_state(queue: &str, reason: &str) -> QueueState {
    QueueState {
        queue: queue.into(),
        inflow: Inflow::LowerBound,
        sees: "nothing".into(),
        advice: Some(reason.to_owned()),
        ..QueueState::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Span;
    use crate::sources::sqs::queue::SqsQueue;

    #[test]
    fn only_a_standard_message_loses_the_time_that_it_spent_in_its_work_queue() {
        let moved_at = Time::from_millis(1_800_000_000_000);
        let time_left = |name: &str| {
            let queue = SqsQueue { name: name.into(), retention: Some(Span::from_hours(96)), ..SqsQueue::default() };
            let dlq = SqsDlq { queue, time_in_origin: Span::from_hours(6), ..SqsDlq::default() };
            queue_state(&dlq, Some(moved_at)).expires_at.unwrap() - moved_at
        };
        assert_eq!([time_left("a-dlq"), time_left("a-dlq.fifo")], [90, 96].map(Span::from_hours));
    }
}
