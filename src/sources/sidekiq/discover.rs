//! Finds Sidekiq on a Redis server: without a namespace, and under each namespace of redis-namespace.
//!
//! Other libraries also have keys named `queues` or `dead`, so the content decides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use redis::{Value, cmd, pipe};

use super::SidekiqSettings;
use super::dead_set::{DeadSet, namespace_in_key};
use super::job::SidekiqJob;
use super::keys::SidekiqKeys;
use crate::model::Finding;
use crate::sources::SourceError;
use crate::sources::polled::{DeadList, Finder, FoundLists, ListSearch};
use crate::sources::redis::{Connections, KeyWalk, ReplyExt, Topology, check_eviction};

/// It matches both `:queues` and `:dead`, since a namespace can have either key without the other.
const KEY_PATTERN: &str = "*:[qd][ue][ea][ud]*";
/// How many steps of a walk one routine search takes. More find a new namespace sooner, and load Redis more.
const STEPS_PER_SEARCH: usize = 5;
/// How many routine searches pass between two walks, and between two checks of the queues' names.
const SEARCHES_PER_WALK: u64 = 5;
/// How many dead jobs are looked at to recognise Sidekiq. One is not enough, because a member need not be JSON.
const SAMPLE: usize = 20;

pub struct SidekiqFinder {
    settings: Arc<SidekiqSettings>,
    topology: Topology,
    redis: Connections,
    /// The lists so far, by namespace. One stays even when its keys vanish, as they do when they are empty.
    found: BTreeMap<String, Arc<DeadSet>>,
    walk: KeyWalk,
    has_walked_once: bool,
    searches: u64,
    /// The namespaces that the Redis user may not read. They are not tried again on this connection.
    denied: BTreeMap<String, String>,
    may_check_names: bool,
}

impl SidekiqFinder {
    pub async fn connect(settings: Arc<SidekiqSettings>) -> Result<Self, SourceError> {
        let topology = settings.server.topology().await?;
        let redis = Connections::to(&settings.server, &topology).await?;
        redis.compare_clocks().await.or_else(ignore_denial)?;
        // Sidekiq cannot run on a cluster.
        let needs_walk = settings.config.namespaces.is_empty() && !matches!(topology, Topology::Cluster(_));
        let mut walk = KeyWalk::default();
        walk.is_done = !needs_walk;
        Ok(Self {
            may_check_names: settings.has_neighbours,
            settings,
            topology,
            redis,
            found: BTreeMap::new(),
            walk,
            has_walked_once: !needs_walk,
            searches: 0,
            denied: BTreeMap::new(),
        })
    }

    /// Continues the walk through the keys, and returns the namespaces that may hold Sidekiq.
    async fn walk_on(&mut self, steps: usize) -> Result<BTreeSet<String>, SourceError> {
        if self.walk.is_done && self.searches.is_multiple_of(SEARCHES_PER_WALK) {
            self.walk = KeyWalk::default();
        }
        let mut namespaces = BTreeSet::new();
        for _ in 0..steps {
            if self.walk.is_done {
                break;
            }
            match self.walk.step(&self.redis, KEY_PATTERN, !self.has_walked_once).await {
                Ok(keys) => {
                    let named = keys.iter().filter_map(|key| key.strip_suffix(":queues").or(key.strip_suffix(":dead")));
                    namespaces.extend(named.map(String::from));
                }
                // Only redis-namespace needs the walk, so a user need not have the permission for it.
                Err(SourceError::Denied(_)) => self.walk.is_done = true,
                Err(error) => return Err(error),
            }
        }
        self.has_walked_once |= self.walk.is_done;
        Ok(namespaces)
    }

    async fn candidates(&mut self, search: ListSearch<'_>) -> Result<BTreeSet<String>, SourceError> {
        let listed = &self.settings.config.namespaces;
        let steps = match search {
            _ if matches!(self.topology, Topology::Cluster(_)) => return Ok(BTreeSet::new()),
            ListSearch::Only(key) => return Ok(BTreeSet::from([namespace_in_key(key).to_owned()])),
            _ if !listed.is_empty() => return Ok(listed.iter().cloned().collect()),
            ListSearch::Routine => STEPS_PER_SEARCH,
            ListSearch::Complete => usize::MAX,
        };
        let mut namespaces = self.walk_on(steps).await?;
        namespaces.insert(String::new());
        Ok(namespaces)
    }

