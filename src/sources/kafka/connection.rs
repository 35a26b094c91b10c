//! Blocking questions to a cluster, each with a timeout and an error that names the cause.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::native::{End, Event, Handle, Kind, Place, Request, Settings};
use super::record::Record;
use super::worker::Worker;
use crate::sources::SourceError;

const TIMEOUT: Duration = Duration::from_secs(10);
/// librdkafka calls a broker down before it has tried its other addresses, such as both of localhost.
const CONNECT_GRACE: Duration = Duration::from_secs(2);
/// A read fails when no record comes for this long.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon a wait notices that it was cancelled.
pub const TICK: Duration = Duration::from_millis(100);
const STREAMED_BYTES: usize = 512 << 10;

/// A topic and a partition of it.
pub type Part = (String, i32);

/// Partitions, and which of their offsets to read.
pub type Ranges = BTreeMap<Part, Range<i64>>;

pub type Client = Worker<Connection>;

pub struct Connection {
    handle: Handle,
    servers: String,
    cancel: CancellationToken,
}

pub struct Listing {
    pub brokers: Vec<i32>,
    pub topics: BTreeMap<String, Shape>,
}

#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub partitions: i32,
    /// The partitions that have a leader now.
    pub led: Vec<i32>,
    pub replicas: usize,
}

impl Listing {
    /// The topic's partitions that have a leader.
    pub fn parts(&self, topic: &str) -> Vec<Part> {
        self.topics.get(topic).iter().flat_map(|shape| &shape.led).map(|&index| (topic.to_owned(), index)).collect()
    }
}

pub struct Group {
    pub name: String,
    pub idle: bool,
}

pub fn handle(config: &ClientConfig) -> Result<Handle, SourceError> {
    config.create().map(Handle::new).map_err(refused_settings)
}

pub fn refused_settings(error: KafkaError) -> SourceError {
    SourceError::Config(match error {
        KafkaError::ClientCreation(reason) => format!("cannot set up the Kafka client: {reason}"),
        // Any other message would quote a value.
        _ => "cannot set up the Kafka client: a setting is not valid".into(),
    })
}

pub fn denied(operation: &str, resource: &str, name: &str) -> SourceError {
    SourceError::Denied(format!("the Kafka user lacks the {operation} permission on the {resource} {name}"))
}

/// Why a partition cannot be read.
pub fn unreadable(Place { topic, partition, code, .. }: &Place) -> SourceError {
    match code {
        Code::TopicAuthorizationFailed => denied("Read", "topic", topic),
        _ => SourceError::Unavailable(format!("cannot read partition {partition} of {topic}: {code}")),
    }
}

impl Client {
    pub async fn connect(config: ClientConfig) -> Result<Self, SourceError> {
        Self::start(move |cancel| {
            let servers = config.get("bootstrap.servers").unwrap_or_default().to_owned();
            Ok(Connection { handle: handle(&config)?, servers, cancel })
        })
        .await
    }

    /// `Connection::read` for a caller whose `each` cannot move to another thread.
    pub async fn stream(&self, ranges: Ranges, mut each: impl FnMut(&Record<'_>)) -> Result<(), SourceError> {
        let (sender, mut batches) = mpsc::channel(2);
        let reading = self.call(move |connection| {
            let mut batch = Vec::new();
            let mut bytes = 0;
            connection.read(ranges, |record| {
                let values = record.headers.iter().map(|header| &header.value).chain([&record.key, &record.value]);
                bytes += values.map(|value| 64 + value.as_deref().map_or(0, <[u8]>::len)).sum::<usize>();
                batch.push(record.into_owned());
                if bytes >= STREAMED_BYTES {
                    bytes = 0;
                    sender.blocking_send(std::mem::take(&mut batch)).map_err(|_| SourceError::Stopping)?;
                }
                Ok(())
            })?;
            sender.blocking_send(batch).map_err(|_| SourceError::Stopping)
        });
        while let Some(batch) = batches.recv().await {
            batch.iter().for_each(&mut each);
        }
        reading.await
    }
}

impl Connection {
    /// Names no topic, so it cannot create one.
    pub fn listing(&self) -> Result<Listing, SourceError> {
        let metadata = self.metadata()?;
        let topics = metadata.topics().iter().map(|topic| {
            let partitions = topic.partitions();
            let shape = Shape {
                partitions: partitions.len() as i32,
                led: partitions.iter().filter(|it| it.leader() >= 0).map(|it| it.id()).collect(),
                replicas: partitions.iter().map(|it| it.replicas().len()).min().unwrap_or(0),
            };
            (topic.name().to_owned(), shape)
        });
        Ok(Listing { brokers: metadata.brokers().iter().map(|it| it.id()).collect(), topics: topics.collect() })
    }

