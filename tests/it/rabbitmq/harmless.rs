//! Watching never loses, holds up, doubles or reorders a user's messages, in the set-ups where it most easily could.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::broker::Release;
use super::vhost::{TestVhost, at_least_once, quorum};
use crate::support::dlqd;

on_both_releases!(
    an_at_least_once_source_gets_only_a_durable_tap,
    a_catch_all_policy_returns_no_copies_from_a_full_tap,
    unsafe_exchanges_are_left_alone,
);

/// There are more restarts than the default delivery limit of 20, so a read at each start would lose a message.
#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn polls_and_restarts_under_load_leave_quorum_queues_whole() {
    let vhost = TestVhost::new(Release::V4).await;
    vhost.pair("orders", quorum(), quorum()).await;
    vhost.pair("payments", at_least_once(), quorum()).await;
    let mut daemons = <[_; 2]>::from(tokio::join!(vhost.watch("&tap=on", ""), vhost.watch("&tap=durable", "")));
    let done = AtomicBool::new(false);
    let load = async {
        let mut sent = 0;
        while !done.load(Ordering::Relaxed) {
            for key in ["orders.placed", "payments.taken"] {
                vhost.fail(key, sent..sent + 25).await;
            }
            sent += 25;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        sent
    };
    let restart = async |daemon: &mut crate::support::Daemon, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..25 {
            if round % 3 == 0 {
                daemon.stop().await;
            }
            daemon.restart().await;
            // Each run polls at least twice.
            daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
            tokio::time::sleep(Duration::from_millis(random.u64(400..600))).await;
        }
    };
    let [exclusive, durable] = &mut daemons;
    let (sent, ()) = tokio::join!(load, async {
        tokio::join!(restart(exclusive, 1), restart(durable, 2));
        done.store(true, Ordering::Relaxed);
    });

    for daemon in &daemons {
        tokio::join!(vhost.expect(daemon, "orders.dlq", sent, sent), vhost.expect(daemon, "payments.dlq", sent, sent));
    }
    vhost.wait_for_statistic("payments", "messages_dlx", json!(0)).await;
    assert_eq!(vhost.numbers("orders.dlq", sent).await, Vec::from_iter(0..sent));
    // The broker itself forwards at-least-once dead letters in no fixed order.
    let mut payments = vhost.numbers("payments.dlq", sent).await;
    payments.sort_unstable();
    assert_eq!(payments, Vec::from_iter(0..sent));
}

async fn an_at_least_once_source_gets_only_a_durable_tap(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", quorum(), quorum()).await;
    let exclusive = vhost.watch("&tap=on", "").await;
    vhost.wait_for_taps(1).await;
    let policy = json!({ "dead-letter-strategy": "at-least-once", "overflow": "reject-publish" });
    vhost.policy("safe", "^orders$", 1, policy).await;
    vhost.wait_for_taps(0).await;
    vhost.wait_for_advice(&exclusive, "?tap=durable").await;

    let mut durable = vhost.watch("&tap=durable", "").await;
    vhost.fail("orders.placed", 0..100).await;
    durable.wait_for_metric("dlqd_dead_letters_total", &[("job_type", "orders.placed")], 100.0).await;
    dlqd(&["cleanup", &vhost.url("")]).await.ok();
    vhost.wait_for_taps(1).await;

    durable.stop().await;
    let done = AtomicBool::new(false);
    let url = vhost.url("");
    let load = async {
        let mut sent = 100;
        while !done.load(Ordering::Relaxed) {
            vhost.fail("orders.placed", sent..sent + 40).await;
            sent += 40;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        sent
    };
    let (sent, removed) = tokio::join!(load, async {
        let removed = dlqd(&["cleanup", &url]).await.ok().stdout;
        done.store(true, Ordering::Relaxed);
        removed
    });
    assert!(removed.contains("the tap on") && removed.contains("orders.dlq"), "{removed}");
    vhost.wait_for_taps(0).await;
    vhost.wait_for_ready("orders.dlq", sent).await;
    vhost.wait_for_statistic("orders", "messages_dlx", json!(0)).await;
}

async fn a_catch_all_policy_returns_no_copies_from_a_full_tap(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    let catch_all = json!({ "dead-letter-exchange": "orders.dlx", "overflow": "reject-publish" });
    vhost.policy("all", ".*", 0, catch_all.clone()).await;
    let mut small = catch_all;
    small["max-length"] = 2.into();
    vhost.policy("small", r"^dlqd\.", 1, small).await;
    let mut daemon = vhost.watch("&tap=durable", "").await;
    daemon.stop().await;
    vhost.fail("orders.placed", 0..10).await;
    daemon.restart().await;
    vhost.expect(&daemon, "orders.dlq", 10, 10).await;
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[("job_type", "orders.placed")]), Some(2.0));
    assert_eq!(vhost.numbers("orders.dlq", 10).await, Vec::from_iter(0..10));

    vhost.policy("small", r"^dlqd\.", 1, json!({ "expires": 3_600_000 })).await;
    vhost.wait_for_taps(0).await;
}

async fn unsafe_exchanges_are_left_alone(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.exchange("work", "topic").await;
    vhost.exchange("hashed", "x-consistent-hash").await;
    vhost.api("PUT", "exchanges/fleeting", json!({ "type": "fanout", "auto_delete": true })).await;
    for (name, exchange) in [("a", "hashed"), ("b", "fleeting"), ("c", "")] {
        let dlq = format!("{name}.dlq");
        let mut arguments = json!({ "x-dead-letter-exchange": exchange });
        vhost.queue(&dlq, json!({})).await;
        match exchange {
            "" => arguments["x-dead-letter-routing-key"] = dlq.into(),
            _ => vhost.bind(exchange, "1", &dlq).await,
        }
        vhost.queue(name, arguments).await;
        vhost.bind("work", &format!("{name}.*"), name).await;
    }
    let daemon = vhost.watch("&tap=durable", "").await;
    for number in 0..20 {
        vhost.fail(&format!("a.{number}"), number..number + 1).await;
    }
    vhost.expect(&daemon, "a.dlq", 20, 20).await;
    assert_eq!(vhost.own("queues").await, [""; 0]);
    let status: Value = daemon.get("/v1/status").await;
    for reason in ["could take messages away", "keep the auto-delete exchange", "named dead letter exchange"] {
        assert!(status.to_string().contains(reason), "{reason} is not in {status}");
    }
}