    /// The queues whose label would be that of a BullMQ or Bull queue on this server.
    async fn names_in_use(&mut self, keys: &SidekiqKeys) -> Result<BTreeSet<String>, SourceError> {
        if !self.may_check_names {
            return Ok(BTreeSet::new());
        }
        let prefix = if keys.namespace.is_empty() { "bull" } else { &keys.namespace };
        let queues = keys.names_in("queues").await?;
        let mut checks = pipe();
        for queue in &queues {
            checks.cmd("EXISTS").arg(format!("{prefix}:{queue}:meta")).arg(format!("{prefix}:{queue}:id"));
        }
        let replies = match keys.run(&mut checks).await {
            Err(SourceError::Denied(_)) => {
                self.may_check_names = false;
                Vec::new()
            }
            replies => replies?,
        };
        Ok(queues.into_iter().zip(replies).filter(|(_, found)| found.count() > Some(0)).map(|(it, _)| it).collect())
    }

    /// Makes the list of a namespace, unless it has one whose labels are still right.
    async fn renew_list(&mut self, keys: SidekiqKeys) -> Result<(), SourceError> {
        let names_in_use = self.names_in_use(&keys).await?;
        if self.found.get(&keys.namespace).is_none_or(|list| list.names_in_use != names_in_use) {
            let namespace = keys.namespace.clone();
            self.found.insert(namespace, Arc::new(DeadSet::new(self.settings.clone(), keys, names_in_use)));
        }
        Ok(())
    }

    async fn try_namespace(&mut self, namespace: String) -> Result<(), SourceError> {
        let keys = SidekiqKeys { redis: self.redis.clone(), namespace: namespace.clone() };
        let result = match holds_sidekiq(&keys).await {
            Ok(true) => self.renew_list(keys).await,
            other => other.map(drop),
        };
        if let Err(SourceError::Denied(reason)) = result {
            self.denied.insert(namespace, reason);
            return Ok(());
        }
        result
    }
}

#[async_trait]
impl Finder for SidekiqFinder {
    async fn find(&mut self, search: ListSearch<'_>) -> Result<FoundLists, SourceError> {
        self.settings.server.check_topology(&self.topology).await?;
        self.searches += 1;
        if self.has_walked_once && self.searches.is_multiple_of(SEARCHES_PER_WALK) {
            for list in self.found.clone().into_values() {
                self.renew_list(list.keys.clone()).await?;
            }
        }
        for namespace in self.candidates(search).await? {
            if !self.found.contains_key(&namespace) && !self.denied.contains_key(&namespace) {
                self.try_namespace(namespace).await?;
            }
        }
        let is_complete = self.has_walked_once || search != ListSearch::Routine;
        if let Some(reason) = self.denied.values().next()
            && is_complete
            && self.found.is_empty()
        {
            return Err(SourceError::Denied(reason.clone()));
        }
        let lists = self.found.values().map(|list| list.clone() as Arc<dyn DeadList>).collect();
        Ok(FoundLists { lists, is_complete })
    }

    async fn audit(&mut self) -> Result<Vec<Finding>, SourceError> {
        Ok(check_eviction(&self.redis).await.into_iter().collect())
    }
}

fn ignore_denial(error: SourceError) -> Result<(), SourceError> {
    if matches!(error, SourceError::Denied(_)) { Ok(()) } else { Err(error) }
}

async fn holds_sidekiq(keys: &SidekiqKeys) -> Result<bool, SourceError> {
    // This goes alone, because a user who may read only BullMQ's keys is refused here and need not be asked for more.
    if keys.size("dead").await? > 0 {
        let sample = keys.range("dead", f64::NEG_INFINITY, f64::INFINITY, SAMPLE).await.inspect_err(|error| {
            tracing::warn!("this Redis seems to hold Sidekiq's dead jobs, but dlqd cannot read them: {error}");
        })?;
        if sample.iter().any(|member| SidekiqJob::parse(&member.bytes).is_job()) {
            return Ok(true);
        }
    }
    if keys.names_in("queues").await?.is_empty() {
        return Ok(false);
    }
    if !keys.names_in("processes").await?.is_empty() || keys.size("retry").await? > 0 {
        return Ok(true);
    }
    // Resque has the same counter, but always under a namespace.
    let mut processed = cmd("GET");
    processed.arg("stat:processed");
    Ok(keys.namespace.is_empty() && keys.call(processed).await? != Value::Nil)
}
