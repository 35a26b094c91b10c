//! The counts stay right when offsets and dead letters differ: transactions, retention, compaction and recreated
//! topics.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use rdkafka::producer::Producer;

use super::broker::Broker;
use super::records::{HOUR, TestRecord, deaths, flush, now, produce};
use super::{dead_letter_topic, events, expect_counts, millis, watching};
use crate::letters::{rows, wait_for_dead, wait_for_statuses};
use crate::support::{Daemon, PATIENCE, dlqd, eventually, unique};

async fn oldest_hours(daemon: &Daemon) -> Option<f64> {
    daemon.metrics().await.sum("dlqd_oldest_message_age_seconds", &[]).map(|seconds| (seconds / 3600.0).round())
}

/// The ids of the records at these offsets of the first partition.
fn ids(offsets: std::ops::Range<i64>) -> impl Iterator<Item = String> {
    offsets.map(|offset| format!("0@{offset}"))
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_key_and_a_traceparent_can_be_kept() {
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let keys = [b"ORD-1150".to_vec(), vec![0, 0, 0, 255]];
    broker.send(&topic, deaths(0..2).zip(keys).map(|(record, key)| record.keyed(key).header("traceparent", TRACE)));
    let keep = "keep = { key = 'kafka:key', trace = 'header:traceparent' }";
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = '{}'\n{keep}", broker.url(&topic))).await;
    wait_for_dead(&daemon, ids(0..2)).await;
    for (key, id) in [("ORD-1150", "0@0"), ("000000ff", "0@1")] {
        let found = rows(&daemon, &format!("where=key={key}")).await;
        assert!(found.len() == 1 && found[0]["job_id"] == id && found[0]["fields"]["trace"] == TRACE, "{found:?}");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn what_is_there_first_is_backlog_and_a_later_topic_is_inflow() {
    let (broker, topic) = dead_letter_topic(2, &[]).await;
    broker.send(&topic, deaths(0..500).map(|record| record.stamped(now() - 5 * HOUR)));
    let mut daemon = watching(&broker.url(&format!("{topic}*"))).await;
    broker.send(&topic, deaths(500..503).map(|record| record.on(1)));
    expect_counts(&daemon, 3, 503).await;
    assert_eq!(oldest_hours(&daemon).await, Some(5.0));

    daemon.kill();
    broker.create(&format!("{topic}2"), 1, &[]).await;
    broker.send(&format!("{topic}2"), deaths(0..4));
    daemon.restart().await;
    expect_counts(&daemon, 7, 507).await;
    events(&daemon, "backlog_read", 2).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn every_codec_is_read() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let daemon = watching(&broker.url(&topic)).await;
    for (first, codec) in (0..).step_by(20).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let producer = broker.producer(&[("compression.codec", codec)]);
        produce(&producer, &topic, deaths(first..first + 20));
        flush(&producer);
    }
    expect_counts(&daemon, 80, 80).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn only_committed_records_count() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let producer = broker.producer(&[("transactional.id", &topic), ("transaction.timeout.ms", "600000")]);
    producer.init_transactions(PATIENCE).unwrap();
    let begin = |offsets| {
        producer.begin_transaction().unwrap();
        produce(&producer, &topic, deaths(offsets));
        flush(&producer);
    };
    begin(0..3);
    producer.commit_transaction(PATIENCE).unwrap();
    begin(3..8);
    producer.abort_transaction(PATIENCE).unwrap();
    begin(8..10);

    let daemon = watching(&broker.url(&topic)).await;
    events(&daemon, "backlog_read", 1).await;
    expect_counts(&daemon, 0, 3).await;
    dlqd(&["scan", &broker.url(&topic)]).await.ok();
    producer.commit_transaction(PATIENCE).unwrap();
    expect_counts(&daemon, 2, 5).await;
    begin(10..20);
    producer.abort_transaction(PATIENCE).unwrap();
    broker.send(&topic, deaths(20..21));
    expect_counts(&daemon, 3, 6).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_second_publish_is_not_a_second_death_but_another_group_is() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let mut daemon = watching(&broker.url(&topic)).await;
    broker.send(&topic, deaths(0..5));
    expect_counts(&daemon, 5, 5).await;
    daemon.restart().await;
    let of_other = deaths(0..1).map(|record| record.header("kafka_dlt-original-consumer-group", "others"));
    broker.send(&topic, deaths(2..5).chain(of_other).chain([TestRecord::of("same"), TestRecord::of("same")]));
    expect_counts(&daemon, 8, 11).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn retention_is_loss_and_what_it_took_unread_is_missed() {
    let (broker, topic) = dead_letter_topic(1, &[("retention.ms", &(10 * HOUR).to_string())]).await;
    let first = now() - 3 * HOUR;
    broker.send(&topic, deaths(0..4).map(|record| record.stamped(first)).chain(deaths(4..10)));
    let mut daemon = watching(&broker.url(&topic)).await;
    eventually("the time of expiry", || async {
        let status = daemon.text("/v1/export").await;
        let expiry = chrono::DateTime::from_timestamp_millis(first + 10 * HOUR).unwrap().format("%FT%T%.3fZ");
        if status.contains(&format!(r#""expires_at":"{expiry}""#)) { Ok(()) } else { Err(status) }
    })
    .await;
    broker.delete_before(&topic, 4).await;
    expect_counts(&daemon, 0, 6).await;
    wait_for_dead(&daemon, ids(4..10)).await;
    assert_eq!(oldest_hours(&daemon).await, Some(0.0));

    daemon.kill();
    broker.send(&topic, deaths(10..20));
    broker.delete_before(&topic, 17).await;
    daemon.restart().await;
    expect_counts(&daemon, 3, 3).await;
    daemon.wait_for_metric("dlqd_missed_events_total", &[], 7.0).await;
    wait_for_dead(&daemon, ids(17..20)).await;
    wait_for_statuses(&daemon, &[("dead", 3), ("gone", 10)]).await;
    let expired = events(&daemon, "expired", 2).await;
    assert_eq!([&expired[0]["count"], &expired[1]["count"]], [4, 6]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn compaction_lowers_the_depth_but_not_the_inflow() {
    let settings = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    let (broker, topic) = dead_letter_topic(1, &settings).await;
    let daemon = watching(&broker.url(&topic)).await;
    let old =
        deaths(0..10).zip(["a", "b"].iter().cycle()).map(|(record, key)| record.keyed(*key).stamped(now() - HOUR));
    broker.send(&topic, old);
    expect_counts(&daemon, 10, 10).await;
    // The active segment is never compacted, and this record closes it.
    broker.send(&topic, deaths(10..11).map(|record| record.keyed("c")));
    expect_counts(&daemon, 11, 3).await;
    wait_for_dead(&daemon, ids(8..11)).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn added_partitions_and_a_recreated_topic_are_read_from_their_start() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let daemon = watching(&broker.url(&topic)).await;
    broker.send(&topic, deaths(0..5));
    broker.grow(&topic, 2).await;
    broker.send(&topic, deaths(5..8).map(|record| record.on(1)));
    expect_counts(&daemon, 8, 8).await;

    // Paused, dlqd first sees the new topic when it is already longer than the old one.
    daemon.signal("STOP");
    broker.delete(&topic).await;
    broker.create(&topic, 1, &[]).await;
    broker.send(&topic, (0..20).map(|number| TestRecord::of(format!("{number}"))));
    daemon.signal("CONT");
    expect_counts(&daemon, 28, 20).await;
    wait_for_statuses(&daemon, &[("dead", 20), ("gone", 8)]).await;

    broker.delete(&topic).await;
    eventually("the topic to be gone", || async {
        daemon.metrics().await.sum("dlqd_depth", &[]).map_or(Ok(()), |depth| Err(format!("its depth is {depth}")))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn depth_and_age_follow_a_replay_group_both_ways() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let group = unique("redrive");
    broker.send(&topic, deaths(0..4).zip([9, 7, 5, 3]).map(|(record, hours)| record.stamped(now() - hours * HOUR)));
    let daemon = watching(&format!("{}&replay_groups={group}", broker.url(&topic))).await;
    for (offset, oldest) in [(2, Some(5.0)), (4, None), (1, Some(7.0))] {
        broker.commit(&group, &topic, offset).await;
        expect_counts(&daemon, 0, 4 - offset as usize).await;
        assert_eq!(oldest_hours(&daemon).await, oldest);
        wait_for_dead(&daemon, ids(offset..4)).await;
        wait_for_statuses(&daemon, &[("dead", 4 - offset as u64), ("replayed", offset as u64)]).await;
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn absurd_and_original_timestamps_do_not_date_a_death() {
    let unchecked = [("retention.ms", "-1"), ("message.timestamp.after.max.ms", &i64::MAX.to_string())];
    let (broker, topic) = dead_letter_topic(1, &unchecked).await;
    let stamps = [1, now() - 5 * HOUR, now() + 9000 * HOUR, i64::MAX / 2];
    broker.send(&topic, [TestRecord::spring("orders", 9).stamped(1)]);
    let since = now();
    let daemon = watching(&broker.url(&topic)).await;
    broker.send(&topic, deaths(0..4).zip(stamps).map(|(record, stamp)| record.stamped(stamp)));
    broker.send(&topic, (0..).zip(stamps).map(|(offset, stamp)| TestRecord::connect("orders", offset, stamp)));
    expect_counts(&daemon, 8, 9).await;
    for death in events(&daemon, "dead_letter", 9).await {
        assert!((since..=now()).contains(&millis(&death["at"])), "{death}");
    }
    assert_eq!(oldest_hours(&daemon).await, Some(0.0));
}

/// kcat takes a header's name as bytes.
pub fn send_with_header(broker: &Broker, topic: &str, header: &[u8]) {
    let mut kcat = Command::new("kcat");
    kcat.args(["-P", "-b", &broker.address, "-t", topic, "-H"]).arg(OsStr::from_bytes(header));
    let mut kcat = kcat.stdin(Stdio::piped()).spawn().unwrap();
    kcat.stdin.take().unwrap().write_all(b"value\n").unwrap();
    assert!(kcat.wait().unwrap().success());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn malformed_records_are_counted_and_leak_nothing() {
    let (broker, topic) = dead_letter_topic(1, &[("max.message.bytes", "20000000")]).await;
    let config =
        format!("[sources.main]\nurl = {:?}\nkeep.order = \"order.id\"\nversion = \"header:v\"", broker.url(&topic));
    let daemon = Daemon::start(&[], &config).await;
    expect_counts(&daemon, 0, 0).await;
    let secret = "ann@example.com";
    let mut nulls = TestRecord::spring("orders", 0);
    nulls.headers.iter_mut().for_each(|(_, value)| *value = None);
    let mut binary = TestRecord::spring("orders", 1).header("v", [0xff, 0]).header("__TypeId__", [0xc3, 0x28, b'\n']);
    binary.headers.iter_mut().take(5).for_each(|(_, value)| *value = Some(vec![0xff; 3]));
    let crowded =
        (0..5000).fold(TestRecord::spring("orders", 2), |it, _| it.header("kafka_dlt-original-topic", secret));
    let huge =
        TestRecord::spring("orders", 3).header("kafka_dlt-exception-stacktrace", format!("{secret} ").repeat(300_000));
    let nested = TestRecord::of("[".repeat(3_000_000)).keyed(secret);
    let kept = TestRecord::of(format!(r#"{{"order": {{"id": "o-17"}}, "by": "{secret}"}}"#)).header("v", "2.1");
    broker.send(&topic, [nulls, binary, crowded, huge, nested, TestRecord::default(), kept]);
    send_with_header(broker, &topic, b"\xff\xfe=\xff");
    expect_counts(&daemon, 8, 8).await;
    let kept = &events(&daemon, "dead_letter", 8).await[6];
    assert_eq!((&kept["fields"]["order"], &kept["version"]), (&"o-17".into(), &"2.1".into()));
    daemon.assert_nowhere(secret).await;
    assert!(!dlqd(&["scan", &broker.url(&topic)]).await.ok().stdout.contains(secret));
}
