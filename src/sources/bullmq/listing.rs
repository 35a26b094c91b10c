//! Lists the jobs in a dead letter queue, oldest first, and fetches their hashes.
//!
//! Everything is read a page at a time, so that neither Redis nor dlqd holds a large queue at once.

use foldhash::HashSet;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use redis::{Cmd, Value, pipe};

use super::job::{FieldNames, JobHash};
use super::queue::BullQueue;
use crate::sources::SourceError;
use crate::sources::redis::{Connections, ReplyExt, command, explain};

/// Larger pages need fewer round trips. This many jobs with their stacks hold Redis for about a millisecond.
pub const JOBS_PER_PAGE: usize = 250;
/// How many pages of jobs are fetched ahead of the reader. More would hide more of a slow link, and take more memory.
pub const PAGES_AHEAD: usize = 6;
/// Larger pages need fewer round trips. This many ids hold Redis for well under a millisecond.
pub const IDS_PER_PAGE: usize = 1000;
/// How far a page of ids reaches back into the one before. If more jobs leave meanwhile, it costs another round trip.
const OVERLAP: usize = 10;

/// One of the keys in which a queue keeps job ids, by the end of the key's name.
#[derive(Clone, Copy, PartialEq)]
pub enum Collection {
    /// A list, with the oldest job at its tail.
    List(&'static str),
    SortedSet(&'static str),
}

pub const WAIT: Collection = Collection::List("wait");
pub const PAUSED: Collection = Collection::List("paused");
pub const PRIORITIZED: Collection = Collection::SortedSet("prioritized");
const FAILED: Collection = Collection::SortedSet("failed");
const ENVELOPE_COLLECTIONS: [Collection; 5] = [WAIT, PAUSED, PRIORITIZED, Collection::SortedSet("delayed"), FAILED];

pub struct CollectionMember {
    pub id: Vec<u8>,
    /// A failed job's time of death, which is its score in the failed set. `None` for an envelope.
    pub stamp: Option<i64>,
}

/// Pages of job hashes.
pub type JobPages = BoxStream<'static, Result<Vec<JobHash>, SourceError>>;

/// Lists the ids of a queue's dead letters, while other clients add and remove jobs.
///
/// It pages by position, which costs Redis far less than `ZSCAN`. A removal shifts the positions, so a page is used
/// only if it reaches back to a job that was already listed. Otherwise the lister steps back and reads again.
pub struct JobLister {
    redis: Connections,
    queue: BullQueue,
    /// The collections that are left to list. The first is being listed.
    collections: &'static [Collection],
    position: usize,
    /// In a sorted set, the score and id of the last job that was listed.
    last_in_set: Option<(f64, Vec<u8>)>,
    /// In a list, the ids on the last page.
    last_page_of_list: HashSet<Vec<u8>>,
}

/// One page of a collection.
struct IdPage {
    /// How many entries Redis returned.
    length: usize,
    /// How many of the first entries were listed before.
    repeated: usize,
    new_jobs: Vec<CollectionMember>,
}

/// A query for the failed jobs that died from `from` to `to`, both included.
#[derive(Clone, Copy)]
pub struct StampRange {
    pub from: i64,
    pub to: i64,
    pub skip: usize,
    pub limit: usize,
}

impl Collection {
    /// The collections that hold a queue's dead letters.
    pub fn of(queue: &BullQueue) -> &'static [Self] {
        if queue.holds_envelopes { &ENVELOPE_COLLECTIONS } else { &[FAILED] }
    }

    /// The command that counts its ids.
    pub fn size(self, queue: &BullQueue) -> Cmd {
        match self {
            Self::List(name) => command("LLEN", queue.key(name), None::<u8>),
            Self::SortedSet(name) => command("ZCARD", queue.key(name), None::<u8>),
        }
    }

    /// The command that reads the `count` ids that are oldest, or next in line.
    pub fn oldest(self, queue: &BullQueue, count: usize) -> Cmd {
        match self {
            Self::List(name) => command("LRANGE", queue.key(name), (-(count as i64), -1)),
            Self::SortedSet(name) => command("ZRANGE", queue.key(name), (0, count - 1)),
        }
    }
}

impl JobLister {
    pub fn new(redis: &Connections, queue: &BullQueue) -> Self {
        Self {
            redis: redis.clone(),
            queue: queue.clone(),
            collections: Collection::of(queue),
            position: 0,
            last_in_set: None,
            last_page_of_list: HashSet::default(),
        }
    }

