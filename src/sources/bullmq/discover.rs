//! Finds queues. BullMQ keeps no list of them, so it takes a walk through the keys.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use foldhash::HashSet;
use futures_util::future::try_join_all;
use redis::{Value, cmd, pipe};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, sleep_until};

use super::letter::Letter;
use super::link::{Link, on};
use super::queue::Queue;
use super::reply::Reply;
use super::server::{explain, refused_command};
use super::stream::Info;
use crate::model::Name;
use crate::sources::{SourceConfig, SourceError};

/// Matches both `:meta` and `:events`, since a queue can have either without the other.
const PATTERN: &str = "*:[me][ev][te][an]*";
const KEYS_PER_STEP: usize = 1000;
/// A step costs Redis about a millisecond, so these are 2% and 0.5% of its time.
const STEP_PAUSE: Duration = Duration::from_millis(50);
const RELAXED_STEP_PAUSE: Duration = Duration::from_millis(200);
const PASS_INTERVAL: Duration = Duration::from_millis(500);
/// When a walk takes longer, the workers' connection names are the quicker way to a new queue.
const SLOW_PASS: Duration = Duration::from_secs(1);

pub enum Sighting {
    Queues(Vec<Queue>),
    /// Every queue that existed at the start has been reported.
    FirstPassDone,
}

/// The queues that a running watcher has found, which spares the daemon's audits and replays a walk of their own.
pub type Roster = Arc<Mutex<Weak<Mutex<HashSet<Name>>>>>;

pub struct Directory {
    link: Link,
    config: Arc<SourceConfig>,
    /// Queues that need not be reported again.
    reported: Arc<Mutex<HashSet<Name>>>,
    roster: Roster,
    /// The queues that envelopes come from, once they are known to be watched.
    watched_sources: Mutex<HashSet<Name>>,
    unreadable: Mutex<HashSet<Name>>,
}

/// Where a walk through every master's keys has got to.
#[derive(Default)]
struct Walk {
    master: usize,
    cursor: u64,
}

impl Directory {
    pub fn new(link: Link, config: Arc<SourceConfig>, roster: Roster) -> Self {
        let empty = Mutex::default;
        Self { link, config, reported: Arc::default(), roster, watched_sources: empty(), unreadable: empty() }
    }

    pub fn queue(&self, name: &str) -> Queue {
        Queue::named(name, &self.config.bullmq.envelope)
    }

    pub fn admits(&self, queue: &Queue) -> bool {
        let listed = &self.config.bullmq.queues;
        self.config.watches(&queue.label)
            && (listed.is_empty() || listed.iter().any(|name| queue.label == &**name || queue.base == &**name))
    }

    /// Every watched queue, from the roster or else from one walk at full speed.
    pub async fn all(&self) -> Result<Vec<Queue>, SourceError> {
        let roster = self.roster.lock().unwrap().upgrade();
        let mut walk = roster.is_none().then(Walk::default);
        let mut queues: Vec<_> =
            roster.map_or_else(Vec::new, |bases| bases.lock().unwrap().iter().map(|base| self.queue(base)).collect());
        while walk.is_some() {
            queues.extend(self.step(&mut walk).await?);
        }
        if queues.is_empty() && !self.unreadable.lock().unwrap().is_empty() {
            return Err(SourceError::Denied("the Redis user has no access to the keys of any queue".into()));
        }
        queues.sort_by(|a, b| a.label.cmp(&b.label));
        Ok(queues)
    }

    /// Reports each queue once, as it appears. It returns only on an error.
    pub async fn patrol(&self, sightings: UnboundedSender<Sighting>) -> SourceError {
        let report = |queues: Vec<Queue>| _ = queues.is_empty() || sightings.send(Sighting::Queues(queues)).is_ok();
        let mut first_pass = true;
        let mut lists_clients = true;
        let mut next_listing = Instant::now();
        loop {
            let started = Instant::now();
            let mut walk = Some(Walk::default());
            while walk.is_some() {
                match self.step(&mut walk).await {
                    Ok(queues) => report(queues),
                    Err(error) => return error,
                }
                let by_clients = lists_clients && started.elapsed() > SLOW_PASS;
                if by_clients && Instant::now() >= next_listing {
                    let asked = Instant::now();
                    match self.served_by_workers().await {
                        Ok(Some(queues)) => report(queues),
                        Ok(None) => lists_clients = false,
                        Err(error) => return error,
                    }
                    next_listing = asked + (asked.elapsed() * 50).clamp(SLOW_PASS, SLOW_PASS * 3);
                }
                if !first_pass && walk.is_some() {
                    sleep(if by_clients { RELAXED_STEP_PAUSE } else { STEP_PAUSE }).await;
                }
            }
            if std::mem::take(&mut first_pass) {
                *self.roster.lock().unwrap() = Arc::downgrade(&self.reported);
                _ = sightings.send(Sighting::FirstPassDone);
            }
            sleep_until(started + PASS_INTERVAL).await;
        }
    }

    /// Notes a queue that is followed already. False if it was reported before.
    pub fn claim(&self, queue: &Queue) -> bool {
        self.reported.lock().unwrap().insert(queue.base.clone())
    }

    /// Lets a queue that is gone be found again.
    pub fn release(&self, queue: &Queue) {
        self.reported.lock().unwrap().remove(&queue.base);
    }

