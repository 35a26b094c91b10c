//! What watching does to a broker, and what a failing broker or a killed dlqd does to the counts.

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;

use super::broker::Broker;
use super::records::{FailOnRefusal, TestRecord, deaths, flush, produce};
use super::{dead_letter_topic, expect_counts, watching};
use crate::support::dlqd;

/// One test, because a broker of its own costs seconds of CPU each time that it starts.
#[tokio::test]
#[ignore = "needs Kafka"]
async fn watching_changes_nothing_and_outlasts_a_hang_and_a_restart() {
    let mut broker = Broker::private().await;
    for topic in ["orders", "orders-retry-0", "orders-dlt", "error.orders.billing", "dead-letter-topic-prices"] {
        broker.create(topic, 1, &[]).await;
        broker.send(topic, deaths(0..2));
    }
    let url = format!("kafka://{}?refresh=300ms", broker.address);
    let before = broker.state();
    let mut daemon = watching(&url).await;
    expect_counts(&daemon, 0, 6).await;
    daemon.stop().await;
    for command in ["scan", "audit"] {
        let output = dlqd(&[command, &format!("{url}&topics=orders-dlt,absent-dlt")]).await;
        assert!(output.stdout.contains("orders-dlt"), "{output:?}");
    }
    assert_eq!(broker.state(), before);
    assert!(before.iter().all(|line| !line.contains("__consumer_offsets")), "even a lookup of a group would show");

    daemon.restart().await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    broker.signal("STOP");
    daemon.wait_for_metric("dlqd_source_up", &[], 0.0).await;
    broker.signal("CONT");
    broker.send("orders-dlt", deaths(2..5));
    expect_counts(&daemon, 3, 9).await;

    broker.kill();
    daemon.wait_for_metric("dlqd_source_up", &[], 0.0).await;
    broker.restart().await;
    broker.send("orders-dlt", deaths(5..9));
    expect_counts(&daemon, 7, 13).await;
}

/// librdkafka's own mock broker has no DescribeConfigs, like some hosted services.
#[tokio::test]
async fn a_broker_that_does_not_report_settings_is_watched_but_not_passed_by_the_audit() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("orders-dlt", 1, 1).unwrap();
    let url = format!("kafka://{}?refresh=300ms", cluster.bootstrap_servers());
    let daemon = watching(&url).await;
    let mut config = ClientConfig::new();
    let producer =
        config.set("bootstrap.servers", cluster.bootstrap_servers()).create_with_context(FailOnRefusal).unwrap();
    produce(&producer, "orders-dlt", deaths(0..3));
    flush(&producer);
    expect_counts(&daemon, 3, 3).await;

    let reason = "does not report the settings of the topic orders-dlt";
    assert!(daemon.text("/v1/status").await.contains(reason));
    let audit = dlqd(&["audit", &url]).await;
    assert!(audit.code != 0 && audit.stderr.contains(reason), "{audit:?}");
}

/// The moments are seeded, but where dlqd is at each depends on the machine.
async fn kill_under_load(kills: usize) {
    let (broker, topic) = dead_letter_topic(3, &[]).await;
    let mut daemon = watching(&broker.url(&topic)).await;
    let producer = broker.producer(&[]);
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..kills {
        produce(&producer, &topic, (0..1500).map(|number| TestRecord::of("x").on(number % 3)));
        tokio::time::sleep(std::time::Duration::from_millis(random.u64(0..600))).await;
        daemon.restart().await;
        flush(&producer);
    }
    expect_counts(&daemon, kills * 1500, kills * 1500).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn kills_under_load_neither_lose_nor_double_a_death() {
    kill_under_load(5).await;
}

mod long {
    use rdkafka::producer::Producer;

    use super::*;
    use crate::kafka::records::{HOUR, now};
    use crate::kafka::{events, millis};
    use crate::support::PATIENCE;

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn a_hundred_kills_under_load() {
        kill_under_load(100).await;
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn what_arrives_while_dlqd_is_suspended_is_not_a_burst() {
        let (broker, topic) = dead_letter_topic(1, &[]).await;
        let daemon = watching(&broker.url(&topic)).await;
        daemon.signal("STOP");
        broker.send(&topic, (0..10).map(|offset| TestRecord::connect("orders", offset, now() - HOUR)));
        tokio::time::sleep(std::time::Duration::from_secs(20)).await;
        daemon.signal("CONT");
        let deaths = events(&daemon, "dead_letter", 10).await;
        assert!(millis(&deaths[9]["at"]) - millis(&deaths[0]["at"]) >= 18_000, "{deaths:?}");
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn a_transaction_that_stays_open_is_reported() {
        let (broker, topic) = dead_letter_topic(1, &[]).await;
        let daemon = watching(&broker.url(&topic)).await;
        let producer = broker.producer(&[("transactional.id", &topic), ("transaction.timeout.ms", "600000")]);
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        produce(&producer, &topic, deaths(0..1));
        flush(&producer);
        broker.send(&topic, deaths(1..3));
        daemon.wait_for_log("a transaction that is still open").await;
        producer.abort_transaction(PATIENCE).unwrap();
        expect_counts(&daemon, 2, 2).await;
    }

    #[tokio::test]
    #[ignore = "needs Kafka"]
    async fn a_broker_that_lost_its_data_is_read_from_the_start() {
        let mut broker = Broker::private().await;
        broker.create("orders-dlt", 1, &[]).await;
        let daemon = watching(&broker.url("orders-dlt")).await;
        broker.send("orders-dlt", deaths(0..10));
        expect_counts(&daemon, 10, 10).await;
        broker.lose_data();
        broker.restart().await;
        broker.create("orders-dlt", 1, &[]).await;
        broker.send("orders-dlt", deaths(10..14));
        expect_counts(&daemon, 14, 4).await;
    }
}
