//! `dlqd audit` on a real broker: it passes a sound set-up, and finds each setting that loses dead letters.

use std::collections::BTreeSet;

use super::SOUND;
use super::broker::Broker;
use super::records::{TestRecord, now};
use crate::support::{dlqd, unique};

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_sound_set_up_has_no_findings() {
    let broker = Broker::shared().await;
    let topic = unique("orders") + "a";
    broker.create(&topic, 2, &[]).await;
    broker.create(&format!("{topic}-retry-0"), 2, &[]).await;
    broker.create(&format!("{topic}-dlt"), 2, &SOUND).await;
    broker.create(&format!("{topic}-dlq"), 1, &[SOUND[0], SOUND[1], ("message.timestamp.type", "LogAppendTime")]).await;
    broker.send(&format!("{topic}-dlt"), [TestRecord::spring(&topic, 0)]);
    broker.send(&format!("{topic}-dlq"), [TestRecord::connect(&topic, 0, now())]);
    assert_eq!(findings(&broker.url(&format!("{topic}-*")), &topic).await, (0, BTreeSet::new()));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn each_setting_that_loses_dead_letters_is_found() {
    let broker = Broker::shared().await;
    let stem = unique("orders") + "a";
    let careless = [
        ("cleanup.policy", "compact,delete"),
        ("retention.bytes", "1000000"),
        ("unclean.leader.election.enable", "true"),
    ];
    for (suffix, partitions, settings) in [
        ("", 2, &[][..]),
        ("-dlt", 1, &careless),
        (".DLT", 2, &SOUND),
        ("-sink.dlq", 1, &[SOUND[1], ("retention.ms", "-1"), ("message.timestamp.before.max.ms", "3600000")]),
        ("-bare.dlq", 1, &SOUND),
        ("-other", 1, &[]),
        ("-other-retry-1000", 1, &[]),
    ] {
        broker.create(&format!("{stem}{suffix}"), partitions, settings).await;
    }
    broker.send(&format!("{stem}-sink.dlq"), [TestRecord::connect(&stem, 0, now())]);
    broker.send(&format!("{stem}-bare.dlq"), [TestRecord::of("{")]);
    broker.commit(&stem, &format!("{stem}.DLT"), 0).await;

    let url = format!("{}&replay_groups={stem}", broker.url(&format!("{stem}*dl?,{stem}.DLT")));
    let expected = [
        "-dlt compacted",
        "-dlt size_retention",
        "-dlt unclean_election",
        "-dlt short_retention",
        "-dlt no_room_for_headers",
        "-dlt fewer_partitions",
        ".DLT two_suffixes",
        ".DLT replay_group_idle",
        "-sink.dlq original_timestamps",
        "-bare.dlq no_error_headers",
        "-other-dlt missing_topic",
    ];
    assert_eq!(findings(&url, &stem).await, (1, expected.map(String::from).into()));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_origin_that_cannot_be_seen_is_reported_as_unchecked() {
    let broker = Broker::shared().await;
    let stem = unique("orders") + "a";
    broker.create(&format!("{stem}-dlt"), 1, &SOUND).await;
    broker.send(&format!("{stem}-dlt"), [TestRecord::spring("hidden", 0)]);
    let expected = ["-dlt origin_unchecked".to_owned()];
    assert_eq!(findings(&broker.url(&format!("{stem}-dlt")), &stem).await, (0, expected.into()));
}

/// The exit code, and each finding as its topic without `stem`, and its check.
async fn findings(url: &str, stem: &str) -> (i32, BTreeSet<String>) {
    let audit = dlqd(&["audit", url, "--json"]).await;
    let name = |it: &serde_json::Value| {
        format!("{} {}", &it["queue"].as_str().unwrap()[stem.len()..], it["check"].as_str().unwrap())
    };
    (audit.code, audit.json()["findings"].as_array().unwrap().iter().map(name).collect())
}