    /// Lists at least `count` more jobs, and at most a page beyond that. It returns fewer only at the end.
    pub async fn next_jobs(&mut self, count: usize) -> Result<Vec<CollectionMember>, SourceError> {
        let mut jobs = Vec::new();
        while let Some(&collection) = self.collections.first()
            && jobs.len() < count
        {
            let start = self.position.saturating_sub(OVERLAP);
            let page = match collection {
                Collection::List(name) => self.read_list(name, start).await?,
                Collection::SortedSet(name) => self.read_sorted_set(name, start).await?,
            };
            if page.repeated == 0 && start > 0 {
                self.position = self.position.saturating_sub(IDS_PER_PAGE - OVERLAP);
                continue;
            }
            jobs.extend(page.new_jobs);
            self.position = start + page.length;
            if page.length < IDS_PER_PAGE {
                self.collections = &self.collections[1..];
                self.position = 0;
                self.last_in_set = None;
                self.last_page_of_list.clear();
            }
        }
        Ok(jobs)
    }

    /// Reads a page of a list. `start` counts from the tail, where the oldest job is.
    async fn read_list(&mut self, name: &str, start: usize) -> Result<IdPage, SourceError> {
        let range = (-((start + IDS_PER_PAGE) as i64), -(start as i64) - 1);
        let reply = self.redis.call(&self.queue, command("LRANGE", self.queue.key(name), range)).await?;
        let ids: Vec<_> = reply.into_items().into_iter().rev().filter_map(ReplyExt::into_bytes).collect();
        let length = ids.len();
        let repeated = ids.iter().rposition(|id| self.last_page_of_list.contains(id)).map_or(0, |index| index + 1);
        let new_ids = ids[repeated..].iter().filter(|id| !is_marker(id));
        let new_jobs = new_ids.map(|id| CollectionMember { id: id.clone(), stamp: None }).collect();
        let is_used = repeated > 0 || start == 0;
        if is_used && repeated < length {
            self.last_page_of_list = ids.into_iter().collect();
        }
        Ok(IdPage { length, repeated, new_jobs })
    }

