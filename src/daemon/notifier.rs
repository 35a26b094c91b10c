//! Carries one receiver's notifications from the outbox. Each receiver has its own, so a slow one delays no other.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::alerts::{self, Failure, Notification, Pace, ReceiverConfig, ReceiverKind};
use crate::engine::{EngineHandle, Stopped};
use crate::model::{Name, Span, Time};

const HEARTBEAT_INTERVAL: Span = Span::from_mins(1);

pub struct Notifier {
    pub engine: EngineHandle,
    pub client: reqwest::Client,
    pub name: Name,
    pub receiver: ReceiverConfig,
}

impl Notifier {
    pub async fn run(self, stop: CancellationToken) {
        if self.receiver.kind == ReceiverKind::Heartbeat {
            stop.run_until_cancelled(self.beat()).await;
        } else {
            _ = self.deliver(&stop).await;
        }
    }

    /// After `stop` it goes on without pauses, until the outbox is empty or an attempt fails.
    async fn deliver(&self, stop: &CancellationToken) -> Result<(), Stopped> {
        let mut pace = Pace::new(self.receiver.kind);
        let mut added = self.engine.notifications.clone();
        let mut idle_since = None;
        let mut last_failure = None::<Failure>;
        let pause = async |duration: Duration| _ = stop.run_until_cancelled(sleep(duration)).await;
        loop {
            added.mark_unchanged();
            let name = self.name.clone();
            let batch = pace.batch();
            let notifications = self.engine.call(move |engine| engine.waiting_notifications(&name, batch)).await?;
            if notifications.is_empty() {
                idle_since.get_or_insert_with(Instant::now);
                match stop.run_until_cancelled(added.changed()).await {
                    Some(Ok(())) => continue,
                    _ => return Ok(()),
                }
            }
            if let Some(gather) =
                idle_since.take().map(|since| pace.after_idle(since.elapsed())).filter(|gather| !gather.is_zero())
            {
                pause(gather).await;
                continue;
            }
            let failure = match last_failure {
                Some(Failure::Gone) => Some(Failure::Gone),
                _ => alerts::send(&self.client, &self.receiver, &notifications, Time::now()).await.err(),
            };
            self.report(notifications.len(), failure.as_ref(), last_failure.as_ref());
            self.settle(notifications, failure.clone()).await?;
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

    /// Each beat passes through the engine, so one that is stuck falls silent.
    async fn beat(&self) -> Result<(), Stopped> {
        let mut last_failure = None;
        loop {
            let failure = alerts::send(&self.client, &self.receiver, &[], Time::now()).await.err();
            self.report(0, failure.as_ref(), last_failure.as_ref());
            self.settle(Vec::new(), failure.clone()).await?;
            last_failure = failure;
            sleep(self.receiver.every.unwrap_or(HEARTBEAT_INTERVAL).duration()).await;
        }
    }

    async fn settle(&self, notifications: Vec<Notification>, failure: Option<Failure>) -> Result<(), Stopped> {
        let name = self.name.clone();
        self.engine.call(move |engine| engine.record_delivery(&name, &notifications, failure.as_ref())).await
    }

    fn report(&self, count: usize, failure: Option<&Failure>, before: Option<&Failure>) {
        let name = &self.name;
        match (failure, before) {
            (None, None) | (Some(Failure::Retry { .. }), Some(Failure::Retry { .. })) => {}
            (None, Some(_)) => info!("the receiver {name} answers again"),
            (Some(failure @ Failure::Retry { .. }), _) => {
                warn!("cannot reach the receiver {name}, and will keep trying: {failure}")
            }
            (Some(failure), _) => {
                error!("{count} notifications will never reach the receiver {name}: it {failure}. Check its URL")
            }
        }
    }
}
