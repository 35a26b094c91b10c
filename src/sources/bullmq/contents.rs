//! What a dead letter queue holds now: how much, since when, and which jobs.

use futures_util::{Stream, StreamExt, stream};
use redis::{Cmd, Pipeline, Value, pipe};

use super::job::{Fields, Job, plausible};
use super::letter::Letter;
use super::link::{Link, on};
use super::queue::Queue;
use super::reply::Reply;
use super::stream::{Entry, Info, StreamId};
use crate::model::{Inflow, QueueState, Span, Time};
use crate::sources::SourceError;

/// A page of this many jobs with their stacks holds Redis for about a millisecond.
const JOBS_PER_PAGE: usize = 250;
const PAGES_AHEAD: usize = 4;
const IDS_PER_COMMAND: usize = 1000;
const IDS_PER_CHUNK: usize = 20_000;
const OVERLAP: usize = 10;

/// A list or sorted set of job ids.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    List(&'static str),
    Set(&'static str),
}

const FAILED: Place = Place::Set("failed");
const ENVELOPE_PLACES: [Place; 5] =
    [Place::List("wait"), Place::List("paused"), Place::Set("prioritized"), Place::Set("delayed"), FAILED];

pub struct Member {
    pub id: Vec<u8>,
    /// For a failed job, its `Letter::stamp`.
    pub stamp: Option<i64>,
}

/// A queue's stream and depth at one instant.
pub struct Gauge {
    pub stream: Option<Info>,
    pub depth: u64,
    /// The first job of each place that has one.
    heads: Vec<Vec<u8>>,
    /// The oldest dead letter is sure to be among the heads.
    ordered: bool,
}

/// The oldest dead letter, which is read again only when it may be another.
#[derive(Default)]
pub struct Oldest {
    heads: Vec<Vec<u8>>,
    at: Option<Time>,
    estimated: bool,
    expires_at: Option<Time>,
}

/// Lists the ids in a queue's places, a bounded chunk at a time. An id may come twice.
pub struct Members<'a> {
    link: &'a Link,
    queue: &'a Queue,
    places: &'a [Place],
    position: usize,
    /// In a set, the score and id of the last member that was listed.
    last: Option<(f64, Vec<u8>)>,
}

fn places(queue: &Queue) -> &'static [Place] {
    if queue.holds_envelopes { &ENVELOPE_PLACES } else { &[FAILED] }
}

impl Place {
    pub fn size(self, queue: &Queue) -> Cmd {
        let (command, key) = match self {
            Self::List(name) => ("LLEN", name),
            Self::Set(name) => ("ZCARD", name),
        };
        on(queue.key(key), command, None::<u8>)
    }

    /// The `count` ids that are next in line, or oldest.
    pub fn head(self, queue: &Queue, count: usize) -> Cmd {
        match self {
            Self::List(name) => on(queue.key(name), "LRANGE", (-(count as i64), -1)),
            Self::Set(name) => on(queue.key(name), "ZRANGE", (0, count - 1)),
        }
    }
}

/// The job ids in replies that are lists of them.
pub fn ids_in(replies: Vec<Value>) -> impl Iterator<Item = Vec<u8>> {
    replies.into_iter().flat_map(Reply::into_items).filter_map(Reply::into_bytes).filter(|id| !is_marker(id))
}

/// BullMQ 4 wakes its workers with an entry in `wait` that is no job.
fn is_marker(id: &[u8]) -> bool {
    id.starts_with(b"0:")
}

