//! Tests that call the Kafka replayer directly. Its ledger is in memory, and can fail at a chosen commit.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use dlqd::testing::{
    Batch, Candidate, Classifier, Delivery, Feed, HashKey, Intake, Item, Known, Name, Replayer, Selector, SourceConfig,
    SourceError, Store, Survey, Time, open_source,
};
use rdkafka::Message;
use rdkafka::message::Headers;

use super::apps::app;
use super::broker::{Broker, SecureListeners};
use super::counts::send_with_header;
use super::records::{HOUR, TestRecord, now};
use crate::support::{eventually, unique};

#[derive(Default)]
struct MemoryLedger {
    saved: Mutex<BTreeMap<String, String>>,
    /// The next commit of a key with this prefix fails, as if dlqd had died just before it.
    crash_at: Mutex<Option<&'static str>>,
}

#[async_trait]
impl Store for MemoryLedger {
    async fn commit(&self, _: &Name, batch: Batch) -> Result<(), SourceError> {
        let crashes = |prefix: &mut &str| batch.saves.iter().any(|(key, _)| key.starts_with(*prefix));
        if self.crash_at.lock().unwrap().take_if(crashes).is_some() {
            return Err(SourceError::Stopping);
        }
        let mut saved = self.saved.lock().unwrap();
        for (key, value) in batch.saves {
            saved.remove(&key);
            saved.extend(value.map(|value| (key, value)));
        }
        Ok(())
    }

    async fn saved(&self, _: &Name) -> Result<BTreeMap<String, String>, SourceError> {
        Ok(self.saved.lock().unwrap().clone())
    }

    async fn known(&self, _: &Name, _: Time) -> Result<Known, SourceError> {
        Ok(Known::default())
    }
}

/// A work topic, its dead letter topic, and a ledger.
struct ReplayFixture {
    broker: &'static Broker,
    origin: String,
    queue: String,
    url: String,
    ledger: Arc<MemoryLedger>,
}

impl ReplayFixture {
    async fn new(origin_settings: &[(&str, &str)]) -> Self {
        let broker = Broker::shared().await;
        let origin = unique("orders");
        let queue = format!("{origin}-dlt");
        broker.create(&origin, 3, origin_settings).await;
        broker.create(&queue, 1, &[]).await;
        Self { broker, url: broker.url(&queue), origin, queue, ledger: Arc::default() }
    }

    fn add_dead_letters(&self, offsets: std::ops::Range<i64>) {
        self.broker.send(&self.queue, offsets.map(|offset| TestRecord::spring(&self.origin, offset)));
    }

    /// Opens a replayer that shares only the ledger with earlier ones, as after a restart.
    async fn open(&self, target: Option<&str>) -> Box<dyn Replayer> {
        let name = Name::from("main");
        let intake = Intake::new(Classifier::new(&Default::default()).unwrap());
        let feed = Feed::new(name.clone(), self.ledger.clone(), intake, HashKey::default(), Time::now());
        open_source(&name, &SourceConfig::from_url(&self.url))
            .unwrap()
            .replayer(&self.queue, target, feed)
            .await
            .unwrap()
    }

    /// What can be replayed, and why the rest cannot.
    async fn plan(&self, target: Option<&str>) -> (Vec<Item>, Vec<String>, Survey) {
        let mut all = TakeAll::default();
        let survey = self.open(target).await.survey(&mut all).await.unwrap();
        (all.items, all.obstacles, survey)
    }
}

#[derive(Default)]
struct TakeAll {
    items: Vec<Item>,
    obstacles: Vec<String>,
}

impl Selector for TakeAll {
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool {
        match candidate.obstacle {
            Some(obstacle) => self.obstacles.push(obstacle.to_owned()),
            None => self.items.push(Item { replay_id: unique("r"), locator: candidate.locator.into(), resent: false }),
        }
        true
    }

    fn needs_contents(&self) -> bool {
        false
    }
}

