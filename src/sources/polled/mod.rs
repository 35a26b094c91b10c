//! `Source` and `Replayer`, written once for every job library whose dead jobs can be listed in order.
//!
//! A library implements the traits in `list`. The driver does the rest:
//!
//! - `watch` finds the lists. For each, a `follower` compares the list with its `mirror` at a `pace` that spares the
//!   server, and `report` tells the feed what differs.
//! - `scan` and `replay` do what their names say.
//! - `pager` and `letter` read a list for all of them, and `saved` holds what the ledger keeps.

mod follower;
mod letter;
mod list;
mod mirror;
mod pace;
mod pager;
mod replay;
mod replayed;
mod report;
mod saved;
mod scan;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use list::{
    DeadList, DeathRef, Entry, Fate, Finder, FinishedJobs, FoundLists, Library, ListInfo, ListOrder, ListSearch,
    ListSummary, ListedJob, Moved, SentJob,
};
pub use pace::RequestPace;
use replay::PolledReplayer;
use replayed::ReplayedJobs;
use saved::SavedList;

use super::{Feed, Inventory, Reach, Replayer, SoughtLetters, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name, Span};

/// A shorter interval notices a death sooner, and sends more requests to an idle server.
const DEFAULT_POLL_INTERVAL: Span = Span::from_millis(250);

pub struct PolledSource {
    library: Box<dyn Library>,
    config: Arc<SourceConfig>,
    presence: Presence,
    poll_interval: Duration,
    /// Whether any watcher or scan has found a list.
    was_found: AtomicBool,
    replayed: ReplayedJobs,
}

/// Whether the user expects the library on the server.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    /// The source is about this library. It reports the source's status, and every error counts.
    Required,
    /// dlqd looks for it beside another library. Until it is found, an error is no reason to stop watching.
    Optional {
        /// What to call the source once it is found, since the other library may be there too.
        server: &'static str,
    },
}

/// Where a queue's dead jobs are.
struct QueuePlace {
    list_key: String,
    /// The library's name for the queue.
    queue: Name,
}

impl PolledSource {
    /// Checks the settings that every polled library shares. It does not connect.
    pub fn new(library: Box<dyn Library>, config: &SourceConfig, presence: Presence) -> Result<Self, SourceError> {
        if config.lookups().any(|lookup| lookup.header_name().is_some()) {
            let name = library.name();
            return Err(SourceError::Config(format!("{name} jobs have no headers: give a path into the job's data")));
        }
        let poll_interval = config.poll_interval.or(config.bullmq.poll_interval).unwrap_or(DEFAULT_POLL_INTERVAL);
        if !(Span::from_millis(100)..=Span::from_mins(1)).contains(&poll_interval) {
            return Err(SourceError::Config("poll_interval must be from 100ms to 1m".into()));
        }
        Ok(Self {
            library,
            config: Arc::new(config.clone()),
            presence,
            poll_interval: poll_interval.duration(),
            was_found: AtomicBool::new(false),
            replayed: ReplayedJobs::default(),
        })
    }

    pub fn was_found(&self) -> bool {
        self.was_found.load(Ordering::Relaxed)
    }

    /// Whether the watcher has found a queue with this label in one of the library's lists.
    pub async fn has_queue(&self, label: &str, feed: &Feed) -> Result<bool, SourceError> {
        Ok(self.place_of(label, feed).await?.is_some())
    }

    async fn place_of(&self, label: &str, feed: &Feed) -> Result<Option<QueuePlace>, SourceError> {
        let mut lists = SavedList::all(&feed.saved().await?, self.library.name())?.into_iter();
        Ok(lists.find_map(|(list_key, mut saved)| Some(QueuePlace { list_key, queue: saved.queues.remove(label)? })))
    }

    /// Connects, and returns the list that holds the queue with this label, and the library's name for the queue.
    async fn open_queue(&self, label: &str, feed: &Feed) -> Result<(Arc<dyn DeadList>, Name), SourceError> {
        let not_found = || SourceError::Unavailable(format!("dlqd has not found the queue {label}"));
        let place = self.place_of(label, feed).await?.ok_or_else(not_found)?;
        let found = self.library.connect().await?.find(ListSearch::Only(&place.list_key)).await?;
        let list = found.lists.into_iter().find(|list| list.info().key == place.list_key).ok_or_else(not_found)?;
        Ok((list, place.queue))
    }

    /// Connects and finds every list. An optional library that the credentials do not cover has none.
    pub async fn find_all(&self) -> Result<(Box<dyn Finder>, Vec<Arc<dyn DeadList>>), SourceError> {
        let mut finder = self.library.connect().await?;
        let lists = match finder.find(ListSearch::Complete).await {
            Err(SourceError::Denied(_)) if self.presence != Presence::Required => Vec::new(),
            found => found?.lists,
        };
        self.was_found.fetch_or(!lists.is_empty(), Ordering::Relaxed);
        Ok((finder, lists))
    }

    /// Reports the queues and dead jobs of the lists that `find_all` has found.
    pub async fn scan_lists(
        &self,
        lists: &[Arc<dyn DeadList>],
        reach: Reach,
        inventory: &mut dyn Inventory,
    ) -> Result<(), SourceError> {
        for list in lists {
            scan::scan(&**list, &self.config, reach, inventory).await?;
        }
        Ok(())
    }

    /// Tells the feed which libraries the watcher has found.
    fn note_libraries<'a>(&self, names: impl Iterator<Item = &'a str>, feed: &mut Feed) {
        let names: BTreeSet<&str> = names.collect();
        self.was_found.store(true, Ordering::Relaxed);
        match self.presence {
            Presence::Required => feed.broker(&Vec::from_iter(names).join(", ")),
            Presence::Optional { server } => feed.broker(server),
        }
    }
}

#[async_trait]
impl Source for PolledSource {
    fn broker(&self) -> &'static str {
        self.library.name()
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        watch::watch(self, feed, stop).await
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        let (_finder, lists) = self.find_all().await?;
        self.scan_lists(&lists, reach, inventory).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let (mut finder, lists) = self.find_all().await?;
        let mut findings = if lists.is_empty() { Vec::new() } else { finder.audit().await? };
        for list in lists {
            findings.extend(list.audit().await?);
        }
        Ok(findings)
    }

    async fn payload(&self, queue: &str, sought: &SoughtLetters, feed: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        let (list, _) = self.open_queue(queue, feed).await?;
        letter::read_payload(&*list, sought, feed).await
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        if target.is_some_and(|target| target != queue) {
            let name = self.library.name();
            return Err(SourceError::Refused(format!("{name} jobs go back to their own queue: leave the target out")));
        }
        let (list, queue) = self.open_queue(queue, &feed).await?;
        Ok(Box::new(PolledReplayer::new(self, list, feed, queue)))
    }
}
