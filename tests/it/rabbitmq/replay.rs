//! Replays: what a message looks like when it returns, and what happens when it cannot be sent.

use std::time::Duration;

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::broker::Release;
use super::vhost::{TestVhost, persistent, quorum, text};
use crate::support::{Daemon, eventually};

on_both_releases!(
    a_message_returns_unchanged_to_its_own_queue_and_can_fail_again,
    a_quorum_queue_goes_from_its_head_and_refuses_a_selection,
);

/// The keys of a source that allow replay. The text ends inside the `[replay]` table, so more keys can follow.
pub const ALLOW: &str = "replay.allow = true\nrabbitmq.settle = \"1s\"\n[replay]\nmax_rate = 5000";

/// Approves the plan, and gives the run as it is when the command returns.
pub async fn replay(daemon: &Daemon, vhost: &TestVhost<'_>, queue: &str, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", &vhost.label(queue), "--yes", "--json"], more].concat()).await.json()
}

/// Waits until the run has `value` at the JSON `pointer`, and returns the run.
pub async fn wait_for_run(daemon: &Daemon, run: &Value, pointer: &str, value: Value) -> Value {
    eventually(&format!("{pointer} to be {value}"), || async {
        let run = daemon.get(&format!("/v1/replays/{}", run["id"].as_str().unwrap())).await;
        if run.pointer(pointer) == Some(&value) { Ok(run) } else { Err(run.to_string()) }
    })
    .await
}

async fn a_message_returns_unchanged_to_its_own_queue_and_can_fail_again(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    vhost.queue("bystander", json!({})).await;
    vhost.bind("work", "orders.*", "bystander").await;
    vhost.exchange("unrouted", "fanout").await;
    vhost.policy("alternate", "^dlqd", 0, json!({ "alternate-exchange": "unrouted" })).await;
    let own = r"^dlqd\.";
    let user = vhost.user([own, r"^dlqd\.|^orders$", r"^dlqd\.|^orders\.dlq$"]).await;
    let daemon =
        vhost.watch("&tap=on", &format!("replay.username = \"{user}\"\nreplay.password = \"{user}\"\n{ALLOW}")).await;

    let mut headers = FieldTable::default();
    headers.insert("tenant".into(), text("a")).insert("small".into(), AMQPValue::ShortShortInt(-3));
    headers.insert("raw".into(), AMQPValue::ByteArray(vec![0xff, 0].into()));
    let properties = persistent().with_correlation_id("c".into()).with_priority(4).with_timestamp(1_700_000_000);
    let body: Vec<_> = (0..300_000_u32).map(|n| n as u8).collect();
    let sent = properties.clone().with_user_id("guest".into()).with_headers(headers.clone());
    vhost.publish("work", "orders.placed", [(sent, body.clone())]).await;
    vhost.take("orders", 1, false).await;
    vhost.wait_for_ready("orders.dlq", 1).await;

    for (count, outcome) in [(1, "failed"), (2, "succeeded")] {
        let (run, taken) =
            tokio::join!(replay(&daemon, &vhost, "orders.dlq", &[]), vhost.take("orders", 1, count == 2));
        assert_eq!(run["progress"][outcome], 1, "{run}");
        let message = &taken[0];
        let got = taken[0].properties.headers().clone().unwrap();
        assert_eq!((message.routing_key.as_str(), &message.data), ("orders.placed", &body));
        assert_eq!(message.properties, properties.clone().with_headers(got.clone()));
        let users = got.inner().iter().filter(|(name, _)| !name.as_str().starts_with("x-dlqd-"));
        assert!(users.eq(headers.inner()), "{got:?}");
        assert_eq!(got.inner()["x-dlqd-replay-count"], AMQPValue::LongLongInt(count));
        assert!(got.contains_key("x-dlqd-replay-id") && got.contains_key("x-dlqd-original-x-death"));
    }
    vhost.expect(&daemon, "orders.dlq", 0, 2).await;
    assert_eq!(vhost.ready("bystander").await, 1);
    assert_eq!(vhost.own("exchanges").await, [""; 0]);
}

