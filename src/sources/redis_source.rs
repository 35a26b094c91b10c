//! The source for a `redis://` URL: every supported job library on that server, or those that `type` names.
//!
//! Each library is a source of its own. This file runs them side by side, and hands a replay to the right one.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::bull::Bull;
use super::polled::{Library, PolledSource, Presence};
use super::sidekiq::Sidekiq;
use super::{Feed, Inventory, Reach, Replayer, SoughtLetters, Source, SourceConfig, SourceError, bullmq};
use crate::model::{Finding, Name};

/// The values of `type`.
const TYPES: [&str; 3] = ["bullmq", "bull", "sidekiq"];
/// What the source is called when it has more than its first library.
const SERVER: &str = "Redis";

struct RedisSource {
    /// The first library that is wanted. It reports whether the server is up.
    main: Arc<dyn Source>,
    /// The others. Each stays silent until it is found.
    others: Vec<PolledSource>,
}

/// Checks the settings and builds the source, without connecting.
pub fn open(name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let mut wanted = config.endpoint()?.wanted_types(&TYPES)?;
    if !config.bullmq.queues.is_empty() && config.endpoint()?.types.is_empty() {
        // A list of BullMQ's queues turns every search off.
        wanted = vec!["bullmq"];
    }
    let mut libraries: Vec<Box<dyn Library>> = Vec::new();
    if wanted.contains(&"bull") {
        libraries.push(Box::new(Bull::new(config)?));
    }
    if wanted.contains(&"sidekiq") {
        libraries.push(Box::new(Sidekiq::new(config, wanted.len() > 1)?));
    }

    let main = if wanted.contains(&"bullmq") {
        bullmq::open(name, config)?
    } else {
        Arc::new(PolledSource::new(libraries.remove(0), config, Presence::Required)?)
    };
    let others =
        libraries.into_iter().map(|library| PolledSource::new(library, config, Presence::Optional { server: SERVER }));
    Ok(Arc::new(RedisSource { main, others: others.collect::<Result<_, _>>()? }))
}

impl RedisSource {
    fn libraries(&self) -> Vec<&dyn Source> {
        let mut all = vec![&*self.main];
        all.extend(self.others.iter().map(|other| other as &dyn Source));
        all
    }

    async fn library_of(&self, queue: &str, feed: &Feed) -> Result<&dyn Source, SourceError> {
        for library in &self.others {
            if library.has_queue(queue, feed).await? {
                return Ok(library);
            }
        }
        Ok(&*self.main)
    }
}

#[async_trait]
impl Source for RedisSource {
    fn broker(&self) -> &'static str {
        if self.others.iter().any(PolledSource::was_found) { SERVER } else { self.main.broker() }
    }

    /// When one library fails, the others stop in good order, so that the next call starts from what they committed.
    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        let stop_all = stop.child_token();
        let mut watchers = Vec::new();
        for library in self.libraries() {
            let mut feed = feed.fork();
            let stop_all = &stop_all;
            watchers.push(async move {
                let _stop_others = stop_all.drop_guard_ref();
                library.watch(&mut feed, stop_all).await
            });
        }
        join_all(watchers).await.into_iter().collect()
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        // The others are looked for meanwhile, so that their round trips do not add up on a slow link.
        let searches = join_all(self.others.iter().map(PolledSource::find_all));
        let (scanned, found) = tokio::join!(self.main.scan(reach, inventory), searches);
        scanned?;
        for (library, found) in self.others.iter().zip(found) {
            let (_finder, lists) = found?;
            library.scan_lists(&lists, reach, inventory).await?;
        }
        Ok(())
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let mut findings = self.main.audit().await?;
        for library in &self.others {
            let mut more = library.audit().await?;
            // Each library checks the server's own settings.
            more.retain(|finding| !findings.contains(finding));
            findings.extend(more);
        }
        Ok(findings)
    }

    async fn payload(&self, queue: &str, sought: &SoughtLetters, feed: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        self.library_of(queue, feed).await?.payload(queue, sought, feed).await
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        self.library_of(queue, &feed).await?.replayer(queue, target, feed).await
    }
}