impl Gauge {
    /// Takes the gauge, and the reply to `also`, in one transaction.
    pub async fn read(link: &Link, queue: &Queue, also: Option<Cmd>) -> Result<(Self, Value), SourceError> {
        let mut commands: Pipeline = pipe();
        commands.atomic().add_command(Info::command(queue));
        for place in places(queue) {
            commands.add_command(place.size(queue)).add_command(place.head(queue, 2));
        }
        if let Some(command) = also {
            commands.add_command(command);
        }
        let mut replies = link.run(queue, &mut commands).await?.into_iter();
        let mut next = || replies.next().unwrap_or_default();
        let mut gauge = Self { stream: Info::parse(&next()), depth: 0, heads: Vec::new(), ordered: true };
        for place in places(queue) {
            let size = next().count().unwrap_or_default();
            let head = next();
            let listed = head.items().len();
            let mut ids: Vec<_> = ids_in(vec![head]).collect();
            gauge.depth += size.saturating_sub((listed - ids.len()) as u64);
            gauge.ordered &= size == 0 || !queue.holds_envelopes || matches!(place, Place::List(_));
            gauge.heads.extend(if matches!(place, Place::List(_)) { ids.pop() } else { ids.into_iter().next() });
        }
        Ok((gauge, next()))
    }

    pub fn state(&self, queue: &Queue, oldest: &Oldest, paired: bool) -> QueueState {
        let (inflow, sees) = match (queue.holds_envelopes, paired) {
            (true, true) => (Inflow::Elsewhere, "depth and age; its dead letters are counted on their own queue"),
            (true, false) => (Inflow::Exact, "every envelope, with its job type and error"),
            (false, _) => (Inflow::Exact, "every dead letter, with its job type, error and replays"),
        };
        QueueState {
            queue: queue.label.clone(),
            depth: Some(self.depth),
            oldest_at: oldest.at,
            oldest_estimated: oldest.at.is_some() && (oldest.estimated || !self.ordered),
            expires_at: oldest.expires_at,
            inflow,
            cover_seconds: self.stream.and_then(|info| info.cover_seconds()),
            sees: sees.into(),
            ..QueueState::default()
        }
    }
}

impl Oldest {
    /// With `recheck` it reads even if the ids are the same, since a job can die again.
    pub async fn update(
        &mut self,
        link: &Link,
        queue: &Queue,
        gauge: &Gauge,
        recheck: bool,
    ) -> Result<(), SourceError> {
        let same = self.heads == gauge.heads;
        if same && !recheck {
            return Ok(());
        }
        let jobs = Job::fetch(link, queue, gauge.heads.clone(), &["finishedOn", "timestamp", "opts"]).await?;
        let oldest = jobs.iter().filter_map(|job| Some((Letter::stamp(queue, job)?, job))).min_by_key(|o| o.0);
        let now = Time::now();
        let known = oldest.and_then(|(stamp, _)| plausible(stamp)).filter(|&at| at <= now);
        let retention = oldest.and_then(|(_, job)| job.options()["removeOnFail"]["age"].as_i64());
        *self = Self {
            // Failing a usable time, it is at least as old as dlqd's first sight of it.
            at: known.or(self.at.filter(|_| same)).or(Some(now)).filter(|_| gauge.depth > 0),
            estimated: known.is_none(),
            expires_at: known
                .zip(retention)
                .filter(|_| !queue.holds_envelopes)
                .map(|(at, age)| at + Span::from_secs(age)),
            // A job that left before it could be read is tried again.
            heads: if oldest.is_some() || same { gauge.heads.clone() } else { Vec::new() },
        };
        Ok(())
    }
}

impl<'a> Members<'a> {
    pub fn new(link: &'a Link, queue: &'a Queue) -> Self {
        Self { link, queue, places: places(queue), position: 0, last: None }
    }

    pub async fn next_chunk(&mut self) -> Result<Option<Vec<Member>>, SourceError> {
        let mut chunk = Vec::new();
        while let Some(&place) = self.places.first()
            && chunk.len() < IDS_PER_CHUNK
        {
            let goes_on = match place {
                Place::List(name) => self.read_list(name, &mut chunk).await?,
                Place::Set(name) => self.read_set(name, &mut chunk).await?,
            };
            if !goes_on {
                self.places = &self.places[1..];
                self.position = 0;
                self.last = None;
            }
        }
        Ok((!chunk.is_empty()).then_some(chunk))
    }

