//! One open connection to each Redis master, and the ways to send commands over them.
//!
//! A connection carries many requests at once, so callers save round trips by sending their requests concurrently.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::aio::MultiplexedConnection;
use redis::cluster_routing::Slot;
use redis::{Cmd, Pipeline, RedisResult, Value, cmd, pipe};
use tokio::time::Instant;

use super::errors::explain;
use super::reply::ReplyExt;
use super::server::{RedisServer, Topology};
use crate::model::Time;
use crate::sources::SourceError;

/// Batches grow by their usual size for each this much of a round trip. A usual batch holds Redis for about 1 ms.
const ROUND_TRIP_PER_BATCH: Duration = Duration::from_millis(10);
/// Larger batches would save more round trips, but would hold up Redis's other clients for too long.
const MAX_BATCH_SCALE: u128 = 5;

/// Connections to every master. A clone shares them.
#[derive(Clone)]
pub struct Connections {
    masters: Arc<[Master]>,
    /// The index in `masters` for each hash slot. It is empty outside a cluster.
    slots: Arc<HashMap<Slot, u16>>,
}

/// The connection to one master.
pub struct Master {
    connection: MultiplexedConnection,
    timing: Arc<MasterTiming>,
}

/// What `compare_clocks` has measured.
struct MasterTiming {
    /// The milliseconds to add to the master's clock to get dlqd's.
    clock_offset: AtomicI64,
    /// The shortest round trip so far, in milliseconds. It is `u64::MAX` before the first.
    round_trip: AtomicU64,
}

impl Connections {
    /// Finds the current masters and connects to them.
    pub async fn open(server: &RedisServer) -> Result<Self, SourceError> {
        Self::to(server, &server.topology().await?).await
    }

    pub async fn to(server: &RedisServer, topology: &Topology) -> Result<Self, SourceError> {
        let (nodes, shards) = match topology {
            Topology::Single(node) | Topology::SentinelMaster(node) => (BTreeSet::from([node]), &[][..]),
            Topology::Cluster(shards) => (shards.iter().map(|shard| &shard.master).collect(), &shards[..]),
        };
        let mut slots = HashMap::default();
        for shard in shards {
            let index = nodes.iter().position(|node| **node == shard.master).unwrap_or_default() as u16;
            slots.extend(shard.slots.clone().filter_map(Slot::new).map(|slot| (slot, index)));
        }
        let connecting: Vec<_> = nodes.iter().map(|node| server.connect(node)).collect();
        let mut masters = Vec::new();
        for connection in try_join_all(connecting).await? {
            let timing = MasterTiming { clock_offset: AtomicI64::new(0), round_trip: AtomicU64::new(u64::MAX) };
            masters.push(Master { connection, timing: Arc::new(timing) });
        }
        Ok(Self { masters: masters.into(), slots: Arc::new(slots) })
    }

    /// Opens a second connection to each master. Both sets share their measurements of the masters' clocks.
    pub async fn open_second(&self, server: &RedisServer, topology: &Topology) -> Result<Self, SourceError> {
        let second = Self::to(server, topology).await?;
        let pairs = second.masters.iter().zip(self.masters());
        let masters = pairs.map(|(new, old)| Master { connection: new.connection.clone(), timing: old.timing.clone() });
        Ok(Self { masters: masters.collect(), slots: self.slots.clone() })
    }

    pub fn masters(&self) -> &[Master] {
        &self.masters
    }

    /// The hash slot of a key. Returns `None` outside a cluster.
    pub fn slot(&self, key: &str) -> Option<Slot> {
        if self.slots.is_empty() { None } else { Some(Slot::for_key(key)) }
    }

    pub fn master_index(&self, slot: Option<Slot>) -> usize {
        slot.and_then(|slot| self.slots.get(&slot)).map_or(0, |&index| index.into())
    }

    /// The master that holds a key.
    pub fn master_of(&self, key: &str) -> &Master {
        &self.masters[self.master_index(self.slot(key))]
    }

    /// Measures each master's clock against dlqd's, and the round trip to it.
    pub async fn compare_clocks(&self) -> Result<(), SourceError> {
        let comparisons: Vec<_> = self.masters.iter().map(Master::compare_clock).collect();
        try_join_all(comparisons).await.map_err(|error| explain(&error, "reading Redis's clock"))?;
        Ok(())
    }
}

impl Master {
    /// Sends commands in one round trip, and returns a reply for each.
    ///
    /// A key that is missing or has the wrong type gives `Nil`. Any program can write such a key, and it is no reason
    /// to stop watching.
    pub async fn run(&self, commands: &mut Pipeline) -> RedisResult<Vec<Value>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let mut connection = self.connection.clone();
        let mut replies = commands.ignore_errors().query_async::<Value>(&mut connection).await?.into_items();
        for reply in &mut replies {
            if let Value::ServerError(error) = reply {
                if error.code() != "WRONGTYPE" && error.details() != Some("no such key") {
                    return Err(error.clone().into());
                }
                *reply = Value::Nil;
            }
        }
        replies.resize(commands.len(), Value::Nil);
        Ok(replies)
    }

    pub async fn call(&self, command: Cmd) -> RedisResult<Value> {
        Ok(self.run(pipe().add_command(command)).await?.pop().unwrap_or_default())
    }

    /// How many times its usual size a batch may be. It is 1 on a fast link, and more where round trips are slow.
    pub fn batch_scale(&self) -> usize {
        (self.round_trip().as_millis() / ROUND_TRIP_PER_BATCH.as_millis()).clamp(1, MAX_BATCH_SCALE) as usize
    }

    /// The shortest round trip that `compare_clocks` has measured, or zero before its first.
    pub fn round_trip(&self) -> Duration {
        match self.timing.round_trip.load(Ordering::Relaxed) {
            u64::MAX => Duration::ZERO,
            millis => Duration::from_millis(millis),
        }
    }

    /// The milliseconds to add to the master's clock to get dlqd's.
    pub fn clock_offset(&self) -> i64 {
        self.timing.clock_offset.load(Ordering::Relaxed)
    }

    async fn compare_clock(&self) -> RedisResult<()> {
        let sent = Instant::now();
        let before = Time::now().millis();
        let reply = self.call(cmd("TIME")).await?;
        let after = Time::now().millis().max(before);
        self.timing.round_trip.fetch_min(sent.elapsed().as_millis() as u64, Ordering::Relaxed);

        let seconds = reply.item(0).number().unwrap_or_default();
        let micros = reply.item(1).number().unwrap_or_default();
        let redis_time = Time::from_millis(seconds.saturating_mul(1000).saturating_add(micros / 1000)).millis();
        // Redis read its clock between `before` and `after`, which gives a range for the offset. The offset moves only
        // as far as that range demands, so a slow round trip adds no error.
        let offset = self.clock_offset().clamp(before - redis_time, after - redis_time);
        self.timing.clock_offset.store(offset, Ordering::Relaxed);
        Ok(())
    }
}

/// Builds a command whose first argument is a key.
pub fn command(name: &str, key: impl redis::ToRedisArgs, args: impl redis::ToRedisArgs) -> Cmd {
    let mut command = cmd(name);
    command.arg(key).arg(args);
    command
}

/// Runs up to `limit` requests at a time, and returns their results in order. The first error ends them all.
pub async fn concurrently<T: Send>(
    limit: usize,
    requests: Vec<impl Future<Output = Result<T, SourceError>> + Send>,
) -> Result<Vec<T>, SourceError> {
    stream::iter(requests).buffered(limit).try_collect().await
}
