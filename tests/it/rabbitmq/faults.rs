//! A broker that hangs, restarts, has an alarm, or is set up so that it shows less than usual.

use futures_util::StreamExt;
use lapin::options::BasicAckOptions;
use serde_json::json;
use tokio::sync::watch;

use super::broker::{RabbitNode, Release};
use super::relay;
use super::replay::{ALLOW, replay};
use super::vhost::{TestVhost, at_least_once, quorum};
use crate::support::{Daemon, dlqd};

on_both_releases!(a_node_without_its_metrics_collector_is_watched);

const TOTAL: &str = "dlqd_dead_letters_total";

/// RabbitMQ's official container image is set up in this way.
async fn a_node_without_its_metrics_collector_is_watched(release: Release) {
    let broker = RabbitNode::new(release, "management_agent.disable_metrics_collector = true").await;
    broker.api("PUT", "vhosts/shop", &json!({})).await;
    let vhost = TestVhost::join(&broker, "shop").await;
    vhost.pair("orders", at_least_once(), quorum()).await;
    vhost.policy("dead-letters", "^(payment|mail)", 0, json!({ "dead-letter-exchange": "amq.direct" })).await;
    for name in ["payment", "payment.failed", "mail", "mail.failed"] {
        vhost.queue(name, json!({})).await;
    }
    let _reader_of_events = vhost.consume("payment.failed").await;
    let daemon = vhost.watch("&tap=durable", ALLOW).await;
    vhost.fail("orders.placed", 0..3).await;
    vhost.expect(&daemon, "orders.dlq", 3, 3).await;
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum(TOTAL, &[("job_type", "orders.placed")]), Some(3.0));
    assert_eq!(metrics.sum("dlqd_depth", &[("queue", "shop/mail.failed")]), Some(0.0));
    assert_eq!(metrics.sum("dlqd_depth", &[("queue", "shop/payment.failed")]), None);
    assert!(dlqd(&["audit", &vhost.url("")]).await.stdout.contains("dead_letter_unroutable"));
    let (run, _) = tokio::join!(replay(&daemon, &vhost, "orders.dlq", &[]), vhost.work("orders", 3));
    assert_eq!(run["progress"]["succeeded"], 3, "{run}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn nodes_that_accept_a_connection_and_stay_silent_are_passed_over() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    let silent = relay::silent().await;
    let RabbitNode { amqp, http, .. } = vhost.broker;
    let url = format!(
        "amqp://127.0.0.1:{silent},127.0.0.1:{amqp}/{}?tap=on&management=http://127.0.0.1:{silent},http://127.0.0.1:{http}",
        vhost.name
    );
    let daemon = Daemon::start(&[&url], "").await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    vhost.fail("orders.placed", 0..2).await;
    daemon.wait_for_metric(TOTAL, &[("job_type", "orders.placed")], 2.0).await;
}