async fn a_quorum_queue_goes_from_its_head_and_refuses_a_selection(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", json!({}), json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 })).await;
    let daemon = vhost.watch("&tap=on", ALLOW).await;
    for number in 0..9 {
        vhost.fail("orders.placed", number..number + 1).await;
    }
    vhost.wait_for_ready("orders.dlq", 9).await;
    for selection in [["--job-type", "orders.placed"], ["--since", "1h"], ["--job-type", "*"]] {
        let run = replay(&daemon, &vhost, "orders.dlq", &selection).await;
        assert!(run["reason"].as_str().unwrap().contains("quorum queue"), "{run}");
    }
    assert_eq!(replay(&daemon, &vhost, "orders.dlq", &["--dismiss", "--limit", "2"]).await["progress"]["sent"], 2);
    let (run, numbers) =
        tokio::join!(replay(&daemon, &vhost, "orders.dlq", &["--limit", "3"]), vhost.numbers("orders", 3));
    assert_eq!((&run["progress"]["succeeded"], numbers), (&json!(3), vec![2, 3, 4]));
    assert_eq!(vhost.numbers("orders.dlq", 4).await, [5, 6, 7, 8]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_quorum_message_that_cannot_be_sent_is_not_worn_out_by_trying() {
    let vhost = TestVhost::new(Release::V4).await;
    let mut limited = quorum();
    limited["x-delivery-limit"] = 2.into();
    vhost.pair("orders", json!({}), limited).await;
    vhost.pair("gone", json!({}), json!({})).await;
    vhost.bind("gone.dlx", "gone.*", "orders.dlq").await;
    vhost.fail("gone.job", 7..8).await;
    vhost.wait_for_ready("orders.dlq", 1).await;
    vhost.api("DELETE", "queues/gone", Value::Null).await;
    let daemon = vhost.watch("", ALLOW).await;
    for _ in 0..5 {
        let run = replay(&daemon, &vhost, "orders.dlq", &[]).await;
        assert!(run["reason"].as_str().unwrap().contains("no longer exists"), "{run}");
        daemon.cli(&["replay", "cancel", run["id"].as_str().unwrap()]).await.ok();
        vhost.wait_for_ready("orders.dlq", 1).await;
    }
    assert_eq!(vhost.numbers("orders.dlq", 1).await, [7]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn identical_messages_are_taken_as_often_as_planned_and_the_rest_keep_their_order() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    for number in 0..30 {
        vhost.publish("orders.dlx", "orders.twin", vec![(persistent(), b"1000".to_vec()); 2]).await;
        vhost.publish("orders.dlx", "orders.other", [(persistent(), number.to_string().into_bytes())]).await;
    }
    let daemon = vhost.watch("&tap=on", ALLOW).await;
    let twins = ["--job-type", "orders.twin"];
    let some = [&twins[..], &["--limit", "45"]].concat();
    let (run, _) = tokio::join!(replay(&daemon, &vhost, "orders.dlq", &some), async {
        vhost.take("orders", 10, true).await;
        vhost.take("orders", 35, true).await
    });
    assert_eq!(run["progress"]["succeeded"], 45, "{run}");
    let dismissed = replay(&daemon, &vhost, "orders.dlq", &[&twins[..], &["--dismiss"]].concat()).await;
    assert_eq!((&dismissed["progress"]["sent"], vhost.ready("orders").await), (&json!(15), 0));
    assert_eq!(vhost.numbers("orders.dlq", 30).await, Vec::from_iter(0..30));
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn success_is_not_claimed_without_a_worker_or_without_a_tap() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    vhost.fail("orders.placed", 0..6).await;
    vhost.wait_for_ready("orders.dlq", 6).await;
    let (tapped, polled) = tokio::join!(vhost.watch("&tap=on", ALLOW), vhost.watch("", ALLOW));

    let run = replay(&tapped, &vhost, "orders.dlq", &["--limit", "3", "--detach"]).await;
    vhost.wait_for_ready("orders", 3).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(wait_for_run(&tapped, &run, "/progress/sent", json!(3)).await["progress"]["succeeded"], 0);
    vhost.take("orders", 3, true).await;
    wait_for_run(&tapped, &run, "/progress/succeeded", json!(3)).await;

    vhost.wait_for_ready("orders.dlq", 3).await;
    let (run, _) = tokio::join!(replay(&polled, &vhost, "orders.dlq", &[]), vhost.take("orders", 3, true));
    assert_eq!(run["progress"]["unknown"], 3, "{run}");
    assert!(run["plan"]["warnings"].to_string().contains("every outcome will be unknown"), "{run}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_full_target_is_waited_for_and_drops_nothing() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    vhost.fail("orders.placed", 0..8).await;
    vhost.wait_for_ready("orders.dlq", 8).await;
    vhost.policy("short", "^orders$", 0, json!({ "max-length": 3 })).await;
    vhost.wait_for_statistic("orders", "policy", json!("short")).await;
    let daemon = vhost.watch("&tap=on", ALLOW).await;
    let run = replay(&daemon, &vhost, "orders.dlq", &["--detach"]).await;
    vhost.wait_for_ready("orders", 3).await;
    let taken = vhost.take("orders", 8, true).await;
    assert!(taken.iter().map(|delivery| delivery.data.clone()).eq((0..8).map(|n| n.to_string().into_bytes())));
    wait_for_run(&daemon, &run, "/progress/succeeded", json!(8)).await;
    vhost.expect(&daemon, "orders.dlq", 0, 0).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_masstransit_message_gets_its_delayed_retries_again() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    let mut headers = FieldTable::default();
    headers.insert("MT-Reason".into(), text("fault")).insert("MT-Redelivery-Count".into(), AMQPValue::LongInt(3));
    vhost.publish("orders.dlx", "orders.placed", [(persistent().with_headers(headers), Vec::new())]).await;
    let daemon = vhost.watch("", ALLOW).await;
    let (_, taken) = tokio::join!(replay(&daemon, &vhost, "orders.dlq", &[]), vhost.take("orders", 1, true));
    let headers = taken[0].properties.headers().clone().unwrap();
    assert!(!headers.contains_key("MT-Redelivery-Count"));
    assert_eq!(headers.inner()["x-dlqd-original-MT-Redelivery-Count"], AMQPValue::LongInt(3));
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_missing_permission_is_named_and_moves_nothing() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    vhost.fail("orders.placed", 0..3).await;
    vhost.wait_for_ready("orders.dlq", 3).await;
    let user = vhost.user([r"^dlqd\.", r"^dlqd\.", ".*"]).await;
    let daemon = vhost.watch("", &format!("replay.username = \"{user}\"\nreplay.password = \"{user}\"\n{ALLOW}")).await;
    let run = replay(&daemon, &vhost, "orders.dlq", &[]).await;
    assert!(run["reason"].as_str().unwrap().contains("write on the work queue"), "{run}");
    assert_eq!(vhost.numbers("orders.dlq", 3).await, [0, 1, 2]);
    assert_eq!(vhost.own("exchanges").await, [""; 0]);
}
