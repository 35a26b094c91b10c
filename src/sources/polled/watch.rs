//! Watches one library on one server: keeps looking for its lists, and runs a `ListFollower` for each.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::follower::ListFollower;
use super::list::{DeadList, ListSearch};
use super::report::CountedBefore;
use super::saved::SavedList;
use super::{PolledSource, Presence};
use crate::sources::{Feed, SourceError};

/// How many poll intervals pass between two searches for lists. Fewer find a new one sooner, and cost more requests.
const SEARCH_INTERVAL: u32 = 8;
/// A connection that fails after this long is opened again without reporting an outage, as a failover needs.
const STABLE_AFTER: Duration = Duration::from_secs(5);
/// How long to wait before looking again for an optional library that the credentials do not cover.
/// Each try leaves a line in the server's log of refusals.
const DENIED_PAUSE: Duration = Duration::from_secs(600);

/// The followers on one connection. The first error in any of them ends it.
struct PolledSession<'a> {
    source: &'a PolledSource,
    feed: Feed,
    /// The saved lists that have no follower, by key.
    unfollowed: BTreeMap<String, SavedList>,
    followed: BTreeMap<String, FollowedList>,
    followers: JoinSet<Result<(), SourceError>>,
    /// When the server first answered everything that a follower needs.
    up_since: Option<Instant>,
}

struct FollowedList {
    naming: String,
    library: String,
    task: AbortHandle,
}

/// Watches until `stop`, or until the server cannot be read.
pub async fn watch(source: &PolledSource, feed: &Feed, stop: &CancellationToken) -> Result<(), SourceError> {
    loop {
        let mut session = PolledSession {
            source,
            feed: feed.fork(),
            unfollowed: SavedList::all(&feed.saved().await?, source.library.name())?,
            followed: BTreeMap::new(),
            followers: JoinSet::new(),
            up_since: None,
        };
        let ending = stop.run_until_cancelled(session.run()).await;
        session.followers.shutdown().await;
        let Some(Err(error)) = ending else { return Ok(()) };

        let has_lists = !session.followed.is_empty() || session.unfollowed.values().any(|it| !it.queues.is_empty());
        if source.presence != Presence::Required && !has_lists {
            let pause = match error {
                SourceError::Stopping => return Err(error),
                SourceError::Denied(_) => DENIED_PAUSE,
                _ => source.poll_interval * SEARCH_INTERVAL,
            };
            stop.run_until_cancelled(sleep(pause)).await;
        } else if session.up_since.is_none_or(|since| since.elapsed() < STABLE_AFTER) {
            return Err(error);
        }
    }
}

impl PolledSession<'_> {
    /// Returns only with an error.
    async fn run(&mut self) -> Result<(), SourceError> {
        let mut finder = self.source.library.connect().await?;
        loop {
            let found = finder.find(ListSearch::Routine).await?;
            self.follow(&found.lists).await?;
            if found.is_complete {
                self.drop_missing(&found.lists).await?;
            }
            self.feed.commit().await?;

            let pause = if found.is_complete { self.source.poll_interval * SEARCH_INTERVAL } else { Duration::ZERO };
            let next_search = Instant::now() + pause;
            loop {
                tokio::select! {
                    () = sleep_until(next_search) => break,
                    Some(ended) = self.followers.join_next() => match ended {
                        Ok(result) => result?,
                        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
                        Err(_aborted) => {}
                    },
                }
            }
        }
    }

    /// Starts a follower for each list that has none, or whose queues have new labels.
    async fn follow(&mut self, lists: &[Arc<dyn DeadList>]) -> Result<(), SourceError> {
        let mut new_lists = Vec::new();
        for list in lists {
            let info = list.info();
            if self.followed.get(&info.key).is_some_and(|followed| followed.naming == info.naming) {
                continue;
            }
            self.unfollow(&info.key).await?;
            new_lists.push(list);
        }
        if self.up_since.is_none() {
            self.report_up(lists).await?;
        }

        // Reading the ledger is slow, so the followers share one reading.
        let mut counted = None;
        for list in new_lists {
            let info = list.info();
            let saved = self.unfollowed.remove(&info.key);
            if saved.is_some() && counted.is_none() {
                let known = self.feed.known_if_few().await?;
                counted = Some(known.map_or(CountedBefore::TooMany, |known| CountedBefore::All(Arc::new(known))));
            }
            let follower = ListFollower::new(self.source, list.clone(), self.feed.fork(), saved.unwrap_or_default());
            let task =
                self.followers.spawn(follower.run(counted.clone().unwrap_or(CountedBefore::All(Arc::default()))));
            let followed = FollowedList { naming: info.naming.clone(), library: info.library.clone(), task };
            self.followed.insert(info.key.clone(), followed);
            self.source.note_libraries(self.followed.values().map(|list| list.library.as_str()), &mut self.feed);
        }
        Ok(())
    }

    async fn report_up(&mut self, lists: &[Arc<dyn DeadList>]) -> Result<(), SourceError> {
        // Beside another library, that one reports the status. Two that disagree would make the source flap.
        if self.source.presence == Presence::Required {
            // Without these requests first, a missing permission would also make it flap.
            if let Some(list) = lists.first() {
                list.entries(i64::MAX, 1).await?;
            }
            self.feed.up();
            self.feed.commit().await?;
        }
        self.up_since = Some(Instant::now());
        Ok(())
    }

    /// Stops a list's follower, if it has one, and reads back what that has saved.
    async fn unfollow(&mut self, key: &str) -> Result<(), SourceError> {
        let Some(followed) = self.followed.remove(key) else { return Ok(()) };
        followed.task.abort();
        while !followed.task.is_finished() {
            tokio::task::yield_now().await;
        }
        let mut saved = SavedList::all(&self.feed.saved().await?, self.source.library.name())?;
        self.unfollowed.extend(saved.remove_entry(key));
        Ok(())
    }

    /// Reports the queues of the lists that no longer exist as gone.
    async fn drop_missing(&mut self, lists: &[Arc<dyn DeadList>]) -> Result<(), SourceError> {
        let present: foldhash::HashSet<&str> = lists.iter().map(|list| list.info().key.as_str()).collect();
        let missing: Vec<String> =
            self.followed.keys().filter(|key| !present.contains(key.as_str())).cloned().collect();
        for key in missing {
            self.unfollow(&key).await?;
        }
        // The record stays, so that a list which comes back is compared with what was counted.
        for (key, saved) in self.unfollowed.iter_mut().filter(|(_, saved)| !saved.queues.is_empty()) {
            for label in std::mem::take(&mut saved.queues).keys() {
                self.feed.queue_gone(label);
            }
            self.feed.save_cursor(SavedList::key(self.source.library.name(), key), saved);
        }
        Ok(())
    }
}
