//! Which consumer groups read a topic, and how far they have come.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::tokens::{Audience, Receipt};
use crate::sources::kafka::connection::{Client, Connection, Part};
use crate::sources::kafka::native::End;
use crate::sources::{Feed, SourceError};

/// Finding a topic's readers asks every group of the cluster, so the answer is kept this long.
const FRESH: Duration = Duration::from_secs(5);

type Committed = BTreeMap<Part, i64>;

#[derive(Default)]
pub struct Groups {
    topics: BTreeMap<String, Readers>,
    /// By topic, the groups whose replays are followed. Their lag is the one that matters.
    followed: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone)]
pub struct Readers {
    /// The groups with committed offsets on the topic.
    pub names: Vec<String>,
    parts: Vec<Part>,
    found: Instant,
}

/// The offsets of the groups that may be the one to run a replayed record.
pub struct Progress(Vec<Committed>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Consumed {
    Yes,
    NotYet,
    /// No group reads the topic, or several do and not all have.
    CannotTell,
}

impl Groups {
    pub async fn readers(&mut self, client: &Client, topic: &str) -> Result<Readers, SourceError> {
        if let Some(readers) = self.topics.get(topic).filter(|readers| readers.found.elapsed() < FRESH) {
            return Ok(readers.clone());
        }
        let name = topic.to_owned();
        let readers = client.call(move |connection| find_readers(connection, &name)).await?;
        self.topics.insert(topic.to_owned(), readers.clone());
        Ok(readers)
    }

    /// Of the group that failed or, where that is not the one to follow, of every reader.
    pub async fn offsets(
        &mut self,
        client: &Client,
        feed: &Feed,
        audience: &Audience,
    ) -> Result<Progress, SourceError> {
        let Readers { mut names, parts, .. } = self.readers(client, &audience.topic).await?;
        let failed = |name: &String| audience.group == Some(feed.identity(name).0);
        // When the group that failed cannot be seen, a bystander's progress must not pass for success.
        if names.iter().any(failed) || (audience.is_origin && audience.group.is_some()) {
            names.retain(failed);
            self.followed.entry(audience.topic.clone()).or_default().extend(names.clone());
        }
        client.call(move |connection| committed(connection, &names, &parts).map(Progress)).await
    }

    /// `None` when it is not known whose lag counts.
    pub async fn lag(&mut self, client: &Client, topic: &str) -> Result<Option<u64>, SourceError> {
        let Readers { mut names, parts, .. } = self.readers(client, topic).await?;
        if names.len() > 1 {
            names.retain(|name| self.followed.get(topic).is_some_and(|followed| followed.contains(name)));
        }
        let lag = move |connection: &mut Connection| {
            let groups = committed(connection, &names, &parts)?;
            let bounds = connection.bounds(&parts, End::Stable)?;
            let behind =
                |(part, &offset): (&Part, &i64)| bounds.get(part).map_or(0, |it| it.end - offset.max(it.start));
            Ok(groups.iter().map(|group| group.iter().map(|at| behind(at).max(0) as u64).sum()).max())
        };
        client.call(lag).await
    }
}

impl Progress {
    pub fn consumed(&self, receipt: &Receipt) -> Consumed {
        let part = (receipt.audience.topic.clone(), receipt.partition);
        let passed = |group: &Committed| group.get(&part).is_some_and(|&next| next > receipt.offset);
        match (self.0.len(), self.0.iter().all(passed)) {
            (1.., true) => Consumed::Yes,
            (1, false) => Consumed::NotYet,
            _ => Consumed::CannotTell,
        }
    }
}

fn committed(connection: &Connection, groups: &[String], parts: &[Part]) -> Result<Vec<Committed>, SourceError> {
    groups.iter().map(|group| connection.committed(group, parts)).collect()
}

fn find_readers(connection: &Connection, topic: &str) -> Result<Readers, SourceError> {
    let parts = connection.listing()?.parts(topic);
    let mut names = Vec::new();
    for group in connection.groups()? {
        // A group that cannot be asked may be a reader, and passing it over would hide it from the plan.
        if !connection.committed(&group.name, &parts)?.is_empty() {
            names.push(group.name);
        }
    }
    names.sort();
    Ok(Readers { names, parts, found: Instant::now() })
}
