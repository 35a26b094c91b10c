//! `dlqd replay` with the real frameworks. The contract suite has the cases that every broker shares.

use serde_json::{Value, json};

use super::apps::{app, job};
use super::broker::{Broker, java};
use super::records::{HOUR, TestRecord, now};
use super::{events, expect_counts};
use crate::support::{Daemon, eventually, unique};

/// A topic, its dead letter topic, and a daemon that may replay it.
async fn set_up() -> (&'static Broker, String, String, Daemon) {
    let broker = Broker::shared().await;
    let topic = unique("orders") + "a";
    let queue = format!("{topic}-dlt");
    broker.create(&topic, 1, &[]).await;
    broker.create(&queue, 1, &[]).await;
    let daemon = Daemon::start(&[&format!("{}&replay=on&settle=300ms", broker.url(&queue))], "").await;
    expect_counts(&daemon, 0, 0).await;
    (broker, topic, queue, daemon)
}

fn outcomes(replays: &[Value], outcome: &str) -> usize {
    replays.iter().filter(|replay| replay["outcome"] == outcome).count()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_replay_goes_through_the_retry_topics_again_and_succeeds_after_the_fix() {
    let (broker, topic, queue, mut daemon) = set_up().await;
    app(&["retry-topics", &topic, &topic]).await;
    broker.send(&topic, ["a", "b", "c"].map(|key| job(key, Some("the price list is empty"))));
    expect_counts(&daemon, 3, 3).await;

    daemon.cli(&["replay", "--queue", &queue, "--yes"]).await;
    assert_eq!(outcomes(&events(&daemon, "replay", 3).await, "failed"), 3);
    expect_counts(&daemon, 6, 3).await;
    assert_eq!(app(&["fix", &topic]).await.failures, 18);

    let runs = daemon.get("/v1/replays").await;
    daemon.cli(&["replay", "cancel", runs["replays"][0]["id"].as_str().unwrap()]).await;
    daemon.cli(&["replay", "--queue", &queue, "--yes"]).await.ok();
    assert_eq!(outcomes(&events(&daemon, "replay", 6).await, "succeeded"), 3);
    assert_eq!(app(&["stop", &topic]).await.succeeded, ["a", "b", "c"]);
    daemon.restart().await;
    broker.send(&queue, [TestRecord::of("later")]);
    expect_counts(&daemon, 7, 1).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_bystander_group_must_be_accepted_and_its_progress_is_not_success() {
    let (broker, topic, queue, daemon) = set_up().await;
    let bystander = format!("{topic}-audit");
    broker.commit(&bystander, &topic, 100).await;
    broker.send(&queue, [TestRecord::spring(&topic, 0)]);
    expect_counts(&daemon, 1, 1).await;

    let refused = daemon.cli(&["replay", "--queue", &queue, "--yes"]).await;
    assert!(refused.code != 0 && refused.stderr.contains(&bystander), "{refused:?}");
    assert_eq!(broker.written(&topic, 1), 0);
    daemon.cli(&["replay", "--queue", &queue, "--yes", "--accept-group", &bystander]).await;
    assert_eq!(outcomes(&events(&daemon, "replay", 1).await, "unknown"), 1);
    assert_eq!(broker.written(&topic, 1), 1);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_selection_by_time_goes_by_the_death_and_not_by_an_original_timestamp() {
    let (broker, topic, queue, daemon) = set_up().await;
    broker.send(&queue, (0..2).map(|offset| TestRecord::connect(&topic, offset, now() - 5 * HOUR)));
    expect_counts(&daemon, 2, 2).await;
    daemon.cli(&["replay", "--queue", &queue, "--since", "1h", "--limit", "1", "--dismiss", "--yes"]).await.ok();
    expect_counts(&daemon, 2, 1).await;
    assert_eq!(broker.written(&topic, 1), 0);
}

/// It has its own broker, because a share group shows in every plan of its cluster.
#[tokio::test]
#[ignore = "needs Kafka"]
async fn share_groups_and_groups_that_never_commit_must_be_accepted() {
    let broker = Broker::private().await;
    broker.create("orders", 1, &[]).await;
    broker.create("orders-dlt", 1, &[]).await;
    broker.commit("workers", "orders", 0).await;
    broker.commit("unrelated", "orders-dlt", 0).await;
    broker.send("orders-dlt", [TestRecord::spring("orders", 0)]);
    let folder = tempfile::TempDir::new().unwrap();
    let _listener = java(&folder, &["Listener".into(), broker.address.clone(), "orders".into()]);
    let daemon = Daemon::start(&[&format!("{}&replay=on", broker.url("orders-dlt"))], "").await;
    expect_counts(&daemon, 0, 1).await;

    eventually("the three groups to be in the plan", || async {
        daemon.cli(&["replay", "--queue", "orders-dlt"]).await;
        let groups = daemon.get("/v1/replays").await["replays"][0]["plan"]["other_groups"].clone();
        if groups == json!(["classic", "consumer", "shared"]) { Ok(()) } else { Err(groups.to_string()) }
    })
    .await;
    let accepted = ["--accept-group", "classic", "--accept-group", "consumer"];
    let refused = daemon.cli(&[&["replay", "--queue", "orders-dlt", "--yes"][..], &accepted].concat()).await;
    assert!(refused.code != 0 && refused.stderr.contains("shared"), "{refused:?}");
    assert_eq!(broker.written("orders", 1), 0);
}