    /// From the newest end, so that arrivals and departures cause repeats and never skips.
    async fn read_list(&mut self, name: &str, chunk: &mut Vec<Member>) -> Result<bool, SourceError> {
        let page = on(self.queue.key(name), "LRANGE", (self.position, self.position + IDS_PER_COMMAND - 1));
        let page = self.link.call(self.queue, page).await?;
        let full = page.items().len() == IDS_PER_COMMAND;
        chunk.extend(ids_in(vec![page]).map(|id| Member { id, stamp: None }));
        self.position += IDS_PER_COMMAND;
        Ok(full)
    }

    /// By rank, which costs Redis far less than `ZSCAN`. Removals shift ranks, so a page counts only if it
    /// reaches back to the last member that was seen.
    async fn read_set(&mut self, name: &'static str, chunk: &mut Vec<Member>) -> Result<bool, SourceError> {
        let start = self.position.saturating_sub(OVERLAP);
        let page = on(self.queue.key(name), "ZRANGE", (start, start + IDS_PER_COMMAND - 1, "WITHSCORES"));
        let page = self.link.call(self.queue, page).await?;
        let pairs = page.items().chunks_exact(2);
        let members: Vec<_> =
            pairs.filter_map(|pair| Some((pair[1].text()?.parse::<f64>().ok()?, pair[0].bytes()?))).collect();
        let last = self.last.as_ref().map(|(score, id)| (*score, &id[..]));
        let seen = members.partition_point(|member| Some(*member) <= last);
        if seen == 0 && start > 0 {
            self.position = self.position.saturating_sub(IDS_PER_COMMAND - OVERLAP);
            return Ok(true);
        }
        let stamped = Place::Set(name) == FAILED && !self.queue.holds_envelopes;
        let member = |&(score, id): &(f64, &[u8])| Member { id: id.to_vec(), stamp: stamped.then_some(score as i64) };
        chunk.extend(members[seen..].iter().map(member));
        self.last = members[seen..].last().map(|&(score, id)| (score, id.to_vec())).or(self.last.take());
        self.position = start + members.len();
        Ok(members.len() == IDS_PER_COMMAND)
    }
}

/// Tries each kind of read once, so that a missing permission is named at the start and not during an incident.
pub async fn prove_access(link: &Link, queue: &Queue) -> Result<(), SourceError> {
    Gauge::read(link, queue, Some(Entry::command(queue, StreamId::default(), StreamId::default()))).await?;
    let mut commands = pipe();
    commands.cmd("XREAD").arg(("STREAMS", queue.key("events"), "$"));
    commands.add_command(Place::List("wait").head(queue, 1));
    link.run(queue, &mut commands).await.map(drop)
}

/// Every dead letter of a queue, once.
pub async fn all_members(link: &Link, queue: &Queue) -> Result<Vec<Member>, SourceError> {
    let mut members = Members::new(link, queue);
    let mut all = Vec::new();
    while let Some(chunk) = members.next_chunk().await? {
        all.extend(chunk);
    }
    all.sort_unstable_by(|a, b| (a.stamp, a.id.len(), &a.id).cmp(&(b.stamp, b.id.len(), &b.id)));
    all.dedup_by(|a, b| a.id == b.id);
    Ok(all)
}

/// Fetches the members' hashes, a few pages ahead of the reader. Those that have left since they were listed drop out.
pub fn jobs_of<'a>(
    link: &'a Link,
    queue: &'a Queue,
    members: Vec<Member>,
    fields: Fields,
) -> impl Stream<Item = Result<Vec<Job>, SourceError>> + Send + Unpin + 'a {
    let mut members = members.into_iter();
    let pages = std::iter::from_fn(move || {
        let (ids, stamps): (Vec<_>, Vec<_>) = members.by_ref().take(JOBS_PER_PAGE).map(|m| (m.id, m.stamp)).unzip();
        (!ids.is_empty()).then_some(async move {
            let jobs = Job::fetch(link, queue, ids, fields).await?.into_iter().zip(stamps);
            let unchanged = |(job, stamp): &(Job, Option<i64>)| {
                job.exists() && stamp.is_none_or(|stamp| job.get("finishedOn").number() == Some(stamp))
            };
            Ok(jobs.filter(unchanged).map(|(job, _)| job).collect())
        })
    });
    stream::iter(pages).buffered(PAGES_AHEAD).boxed()
}