    /// The call says only that it timed out, so it is made in parts, with a look for the reason after each.
    fn metadata(&self) -> Result<Metadata, SourceError> {
        let mut trouble = None;
        let began = Instant::now();
        let mut error = String::new();
        for wait in [CONNECT_GRACE / 2, CONNECT_GRACE / 2, TIMEOUT - CONNECT_GRACE] {
            self.check_cancelled()?;
            if self.drain(&mut trouble)? && began.elapsed() >= CONNECT_GRACE {
                break;
            }
            match self.handle.consumer.fetch_metadata(None, wait) {
                Ok(metadata) => return Ok(metadata),
                Err(failure) => error = failure.to_string(),
            }
        }
        self.drain(&mut trouble)?;
        self.cancel.cancel();
        Err(self.failed("connecting", trouble.unwrap_or(error)))
    }

    /// A topic that has just been deleted is left out.
    pub fn topic_ids(&self, topics: &[&str]) -> Result<BTreeMap<String, String>, SourceError> {
        let mut ids = BTreeMap::new();
        for (topic, id) in self.ask("describing topics", &Request::TopicIds(topics), |event| event.topic_ids())? {
            match id {
                Ok(id) => _ = ids.insert(topic, id),
                Err(Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed) => {}
                Err(code) => return Err(self.failed(&format!("describing {topic}"), code)),
            }
        }
        Ok(ids)
    }

    /// From each partition's first offset to its end. One that does not answer is left out.
    pub fn bounds(&self, parts: &[Part], end: End) -> Result<Ranges, SourceError> {
        let edge = |edge| {
            let places =
                self.ask("listing offsets", &Request::Offsets(&list(parts, edge), end), |event| event.offsets())?;
            Ok::<_, SourceError>(known_offsets(places))
        };
        let starts = edge(Offset::Beginning)?;
        let mut ends = edge(Offset::End)?;
        Ok(starts.into_iter().filter_map(|(part, start)| ends.remove(&part).map(|end| (part, start..end))).collect())
    }

    pub fn committed(&self, group: &str, parts: &[Part]) -> Result<BTreeMap<Part, i64>, SourceError> {
        if parts.is_empty() {
            return Ok(BTreeMap::new());
        }
        let request = Request::Committed { group, partitions: &list(parts, Offset::Invalid) };
        let doing = format!("reading the offsets of the group {group}");
        let answer = self.exchange(&doing, &request, |event| match event.code() {
            Code::NoError => event.committed(),
            code => Err(code),
        })?;
        match answer {
            Ok(places) => Ok(known_offsets(places)),
            Err(Code::GroupIdNotFound) => Ok(BTreeMap::new()),
            Err(Code::GroupAuthorizationFailed) => Err(denied("Describe", "group", group)),
            Err(code) => Err(self.failed(&doing, code)),
        }
    }

    /// The groups that the user may describe.
    pub fn groups(&self) -> Result<Vec<Group>, SourceError> {
        let list = self.handle.consumer.fetch_group_list(None, TIMEOUT);
        let list = list.map_err(|error| self.failed("listing groups", error))?;
        Ok(list.groups().iter().map(|it| Group { name: it.name().to_owned(), idle: it.state() == "Empty" }).collect())
    }

    /// A topic or broker whose settings the user may not see is left out.
    pub fn configs(
        &self,
        of_broker: bool,
        names: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Settings>, SourceError> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let found = self.ask("reading settings", &Request::Configs { of_broker, names, keys }, |it| it.configs())?;
        Ok(found.into_iter().filter_map(|(name, settings)| Some((name, settings.ok()?))).collect())
    }