fn done(deliveries: Vec<Delivery>) -> Vec<bool> {
    deliveries.iter().map(|delivery| matches!(delivery, Delivery::Done { .. })).collect()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn bytes_key_partition_and_user_headers_arrive_unchanged() {
    let fixture = ReplayFixture::new(&[]).await;
    let mut first = TestRecord::spring(&fixture.origin, 0).keyed([0, 0xff]).stamped(now() - HOUR);
    first =
        first.header("trace", [0xfe]).header("trace", "").header("kafka_dlt-original-partition", 2i32.to_be_bytes());
    first = first.header("dlqd-replay-id", "earlier").header("dlqd-replay-count", "1");
    first.headers.push(("nothing".into(), None));
    first.value = Some((0..=255).collect());
    let empty = TestRecord { value: Some(Vec::new()), ..TestRecord::spring(&fixture.origin, 1).keyed("") };
    let null = TestRecord { value: None, ..TestRecord::spring(&fixture.origin, 2) };
    fixture.broker.send(&fixture.queue, [first.clone(), empty, null]);
    let (items, ..) = fixture.plan(None).await;
    let since = now();
    assert_eq!(done(fixture.open(None).await.send(&items).await.unwrap()), [true; 3]);

    let copy = fixture.broker.read(&fixture.origin, 2).remove(0);
    assert_eq!((copy.key(), copy.payload()), (first.key.as_deref(), first.value.as_deref()));
    let headers: Vec<_> = copy.headers().unwrap().iter().map(|header| (header.key, header.value)).collect();
    let own = [("dlqd-replay-id", Some(items[0].replay_id.as_bytes())), ("dlqd-replay-count", Some(b"2"))];
    assert_eq!(headers, [("trace", Some(&[0xfe][..])), ("trace", Some(&[])), ("nothing", None), own[0], own[1]]);
    assert!(copy.timestamp().to_millis().unwrap() >= since);
    let rest = fixture.broker.read(&fixture.origin, 0);
    assert_eq!(
        [rest[0].key(), rest[0].payload(), rest[1].key(), rest[1].payload()],
        [Some(&[][..]), Some(&[]), None, None]
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_record_without_an_origin_needs_a_target_and_keeps_even_a_binary_header_name() {
    let fixture = ReplayFixture::new(&[]).await;
    send_with_header(fixture.broker, &fixture.queue, b"\xff\xfe=\xfd");
    assert_eq!(fixture.plan(None).await.1, ["it does not name its original topic: give a target"]);
    let (items, ..) = fixture.plan(Some(&fixture.origin)).await;
    assert_eq!(done(fixture.open(Some(&fixture.origin)).await.send(&items).await.unwrap()), [true]);
    let mut kcat = std::process::Command::new("kcat");
    let headers =
        kcat.args(["-C", "-e", "-b", &fixture.broker.address, "-t", &fixture.origin, "-f", "%h"]).output().unwrap();
    assert!(headers.stdout.starts_with(b"\xff\xfe=\xfd,dlqd-replay-id="), "{headers:?}");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_crash_at_any_step_of_a_send_neither_loses_nor_doubles() {
    let fixture = ReplayFixture::new(&[]).await;
    fixture.add_dead_letters(0..9);
    let (items, ..) = fixture.plan(None).await;
    for (batch, crash_at) in items.chunks(3).zip([Some("sending/"), Some("resolved/"), None]) {
        *fixture.ledger.crash_at.lock().unwrap() = crash_at;
        assert_eq!(fixture.open(None).await.send(batch).await.is_err(), crash_at.is_some());
        let again: Vec<_> = batch.iter().map(|item| Item { resent: true, ..item.clone() }).collect();
        assert_eq!(done(fixture.open(None).await.send(&again).await.unwrap()), [true; 3]);
    }
    let copies = fixture.broker.read(&fixture.origin, 0);
    let payloads: Vec<_> = copies.iter().map(|copy| copy.payload_view::<str>().unwrap().unwrap()).collect();
    assert_eq!(payloads, (0..9).map(|offset| format!("payload-{offset}")).collect::<Vec<_>>());
    assert!(fixture.plan(None).await.0.is_empty());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn what_is_resolved_gone_doubled_or_too_large_is_not_sent() {
    let fixture = ReplayFixture::new(&[("max.message.bytes", "2000")]).await;
    fixture.add_dead_letters(0..3);
    fixture.broker.send(
        &fixture.queue,
        [TestRecord::spring(&fixture.origin, 3).keyed([0; 3000]), TestRecord::spring("nowhere", 0)],
    );
    fixture.add_dead_letters(1..2);
    let (items, obstacles, _) = fixture.plan(None).await;
    assert!(obstacles[0].contains("does not exist") && obstacles[1].contains("second publish"), "{obstacles:?}");
    fixture.broker.delete_before(&fixture.queue, 1).await;
    let mut replayer = fixture.open(None).await;
    assert_eq!(done(replayer.dismiss(&items[1..2]).await.unwrap()), [true]);
    assert_eq!(done(replayer.send(&items).await.unwrap()), [false, false, true, false]);
    assert_eq!(fixture.broker.written(&fixture.origin, 3), 1);
    let (items, obstacles, _) = fixture.plan(None).await;
    assert_eq!((items.len(), obstacles.len()), (1, 2));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_survey_lists_the_other_groups_unless_the_target_is_another_topic() {
    let fixture = ReplayFixture::new(&[]).await;
    let bystander = unique("audit");
    let elsewhere = unique("redo");
    fixture.add_dead_letters(0..1);
    fixture.broker.create(&elsewhere, 1, &[]).await;
    for (group, topic) in [("workers", &fixture.origin), (&bystander, &fixture.origin), (&bystander, &elsewhere)] {
        fixture.broker.commit(group, topic, 0).await;
    }
    assert_eq!(fixture.plan(None).await.2.other_consumers, [&*bystander]);
    assert_eq!(fixture.plan(Some(&fixture.origin)).await.2.other_consumers, [&*bystander]);
    assert!(fixture.plan(Some(&elsewhere)).await.2.other_consumers.is_empty());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_missing_write_permission_is_named_and_loses_nothing() {
    let mut fixture = ReplayFixture::new(&[]).await;
    fixture.url = format!("kafka://replayer:replayer-secret@{}", SecureListeners::shared().await.sasl);
    fixture.add_dead_letters(0..2);
    app(&["allow", &fixture.queue, "topic", "replayer", "read"]).await;
    app(&["allow", &fixture.origin, "topic", "replayer", "describe"]).await;
    let (items, ..) = fixture.plan(None).await;
    let refusal = fixture.open(None).await.send(&items).await.unwrap_err().to_string();
    assert!(refusal.ends_with(&format!("Write permission on the topic {}", fixture.origin)), "{refusal}");

    app(&["allow", &fixture.origin, "topic", "replayer", "write"]).await;
    let again: Vec<_> = items.into_iter().map(|item| Item { resent: true, ..item }).collect();
    let sent =
        eventually("the send", || async { fixture.open(None).await.send(&again).await.map_err(|it| it.to_string()) });
    assert_eq!(done(sent.await), [true; 2]);
    assert_eq!(fixture.broker.written(&fixture.origin, 3), 2);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_record_that_karafka_keyed_by_its_partition_gets_its_own_key_back() {
    let fixture = ReplayFixture::new(&[]).await;
    let karafka = |offset: &str| {
        let record = TestRecord::of("{}").keyed("0").header("original_topic", &*fixture.origin);
        record.header("original_partition", "0").header("original_offset", offset)
    };
    let records = [karafka("1").header("original_key", "ann"), karafka("2").header("original_key", ""), karafka("3")];
    fixture.broker.send(&fixture.queue, records);
    let (items, ..) = fixture.plan(None).await;
    assert_eq!(done(fixture.open(None).await.send(&items).await.unwrap()), [true; 3]);
    let copies = fixture.broker.read(&fixture.origin, 0);
    assert_eq!(copies.iter().map(Message::key).collect::<Vec<_>>(), [Some(&b"ann"[..]), None, None]);
    assert_eq!(copies[0].headers().unwrap().count(), 2, "only dlqd's own headers are left");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_plan_does_not_touch_new_records_at_the_planned_offsets() {
    let fixture = ReplayFixture::new(&[]).await;
    fixture.add_dead_letters(0..2);
    let (planned, ..) = fixture.plan(None).await;
    fixture.broker.delete(&fixture.queue).await;
    fixture.broker.create(&fixture.queue, 1, &[]).await;
    fixture.add_dead_letters(2..4);
    // A broker without topic ids, or one that lost data, gives the offsets out again under the same id.
    let (new, ..) = fixture.plan(None).await;
    let topic_id = new[0].locator.split(':').next().unwrap();
    let under_new_id = planned.iter().map(|item| {
        let position = item.locator.split_once(':').unwrap().1;
        Item { locator: format!("{topic_id}:{position}"), ..item.clone() }
    });
    for items in [planned.clone(), under_new_id.collect()] {
        let mut replayer = fixture.open(None).await;
        assert_eq!(done(replayer.dismiss(&items).await.unwrap()), [false; 2]);
        assert_eq!(done(replayer.send(&items).await.unwrap()), [false; 2]);
    }
    assert_eq!(fixture.broker.written(&fixture.origin, 3), 0);
    assert_eq!(fixture.plan(None).await.0.len(), 2);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_send_that_failed_is_not_reported_as_done_when_someone_dismisses_the_record() {
    let mut fixture = ReplayFixture::new(&[]).await;
    fixture.add_dead_letters(0..1);
    let (items, ..) = fixture.plan(None).await;
    app(&["allow", &fixture.queue, "topic", "replayer", "read"]).await;
    app(&["allow", &fixture.origin, "topic", "replayer", "describe"]).await;
    let without_write = format!("kafka://replayer:replayer-secret@{}", SecureListeners::shared().await.sasl);
    let with_write = std::mem::replace(&mut fixture.url, without_write);
    assert!(fixture.open(None).await.send(&items).await.is_err());
    assert_eq!(done(fixture.open(None).await.dismiss(&items).await.unwrap()), [true]);

    // This record could be the copy, and the replay user may not read the topic to find out.
    fixture.broker.send(&fixture.origin, [TestRecord::of("unrelated")]);
    let again = [Item { resent: true, ..items[0].clone() }];
    assert_eq!(fixture.open(None).await.send(&again).await.unwrap(), [Delivery::Unconfirmed]);
    fixture.url = with_write;
    assert!(matches!(fixture.open(None).await.send(&again).await.unwrap()[..], [Delivery::Skipped { .. }]));
    assert_eq!(fixture.broker.written(&fixture.origin, 3), 1);
}
