//! Watching and scanning a healthy broker: what is counted with and without a tap, and with which permissions.

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::broker::Release;
use super::vhost::{TestVhost, persistent, quorum, text};
use crate::support::{Daemon, Receiver, dlqd, eventually, unique};

on_both_releases!(
    polling_counts_rises_and_not_the_backlog,
    every_kind_of_exchange_is_tapped_exactly,
    what_came_while_the_tap_was_away_counts_once,
    inspection_reads_a_backlog_and_leaves_it_in_order,
    the_least_permissions_are_enough_and_a_missing_one_is_named,
    tls_serves_both_protocols,
);

const TOTAL: &str = "dlqd_dead_letters_total";

async fn polling_counts_rises_and_not_the_backlog(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", quorum(), quorum()).await;
    vhost.fail("orders.placed", 0..7).await;
    vhost.wait_for_ready("orders.dlq", 7).await;
    let mut daemon = vhost.watch("", "").await;
    vhost.expect(&daemon, "orders.dlq", 7, 0).await;
    vhost.fail("orders.placed", 7..12).await;
    vhost.expect(&daemon, "orders.dlq", 12, 5).await;
    daemon.kill();
    vhost.fail("orders.placed", 12..15).await;
    daemon.restart().await;
    vhost.expect(&daemon, "orders.dlq", 15, 8).await;

    let status = daemon.cli(&["status"]).await.ok().stdout;
    assert!(status.contains("depth only") && status.contains("?tap=on"), "{status}");
    assert!(daemon.text("/v1/status").await.contains("lower_bound"));
    assert!(daemon.metrics().await.sum("dlqd_oldest_message_age_seconds", &[]).is_some());
    assert_eq!(vhost.own("queues").await, [""; 0]);
}