/// Turns each passive declare of a user's queue into an ordinary one, for which the broker wants the configure
/// permission. RabbitMQ 4.2.6 and 4.3.0 want it for a passive declare too, and refuse in the same way.
fn make_declares_need_configure(bytes: &mut [u8]) {
    const QUEUE_DECLARE: [u8; 6] = [0, 50, 0, 10, 0, 0];
    let names: Vec<_> = memchr::memmem::find_iter(bytes, &QUEUE_DECLARE).map(|at| at + QUEUE_DECLARE.len()).collect();
    for name in names {
        let flags = name + 1 + usize::from(bytes[name]);
        if !bytes[name + 1..].starts_with(b"dlqd.") {
            bytes[flags] &= !1;
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn the_documented_users_work_where_a_passive_declare_is_refused() {
    let vhost = TestVhost::new(Release::V4).await;
    vhost.pair("orders", json!({}), quorum()).await;
    vhost.fail("orders.placed", 0..4).await;
    vhost.wait_for_statistic("orders.dlq", "messages", json!(4)).await;
    let watcher = vhost.user([r"^dlqd\.", r"^dlqd\.", r"^dlqd\.|^orders\.dlx$"]).await;
    let replayer = vhost.user([r"^dlqd\.", r"^dlqd\.|^orders$", r"^dlqd\.|^orders\.dlq$"]).await;
    let port = relay::rewriting(vhost.broker.amqp, make_declares_need_configure).await;
    let url = vhost
        .url("&tap=on")
        .replace(&format!(":{}", vhost.broker.amqp), &format!(":{port}"))
        .replace("guest:guest", &format!("{watcher}:{watcher}"));
    let keys = format!("replay.username = \"{replayer}\"\nreplay.password = \"{replayer}\"\n{ALLOW}");
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = \"{url}\"\n{keys}")).await;
    vhost.expect(&daemon, "orders.dlq", 4, 0).await;
    let (_worker, mut deliveries) = vhost.consume("orders").await;
    let work = async {
        for _ in 0..4 {
            deliveries.next().await.unwrap().unwrap().ack(BasicAckOptions::default()).await.unwrap();
        }
    };
    let (run, ()) = tokio::join!(replay(&daemon, &vhost, "orders.dlq", &[]), work);
    assert_eq!(run["progress"]["succeeded"], 4, "{run}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4 and prlimit"]
async fn a_durable_tap_keeps_what_a_full_disk_did_not_store() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    let mut daemon = vhost.watch("&tap=durable", "").await;
    daemon.limit("--fsize=16384:");
    vhost.fail("orders.placed", 0..10).await;
    vhost.expect(&daemon, "orders.dlq", 10, 10).await;
    assert_eq!(daemon.metrics().await.sum("dlqd_ledger_writable", &[]), Some(0.0));
    daemon.restart().await;
    vhost.expect(&daemon, "orders.dlq", 10, 10).await;
    assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "orders.placed")]), Some(10.0));
}

mod long {
    use std::time::Duration;

    use super::super::replay::wait_for_run;
    use super::*;
    use crate::support::eventually;

    on_both_releases!(
        a_restart_of_the_broker_is_not_inflow,
        a_hundred_kills_under_load_count_nothing_twice,
        a_replay_waits_for_the_end_of_a_disk_alarm,
    );

