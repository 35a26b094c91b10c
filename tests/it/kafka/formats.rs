//! Dead letters in formats that applications write by hand: reading them, finding their topics, and replaying them.

use std::fs;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rdkafka::Message;
use serde_json::json;
use tempfile::TempDir;

use super::broker::Broker;
use super::records::TestRecord;
use super::{dead_letter_topic, events, expect_counts, watching};
use crate::support::{Daemon, Process, dlqd, eventually, http, repository, tool, unique};

/// Lets three records fail in a real consumer, replays them before the fix and after it, and compares their bytes.
async fn replay_through(mut consumer: Command, script: &str, value: &[u8], payload_field: &str) {
    let broker = Broker::shared().await;
    let topic = unique("orders") + "a";
    let queue = format!("{topic}.dlq");
    broker.create(&topic, 1, &[]).await;
    broker.create(&queue, 1, &[]).await;
    let mut daemon = watching(&format!("{}&replay=on&settle=2s", broker.url(&queue))).await;
    let folder = TempDir::new().unwrap();
    consumer
        .arg(repository().join("tests/fixtures/kafka").join(script))
        .args([&broker.address, &topic])
        .arg(folder.path());
    let _consumer = Process::spawn(&mut consumer);
    let keys = ["ann", "bob", "cyd"];
    broker.send(&topic, keys.map(|key| TestRecord::of(value).keyed(key)));
    expect_counts(&daemon, 3, 3).await;
    for death in events(&daemon, "dead_letter", 3).await {
        assert!(death["cause_title"].as_str().unwrap().contains("the price list is empty"), "{death}");
        assert!(death["origin"] == topic && death["cause_function"].as_str().unwrap().contains("handle"), "{death}");
    }
    daemon.restart().await;
    eventually("the status to name the fields", || async {
        let status = daemon.cli(&["status"]).await.stdout;
        if status.contains(&format!("payload from {payload_field}")) { Ok(()) } else { Err(status) }
    })
    .await;

    // The consumer drops dlqd's headers, and the failure must be seen all the same.
    let too_early = daemon.cli(&["replay", "--queue", &queue, "--yes"]).await;
    let plan = format!("{}{}", too_early.stdout, too_early.stderr);
    assert!(too_early.code != 0 && plan.contains(&format!("its field {payload_field}")), "{too_early:?}");
    assert!(events(&daemon, "replay", 3).await.iter().all(|replay| replay["outcome"] == "failed"));
    expect_counts(&daemon, 6, 3).await;

    fs::write(folder.path().join("fixed"), "").unwrap();
    let runs = daemon.get("/v1/replays").await;
    daemon.cli(&["replay", "cancel", runs["replays"][0]["id"].as_str().unwrap()]).await;
    daemon.cli(&["replay", "--queue", &queue, "--yes"]).await.ok();
    let handled = fs::read_to_string(folder.path().join("handled")).unwrap();
    assert_eq!(handled, keys.map(|key| format!("{key} {}\n", BASE64.encode(value))).concat());
    expect_counts(&daemon, 6, 0).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_node_consumer_gets_its_text_back_byte_for_byte() {
    let mut node = Command::new("node");
    node.env("NODE_PATH", tool("kafka-node/node_modules")).env("KAFKAJS_NO_PARTITIONER_WARNING", "1");
    let value = "{ \"price\": 1.10,\n\"id\": 12345678901234567890, \"name\": \"Zo\\u00eb é\" }";
    replay_through(node, "consumer.js", value.as_bytes(), "originalMessage").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_python_consumer_gets_its_binary_value_and_its_key_back() {
    let python = Command::new(tool("kafka-python/bin/python"));
    replay_through(python, "consumer.py", &[0, 0xff, 0xfe, b'{', 7], "value_b64").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_possible_wrapper_is_sent_only_as_the_config_and_the_plan_say() {
    let (broker, queue) = dead_letter_topic(1, &[]).await;
    let target = unique("orders");
    broker.create(&target, 1, &[]).await;
    broker.send(&queue, [TestRecord::of(r#"{"id": "e-1", "data": {"n": 1.10}, "error": "no stock"}"#)]);
    let config = |format: &str| format!("[sources.main]\nurl = '{}&replay=on'\n{format}", broker.url(&queue));
    let mut daemon = Daemon::start(&[], &config("")).await;
    let replay = ["replay", "--queue", &queue, "--target", &target];
    let plan_with = async |daemon: &mut Daemon, format: &str| {
        daemon.write_config(&config(format));
        daemon.restart().await;
        expect_counts(daemon, 0, 1).await;
        daemon.cli(&replay).await;
        daemon.get("/v1/replays").await["replays"][0].clone()
    };
    let unclear = plan_with(&mut daemon, "").await;
    assert!(unclear["plan"]["skipped"].to_string().contains("it may be a wrapper"), "{unclear}");

    let whole = plan_with(&mut daemon, "payload = '$'").await;
    let unwrapped = plan_with(&mut daemon, "formats.own = { queue = '*-dlt', payload = 'data' }").await;
    let approve = async |run: &serde_json::Value| {
        let path = format!("/v1/replays/{}", run["id"].as_str().unwrap());
        let reply = http().post(format!("{}{path}/approve", daemon.url)).json(&json!({})).send().await;
        reply.unwrap().error_for_status().unwrap();
        path
    };
    let stale = approve(&whole).await;
    eventually("the older plan to leave the record", || async {
        let run = daemon.text(&stale).await;
        if run.contains("its format has changed") { Ok(()) } else { Err(run) }
    })
    .await;
    assert_eq!(broker.written(&target, 1), 0);

    approve(&unwrapped).await;
    expect_counts(&daemon, 0, 0).await;
    assert_eq!(broker.read(&target, 0)[0].payload(), Some(&br#"{"n": 1.10}"#[..]));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_doubtful_name_needs_a_dead_letter_and_an_unknown_format_shows_its_field_names() {
    let broker = Broker::shared().await;
    let stem = unique("shop") + "a";
    for (suffix, value) in [
        ("-orders.failed", json!({ "originalTopic": "orders", "payload": {}, "error": "no stock" })),
        ("-payment.failed", json!({ "paymentId": "p-1", "errorMessage": "card declined" })),
        ("-mail.dlq", json!({ "to": "ann@example.com", "whatHappened": "mailbox is full" })),
    ] {
        broker.create(&format!("{stem}{suffix}"), 1, &[]).await;
        broker.send(&format!("{stem}{suffix}"), [TestRecord::of(value.to_string())]);
    }
    let config = format!("[sources.main]\nurl = 'kafka://{}'\ninclude = '{stem}*'", broker.address);
    let daemon = Daemon::start(&[], &config).await;
    expect_counts(&daemon, 0, 2).await;
    events(&daemon, "backlog_read", 2).await;
    let page = daemon.text(&format!("/queue?source=main&queue={stem}-mail.dlq")).await;
    assert!(page.contains("to, whatHappened") && page.contains("formats.mine"), "{page}");
    daemon.assert_nowhere("mailbox is full").await;

    let config = daemon.path("dlqd.toml");
    let scan = dlqd(&["scan", "--config", config.to_str().unwrap()]).await.ok().stdout;
    assert!(scan.contains("no stock") && scan.contains("error from error") && !scan.contains("payment"), "{scan}");
    let audit = dlqd(&["audit", "--json", "--config", config.to_str().unwrap()]).await.json();
    let is_candidate = |finding: &&serde_json::Value| finding["check"] == "not_watched";
    let candidates: Vec<_> =
        audit["findings"].as_array().unwrap().iter().filter(is_candidate).map(|it| &it["queue"]).collect();
    assert_eq!(candidates, [&json!(format!("{stem}-payment.failed"))]);
}