async fn every_kind_of_exchange_is_tapped_exactly(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.exchange("work", "topic").await;
    let kinds = ["direct", "topic", "fanout", "headers"];
    for kind in kinds {
        let dlx = format!("{kind}-x");
        let bin = format!("{kind}-bin");
        vhost.exchange(&dlx, kind).await;
        vhost.queue(&bin, json!({})).await;
        let binding = json!({ "routing_key": format!("{kind}.job"), "arguments": { "x-match": "all", "tier": 3 } });
        vhost.api("POST", &format!("bindings/e/{dlx}/q/{bin}"), binding).await;
        vhost.queue(kind, json!({})).await;
        vhost.bind("work", &format!("{kind}.*"), kind).await;
        vhost.policy(kind, &format!("^{kind}$"), 1, json!({ "dead-letter-exchange": dlx })).await;
    }
    let keys = "job_type = \"kind\"\nversion = \"header:schema\"\nkeep.order = \"order.id\"";
    let mut daemon = vhost.watch("&tap=on", keys).await;
    vhost.wait_for_taps(4).await;
    let mut headers = FieldTable::default();
    headers.insert("tier".into(), AMQPValue::ShortInt(3)).insert("schema".into(), text("v17"));
    let body = json!({ "kind": "refund", "order": { "id": "order-42", "note": "do-not-store" } }).to_string();
    for kind in kinds {
        let message = (persistent().with_headers(headers.clone()), body.clone().into_bytes());
        vhost.publish("work", &format!("{kind}.job"), vec![message; 3]).await;
        vhost.take(kind, 3, false).await;
    }
    for kind in kinds {
        let queue = vhost.label(&format!("{kind}-bin"));
        daemon.wait_for_metric(TOTAL, &[("queue", &queue), ("job_type", "refund")], 3.0).await;
    }
    vhost.expect(&daemon, "headers-bin", 3, 3).await;
    let export = daemon.text("/v1/export").await;
    for expected in ["v17", "order-42", "Rejected by the consumer", &format!(r#""origin":"{}""#, vhost.label("topic"))]
    {
        assert!(export.contains(expected), "{expected} is not in {export}");
    }
    daemon.assert_nowhere("do-not-store").await;
    daemon.stop().await;
    vhost.wait_for_taps(0).await;
}

async fn what_came_while_the_tap_was_away_counts_once(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    let (mut exclusive, mut durable) = tokio::join!(vhost.watch("&tap=on", ""), vhost.watch("&tap=durable", ""));
    vhost.fail("orders.before", 0..4).await;
    for daemon in [&mut exclusive, &mut durable] {
        daemon.wait_for_metric(TOTAL, &[("job_type", "orders.before")], 4.0).await;
        daemon.kill();
    }
    vhost.fail("orders.away", 4..10).await;
    tokio::join!(exclusive.restart(), durable.restart());
    exclusive.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    vhost.fail("orders.after", 10..12).await;
    tokio::join!(vhost.expect(&exclusive, "orders.dlq", 12, 12), vhost.expect(&durable, "orders.dlq", 12, 12));
    assert_eq!(exclusive.metrics().await.sum(TOTAL, &[("job_type", "unknown")]), Some(6.0));
    assert_eq!(durable.metrics().await.sum(TOTAL, &[("job_type", "orders.away")]), Some(6.0));

    // With taps off, deaths are counted from depth while the durable tap fills. They must not count again later.
    for (tap, numbers) in [("off", 12..15), ("durable", 15..16)] {
        durable.write_config(&format!("[sources.main]\nurl = \"{}\"", vhost.url(&format!("&tap={tap}"))));
        durable.restart().await;
        vhost.fail("orders.later", numbers.clone()).await;
        vhost.expect(&durable, "orders.dlq", numbers.end, numbers.end).await;
    }
}

async fn inspection_reads_a_backlog_and_leaves_it_in_order(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    vhost.pair("mail", json!({}), quorum()).await;
    vhost.queue("log.dlq", json!({ "x-queue-type": "stream" })).await;
    vhost.fail("orders.placed", 0..450).await;
    vhost.fail("mail.welcome", 0..3).await;
    vhost.publish("", "log.dlq", vec![(persistent().with_type("Streamed".into()), Vec::new()); 5]).await;
    vhost.wait_for_ready("orders.dlq", 450).await;

    let plain = dlqd(&["scan", &vhost.url("")]).await.ok().stdout;
    assert!(plain.contains("450") && plain.contains("--inspect") && !plain.contains("orders.placed"), "{plain}");
    let read = dlqd(&["scan", &vhost.url(""), "--inspect"]).await.ok().stdout;
    assert!(read.contains("orders.placed") && read.contains("Streamed") && read.contains("delivery limit"), "{read}");
    assert!(!read.contains("mail.welcome"), "{read}");
    assert_eq!(vhost.numbers("orders.dlq", 450).await, Vec::from_iter(0..450));
    assert!(vhost.take("mail.dlq", 3, true).await.iter().all(|delivery| !delivery.redelivered));
}

async fn the_least_permissions_are_enough_and_a_missing_one_is_named(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    let url = |user: &str, options: &str| vhost.url(options).replace("guest:guest", &format!("{user}:{user}"));
    let watch = async |user: &str| {
        let daemon = Daemon::start(&[&url(user, "&tap=on")], "").await;
        daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
        daemon
    };
    let poller = vhost.user(["^$"; 3]).await;
    let own = r"^dlqd\.";
    let half = vhost.user([own; 3]).await;
    let tapper = vhost.user([own, own, r"^dlqd\.|^orders\.dlx$"]).await;
    let (polling, unbound, tapping) = tokio::join!(watch(&poller), watch(&half), watch(&tapper));
    vhost.fail("orders.placed", 0..3).await;
    tapping.wait_for_metric(TOTAL, &[("job_type", "orders.placed")], 3.0).await;
    for (daemon, lacking) in [(&polling, "the tap itself"), (&unbound, "the exchange")] {
        vhost.expect(daemon, "orders.dlq", 3, 3).await;
        let status = daemon.text("/v1/status").await;
        assert!(status.contains(lacking) && status.contains("read on orders.dlx"), "{status}");
    }

    let refusal = async |args: &[&str], named: &str| {
        let output = dlqd(args).await;
        assert!(output.code != 0 && output.stderr.contains(named), "{named}: {output:?}");
    };
    refusal(&["scan", &url(&tapper, ""), "--inspect"], "needs read on orders.dlq").await;
    refusal(&["scan", &vhost.url("").replace(&vhost.name, "nowhere")], "the vhost nowhere does not exist").await;
    refusal(&["scan", &vhost.url("").replace("guest:guest", "guest:wrong")], "the password is wrong").await;
    vhost.api("DELETE", &format!("permissions/{poller}"), Value::Null).await;
    refusal(&["scan", &url(&poller, "")], "rabbitmqctl set_permissions").await;
}

async fn tls_serves_both_protocols(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    let broker = vhost.broker;
    let files = &vhost.broker.certificates;
    let url = format!(
        "amqps://localhost:{}/{}?tap=on&management=https://localhost:{}",
        broker.amqps, vhost.name, broker.https
    );
    let tls = format!("tls = {{ ca = {:?}, cert = {:?}, key = {:?} }}", files.ca, files.cert, files.key);
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = \"{url}\"\n{tls}")).await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    vhost.fail("orders.placed", 0..2).await;
    daemon.wait_for_metric(TOTAL, &[("job_type", "orders.placed")], 2.0).await;
    let untrusted = dlqd(&["scan", &url]).await;
    assert!(untrusted.code != 0 && untrusted.stderr.contains("certificate"), "{untrusted:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_url_without_a_vhost_follows_every_one_as_queues_come_and_go() {
    let (first, second) = tokio::join!(TestVhost::with_orders(Release::V4), TestVhost::new(Release::V4));
    let user = first.user([".*"; 3]).await;
    let root = TestVhost::join(first.broker, "%2F").await;
    let everything = json!({ "configure": ".*", "write": ".*", "read": ".*" });
    let in_root = format!("{}.dlq", unique("root"));
    root.queue(&in_root, json!({})).await;
    for vhost in [&second, &root] {
        vhost.api("PUT", &format!("permissions/{user}"), everything.clone()).await;
    }
    let url = first
        .url("&tap=durable")
        .replace("guest:guest", &format!("{user}:{user}"))
        .replace(&format!("/{}", first.name), "");
    let daemon = Daemon::start(&[&url], "").await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", &in_root)], 0.0).await;
    first.expect(&daemon, "orders.dlq", 0, 0).await;

    // What dies in a new queue before dlqd has found it is inflow too.
    daemon.signal("STOP");
    second.pair("orders", json!({}), json!({})).await;
    second.fail("orders.placed", 0..3).await;
    daemon.signal("CONT");
    second.expect(&daemon, "orders.dlq", 3, 3).await;

    first.api("DELETE", "queues/orders.dlq", Value::Null).await;
    first.wait_for_taps(0).await;
    second.broker.api("DELETE", &format!("vhosts/{}", second.name), &Value::Null).await;
    eventually("only one queue to be left", || async {
        let metrics = daemon.metrics().await.0;
        let depths: Vec<_> = metrics.lines().filter(|line| line.starts_with("dlqd_depth{")).collect();
        if depths.len() == 1 { Ok(()) } else { Err(format!("{depths:?}")) }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_flood_into_a_polled_queue_raises_a_spike() {
    let (vhost, receiver) = tokio::join!(TestVhost::with_orders(Release::V4), Receiver::start());
    let daemon = Daemon::start(&[&vhost.url(""), "--webhook", &receiver.url], "").await;
    vhost.expect(&daemon, "orders.dlq", 0, 0).await;
    vhost.fail("orders.placed", 0..1000).await;
    let call = receiver.wait_for("a spike", |call| call.json["data"]["rule"] == "spike").await;
    assert_eq!(call.json["data"]["queue"], vhost.label("orders.dlq"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_tap_follows_the_bindings_and_comes_back_when_deleted() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    let daemon = vhost.watch("&tap=durable", "").await;
    let tap = vhost.own("queues").await.remove(0);
    vhost.api("DELETE", &format!("queues/{tap}"), Value::Null).await;
    vhost.exchange("more", "fanout").await;
    vhost.bind("more", "", "orders.dlq").await;
    eventually("the tap to be bound again", || async {
        let bindings =
            vhost.broker.try_api("GET", &format!("queues/{}/{tap}/bindings", vhost.name), &Value::Null).await?;
        if bindings.as_array().unwrap().len() == 3 { Ok(()) } else { Err(bindings.to_string()) }
    })
    .await;
    vhost.publish("more", "direct.publish", [(persistent(), Vec::new())]).await;
    vhost.fail("orders.placed", 0..2).await;
    vhost.expect(&daemon, "orders.dlq", 3, 3).await;
    assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "direct.publish")]), Some(1.0));
}
