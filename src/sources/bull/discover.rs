//! Finds Bull's queues on a Redis server, and never takes one of BullMQ's for one.
//!
//! Both libraries have the keys `id` and `failed`. Only BullMQ has `meta` and `events`, and it writes those with a
//! queue's first job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashSet;
use redis::{Value, pipe};
use tokio::sync::OnceCell;

use super::failed_set::FailedSet;
use super::{BullConnections, BullSettings};
use crate::model::{Finding, Name};
use crate::sources::SourceError;
use crate::sources::bullmq::{BullQueue, label_of, sample_jobs};
use crate::sources::polled::{DeadList, Finder, FoundLists, ListSearch};
use crate::sources::redis::{
    Connections, KeyWalk, ReplyExt, Topology, check_eviction, command, concurrently, explain, refused_command,
};

/// It matches both `:id` and `:failed`.
const KEY_PATTERN: &str = "*:[if][da]*";
/// How many steps of a walk one routine search takes. More find a new queue sooner, and load Redis more.
const STEPS_PER_SEARCH: usize = 5;
/// How many routine searches pass between the starts of two walks.
const SEARCHES_PER_WALK: u64 = 5;
/// How many possible queues are checked at the same time. More would hide more of a slow link, and take more memory.
const CHECKS_AT_ONCE: usize = 500;
/// Bounds the memory for the names that need no second check. Any further ones are checked on each walk.
const MAX_RULED_OUT: usize = 20_000;

pub struct BullFinder {
    topology: Topology,
    redis: Arc<BullConnections>,
    /// The lists so far, by the base of their keys. One stays even when its keys vanish, as empty ones do.
    found: BTreeMap<Name, Arc<FailedSet>>,
    /// The bases that are BullMQ's, or that the Redis user may not read.
    ruled_out: HashSet<Name>,
    /// Why the Redis user may not read a queue that is surely Bull's.
    denial: Option<String>,
    walk: KeyWalk,
    has_walked_once: bool,
    searches: u64,
}

/// Whose keys a base has.
enum KeyOwner {
    Bull,
    BullMq,
    /// They may still turn out to be Bull's.
    Unclear,
    /// The Redis user may not read them.
    Hidden,
    /// They are Bull's, but the Redis user lacks a permission to watch them.
    BullWithout(String),
}

impl BullFinder {
    pub async fn connect(settings: Arc<BullSettings>) -> Result<Self, SourceError> {
        let topology = settings.server.topology().await?;
        let reader = Connections::to(&settings.server, &topology).await?;
        let redis = BullConnections { settings, reader, writer: OnceCell::new() };
        // It measures the round trip, which only sets the pace.
        _ = redis.reader.compare_clocks().await;
        Ok(Self {
            topology,
            redis: Arc::new(redis),
            found: BTreeMap::new(),
            ruled_out: HashSet::default(),
            denial: None,
            walk: KeyWalk::default(),
            has_walked_once: false,
            searches: 0,
        })
    }

    /// Continues the walk through the keys, and returns the names that may be queues.
    async fn walk_on(&mut self, steps: usize) -> Result<BTreeSet<String>, SourceError> {
        if self.walk.is_done && self.searches.is_multiple_of(SEARCHES_PER_WALK) {
            self.walk = KeyWalk::default();
        }
        let mut names = BTreeSet::new();
        for _ in 0..steps {
            if self.walk.is_done {
                break;
            }
            if self.redis.settings.config.bullmq.queues.is_empty() {
                let keys = self.walk.step(&self.redis.reader, KEY_PATTERN, !self.has_walked_once).await?;
                names.extend(keys.iter().filter_map(|key| possible_base(key)).map(String::from));
            } else {
                names.extend(self.redis.settings.config.bullmq.queues.iter().cloned());
                self.walk.is_done = true;
            }
        }
        self.has_walked_once |= self.walk.is_done;
        Ok(names)
    }

