//! With `peek`, dlqd sees the dead letters that come by the default exchange, by reading a classic queue itself.

use std::ops::Range;

use lapin::types::FieldTable;
use serde_json::{Value, json};

use super::broker::Release;
use super::formats::{AWKWARD_JSON, node_consumer, replay_through};
use super::replay::{ALLOW, replay};
use super::vhost::{TestVhost, persistent, quorum, text};
use crate::support::{Daemon, dlqd};

on_both_releases!(each_death_counts_once_and_the_order_stays, a_replay_is_judged_without_a_tap);

const TOTAL: &str = "dlqd_dead_letters_total";

/// Publishes one dead letter of the job type `mail` for each number, by the default exchange.
async fn put(vhost: &TestVhost<'_>, queue: &str, numbers: Range<usize>) {
    let mut headers = FieldTable::default();
    headers.insert("x-error".into(), text("the mailbox is full"));
    let properties = persistent().with_type("mail".into()).with_headers(headers);
    let messages: Vec<_> = numbers.map(|number| (properties.clone(), number.to_string().into_bytes())).collect();
    vhost.publish("", queue, messages).await;
}

async fn each_death_counts_once_and_the_order_stays(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.queue("mail.dlq", json!({})).await;
    put(&vhost, "mail.dlq", 0..5).await;
    let mut daemon = vhost.watch("&peek=300", "").await;
    vhost.wait_for_advice(&daemon, "by reading the queue").await;
    // The first five are identical to the backlog.
    put(&vhost, "mail.dlq", 0..100).await;
    vhost.expect(&daemon, "mail.dlq", 105, 100).await;

    // Another client reads those that arrive while dlqd is away.
    daemon.kill();
    put(&vhost, "mail.dlq", 100..150).await;
    dlqd(&["scan", &vhost.url(""), "--inspect"]).await.ok();
    daemon.restart().await;
    vhost.expect(&daemon, "mail.dlq", 155, 150).await;
    assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "mail")]), Some(150.0));

    // Past the bound they are counted from depth, and not again when dlqd can read the queue once more.
    daemon.stop().await;
    put(&vhost, "mail.dlq", 150..350).await;
    daemon.restart().await;
    vhost.wait_for_advice(&daemon, "peek reads at most 300").await;
    vhost.expect(&daemon, "mail.dlq", 355, 350).await;
    daemon.write_config(&format!("[sources.main]\nurl = '{}'", vhost.url("&peek=1000")));
    daemon.restart().await;
    vhost.wait_for_advice(&daemon, "by reading the queue").await;
    put(&vhost, "mail.dlq", 350..360).await;
    vhost.expect(&daemon, "mail.dlq", 365, 360).await;
    assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "mail")]), Some(160.0));

    daemon.stop().await;
    assert_eq!(vhost.numbers("mail.dlq", 365).await, Vec::from_iter((0..5).chain(0..360)));
    assert_eq!(vhost.own("queues").await, [""; 0]);
}

async fn a_replay_is_judged_without_a_tap(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.exchange("work", "topic").await;
    for queue in ["orders", "orders.dlq"] {
        vhost.queue(queue, json!({})).await;
    }
    vhost.bind("work", "orders.*", "orders").await;
    let mut consumer = node_consumer(&vhost);
    replay_through(&vhost, consumer.arg(""), "&peek=100", AWKWARD_JSON.as_bytes(), "originalMessage").await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn identical_messages_that_were_peeked_after_a_plan_are_not_in_it() {
    let vhost = TestVhost::new(Release::V4).await;
    vhost.queue("mail.dlq", json!({})).await;
    let mut daemon = vhost.watch("&peek=100", ALLOW).await;
    put(&vhost, "mail.dlq", 0..10).await;
    vhost.expect(&daemon, "mail.dlq", 10, 10).await;
    let plan = daemon.cli(&["replay", "--queue", &vhost.label("mail.dlq"), "--dismiss", "--json"]).await.ok().json();
    // A purge misses the messages that a read holds, so dlqd is stopped for it.
    daemon.stop().await;
    vhost.api("DELETE", "queues/mail.dlq/contents", Value::Null).await;
    put(&vhost, "mail.dlq", 0..10).await;
    daemon.restart().await;
    vhost.expect(&daemon, "mail.dlq", 10, 20).await;

    let run = daemon.cli(&["replay", "approve", plan["id"].as_str().unwrap(), "--json"]).await.json();
    assert_eq!(run["progress"]["sent"], 0, "{run}");
    daemon.cli(&["replay", "cancel", plan["id"].as_str().unwrap()]).await;
    // A death is counted even if it is dismissed before the next poll.
    put(&vhost, "mail.dlq", 10..15).await;
    assert_eq!(replay(&daemon, &vhost, "mail.dlq", &["--dismiss"]).await["progress"]["sent"], 15);
    vhost.expect(&daemon, "mail.dlq", 0, 25).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn nothing_is_read_by_default_or_where_it_could_do_harm() {
    let vhost = TestVhost::new(Release::V4).await;
    let queues = [("a.dlq", json!({})), ("b.dlq", quorum()), ("c.dlq", json!({ "x-expires": 600_000 }))];
    for (queue, arguments) in &queues {
        vhost.queue(queue, arguments.clone()).await;
    }
    vhost.queue("consumed.dlq", json!({})).await;
    let _consumer = vhost.consume("consumed.dlq").await;
    let by_default = vhost.watch("", "").await;
    let peeking = vhost.watch("&peek=100", "exclude = '*/a.dlq'").await;
    for advice in ["only classic queues", "expires when it is unused", "has a consumer"] {
        vhost.wait_for_advice(&peeking, advice).await;
    }
    let user = vhost.user(["^$"; 3]).await;
    let denied = vhost.url("&peek=100").replace("guest:guest", &format!("{user}:{user}"));
    let denied = Daemon::start(&[], &format!("[sources.main]\nurl = '{denied}'")).await;
    vhost.wait_for_advice(&denied, "peek needs read on a.dlq").await;
    for (queue, _) in queues {
        vhost.wait_for_statistic(queue, "messages", json!(0)).await;
        put(&vhost, queue, 0..2).await;
        vhost.expect(&by_default, queue, 2, 2).await;
        assert!(vhost.take(queue, 2, true).await.iter().all(|delivery| !delivery.redelivered), "{queue}");
    }
}