    #[tokio::test]
    #[ignore = "needs RabbitMQ 4"]
    async fn a_broker_that_hangs_is_down_and_its_deaths_count_once_afterwards() {
        let vhost = TestVhost::with_orders(Release::V4).await;
        let (freeze, frozen) = watch::channel(false);
        let mut url = vhost.url("&tap=durable");
        for port in [vhost.broker.amqp, vhost.broker.http] {
            url = url.replace(&format!(":{port}"), &format!(":{}", relay::freezable(port, frozen.clone()).await));
        }
        let daemon = Daemon::start(&[&url], "").await;
        daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
        vhost.fail("orders.placed", 0..5).await;
        vhost.expect(&daemon, "orders.dlq", 5, 5).await;
        freeze.send_replace(true);
        vhost.fail("orders.placed", 5..30).await;
        daemon.wait_for_metric("dlqd_source_up", &[], 0.0).await;
        freeze.send_replace(false);
        vhost.expect(&daemon, "orders.dlq", 30, 30).await;
        assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[("job_type", "orders.placed")]), Some(30.0));
    }

    /// Makes the management API's alarm check fail, as if the alarm began just after it.
    fn hide_alarm_check(bytes: &mut [u8]) {
        if let Some(at) = memchr::memmem::find(bytes, b"checks/alarms") {
            bytes[at] = b'x';
        }
    }

    async fn a_replay_waits_for_the_end_of_a_disk_alarm(release: Release) {
        let broker = RabbitNode::new(release, "").await;
        broker.api("PUT", "vhosts/shop", &json!({})).await;
        let vhost = TestVhost::join(&broker, "shop").await;
        let hiding_port = relay::rewriting(broker.http, hide_alarm_check).await;
        // A window that was published just as the alarm began is in doubt, and may arrive twice.
        for (name, port, most_doubled) in [("warned", broker.http, 0), ("surprised", hiding_port, 20)] {
            let dlq = format!("{name}.dlq");
            vhost.pair(name, json!({}), json!({})).await;
            vhost.fail(&format!("{name}.job"), 0..30).await;
            vhost.wait_for_ready(&dlq, 30).await;
            let url = vhost.url("").replace(&format!(":{}", broker.http), &format!(":{port}"));
            let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = \"{url}\"\n{ALLOW}\nsample = 30")).await;
            vhost.expect(&daemon, &dlq, 30, 0).await;
            broker.set_disk_alarm(true).await;
            let run = replay(&daemon, &vhost, &dlq, &["--detach"]).await;
            let path = format!("/v1/replays/{}", run["id"].as_str().unwrap());
            let waiting = eventually("the run to name the alarm", || async {
                let run = daemon.get(&path).await;
                if run["reason"].to_string().contains("alarm") { Ok(run) } else { Err(run.to_string()) }
            })
            .await;
            assert_eq!((&waiting["progress"]["sent"], &waiting["progress"]["skipped"]), (&json!(0), &json!({})));
            assert_eq!(vhost.ready(name).await, 0);
            broker.set_disk_alarm(false).await;
            wait_for_run(&daemon, &run, "/progress/sent", json!(30)).await;
            vhost.wait_for_ready(&dlq, 0).await;
            let mut arrived = vhost.numbers(name, vhost.ready(name).await).await;
            assert!(arrived.len() <= 30 + most_doubled, "{arrived:?}");
            arrived.sort_unstable();
            arrived.dedup();
            assert_eq!(arrived, Vec::from_iter(0..30));
        }
    }

    async fn a_restart_of_the_broker_is_not_inflow(release: Release) {
        let mut broker = RabbitNode::new(release, "").await;
        broker.api("PUT", "vhosts/shop", &json!({})).await;
        let vhost = TestVhost::join(&broker, "shop").await;
        vhost.pair("orders", json!({}), json!({})).await;
        vhost.pair("mail", quorum(), quorum()).await;
        let mut daemons = Vec::new();
        for tap in ["&tap=off", "&tap=on", "&tap=durable"] {
            daemons.push(vhost.watch(tap, "").await);
        }
        drop(vhost);
        for round in 0..3 {
            let vhost = TestVhost::join(&broker, "shop").await;
            for name in ["orders", "mail"] {
                vhost.fail(&format!("{name}.job"), 0..500).await;
                for daemon in &daemons {
                    vhost.expect(daemon, &format!("{name}.dlq"), 500 * (round + 1), 500 * (round + 1)).await;
                }
            }
            drop(vhost);
            if round < 2 {
                broker.stop().await;
                daemons[0].wait_for_metric("dlqd_source_up", &[], 0.0).await;
                broker.start().await;
            }
        }
    }

    async fn a_hundred_kills_under_load_count_nothing_twice(release: Release) {
        let vhost = TestVhost::with_orders(release).await;
        let mut daemons = <[_; 2]>::from(tokio::join!(vhost.watch("&tap=on", ""), vhost.watch("&tap=durable", "")));
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..100 {
            let pause = Duration::from_millis(random.u64(..300));
            let [first, second] = &mut daemons;
            tokio::join!(vhost.fail("orders.placed", round * 500..(round + 1) * 500), async {
                tokio::time::sleep(pause).await;
                tokio::join!(first.restart(), second.restart());
            });
        }
        for daemon in &daemons {
            vhost.expect(daemon, "orders.dlq", 50_000, 50_000).await;
        }
        let tapped = daemons[1].metrics().await.sum("dlqd_dead_letters_total", &[("job_type", "orders.placed")]);
        assert_eq!(tapped, Some(50_000.0));
    }
}
