//! Wakes the follower of a queue when its event stream has new entries.
//!
//! One `XREAD` asks about many streams, so a thousand idle queues cost one command for each poll.

use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use redis::{RedisResult, Value, cmd, pipe};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::model::Name;
use crate::sources::SourceError;
use crate::sources::bullmq::stream::StreamId;
use crate::sources::redis::{Connections, ReplyExt, explain};

/// When a poll takes many commands, each adds this to the time between polls. Less would cost Redis more.
const TIME_PER_COMMAND: Duration = Duration::from_micros(300);

#[derive(Default)]
pub struct StreamPoller {
    /// By the queue's base.
    waiting: Mutex<HashMap<Name, WaitingFollower>>,
}

struct WaitingFollower {
    /// The last event that it has read.
    after: StreamId,
    wake: oneshot::Sender<()>,
}

/// Which streams one `XREAD` may ask about.
#[derive(Clone, Copy, PartialEq)]
enum StreamGrouping {
    /// All on a single server, and those of one hash slot on a cluster.
    BySlot,
    /// Only one. This is for a proxy that spreads keys over shards, but does not say how.
    OnePerCommand,
}

/// The arguments of one `XREAD`.
#[derive(Default)]
struct StreamQuery {
    master: usize,
    keys: Vec<String>,
    ids: Vec<String>,
}

impl StreamPoller {
    /// Returns a receiver that completes when the queue has an event after `after`. Drop it to stop waiting.
    pub fn wait_for_events(&self, base: &Name, after: StreamId) -> oneshot::Receiver<()> {
        let (wake, woken) = oneshot::channel();
        self.waiting.lock().unwrap().insert(base.clone(), WaitingFollower { after, wake });
        woken
    }

    /// Polls every `interval`. It returns only with an error.
    pub async fn keep_polling(&self, redis: &Connections, interval: Duration) -> Result<(), SourceError> {
        let mut grouping = StreamGrouping::BySlot;
        loop {
            let queries = self.queries(redis, grouping);
            let next_poll = Instant::now() + interval.max(TIME_PER_COMMAND * queries.len() as u32);
            match self.poll(redis, queries).await {
                Ok(()) => sleep_until(next_poll).await,
                Err(error) if error.code() == Some("CROSSSLOT") && grouping == StreamGrouping::BySlot => {
                    tracing::info!("Redis is sharded behind one address; asking about each queue separately");
                    grouping = StreamGrouping::OnePerCommand;
                }
                Err(error) => return Err(explain(&error, "reading the queues' events")),
            }
        }
    }

    fn queries(&self, redis: &Connections, grouping: StreamGrouping) -> Vec<StreamQuery> {
        let mut waiting = self.waiting.lock().unwrap();
        waiting.retain(|_, follower| !follower.wake.is_closed());
        let mut queries: HashMap<_, StreamQuery> = HashMap::default();
        for (base, follower) in waiting.iter() {
            let slot = redis.slot(base);
            let own_group = (grouping == StreamGrouping::OnePerCommand).then_some(base);
            let query = queries.entry((slot, own_group)).or_default();
            query.master = redis.master_index(slot);
            query.keys.push(format!("{base}:events"));
            query.ids.push(follower.after.to_string());
        }
        queries.into_values().collect()
    }

    async fn poll(&self, redis: &Connections, queries: Vec<StreamQuery>) -> RedisResult<()> {
        let mut pipelines = vec![pipe(); redis.masters().len()];
        for query in queries {
            let mut read = cmd("XREAD");
            read.arg(("COUNT", 1, "STREAMS")).arg(query.keys).arg(query.ids);
            pipelines[query.master].add_command(read);
        }
        let reads: Vec<_> =
            redis.masters().iter().zip(&mut pipelines).map(|(master, reads)| master.run(reads)).collect();
        let replies = try_join_all(reads).await?;

        let mut waiting = self.waiting.lock().unwrap();
        for stream in replies.iter().flatten().flat_map(Value::items) {
            let base = stream.item(0).text().and_then(|key| key.strip_suffix(":events"));
            if let Some(follower) = base.and_then(|base| waiting.remove(base)) {
                _ = follower.wake.send(());
            }
        }
        Ok(())
    }
}