    /// Checks the queues, and keeps a list for each that is Bull's. One that an application has moved to BullMQ goes.
    async fn check(&mut self, names: BTreeSet<String>, is_known: bool) -> Result<(), SourceError> {
        let mut queues: Vec<_> =
            names.iter().map(|name| BullQueue::named(name, &self.redis.settings.config, |_| false)).collect();
        queues
            .retain(|queue| self.redis.settings.config.watches(&queue.label) && !self.ruled_out.contains(&queue.base));
        let checks = queues.iter().map(|queue| self.owner_of(queue, is_known || self.found.contains_key(&queue.base)));
        let owners = concurrently(CHECKS_AT_ONCE, checks.collect::<Vec<_>>()).await?;
        for (queue, owner) in queues.into_iter().zip(owners) {
            let base = queue.base.clone();
            match owner {
                KeyOwner::Bull => {
                    self.found.entry(base).or_insert_with(|| Arc::new(FailedSet::new(self.redis.clone(), queue)));
                    continue;
                }
                KeyOwner::Unclear => continue,
                KeyOwner::BullMq | KeyOwner::Hidden => _ = self.found.remove(&base),
                KeyOwner::BullWithout(reason) => {
                    tracing::warn!("a Bull queue is not watched: {reason}");
                    self.denial = Some(reason);
                }
            }
            if self.ruled_out.len() < MAX_RULED_OUT {
                self.ruled_out.insert(base);
            }
        }
        Ok(())
    }

    /// `is_known` says that the queue was Bull's before, so that it needs no new evidence.
    async fn owner_of(&self, queue: &BullQueue, is_known: bool) -> Result<KeyOwner, SourceError> {
        let redis = &self.redis.reader;
        // On a cluster, a queue without a hash tag can never hold a job.
        if redis.slot(&queue.key("meta")) != redis.slot(&queue.base) {
            return Ok(KeyOwner::Unclear);
        }
        let mut commands = pipe();
        commands.add_command(command("HMGET", queue.key("meta"), "opts.maxLenEvents"));
        commands.add_command(command("XRANGE", queue.key("events"), ("-", "+", "COUNT", 1)));
        let replies = match redis.master(queue).run(&mut commands).await {
            Ok(replies) => replies,
            Err(error) if error.code() == Some("NOPERM") && refused_command(&error).is_none() => {
                return Ok(KeyOwner::Hidden);
            }
            Err(error) => return Err(explain(&error, "looking for Bull's queues")),
        };
        if *replies[0].item(0) != Value::Nil || !replies[1].items().is_empty() {
            return Ok(KeyOwner::BullMq);
        }
        if is_known {
            return Ok(KeyOwner::Bull);
        }
        // A name from the config need not exist, and under another prefix the keys may be any program's.
        let needs_job = !self.redis.settings.config.bullmq.queues.is_empty() || !has_default_prefix(&queue.base);
        let probe = async {
            if needs_job && !sample_jobs(redis, queue).await?.iter().any(|job| job.options().is_object()) {
                return Ok(KeyOwner::Unclear);
            }
            let list = FailedSet::new(self.redis.clone(), queue.clone());
            list.entries(i64::MAX, 1).await?;
            list.summary(i64::MIN).await?;
            Ok(KeyOwner::Bull)
        };
        match probe.await {
            Err(SourceError::Denied(reason)) => Ok(KeyOwner::BullWithout(reason)),
            owner => owner,
        }
    }
}

#[async_trait]
impl Finder for BullFinder {
    async fn find(&mut self, search: ListSearch<'_>) -> Result<FoundLists, SourceError> {
        self.redis.settings.server.check_topology(&self.topology).await?;
        self.searches += 1;
        let names = match search {
            ListSearch::Only(base) => BTreeSet::from([base.to_owned()]),
            ListSearch::Routine => self.walk_on(STEPS_PER_SEARCH).await?,
            ListSearch::Complete => self.walk_on(usize::MAX).await?,
        };
        self.check(names, matches!(search, ListSearch::Only(_))).await?;
        let is_complete = self.has_walked_once || search != ListSearch::Routine;
        if let Some(reason) = &self.denial
            && is_complete
            && self.found.is_empty()
        {
            return Err(SourceError::Denied(reason.clone()));
        }
        let lists = self.found.values().map(|list| list.clone() as Arc<dyn DeadList>).collect();
        Ok(FoundLists { lists, is_complete })
    }

    async fn audit(&mut self) -> Result<Vec<Finding>, SourceError> {
        Ok(check_eviction(&self.redis.reader).await.into_iter().collect())
    }
}

/// The base of the queue that a key may belong to. Many programs have keys that end in `:id`, so under a prefix other
/// than Bull's default, only a failed job reveals a queue.
fn possible_base(key: &str) -> Option<&str> {
    match key.strip_suffix(":id") {
        Some(base) => has_default_prefix(base).then_some(base),
        None => key.strip_suffix(":failed").filter(|base| base.contains(':')),
    }
}

fn has_default_prefix(base: &str) -> bool {
    label_of(base) != base
}
