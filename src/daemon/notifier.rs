//! Delivers the notifications in the outbox to one receiver.
//!
//! Each receiver has a task of its own, so that a slow receiver delays no other.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::alerts::{self, DeliveryFailure, Notification, Pace, ReceiverConfig, ReceiverKind, Remaining};
use crate::engine::{EngineHandle, Stopped};
use crate::model::{Name, Span, Time};

/// The default time between heartbeats. A shorter one reveals a dead dlqd sooner, but some services charge by the call.
const HEARTBEAT_INTERVAL: Span = Span::from_mins(1);

/// For how long a count of an incident's dead letters is reused. Many alerts of one incident resolve together, and
/// counting for each would delay the notifications behind them. A longer time gives older figures.
const COUNT_REUSED_FOR: Duration = Duration::from_secs(2);

/// The latest counts of what is left of incidents, by their ids.
type RecentCounts = BTreeMap<Name, RecentCount>;

struct RecentCount {
    at: Instant,
    remaining: Option<Remaining>,
}

/// The task that sends to one receiver.
pub struct Notifier {
    pub engine: EngineHandle,
    pub client: reqwest::Client,
    pub name: Name,
    pub receiver: ReceiverConfig,
    /// Cancelled when a reload has changed the receiver. The task then makes no further call, and leaves the waiting
    /// notifications to the task that has the new settings.
    pub replaced: CancellationToken,
}

impl Notifier {
    pub async fn run(self, stop: CancellationToken) {
        if self.receiver.kind == ReceiverKind::Heartbeat {
            stop.run_until_cancelled(self.send_heartbeats()).await;
        } else {
            _ = self.deliver(&stop).await;
        }
    }

    /// Sends notifications as they arrive. After `stop` it sends the rest without pauses, until one attempt fails.
    async fn deliver(&self, stop: &CancellationToken) -> Result<(), Stopped> {
        let mut pace = Pace::new(self.receiver.kind);
        let mut added = self.engine.notifications.clone();
        let mut config = self.engine.config.clone();
        let mut idle_since = None;
        let mut recent_counts = RecentCounts::new();
        let mut last_failure = None::<DeliveryFailure>;
        let pause = async |duration: Duration| _ = stop.run_until_cancelled(sleep(duration)).await;
        loop {
            added.mark_unchanged();
            let name = self.name.clone();
            let batch = pace.batch();
            let mut notifications = self.engine.call(move |engine| engine.waiting_notifications(&name, batch)).await?;
            if notifications.is_empty() {
                idle_since.get_or_insert_with(Instant::now);
                match stop.run_until_cancelled(added.changed()).await {
                    Some(Ok(())) => continue,
                    _ => return Ok(()),
                }
            }
            // After a quiet time, some receivers wait briefly, so that related alerts go out together.
            let gather_for = idle_since.take().map_or(Duration::ZERO, |since| pace.after_idle(since.elapsed()));
            if !gather_for.is_zero() {
                pause(gather_for).await;
                continue;
            }
            self.add_remaining(&mut notifications, &mut recent_counts).await?;
            if self.replaced.is_cancelled() {
                return Ok(());
            }
            let was_reloaded = config.borrow_and_update().has_changed();
            let failure = match last_failure {
                // The receiver has said that it is gone for good, so it is not called again until a reload.
                Some(DeliveryFailure::Gone) if !was_reloaded => Some(DeliveryFailure::Gone),
                _ => alerts::send(&self.client, &self.receiver, &notifications, Time::now()).await.err(),
            };
            self.log(notifications.len(), failure.as_ref(), last_failure.as_ref());
            self.record(notifications, failure.clone()).await?;
            if failure.is_some() && stop.is_cancelled() {
                return Ok(());
            }
            match pace.after_attempt(failure.as_ref()) {
                Duration::ZERO => {}
                duration => pause(duration).await,
            }
            last_failure = failure;
        }
    }

    /// Adds to each resolution what is left of its incident now.
    async fn add_remaining(
        &self,
        notifications: &mut [Notification],
        recent: &mut RecentCounts,
    ) -> Result<(), Stopped> {
        // A count from while the incident was open may say so wrongly by now.
        let is_final = |count: &RecentCount| count.remaining.as_ref().is_none_or(|it| !it.incident_is_open);
        recent.retain(|_, count| count.at.elapsed() < COUNT_REUSED_FOR && is_final(count));
        for (incident, field) in notifications.iter_mut().filter_map(|it| it.message.resolution_mut()) {
            if !recent.contains_key(incident) {
                let remaining = self.engine.remaining_of(incident).await?;
                recent.insert(incident.clone(), RecentCount { at: Instant::now(), remaining });
            }
            *field = recent[incident].remaining.clone();
        }
        Ok(())
    }

    /// Sends heartbeats for ever. Each is recorded by the engine, so the heartbeats stop if the engine is stuck.
    async fn send_heartbeats(&self) -> Result<(), Stopped> {
        let mut last_failure = None;
        loop {
            let failure = alerts::send(&self.client, &self.receiver, &[], Time::now()).await.err();
            self.log(0, failure.as_ref(), last_failure.as_ref());
            self.record(Vec::new(), failure.clone()).await?;
            last_failure = failure;
            sleep(self.receiver.every.unwrap_or(HEARTBEAT_INTERVAL).duration()).await;
        }
    }

    async fn record(&self, notifications: Vec<Notification>, failure: Option<DeliveryFailure>) -> Result<(), Stopped> {
        let name = self.name.clone();
        self.engine.call(move |engine| engine.record_delivery(&name, &notifications, failure.as_ref())).await
    }

    /// Logs each lost notification, and each time that the receiver stops or starts answering.
    fn log(&self, count: usize, failure: Option<&DeliveryFailure>, before: Option<&DeliveryFailure>) {
        let name = &self.name;
        match (failure, before) {
            (None, None) | (Some(DeliveryFailure::Retry { .. }), Some(DeliveryFailure::Retry { .. })) => {}
            (None, Some(_)) => info!("the receiver {name} answers again"),
            (Some(failure @ DeliveryFailure::Retry { .. }), _) => {
                warn!("cannot reach the receiver {name}, and will keep trying: {failure}")
            }
            (Some(failure), _) => {
                error!("{count} notifications will never reach the receiver {name}: it {failure}. Check its URL")
            }
        }
    }
}