    /// Passes on the committed records in the ranges, in order within each partition.
    pub fn read(
        &mut self,
        mut ranges: Ranges,
        mut each: impl FnMut(Record<'_>) -> Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        ranges.retain(|_, range| !range.is_empty());
        let starts = ranges.into_iter().map(|(part, range)| (part, (Offset::Offset(range.start), range.end)));
        self.read_from(starts.collect(), &mut each)
    }

    /// Fails unless the user may read the partitions.
    pub fn try_reading(&mut self, parts: Vec<Part>) -> Result<(), SourceError> {
        self.read_from(parts.into_iter().map(|part| (part, (Offset::End, 0))).collect(), &mut |_| Ok(()))
    }

    fn read_from(
        &mut self,
        mut open: BTreeMap<Part, (Offset, i64)>,
        each: &mut dyn FnMut(Record<'_>) -> Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        for ((topic, partition), (start, _)) in &open {
            self.handle.fetch(topic, *partition, *start);
        }
        let mut heard = Instant::now();
        let mut part = Part::default();
        let mut step = |connection: &mut Self| {
            connection.check_cancelled()?;
            let mut done = false;
            let mut overtaken = false;
            if let Some(event) = connection.handle.poll(TICK) {
                if let Some(record) = event.record() {
                    (*record.topic).clone_into(&mut part.0);
                    part.1 = record.partition;
                    let end = open.get(&part).map_or(0, |&(_, end)| end);
                    done = record.offset + 1 >= end;
                    if record.offset < end {
                        each(record)?;
                    }
                    heard = Instant::now();
                } else if let Some(place) = matches!(event.kind(), Kind::Error).then(|| event.place()).flatten() {
                    match place.code {
                        Code::PartitionEOF => done = true,
                        Code::AutoOffsetReset => overtaken = true,
                        _ => return Err(unreadable(&place)),
                    }
                    part = (place.topic, place.partition);
                    heard = Instant::now();
                }
            }
            if overtaken && let Some((start, _)) = open.get_mut(&part) {
                // Retention has deleted what was next, or else the log has shrunk and there is no more.
                let first = connection.first_offset(&part)?;
                done = !matches!(*start, Offset::Offset(offset) if offset < first);
                *start = Offset::Offset(first);
                connection.handle.fetch(&part.0, part.1, *start);
            }
            if done {
                connection.handle.stop(&part.0, part.1);
                open.remove(&part);
            }
            match open.keys().next() {
                Some((topic, _)) if heard.elapsed() > READ_TIMEOUT => {
                    Err(connection.failed(&format!("reading {topic}"), "timed out"))
                }
                next => Ok(next.is_some()),
            }
        };
        let mut going = Ok(true);
        while matches!(going, Ok(true)) {
            going = step(self);
        }
        self.handle.stop_all();
        going.map(drop)
    }

    /// Unlike `bounds`, it leaves fetched records where they are.
    fn first_offset(&self, (topic, partition): &Part) -> Result<i64, SourceError> {
        let marks = self.handle.consumer.fetch_watermarks(topic, *partition, TIMEOUT);
        marks.map(|(first, _)| first).map_err(|error| self.failed(&format!("reading {topic}"), error))
    }

    fn ask<T>(&self, doing: &str, request: &Request<'_>, read: impl Fn(&Event<'_>) -> T) -> Result<T, SourceError> {
        self.exchange(doing, request, |event| match event.code() {
            Code::NoError => Ok(read(event)),
            _ => Err(self.failed(doing, event.reason())),
        })?
    }

    /// After an error the answer may still come, so the connection must not be asked again.
    fn exchange<T>(
        &self,
        doing: &str,
        request: &Request<'_>,
        read: impl Fn(&Event<'_>) -> T,
    ) -> Result<T, SourceError> {
        self.check_cancelled()?;
        // Trouble from before the question says nothing about now, unless the password is wrong.
        let mut trouble = None;
        let began = Instant::now();
        self.drain(&mut trouble)?;
        self.handle.request(request, TIMEOUT);
        loop {
            self.check_cancelled()?;
            let Some(event) = self.handle.poll(TICK) else { continue };
            match (event.kind(), event.code()) {
                (Kind::Error, Code::AllBrokersDown) if began.elapsed() < CONNECT_GRACE => {}
                (Kind::Answer, Code::OperationTimedOut) | (Kind::Error, Code::AllBrokersDown) => {
                    self.cancel.cancel();
                    return Err(self.failed(doing, trouble.unwrap_or_else(|| event.reason())));
                }
                (Kind::Answer, _) => return Ok(read(&event)),
                _ => self.note(&event, &mut trouble)?,
            }
        }
    }

    /// Returns whether every broker was reported to be down.
    fn drain(&self, trouble: &mut Option<String>) -> Result<bool, SourceError> {
        let mut all_down = false;
        while let Some(event) = self.handle.poll(Duration::ZERO) {
            self.note(&event, trouble)?;
            all_down |= event.code() == Code::AllBrokersDown;
        }
        Ok(all_down)
    }

    fn note(&self, event: &Event<'_>, trouble: &mut Option<String>) -> Result<(), SourceError> {
        match (event.kind(), event.code()) {
            (Kind::Error, Code::Authentication | Code::SaslAuthenticationFailed) => {
                self.cancel.cancel();
                return Err(SourceError::Denied(format!("Kafka refused the credentials: {}", event.reason())));
            }
            (Kind::Error, code) if code != Code::AllBrokersDown => *trouble = Some(event.reason()),
            _ => {}
        }
        Ok(())
    }

    fn check_cancelled(&self) -> Result<(), SourceError> {
        if self.cancel.is_cancelled() { Err(self.failed("asking", "the connection is closed")) } else { Ok(()) }
    }

    fn failed(&self, doing: &str, reason: impl std::fmt::Display) -> SourceError {
        SourceError::Unavailable(format!("Kafka at {}: {doing}: {reason}", self.servers))
    }
}

fn list(parts: &[Part], offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::with_capacity(parts.len());
    for (topic, partition) in parts {
        _ = list.add_partition(topic, *partition).set_offset(offset);
    }
    list
}

fn known_offsets(places: Vec<Place>) -> BTreeMap<Part, i64> {
    let known = places.into_iter().filter(|place| place.code == Code::NoError && place.offset >= 0);
    known.map(|place| ((place.topic, place.partition), place.offset)).collect()
}