    /// Whether dlqd counts the deaths of this queue itself, so that an envelope from it is only a copy.
    async fn counts_deaths_of(&self, base: &Name) -> Result<bool, SourceError> {
        if self.watched_sources.lock().unwrap().contains(base) {
            return Ok(true);
        }
        let queue = self.queue(base);
        let counted = !queue.holds_envelopes && self.admits(&queue) && self.exists(&queue).await?;
        if counted {
            self.watched_sources.lock().unwrap().insert(queue.base);
        }
        Ok(counted)
    }

    /// Drops the envelopes whose deaths are counted on their own queue, and tells whether there were any.
    pub async fn drop_copies(&self, letters: &mut Vec<Letter>) -> Result<bool, SourceError> {
        let origins: HashSet<_> = letters.iter().filter_map(|letter| letter.origin.clone()).collect();
        let before = letters.len();
        for origin in origins {
            if self.counts_deaths_of(&origin).await? {
                letters.retain(|letter| letter.origin.as_ref() != Some(&origin));
            }
        }
        Ok(letters.len() < before)
    }

    pub async fn is_paired(&self, queue: &Queue) -> Result<bool, SourceError> {
        for source in &queue.sources {
            if self.counts_deaths_of(source).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A job id or another program's key can end like a queue's key, so the content decides.
    pub async fn exists(&self, queue: &Queue) -> Result<bool, SourceError> {
        let scattered = self.link.slot(&queue.base) != self.link.slot(&queue.key("events"))
            || self.link.slot(&queue.base) != self.link.slot(&queue.key("meta"));
        if scattered || self.unreadable.lock().unwrap().contains(&queue.label) {
            return Ok(false);
        }
        let mut commands = pipe();
        commands.add_command(on(queue.key("meta"), "HMGET", "opts.maxLenEvents")).add_command(Info::command(queue));
        match self.link.master(queue).run(&mut commands).await {
            Ok(replies) => {
                let names_a_job = |end| {
                    let fields = replies[1].field(end).item(1);
                    fields.item(0).text() == Some("event") && fields.item(2).text() == Some("jobId")
                };
                Ok(*replies[0].item(0) != Value::Nil || names_a_job("first-entry") || names_a_job("last-entry"))
            }
            Err(error) if error.code() == Some("NOPERM") && refused_command(&error).is_none() => {
                let mut unreadable = self.unreadable.lock().unwrap();
                // The name is left out: a key that cannot be read may be anything, and may hold a user's id.
                if unreadable.is_empty() {
                    tracing::warn!(
                        "the Redis user has no access to some keys that may be queues; they are not watched"
                    );
                }
                if unreadable.len() < KEYS_PER_STEP {
                    unreadable.insert(queue.label.clone());
                }
                Ok(false)
            }
            Err(error) => Err(explain(&error, "looking for queues")),
        }
    }

    /// Takes one step, and ends the walk after the last.
    async fn step(&self, walk: &mut Option<Walk>) -> Result<Vec<Queue>, SourceError> {
        let (Some(mut at), true) = (walk.take(), self.config.bullmq.queues.is_empty()) else {
            return self.confirm(self.config.bullmq.queues.clone()).await;
        };
        let scan = on(at.cursor, "SCAN", ("MATCH", PATTERN, "COUNT", KEYS_PER_STEP));
        let page = self.link.masters()[at.master].call(scan).await.map_err(|e| explain(&e, "looking for queues"))?;
        at.cursor = page.item(0).text().and_then(|cursor| cursor.parse().ok()).unwrap_or_default();
        at.master += usize::from(at.cursor == 0);
        *walk = Some(at).filter(|at| at.master < self.link.masters().len());
        let keys = page.item(1).items().iter().filter_map(Reply::text);
        let bases = keys.filter_map(|key| key.strip_suffix(":meta").or_else(|| key.strip_suffix(":events")));
        self.confirm(bases.filter(|base| base.contains(':')).map(String::from).collect()).await
    }

    /// A worker names its connection `prefix:BASE64_NAME`, and may add `:w:ITS_NAME`. `None` if Redis will not tell.
    async fn served_by_workers(&self) -> Result<Option<Vec<Queue>>, SourceError> {
        let base = |name: &str| {
            let (prefix, encoded) = name.split(":w:").next()?.rsplit_once(':')?;
            Some(format!("{prefix}:{}", String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?))
        };
        let mut bases = Vec::new();
        for master in self.link.masters() {
            let mut listing = cmd("CLIENT");
            listing.arg("LIST");
            let Ok(clients) = master.call(listing).await else { return Ok(None) };
            let words = clients.text().unwrap_or_default().split(' ');
            bases.extend(words.filter_map(|word| base(word.strip_prefix("name=")?)));
        }
        self.confirm(bases).await.map(Some)
    }

    /// Of the candidates, those that are real, watched and new.
    async fn confirm(&self, mut names: Vec<String>) -> Result<Vec<Queue>, SourceError> {
        {
            let reported = self.reported.lock().unwrap();
            names.retain(|name| !reported.contains(&**name));
        }
        names.sort_unstable();
        names.dedup();
        let mut queues: Vec<_> = names.iter().map(|name| self.queue(name)).collect();
        queues.retain(|queue| self.admits(queue) && !self.reported.lock().unwrap().contains(&queue.base));
        let mut real = Vec::new();
        for few in queues.chunks(32) {
            real.extend(try_join_all(few.iter().map(|queue| self.exists(queue)).collect::<Vec<_>>()).await?);
        }
        Ok(queues
            .into_iter()
            .zip(real)
            .filter(|(queue, real)| *real && self.claim(queue))
            .map(|found| found.0)
            .collect())
    }
}