    async fn read_sorted_set(&mut self, name: &'static str, start: usize) -> Result<IdPage, SourceError> {
        let range = (start, start + IDS_PER_PAGE - 1, "WITHSCORES");
        let reply = self.redis.call(&self.queue, command("ZRANGE", self.queue.key(name), range)).await?;
        let members = scored_members(&reply);
        let last = self.last_in_set.as_ref().map(|(score, id)| (*score, &id[..]));
        let repeated = members.partition_point(|member| Some(*member) <= last);
        let is_used = repeated > 0 || start == 0;
        if is_used && let Some(&(score, id)) = members[repeated..].last() {
            self.last_in_set = Some((score, id.to_vec()));
        }
        let has_stamps = !self.queue.holds_envelopes;
        let listed = |&(score, id): &(f64, &[u8])| CollectionMember {
            id: id.to_vec(),
            stamp: has_stamps.then_some(score as i64),
        };
        let mut new_jobs: Vec<_> = members[repeated..].iter().map(listed).collect();
        // Redis orders the jobs of one millisecond as text, which puts id 10 before id 9.
        new_jobs.sort_by_key(|job| (job.stamp, job.id.len()));
        Ok(IdPage { length: members.len(), repeated, new_jobs })
    }
}

/// The job ids in replies that are lists of ids.
pub fn ids_in(replies: Vec<Value>) -> impl Iterator<Item = Vec<u8>> {
    replies.into_iter().flat_map(ReplyExt::into_items).filter_map(ReplyExt::into_bytes).filter(|id| !is_marker(id))
}

/// Finds failed jobs by their time of death, in one round trip. It returns the jobs of each range, in order.
pub async fn failed_within(
    redis: &Connections,
    queue: &BullQueue,
    ranges: &[StampRange],
) -> Result<Vec<Vec<CollectionMember>>, SourceError> {
    let queries = |name: &str, by_score: Option<&str>| {
        let mut commands = pipe();
        for range in ranges {
            let args = (range.from, range.to, by_score, "WITHSCORES", "LIMIT", range.skip, range.limit);
            commands.add_command(command(name, queue.key("failed"), args));
        }
        commands
    };
    let master = redis.master(queue);
    let replies = match master.run(&mut queries("ZRANGE", Some("BYSCORE"))).await {
        // Redis before 6.2 has only the older command, which needs a permission of its own.
        Err(error) if error.code() == Some("ERR") => master.run(&mut queries("ZRANGEBYSCORE", None)).await,
        replies => replies,
    };
    let replies = replies.map_err(|error| explain(&error, &format!("queue {}", queue.label)))?;
    let listed = |(score, id): (f64, &[u8])| CollectionMember { id: id.to_vec(), stamp: Some(score as i64) };
    Ok(replies.iter().map(|reply| scored_members(reply).into_iter().map(listed).collect()).collect())
}

/// Fetches `fields` of every dead letter in the queue, oldest first.
pub fn fetch_all(redis: &Connections, queue: &BullQueue, fields: FieldNames) -> JobPages {
    let listings = stream::try_unfold(JobLister::new(redis, queue), |mut lister| async move {
        let jobs = lister.next_jobs(1).await?;
        Ok::<_, SourceError>(if jobs.is_empty() { None } else { Some((pages_of(jobs), lister)) })
    });
    fetch_pages(redis, queue, listings.try_flatten(), fields)
}

/// Fetches `fields` of the listed jobs. Jobs that have left the queue since they were listed are left out.
pub fn fetch_listed(
    redis: &Connections,
    queue: &BullQueue,
    jobs: Vec<CollectionMember>,
    fields: FieldNames,
) -> JobPages {
    fetch_pages(redis, queue, pages_of(jobs), fields)
}

fn pages_of(jobs: Vec<CollectionMember>) -> BoxStream<'static, Result<Vec<CollectionMember>, SourceError>> {
    stream::iter(jobs).chunks(JOBS_PER_PAGE).map(Ok).boxed()
}

fn fetch_pages(
    redis: &Connections,
    queue: &BullQueue,
    pages: impl Stream<Item = Result<Vec<CollectionMember>, SourceError>> + Send + 'static,
    fields: FieldNames,
) -> JobPages {
    let redis = redis.clone();
    let queue = queue.clone();
    pages.map_ok(move |page| fetch_page(redis.clone(), queue.clone(), page, fields)).try_buffered(PAGES_AHEAD).boxed()
}

async fn fetch_page(
    redis: Connections,
    queue: BullQueue,
    page: Vec<CollectionMember>,
    fields: FieldNames,
) -> Result<Vec<JobHash>, SourceError> {
    let (ids, stamps): (Vec<_>, Vec<_>) = page.into_iter().map(|job| (job.id, job.stamp)).unzip();
    let mut unchanged = Vec::with_capacity(ids.len());
    for (hash, listed_stamp) in JobHash::fetch(&redis, &queue, ids, fields).await?.into_iter().zip(stamps) {
        if hash.exists() && listed_stamp.is_none_or(|stamp| hash.stamp(&queue) == Some(stamp)) {
            unchanged.push(hash);
        }
    }
    Ok(unchanged)
}

/// The scores and ids in a reply to a command with `WITHSCORES`.
fn scored_members(reply: &Value) -> Vec<(f64, &[u8])> {
    let pairs = reply.items().chunks_exact(2);
    pairs.filter_map(|pair| Some((pair[1].text()?.parse().ok()?, pair[0].bytes()?))).collect()
}

/// Whether this is the entry that BullMQ 4 puts in `wait` to wake its workers. It is not a job.
fn is_marker(id: &[u8]) -> bool {
    id.starts_with(b"0:")
}
