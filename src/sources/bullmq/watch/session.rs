//! Watches one set of Redis masters: starts a follower for each queue, and runs the tasks that they share.
//!
//! The first error in any task ends the session. The next session starts from what this one committed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;

use super::context::{WatchContext, resume_panic};
use super::follower::{Follower, GoneQueue};
use super::saved::{FirstWalkDone, OpenReplay, QueueCursor, SavedWatch};
use super::throughput::ROUTINE_REPORT_SECONDS;
use crate::model::{Name, Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::discover::Discovered;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::snapshot::check_permissions;
use crate::sources::bullmq::stream_cursor::StreamCursor;

/// How long the cursor of a queue that is gone is kept. Restored after that, its jobs may be counted again.
const KEEP_GONE_QUEUES_FOR: Span = Span::from_days(7);
/// How many poll intervals pass between two comparisons of the clocks. Fewer would notice a clock change sooner.
const CLOCK_INTERVAL: f64 = 10.0;

pub struct WatchSession {
    context: Arc<WatchContext>,
    followers: JoinSet<Result<Option<GoneQueue>, SourceError>>,
    /// The tasks that serve all queues. They end only with an error.
    services: JoinSet<Result<(), SourceError>>,
    /// The cursors of queues that are gone, by base.
    gone_queues: HashMap<Name, QueueCursor>,
    /// Counts the seconds. Followers do their routine work on these ticks, so that one commit holds all of it.
    seconds: watch::Sender<u64>,
    /// True when every queue has been looked for once, so that a queue that is found now must be new.
    knows_all_queues: bool,
    is_up: bool,
}

impl WatchSession {
    pub fn new(context: WatchContext) -> Self {
        Self {
            context: Arc::new(context),
            followers: JoinSet::new(),
            services: JoinSet::new(),
            gone_queues: HashMap::default(),
            seconds: watch::Sender::new(0),
            knows_all_queues: false,
            is_up: false,
        }
    }

    /// Watches until `stop` or an error. After `stop`, it commits what the followers have reported.
    pub async fn run(&mut self, stop: &CancellationToken) -> Result<(), SourceError> {
        let context = self.context.clone();
        let followers_ended = CancellationToken::new();
        let follow = async {
            stop.run_until_cancelled(self.supervise(stop)).await.transpose()?;
            while let Some(ended) = self.followers.join_next().await {
                resume_panic(ended)?;
            }
            followers_ended.cancel();
            Ok(())
        };
        tokio::try_join!(follow, context.output.keep_committing(&context.tasks, &followers_ended))?;
        Ok(())
    }

    /// Ends every task, and waits for the commits that have already started.
    pub async fn close(mut self) {
        self.services.shutdown().await;
        self.followers.shutdown().await;
        self.context.tasks.close();
        self.context.tasks.wait().await;
    }

    /// Starts the tasks, and reacts to queues that come and go. It returns only with an error.
    async fn supervise(&mut self, stop: &CancellationToken) -> Result<(), SourceError> {
        self.restore(stop).await?;
        let mut discoveries = self.start_services();
        let mut every_second = interval(Duration::from_secs(1));
        every_second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(discovered) = discoveries.recv() => self.on_discovered(discovered, stop).await?,
                Some(ended) = self.services.join_next() => resume_panic(ended)?,
                Some(ended) = self.followers.join_next() => {
                    if let Some(gone) = resume_panic(ended)? {
                        self.on_queue_gone(gone);
                    }
                }
                _ = every_second.tick() => self.on_second(),
            }
        }
    }

    /// Starts a follower for each queue that an earlier session followed.
    async fn restore(&mut self, stop: &CancellationToken) -> Result<(), SourceError> {
        let context = self.context.clone();
        let mut saved = SavedWatch::parse(&context.feed.saved().await?)?;
        self.knows_all_queues = saved.first_walk == Some(FirstWalkDone { selection_hash: context.selection_hash() });
        for (base, cursor) in saved.queues {
            if let Some(gone_at) = cursor.gone_at {
                if Time::now() - gone_at > KEEP_GONE_QUEUES_FOR {
                    context.output.write(|output| output.feed.forget(QueueCursor::key(&base)));
                } else {
                    self.gone_queues.insert(base, cursor);
                }
                continue;
            }
            context.discovery.set_holds_envelopes(&base, cursor.has_shown_envelopes);
            let queue = context.discovery.queue(&base);
            let mut follower = Follower::new(context.clone(), queue.clone(), cursor);
            follower.restore_replays(saved.replays.remove(&base).unwrap_or_default());
            if context.discovery.is_selected(&queue) {
                context.discovery.mark_reported(&queue);
                self.start_follower(&queue, follower, stop).await?;
            } else {
                self.on_queue_gone(follower.report_gone());
            }
        }
        // The replays that are left belong to no queue.
        for (base, replays) in saved.replays {
            for job in replays.into_keys() {
                context.output.write(|output| output.feed.forget(OpenReplay::key(&base, job)));
            }
        }
        Ok(())
    }

    fn start_services(&mut self) -> mpsc::UnboundedReceiver<Discovered> {
        let (reports, discoveries) = mpsc::unbounded_channel();
        let context = self.context.clone();
        self.services.spawn(async move { context.discovery.keep_looking(reports).await });

        let context = self.context.clone();
        let poll_interval = context.config.bullmq.polls(1.0);
        self.services.spawn(async move { context.poller.keep_polling(&context.redis, poll_interval).await });

        let context = self.context.clone();
        self.services.spawn(async move {
            loop {
                sleep(context.config.bullmq.polls(CLOCK_INTERVAL)).await;
                context.redis.compare_clocks().await?;
            }
        });
        discoveries
    }

    async fn on_discovered(&mut self, discovered: Discovered, stop: &CancellationToken) -> Result<(), SourceError> {
        match discovered {
            Discovered::Queues(queues) => {
                for queue in queues {
                    let cursor = match self.gone_queues.remove(&queue.base) {
                        Some(cursor) => cursor,
                        None => self.first_cursor(&queue),
                    };
                    let follower = Follower::new(self.context.clone(), queue.clone(), cursor);
                    self.start_follower(&queue, follower, stop).await?;
                }
            }
            Discovered::FirstWalkDone => {
                self.knows_all_queues = true;
                self.context.death_log.set_all_queues_known();
                self.report_up();
                let done = FirstWalkDone { selection_hash: self.context.selection_hash() };
                self.context.output.write(|output| {
                    output.feed.save_cursor(FirstWalkDone::KEY, &done);
                    output.is_urgent = true;
                });
            }
        }
        Ok(())
    }

    /// The cursor for a queue that dlqd has never seen.
    /// Every event since dlqd first watched the source counts as inflow, however late the queue is found.
    fn first_cursor(&self, queue: &BullQueue) -> QueueCursor {
        let first_watched = self.context.feed.first_watched();
        let start = self.context.redis.master(queue).id_before(first_watched);
        QueueCursor {
            stream: if self.knows_all_queues {
                StreamCursor::before_creation(start)
            } else {
                StreamCursor::after(start)
            },
            backlog_end: Some(start),
            unobserved_until: first_watched - Span::from_millis(1),
            ..QueueCursor::default()
        }
    }

    async fn start_follower(
        &mut self,
        queue: &BullQueue,
        follower: Follower,
        stop: &CancellationToken,
    ) -> Result<(), SourceError> {
        // Without this check first, a missing permission would make the source flap between up and down.
        if !self.is_up {
            check_permissions(&self.context.redis, queue).await?;
            self.report_up();
        }
        self.followers.spawn(follower.run(self.seconds.subscribe(), stop.clone()));
        Ok(())
    }

    fn report_up(&mut self) {
        self.is_up = true;
        self.context.output.write(|output| output.feed.up());
    }

    fn on_queue_gone(&mut self, gone: GoneQueue) {
        self.context.discovery.forget(&gone.queue);
        self.gone_queues.insert(gone.queue.base, gone.cursor);
    }

    fn on_second(&mut self) {
        self.seconds.send_modify(|seconds| *seconds += 1);
        self.context.forget_old_ledger_reading();
        if self.seconds.borrow().is_multiple_of(ROUTINE_REPORT_SECONDS) {
            self.context.output.write(|output| output.is_urgent |= !output.cursors.is_empty());
        }
    }
}
