//! Open connections to every master. Each queue lives on one, because BullMQ keeps a queue's keys in one slot.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use foldhash::HashMap;
use futures_util::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::cluster_routing::Slot;
use redis::{Cmd, Pipeline, RedisResult, Value, cmd, pipe};

use super::queue::Queue;
use super::reply::Reply;
use super::server::{Server, Topology, explain};
use super::stream::StreamId;
use crate::model::Time;
use crate::sources::SourceError;

#[derive(Clone)]
pub struct Link {
    masters: Arc<[Master]>,
    /// Empty outside a cluster.
    slots: Arc<HashMap<Slot, u16>>,
}

pub struct Master {
    connection: MultiplexedConnection,
    /// Milliseconds to add to this server's clock to get ours.
    offset: Arc<AtomicI64>,
}

impl Link {
    pub async fn open(server: &Server) -> Result<Self, SourceError> {
        Self::to(server, &server.topology().await?).await
    }

    pub async fn to(server: &Server, topology: &Topology) -> Result<Self, SourceError> {
        let (nodes, shards) = match topology {
            Topology::Alone(node) | Topology::Elected(node) => (BTreeSet::from([node]), &[][..]),
            Topology::Cluster(shards) => (shards.iter().map(|(_, node)| node).collect(), &shards[..]),
        };
        let mut slots = HashMap::default();
        for (range, node) in shards {
            let master = nodes.range::<&_, _>(..node).count() as u16;
            slots.extend(range.clone().filter_map(Slot::new).map(|slot| (slot, master)));
        }
        let connections = try_join_all(nodes.iter().map(|node| server.connect(node)).collect::<Vec<_>>()).await?;
        let masters = connections.into_iter().map(|connection| Master { connection, offset: Arc::default() });
        Ok(Self { masters: masters.collect(), slots: Arc::new(slots) })
    }

    /// More connections to the same masters, with the same idea of their clocks.
    pub async fn twin(&self, server: &Server, topology: &Topology) -> Result<Self, SourceError> {
        let other = Self::to(server, topology).await?;
        let pairs = other.masters.iter().zip(self.masters());
        let masters = pairs.map(|(new, old)| Master { connection: new.connection.clone(), offset: old.offset.clone() });
        Ok(Self { masters: masters.collect(), slots: self.slots.clone() })
    }

    pub fn masters(&self) -> &[Master] {
        &self.masters
    }

    /// `None` outside a cluster, where one command can take any keys.
    pub fn slot(&self, key: &str) -> Option<Slot> {
        (!self.slots.is_empty()).then(|| Slot::for_key(key))
    }

    pub fn master_index(&self, slot: Option<Slot>) -> usize {
        slot.and_then(|slot| self.slots.get(&slot)).map_or(0, |&index| index.into())
    }

    pub fn master(&self, queue: &Queue) -> &Master {
        &self.masters[self.master_index(self.slot(&queue.base))]
    }

    pub async fn run(&self, queue: &Queue, commands: &mut Pipeline) -> Result<Vec<Value>, SourceError> {
        self.master(queue).run(commands).await.map_err(|error| explain(&error, &format!("queue {}", queue.label)))
    }

    pub async fn call(&self, queue: &Queue, command: Cmd) -> Result<Value, SourceError> {
        Ok(self.run(queue, pipe().add_command(command)).await?.pop().unwrap_or_default())
    }

    /// Redis read its clock between our two readings, which bounds the offset. It moves no further than
    /// those bounds demand, so a slow round trip adds no error.
    pub async fn compare_clocks(&self) -> Result<(), SourceError> {
        for master in self.masters() {
            let before = Time::now().millis();
            let reply = master.call(cmd("TIME")).await.map_err(|error| explain(&error, "reading Redis's clock"))?;
            let after = Time::now().millis().max(before);
            let part = |index| reply.item(index).number().unwrap_or_default();
            let theirs = Time::from_millis(part(0).saturating_mul(1000).saturating_add(part(1) / 1000)).millis();
            let offset = master.offset.load(Ordering::Relaxed).clamp(before - theirs, after - theirs);
            master.offset.store(offset, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Master {
    /// A key that is missing or of another type gives `Nil`: it is a user's data, and no reason to stop.
    pub async fn run(&self, commands: &mut Pipeline) -> RedisResult<Vec<Value>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let mut replies =
            commands.ignore_errors().query_async::<Value>(&mut self.connection.clone()).await?.into_items();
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

    /// When an event happened, by our clock.
    pub fn time_of(&self, id: StreamId) -> Time {
        let millis = i64::try_from(id.millis).unwrap_or(i64::MAX).saturating_add(self.offset.load(Ordering::Relaxed));
        Time::from_millis(millis).min(Time::now())
    }

    /// The last id that an event before `time` can have.
    pub fn id_before(&self, time: Time) -> StreamId {
        let millis = time.millis() - self.offset.load(Ordering::Relaxed) - 1;
        StreamId { millis: millis.max(0) as u64, sequence: u64::MAX }
    }
}

/// A command on one key.
pub fn on(key: impl redis::ToRedisArgs, name: &str, args: impl redis::ToRedisArgs) -> Cmd {
    let mut command = cmd(name);
    command.arg(key).arg(args);
    command
}
